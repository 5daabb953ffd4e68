//! Puts a Service's own tests and those of its policies together into its guards.

use std::sync::Arc;

use foldhash::HashMap;

use super::guard::ListUse;
use super::lists::Gaps;
use super::policies::Policy;
use super::source_rules::{GUARDED_KINDS, Guards};
use super::{Guard, ListState, Lists, Restricted, Role, SourceRules, Test};
use crate::model::{FrontendKind, ListName, PerFamily, PortRange, ServicePort};

/// Remembering more sets of policies than this would only hold on to memory.
const MOST_SELECTIONS: usize = 8192;

/// For each of [`GUARDED_KINDS`], the tests that stand in for policies which cannot be read.
pub type KeptTests = [Vec<Test>; 3];

/// Remembers what it has made of each set of policies, so that their Services share it.
#[derive(Debug, Default)]
pub struct Composer {
    /// By the addresses of the policies. A selection keeps its policies alive, so no other policy
    /// can have one of those.
    selections: HashMap<Vec<usize>, Selection>,
}

/// All that restricts one port, or all of a Service's.
#[derive(Clone)]
pub struct Demands<'a> {
    /// With the gaps in the lists that it denies.
    pub own: Option<(&'a Restricted, Gaps)>,
    pub policies: Vec<&'a Arc<Policy>>,
    pub kept: KeptTests,
}

impl Demands<'_> {
    /// Those that some of these are limited to.
    pub fn port_ranges(&self) -> impl Iterator<Item = PortRange> {
        let of_policies = self.policies.iter().map(|it| &it.spec.ports);
        let sets = of_policies.chain(self.own.map(|(own, _)| &own.ports));
        sets.flat_map(|set| set.ranges()).copied()
    }

    fn on(&self, port: &ServicePort, kept: KeptTests) -> Self {
        let policies = self.policies.iter().copied();
        Self {
            own: self.own.filter(|(own, _)| own.ports.covers(port.key())),
            policies: policies
                .filter(|it| it.spec.ports.covers(port.key()))
                .collect(),
            kept,
        }
    }

    fn addresses(&self) -> impl Iterator<Item = usize> {
        self.policies.iter().map(|it| Arc::as_ptr(it).addr())
    }

    /// For two ports of one Service.
    fn is_like(&self, other: &Self) -> bool {
        self.own.is_some() == other.own.is_some()
            && self.addresses().eq(other.addresses())
            && self.kept == other.kept
    }
}

impl Composer {
    /// Call it when a list or a policy has changed.
    pub fn forget(&mut self) {
        self.selections.clear();
    }

    /// `None` if nothing restricts the Service. `kept_on` is asked in place of `all.kept`.
    pub fn compose<'p>(
        &mut self,
        all: Demands,
        ports: impl Iterator<Item = &'p ServicePort>,
        kept_on: impl Fn(&ServicePort) -> KeptTests,
        lists: &Lists,
    ) -> Option<Arc<SourceRules>> {
        let mut classes: Vec<Demands> = Vec::new();
        let mut class_of_port = Vec::new();
        for port in ports {
            let demands = all.on(port, kept_on(port));
            let known = classes.iter().position(|it| it.is_like(&demands));
            class_of_port.push((port.key(), known.unwrap_or(classes.len())));
            classes.extend(known.is_none().then_some(demands));
        }
        if classes.len() <= 1 {
            return self.compose_alike(classes.pop().unwrap_or(all), lists);
        }
        let classes = Vec::from_iter(classes.into_iter().map(|it| self.compose_alike(it, lists)));
        SourceRules::by_port(&classes, class_of_port).map(Arc::new)
    }

    fn compose_alike(&mut self, demands: Demands, lists: &Lists) -> Option<Arc<SourceRules>> {
        if self.selections.len() > MOST_SELECTIONS {
            self.forget();
        }
        let selection = self.selections.entry(demands.addresses().collect());
        let selection = selection.or_insert_with(|| Selection {
            policies: demands.policies.iter().copied().cloned().collect(),
            tests: HashMap::default(),
            without_own_tests: None,
        });
        selection.compose(demands, lists)
    }
}

