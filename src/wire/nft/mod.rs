//! nf_tables' messages. Attribute numbers are those of `linux/netfilter/nf_tables.h`.

mod batch;
mod chain;
mod dump;
mod field;
mod key;
pub mod numbers;
mod rule;
mod set;

pub use batch::Batch;
pub use chain::{BaseChain, Hook};
pub use dump::{ChainDump, Element, RuleDump, SetDump, TableDump, comment, verdict_target};
pub use field::Field;
pub use key::Key;
pub use rule::{Limit, Rule, Verdict};
pub use set::{Elements, SetKind};

use crate::model::Family;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(u8)]
pub enum TableFamily {
    Inet = 1,
    Ip = 2,
    Netdev = 5,
    Ip6 = 10,
}

impl From<Family> for TableFamily {
    fn from(family: Family) -> Self {
        match family {
            Family::V4 => Self::Ip,
            Family::V6 => Self::Ip6,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Table {
    pub family: TableFamily,
    pub name: &'static str,
}

/// The low byte of a message's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    AddTable = 0,
    GetTables = 1,
    DeleteTable = 2,
    AddChain = 3,
    GetChains = 4,
    DeleteChain = 5,
    AddRule = 6,
    GetRules = 7,
    DeleteRules = 8,
    AddSet = 9,
    GetSets = 10,
    DeleteSet = 11,
    AddElements = 12,
    GetElements = 13,
    DeleteElements = 14,
    NewGeneration = 15,
    GetGeneration = 16,
    AddCounter = 18,
    GetCounters = 19,
    DeleteCounter = 20,
}

impl Operation {
    pub fn kind(self) -> u16 {
        (libc::NFNL_SUBSYS_NFTABLES as u16) << 8 | self as u16
    }

    pub fn header(self, family: TableFamily, flags: i32) -> super::Header {
        super::Header {
            kind: self.kind(),
            flags: flags as u16,
            family: family as u8,
            resource: 0,
        }
    }
}

impl Table {
    /// Only the socket that set this flag may write to the table, until that socket closes.
    pub const OWNED: u32 = 2;
    /// The table stays when its owner's socket closes. Linux has this from 6.9 on.
    pub const PERSISTENT: u32 = 4;
}
