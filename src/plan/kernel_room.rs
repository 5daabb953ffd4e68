//! Bounds the chains and sets that tenants can cause. The kernel finds a set by a linear search,
//! and each commit visits every chain, so those slow down every Service of the node.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::shared_budget::{Need, SharedBudget};
use crate::firewall::{Clause, Guard, PolicyMemo, SourceLimit, SourceRules, Sources, as_prefixes};
use crate::model::{Action, Family, ObjectId, Problem, Reason, Service};

const GUARD_CHAINS: usize = 4096;
/// A chain counts once more for each so many rules.
const RULES_PER_CHAIN: usize = 16;
const SETS: usize = 2048;
/// A set of a Service's own counts once more for each so many intervals.
const INTERVALS_PER_SET: usize = 1024;
/// The different combinations of limits, each of which takes a few chains.
const LIMITERS: usize = 256;
/// Beside [`USUAL_TIMEOUTS`].
const AFFINITY_TIMEOUTS: usize = 256;
const USUAL_TIMEOUTS: [u32; 17] = [
    1, 2, 5, 10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400,
];

#[derive(Debug)]
pub struct KernelRoom {
    chains: SharedBudget,
    sets: SharedBudget,
    timeouts: SharedBudget,
    limiters: SharedBudget,
}

/// The digest and the number of the clauses of some policies.
pub type PolicyShapes = PolicyMemo<(u64, usize)>;

impl KernelRoom {
    pub fn new() -> Self {
        Self {
            chains: SharedBudget::new(GUARD_CHAINS),
            sets: SharedBudget::new(SETS),
            timeouts: SharedBudget::new(AFFINITY_TIMEOUTS),
            limiters: SharedBudget::new(LIMITERS),
        }
    }

    pub fn ask(
        &mut self,
        id: &Arc<ObjectId>,
        service: Option<&Service>,
        rules: Option<&SourceRules>,
        limits: &[Arc<SourceLimit>],
        shapes: &mut PolicyShapes,
    ) {
        let mut chains = Vec::new();
        let mut sets = Vec::new();
        if let (Some(service), Some(rules)) = (service, rules) {
            for (family, kind) in service.frontend_kinds() {
                for guard in rules.guards_of(kind) {
                    chains.extend(chain_for(guard, family, &mut sets, shapes));
                }
            }
        }
        let timeout = service.and_then(|it| it.affinity);
        let unusual = timeout.filter(|seconds| !USUAL_TIMEOUTS.contains(seconds));
        let timeout = unusual.map(|seconds| Need {
            key: seconds.into(),
            weight: 1,
        });
        let created = service.map(Service::seniority).unwrap_or_default();
        self.chains.ask(id, created, chains);
        self.sets.ask(id, created, sets);
        self.timeouts.ask(id, created, Vec::from_iter(timeout));
        self.limiters
            .ask(id, created, Vec::from_iter(limiter_for(limits)));
    }

    /// Adds to `affected` the Services that gain or lose by what was asked.
    pub fn share_out(&mut self, affected: &mut Vec<Arc<ObjectId>>) {
        for budget in [
            &mut self.chains,
            &mut self.sets,
            &mut self.timeouts,
            &mut self.limiters,
        ] {
            budget.share_out(affected);
        }
    }

    /// The guards that a Service gets.
    pub fn guards(
        &self,
        id: &ObjectId,
        wanted: &Arc<SourceRules>,
        problems: &mut Vec<Problem>,
    ) -> Arc<SourceRules> {
        if self.chains.grants(id) && self.sets.grants(id) {
            return wanted.clone();
        }
        let message = "its lists and policies do not fit the node's budget of chains and sets, so \
                       the frontends that they guard admit nobody, and none is audited";
        let fix = "let the Services of this namespace share fewer combinations of lists, and move \
                   long lists of their own into SourceRangeLists";
        problems.push(Problem::new(Reason::OverNodeBudget, "", message).with_fix(fix));
        Arc::new(wanted.with_each_guard(Guard::without_chains))
    }

    /// If not, the Service gets only its policies' limits.
    pub fn has_room_for_own_limits(&self, id: &ObjectId) -> bool {
        self.limiters.grants(id)
    }

    /// The affinity timeout that a Service gets, in seconds.
    pub fn timeout(&self, id: &ObjectId, wanted: u32, problems: &mut Vec<Problem>) -> u32 {
        if self.timeouts.grants(id) {
            return wanted;
        }
        let mut usual = USUAL_TIMEOUTS.into_iter();
        let rounded = usual.find(|&it| it >= wanted).unwrap_or(wanted);
        let path = "spec.sessionAffinityConfig.clientIP.timeoutSeconds";
        let message =
            format!("the node has no room for another timeout, so it is rounded up to {rounded}");
        problems.push(
            Problem::new(Reason::OverNodeBudget, path, message)
                .with_fix(format!("write {rounded}")),
        );
        rounded
    }
}

fn digest(thing: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    thing.hash(&mut hasher);
    hasher.finish()
}

/// Policies are the cluster's own, so their limits count only beside a Service's.
fn limiter_for(limits: &[Arc<SourceLimit>]) -> Option<Need> {
    limits.iter().find(|limit| !limit.spares_members())?;
    let identity = |it: &Arc<SourceLimit>| {
        digest((it.origin.policy(), it.kind, it.value, it.action, it.scope))
    };
    Some(Need {
        key: digest(Vec::from_iter(limits.iter().map(identity))),
        weight: 1 + limits.len() / RULES_PER_CHAIN,
    })
}

/// The chains that a guard needs, if any. It adds the sets that the Service itself calls for.
fn chain_for(
    guard: &Guard,
    family: Family,
    sets: &mut Vec<Need>,
    shapes: &mut PolicyShapes,
) -> Option<Need> {
    let (mut key, mut rules) = *shapes.get(guard, family, |tests| {
        let clauses = Vec::from_iter(tests.iter().flat_map(|test| test.clauses(family)));
        (digest((family, &clauses)), clauses.len())
    });
    let mut needs_chain = rules > 0;
    let mut variants = 1;
    for mut clause in guard.own_clauses(family) {
        if let Some(Sources::Own(own)) = clause.outside.first()
            && as_prefixes(own).is_some()
        {
            // Prefixes need no set. They lead to one chain with the clause, and one without it,
            // unless the clause alone settles the verdict.
            clause.outside.remove(0);
            if clause.outside.is_empty() && clause.action == Action::Enforce {
                continue;
            }
            variants *= 2;
        }
        let named = sets_of(&clause, family);
        needs_chain |= !named.is_empty();
        sets.extend(named);
        key = digest((key, &clause));
        rules += 1;
    }
    needs_chain.then_some(Need {
        key,
        weight: variants * (1 + rules / RULES_PER_CHAIN),
    })
}

fn sets_of(clause: &Clause, family: Family) -> Vec<Need> {
    let inside = clause.inside.clone().map(Sources::List);
    let need = |sources: &Sources| Need {
        key: digest((family, sources)),
        weight: match sources {
            Sources::Own(own) => 1 + own.len() / INTERVALS_PER_SET,
            Sources::List(_) => 1,
        },
    };
    inside.iter().chain(&clause.outside).map(need).collect()
}
