//! A guard chain: tests of the source against interval sets, as rules and back.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::fast::FixedState;

use super::exemptions::SPARE_MEMBERS;
use crate::model::Family;
use crate::table::base::register::{ADMIT, AUDIT, DENY, Register, extra};
use crate::table::base::{SetName, Version};
use crate::table::interval_sets::{ParsedName, Part};
use crate::wire::nft::{Field, Rule, RuleDump};

/// Beside the verdict so far: the source is in a list that the test in hand admits.
const LISTED: u32 = extra(4);

/// What the kernel knows a named list by.
pub type Label = CompactString;
/// The sets that a chain's rules name for each list.
pub type Versions = BTreeMap<Label, Version>;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SetRef {
    /// Whichever sets hold the list now.
    List(Label),
    /// A long list of a Service's own.
    Own(SetName),
}

impl SetRef {
    pub fn label(&self) -> Option<&Label> {
        match self {
            Self::List(label) => Some(label),
            Self::Own(_) => None,
        }
    }
}

/// A [`Clause`](crate::firewall::Clause) in the kernel's terms. The fields are in the order that
/// the rules need: see [`GuardChain::rules`].
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChainTest {
    pub binds_members: bool,
    pub is_enforced: bool,
    pub suspects: Suspects,
    /// A source in one of these passes. Sorted.
    pub passing: Vec<SetRef>,
}

/// Whom a test refuses, unless they are in one of its passing sets.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Suspects {
    Listed(Label),
    Everyone,
}

impl ChainTest {
    const fn refusing_everyone(is_enforced: bool) -> Self {
        Self {
            binds_members: true,
            is_enforced,
            suspects: Suspects::Everyone,
            passing: Vec::new(),
        }
    }

    /// A list in several sets cannot be a part of one rule's conditions, so rules before it mark its
    /// members.
    fn rules(&self, family: Family, versions: &Versions) -> Option<Vec<Rule>> {
        let mut rules = Vec::new();
        let mut whole_sets = Vec::new();
        for set in &self.passing {
            match set {
                SetRef::Own(name) => whole_sets.push(name),
                SetRef::List(label) => match versions.get(label)? {
                    version if version.has_several_sets() => {
                        let listed = version.holding_source(Rule::new().family(family), family);
                        rules.extend(listed.into_iter().map(|it| it.add_to_priority(LISTED)));
                    }
                    version => whole_sets.push(&version.base),
                },
            }
        }
        let marks = !rules.is_empty();
        let (start, verdict) = match (self.is_enforced, marks) {
            (true, false) => (Rule::new(), DENY),
            (true, true) => (Rule::new().flags_are(LISTED, 0), DENY),
            (false, _) => (Rule::new().holds(ADMIT), AUDIT),
        };
        let start = start.family(family);
        let suspecting = match &self.suspects {
            Suspects::Listed(label) => versions.get(label)?.holding_source(start, family),
            Suspects::Everyone => vec![start],
        };
        for mut rule in suspecting {
            for set in &whole_sets {
                rule = rule.not_in_set(&[Field::Source(family)], set);
            }
            rules.push(rule.set_priority(verdict));
        }
        if marks {
            rules.push(Rule::new().mask_priority(!LISTED));
        }
        Some(rules)
    }
}

/// The default admits everyone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GuardChain {
    /// Of the tests, which may be thousands and are looked up for each Service.
    hash: u64,
    tests: Arc<Vec<ChainTest>>,
}

impl Default for GuardChain {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

impl Hash for GuardChain {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.hash);
    }
}

impl GuardChain {
    pub fn new(mut tests: Vec<ChainTest>) -> Self {
        if tests.contains(&ChainTest::refusing_everyone(true)) {
            tests = vec![ChainTest::refusing_everyone(true)];
        }
        for test in &mut tests {
            test.passing.sort_unstable();
            test.passing.dedup();
        }
        tests.sort_unstable();
        tests.dedup();
        Self {
            hash: FixedState::default().hash_one(&tests),
            tests: Arc::new(tests),
        }
    }

    pub fn tests(&self) -> &[ChainTest] {
        &self.tests
    }

    /// Admits a source that both admit.
    pub fn and(&self, other: &Self) -> Self {
        if other.tests.is_empty() || self.verdict() == Some(DENY) || self == other {
            return self.clone();
        }
        if self.tests.is_empty() || other.verdict() == Some(DENY) {
            return other.clone();
        }
        Self::new([self.tests(), other.tests()].concat())
    }

