//! Finds the Service that the kernel refuses, and keeps it from harming the rest.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::Refusal;
use super::queue::Task;
use crate::model::{Backoff, ObjectId, Problem, Reason};
use crate::plan::Plan;
use crate::table::harmless_edit;
use crate::wire::nft::{Batch, Table};

/// More Services than this that fail for want of memory say more about the node than about them.
const MOST_TRANSIENT: usize = 4;

#[derive(Debug)]
struct Quarantined {
    state: State,
    problem: Problem,
    is_transient: bool,
    backoff: Backoff,
}

#[derive(Debug, Clone, Copy)]
enum State {
    /// It keeps its frontends, and takes no connections.
    Closed {
        retry_at: Instant,
    },
    /// Not even its closed plan is accepted.
    Omitted {
        retry_at: Instant,
    },
    Retrying,
}

impl State {
    fn retry_at(self) -> Option<Instant> {
        match self {
            Self::Closed { retry_at } | Self::Omitted { retry_at } => Some(retry_at),
            Self::Retrying => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Quarantine(HashMap<Arc<ObjectId>, Quarantined>);

impl Quarantine {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn services(&self) -> impl Iterator<Item = &Arc<ObjectId>> {
        self.0.keys()
    }

    /// Cuts a plan down to as much as the kernel will take, and says whether it did.
    pub fn restrict(&self, service: &ObjectId, plan: &mut Plan) -> bool {
        let Some(quarantined) = self.0.get(service) else {
            return false;
        };
        match quarantined.state {
            State::Retrying => return false,
            State::Closed { .. } => {}
            State::Omitted { .. } => plan.frontends.clear(),
        }
        plan.close();
        plan.problems.push(quarantined.problem.clone());
        true
    }

    /// False if the Service is not taken to be at fault, or if nothing is left to cut from it.
    pub fn admit(
        &mut self,
        service: &Arc<ObjectId>,
        refusal: &Refusal,
        now: Instant,
        rng: &mut fastrand::Rng,
    ) -> bool {
        let is_transient = refusal.is_transient();
        let others = (self.0.iter()).filter(|(id, it)| it.is_transient && *id != service);
        if is_transient && others.count() >= MOST_TRANSIENT {
            return false;
        }
        let (earlier, mut backoff) = match self.0.remove(service) {
            Some(quarantined) => (quarantined.state, quarantined.backoff),
            None => (State::Retrying, Backoff::default()),
        };
        let retry_at = now + backoff.advance(rng);
        // Without the operation, whose size and set names differ from node to node.
        let cause = std::io::Error::from_raw_os_error(refusal.errno);
        let message = format!("the kernel refused its rules, so it takes no connections: {cause}");
        let quarantined = Quarantined {
            state: match earlier {
                State::Retrying => State::Closed { retry_at },
                State::Closed { .. } | State::Omitted { .. } => State::Omitted { retry_at },
            },
            problem: Problem::new(Reason::RefusedByKernel, "", message),
            is_transient,
            backoff,
        };
        self.0.insert(service.clone(), quarantined);
        !matches!(earlier, State::Omitted { .. })
    }

    pub fn retry(&mut self, service: &ObjectId) {
        if let Some(quarantined) = self.0.get_mut(service) {
            quarantined.state = State::Retrying;
        }
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.0.values().filter_map(|it| it.state.retry_at()).min()
    }

    pub fn due(&self, now: Instant) -> Vec<Arc<ObjectId>> {
        let due = (self.0.iter()).filter(|(_, it)| it.state.retry_at().is_some_and(|at| at <= now));
        due.map(|(service, _)| service.clone()).collect()
    }

    /// The kernel has taken the Service's whole plan.
    pub fn discharge(&mut self, service: &ObjectId) {
        self.0.remove(service);
    }
}

/// Searches a refused transaction for the first part that the kernel will not take. A part may
/// need those before it, so what is checked is always a prefix.
#[derive(Debug)]
pub struct Bisection {
    pub table: Table,
    parts: Vec<(Task, Batch)>,
    pub refusal: Refusal,
    /// The longest prefix known to pass, and the shortest known to fail.
    passes: Option<usize>,
    fails: Option<usize>,
}

#[derive(Debug)]
pub enum Search {
    Check(Batch),
    /// `None` if the kernel refuses anything at all, or no longer refuses this.
    Culprit(Option<Task>),
}

impl Bisection {
    pub fn new(table: Table, parts: Vec<(Task, Batch)>, refusal: Refusal) -> Self {
        Self {
            table,
            parts,
            refusal,
            passes: None,
            fails: None,
        }
    }

    pub fn next(&self) -> Search {
        let Some(length) = self.length_to_check() else {
            let found = self.passes.filter(|_| self.fails.is_some());
            return Search::Culprit(found.map(|index| self.parts[index].0.clone()));
        };
        let mut batch = harmless_edit(self.table);
        self.parts[..length]
            .iter()
            .for_each(|(_, part)| batch.append(part.clone()));
        Search::Check(batch)
    }

    pub fn handle_checked(&mut self, passed: bool) {
        let length = self.length_to_check();
        *if passed {
            &mut self.passes
        } else {
            &mut self.fails
        } = length;
    }

    fn length_to_check(&self) -> Option<usize> {
        match (self.passes, self.fails) {
            (None, None) => Some(0),
            (None, Some(_)) => None,
            (Some(passes), None) => Some(self.parts.len()).filter(|&all| all > passes),
            (Some(passes), Some(fails)) => Some(passes.midpoint(fails)).filter(|&it| it > passes),
        }
    }
}
