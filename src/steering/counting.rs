//! Has connections counted: all the time for least connections, and once for a drain.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::orders::{Count, Counted, Order, Situation, Upshot};
use crate::model::{FrontendKey, ObjectId, Pick};
use crate::plan::{Frontend, Load, Plan};

const SHORTEST_REST: Duration = Duration::from_millis(200);
/// While there is no connection to count, an even draw is right anyway.
const IDLE_REST: Duration = Duration::from_secs(2);
/// A count walks all of conntrack, and may take this part of a CPU.
const RESTS_PER_COUNT: u32 = 19;
/// Each new load rewrites its Service's table. The Services that have waited longest go first.
const MOST_NEW_LOADS: usize = 32;
const RETRY_PAUSE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Counting {
    watched: HashMap<Arc<ObjectId>, Watched>,
    frontends: Arc<HashMap<FrontendKey, Arc<ObjectId>>>,
    /// The Services that wait for a single count.
    asking: HashSet<Arc<ObjectId>>,
    /// Those of them that the count under way is for, if there is one.
    under_way: Option<HashSet<Arc<ObjectId>>>,
    due: Option<Instant>,
    /// No count begins before this, whatever changes.
    earliest: Option<Instant>,
    counts: u64,
}

#[derive(Debug, Default)]
struct Watched {
    frontends: Vec<FrontendKey>,
    is_balanced_by_load: bool,
    load: Load,
    /// The number of the count that `load` is from.
    count: u64,
}

impl Counting {
    pub fn handle_plan(
        &mut self,
        id: &Arc<ObjectId>,
        (old, new): (&Plan, &Plan),
        asks_once: bool,
        now: Instant,
        upshot: &mut Upshot,
    ) {
        self.asking.extend(asks_once.then(|| id.clone()));
        let is_balanced_by_load = new.pick == Pick::LeastConnections;
        if !is_balanced_by_load && !self.awaits_count(id) {
            return self.forget(id, upshot);
        }
        let watched = self.watched.entry(id.clone()).or_default();
        let keys = Vec::from_iter(new.frontends.iter().map(|it| it.key));
        if watched.frontends != keys {
            let frontends = Arc::make_mut(&mut self.frontends);
            remove_frontends(frontends, id, &watched.frontends);
            frontends.extend(keys.iter().map(|&key| (key, id.clone())));
            watched.frontends = keys;
        }
        let was_balanced_by_load =
            std::mem::replace(&mut watched.is_balanced_by_load, is_balanced_by_load);
        let lists = |plan: &'_ Plan| {
            Vec::from_iter(
                plan.frontends
                    .iter()
                    .flat_map(Frontend::whole_lists)
                    .cloned(),
            )
        };
        // A new backend should meet the load as it is now.
        if asks_once || !was_balanced_by_load || lists(old) != lists(new) {
            self.due = Some(now);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let due = self.due.filter(|_| self.under_way.is_none())?;
        Some(due.max(self.earliest.unwrap_or(due)))
    }

    pub fn handle_time(&mut self, it: Situation, upshot: &mut Upshot) {
        if self.deadline().is_none_or(|due| due > it.now) {
            return;
        }
        self.due = None;
        if !self.watched.is_empty() {
            self.under_way = Some(std::mem::take(&mut self.asking));
            upshot.orders.push(Order::Count(Count {
                frontends: self.frontends.clone(),
                node_port_addresses: it.node.node_port_addresses.clone(),
            }));
        }
    }

    /// Returns the loads of the Services that asked once.
    pub fn handle_count(
        &mut self,
        counted: Option<Counted>,
        took: Duration,
        now: Instant,
        upshot: &mut Upshot,
    ) -> Vec<(Arc<ObjectId>, Load)> {
        let asked = self.under_way.take().unwrap_or_default();
        let Some(mut counted) = counted else {
            self.asking.extend(asked);
            (self.due, self.earliest) = (Some(now), Some(now + RETRY_PAUSE));
            return Vec::new();
        };
        let shortest_rest = if counted.is_empty() {
            IDLE_REST
        } else {
            SHORTEST_REST
        };
        let mut answers = Vec::new();
        for id in asked {
            answers.extend(counted.get(&id).map(|load| (id.clone(), load.clone())));
            if !self.awaits_count(&id)
                && self
                    .watched
                    .get(&id)
                    .is_some_and(|it| !it.is_balanced_by_load)
            {
                self.forget(&id, upshot);
            }
        }
        self.counts += 1;
        let idle = Load::default();
        let differs = |(id, it): &(&Arc<ObjectId>, &mut Watched)| {
            it.is_balanced_by_load && *counted.get(*id).unwrap_or(&idle) != it.load
        };
        let mut outdated = Vec::from_iter(self.watched.iter_mut().filter(differs));
        outdated.sort_unstable_by_key(|(id, it)| (it.count, *id));
        for (id, watched) in outdated.into_iter().take(MOST_NEW_LOADS) {
            (watched.load, watched.count) = (counted.remove(id).unwrap_or_default(), self.counts);
            upshot.touched.push(id.clone());
        }
        self.earliest = Some(now + took * 4);
        let next = now + (took * RESTS_PER_COUNT).max(shortest_rest);
        self.due = self.due.or((!self.watched.is_empty()).then_some(next));
        answers
    }

    pub fn load(&self, service: &ObjectId) -> Load {
        let watched = self.watched.get(service);
        watched.map(|it| it.load.clone()).unwrap_or_default()
    }

    fn awaits_count(&self, id: &ObjectId) -> bool {
        self.asking.contains(id) || self.under_way.as_ref().is_some_and(|it| it.contains(id))
    }

    fn forget(&mut self, id: &Arc<ObjectId>, upshot: &mut Upshot) {
        if let Some(watched) = self.watched.remove(id) {
            remove_frontends(Arc::make_mut(&mut self.frontends), id, &watched.frontends);
            upshot.touched.push(id.clone());
        }
    }
}

/// Some may have passed to another Service.
fn remove_frontends(
    owners: &mut HashMap<FrontendKey, Arc<ObjectId>>,
    service: &Arc<ObjectId>,
    frontends: &[FrontendKey],
) {
    for key in frontends {
        if owners.get(key) == Some(service) {
            owners.remove(key);
        }
    }
}
