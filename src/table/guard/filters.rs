//! The filters in the kernel. A filter is never edited: a frontend changes over to a new one, so a
//! packet is judged wholly by the old guard or wholly by the new.

use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;

use super::chain::GuardChain;
use super::chains::GuardChains;
use super::filter::{CompiledGuard, Filter, OwnSets, chain_of_policies};
use super::sets::{self, DEFAULTS, OUTSIDERS_ONLY};
use super::source_chain::SourceChain;
use crate::firewall::{Guard, PREFIX_LENGTHS, PolicyMemo};
use crate::model::Family;
use crate::table::base::register::{self, ADMIT, DENY, ID_BITS, Id};
use crate::table::base::{
    Edits, Epoch, FIRST_EPOCH, Ids, Progress, ReadBack, SetName, Store, Trash, finish,
};
use crate::table::interval_sets::IntervalSets;
use crate::wire::address;
use crate::wire::nft::Key;

/// Tenants' plans stay within a budget, but what their earlier plans left is deleted only later.
/// With more chains or sets than this in the table, new chains wait for that.
const CROWDED: usize = 6144;

#[derive(Debug)]
struct FilterState {
    filter: Arc<Filter>,
    /// Those of its chains that the kernel has to hold.
    chains: Vec<Id>,
    /// How many of its elements are written.
    written: usize,
}

#[derive(Debug, Default)]
pub struct Filters {
    store: Store<Id, FilterState>,
    ids: HashMap<Arc<Filter>, Id>,
    pub chains: GuardChains,
    policy_chains: PolicyMemo<GuardChain>,
}

/// A filter's elements: a prefix, or `None` for the default, and the value that it gives.
type Elements = Vec<(Option<IpNet>, u32)>;

fn element(id: Id, range: Option<IpNet>) -> (SetName, Key) {
    match range {
        Some(range) => (
            sets::prefixes(Family::of(range.addr()), range.prefix_len()),
            Key::from(range.addr()).number(id),
        ),
        None => (DEFAULTS.into(), register::key(id)),
    }
}

impl Filters {
    /// `families` has the filters that some frontend uses. Any other may be unfinished.
    pub fn read_back(
        found: &mut ReadBack,
        families: &HashMap<Id, Family>,
        sets: &mut IntervalSets,
    ) -> Self {
        let mut filters = Self {
            chains: GuardChains::read_back(found, sets),
            ..Self::default()
        };
        for (id, mut elements) in read_elements(found) {
            elements.sort_unstable();
            elements.dedup();
            let adopted = families
                .get(&id)
                .and_then(|&family| filters.adopt(id, family, &elements));
            if adopted.is_none() {
                (found.trash).extend(elements.iter().map(|&(range, _)| element(id, range)));
            }
        }
        filters
    }

    fn adopt(&mut self, id: Id, family: Family, elements: &Elements) -> Option<()> {
        let [(None, default), prefixes @ ..] = &elements[..] else {
            return None;
        };
        let outsiders_only = default & OUTSIDERS_ONLY != 0;
        let mut chain_ids = Vec::new();
        let mut chain_of = |value: u32| {
            let bare = value & !OUTSIDERS_ONLY;
            if value != ADMIT && (value != bare) != outsiders_only {
                return None;
            }
            GuardChain::of_verdict(bare).or_else(|| {
                let state = self
                    .chains
                    .store
                    .get(&bare)
                    .filter(|it| it.family == family)?;
                chain_ids.push(bare);
                state.chain.as_guard().cloned()
            })
        };
        let mut filter = Filter {
            family,
            outsiders_only,
            default: chain_of(*default)?,
            prefixes: Vec::new(),
        };
        for &(range, value) in prefixes {
            let range = range.filter(|it| Family::of(it.addr()) == family)?;
            filter.prefixes.push((range, chain_of(value)?));
        }
        // The rules would pass over a prefix of a length that the id does not announce.
        if filter.extra_bits() & !id != 0 {
            return None;
        }
        chain_ids.sort_unstable();
        chain_ids.dedup();
        chain_ids
            .iter()
            .for_each(|chain| _ = self.chains.store.acquire(chain));
        let state = FilterState {
            filter: Arc::new(filter),
            chains: chain_ids,
            written: elements.len(),
        };
        self.ids.insert(state.filter.clone(), id);
        self.store.insert_idle(id, state, FIRST_EPOCH);
        Some(())
    }

    pub fn compile(&mut self, guard: &Arc<Guard>, family: Family) -> CompiledGuard {
        let of_policies = self
            .policy_chains
            .get(guard, family, |tests| chain_of_policies(tests, family));
        let (filter, own_sets) = Filter::compile(guard, family, of_policies.clone());
        let shared = self.ids.get_key_value(&filter).map(|(it, _)| it.clone());
        CompiledGuard {
            guard: guard.clone(),
            filter: shared.unwrap_or_else(|| Arc::new(filter)),
            own_sets,
        }
    }

