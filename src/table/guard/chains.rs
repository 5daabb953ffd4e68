//! The guard and limiter chains in the kernel, and the work of keeping them on the newest lists.

use std::collections::BTreeSet;

use compact_str::CompactString;
use foldhash::HashMap;

use super::chain::{Label, Versions};
use super::filter::OwnSets;
use super::lists::{ListKey, NamedLists};
use super::source_chain::SourceChain;
use crate::firewall::label;
use crate::model::{Family, Listing};
use crate::table::base::register::{self, Id};
use crate::table::base::{
    BUDGET, Edits, Epoch, FIRST_EPOCH, Ids, Progress, ROOM_FOR_A_STEP, ReadBack, Store, Version,
    finish,
};
use crate::table::interval_sets::IntervalSets;
use crate::wire::nft::Verdict;

/// In intervals. Such a list is written ahead of any longer one.
const SHORT_LIST: usize = BUDGET / 4;

#[derive(Debug)]
pub struct ChainState {
    pub family: Family,
    pub chain: SourceChain,
    /// The sets that its rules name, if it has rules yet. It is a user of those, and of its own sets.
    pub written: Option<Versions>,
    made: Epoch,
}

#[derive(Debug, Default)]
pub struct GuardChains {
    pub store: Store<Id, ChainState>,
    ids: HashMap<(Family, SourceChain), Id>,
    lists: NamedLists,
    /// Those whose rules may name an older version of a list than is ready.
    stale: BTreeSet<Id>,
    /// A list waits for one, though longer ones are still being filled.
    awaits_grace_period: bool,
}

fn sets_of(versions: &Versions) -> impl Iterator<Item = &CompactString> {
    versions.values().flat_map(Version::sets)
}

impl GuardChains {
    pub fn read_back(found: &mut ReadBack, sets: &mut IntervalSets) -> Self {
        let mut chains = Self::default();
        for map in SourceChain::MAPS {
            chains.read_back_map(map, found, sets);
        }
        chains
    }

    fn read_back_map(&mut self, map: &str, found: &mut ReadBack, sets: &mut IntervalSets) {
        found.each(map, |found, element| {
            let id = found.id(element.key())?;
            let name = element
                .target()
                .filter(|target| *target == SourceChain::name(map, id))?;
            let dump = found.dump.chains.get(&name)?;
            let (chain, versions) = SourceChain::parse(map, &dump.rules, found.options)?;
            let is_it = |&family: &Family| {
                chain
                    .rules(family, &versions)
                    .is_some_and(|it| dump.holds(&it))
            };
            let family = Family::ALL.into_iter().find(is_it)?;
            found.dump.chains.remove(&name);

            sets.share(sets_of(&versions).chain(chain.own_sets()));
            for (label, version) in &versions {
                (self.lists).add_found_user((label.clone(), family), id, version, sets);
            }
            self.ids.insert((family, chain.clone()), id);
            self.stale.insert(id);
            let state = ChainState {
                family,
                chain,
                written: Some(versions),
                made: FIRST_EPOCH,
            };
            self.store.insert_idle(id, state, FIRST_EPOCH);
            Some(())
        });
    }

    pub fn set_list(&mut self, name: &str, listing: Option<&Listing>) {
        self.lists.set(label(name), listing);
    }

    /// Whether every rule has the list's edits from before this transaction.
    pub fn has_list_as_of(&self, name: &str, epoch: Epoch) -> bool {
        let label = label(name);
        let in_use = Family::ALL.map(|family| self.lists.in_use.get(&(label.clone(), family)));
        (in_use.into_iter().flatten())
            .all(|list| list.set.is_as_new_as(epoch) && list.chains.is_disjoint(&self.stale))
    }

    pub fn has_stale_lists(&self) -> bool {
        !self.stale.is_empty() || !self.lists.stale.is_empty()
    }

    pub fn awaits_grace_period(&self) -> bool {
        self.awaits_grace_period && self.has_stale_lists()
    }

    pub fn id_of(&self, family: Family, chain: SourceChain) -> Option<Id> {
        self.ids.get(&(family, chain)).copied()
    }

    /// Makes the caller a user of the chain. [`Self::write`] must follow.
    pub fn acquire(
        &mut self,
        (family, chain): (Family, SourceChain),
        own_sets: &OwnSets,
        ids: &mut Ids,
        sets: &mut IntervalSets,
    ) -> Id {
        if let Some(id) = self.id_of(family, chain.clone()) {
            self.store.acquire(&id);
            return id;
        }
        let id = ids.take();
        for name in chain.own_sets() {
            match own_sets.get(name) {
                Some(addresses) => sets.acquire(name, addresses),
                None => sets.share([name]),
            }
        }
        for label in chain.lists() {
            self.lists.add_user((label.clone(), family), id);
        }
        self.ids.insert((family, chain.clone()), id);
        let state = ChainState {
            family,
            chain,
            written: None,
            made: 0,
        };
        self.store.insert(id, state);
        id
    }

    /// Done once a filter may lead to it, and its lists have the edits from before `as_of`.
    pub fn write(
        &mut self,
        id: Id,
        as_of: Epoch,
        sets: &mut IntervalSets,
        edits: &mut Edits,
    ) -> Progress {
        let Some(state) = self.store.get(&id) else {
            return Progress::Done;
        };
        let family = state.family;
        let chain = state.chain.clone();
        let mut progress = match state.written {
            None => sets.fill(chain.own_sets(), edits),
            Some(_) => Progress::Done,
        };
        if !self.lists.stale.is_empty() {
            for label in chain.lists() {
                progress = progress.and_then(|| {
                    self.write_list_as_of(&(label.clone(), family), as_of, sets, edits)
                });
            }
        }
        finish!(progress);
        finish!(self.write_rules(id, sets, edits));
        // A packet that began before a chain was made would find that chain empty.
        match self.store.get(&id) {
            Some(state) if !edits.is_settled(state.made) => Progress::Waiting,
            _ => Progress::Done,
        }
    }

