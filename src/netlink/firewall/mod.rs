//! Other programs' rules: iptables in both of its back ends, and kube-proxy's nftables table.

mod extension;
mod hooks;
pub mod ipset;
pub mod ipvs;
pub mod legacy;
pub mod nft;

use std::net::{IpAddr, SocketAddr};
use std::{fmt, io};

use super::Socket;
use crate::model::{Family, Protocol};
pub use extension::{ConnectionTest, Extension};
pub use hooks::{HookedChain, dropping_nftables_forward_chains, hooked_chains};
use legacy::LegacyTable;

/// What we understand of another program's rule.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ForeignRule {
    pub chain: String,
    /// Its handle in nf_tables, or its place in an iptables-legacy table.
    pub id: u64,
    pub comment: Option<String>,
    /// It tests more than whether a packet is TCP or UDP, and whether it opens a connection.
    pub is_selective: bool,
    /// It is only for connections in other states.
    pub skips_new_connections: bool,
    pub destination: Option<IpAddr>,
    pub protocol: Option<Protocol>,
    pub destination_port: Option<u16>,
    /// The nftables set or the `recent` list in which it looks a packet up.
    pub list: Option<String>,
    pub uses_ipset: bool,
    pub action: Action,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Action {
    /// It drops or rejects the packet.
    Refuse,
    /// A `goto` counts too.
    Jump(String),
    Return,
    Dnat(SocketAddr),
    #[default]
    Other,
}

impl ForeignRule {
    /// Notes that it tests for this protocol.
    pub(super) fn match_protocol(&mut self, number: u8) {
        self.protocol = Protocol::from_number(number);
        self.is_selective |= !matches!(self.protocol, Some(Protocol::Tcp | Protocol::Udp));
    }
}

/// The part of a table that is read.
#[derive(Debug, Clone, Copy)]
pub struct Extent {
    pub table: &'static str,
    pub chains: &'static [&'static str],
    /// The rules of all other chains are wanted too.
    pub is_whole: bool,
}

/// What was read of a table.
#[derive(Debug, Default)]
pub struct Listing {
    pub is_in_use: bool,
    /// Those that the [`Extent`] names, if they exist.
    pub chains: Vec<Chain>,
    /// Those of one chain are in the order that they run.
    pub rules: Vec<ForeignRule>,
}

#[derive(Debug)]
pub struct Chain {
    pub name: &'static str,
    pub policy_drops: bool,
}

impl Listing {
    pub fn chain(&self, name: &str) -> Option<&Chain> {
        self.chains.iter().find(|chain| chain.name == name)
    }

    pub fn rules_of(&self, chain: &str) -> impl Iterator<Item = &ForeignRule> {
        self.rules.iter().filter(move |rule| rule.chain == chain)
    }
}

/// A change to a table, made as a whole or not at all.
#[derive(Debug, Default)]
pub struct Edit {
    /// The one built-in chain that can be among them is POSTROUTING, in iptables-nft.
    pub new_chains: Vec<&'static str>,
    pub deletions: Vec<ForeignRule>,
    pub additions: Vec<NewRule>,
    /// Each goes if it is then empty and nothing jumps to it. So does a table that is left empty.
    pub unwanted_chains: Vec<String>,
}

impl Edit {
    pub fn is_empty(&self) -> bool {
        self.deletions.is_empty() && self.additions.is_empty()
    }
}

#[derive(Debug)]
pub struct NewRule {
    pub place: Place,
    pub matches: Vec<Extension>,
    /// Without one, it accepts the packet.
    pub target: Option<Extension>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place {
    pub chain: String,
    /// The id of the rule that follows. Without one, it is the chain's end.
    pub before: Option<u64>,
}

/// One of the four iptables programs. Each has tables of its own, and a packet meets them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Iptables {
    pub family: Family,
    pub legacy: bool,
}

impl Iptables {
    pub fn all() -> impl Iterator<Item = Self> {
        let in_both_families = |legacy| Family::ALL.map(|family| Self { family, legacy });
        [false, true].into_iter().flat_map(in_both_families)
    }

    /// The rules of one chain, or of all. A table that is not in use reads as empty.
    pub fn rules(
        self,
        socket: &mut Socket,
        table: &str,
        chain: Option<&str>,
    ) -> io::Result<Vec<ForeignRule>> {
        if !self.legacy {
            return nft::rules(socket, self.family, table, chain);
        }
        let table = LegacyTable::read(self.family, table)?;
        let mut rules = table.map(|table| table.rules()).unwrap_or_default();
        rules.retain(|rule| chain.is_none_or(|chain| rule.chain == chain));
        Ok(rules)
    }

    pub fn list(self, socket: &mut Socket, extent: Extent) -> io::Result<Listing> {
        if !self.legacy {
            return nft::list(socket, self.family, extent);
        }
        let table = LegacyTable::read(self.family, extent.table)?;
        Ok(table.map(|table| table.list(extent)).unwrap_or_default())
    }

    /// Reads a table, and makes the edit that `decide` asks for. Says whether there was one.
    pub fn edit(
        self,
        socket: &mut Socket,
        extent: Extent,
        decide: impl Fn(&Listing) -> Edit,
    ) -> io::Result<bool> {
        let edit = decide(&self.list(socket, extent)?);
        if edit.is_empty() {
            return Ok(false);
        }
        if self.legacy {
            LegacyTable::edit(self.family, extent, decide)?;
        } else {
            nft::edit(socket, self.family, extent.table, &edit)?;
        }
        Ok(true)
    }
}

impl fmt::Display for Iptables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program = match self.family {
            Family::V4 => "iptables",
            Family::V6 => "ip6tables",
        };
        write!(
            f,
            "{program}-{}",
            if self.legacy { "legacy" } else { "nft" }
        )
    }
}
