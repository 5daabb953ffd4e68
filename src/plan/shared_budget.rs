//! Shares out things that several Services may need alike, so that each is paid for once.
//!
//! The namespace that has taken the least chooses next, and in it the oldest Service. So a
//! namespace that asks for too much is refused before any that asks for less. The outcome depends
//! only on the demands, so all nodes agree on it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use crate::model::ObjectId;

/// One thing that a Service needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Need {
    /// Equal for equal things.
    pub key: u64,
    pub weight: usize,
}

#[derive(Debug)]
pub struct SharedBudget {
    limit: usize,
    demands: HashMap<Arc<ObjectId>, (Timestamp, Box<[Need]>)>,
    users: HashMap<Need, usize>,
    total: usize,
    refused: HashSet<Arc<ObjectId>>,
    is_stale: bool,
}

impl SharedBudget {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            demands: HashMap::default(),
            users: HashMap::default(),
            total: 0,
            refused: HashSet::default(),
            is_stale: false,
        }
    }

    /// As of the last [`Self::share_out`]. True also for a Service that needs nothing.
    pub fn grants(&self, id: &ObjectId) -> bool {
        !self.refused.contains(id)
    }

    /// Replaces what a Service needs.
    pub fn ask(&mut self, id: &Arc<ObjectId>, created: Timestamp, mut needs: Vec<Need>) {
        needs.sort_unstable();
        needs.dedup();
        let new = (!needs.is_empty()).then(|| (created, needs.into_boxed_slice()));
        if self.demands.get(id) == new.as_ref() {
            return;
        }
        self.is_stale = true;
        for need in new.iter().flat_map(|(_, needs)| needs) {
            let users = self.users.entry(*need).or_default();
            *users += 1;
            if *users == 1 {
                self.total += need.weight;
            }
        }
        let old = match new {
            Some(new) => self.demands.insert(id.clone(), new),
            None => self.demands.remove(id),
        };
        for need in old.iter().flat_map(|(_, needs)| needs) {
            let users = self.users.entry(*need).or_insert(1);
            *users -= 1;
            if *users == 0 {
                self.users.remove(need);
                self.total -= need.weight;
            }
        }
    }

    /// Adds to `affected` the Services whose outcome changes.
    pub fn share_out(&mut self, affected: &mut Vec<Arc<ObjectId>>) {
        if !std::mem::take(&mut self.is_stale) {
            return;
        }
        let refused = match self.total > self.limit {
            true => self.find_refused(),
            false => HashSet::default(),
        };
        affected.extend(refused.symmetric_difference(&self.refused).cloned());
        self.refused = refused;
    }

    fn find_refused(&self) -> HashSet<Arc<ObjectId>> {
        let mut namespaces = BTreeMap::<&str, Vec<_>>::new();
        for (id, (created, needs)) in &self.demands {
            let queue = namespaces.entry(&id.namespace).or_default();
            queue.push((*created, id, needs));
        }
        let mut queues = Vec::from_iter(namespaces.into_values());
        for queue in &mut queues {
            queue.sort_unstable_by(|a, b| b.cmp(a));
        }
        let mut turns = BinaryHeap::from_iter((0..queues.len()).map(|queue| Reverse((0, queue))));
        let mut granted = HashSet::<Need>::default();
        let mut room = self.limit;
        let mut refused = HashSet::default();
        while let Some(Reverse((mut taken, queue))) = turns.pop() {
            let Some((_, id, needs)) = queues[queue].pop() else {
                continue;
            };
            let unmet = needs.iter().filter(|need| !granted.contains(need));
            let cost: usize = unmet.map(|need| need.weight).sum();
            if cost <= room {
                room -= cost;
                taken += cost;
                granted.extend(needs);
            } else {
                refused.insert(id.clone());
            }
            turns.push(Reverse((taken, queue)));
        }
        // A later Service may have paid for all that a refused one needs.
        refused.retain(|id| !self.demands[id].1.iter().all(|need| granted.contains(need)));
        refused
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(
        budget: &mut SharedBudget,
        namespace: &str,
        number: u64,
        key: Option<u64>,
    ) -> Arc<ObjectId> {
        let id = Arc::new(ObjectId::new(namespace, &format!("s{number:03}")));
        let needs = key.map(|key| Need { key, weight: 1 });
        budget.ask(&id, Timestamp::MAX, Vec::from_iter(needs));
        id
    }

    #[test]
    fn a_greedy_namespace_is_refused_first_and_a_shared_need_is_paid_once() {
        let mut budget = SharedBudget::new(10);
        let greedy = Vec::from_iter((0..50).map(|it| ask(&mut budget, "a", it, Some(it))));
        let modest =
            Vec::from_iter((0..50).map(|it| ask(&mut budget, "b", it, Some(100 + it % 2))));
        let mut affected = Vec::new();
        budget.share_out(&mut affected);
        assert!(modest.iter().all(|id| budget.grants(id)));
        assert_eq!(greedy.iter().filter(|id| budget.grants(id)).count(), 8);
        assert_eq!(affected.len(), 42);

        (0..45).for_each(|it| _ = ask(&mut budget, "a", it, None));
        affected.clear();
        budget.share_out(&mut affected);
        assert!(greedy.iter().all(|id| budget.grants(id)));
        assert_eq!(affected.len(), 42);
    }
}
