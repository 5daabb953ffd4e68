//! Leaves a backend that has stopped answering, or refuses every connection.
//!
//! A few of each backend's handshakes are sampled. One that fails makes the backend a suspect, and
//! only then are probes sent: [`inquiry`] has the rules of evidence. [`exile`] brings it back.

mod exile;
mod inquiry;
mod probes;
mod record;
mod ward;

use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};

use super::agenda::Agenda;
use super::orders::{ProbeResult, Sample, Situation, Upshot};
use crate::model::{Backend, FrontendKey, ObjectId, Protocol};
use crate::plan::{Ejection, Plan};
use probes::Probes;
use ward::{Review, Ward};

#[derive(Debug, Default)]
pub struct Failover {
    /// The Services that have lately had connections through this node.
    wards: HashMap<Arc<ObjectId>, Ward>,
    agenda: Agenda,
    probes: Probes,
    /// When the latest handshake began that a backend on another node answered.
    remote_answer: Option<Instant>,
    next_forgetting: Option<Instant>,
}

impl Failover {
    pub fn ejections(&self, service: &ObjectId) -> Vec<Ejection> {
        let ward = self.wards.get(service);
        ward.map(Ward::ejections).unwrap_or_default()
    }

    pub fn handle_plan(&mut self, id: &Arc<ObjectId>, plan: &Plan, upshot: &mut Upshot) {
        let differs = match plan.fails_over {
            true => self
                .wards
                .get_mut(id)
                .is_some_and(|it| it.handle_plan(plan)),
            false => self.wards.remove(id).is_some(),
        };
        upshot.touched.extend(differs.then(|| id.clone()));
    }

    pub fn handle_samples(&mut self, samples: &[Sample], it: Situation, upshot: &mut Upshot) {
        let mut troubled = HashSet::default();
        for sample in samples {
            let Some((id, plan, backend)) = attribute(sample, it) else {
                continue;
            };
            let is_answered = sample.is_answered();
            if is_answered && plan.hairpins.binary_search(&sample.server).is_err() {
                self.remote_answer = self.remote_answer.max(Some(sample.began));
            }
            let ward = self.wards.entry(id.clone()).or_default();
            let differs = ward.handle_sample(backend, sample, it.now);
            upshot.touched.extend(differs.then(|| id.clone()));
            troubled.extend((differs || !is_answered).then_some(id));
            self.next_forgetting
                .get_or_insert(it.now + record::MEMORY / 3);
        }
        troubled
            .into_iter()
            .for_each(|id| self.review(id, it, upshot));
    }

    pub fn handle_probe(&mut self, result: ProbeResult, it: Situation, upshot: &mut Upshot) {
        for purpose in self.probes.take(result.number) {
            let ward = self.wards.get_mut(&purpose.service);
            if ward.is_some_and(|ward| ward.handle_probe(&purpose, result, it.now)) {
                upshot.touched.push(purpose.service.clone());
            }
            self.review(&purpose.service, it, upshot);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.agenda
            .next()
            .into_iter()
            .chain(self.next_forgetting)
            .min()
    }

    pub fn handle_time(&mut self, it: Situation, upshot: &mut Upshot) {
        for id in self.agenda.take_due(it.now) {
            self.review(&id, it, upshot);
        }
        if self.next_forgetting.is_some_and(|due| due <= it.now) {
            self.wards.retain(|_, ward| ward.forget_the_past(it.now));
            self.next_forgetting = (!self.wards.is_empty()).then(|| it.now + record::MEMORY / 3);
        }
    }

    fn review(&mut self, id: &Arc<ObjectId>, it: Situation, upshot: &mut Upshot) {
        let (Some(ward), Some(plan)) = (self.wards.get_mut(id), it.plans.get(id)) else {
            return;
        };
        let differs = ward.review(Review {
            service: id,
            plan,
            situation: it,
            remote_answer: self.remote_answer,
            probes: &mut self.probes,
            upshot,
        });
        upshot.touched.extend(differs.then(|| id.clone()));
        self.agenda.set(id, ward.deadline(it.now));
    }
}

/// The Service that a handshake dialled and its backend, if that Service fails over. A range's ports
/// are mostly closed, so its handshakes say nothing.
fn attribute<'a>(
    sample: &Sample,
    it: Situation<'a>,
) -> Option<(&'a Arc<ObjectId>, &'a Plan, Backend)> {
    let dialled = FrontendKey::new(sample.dialled, Protocol::Tcp);
    let owner = |key| Some((key, it.cluster.winner(&key)?));
    let (key, service) = dialled.resolve(&it.node.node_port_addresses, owner)?;
    let (id, plan) = it.plans.get_key_value(service)?;
    if !plan.fails_over || key.span.is_block() {
        return None;
    }
    let port = sample.server_port.or_else(|| {
        let frontend = plan.frontends.iter().find(|it| it.key == key)?;
        frontend.whole_lists().find_map(|list| {
            let first = list.partition_point(|it| it.address < sample.server);
            Some(
                list.get(first)
                    .filter(|it| it.address == sample.server)?
                    .port,
            )
        })
    })?;
    let backend = Backend {
        address: sample.server,
        port,
    };
    Some((id, plan, backend))
}
