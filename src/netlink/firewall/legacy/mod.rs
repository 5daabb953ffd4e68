//! iptables-legacy's tables. They predate netlink: each is one block of entries, which is read
//! and replaced whole through socket options.
//!
//! The layouts are those of `linux/netfilter_ipv4/ip_tables.h`, and of its twin for IPv6.

mod write;

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

use super::extension::address_length;
use super::{Action, Chain, Extension, Extent, ForeignRule, Listing};
use crate::model::Family;
use crate::netlink::{address, half_word, word};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LENGTH: usize = 32;
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// Entries and counters follow the fixed part of a request at this alignment.
const ALIGNMENT: usize = align_of::<u64>();
/// A match or target begins with its length, its name, and its revision in the last byte.
const EXTENSION_HEADER: usize = 32;
const DROP: i32 = -libc::NF_DROP - 1;
const RETURN: i32 = -libc::NF_REPEAT - 1;
/// The name of the target that marks the start of a chain, and of the chain that ends the table.
const MARKER: &str = "ERROR";

/// What differs between `ipt_entry` and `ip6t_entry`.
struct Layout {
    table_names: &'static str,
    domain: Domain,
    level: i32,
    /// The addresses, interfaces and protocol to match come first, and take this many bytes.
    selector_length: usize,
    protocol_at: usize,
    /// Where the entry's target begins. The entry's length follows it.
    target_offset_at: usize,
    matches_at: usize,
}

impl Layout {
    fn of(family: Family) -> &'static Self {
        match family {
            Family::V4 => &Self {
                table_names: "/proc/thread-self/net/ip_tables_names",
                domain: Domain::IPV4,
                level: libc::IPPROTO_IP,
                selector_length: 84,
                protocol_at: 80,
                target_offset_at: 88,
                matches_at: 112,
            },
            Family::V6 => &Self {
                table_names: "/proc/thread-self/net/ip6_tables_names",
                domain: Domain::IPV6,
                level: libc::IPPROTO_IPV6,
                selector_length: 133,
                protocol_at: 128,
                target_offset_at: 140,
                matches_at: 168,
            },
        }
    }
}

/// A rule, a policy, or a marker that begins or ends a chain.
struct Entry<'a> {
    offset: u32,
    bytes: &'a [u8],
    target_at: usize,
    target: Extension,
}

impl Entry<'_> {
    /// The standard target has no name, and holds a verdict if negative, or else the offset of
    /// the entry to go on with.
    fn verdict(&self) -> Option<i32> {
        if !self.target.name.is_empty() {
            return None;
        }
        word(&self.target.data, 0).map(u32::cast_signed)
    }

    /// A chain that is not built in begins with an `ERROR` target that holds its name.
    fn begins_chain(&self) -> Option<String> {
        if self.target.name == MARKER {
            self.target.text(0)
        } else {
            None
        }
    }
}

struct Placed<'a> {
    entry: Entry<'a>,
    chain: String,
    role: Role,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    Marker,
    Rule,
    /// A built-in chain's policy, or the return that ends any other.
    End,
}

pub struct LegacyTable {
    family: Family,
    name: String,
    socket: Socket,
    valid_hooks: u32,
    /// For each hook, the offsets of its chain's first entry and of its policy.
    starts: [u32; 5],
    policies: [u32; 5],
    block: Vec<u8>,
}

impl LegacyTable {
    /// False too if we are not root, which alone may find that out.
    pub fn is_in_use(family: Family, name: &str) -> bool {
        let in_use = fs::read_to_string(Layout::of(family).table_names).unwrap_or_default();
        in_use.lines().any(|it| it == name)
    }

    /// The table's size, and where its built-in chains begin and end.
    pub fn shape(family: Family, name: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(Self::open(family, name)?.map(|(_, info)| info))
    }

    fn open(family: Family, name: &str) -> io::Result<Option<(Socket, Vec<u8>)>> {
        const INFO_WORDS: usize = 13;
        // To ask about a table that is not in use would create it.
        if !Self::is_in_use(family, name) {
            return Ok(None);
        }
        let socket = Socket::new(Layout::of(family).domain, Type::DGRAM, None)?;
        let info = get(&socket, family, GET_INFO, request(name, &[0; INFO_WORDS]))?;
        Ok(Some((socket, info)))
    }

    /// `None` unless [`Self::is_in_use`].
    pub fn read(family: Family, name: &str) -> io::Result<Option<Self>> {
        let Some((socket, info)) = Self::open(family, name)? else {
            return Ok(None);
        };
        // `ipt_getinfo` holds the valid hooks, five starts, five policies, a count and a size.
        let field = |index: usize| word(&info, NAME_LENGTH + 4 * index).unwrap_or_default();
        let size = field(12);
        let mut buffer = request(name, &[size]);
        let block_at = buffer.len().next_multiple_of(ALIGNMENT);
        buffer.resize(block_at + size as usize, 0);
        let block = get(&socket, family, GET_ENTRIES, buffer)?.split_off(block_at);
        Ok(Some(Self {
            family,
            name: name.into(),
            socket,
            valid_hooks: field(0),
            starts: std::array::from_fn(|hook| field(1 + hook)),
            policies: std::array::from_fn(|hook| field(6 + hook)),
            block,
        }))
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.entries()
            .any(|entry| entry.begins_chain().is_some_and(|it| it == name))
    }

