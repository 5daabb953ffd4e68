//! Decides, from time and from this node's own traffic, which backends are dead, new, draining or
//! busy. Does no I/O, and reads no clock.
//!
//! Each part fills in its own fields of a Service's [`Steering`], and asks for what it must know by
//! an [`Order`].

mod agenda;
mod counting;
mod draining;
mod failover;
mod orders;
mod warming;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use orders::{
    Answer, Count, Counted, Ending, Order, Probe, ProbeResult, ProbeTarget, Reply, Sample,
    Situation, Upshot,
};

use crate::model::ObjectId;
use crate::plan::{Plan, Steering};
use crate::table::FoundEndpoints;
use counting::Counting;
use draining::Drains;
use failover::Failover;
use warming::Ramps;

/// Each `handle_*` method adds to [`Self::upshot`], which the caller then takes.
#[derive(Debug, Default)]
pub struct Helm {
    failover: Failover,
    ramps: Ramps,
    drains: Drains,
    counting: Counting,
    pub upshot: Upshot,
}

impl Helm {
    /// Takes what an earlier process left in the table, before any Service is planned.
    pub fn handle_found(&mut self, found: FoundEndpoints) {
        self.ramps.inherit(found);
    }

    pub fn warms(&self, service: &ObjectId) -> bool {
        self.ramps.has(service)
    }

    /// The Services or their endpoints have changed, and are not planned yet.
    pub fn handle_edits(&mut self, services: &[Arc<ObjectId>], it: Situation) {
        self.ramps.handle_edits(services, it, &mut self.upshot);
    }

    /// The kernel holds the Service's new plan.
    pub fn handle_plan(&mut self, service: &Arc<ObjectId>, plans: (&Plan, &Plan), it: Situation) {
        let upshot = &mut self.upshot;
        self.failover.handle_plan(service, plans.1, upshot);
        let wants_count = self.drains.handle_plan(service, plans.1, it, upshot);
        (self.counting).handle_plan(service, plans, wants_count, it.now, upshot);
    }

    pub fn handle_samples(&mut self, samples: &[Sample], it: Situation) {
        self.failover.handle_samples(samples, it, &mut self.upshot);
    }

    pub fn handle_probe(&mut self, result: ProbeResult, it: Situation) {
        self.failover.handle_probe(result, it, &mut self.upshot);
    }

    /// `took` is how long the count kept a thread busy.
    pub fn handle_count(&mut self, counted: Option<Counted>, took: Duration, it: Situation) {
        let upshot = &mut self.upshot;
        for (service, load) in self.counting.handle_count(counted, took, it.now, upshot) {
            self.drains.handle_count(&service, &load, it, upshot);
        }
    }

    /// When [`Self::handle_time`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.failover.deadline(),
            self.ramps.deadline(),
            self.drains.deadline(),
            self.counting.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn handle_time(&mut self, it: Situation) {
        let upshot = &mut self.upshot;
        self.failover.handle_time(it, upshot);
        self.ramps.handle_time(it, upshot);
        self.drains.handle_time(it, upshot);
        self.counting.handle_time(it, upshot);
    }

    pub fn steering(&self, service: &ObjectId) -> Steering {
        Steering {
            ejected: self.failover.ejections(service),
            warming: self.ramps.warming(service),
            draining: self.drains.draining(service),
            load: self.counting.load(service),
        }
    }
}
