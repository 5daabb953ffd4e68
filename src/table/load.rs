//! Learns what the table holds from the kernel's dump of it, at start and whenever that is in doubt.
//!
//! Nothing is taken on trust. What makes sense is kept, and Services then change only what
//! differs from their plans. The rest is deleted.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::accounts::{Accounts, Counter, Counts, read_counter};
use super::addresses::SharedAddresses;
use super::affinity::{InheritedPin, PinLookup, PinnableBackends, Timeouts};
use super::balancing::Pools;
use super::base::{Column, Columns, Declaration, FIRST_EPOCH, Options, ReadBack, SetName, TABLES};
use super::defence::found_cookies;
use super::frontends::Frontends;
use super::guard::Filters;
use super::interval_sets::{IntervalSets, ParsedName, Part};
use super::ruleset::{AffinityState, Clock, Ruleset, ServiceState};
use super::structure::{Structure, declarations};
use super::warming::FoundEndpoints;
use crate::firewall::KeptRestrictions;
use crate::model::FrontendKey;
use crate::plan::Cookies;
use crate::wire::nft::{Field, SetDump, Table, TableDump};

/// What the kernel holds of ours, and what earlier proxies left that is worth keeping.
#[derive(Debug, Default)]
pub struct Found {
    /// The generation from which on this may be out of date.
    pub generation: u32,
    /// In the order of [`TABLES`].
    pub tables: [Option<TableDump>; 2],
    /// The elements of the sets of named lists, by name, if those were asked for.
    pub lists: BTreeMap<String, SetDump>,
    pub has_format1: bool,
    /// What a counter starts from, if it has to be made.
    pub counts: Counts,
    pub pins: Vec<(PinLookup, InheritedPin)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    /// The other table, if it is there, goes on serving until this one has every Service.
    Use {
        table: Table,
        predecessor: Option<Table>,
    },
    /// Neither name is free, and neither table can be used.
    RemoveFirst(Table),
}

/// `shunned` is a table that has refused commit after commit.
pub fn choose_table(found: &Found, options: Options, shunned: Option<Table>) -> Choice {
    let is_usable = |index: &usize| {
        let dump = found.tables[*index]
            .as_ref()
            .filter(|_| shunned != Some(TABLES[*index]));
        dump.is_some_and(|dump| is_usable(dump, options))
    };
    let is_free = |index: &usize| found.tables[*index].is_none();
    match (0..2).find(is_usable).or_else(|| (0..2).find(is_free)) {
        Some(index) => Choice::Use {
            table: TABLES[index],
            predecessor: found.tables[1 - index].as_ref().map(|_| TABLES[1 - index]),
        },
        None => {
            // The one with fewer frontends was being filled, and the other serves.
            let removable = TABLES
                .into_iter()
                .zip(&found.tables)
                .filter_map(|(table, dump)| {
                    let dump = dump.as_ref().filter(|it| !it.owned_by_another)?;
                    let sets = dump
                        .sets
                        .iter()
                        .filter(|(name, _)| name.contains("frontends"));
                    Some((
                        sets.map(|(_, set)| set.elements().count()).sum::<usize>(),
                        table,
                    ))
                });
            Choice::RemoveFirst(removable.min().map_or(TABLES[0], |it| it.1))
        }
    }
}

/// Whether a load must read the elements of the set by this name.
pub fn is_read_back(set: &str) -> bool {
    static FIXED: LazyLock<HashSet<SetName>> = LazyLock::new(|| {
        let sets = declarations().into_iter();
        sets.filter(|it| !it.is_filled_by_packets() || it.is_by_account)
            .map(|it| it.name)
            .collect()
    });
    let list = ParsedName::of(set).and_then(|name| name.list);
    FIXED.contains(set) || list.is_some_and(|(_, part)| matches!(part, Part::Added | Part::Removed))
}

/// The kernel changes neither a table's persistence nor a set's type in place. And reading a set
/// is quadratic, so a table with a huge one is quicker to write afresh.
fn is_usable(dump: &TableDump, options: Options) -> bool {
    let is_right = |set: &Declaration| {
        let found = dump.sets.get(set.name.as_str());
        found.is_none_or(|found| set.matches(found))
    };
    let is_right_if_interval_set = |(name, found): (&String, &SetDump)| {
        ParsedName::of(name)
            .is_none_or(|name| found.is_declared_as(&[Field::Source(name.family)], name.kind()))
    };
    !dump.owned_by_another
        && !dump.sets.values().any(|set| set.is_cut_short)
        && (dump.flags & Table::PERSISTENT != 0) == options.owned
        && declarations().iter().all(is_right)
        && dump.sets.iter().all(is_right_if_interval_set)
}