    pub fn get(&self, id: Id) -> Option<&Arc<Filter>> {
        self.store.get(&id).map(|state| &state.filter)
    }

    /// Makes the caller a user of the filter. [`Self::write`] must follow.
    pub fn acquire(
        &mut self,
        filter: &Arc<Filter>,
        own_sets: &OwnSets,
        ids: &mut Ids,
        sets: &mut IntervalSets,
    ) -> Id {
        if let Some(&id) = self.ids.get(filter) {
            self.store.acquire(&id);
            return id;
        }
        let mut distinct: Vec<&GuardChain> = Vec::new();
        for chain in filter.chains() {
            if chain.verdict().is_none() && !distinct.contains(&chain) {
                distinct.push(chain);
            }
        }
        let acquire = |chain: &GuardChain| {
            let chain = SourceChain::Guard(chain.clone());
            self.chains
                .acquire((filter.family, chain), own_sets, ids, sets)
        };
        let state = FilterState {
            filter: filter.clone(),
            chains: distinct.into_iter().map(acquire).collect(),
            written: 0,
        };
        let id = ids.take() | filter.extra_bits();
        self.store.insert(id, state);
        self.ids.insert(filter.clone(), id);
        id
    }

    /// For a filter that has another user, or was found in the kernel.
    pub fn share(&mut self, id: Id) {
        self.store.acquire(&id);
    }

    pub fn release(&mut self, id: Id, now: Epoch) {
        self.store.release(&id, now);
    }

    /// Done once a frontend may use it, and its lists have the edits from before `as_of`.
    pub fn write(
        &mut self,
        id: Id,
        as_of: Epoch,
        sets: &mut IntervalSets,
        edits: &mut Edits,
    ) -> Progress {
        let is_crowded = self.chains.store.count().max(sets.count()) > CROWDED
            && (self.has_garbage() || sets.has_garbage());
        let Some(state) = self.store.get_mut(&id) else {
            return Progress::Done;
        };
        let mut progress = Progress::Done;
        for chain in &state.chains {
            if is_crowded
                && self
                    .chains
                    .store
                    .get(chain)
                    .is_some_and(|it| it.written.is_none())
            {
                return Progress::Waiting;
            }
            progress = progress.and_then(|| self.chains.write(*chain, as_of, sets, edits));
        }
        finish!(progress);
        let filter = &state.filter;
        for (range, chain) in filter.elements().skip(state.written) {
            if edits.room() == 0 {
                return Progress::OutOfRoom;
            }
            let value = chain.verdict().or_else(|| {
                self.chains
                    .id_of(filter.family, SourceChain::Guard(chain.clone()))
            });
            let value = match value.unwrap_or(DENY) {
                value if filter.outsiders_only && value != ADMIT => value | OUTSIDERS_ONLY,
                value => value,
            };
            let (map, key) = element(id, range);
            edits.add(&map).value(&key, &register::key(value));
            state.written += 1;
        }
        Progress::Done
    }

    pub fn has_garbage(&self) -> bool {
        self.store.has_idle() || self.chains.store.has_idle()
    }

    pub fn collect_garbage(
        &mut self,
        ids: &mut Ids,
        trash: &mut Trash,
        sets: &mut IntervalSets,
        edits: &mut Edits,
    ) -> bool {
        let Some((id, state)) = self.store.take_unused(edits) else {
            return self.chains.collect_garbage(ids, sets, edits);
        };
        if self.ids.get(&state.filter) == Some(&id) {
            self.ids.remove(&state.filter);
        }
        let written = state.filter.elements().take(state.written);
        trash.extend(written.map(|(range, _)| element(id, range)));
        for chain in &state.chains {
            self.chains.store.release(chain, edits.now);
        }
        ids.give_back(id);
        true
    }
}

fn read_elements(found: &mut ReadBack) -> HashMap<Id, Elements> {
    let filter_id = |found: &mut ReadBack, bytes: &[u8]| {
        let id = register::parse(bytes)?;
        found.id(&(id & ID_BITS).to_ne_bytes()).map(|_| id)
    };
    let mut filters: HashMap<Id, Elements> = HashMap::default();
    for family in Family::ALL {
        for &length in PREFIX_LENGTHS[family as usize] {
            found.each(&sets::prefixes(family, length), |found, element| {
                let (source, id) = element.key().split_last_chunk::<4>()?;
                let range = IpNet::new(address(source)?, length).ok();
                let range = range.filter(|it| *it == it.trunc())?;
                let value = register::parse(element.value())?;
                filters
                    .entry(filter_id(found, id)?)
                    .or_default()
                    .push((Some(range), value));
                Some(())
            });
        }
    }
    found.each(DEFAULTS, |found, element| {
        let value = register::parse(element.value())?;
        filters
            .entry(filter_id(found, element.key())?)
            .or_default()
            .push((None, value));
        Some(())
    });
    filters
}
