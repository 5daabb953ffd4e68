//! The flows that are on the fast path, shared with the threads that delete conntrack entries.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::layout::Tuple;
use super::program::Ways;
use crate::netlink::conntrack::Flow;

/// The program's map has room for both directions of so many.
pub const MOST_FLOWS: usize = 65_536;
const REVIEW_PERIOD: Duration = Duration::from_secs(1);

/// It holds no table while the fast path is off.
///
/// The lock is held from reading a conntrack entry until its flow is inserted. So a flow whose
/// entry is deleted is either not inserted, or is there for [`FastFlows::forget`] to remove.
#[derive(Clone, Default)]
pub struct FastFlows(Arc<Mutex<Option<FlowTable>>>);

impl FastFlows {
    /// Whoever deletes a conntrack entry calls this afterwards.
    pub fn forget(&self, flow: &Flow) {
        if let Some(table) = self.lock().as_mut() {
            table.remove(flow);
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Option<FlowTable>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct FlowTable {
    pub ways: Ways,
    /// By the client's tuple, each with the time of its next review.
    flows: HashMap<Tuple, (Flow, Instant)>,
    /// In order of time. One that `flows` does not confirm is void.
    reviews: VecDeque<(Tuple, Instant)>,
    /// The kernel hands a removed way's memory to the next one at once, while a packet may still be
    /// reading it. So nothing is inserted from a removal until a grace period has passed.
    pub needs_grace_period: bool,
}

impl FlowTable {
    pub fn new(ways: Ways) -> Self {
        Self {
            ways,
            flows: HashMap::default(),
            reviews: VecDeque::new(),
            needs_grace_period: false,
        }
    }

    pub fn len(&self) -> usize {
        self.flows.len()
    }

    pub fn takes_flows(&self) -> bool {
        !self.needs_grace_period && self.len() < MOST_FLOWS
    }

    pub fn contains(&self, flow: &Flow) -> bool {
        self.flows.contains_key(&key(flow))
    }

    pub fn insert(&mut self, flow: Flow, now: Instant) {
        match self.ways.insert(&flow) {
            true => self.schedule(flow, now),
            false => self.needs_grace_period = true,
        }
    }

    pub fn remove(&mut self, flow: &Flow) {
        if let Some((held, _)) = self.flows.remove(&key(flow)) {
            self.ways.remove(&held);
            self.needs_grace_period = true;
        }
    }

    pub fn remove_all(&mut self) -> Vec<Flow> {
        let flows = Vec::from_iter(self.flows.values().map(|it| it.0));
        flows.iter().for_each(|flow| self.remove(flow));
        (self.flows, self.reviews) = Default::default();
        flows
    }

    /// The flow that has waited longest for its review, if that is due.
    pub fn next_to_review(&mut self, now: Instant) -> Option<Flow> {
        loop {
            let (tuple, due) = self.reviews.pop_front_if(|it| it.1 <= now)?;
            if let Some(&(flow, _)) = self.flows.get(&tuple).filter(|it| it.1 == due) {
                self.schedule(flow, now);
                return Some(flow);
            }
        }
    }

    fn schedule(&mut self, flow: Flow, now: Instant) {
        let due = now + REVIEW_PERIOD;
        self.flows.insert(key(&flow), (flow, due));
        self.reviews.push_back((key(&flow), due));
    }
}

fn key(flow: &Flow) -> Tuple {
    Tuple::both_of(flow)[0]
}