    /// Brings each chain to the lists as they now read. Short lists go first.
    pub fn write_lists(&mut self, sets: &mut IntervalSets, edits: &mut Edits) -> Progress {
        self.awaits_grace_period = false;
        // Each transaction starts at another list, so that a huge one holds up no other for long.
        let mut keys = Vec::from_iter(self.lists.stale.iter().cloned());
        let start = (edits.now as usize).checked_rem(keys.len()).unwrap_or(0);
        keys.rotate_left(start);
        for longest in [SHORT_LIST, usize::MAX] {
            for key in &keys {
                finish!(self.advance_list(key, longest, sets, edits));
            }
            while let Some(&id) = self.stale.first() {
                finish!(self.write_rules(id, sets, edits));
            }
        }
        for key in &keys {
            let Some(list) = self.lists.in_use.get_mut(key) else {
                continue;
            };
            match list.set.write_next_base(sets, edits) {
                Progress::OutOfRoom => return Progress::OutOfRoom,
                _ if list.set.has_work() => {}
                _ => _ = self.lists.stale.remove(key),
            }
        }
        match self.has_stale_lists() {
            true => Progress::Waiting,
            false => Progress::Done,
        }
    }

    /// Leaves a list alone if it has more than `longest` intervals to write. It never waits.
    fn advance_list(
        &mut self,
        key: &ListKey,
        longest: usize,
        sets: &mut IntervalSets,
        edits: &mut Edits,
    ) -> Progress {
        let Some(list) = self.lists.in_use.get_mut(key) else {
            return Progress::Done;
        };
        // Its chains get to one version before the next is begun, so that all of them get there.
        if !list.chains.is_disjoint(&self.stale)
            || list.set.begin_version(sets, edits.now) > longest
        {
            return Progress::Done;
        }
        match self.write_version(key, sets, edits) {
            Progress::Waiting => self.awaits_grace_period = true,
            done_or_out_of_room => return done_or_out_of_room,
        }
        Progress::Done
    }

    fn write_list_as_of(
        &mut self,
        key: &ListKey,
        as_of: Epoch,
        sets: &mut IntervalSets,
        edits: &mut Edits,
    ) -> Progress {
        while (self.lists.in_use.get(key)).is_some_and(|list| !list.set.is_as_new_as(as_of)) {
            finish!(self.write_version(key, sets, edits));
        }
        Progress::Done
    }

    fn write_version(
        &mut self,
        key: &ListKey,
        sets: &mut IntervalSets,
        edits: &mut Edits,
    ) -> Progress {
        let Some(list) = self.lists.in_use.get_mut(key) else {
            return Progress::Done;
        };
        let before = list.set.ready().cloned();
        let progress = list.set.write_version(sets, edits);
        if list.set.ready() != before.as_ref() {
            let is_written = |id: &&Id| self.store.get(id).is_some_and(|it| it.written.is_some());
            self.stale.extend(list.chains.iter().filter(is_written));
        }
        progress
    }

    /// All of the chain's lists must be ready.
    fn write_rules(&mut self, id: Id, sets: &mut IntervalSets, edits: &mut Edits) -> Progress {
        let Some(state) = self.store.get_mut(&id) else {
            self.stale.remove(&id);
            return Progress::Done;
        };
        if state.written.is_some() && !self.stale.contains(&id) {
            return Progress::Done;
        }
        let ready = |label: &Label| {
            Some((
                label.clone(),
                self.lists.ready(label, state.family)?.clone(),
            ))
        };
        let versions = Versions::from_iter(state.chain.lists().filter_map(ready));
        if state.written.as_ref() != Some(&versions) {
            let Some(rules) = state.chain.rules(state.family, &versions) else {
                return Progress::Waiting;
            };
            if !edits.has_room(Edits::weight_of(&rules) + ROOM_FOR_A_STEP) {
                return Progress::OutOfRoom;
            }
            let map = state.chain.map();
            let name = SourceChain::name(map, id);
            if state.written.is_none() {
                edits.add_chain(&name, None);
                edits
                    .add(map)
                    .verdict(&register::key(id), Verdict::Goto(&name));
                state.made = edits.now;
            }
            edits.set_rules(&name, &rules);
            edits.charge_for_set_searches(
                state.chain.lists().count() + state.chain.own_sets().count(),
            );
            sets.share(sets_of(&versions));
            let old = state.written.replace(versions).unwrap_or_default();
            sets.release(sets_of(&old), edits.now);
        }
        self.stale.remove(&id);
        Progress::Done
    }

    pub fn collect_garbage(
        &mut self,
        ids: &mut Ids,
        sets: &mut IntervalSets,
        edits: &mut Edits,
    ) -> bool {
        let Some((id, state)) = self.store.take_unused(edits) else {
            return false;
        };
        if let Some(versions) = &state.written {
            let map = state.chain.map();
            edits.delete(map, &register::key(id));
            edits.delete_chain(&SourceChain::name(map, id));
            // The kernel tells its listeners of each rule that goes with the chain.
            edits.charge(state.chain.size());
            sets.release(sets_of(versions), edits.now);
        }
        sets.release(state.chain.own_sets(), edits.now);
        for label in state.chain.lists() {
            (self.lists).remove_user(&(label.clone(), state.family), id, sets, edits.now);
        }
        if self.id_of(state.family, state.chain.clone()) == Some(id) {
            self.ids.remove(&(state.family, state.chain));
        }
        self.stale.remove(&id);
        ids.give_back(id);
        true
    }
}
