//! Slow start: a new endpoint's share rises in even steps.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use jiff::Timestamp;

use super::agenda::Agenda;
use super::orders::{Situation, Upshot};
use crate::model::{ObjectId, Service};
use crate::plan::Warming;
use crate::table::FoundEndpoints;

/// Each step rewrites the Service's table.
const STEPS: u32 = 25;
const SHORTEST_STEP: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub struct Ramps {
    /// The Services that ask for slow start.
    services: HashMap<Arc<ObjectId>, Ramp>,
    agenda: Agenda,
    /// Until the Services of the first lists have been seen.
    inherited: Option<FoundEndpoints>,
}

#[derive(Debug, Default)]
struct Ramp {
    ready: BTreeSet<IpAddr>,
    warming: BTreeMap<IpAddr, Warming>,
}

impl Ramps {
    pub fn inherit(&mut self, found: FoundEndpoints) {
        self.inherited = Some(found).filter(|it| !it.addresses.is_empty());
    }

    pub fn handle_edits(&mut self, services: &[Arc<ObjectId>], it: Situation, upshot: &mut Upshot) {
        let inherited = self.inherited.take();
        for id in services {
            if it
                .cluster
                .service(id)
                .and_then(Service::slow_start)
                .is_none()
            {
                upshot
                    .touched
                    .extend(self.services.remove(id).map(|_| id.clone()));
                continue;
            }
            let ready = it.cluster.ready_addresses(id);
            let mut ramp = self
                .services
                .remove(id)
                .unwrap_or_else(|| match &inherited {
                    Some(found) => Ramp::resume(id, &ready, found),
                    // Those that were there before the annotation are warm.
                    None => Ramp {
                        ready: ready.clone(),
                        ..Ramp::default()
                    },
                });
            ramp.warming.retain(|address, _| ready.contains(address));
            for &address in ready.difference(&ramp.ready) {
                ramp.warming.insert(address, beginning(address, it.time));
            }
            ramp.ready = ready;
            self.services.insert(id.clone(), ramp);
            self.step(id, it, upshot);
        }
    }

    pub fn has(&self, service: &ObjectId) -> bool {
        self.services.contains_key(service)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.agenda.next()
    }

    pub fn handle_time(&mut self, it: Situation, upshot: &mut Upshot) {
        for id in self.agenda.take_due(it.now) {
            self.step(&id, it, upshot);
        }
    }

    pub fn warming(&self, service: &ObjectId) -> Vec<Warming> {
        let ramp = self.services.get(service).into_iter();
        ramp.flat_map(|it| it.warming.values()).copied().collect()
    }

    fn step(&mut self, id: &Arc<ObjectId>, it: Situation, upshot: &mut Upshot) {
        let period = it.cluster.service(id).and_then(Service::slow_start);
        let (Some(ramp), Some(period)) = (self.services.get_mut(id), period) else {
            return;
        };
        ramp.warming.retain(|_, warming| {
            // The clock may have been set back.
            warming.since = warming.since.min(it.time);
            let age = it.time.duration_since(warming.since).unsigned_abs();
            warming.percent = (100.0 * age.div_duration_f64(period)).clamp(1.0, 99.0) as u8;
            age < period
        });
        let next = it.now + (period / STEPS).max(SHORTEST_STEP);
        self.agenda
            .set(id, (!ramp.warming.is_empty()).then_some(next));
        upshot.touched.push(id.clone());
    }
}

impl Ramp {
    /// Those that the table lacks came while no daemon ran, and are new.
    fn resume(id: &ObjectId, ready: &BTreeSet<IpAddr>, found: &FoundEndpoints) -> Self {
        let notes = found
            .warming
            .iter()
            .filter(|it| ready.contains(&it.address));
        let warming =
            notes.filter_map(|it| Some((it.address, beginning(it.address, it.since(id)?))));
        Self {
            ready: (ready
                .iter()
                .copied()
                .filter(|it| found.addresses.contains(it)))
            .collect(),
            warming: warming.collect(),
        }
    }
}

fn beginning(address: IpAddr, since: Timestamp) -> Warming {
    Warming {
        address,
        since,
        percent: 1,
    }
}
