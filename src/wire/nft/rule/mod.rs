//! Rules, built an expression at a time in the shapes that `nft` itself writes, so that it can
//! list them and load the listing again.

mod dynamic;
mod load;
mod proxy;

use std::time::Duration;

use ipnet::IpNet;

use super::field::register;
use super::numbers::*;
use super::{Field, Key, TableFamily};
use crate::model::{Family, Protocol};
use crate::wire::{Attributes, Writer};

const VERDICT_REGISTER: u32 = 0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict<'a> {
    Drop,
    Return,
    Jump(&'a str),
    Goto(&'a str),
}

impl Verdict<'_> {
    pub(super) fn write(self, data: &mut Writer) {
        let (code, chain) = match self {
            Self::Drop => (libc::NF_DROP, None),
            Self::Return => (libc::NFT_RETURN, None),
            Self::Jump(chain) => (libc::NFT_JUMP, Some(chain)),
            Self::Goto(chain) => (libc::NFT_GOTO, Some(chain)),
        };
        data.nest(DATA_VERDICT, |verdict| {
            verdict.u32(VERDICT_CODE, code.cast_unsigned());
            if let Some(chain) = chain {
                verdict.text(VERDICT_CHAIN, chain);
            }
        });
    }
}

/// A token bucket that holds `burst` packets, and gains `rate` of them in each `unit`.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub rate: u32,
    /// `nft` can print a second, a minute, an hour, a day or a week.
    pub unit: Duration,
    pub burst: u32,
    /// It matches the packets that are over the limit, instead of those within it.
    pub over: bool,
}

impl Limit {
    fn write(self, limit: &mut Writer) {
        const RATE: u16 = 1;
        const UNIT_SECONDS: u16 = 2;
        const BURST: u16 = 3;
        const FLAGS: u16 = 5;
        limit
            .u64(RATE, self.rate.into())
            .u64(UNIT_SECONDS, self.unit.as_secs())
            .u32(BURST, self.burst)
            .u32(FLAGS, self.over.into());
    }
}

/// Matches and actions run in the order that they are added, until a match fails.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rule {
    expressions: Vec<u8>,
    comment: Vec<u8>,
}

/// Matches.
impl Rule {
    pub fn new() -> Self {
        Self::default()
    }

    /// A value shorter than the field is matched against its start.
    pub fn is(self, field: Field, value: &[u8]) -> Self {
        self.load(field, 0).compare(libc::NFT_CMP_EQ, value)
    }

    pub fn differs(self, field: Field, value: &[u8]) -> Self {
        self.load(field, 0).compare(libc::NFT_CMP_NEQ, value)
    }

    pub fn masked_is(self, field: Field, mask: &[u8], value: &[u8]) -> Self {
        self.load_masked(field, mask, 0)
            .compare(libc::NFT_CMP_EQ, value)
    }

    pub fn has_any_bit(self, field: Field, mask: &[u8]) -> Self {
        self.load_masked(field, mask, 0)
            .compare(libc::NFT_CMP_NEQ, &vec![0; mask.len()])
    }

    pub fn within(self, field: Field, range: IpNet) -> Self {
        self.compare_prefix(field, libc::NFT_CMP_EQ, range)
    }

    pub fn outside(self, field: Field, range: IpNet) -> Self {
        self.compare_prefix(field, libc::NFT_CMP_NEQ, range)
    }

    /// In an `inet` table, this must come before any field of the IP header.
    pub fn family(self, family: Family) -> Self {
        self.is(Field::Family, &[TableFamily::from(family) as u8])
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.is(Field::Protocol, &[protocol.number()])
    }

    /// The packet that opens a TCP connection, and not the answer to it.
    pub fn bare_syn(self) -> Self {
        const SYN: u8 = 0x02;
        const ACK: u8 = 0x10;
        self.protocol(Protocol::Tcp)
            .masked_is(Field::TcpFlags, &[SYN | ACK], &[SYN])
    }