    /// The rules of every chain. Each one's id is its offset.
    pub fn rules(&self) -> Vec<ForeignRule> {
        let chain_at = |marker: Entry| {
            let first_rule = marker.offset as usize + marker.bytes.len();
            Some((first_rule as i32, marker.begins_chain()?))
        };
        let chains: HashMap<_, _> = self.entries().filter_map(chain_at).collect();
        let rules = self
            .entries_in_chains()
            .into_iter()
            .filter(|it| it.role == Role::Rule);
        rules
            .map(|it| self.describe(&it.entry, &it.chain, &chains))
            .collect()
    }

    pub fn list(&self, extent: Extent) -> Listing {
        let ends = self
            .entries_in_chains()
            .into_iter()
            .filter(|it| it.role == Role::End);
        let chains = ends.filter_map(|end| {
            Some(Chain {
                name: extent.chains.iter().find(|name| **name == end.chain)?,
                policy_drops: end.entry.verdict() == Some(DROP),
            })
        });
        Listing {
            is_in_use: true,
            chains: chains.collect(),
            rules: self.rules(),
        }
    }

    fn describe(&self, entry: &Entry, chain: &str, chains: &HashMap<i32, String>) -> ForeignRule {
        let layout = Layout::of(self.family);
        let length = address_length(self.family);
        let selector = &entry.bytes[..layout.selector_length];
        // The source comes first, then the destination, and then their two masks.
        let one_destination = selector[3 * length..][..length]
            .iter()
            .all(|it| *it == 0xff);
        // The protocol is followed by flags, and those end with the tests that are inverted.
        let (others, [protocol, _, .., inverted]) = selector.split_at(layout.protocol_at) else {
            return ForeignRule::default();
        };
        let mut rule = ForeignRule {
            chain: chain.into(),
            id: entry.offset.into(),
            is_selective: others.iter().any(|byte| *byte != 0) || *inverted != 0,
            destination: if one_destination {
                address(&selector[length..][..length])
            } else {
                None
            },
            action: match entry.verdict() {
                Some(DROP) => Action::Refuse,
                Some(RETURN) => Action::Return,
                Some(offset) => (chains.get(&offset).cloned()).map_or(Action::Other, Action::Jump),
                None => entry.target.action(length),
            },
            ..ForeignRule::default()
        };
        if *protocol != 0 {
            rule.match_protocol(*protocol);
        }
        let mut matches = &entry.bytes[layout.matches_at..entry.target_at];
        while let Some(extension) = take_extension(&mut matches) {
            extension.describe_match(&mut rule);
        }
        rule
    }

    fn entries_in_chains(&self) -> Vec<Placed<'_>> {
        let mut placed = Vec::<Placed>::new();
        let mut chain = String::new();
        for entry in self.entries() {
            let hook = self.hook_starting_at(entry.offset);
            let name = entry.begins_chain();
            let role = if name.is_some() {
                Role::Marker
            } else {
                Role::Rule
            };
            if let Some(name) = name.or(hook.map(String::from)) {
                chain = name;
                if let Some(last) = placed.last_mut() {
                    last.role = Role::End;
                }
            }
            let chain = chain.clone();
            placed.push(Placed { entry, chain, role });
        }
        placed
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let layout = Layout::of(self.family);
        let mut rest = &self.block[..];
        std::iter::from_fn(move || {
            let offset = (self.block.len() - rest.len()) as u32;
            let target_at = usize::from(half_word(rest, layout.target_offset_at)?);
            let length = usize::from(half_word(rest, layout.target_offset_at + 2)?);
            let bytes = rest.split_off(..length)?;
            if target_at < layout.matches_at {
                return None;
            }
            let mut target = bytes.get(target_at..)?;
            Some(Entry {
                offset,
                bytes,
                target_at,
                target: take_extension(&mut target)?,
            })
        })
    }

    fn hook_starting_at(&self, offset: u32) -> Option<&'static str> {
        let is_here =
            |&hook: &usize| self.valid_hooks & 1 << hook != 0 && self.starts[hook] == offset;
        (0..HOOKS.len()).find(is_here).map(|hook| HOOKS[hook])
    }
}

fn get(socket: &Socket, family: Family, option: i32, mut buffer: Vec<u8>) -> io::Result<Vec<u8>> {
    let value = buffer.as_mut_ptr().cast();
    let mut length = buffer.len() as libc::socklen_t;
    let descriptor = socket.as_raw_fd();
    let level = Layout::of(family).level;
    // SAFETY: `value` points to `length` bytes that nothing else uses during the call.
    let code = unsafe { libc::getsockopt(descriptor, level, option, value, &mut length) };
    Ok(nix::Error::result(code).map(|_| buffer)?)
}

/// Every request begins with the table's name, and goes on with 32-bit numbers.
fn request(table: &str, words: &[u32]) -> Vec<u8> {
    let mut request = table.as_bytes().to_vec();
    request.resize(NAME_LENGTH, 0);
    request.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
    request
}

fn take_extension(bytes: &mut &[u8]) -> Option<Extension> {
    let whole = bytes.split_off(..usize::from(half_word(bytes, 0)?))?;
    let ([_, _, name @ .., revision], data) = whole.split_first_chunk::<EXTENSION_HEADER>()?;
    let name = std::ffi::CStr::from_bytes_until_nul(name).ok()?;
    Some(Extension {
        name: name.to_string_lossy().into_owned(),
        revision: *revision,
        data: data.into(),
    })
}
