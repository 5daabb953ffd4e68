//! When each endpoint's slow start began. No rule reads this: it is for the next process.

use std::net::IpAddr;

use foldhash::HashSet;
use jiff::Timestamp;

use super::balancing::backends;
use super::base::register;
use super::base::{Declaration, PoolKind, SetName, per_family};
use crate::model::{Family, ObjectId};
use crate::wire::address;
use crate::wire::nft::{Field, Key, SetKind, TableDump};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WarmingNote {
    pub address: IpAddr,
    /// A hash of the Service's name.
    service: u32,
    /// Unix time in seconds.
    since: u32,
}

impl WarmingNote {
    pub fn new(service: &ObjectId, address: IpAddr, since: Timestamp) -> Self {
        Self {
            address,
            service: service.stable_hash() as u32,
            since: since.as_second() as u32,
        }
    }

    /// `None` if it is another Service's.
    pub fn since(&self, service: &ObjectId) -> Option<Timestamp> {
        let since = Timestamp::from_second(self.since.into()).ok();
        since.filter(|_| self.service == service.stable_hash() as u32)
    }

    pub(super) fn set(family: Family) -> SetName {
        per_family("warming", family)
    }

    pub(super) fn key(self) -> Key {
        Key::from(self.address)
            .number(self.service)
            .number(self.since)
    }

    pub(super) fn parse(key: &[u8]) -> Option<Self> {
        let (head, numbers) = key.split_last_chunk::<8>()?;
        Some(Self {
            address: address(head)?,
            service: register::parse(&numbers[..4])?,
            since: register::parse(&numbers[4..])?,
        })
    }
}

pub fn declarations() -> Vec<Declaration> {
    Vec::from(Family::ALL.map(|family| {
        let key = [Field::Destination(family), Field::Mark, Field::Mark];
        Declaration::new(WarmingNote::set(family), &key, SetKind::Plain)
    }))
}

/// What an earlier process knew of endpoints.
#[derive(Debug, Default)]
pub struct FoundEndpoints {
    /// Of all Services.
    pub addresses: HashSet<IpAddr>,
    pub warming: Vec<WarmingNote>,
}

impl FoundEndpoints {
    pub(super) fn add_table(&mut self, table: &TableDump) {
        let elements = |set: SetName| {
            table
                .sets
                .get(set.as_str())
                .into_iter()
                .flat_map(|it| it.elements())
        };
        for kind in PoolKind::all() {
            let found = elements(backends(kind)).filter_map(|it| kind.parse(it.value()));
            self.addresses.extend(found.map(|it| it.address));
        }
        for family in Family::ALL {
            let notes = elements(WarmingNote::set(family));
            (self.warming).extend(notes.filter_map(|it| WarmingNote::parse(it.key())));
        }
    }
}
