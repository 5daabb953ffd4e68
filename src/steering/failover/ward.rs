//! One Service's backends: those that are well, those under suspicion, and those that are out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::exile::{Exile, PROBE_PATIENCE, TRIAL_PATIENCE};
use super::inquiry::{self, Inquiry, Role};
use super::probes::{Probes, Purpose};
use super::record::{MEMORY, Record};
use crate::model::{Backend, ObjectId, Protocol};
use crate::plan::{Ejection, Frontend, Plan};
use crate::steering::orders::{Answer, ProbeResult, Reply, Sample, Situation, Upshot};
use crate::table::LEASE;

/// How often a suspect's case is looked at.
const REVIEW: Duration = Duration::from_millis(25);
/// After an inquiry that convicts nobody, the next waits this long.
const INQUIRY_PAUSE: Duration = Duration::from_secs(1);
const MOST_SUSPECTS: usize = 64;

#[derive(Debug, Default)]
pub struct Ward {
    records: HashMap<Backend, Record>,
    suspects: BTreeMap<Backend, Suspect>,
    /// The earliest first.
    exiles: Vec<(Backend, Exile)>,
    /// The backends that a probe has lately cleared, with when. One that was out has its pause too.
    cleared: HashMap<Backend, (Instant, Option<Duration>)>,
    next_renewal: Option<Instant>,
}

#[derive(Debug, Default)]
struct Suspect {
    is_refusing: bool,
    inquiry: Option<Inquiry>,
}

/// What a review works with.
pub struct Review<'a> {
    pub service: &'a Arc<ObjectId>,
    pub plan: &'a Plan,
    pub situation: Situation<'a>,
    /// When the latest handshake began that a backend on another node answered.
    pub remote_answer: Option<Instant>,
    pub probes: &'a mut Probes,
    pub upshot: &'a mut Upshot,
}

impl Ward {
    pub fn ejections(&self) -> Vec<Ejection> {
        self.exiles.iter().map(|(_, it)| it.ejection).collect()
    }

    /// True if the Service's steering differs, as in the other methods.
    pub fn handle_sample(&mut self, backend: Backend, sample: &Sample, now: Instant) -> bool {
        let record = self
            .records
            .entry(backend)
            .or_insert_with(|| Record::new(now));
        let is_answered = sample.is_answered();
        let Some((_, exile)) = self.exiles.iter_mut().find(|it| it.0 == backend) else {
            record.note(sample, now);
            if !is_answered && !record.failures().is_empty() && self.suspects.len() < MOST_SUSPECTS
            {
                let suspect = self.suspects.entry(backend).or_default();
                suspect.is_refusing |= sample.answer == Answer::Refused;
            }
            return false;
        };
        if is_answered {
            record.note(sample, now);
            return self.clear(backend, now);
        }
        let has_failed = sample.answer == Answer::Refused
            || sample.waited >= TRIAL_PATIENCE.max(record.slowness * 2);
        let fails_trial = exile.ejection.on_trial && sample.began >= exile.trial && has_failed;
        if fails_trial {
            exile.fail_trial(now);
        }
        fails_trial
    }

    pub fn handle_probe(&mut self, purpose: &Purpose, result: ProbeResult, now: Instant) -> bool {
        let backend = purpose.backend;
        let inquiry = self
            .suspects
            .get_mut(&backend)
            .and_then(|it| it.inquiry.as_mut());
        if let Some(inquiry) = inquiry.filter(|it| it.began == purpose.sent) {
            inquiry.note_reply(purpose.role, result.reply);
        }
        if (purpose.role, result.reply) != (Role::Suspect, Reply::Connected) {
            return false;
        }
        let record = self
            .records
            .entry(backend)
            .or_insert_with(|| Record::new(now));
        record.note_answer(now - result.took, result.took);
        self.clear(backend, now)
    }

    fn clear(&mut self, backend: Backend, now: Instant) -> bool {
        let exile = self.exiles.extract_if(.., |it| it.0 == backend).next();
        let pause = exile.map(|(_, exile)| exile.pause());
        self.cleared.insert(backend, (now, pause));
        pause.is_some()
    }

    /// Ends the ejections of backends that have left the Service, and those that no pool can afford.
    pub fn handle_plan(&mut self, plan: &Plan) -> bool {
        let before = self.exiles.len();
        for (backend, exile) in std::mem::take(&mut self.exiles) {
            if self.can_do_without(backend, plan) {
                self.exiles.push((backend, exile));
            }
        }
        self.exiles.len() < before
    }

    /// Some pool has the backend, and would still have half of its own without it.
    fn can_do_without(&self, backend: Backend, plan: &Plan) -> bool {
        pools_with(backend, plan).any(|pool| {
            let exiles = self
                .exiles
                .iter()
                .filter(|it| pool.binary_search(&it.0).is_ok());
            exiles.count() < pool.len() / 2
        })
    }

    /// False if nothing is left.
    pub fn forget_the_past(&mut self, now: Instant) -> bool {
        self.records.retain(|_, it| now - it.last_sample < MEMORY);
        self.cleared.retain(|_, it| now - it.0 < MEMORY);
        !self.records.is_empty() || !self.exiles.is_empty()
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let exiles = self.exiles.iter().map(|(_, exile)| exile.deadline());
        let review = (!self.suspects.is_empty()).then(|| now + REVIEW);
        exiles.chain(review).chain(self.next_renewal).min()
    }

