//! Shares something scarce among Services, fairly between namespaces.
//!
//! Within a namespace, smaller demands come first, and then older ones. Between namespaces, the one
//! that would hold the least comes next. So a namespace that asks for too much is refused before
//! any that asks for less. The outcome depends only on the demands, so all nodes agree on it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::HashMap;
use jiff::Timestamp;

use crate::model::ObjectId;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub service: usize,
    pub namespace: usize,
    pub node: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Demand {
    size: usize,
    created: Timestamp,
    service: Arc<ObjectId>,
}

#[derive(Debug, Default)]
struct Queue {
    demands: BTreeSet<Demand>,
    /// This demand and all after it are refused.
    first_refused: Option<Demand>,
}

#[derive(Debug)]
pub struct Budget {
    limits: Limits,
    demands: HashMap<Arc<ObjectId>, Demand>,
    namespaces: HashMap<CompactString, Queue>,
    total: usize,
    any_refused: bool,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            demands: HashMap::default(),
            namespaces: HashMap::default(),
            total: 0,
            any_refused: false,
        }
    }

    /// True also for a Service that asks for nothing.
    pub fn grants(&self, id: &ObjectId) -> bool {
        let first_refused = || self.namespaces.get(&id.namespace)?.first_refused.as_ref();
        let both = self.demands.get(id).zip(first_refused());
        both.is_none_or(|(demand, first_refused)| demand < first_refused)
    }

    /// Replaces a Service's demand, and adds to `affected` the Services whose outcome changes.
    pub fn ask(
        &mut self,
        id: &Arc<ObjectId>,
        created: Timestamp,
        size: usize,
        affected: &mut Vec<Arc<ObjectId>>,
    ) {
        let new = (size > 0).then(|| Demand {
            size,
            created,
            service: id.clone(),
        });
        if self.demands.get(id) == new.as_ref() {
            return;
        }
        let queue = self.namespaces.entry(id.namespace.clone()).or_default();
        if let Some(old) = self.demands.remove(id) {
            self.total -= old.size;
            queue.demands.remove(&old);
        }
        if let Some(new) = new {
            self.total += new.size;
            queue.demands.insert(new.clone());
            self.demands.insert(id.clone(), new);
        } else if queue.demands.is_empty() {
            self.namespaces.remove(&id.namespace);
        }
        let Limits {
            service,
            namespace,
            node,
        } = self.limits;
        if self.any_refused || size > service || self.total > namespace.min(node) {
            self.share_out(affected);
        }
    }

    fn share_out(&mut self, affected: &mut Vec<Arc<ObjectId>>) {
        let mut refusals = self.first_refusals();
        self.any_refused = !refusals.is_empty();
        for (namespace, queue) in &mut self.namespaces {
            let old = std::mem::replace(&mut queue.first_refused, refusals.remove(namespace));
            let flipped = match (&old, &queue.first_refused) {
                (None, None) => continue,
                (Some(edge), None) | (None, Some(edge)) => queue.demands.range(edge..),
                (Some(old), Some(new)) => queue.demands.range(old.min(new)..old.max(new)),
            };
            affected.extend(flipped.map(|demand| demand.service.clone()));
        }
    }

    fn first_refusals(&self) -> HashMap<CompactString, Demand> {
        let mut queues = Vec::from_iter(self.namespaces.values().map(|it| it.demands.iter()));
        let count = queues.len();
        let mut next_of = |queue: usize, held: usize| {
            let demand = queues[queue].next()?;
            Some(Reverse((held + demand.size, demand, queue)))
        };
        let mut turns = BinaryHeap::from_iter((0..count).filter_map(|queue| next_of(queue, 0)));
        let (mut granted, mut refusals) = (0, HashMap::default());
        while let Some(Reverse((would_hold, demand, queue))) = turns.pop() {
            if demand.size <= self.limits.service
                && would_hold <= self.limits.namespace
                && granted + demand.size <= self.limits.node
            {
                granted += demand.size;
                turns.extend(next_of(queue, would_hold));
            } else {
                refusals.insert(demand.service.namespace.clone(), demand.clone());
            }
        }
        refusals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits {
        service: 30,
        namespace: 70,
        node: 100,
    };

    #[test]
    fn the_outcome_ignores_history_and_every_change_to_it_is_told() {
        let mut random = fastrand::Rng::with_seed(1);
        let id = |number: usize| ObjectId::new(&format!("n{}", number % 3), &format!("s{number}"));
        let ids = Vec::from_iter((0..12).map(id).map(Arc::new));
        let (mut budget, mut sizes, mut refusals) = (Budget::new(LIMITS), [0; 12], 0);
        for _ in 0..2000 {
            let before = Vec::from_iter(ids.iter().map(|id| budget.grants(id)));
            let changed = random.usize(..12);
            sizes[changed] = random.usize(..60).saturating_sub(25);
            let mut affected = vec![ids[changed].clone()];
            budget.ask(&ids[changed], Timestamp::MAX, sizes[changed], &mut affected);

            let mut fresh = Budget::new(LIMITS);
            for (id, size) in ids.iter().zip(sizes) {
                fresh.ask(id, Timestamp::MAX, size, &mut Vec::new());
            }
            for (id, before) in ids.iter().zip(before) {
                assert_eq!(budget.grants(id), fresh.grants(id));
                assert!(budget.grants(id) == before || affected.contains(id));
                refusals += usize::from(!before);
            }
            let granted = (ids.iter().zip(sizes)).filter(|(id, _)| budget.grants(id));
            assert!(granted.map(|(_, size)| size).sum::<usize>() <= LIMITS.node);
        }
        assert!(refusals > 0);
    }
}
