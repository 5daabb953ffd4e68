//! The address sets in the kernel. Each is there once, for as long as a guard names it.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use aya::maps::{HashMap as BpfHashMap, MapData, MapError};
use foldhash::HashMap;

use super::conditions::SetName;
use super::layout::{Page, PageKey, SET_CLUSTER_SOURCES, SET_NODE_PORT_ADDRESSES};
use super::pages::lay_out;
use crate::model::{AddressSet, Family, ListName, PerFamily, Ranges};

pub struct Sets {
    pages: BpfHashMap<MapData, PageKey, Page>,
    /// For each written set, a digest of each page by its number.
    digests: HashMap<u32, PerFamily<Vec<u64>>>,
    /// It is keyed, so that nobody can make a page that passes for another.
    hasher: RandomState,
    used: HashMap<SetName, UsedSet>,
    last_id: u32,
    /// Every list, used or not.
    lists: HashMap<ListName, Ranges>,
}

struct UsedSet {
    id: u32,
    users: usize,
}

impl Sets {
    pub fn new(pages: BpfHashMap<MapData, PageKey, Page>) -> Self {
        Self {
            pages,
            digests: HashMap::default(),
            hasher: RandomState::new(),
            used: HashMap::default(),
            last_id: SET_NODE_PORT_ADDRESSES,
            lists: HashMap::default(),
        }
    }

    /// Returns the set's id, and whether it could be written. One that could not refuses nobody,
    /// and must be released like any other.
    pub fn acquire(&mut self, name: &SetName) -> (u32, Result<(), MapError>) {
        if let Some(set) = self.used.get_mut(name) {
            set.users += 1;
            return (set.id, Ok(()));
        }
        let ranges = match name {
            SetName::ClusterSources => return (SET_CLUSTER_SOURCES, Ok(())),
            SetName::Own(addresses) => {
                let mut ranges = Ranges::nobody();
                ranges[addresses.family()] = addresses.clone();
                Some(ranges)
            }
            SetName::List(list) => self.lists.get(list).cloned(),
        };
        let id = self.unused_id();
        self.used.insert(name.clone(), UsedSet { id, users: 1 });
        (id, self.replace(id, ranges.as_ref()))
    }

    pub fn release(&mut self, name: &SetName) {
        let Some(set) = self.used.get_mut(name) else {
            return;
        };
        set.users -= 1;
        if set.users == 0 {
            let id = set.id;
            self.used.remove(name);
            self.erase(id);
            self.digests.remove(&id);
        }
    }

    pub fn set_list(&mut self, name: ListName, ranges: Option<Ranges>) -> Result<(), MapError> {
        let id = self.used.get(&SetName::List(name.clone())).map(|it| it.id);
        let outcome = id.map_or(Ok(()), |id| self.replace(id, ranges.as_ref()));
        match ranges {
            Some(ranges) => self.lists.insert(name, ranges),
            None => self.lists.remove(&name),
        };
        outcome
    }

    /// The set's users must be paused. Without `ranges`, or after an error, the set has no pages,
    /// and the program knows neither who is inside it nor who is outside.
    pub fn replace(&mut self, id: u32, ranges: Option<&Ranges>) -> Result<(), MapError> {
        let mut digests = self.digests.remove(&id).unwrap_or_default();
        let outcome = ranges.map(|ranges| {
            (Family::ALL.into_iter())
                .try_for_each(|it| self.write(id, &ranges[it], &mut digests[it]))
        });
        self.digests.insert(id, digests);
        if !matches!(outcome, Some(Ok(()))) {
            self.erase(id);
        }
        outcome.unwrap_or(Ok(()))
    }

    /// Writes only the pages that differ.
    fn write(&mut self, id: u32, set: &AddressSet, digests: &mut Vec<u64>) -> Result<(), MapError> {
        let mut count = 0;
        lay_out(set, |number, page| {
            let index = number as usize;
            count = count.max(index + 1);
            digests.resize(digests.len().max(count), 0);
            let digest = self.hasher.hash_one(page);
            if std::mem::replace(&mut digests[index], digest) == digest {
                return Ok(());
            }
            self.pages
                .insert(PageKey::new(id, set.family(), number), page, 0)
        })?;
        self.remove_pages(id, set.family(), count..digests.len());
        digests.truncate(count);
        Ok(())
    }

    fn erase(&mut self, id: u32) {
        let digests = self
            .digests
            .get_mut(&id)
            .map(std::mem::take)
            .unwrap_or_default();
        for family in Family::ALL {
            self.remove_pages(id, family, 0..digests[family].len());
        }
    }

    fn remove_pages(&mut self, id: u32, family: Family, numbers: Range<usize>) {
        for number in numbers {
            // This fails only for a page that was never written.
            _ = self.pages.remove(&PageKey::new(id, family, number as u32));
        }
    }

    fn unused_id(&mut self) -> u32 {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if self.last_id > SET_NODE_PORT_ADDRESSES && !self.digests.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }
}
