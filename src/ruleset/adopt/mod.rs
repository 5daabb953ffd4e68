//! Learns what the table holds from the kernel's dump of it, at start and whenever that is in doubt.
//!
//! Nothing is taken on trust. What makes sense is kept, and Services then change only what
//! differs from their plans. The rest is deleted.

mod elements;
mod guards;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;

use super::filter::SetRef;
use super::layout::HOOK_CHAIN;
use super::layout::scratch::{self, ID_BITS, IDS};
use super::state::range_sets::RangeSet;
use super::state::structure::{HeldChain, Structure};
use super::{
    Counter, Counts, InheritedPin, Options, PinLookup, Ruleset, Set, TABLES, read_counter,
};
use crate::model::{Family, ObjectId};
use crate::wire::nft::{Element, Field, SetDump, SetKind, Table, TableDump};

/// What the kernel holds of ours, and what earlier proxies left that is worth keeping.
#[derive(Debug, Default)]
pub struct Found {
    /// The generation from which on this may be out of date.
    pub generation: u32,
    /// In the order of [`TABLES`].
    pub tables: [Option<TableDump>; 2],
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

/// The kernel changes neither a table's persistence nor a set's type in place. And reading a set
/// is quadratic, so a table with a huge one is quicker to write afresh.
fn is_usable(dump: &TableDump, options: Options) -> bool {
    let is_right = |set: Set| {
        dump.sets
            .get(set.name())
            .is_none_or(|found| set.is_declared_as(found))
    };
    let is_constant = |found: &SetDump| {
        Family::ALL
            .into_iter()
            .any(|it| found.is_declared_as(&[Field::Source(it)], SetKind::ConstantIntervals))
    };
    !dump.owned_by_another
        && !dump.sets.values().any(|set| set.is_cut_short)
        && (dump.flags & Table::PERSISTENT != 0) == options.owned
        && Set::all().into_iter().all(is_right)
        && dump
            .sets
            .iter()
            .all(|(name, found)| SetRef::of_set(name).is_none() || is_constant(found))
}

impl Ruleset {
    /// The Service that everything belongs to when it is found. Its job, with an empty plan and
    /// after all the others, deletes what none of them has taken over.
    pub fn nobody() -> Arc<ObjectId> {
        Arc::new(ObjectId::new("", ""))
    }

    /// If lists and policies are not `readable`, those that the table holds stay in force.
    pub fn adopt(options: Options, table: Table, mut found: Found, readable: bool) -> Self {
        let index = usize::from(table != TABLES[0]);
        let dump = found.tables[index].take();
        let mut structure = Structure::default();
        structure.needs_table = dump
            .as_ref()
            .is_none_or(|it| it.flags != options.table_flags());
        let mut ruleset = Self::empty(options, table, structure);

        if let Some(predecessor) = &found.tables[1 - index] {
            for counter in Counter::ALL {
                let counted = predecessor
                    .sets
                    .get(Set::Counter(counter).name())
                    .into_iter()
                    .flat_map(read_counter);
                counted.for_each(|(_, service, count)| {
                    found.counts.entry(service).or_default()[counter as usize] = Some(count)
                });
            }
        }
        ruleset.inherited_counts = found.counts;
        for (lookup, pin) in found.pins {
            ruleset.inherited_pins.entry(lookup).or_default().push(pin);
        }

        let mut adoption = Adoption {
            ruleset,
            dump: dump.unwrap_or_default(),
        };
        adoption.sets();
        adoption.accounts();
        adoption.addresses();
        adoption.pools();
        adoption.timeouts();
        adoption.fences();
        adoption.frontends();
        adoption.filters();
        if !readable {
            adoption.keep_restrictions();
        }
        adoption.finish()
    }

    /// The Services that the table names, some of which may be gone.
    pub fn services(&self) -> impl Iterator<Item = &Arc<ObjectId>> {
        self.services
            .keys()
            .filter(|service| !service.name.is_empty())
    }
}

struct Adoption {
    ruleset: Ruleset,
    /// What has not been looked at yet.
    dump: TableDump,
}

impl Adoption {
    fn sets(&mut self) {
        let (structure, fixed) = (&mut self.ruleset.structure, Set::all());
        structure.missing_sets = fixed
            .iter()
            .copied()
            .filter(|it| !self.dump.sets.contains_key(it.name()))
            .collect();
        let fixed: HashSet<&str> = fixed.into_iter().map(Set::name).collect();
        let rules = self.dump.chains.values().flat_map(|chain| &chain.rules);
        let used: BTreeSet<&str> = rules
            .flat_map(|rule| rule.lookups())
            .map(|(set, _)| set)
            .collect();
        for name in self
            .dump
            .sets
            .keys()
            .filter(|name| !fixed.contains(name.as_str()))
        {
            match SetRef::of_set(name) {
                None => structure.foreign_sets.push(name.clone()),
                // A rule gets to use a set only once it is full, and the kernel then locks it.
                Some(_) if used.contains(name.as_str()) => {
                    self.ruleset
                        .range_sets
                        .insert_idle(name.into(), RangeSet::Full(1), 1)
                }
                Some(_) => structure.partial_sets.push(name.clone()),
            }
        }
    }

    /// Hands each of a set's elements to `adopt`. One for which that gives `None` is deleted.
    fn each(&mut self, set: Set, mut adopt: impl FnMut(&mut Self, Element) -> Option<()>) {
        let dump = self.dump.sets.remove(set.name()).unwrap_or_default();
        for element in dump.elements() {
            if adopt(self, element).is_none() {
                self.ruleset.trash.push((set, element.key().into()));
            }
        }
    }

    /// Reads an id, and keeps it from being given out again.
    fn id(&mut self, bytes: &[u8]) -> Option<scratch::Id> {
        let id = scratch::parse(bytes).filter(|id| IDS.contains(id))?;
        self.reserve(id);
        Some(id)
    }

    fn reserve(&mut self, value: u32) {
        self.ruleset.last_id = self.ruleset.last_id.max(value & ID_BITS);
    }

    fn finish(self) -> Ruleset {
        let Self { mut ruleset, dump } = self;
        let chains = dump
            .chains
            .into_iter()
            .filter(|(name, _)| name != HOOK_CHAIN);
        ruleset.structure.chains = chains
            .map(|(name, chain)| (name.into(), HeldChain::Found(chain)))
            .collect();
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
