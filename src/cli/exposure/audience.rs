//! Who, from outside the cluster, passes a guard.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;
use serde::Serialize;

use crate::cli::output::abridged;
use crate::firewall::{Clause, Guard, Lists, PolicyMemo, Role, Test};
use crate::model::{Action, AddressSet, Family, FrontendKind, ObjectId};
use crate::plan::Cluster;

/// A feed would otherwise be printed again for every frontend.
const MOST_RANGES_SHOWN: usize = 100;

/// The worst comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reach {
    Everyone,
    /// The load balancer has been given ranges, and no node can tell whether it holds to them.
    NotEnforced,
    AllButListed,
    Listed,
    Nobody,
}

impl Reach {
    pub fn name(self) -> &'static str {
        match self {
            Self::Everyone => "everyone",
            Self::NotEnforced => "not-enforced",
            Self::AllButListed => "all-but-listed",
            Self::Listed => "listed",
            Self::Nobody => "nobody",
        }
    }

    /// A source needs to be on no list to get in.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Everyone | Self::AllButListed)
    }
}

/// The start of a set of addresses, for a report.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    ranges: Vec<IpNet>,
    range_count: usize,
}

impl Sample {
    pub fn of(set: &AddressSet) -> Self {
        Self {
            ranges: set.prefixes().take(MOST_RANGES_SHOWN).collect(),
            range_count: set.prefixes().count(),
        }
    }

    pub fn in_words(&self) -> String {
        abridged(&self.ranges, self.range_count)
    }
}

#[derive(Debug, Serialize)]
pub struct Audience {
    pub reach: Reach,
    /// Who is refused if the reach is `AllButListed`, and otherwise who is admitted.
    #[serde(flatten)]
    sample: Sample,
    #[serde(skip)]
    pub admitted: AddressSet,
}

impl Audience {
    pub fn new(admitted: AddressSet, has_allow_list: bool) -> Self {
        let reach = match () {
            () if admitted.is_full() => Reach::Everyone,
            () if admitted.is_empty() => Reach::Nobody,
            () if has_allow_list => Reach::Listed,
            () => Reach::AllButListed,
        };
        let sample = match reach {
            Reach::AllButListed => Sample::of(&admitted.complement()),
            _ => Sample::of(&admitted),
        };
        Self {
            reach,
            sample,
            admitted,
        }
    }

    /// For a load balancer that is asked to admit only `asked`.
    pub fn not_enforced(asked: AddressSet) -> Self {
        Self {
            reach: Reach::NotEnforced,
            ..Self::new(asked, true)
        }
    }

    /// Whether some source gets in here, and not there.
    pub fn exceeds(&self, other: &Self) -> bool {
        !std::ptr::eq(self, other) && self.admitted.intersection(&other.admitted) != self.admitted
    }

    /// What cannot be enforced is assumed not to be.
    pub fn admits(&self, source: IpAddr) -> bool {
        self.reach == Reach::NotEnforced || self.admitted.contains(source)
    }

    pub fn in_words(&self) -> String {
        match self.reach {
            Reach::Everyone | Reach::Nobody => self.reach.name().into(),
            Reach::NotEnforced => "not enforced".into(),
            Reach::AllButListed => format!("all but {}", self.sample.in_words()),
            Reach::Listed => format!("only {}", self.sample.in_words()),
        }
    }
}

/// Thousands of Services may share one policy and its feed, so each result is kept.
#[derive(Default)]
pub struct Audiences {
    open: Arc<Guard>,
    known: PolicyMemo<(Passing, HashMap<OwnTests, Rc<Audience>>)>,
}

#[derive(PartialEq, Eq, Hash)]
struct OwnTests {
    clauses: Vec<Clause>,
    has_allow_list: bool,
}

/// Who passes some tests together.
struct Passing {
    admitted: AddressSet,
    has_allow_list: bool,
}

impl Passing {
    fn new(tests: &[Test], family: Family, lists: &Lists) -> Self {
        let mut passing = Self {
            admitted: AddressSet::full(family),
            has_allow_list: false,
        };
        for test in tests.iter().filter(|test| test.action == Action::Enforce) {
            let admitted = test.admitted_among(AddressSet::full(family), lists);
            passing.has_allow_list |= test.role != Role::Deny && !admitted.is_full();
            passing.admitted = passing.admitted.intersection(&admitted);
        }
        passing
    }
}

impl Audiences {
    /// Who passes a Service's frontends of one kind and family.
    pub fn of(
        &mut self,
        cluster: &Cluster,
        id: &ObjectId,
        kind: FrontendKind,
        family: Family,
    ) -> Rc<Audience> {
        let guard = cluster.guard(id, kind);
        let guard: &Guard = guard.as_ref().unwrap_or(&self.open);
        let allows = |test: &Test| test.role == Role::Allow && test.action == Action::Enforce;
        let own = OwnTests {
            clauses: guard.own_clauses(family).collect(),
            has_allow_list: guard.own_tests().iter().any(allows),
        };
        let (by_policies, audiences) = self.known.get(guard, family, |tests| {
            (
                Passing::new(tests, family, cluster.lists()),
                HashMap::default(),
            )
        });
        let audience = audiences.entry(own).or_insert_with(|| {
            let by_own = Passing::new(guard.own_tests(), family, cluster.lists());
            let admitted = by_own.admitted.intersection(&by_policies.admitted);
            Rc::new(Audience::new(
                admitted,
                by_own.has_allow_list || by_policies.has_allow_list,
            ))
        });
        audience.clone()
    }
}