    /// What it says of every source alike. It then needs no chain in the kernel.
    pub fn verdict(&self) -> Option<u32> {
        match self.tests() {
            [] => Some(ADMIT),
            [test] if *test == ChainTest::refusing_everyone(true) => Some(DENY),
            [test] if *test == ChainTest::refusing_everyone(false) => Some(AUDIT),
            _ => None,
        }
    }

    pub fn of_verdict(verdict: u32) -> Option<Self> {
        match verdict {
            ADMIT => Some(Self::default()),
            AUDIT | DENY => Some(Self::new(vec![ChainTest::refusing_everyone(
                verdict == DENY,
            )])),
            _ => None,
        }
    }

    /// One may come twice.
    pub fn lists(&self) -> impl Iterator<Item = &Label> {
        self.tests.iter().flat_map(|test| {
            let denied = match &test.suspects {
                Suspects::Listed(label) => Some(label),
                Suspects::Everyone => None,
            };
            let passing = test.passing.iter().filter_map(SetRef::label);
            denied.into_iter().chain(passing)
        })
    }

    pub fn own_sets(&self) -> impl Iterator<Item = &SetName> {
        let sets = self.tests.iter().flat_map(|test| &test.passing);
        sets.filter_map(|set| match set {
            SetRef::Own(name) => Some(name),
            SetRef::List(_) => None,
        })
    }

    /// Each test that fails sets the verdict, and a denial has the last word. Policies come first,
    /// and their verdict is then lifted for the cluster's own sources. So a chain that another
    /// program empties admits nobody new. `None` if a list has no version.
    pub fn rules(&self, family: Family, versions: &Versions) -> Option<Vec<Rule>> {
        let mut rules = vec![Rule::new().set_priority(ADMIT)];
        let (of_policies, own) = self
            .tests
            .split_at(self.tests.partition_point(|it| !it.binds_members));
        for test in of_policies {
            rules.extend(test.rules(family, versions)?);
        }
        if !of_policies.is_empty() {
            rules.push(Rule::new().holds_other_than(ADMIT).jump(SPARE_MEMBERS));
        }
        for test in own {
            rules.extend(test.rules(family, versions)?);
        }
        Some(rules)
    }

    /// The inverse of [`Self::rules`], if that is what they are. The caller must compare the two.
    pub fn parse(rules: &[RuleDump]) -> Option<Self> {
        let mut binds_members = rules.iter().all(|rule| rule.target().is_none());
        let mut tests = Vec::new();
        let mut marked = Vec::new();
        for rule in rules.get(1..)? {
            let (suspects, mut passing) = parse_lookups(rule)?;
            match (rule.constant(), suspects) {
                _ if rule.target().is_some() => binds_members = true,
                (None, Suspects::Listed(label)) => marked.push(SetRef::List(label)),
                (None, Suspects::Everyone) => marked.clear(),
                (Some(verdict), suspects) => {
                    passing.extend(marked.iter().cloned());
                    tests.push(ChainTest {
                        binds_members,
                        is_enforced: verdict == DENY.to_ne_bytes(),
                        suspects,
                        passing,
                    });
                }
            }
        }
        Some(Self::new(tests))
    }
}

pub(super) fn parse_lookups(rule: &RuleDump) -> Option<(Suspects, Vec<SetRef>)> {
    let mut suspects = Suspects::Everyone;
    let mut passing = Vec::new();
    for (set, must_be_there) in rule.lookups() {
        match (ParsedName::of(set)?.list, must_be_there) {
            (Some((label, _)), true) => suspects = Suspects::Listed(label.into()),
            (Some((label, Part::Base)), false) => passing.push(SetRef::List(label.into())),
            (Some(_), false) => {}
            (None, _) => passing.push(SetRef::Own(set.into())),
        }
    }
    Some((suspects, passing))
}

pub(super) fn parse_versions(rules: &[RuleDump]) -> Versions {
    let mut versions = Versions::new();
    for (set, _) in rules.iter().flat_map(RuleDump::lookups) {
        let Some((label, part)) = ParsedName::of(set).and_then(|name| name.list) else {
            continue;
        };
        // The base is always looked up first.
        let version = versions
            .entry(label.into())
            .or_insert_with(|| Version::unpatched(set.into()));
        match part {
            Part::Base => {}
            Part::Added => version.added = Some(set.into()),
            Part::Removed => version.removed = Some(set.into()),
            Part::Timed => version.timed = Some(set.into()),
        }
    }
    versions
}
