//! What is known of each named list at one moment.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use compact_str::CompactString;
use foldhash::HashMap;
use sha2::{Digest, Sha256};

use crate::model::{
    Family, ListName, RangeEntry, RangeList, Ranges, SourceRangeList, is_dns_subdomain,
};

#[derive(Debug, Clone)]
pub enum ListState {
    Read(Arc<List>),
    Missing,
    /// Lists cannot be read, and the kernel did not hold this one.
    Unreadable,
}

#[derive(Debug)]
pub struct List {
    pub addresses: Ranges,
    /// The objects in force. There are none if the addresses were read back from the kernel.
    pub parts: Vec<Arc<SourceRangeList>>,
    digest: OnceLock<u64>,
}

impl List {
    pub fn new(addresses: Ranges, parts: Vec<Arc<SourceRangeList>>) -> Arc<Self> {
        Arc::new(Self {
            addresses,
            parts,
            digest: OnceLock::new(),
        })
    }

    /// Depends on the addresses alone, and not on how they are written or split.
    pub fn digest(&self) -> u64 {
        let of = |family: Family| self.addresses[family].digest();
        *(self.digest).get_or_init(|| of(Family::V4) ^ of(Family::V6).rotate_left(1))
    }
}

impl ListState {
    /// A list that is known only by its addresses.
    pub fn of_addresses(addresses: Ranges) -> Self {
        Self::Read(List::new(addresses, Vec::new()))
    }

    pub fn addresses(&self) -> Option<&Ranges> {
        match self {
            Self::Read(list) => Some(&list.addresses),
            Self::Missing | Self::Unreadable => None,
        }
    }

    /// True only for copies of one reading, and not for two that hold the same addresses.
    pub fn is_same_version(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Read(ours), Self::Read(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => self.is_alike(other),
        }
    }

    /// Whether a guard would treat the two alike, whatever their addresses.
    pub(super) fn is_alike(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Read(ours), Self::Read(theirs)) => {
                ours.parts.is_empty() == theirs.parts.is_empty()
            }
            (Self::Missing, Self::Missing) | (Self::Unreadable, Self::Unreadable) => true,
            _ => false,
        }
    }

    /// The narrowest entry that holds an address, and the part that it stands in.
    pub fn narrowest(&self, address: IpAddr) -> Option<(&RangeList, &RangeEntry)> {
        let Self::Read(list) = self else {
            return None;
        };
        let parts = list.parts.iter().map(|part| &part.ranges);
        let entries = parts.filter_map(|part| Some((part, part.narrowest(address)?)));
        entries.max_by_key(|(_, entry)| entry.range.prefix_len())
    }
}

/// Every list. A copy shares their contents.
#[derive(Debug, Clone, Default)]
pub struct Lists(HashMap<ListName, ListState>);

impl Lists {
    /// A list that nobody has named is missing.
    pub fn get(&self, name: &str) -> &ListState {
        self.0.get(name).unwrap_or(&ListState::Missing)
    }

    pub fn addresses(&self, name: &str) -> Option<&Ranges> {
        self.get(name).addresses()
    }

    pub fn set(&mut self, name: ListName, state: ListState) {
        match state {
            ListState::Missing => self.0.remove(&name),
            state => self.0.insert(name, state),
        };
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ListName, &ListState)> {
        self.0.iter()
    }
}

/// What the kernel knows a list by: its name, as far as that fits in the name of a set.
pub fn label(list: &str) -> CompactString {
    if list.len() <= 200 && is_dns_subdomain(list) {
        return list.into();
    }
    hex::encode(&Sha256::digest(list)[..16]).into()
}
