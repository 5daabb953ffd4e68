//! Runs a connection's first packet through the real rules, while commits land around it.
//!
//! As in the kernel, a hook keeps the rules that it began with, and each lookup sees the newest
//! elements. A lookup that meets the very commit which replaces its element can miss.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use super::kernel::{ModelKernel, ModelTable, element};
use crate::model::{Backend, Family, Protocol};
use crate::plan::jhash;
use crate::wire::nft::numbers::{DATA_VALUE, DATA_VERDICT, VERDICT_CODE};
use crate::wire::nft::{Key, RuleDump, TableFamily, verdict_target};
use crate::wire::{Attributes, address};

/// A rule, decoded once.
#[derive(Debug, Clone)]
pub struct Program {
    steps: Vec<Step>,
    pub sets: Vec<String>,
    pub target: Option<String>,
}

#[derive(Debug, Clone)]
struct Step {
    name: String,
    /// By attribute.
    numbers: [Option<u32>; 8],
    data: Vec<Vec<u8>>,
    verdict: Option<i32>,
}

impl Program {
    pub fn new(rule: &RuleDump) -> Self {
        let (mut sets, mut target) = (Vec::new(), None);
        let step = |(name, attributes): (&str, Attributes)| {
            let nests = || {
                attributes
                    .map(|(_, nest)| Attributes(nest))
                    .filter(|_| ["cmp", "bitwise", "immediate"].contains(&name))
            };
            sets.extend(
                attributes
                    .text(1)
                    .filter(|_| ["lookup", "dynset"].contains(&name))
                    .map(String::from),
            );
            target = target.take().or(nests().find_map(verdict_target));
            Step {
                name: name.into(),
                numbers: std::array::from_fn(|kind| attributes.u32(kind as u16)),
                data: match name {
                    "lookup" | "dynset" => vec![attributes.text(1).unwrap().into()],
                    _ => nests()
                        .filter_map(|nest| nest.bytes(DATA_VALUE))
                        .map(Vec::from)
                        .collect(),
                },
                verdict: nests()
                    .find_map(|it| it.nested(DATA_VERDICT)?.u32(VERDICT_CODE))
                    .map(u32::cast_signed),
            }
        };
        let steps = rule.expressions().map(step).collect();
        Self {
            steps,
            sets,
            target,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Packet {
    pub source: SocketAddr,
    pub target: SocketAddr,
    pub protocol: Protocol,
    pub priority: u32,
    /// The link that it comes by.
    pub link: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Untouched,
    Dropped,
    Refused,
    Sent { to: Backend, masqueraded: bool },
}

/// The elements that rules add, by table, set and key. They belong to no commit.
pub type DynamicElements = BTreeMap<(String, Vec<u8>, Vec<u8>), Vec<u8>>;

pub struct Flight<'a> {
    /// The states that the packet may yet see. The first is the current one.
    pub states: &'a [Rc<ModelKernel>],
    /// At each lookup the next commit lands with a chance of one in this many.
    pub pace: u32,
    pub may_miss: bool,
    pub dynamic: &'a mut DynamicElements,
    pub local_addresses: &'a [IpAddr],
    pub rng: &'a mut fastrand::Rng,
    pub packet: Packet,
    pub sent_to: Option<Backend>,
    pub mark: u32,
    pub connection_mark: u32,
    /// It is an ACK, and not a SYN.
    pub returns_cookie: bool,
    pub met_proxy: bool,
    /// No meter of a limit has room for it.
    pub is_over_limit: bool,
    /// The numbers of those that it has used.
    pub meters: Vec<u32>,
}

enum Flow {
    Next,
    /// A match has failed.
    Break,
    Verdict(i32, Option<String>),
    End(Fate),
}

impl Flight<'_> {
    /// Runs one of the chains that can only drop a packet.
    pub fn is_dropped_by(&mut self, chain: &str) -> bool {
        let start = self.states[0].clone();
        (start.tables.iter()).any(|table| self.chain(table, chain) == Some(Fate::Dropped))
    }

    pub fn run(&mut self) -> Fate {
        let start = self.states[0].clone();
        let Some(fate) = start
            .tables
            .iter()
            .find_map(|table| self.chain(table, "nat-prerouting"))
        else {
            return Fate::Untouched;
        };
        let Fate::Sent { to, .. } = fate else {
            return fate;
        };
        self.sent_to = Some(to);
        let now = self.states[0].clone();
        // The proxy's own SYN goes on in this packet's place.
        let priority = self.packet.priority;
        let mut tables = now.tables.iter();
        if let Some(fate) = tables.find_map(|table| self.chain(table, "cookies-forward")) {
            if !self.met_proxy {
                return fate;
            }
            self.packet.priority = priority;
        }
        for table in &now.tables {
            self.chain(table, "first-postrouting");
        }
        let masqueraded = now
            .tables
            .iter()
            .any(|table| self.chain(table, "nat-postrouting").is_some());
        Fate::Sent { to, masqueraded }
    }

    fn chain(&mut self, table: &ModelTable, name: &str) -> Option<Fate> {
        // A chain that was made after the packet began has no rules for it.
        for program in table
            .chains
            .get(name)
            .iter()
            .flat_map(|chain| &chain.programs)
        {
            let mut registers = [0; 80];
            for step in &program.steps {
                match self.step(table, step, &mut registers) {
                    Flow::Next => {}
                    Flow::Break => break,
                    Flow::End(fate) => return Some(fate),
                    Flow::Verdict(libc::NF_DROP, _) => return Some(Fate::Dropped),
                    Flow::Verdict(libc::NFT_RETURN, _) => return None,
                    Flow::Verdict(code, target) => {
                        let fate =
                            self.chain(table, target.as_ref().or(program.target.as_ref()).unwrap());
                        if fate.is_some() || code == libc::NFT_GOTO {
                            return fate;
                        }
                    }
                }
            }
        }
        None
    }

    fn step(&mut self, table: &ModelTable, step: &Step, registers: &mut [u8; 80]) -> Flow {
        let number = |kind: usize| step.numbers[kind].unwrap();
        let at = |kind: usize| {
            if number(kind) < 8 {
                16 * (number(kind) as usize - 1)
            } else {
                4 * (number(kind) as usize - 8)
            }
        };
        let word = |registers: &[u8; 80], kind| {
            u32::from_ne_bytes(*registers[at(kind)..].first_chunk().unwrap())
        };
        let (register, value): (usize, Vec<u8>) = match step.name.as_str() {
            "immediate" => match step.verdict {
                Some(code) => return Flow::Verdict(code, None),
                None => (1, step.data[0].clone()),
            },
            "cmp"
                if registers[at(1)..].starts_with(&step.data[0])
                    == (number(2) == libc::NFT_CMP_EQ as u32) =>
            {
                return Flow::Next;
            }
            "cmp" => return Flow::Break,
            "bitwise" => {
                let bytes = registers[at(1)..]
                    .iter()
                    .zip(&step.data[0])
                    .zip(&step.data[1]);
                (
                    2,
                    bytes.map(|((byte, mask), xor)| byte & mask ^ xor).collect(),
                )
            }
            "meta" if step.numbers[3].is_some() => {
                let is_mark = number(2) == libc::NFT_META_MARK as u32;
                *if is_mark {
                    &mut self.mark
                } else {
                    &mut self.packet.priority
                } = word(registers, 3);
                return Flow::Next;
            }
            "ct" if step.numbers[4].is_some() => {
                self.connection_mark = word(registers, 4);
                return Flow::Next;
            }
            "payload" if step.numbers[5].is_some() => return Flow::Next,
            "synproxy" => {
                self.met_proxy = true;
                return Flow::End(Fate::Untouched);
            }
            "numgen" => {
                let drawn = self.rng.u32(..number(2)) + step.numbers[4].unwrap_or(0);
                (1, drawn.to_ne_bytes().into())
            }
            "hash" => {
                let hash = u64::from(jhash(&registers[at(1)..][..number(3) as usize], number(5)));
                (
                    2,
                    (((hash * u64::from(number(4))) >> 32) as u32 + number(6))
                        .to_ne_bytes()
                        .into(),
                )
            }
            "lookup" => match (
                self.lookup(table, &step.data[0], &registers[at(2)..]),
                step.numbers[3],
            ) {
                (found, None) if found.is_some() == (number(5) == 0) => return Flow::Next,
                (None, _) | (_, None) => return Flow::Break,
                (Some((_, target)), Some(0)) => return Flow::Verdict(libc::NFT_GOTO, target),
                (Some((value, _)), Some(_)) => (3, value),
            },
            "dynset" if step.data[0].starts_with(b"source-") && !self.is_over_limit => {
                let source = if self.packet.source.is_ipv4() { 4 } else { 16 };
                let meter = registers[at(4) + 4 + source..].first_chunk().unwrap();
                self.meters.push(u32::from_ne_bytes(*meter));
                return Flow::Next;
            }
            "dynset" => {
                const DELETE: u32 = 2;
                // Counters and buckets are left to the tests with real packets.
                let Some(value) = step.numbers[5].map(|_| registers[at(5)..][..4].to_vec()) else {
                    return Flow::Break;
                };
                let key = (
                    table.name.clone(),
                    step.data[0].clone(),
                    registers[at(4)..][..8].to_vec(),
                );
                if number(3) == DELETE {
                    self.dynamic.remove(&key);
                } else {
                    self.dynamic.entry(key).or_insert(value);
                }
                return Flow::Next;
            }
            "nat" => {
                let length = if self.packet.target.is_ipv4() { 4 } else { 16 };
                let given = |_| u16::from_be_bytes(*registers[at(5)..].first_chunk().unwrap());
                let port = step.numbers[5].map_or(self.packet.target.port(), given);
                let to = Backend {
                    address: address(&registers[at(3)..][..length]).unwrap(),
                    port,
                };
                return Flow::End(Fate::Sent {
                    to,
                    masqueraded: false,
                });
            }
            "masq" => return Flow::End(Fate::Untouched),
            "reject" => return Flow::End(Fate::Refused),
            "log" => return Flow::Next,
            load => (1, self.load(load, step)),
        };
        let padded = &mut registers[at(register)..][..value.len().next_multiple_of(4)];
        padded.fill(0);
        padded[..value.len()].copy_from_slice(&value);
        Flow::Next
    }

    fn load(&self, name: &str, step: &Step) -> Vec<u8> {
        const SYN: u16 = 0x02;
        const ACK: u16 = 0x10;
        /// Only the screen asks.
        const INVALID: u32 = 1;
        const DNAT_DONE: u32 = 1 << 5;
        let Packet {
            source,
            target: dialled,
            protocol,
            priority,
            link,
        } = self.packet;
        let target = self
            .sent_to
            .map_or(dialled, |it| SocketAddr::new(it.address, it.port));
        let bytes = |address: IpAddr| Key::from(address).bytes().to_vec();
        let [_, _, Some(kind), third, length, ..] = step.numbers else {
            panic!("{step:?}");
        };
        match (name, kind.cast_signed()) {
            ("payload", base) => {
                let header = match base {
                    libc::NFT_PAYLOAD_TRANSPORT_HEADER => {
                        let flags = if self.returns_cookie { ACK } else { SYN };
                        [source.port(), target.port(), 0, 0, 0, 0, flags]
                            .map(u16::to_be_bytes)
                            .concat()
                    }
                    _ => [
                        vec![0; if source.is_ipv4() { 12 } else { 8 }],
                        bytes(source.ip()),
                        bytes(target.ip()),
                    ]
                    .concat(),
                };
                header[third.unwrap() as usize..][..length.unwrap() as usize].to_vec()
            }
            ("meta", libc::NFT_META_PRIORITY) => priority.to_ne_bytes().into(),
            ("meta", libc::NFT_META_MARK) => self.mark.to_ne_bytes().into(),
            ("meta", libc::NFT_META_L4PROTO) => vec![protocol.number()],
            ("meta", libc::NFT_META_NFPROTO) => {
                vec![TableFamily::from(Family::of(source.ip())) as u8]
            }
            ("meta", libc::NFT_META_IIF) => 2_u32.to_ne_bytes().into(),
            ("meta", libc::NFT_META_IIFNAME) => format!("{link:\0<16}").into(),
            ("ct", libc::NFT_CT_STATE) => INVALID.to_ne_bytes().into(),
            ("ct", libc::NFT_CT_STATUS) => {
                self.sent_to.map_or(0, |_| DNAT_DONE).to_ne_bytes().into()
            }
            ("ct", libc::NFT_CT_MARK) => self.connection_mark.to_ne_bytes().into(),
            ("ct", libc::NFT_CT_ZONE) => vec![0; 2],
            ("ct", libc::NFT_CT_PROTO_DST) => dialled.port().to_be_bytes().into(),
            ("ct", _) => bytes(dialled.ip()),
            ("fib", _) => {
                let is_local = self
                    .local_addresses
                    .contains(&if third == Some(1) { source } else { target }.ip());
                u32::from(if is_local {
                    libc::RTN_LOCAL
                } else {
                    libc::RTN_UNICAST
                })
                .to_ne_bytes()
                .into()
            }
            _ => panic!("{step:?}"),
        }
    }

    /// Gives the element's value, and the chain that it leads to.
    fn lookup(
        &mut self,
        table: &ModelTable,
        set: &[u8],
        key: &[u8],
    ) -> Option<(Vec<u8>, Option<String>)> {
        if let Some(value) =
            self.dynamic
                .get(&(table.name.clone(), set.to_vec(), key[..8].to_vec()))
        {
            return Some((value.clone(), None));
        }
        let find = |state: &ModelKernel| {
            let set = state
                .tables
                .iter()
                .find(|it| it.name == table.name)?
                .sets
                .get(str::from_utf8(set).unwrap())?;
            let key = key[..set.elements.keys().next()?.0.len()].to_vec();
            if set.flags & libc::NFT_SET_INTERVAL as u32 == 0 {
                return set.elements.get(&(key, false)).cloned();
            }
            // Where one interval ends and the next starts, the start counts.
            let ((nearest, _), _) = set.elements.range(..=(key, true)).next_back()?;
            set.elements.get(&(nearest.clone(), false)).cloned()
        };
        let mut found = find(&self.states[0]);
        if self.states.len() > 1 && self.rng.u32(..self.pace) == 0 {
            self.states = &self.states[1..];
            let old = std::mem::replace(&mut found, find(&self.states[0]));
            if old.is_some() && old != found && std::mem::take(&mut self.may_miss) {
                return None;
            }
        }
        found.map(|found| (element(&found).value().to_vec(), element(&found).target()))
    }
}