impl Found {
    /// Whether open connections may depend on a SYN proxy in either table, and the frontends that
    /// have cookies.
    pub fn cookies(&self) -> (bool, Vec<(FrontendKey, Cookies)>) {
        let (mut has_proxy, mut frontends) = (false, Vec::new());
        for (has_one, found) in self.tables.iter().flatten().map(found_cookies) {
            has_proxy |= has_one;
            frontends.extend(found);
        }
        (has_proxy, frontends)
    }

    pub fn endpoints(&self) -> FoundEndpoints {
        let mut found = FoundEndpoints::default();
        self.tables
            .iter()
            .flatten()
            .for_each(|it| found.add_table(it));
        found
    }

    /// What either table enforces, whether or not it is the one that will be used.
    pub fn kept_restrictions(&self, options: Options, now: Timestamp) -> KeptRestrictions {
        let mut kept = KeptRestrictions::default();
        for (table, dump) in TABLES.into_iter().zip(&self.tables) {
            let ruleset = Ruleset::read_back(options, table, dump.clone());
            let entries = ruleset.frontends.entries.iter();
            let columns = entries.map(|(&frontend, it)| (frontend, it.columns));
            ruleset
                .filters
                .add_to_kept(columns, &self.lists, now, &mut kept);
        }
        kept
    }
}

impl Ruleset {
    pub fn adopt(options: Options, table: Table, mut found: Found) -> Self {
        let index = usize::from(table != TABLES[0]);
        let mut ruleset = Self::read_back(options, table, found.tables[index].take());
        if let Some(predecessor) = &found.tables[1 - index] {
            for counter in Counter::ALL {
                let set = predecessor.sets.get(counter.name());
                for (_, service, count) in set.into_iter().flat_map(read_counter) {
                    found.counts.entry(service).or_default()[counter as usize] = Some(count);
                }
            }
        }
        ruleset.accounts.inherited = found.counts;
        for (lookup, pin) in found.pins {
            ruleset
                .affinity
                .inherited_pins
                .entry(lookup)
                .or_default()
                .push(pin);
        }
        ruleset
    }

    fn read_back(options: Options, table: Table, dump: Option<TableDump>) -> Self {
        let (mut interval_sets, partial_sets) = dump
            .as_ref()
            .map(IntervalSets::read_back)
            .unwrap_or_default();
        let mut structure = Structure::read_back(dump.as_ref(), options, partial_sets);
        let mut found = ReadBack {
            options,
            dump: dump.unwrap_or_default(),
            ids: Default::default(),
            trash: Vec::new(),
        };
        let accounts = Accounts::read_back(&mut found);
        for set in declarations().iter().filter(|set| set.is_by_account) {
            found.reserve_accounts_in(&set.name);
        }
        let (addresses, held_addresses) = SharedAddresses::read_back(&mut found);
        let pools = Pools::read_back(&mut found);
        let affinity = AffinityState {
            timeouts: Timeouts::read_back(&mut found),
            pinnable: PinnableBackends::read_back(&mut found),
            ..AffinityState::default()
        };
        let mut frontends = Frontends::read_back(&mut found, &affinity.timeouts);
        for frontend in affinity.pinnable.frontends() {
            frontends.entries.entry(frontend).or_default();
        }
        let entries = frontends.entries.iter();
        let families =
            HashMap::from_iter(entries.map(|(key, it)| (it.columns[Column::Filter], key.family())));
        let filters = Filters::read_back(&mut found, &families, &mut interval_sets);
        structure.read_back_chains(found.dump);

        let nobody = Self::nobody();
        let mut columns = Vec::new();
        for entry in frontends.entries.values_mut() {
            entry.claim = Some((nobody.clone(), 0));
            columns.push(entry.columns);
        }
        let leftovers = ServiceState {
            frontends: frontends.entries.keys().copied().collect(),
            addresses: held_addresses,
            guards: Vec::new(),
        };
        let mut ruleset = Self {
            options,
            table,
            clock: Clock {
                now: FIRST_EPOCH,
                ..Clock::default()
            },
            ids: found.ids,
            trash: found.trash,
            structure,
            interval_sets,
            services: HashMap::from_iter([(nobody, leftovers)]),
            frontends,
            addresses,
            filters,
            pools,
            affinity,
            pin_leases: HashMap::default(),
            accounts,
        };
        for columns in columns {
            ruleset.change_users(Columns::default(), columns);
        }
        ruleset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_is_too_large_to_read_is_replaced_while_it_serves() {
        let choice = |is_cut_short| {
            let (mut dump, mut set) = (TableDump::default(), SetDump::default());
            set.is_cut_short = is_cut_short;
            dump.sets.insert("huge".into(), set);
            let found = Found {
                tables: [Some(dump), None],
                ..Found::default()
            };
            choose_table(&found, Options::default(), None)
        };
        let [first, second] = TABLES;
        assert_eq!(
            choice(false),
            Choice::Use {
                table: first,
                predecessor: None
            }
        );
        assert_eq!(
            choice(true),
            Choice::Use {
                table: second,
                predecessor: Some(first)
            }
        );
    }
}
