//! Other programs' rules and sets in nf_tables, which is also where iptables-nft keeps its own.
//! Attribute numbers are those of `linux/netfilter/nf_tables.h` and `nf_tables_compat.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::extension::TCP_SYN;
use super::{Action, Chain, Edit, Extension, Extent, ForeignRule, Listing, NewRule};
use crate::model::Family;
use crate::netlink::nft::{BaseChain, Hook, TableFamily};
use crate::netlink::{Attributes, Header, Socket, Writer, address};

const TABLE: u16 = 1;
/// A rule's chain, or a set's name.
const NAME: u16 = 2;
const CHAIN_NAME: u16 = 3;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_POSITION: u16 = 6;
const RULE_USERDATA: u16 = 7;
const LIST_MEMBER: u16 = 1;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const EXTENSION_NAME: u16 = 1;
const EXTENSION_REVISION: u16 = 2;
const EXTENSION_DATA: u16 = 3;
const IMMEDIATE_REGISTER: u16 = 1;
const IMMEDIATE_DATA: u16 = 2;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;

/// The rules of one chain, or of all, in the order that they run.
pub fn rules(
    socket: &mut Socket,
    family: Family,
    table: &str,
    chain: Option<&str>,
) -> io::Result<Vec<ForeignRule>> {
    let mut rules = Vec::new();
    let narrow = |request: &mut Writer| _ = chain.map(|chain| request.text(NAME, chain));
    let each = |rule: Attributes| rules.extend(parse_rule(family, rule));
    get(
        socket,
        libc::NFT_MSG_GETRULE,
        libc::NLM_F_DUMP,
        family,
        table,
        narrow,
        each,
    )?;
    Ok(rules)
}

pub fn list(socket: &mut Socket, family: Family, extent: Extent) -> io::Result<Listing> {
    const POLICY: u16 = 5;
    let (table, mut listing) = (extent.table, Listing::default());
    let found = |_: Attributes| listing.is_in_use = true;
    get(
        socket,
        libc::NFT_MSG_GETTABLE,
        libc::NLM_F_ACK,
        family,
        table,
        |_| {},
        found,
    )?;
    if !listing.is_in_use {
        return Ok(listing);
    }
    for &name in extent.chains {
        let narrow = |request: &mut Writer| _ = request.text(CHAIN_NAME, name);
        let found = |chain: Attributes| {
            let policy_drops = chain.u32(POLICY) == Some(libc::NF_DROP as u32);
            listing.chains.push(Chain { name, policy_drops });
        };
        get(
            socket,
            libc::NFT_MSG_GETCHAIN,
            libc::NLM_F_ACK,
            family,
            table,
            narrow,
            found,
        )?;
        if !extent.is_whole {
            listing
                .rules
                .extend(rules(socket, family, table, Some(name))?);
        }
    }
    if extent.is_whole {
        listing.rules = rules(socket, family, table, None)?;
    }
    Ok(listing)
}

/// The addresses in a set whose elements time out, each with the time since it was refreshed.
pub fn recent_addresses(
    socket: &mut Socket,
    family: Family,
    table: &str,
    set: &str,
) -> io::Result<Vec<(IpAddr, Duration)>> {
    const SET_TIMEOUT: u16 = 11;
    const ELEMENT_LIST: u16 = 3;
    const ELEMENT_KEY: u16 = 1;
    const ELEMENT_TIMEOUT: u16 = 4;
    const ELEMENT_EXPIRATION: u16 = 5;
    let narrow = |request: &mut Writer| _ = request.text(NAME, set);
    let mut set_timeout = None;
    let each = |set: Attributes| set_timeout = set.u64(SET_TIMEOUT);
    get(
        socket,
        libc::NFT_MSG_GETSET,
        libc::NLM_F_ACK,
        family,
        table,
        narrow,
        each,
    )?;

    let parse = |element: Attributes| {
        let address = address(element.nested(ELEMENT_KEY)?.bytes(DATA_VALUE)?)?;
        let timeout = element.u64(ELEMENT_TIMEOUT).or(set_timeout)?;
        let idle = timeout.saturating_sub(element.u64(ELEMENT_EXPIRATION)?);
        Some((address, Duration::from_millis(idle)))
    };
    let mut addresses = Vec::new();
    let each = |reply: Attributes| addresses.extend(reply.list(ELEMENT_LIST).filter_map(parse));
    get(
        socket,
        libc::NFT_MSG_GETSETELEM,
        libc::NLM_F_DUMP,
        family,
        table,
        narrow,
        each,
    )?;
    Ok(addresses)
}