    pub fn review(&mut self, mut review: Review) -> bool {
        let now = review.situation.now;
        let mut differs = false;
        for (backend, mut suspect) in std::mem::take(&mut self.suspects) {
            let Some(record) = self.records.get_mut(&backend) else {
                continue;
            };
            record.forget_old_failures(now);
            let is_resting = suspect
                .inquiry
                .as_ref()
                .is_some_and(|it| now - it.began < INQUIRY_PAUSE);
            if record.failures().is_empty() && !is_resting {
                continue;
            }
            if self.judge(backend, &mut suspect, &mut review) {
                differs = true;
            } else {
                self.suspects.insert(backend, suspect);
            }
        }
        for (backend, exile) in &mut self.exiles {
            differs |= exile.begins_trial(now);
            if exile.takes_probe(now) {
                let (of, timing) = ((review.service, *backend), (now, PROBE_PATIENCE));
                review.probes.send_to_backend(of, timing, review.upshot);
            }
        }
        if self.next_renewal.take_if(|it| *it <= now).is_some() {
            review.upshot.renewed.push(review.service.clone());
        }
        let next_renewal = self.next_renewal.unwrap_or(now + LEASE / 3);
        self.next_renewal = (!self.exiles.is_empty()).then_some(next_renewal);
        differs
    }

    /// True if it is ejected.
    fn judge(&mut self, backend: Backend, suspect: &mut Suspect, review: &mut Review) -> bool {
        let (now, record) = (review.situation.now, &self.records[&backend]);
        let (Some(first), Some(last)) = (record.failures().first(), record.failures().last())
        else {
            return false;
        };
        if !self.can_do_without(backend, review.plan) {
            return false;
        }
        if let Some(inquiry) = &mut suspect.inquiry {
            if let Some(began) = review.remote_answer {
                inquiry.note_remote_answer(began, record);
            }
            if let Some(cause) = inquiry.verdict(record, &self.records, now) {
                let ejection = Ejection {
                    backend: backend.into(),
                    cause,
                    since: review.situation.time,
                    on_trial: false,
                };
                let earlier_pause = self.cleared.remove(&backend).and_then(|it| it.1);
                self.exiles
                    .push((backend, Exile::new(ejection, earlier_pause, now)));
                return true;
            }
        }
        let has_failed_alone = |it: &Inquiry| {
            !it.has_controls && matches!(it.own_reply, Some(Reply::Silence | Reply::Refused))
        };
        let needs_controls = suspect.inquiry.as_ref().is_some_and(has_failed_alone);
        let is_over = |it: &Inquiry| {
            it.own_reply.is_some()
                && now - it.began >= INQUIRY_PAUSE.max(inquiry::patience(record))
                && last.began > it.began
        };
        let is_overdue = suspect.is_refusing || now - first.began >= inquiry::suspicion(record);
        if needs_controls || (is_overdue && suspect.inquiry.as_ref().is_none_or(is_over)) {
            // A backend that keeps refusing one client should cost one probe a second, and no more.
            let was_cleared = self.cleared.get(&backend).is_some_and(|it| it.1.is_none());
            let has_controls = needs_controls || !was_cleared;
            suspect.inquiry = Some(self.inquire(backend, has_controls, review));
            self.cleared
                .retain(|it, (_, pause)| !needs_controls || *it != backend || pause.is_some());
        }
        false
    }

    fn inquire(&self, backend: Backend, has_controls: bool, review: &mut Review) -> Inquiry {
        let now = review.situation.now;
        let patience = inquiry::probe_patience(&self.records[&backend]);
        (review.probes).send_to_backend((review.service, backend), (now, patience), review.upshot);
        if !has_controls {
            return Inquiry::without_controls(now);
        }
        let pool = pools_with(backend, review.plan).max_by_key(|pool| pool.len());
        let is_sibling =
            |it: &Backend| *it != backend && self.exiles.iter().all(|out| out.0 != *it);
        let siblings = pool
            .into_iter()
            .flatten()
            .copied()
            .filter(is_sibling)
            .collect();
        let (inquiry, probes) =
            Inquiry::open((review.service, backend), siblings, review.situation);
        for (role, target) in probes {
            let purpose = Purpose {
                service: review.service.clone(),
                backend,
                role,
                sent: now,
            };
            review.probes.send(purpose, target, patience, review.upshot);
        }
        inquiry
    }
}

/// Each of the plan's TCP pools that has the backend, ejected or not.
fn pools_with(backend: Backend, plan: &Plan) -> impl Iterator<Item = &[Backend]> {
    let mut seen = HashSet::default();
    let tcp = plan
        .frontends
        .iter()
        .filter(|it| it.key.protocol == Protocol::Tcp);
    let pools = tcp.flat_map(Frontend::whole_lists).map(|pool| &**pool);
    pools.filter(move |pool| seen.insert(pool.as_ptr()) && pool.binary_search(&backend).is_ok())
}
