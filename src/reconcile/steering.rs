//! Takes in handshakes, probes and counts, and has the Services planned again whose steering they
//! change.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queue::Urgency;
use super::{Command, Reconciler, Transition};
use crate::model::{Kind, ObjectId};
use crate::steering::{Counted, Helm, ProbeResult, Sample, Situation};
use crate::table::Found;

impl Reconciler {
    pub fn handle_samples(&mut self, samples: &[Sample], now: Instant) {
        self.steer(now, |helm, it| helm.handle_samples(samples, it));
    }

    pub fn handle_probe(&mut self, result: ProbeResult, now: Instant) {
        self.steer(now, |helm, it| helm.handle_probe(result, it));
    }

    /// `None` if conntrack could not be read.
    pub fn handle_count(&mut self, counted: Option<Counted>, took: Duration, now: Instant) {
        self.steer(now, |helm, it| helm.handle_count(counted, took, it));
    }

    /// Only what an earlier process left is news.
    pub(super) fn adopt_warming(&mut self, found: &Found) {
        if self.node.is_none() && !self.news.warming.is_empty() {
            self.helm.handle_found(found.endpoints());
        }
    }

    /// For a Service whose plan may differ.
    pub(super) fn note_for_steering(&mut self, id: &Arc<ObjectId>) {
        let warms = (self.cluster.service(id)).is_some_and(|it| it.slow_start.is_some());
        if warms || self.helm.warms(id) {
            self.news.warming.push(id.clone());
        }
    }

    /// Must come between taking changes in and planning any Service.
    pub(super) fn steer_edited_services(&mut self, now: Instant) {
        let mut edited = std::mem::take(&mut self.news.warming);
        edited.sort_unstable();
        edited.dedup();
        self.steer(now, |helm, it| helm.handle_edits(&edited, it));
    }

    pub(super) fn steer_by_plan(&mut self, transition: &Transition, now: Instant) {
        let plans = (&*transition.old, &*transition.new);
        self.steer(now, |helm, it| {
            helm.handle_plan(&transition.service, plans, it)
        });
    }

    pub(super) fn steer_by_time(&mut self, now: Instant) {
        if self.helm.deadline().is_some_and(|due| due <= now) {
            self.steer(now, Helm::handle_time);
        }
    }

    fn steer(&mut self, now: Instant, handle: impl FnOnce(&mut Helm, Situation)) {
        let Some(node) = &self.node else {
            return;
        };
        let situation = Situation {
            cluster: &self.cluster,
            node,
            plans: &self.acknowledged,
            now,
            time: self.clock.time_at(now),
        };
        handle(&mut self.helm, situation);
        let upshot = std::mem::take(&mut self.helm.upshot);
        for service in &upshot.touched {
            let steering = self.helm.steering(service);
            // Clients wait while a dead backend is still in the rules.
            let urgency = match steering.ejected.is_empty() {
                true => Urgency::Ordinary,
                false => Urgency::Urgent,
            };
            let exists = self.cluster.stored(Kind::Service, service).is_some();
            if self.cluster.set_steering(service, steering) && exists {
                self.mark(service, urgency);
            }
        }
        (upshot.renewed.iter()).for_each(|service| self.mark(service, Urgency::Urgent));
        (self.commands).extend(upshot.orders.into_iter().map(Command::Steer));
    }
}