/// The policies that select some port, with what has been made of them so far.
#[derive(Debug)]
struct Selection {
    policies: Vec<Arc<Policy>>,
    /// By whether it is for the load balancer, and by the families in which defaults give way.
    tests: HashMap<(bool, PerFamily<bool>), Arc<Vec<Test>>>,
    without_own_tests: Option<Arc<SourceRules>>,
}

impl Selection {
    fn compose(&mut self, demands: Demands, lists: &Lists) -> Option<Arc<SourceRules>> {
        let is_plain = demands.own.is_none() && demands.kept.iter().all(Vec::is_empty);
        if is_plain && self.without_own_tests.is_some() {
            return self.without_own_tests.clone();
        }
        let (own, own_gaps) = demands.own.unzip();
        let mut guards = Guards::default();
        for (place, (kind, kept)) in GUARDED_KINDS.into_iter().zip(demands.kept).enumerate() {
            let guard = self.guard(kind, own, kept, lists);
            let twin = guards
                .iter()
                .flatten()
                .find(|it| Some(&***it) == guard.as_ref());
            guards[place] = twin.cloned().or_else(|| guard.map(Arc::new));
        }
        guards.iter().flatten().next()?;
        let gaps = self.policies.iter().map(|it| it.deny_gaps).chain(own_gaps);
        let rules = Arc::new(SourceRules::alike(guards, Gaps::of_all(gaps)));
        if is_plain {
            self.without_own_tests = Some(rules.clone());
        }
        Some(rules)
    }

    fn guard(
        &mut self,
        kind: FrontendKind,
        own: Option<&Restricted>,
        kept: Vec<Test>,
        lists: &Lists,
    ) -> Option<Guard> {
        let own_tests = own.iter().flat_map(|own| &own.tests);
        let own_tests = own_tests.filter(|test| test.scope.covers(kind));
        let own_tests = Vec::from_iter(own_tests.map(|test| with_lists(test, lists)));
        let replaced = match own {
            Some(own) if own.allow_scope.covers(kind) => own.enforces_allow_list,
            _ => PerFamily::default(),
        };
        let key = (kind == FrontendKind::LoadBalancerIp, replaced);
        let shared = (self.tests.entry(key))
            .or_insert_with(|| Arc::new(tests_of(&self.policies, kind, replaced)));
        let mut of_policies = shared.clone();
        if !kept.is_empty() {
            Arc::make_mut(&mut of_policies).extend(kept);
        }
        if own_tests.is_empty() && of_policies.is_empty() {
            return None;
        }
        Some(Guard::new(
            own_tests,
            of_policies,
            kind == FrontendKind::ClusterIp,
        ))
    }
}

/// A default gives way only in the `replaced` families, where the Service's own allow list is
/// really enforced. Otherwise the action `audit`, or a list that has no effect in this mode, would
/// lift it.
fn tests_of(policies: &[Arc<Policy>], kind: FrontendKind, replaced: PerFamily<bool>) -> Vec<Test> {
    let mut tests = Vec::new();
    for test in policies.iter().flat_map(|policy| &policy.tests) {
        let families = PerFamily::from_fn(|it| test.role != Role::DefaultAllow || !replaced[it]);
        if test.scope.covers(kind) && families != PerFamily::default() {
            tests.push(Test {
                families,
                ..test.clone()
            });
        }
    }
    tests
}

/// A Service's test, with those of its lists in force that are there.
fn with_lists(test: &Test, lists: &Lists) -> Test {
    let is_in_force = |name: &ListName| match lists.get(name) {
        // What the kernel kept may be a list that has since been deleted. It still denies.
        ListState::Read(list) => test.role == Role::Deny || !list.parts.is_empty(),
        ListState::Missing | ListState::Unreadable => false,
    };
    let named = |uses: &Arc<[ListUse]>| ListUse::all(uses.iter().map(|it| &it.name), is_in_force);
    Test {
        lists: test.lists.as_ref().map(named),
        ..test.clone()
    }
}