/// Writes the rules as iptables-nft itself would, so that it can still read the table. If another
/// program has deleted a rule that the edit names, the kernel refuses all of it.
pub fn edit(socket: &mut Socket, family: Family, table: &str, edit: &Edit) -> io::Result<()> {
    use libc::{NFT_MSG_DELCHAIN, NFT_MSG_DELTABLE, NLM_F_APPEND, NLM_F_CREATE, NLM_F_NONREC};
    let add = |operation, flags, batch: &mut Vec<u8>, fill: &dyn Fn(&mut Writer)| {
        header(operation, flags, family).write(batch, |it| fill(it.text(TABLE, table)));
    };
    commit(socket, |batch| {
        for chain in &edit.new_chains {
            add(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, batch, &|_| {});
            add(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, batch, &|it| {
                it.text(CHAIN_NAME, chain);
                if *chain == "POSTROUTING" {
                    BaseChain::nat(Hook::Postrouting, libc::NF_IP_PRI_NAT_SRC).write(it);
                }
            });
        }
        for rule in &edit.deletions {
            add(libc::NFT_MSG_DELRULE, 0, batch, &|it| {
                it.text(NAME, &rule.chain).u64(RULE_HANDLE, rule.id);
            });
        }
        for rule in &edit.additions {
            let flags = NLM_F_CREATE | rule.place.before.map_or(NLM_F_APPEND, |_| 0);
            add(libc::NFT_MSG_NEWRULE, flags, batch, &|it| {
                it.text(NAME, &rule.place.chain);
                if let Some(handle) = rule.place.before {
                    it.u64(RULE_POSITION, handle);
                }
                it.nest(RULE_EXPRESSIONS, |list| write_expressions(list, rule));
            });
        }
    })?;
    // With this flag, the kernel refuses to delete what is in use.
    for chain in &edit.unwanted_chains {
        let name = |it: &mut Writer| _ = it.text(CHAIN_NAME, chain);
        _ = commit(socket, |it| add(NFT_MSG_DELCHAIN, NLM_F_NONREC, it, &name));
        _ = commit(socket, |it| {
            add(NFT_MSG_DELTABLE, NLM_F_NONREC, it, &|_| {})
        });
    }
    Ok(())
}

fn commit(socket: &mut Socket, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
    let marker = |kind: i32| Header {
        kind: kind as u16,
        resource: libc::NFNL_SUBSYS_NFTABLES as u16,
        ..Header::default()
    };
    let mut datagram = Vec::new();
    marker(libc::NFNL_MSG_BATCH_BEGIN).write(&mut datagram, |_| {});
    fill(&mut datagram);
    marker(libc::NFNL_MSG_BATCH_END).write(&mut datagram, |_| {});

    // The kernel has dealt with the batch when `send` returns, and replies only with errors.
    socket.send(&datagram)?;
    let mut refusal = None;
    let drained = socket.drain(|reply| refusal = refusal.take().or(reply.outcome()));
    refusal.unwrap_or(drained)
}

fn write_expressions(list: &mut Writer, rule: &NewRule) {
    let mut expression = |name: &str, fill: &dyn Fn(&mut Writer)| {
        list.nest(LIST_MEMBER, |it| {
            it.text(EXPRESSION_NAME, name).nest(EXPRESSION_DATA, fill);
        });
    };
    let describe = |extension: &Extension, it: &mut Writer| {
        it.text(EXTENSION_NAME, &extension.name)
            .u32(EXTENSION_REVISION, extension.revision.into())
            .bytes(EXTENSION_DATA, &extension.data);
    };
    for extension in &rule.matches {
        expression("match", &|it| describe(extension, it));
    }
    expression("counter", &|_| {});
    if let Some(target) = &rule.target {
        return expression("target", &|it| describe(target, it));
    }
    expression("immediate", &|it| {
        it.u32(IMMEDIATE_REGISTER, libc::NFT_REG_VERDICT as u32);
        it.nest(IMMEDIATE_DATA, |data| {
            data.nest(DATA_VERDICT, |it| {
                _ = it.u32(VERDICT_CODE, libc::NF_ACCEPT as u32)
            });
        });
    });
}

/// What a rule's register holds, for the comparison that follows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loaded {
    Destination,
    Protocol,
    DestinationPort,
    TcpFlags,
    Other,
}