    /// `field` is one of the two route types.
    pub fn routes_locally(self, field: Field) -> Self {
        self.is(field, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    pub fn routes_elsewhere(self, field: Field) -> Self {
        self.differs(field, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// An element that has a counter counts the packet.
    pub fn in_set(self, key: &[Field], set: &str) -> Self {
        self.lookup(key, set, false, None)
    }

    pub fn not_in_set(self, key: &[Field], set: &str) -> Self {
        self.lookup(key, set, true, None)
    }

    /// Matches by a bucket of the rule's own.
    pub fn limited(self, limit: Limit) -> Self {
        self.expression("limit", |it| limit.write(it))
    }
}

/// Actions. A miss in a map, or a dynamic set that is full, counts as a failed match.
impl Rule {
    pub fn then(self, verdict: Verdict) -> Self {
        self.immediate(VERDICT_REGISTER, |data| verdict.write(data))
    }

    pub fn jump(self, chain: &str) -> Self {
        self.then(Verdict::Jump(chain))
    }

    pub fn goto(self, chain: &str) -> Self {
        self.then(Verdict::Goto(chain))
    }

    pub fn verdict_from(self, key: &[Field], map: &str) -> Self {
        self.lookup(key, map, false, Some(VERDICT_REGISTER))
    }

    /// The map gives `address . port`.
    pub fn dnat_from(self, family: Family, key: &[Field], map: &str) -> Self {
        self.lookup(key, map, false, Some(register(0)))
            .dnat(Some(family), true)
    }

    /// The map gives an address, and the port stays as it is.
    pub fn dnat_address_from(self, family: Family, key: &[Field], map: &str) -> Self {
        self.lookup(key, map, false, Some(register(0)))
            .dnat(Some(family), false)
    }

    /// Leaves the address as it is.
    pub fn dnat_to_port(self, port: u16) -> Self {
        self.constant(&port.to_be_bytes()).dnat(None, true)
    }

    /// Sets the mark to `mark & keep ^ flip`.
    pub fn change_mark(self, keep: u32, flip: u32) -> Self {
        self.load(Field::Mark, 0)
            .bitwise(&keep.to_ne_bytes(), &flip.to_ne_bytes(), 0)
            .store(libc::NFT_META_MARK)
    }

    /// As [`Rule::change_mark`], for the mark of the packet's connection.
    pub fn change_connection_mark(self, keep: u32, flip: u32) -> Self {
        const KEY: u16 = 2;
        const SOURCE_REGISTER: u16 = 4;
        self.load(Field::ConnectionMark, 0)
            .bitwise(&keep.to_ne_bytes(), &flip.to_ne_bytes(), 0)
            .expression("ct", |ct| {
                ct.u32(KEY, libc::NFT_CT_MARK as u32)
                    .u32(SOURCE_REGISTER, register(0));
            })
    }

    pub fn set_priority(self, priority: u32) -> Self {
        self.constant(&priority.to_ne_bytes())
            .store(libc::NFT_META_PRIORITY)
    }

    pub fn mask_priority(self, keep: u32) -> Self {
        self.load_masked(Field::Priority, &keep.to_ne_bytes(), 0)
            .store(libc::NFT_META_PRIORITY)
    }

    pub fn add_to_priority(self, bits: u32) -> Self {
        self.load(Field::Priority, 0)
            .bitwise(&(!bits).to_ne_bytes(), &bits.to_ne_bytes(), 0)
            .store(libc::NFT_META_PRIORITY)
    }

    pub fn priority_from(self, key: &[Field], map: &str) -> Self {
        self.lookup(key, map, false, Some(register(0)))
            .store(libc::NFT_META_PRIORITY)
    }

    pub fn masquerade(self) -> Self {
        const FLAGS: u16 = 1;
        const FULLY_RANDOM: u32 = 0x10;
        self.expression("masq", |masq| _ = masq.u32(FLAGS, FULLY_RANDOM))
    }

    /// With ICMP port unreachable, in the packet's own family.
    pub fn reject(self) -> Self {
        const TYPE: u16 = 1;
        const CODE: u16 = 2;
        self.expression("reject", |reject| {
            reject
                .u32(TYPE, libc::NFT_REJECT_ICMPX_UNREACH as u32)
                .bytes(CODE, &[libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]);
        })
    }

    /// Answers TCP with a reset, which unlike ICMP has no rate limit.
    pub fn reset(self) -> Self {
        const TYPE: u16 = 1;
        self.protocol(Protocol::Tcp).expression("reject", |reject| {
            _ = reject.u32(TYPE, libc::NFT_REJECT_TCP_RST as u32)
        })
    }

    /// Copies the packet to an nfnetlink_log group.
    pub fn log(self, group: u16) -> Self {
        const GROUP: u16 = 1;
        self.expression("log", |log| _ = log.bytes(GROUP, &group.to_be_bytes()))
    }

    /// The same, with a word that tells the reader why.
    pub fn log_as(self, prefix: &str, group: u16) -> Self {
        const GROUP: u16 = 1;
        const PREFIX: u16 = 2;
        self.expression("log", |log| {
            log.bytes(GROUP, &group.to_be_bytes()).text(PREFIX, prefix);
        })
    }

    /// At most 127 bytes, without a double quote.
    pub fn comment(mut self, text: &str) -> Self {
        const COMMENT: u8 = 0;
        self.comment = [&[COMMENT, text.len() as u8 + 1], text.as_bytes(), &[0]].concat();
        self
    }
}

/// What iptables-nft writes. `data` is the C structure of one of iptables' matches or targets.
impl Rule {
    pub fn iptables_match(self, name: &str, revision: u8, data: &[u8]) -> Self {
        self.extension("match", name, revision, data)
    }

    pub fn iptables_target(self, name: &str, revision: u8, data: &[u8]) -> Self {
        self.extension("target", name, revision, data)
    }

    /// Counts in the rule itself.
    pub fn counter(self) -> Self {
        self.expression("counter", |_| {})
    }

    pub fn accept(self) -> Self {
        self.immediate(VERDICT_REGISTER, |data| {
            data.nest(DATA_VERDICT, |verdict| {
                verdict.u32(VERDICT_CODE, libc::NF_ACCEPT as u32);
            });
        })
    }

    fn extension(self, kind: &str, name: &str, revision: u8, data: &[u8]) -> Self {
        self.expression(kind, |extension| {
            extension
                .text(EXTENSION_NAME, name)
                .u32(EXTENSION_REVISION, revision.into())
                .bytes(EXTENSION_DATA, data);
        })
    }
}

/// Expressions.
impl Rule {
    pub(super) fn write(&self, rule: &mut Writer) {
        rule.nest(RULE_EXPRESSIONS, |list| _ = list.encoded(&self.expressions));
        if !self.comment.is_empty() {
            rule.bytes(RULE_USERDATA, &self.comment);
        }
    }

    pub(super) fn expressions(&self) -> Attributes<'_> {
        Attributes(&self.expressions)
    }

    fn expression(mut self, name: &str, fill: impl FnOnce(&mut Writer)) -> Self {
        Writer::new(&mut self.expressions).nest(LIST_MEMBER, |expression| {
            expression
                .text(EXPRESSION_NAME, name)
                .nest(EXPRESSION_DATA, fill);
        });
        self
    }

    fn compare_prefix(self, field: Field, operator: i32, range: IpNet) -> Self {
        self.load_masked(field, Key::from(range.netmask()).bytes(), 0)
            .compare(operator, Key::from(range.network()).bytes())
    }

    fn compare(self, operator: i32, value: &[u8]) -> Self {
        const SOURCE_REGISTER: u16 = 1;
        const OPERATOR: u16 = 2;
        const DATA: u16 = 3;
        self.expression("cmp", |compare| {
            compare
                .u32(SOURCE_REGISTER, register(0))
                .u32(OPERATOR, operator as u32);
            compare.nest(DATA, |data| _ = data.bytes(DATA_VALUE, value));
        })
    }

    fn constant(self, value: &[u8]) -> Self {
        self.immediate(register(0), |data| _ = data.bytes(DATA_VALUE, value))
    }

    fn immediate(self, register: u32, fill: impl FnOnce(&mut Writer)) -> Self {
        const DESTINATION_REGISTER: u16 = 1;
        self.expression("immediate", |immediate| {
            immediate
                .u32(DESTINATION_REGISTER, register)
                .nest(IMMEDIATE_DATA, fill);
        })
    }

    fn store(self, key: i32) -> Self {
        const KEY: u16 = 2;
        const SOURCE_REGISTER: u16 = 3;
        self.expression("meta", |meta| {
            meta.u32(KEY, key as u32).u32(SOURCE_REGISTER, register(0));
        })
    }

    fn lookup(self, key: &[Field], set: &str, inverted: bool, into: Option<u32>) -> Self {
        const SET: u16 = 1;
        const SOURCE_REGISTER: u16 = 2;
        const DESTINATION_REGISTER: u16 = 3;
        const FLAGS: u16 = 5;
        self.load_all(key, 0).expression("lookup", |lookup| {
            lookup
                .text(SET, set)
                .u32(SOURCE_REGISTER, register(0))
                .u32(FLAGS, inverted.into());
            if let Some(register) = into {
                lookup.u32(DESTINATION_REGISTER, register);
            }
        })
    }

    /// The registers hold an address of the family, if there is one, and then any port.
    fn dnat(self, family: Option<Family>, has_port: bool) -> Self {
        const TYPE: u16 = 1;
        const FAMILY: u16 = 2;
        const ADDRESS_REGISTER: u16 = 3;
        const PORT_REGISTER: u16 = 5;
        let port_word = family.map_or(0, |family| Field::Destination(family).words());
        self.expression("nat", |nat| {
            nat.u32(TYPE, libc::NFT_NAT_DNAT as u32).u32(
                FAMILY,
                family.map_or(TableFamily::Inet, TableFamily::from) as u32,
            );
            if has_port {
                nat.u32(PORT_REGISTER, register(port_word));
            }
            if family.is_some() {
                nat.u32(ADDRESS_REGISTER, register(0));
            }
        })
    }
}
