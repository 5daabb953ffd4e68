//! A guard in one family, compiled to prefixes and chains.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;

use super::chain::{ChainTest, GuardChain, SetRef, Suspects};
use super::sets::filter_bits;
use crate::firewall::{Clause, Guard, PREFIX_LENGTHS, Sources, Test, as_prefixes, label};
use crate::model::{Action, AddressSet, Family};
use crate::table::base::SetName;
use crate::table::interval_sets::set_name;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Filter {
    pub family: Family,
    /// As in [`Guard`].
    pub outsiders_only: bool,
    /// The strictest of its chains, so that an element which goes missing admits nobody new.
    pub default: GuardChain,
    /// Sorted, and each of one of the [`PREFIX_LENGTHS`].
    pub prefixes: Vec<(IpNet, GuardChain)>,
}

/// The interval sets that hold a Service's long lists, by name.
pub type OwnSets = BTreeMap<SetName, Arc<AddressSet>>;

#[derive(Debug, Clone)]
pub struct CompiledGuard {
    pub guard: Arc<Guard>,
    pub filter: Arc<Filter>,
    pub own_sets: OwnSets,
}

impl Filter {
    /// `of_policies` is what [`chain_of_policies`] gives for the guard.
    pub fn compile(guard: &Guard, family: Family, of_policies: GuardChain) -> (Self, OwnSets) {
        let uniform = |default| Self {
            family,
            outsiders_only: guard.outsiders_only,
            default,
            prefixes: Vec::new(),
        };
        let mut filter = uniform(of_policies);
        let mut own_sets = OwnSets::new();
        for clause in guard.own_clauses(family) {
            let mut test = test_of(&clause);
            let mut prefixes = Vec::new();
            if let Some(Sources::Own(own)) = clause.outside.first() {
                match as_prefixes(own) {
                    Some(passing) => prefixes = passing,
                    None => {
                        let name = set_name(None, own);
                        own_sets.insert(name.clone(), own.clone());
                        test.passing.push(SetRef::Own(name));
                    }
                }
            }
            let admitting = GuardChain::default();
            filter = filter.and(&Self {
                prefixes: Vec::from_iter(prefixes.into_iter().map(|it| (it, admitting.clone()))),
                ..uniform(GuardChain::new(vec![test]))
            });
        }
        (filter, own_sets)
    }

    pub fn admits_everyone(&self) -> bool {
        self.prefixes.is_empty() && self.default.tests().is_empty()
    }

    /// The extra bits of its id.
    pub fn extra_bits(&self) -> u32 {
        let lengths = self.prefixes.iter().map(|(range, _)| range.prefix_len());
        filter_bits(self.family, lengths)
    }

    /// Admits no source that either refuses.
    pub fn and(&self, other: &Self) -> Self {
        let ranges = self.prefixes.iter().chain(&other.prefixes);
        let mut ranges = Vec::from_iter(ranges.map(|(range, _)| *range));
        ranges.sort_unstable();
        ranges.dedup();
        let mut both = Self {
            family: self.family,
            outsiders_only: self.outsiders_only && other.outsiders_only,
            default: self.default.and(&other.default),
            prefixes: Vec::new(),
        };
        // A range sorts before those inside it, so one that says nothing new is left out.
        for range in ranges {
            let chain = self.chain_of(range).and(other.chain_of(range));
            if chain != *both.chain_of(range) {
                both.prefixes.push((range, chain));
            }
        }
        both
    }

    /// One may come twice.
    pub fn chains(&self) -> impl Iterator<Item = &GuardChain> {
        self.elements().map(|(_, chain)| chain)
    }

    /// Its prefixes, and last its default, which has none.
    pub fn elements(&self) -> impl Iterator<Item = (Option<IpNet>, &GuardChain)> {
        let prefixes = self
            .prefixes
            .iter()
            .map(|(range, chain)| (Some(*range), chain));
        prefixes.chain([(None, &self.default)])
    }

    fn chain_of(&self, range: IpNet) -> &GuardChain {
        let lengths = PREFIX_LENGTHS[self.family as usize].iter();
        let mut wider = lengths.filter(|&&length| length <= range.prefix_len());
        let found = wider.find_map(|&length| {
            let parent = IpNet::new_assert(range.addr(), length).trunc();
            self.prefixes.binary_search_by_key(&parent, |it| it.0).ok()
        });
        found.map_or(&self.default, |index| &self.prefixes[index].1)
    }
}

pub fn chain_of_policies(tests: &[Test], family: Family) -> GuardChain {
    let clauses = tests.iter().flat_map(|test| test.clauses(family));
    GuardChain::new(clauses.map(|clause| test_of(&clause)).collect())
}

/// Without the Service's own ranges.
fn test_of(clause: &Clause) -> ChainTest {
    let lists = clause.outside.iter().filter_map(|sources| match sources {
        Sources::List(name) => Some(SetRef::List(label(name))),
        Sources::Own(_) => None,
    });
    ChainTest {
        binds_members: !clause.spares_members,
        is_enforced: clause.action == Action::Enforce,
        suspects: match &clause.inside {
            Some(name) => Suspects::Listed(label(name)),
            None => Suspects::Everyone,
        },
        passing: lists.collect(),
    }
}