fn parse_rule(family: Family, attributes: Attributes) -> Option<ForeignRule> {
    const COMPARISON_OPERATOR: u16 = 2;
    const COMPARISON_DATA: u16 = 3;
    const LOOKUP_SET: u16 = 1;
    let mut rule = ForeignRule {
        chain: attributes.text(NAME)?.into(),
        id: attributes.u64(RULE_HANDLE)?,
        comment: attributes.bytes(RULE_USERDATA).and_then(comment),
        ..ForeignRule::default()
    };
    let mut loaded = Loaded::Other;
    // A `dnat to` loads its address and its port before it.
    let (mut nat_address, mut nat_port) = (None, None);
    for expression in attributes.list(RULE_EXPRESSIONS) {
        let data = expression.nested(EXPRESSION_DATA).unwrap_or_default();
        match expression.text(EXPRESSION_NAME)? {
            "match" => extension(data)?.describe_match(&mut rule),
            "target" => rule.action = extension(data)?.action(address_length(family)),
            "reject" => rule.action = Action::Refuse,
            "immediate" => {
                let constant = data.nested(IMMEDIATE_DATA)?;
                if let Some(verdict) = constant.nested(DATA_VERDICT) {
                    rule.action = action(verdict);
                }
                let value = constant.bytes(DATA_VALUE).unwrap_or_default();
                nat_address = address(value).or(nat_address);
                nat_port = port(value).or(nat_port);
            }
            "nat" => {
                let target = nat_address.zip(nat_port).map(SocketAddr::from);
                rule.action = target.map_or(Action::Other, Action::Dnat);
            }
            "cmp" => {
                let value = data.nested(COMPARISON_DATA)?.bytes(DATA_VALUE)?;
                match (loaded, value) {
                    _ if data.u32(COMPARISON_OPERATOR) != Some(libc::NFT_CMP_EQ as u32) => {}
                    (Loaded::Protocol, &[number]) => {
                        rule.match_protocol(number);
                        continue;
                    }
                    (Loaded::TcpFlags, [TCP_SYN]) => continue,
                    (Loaded::Destination, _) => rule.destination = address(value),
                    (Loaded::DestinationPort, _) => rule.destination_port = port(value),
                    _ => {}
                }
                rule.is_selective = true;
            }
            "bitwise" if loaded == Loaded::TcpFlags => {}
            "lookup" => {
                rule.is_selective = true;
                rule.list = data.text(LOOKUP_SET).map(String::from);
            }
            "counter" | "log" => {}
            name => {
                loaded = what_loads(family, name, data);
                rule.is_selective |= loaded == Loaded::Other;
            }
        }
    }
    Some(rule)
}

fn what_loads(family: Family, expression: &str, data: Attributes) -> Loaded {
    const META_KEY: u16 = 2;
    const PAYLOAD_BASE: u16 = 2;
    const PAYLOAD_OFFSET: u16 = 3;
    const PAYLOAD_LENGTH: u16 = 4;
    const NETWORK: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
    const TRANSPORT: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
    let payload = [PAYLOAD_BASE, PAYLOAD_OFFSET, PAYLOAD_LENGTH].map(|it| data.u32(it));
    match (expression, family, payload.map(Option::unwrap_or_default)) {
        ("meta", ..) if data.u32(META_KEY) == Some(libc::NFT_META_L4PROTO as u32) => {
            Loaded::Protocol
        }
        ("payload", Family::V4, [NETWORK, 9, 1]) => Loaded::Protocol,
        ("payload", Family::V4, [NETWORK, 16, 4]) => Loaded::Destination,
        ("payload", Family::V6, [NETWORK, 24, 16]) => Loaded::Destination,
        ("payload", _, [TRANSPORT, 2, 2]) => Loaded::DestinationPort,
        ("payload", _, [TRANSPORT, 13, 1]) => Loaded::TcpFlags,
        _ => Loaded::Other,
    }
}

fn action(verdict: Attributes) -> Action {
    match verdict.text(VERDICT_CHAIN) {
        Some(chain) => Action::Jump(chain.into()),
        None if verdict.u32(VERDICT_CODE) == Some(libc::NF_DROP as u32) => Action::Refuse,
        None if verdict.u32(VERDICT_CODE) == Some(libc::NFT_RETURN as u32) => Action::Return,
        None => Action::Other,
    }
}

fn extension(data: Attributes) -> Option<Extension> {
    Some(Extension {
        name: data.text(EXTENSION_NAME)?.into(),
        revision: data.u32(EXTENSION_REVISION)?.try_into().ok()?,
        data: data.bytes(EXTENSION_DATA)?.into(),
    })
}

/// Some releases of iptables-nft store a comment as `nft` does: a type of zero, a length, a text.
fn comment(userdata: &[u8]) -> Option<String> {
    let text = std::ffi::CStr::from_bytes_until_nul(userdata.strip_prefix(&[0])?.get(1..)?);
    Some(text.ok()?.to_string_lossy().into_owned())
}

fn port(bytes: &[u8]) -> Option<u16> {
    bytes.try_into().ok().map(u16::from_be_bytes)
}

pub fn address_length(family: Family) -> usize {
    match family {
        Family::V4 => 4,
        Family::V6 => 16,
    }
}

/// What does not exist gives no replies.
fn get(
    socket: &mut Socket,
    operation: i32,
    flags: i32,
    family: Family,
    table: &str,
    narrow: impl FnOnce(&mut Writer),
    mut each: impl FnMut(Attributes),
) -> io::Result<()> {
    let outcome = socket.request(
        header(operation, flags, family),
        |request| narrow(request.text(TABLE, table)),
        |reply| each(reply.attributes),
    );
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn header(operation: i32, flags: i32, family: Family) -> Header {
    Header {
        kind: (libc::NFNL_SUBSYS_NFTABLES << 8 | operation) as u16,
        flags: flags as u16,
        family: TableFamily::from(family) as u8,
        resource: 0,
    }
}
