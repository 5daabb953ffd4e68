//! Ends the connections of an endpoint, a while after it has left its Service.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::agenda::Agenda;
use super::orders::{Ending, Order, Situation, Upshot};
use crate::model::{FrontendKey, ObjectId};
use crate::plan::{Draining, Frontend, Load, Plan};

#[derive(Debug, Default)]
pub struct Drains {
    /// The Services that have a drain timeout, and those that had one when they were deleted.
    services: HashMap<Arc<ObjectId>, Drain>,
    agenda: Agenda,
}

#[derive(Debug, Default)]
struct Drain {
    timeout: Duration,
    /// With those that it has lost since the first of `left` did.
    frontends: HashSet<FrontendKey>,
    /// Those that are ready, and those that take new connections as a last resort.
    members: BTreeSet<IpAddr>,
    /// When each did.
    left: BTreeMap<IpAddr, (Instant, Timestamp)>,
}

impl Drains {
    /// True if the Service is new here. Endpoints may then have left unseen, and only a count of its
    /// connections can tell.
    pub fn handle_plan(
        &mut self,
        id: &Arc<ObjectId>,
        plan: &Plan,
        it: Situation,
        upshot: &mut Upshot,
    ) -> bool {
        let known = self.services.remove(id);
        let is_new = known.is_none();
        let timeout = match it.cluster.service(id) {
            Some(service) => service.drain_timeout(),
            None => known.as_ref().map(|drain| drain.timeout),
        };
        let Some(timeout) = timeout else {
            upshot.touched.extend(known.map(|_| id.clone()));
            return false;
        };
        let mut drain = known.unwrap_or_default();
        let mut members = it.cluster.ready_addresses(id);
        let mut seen = HashSet::default();
        let lists = plan.frontends.iter().flat_map(Frontend::whole_lists);
        for list in lists.filter(|list| seen.insert(list.as_ptr())) {
            members.extend(list.iter().map(|backend| backend.address));
        }
        drain.left.retain(|address, _| !members.contains(address));
        for &address in drain.members.difference(&members) {
            drain.left.insert(address, (it.now, it.time));
        }
        if drain.left.is_empty() {
            drain.frontends.clear();
        }
        drain
            .frontends
            .extend(plan.frontends.iter().map(|it| it.key));
        (drain.timeout, drain.members) = (timeout, members);
        self.keep(id, drain, it, upshot);
        is_new
    }

    pub fn handle_count(
        &mut self,
        id: &Arc<ObjectId>,
        load: &Load,
        it: Situation,
        upshot: &mut Upshot,
    ) {
        let Some(mut drain) = self.services.remove(id) else {
            return;
        };
        for address in load.open.keys().filter(|it| !drain.members.contains(it)) {
            drain.left.entry(*address).or_insert((it.now, it.time));
        }
        self.keep(id, drain, it, upshot);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.agenda.next()
    }

    pub fn handle_time(&mut self, it: Situation, upshot: &mut Upshot) {
        for id in self.agenda.take_due(it.now) {
            let Some(mut drain) = self.services.remove(&id) else {
                continue;
            };
            let is_over = |_: &_, left: &mut (Instant, _)| left.0 + drain.timeout <= it.now;
            let over = drain.left.extract_if(.., is_over);
            // A Service that has taken a frontend over may have the same pods.
            let is_its_own =
                |key: &&FrontendKey| it.cluster.winner(key).is_none_or(|it| *it == *id);
            let frontends = drain.frontends.iter().filter(is_its_own).copied().collect();
            upshot.orders.push(Order::End(Ending {
                endpoints: over.map(|(address, _)| address).collect(),
                service: id.clone(),
                frontends,
                node_port_addresses: it.node.node_port_addresses.clone(),
            }));
            self.keep(&id, drain, it, upshot);
        }
    }

    pub fn draining(&self, service: &ObjectId) -> Vec<Draining> {
        let Some(drain) = self.services.get(service) else {
            return Vec::new();
        };
        Vec::from_iter(drain.left.iter().map(|(&address, &(_, left))| Draining {
            address,
            until: left.checked_add(drain.timeout).unwrap_or(Timestamp::MAX),
        }))
    }

    fn keep(&mut self, id: &Arc<ObjectId>, drain: Drain, it: Situation, upshot: &mut Upshot) {
        let first = drain.left.values().map(|left| left.0).min();
        self.agenda.set(id, first.map(|left| left + drain.timeout));
        if first.is_some() || it.cluster.service(id).is_some() {
            self.services.insert(id.clone(), drain);
        }
        upshot.touched.push(id.clone());
    }
}
