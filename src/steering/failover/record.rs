//! What the sampled handshakes have lately shown of one backend.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::steering::orders::{Answer, Sample};

/// A backend is forgotten this long after its last sample.
pub const MEMORY: Duration = Duration::from_secs(30);
/// A failure says nothing of the present after this long.
const FAILURE_MEMORY: Duration = Duration::from_secs(5);
/// A handshake that has gone unanswered for this long is in doubt.
pub const OVERDUE: Duration = Duration::from_millis(200);
const MOST_FAILURES: usize = 8;
const MOST_CLIENTS: usize = 4;
/// So many different clients are not just one that a policy refuses.
const CROWD: usize = 3;

#[derive(Debug)]
pub struct Record {
    pub last_sample: Instant,
    last_answer: Option<Instant>,
    /// When the latest handshake began that was refused or overdue, whatever came after it.
    last_failure: Option<Instant>,
    /// How long its latest answer took.
    pub slowness: Duration,
    /// The latest clients to complete a handshake, which a forged one cannot, and when each began.
    served: SmallVec<[(IpAddr, Instant); 1]>,
    /// The handshakes that began after its last answer and got none, the oldest first.
    failures: Vec<Failure>,
}

#[derive(Debug, Clone, Copy)]
pub struct Failure {
    pub client: IpAddr,
    pub began: Instant,
}

impl Record {
    pub fn new(now: Instant) -> Self {
        Self {
            last_sample: now,
            last_answer: None,
            last_failure: None,
            slowness: Duration::ZERO,
            served: SmallVec::new(),
            failures: Vec::new(),
        }
    }

    pub fn note(&mut self, sample: &Sample, now: Instant) {
        self.last_sample = now;
        let (client, began) = (sample.client.ip(), sample.began);
        match sample.answer {
            Answer::Awaited | Answer::Refused => self.note_failure(Failure { client, began }),
            Answer::Accepted | Answer::Completed => self.note_answer(began, sample.waited),
        }
        if sample.answer == Answer::Refused || sample.waited >= OVERDUE {
            self.last_failure = self.last_failure.max(Some(began));
        }
        if sample.answer == Answer::Completed {
            self.served.retain(|it| it.0 != client);
            self.served.insert(0, (client, began));
            self.served.truncate(MOST_CLIENTS);
        }
    }

    pub fn note_answer(&mut self, began: Instant, took: Duration) {
        self.slowness = took;
        self.last_answer = self.last_answer.max(Some(began + took));
        self.failures.retain(|it| it.began > began + took);
    }

    fn note_failure(&mut self, failure: Failure) {
        let is_known = |it: &Failure| (it.client, it.began) == (failure.client, failure.began);
        if self.last_answer >= Some(failure.began) || self.failures.iter().any(is_known) {
            return;
        }
        let place = self
            .failures
            .partition_point(|it| it.began <= failure.began);
        self.failures.insert(place, failure);
        // The oldest tells for how long it has failed, and the newest whom.
        if self.failures.len() > MOST_FAILURES {
            self.failures.remove(1);
        }
    }

    pub fn forget_old_failures(&mut self, now: Instant) {
        self.failures.retain(|it| now - it.began < FAILURE_MEMORY);
    }

    pub fn failures(&self) -> &[Failure] {
        &self.failures
    }

    fn failed_clients(&self) -> SmallVec<[IpAddr; MOST_FAILURES]> {
        let mut clients = SmallVec::from_iter(self.failures.iter().map(|it| it.client));
        clients.sort_unstable();
        clients.dedup();
        clients
    }

    pub fn fails_a_crowd(&self) -> bool {
        self.failed_clients().len() >= CROWD
    }

    fn has_served(&self, client: IpAddr) -> bool {
        self.served.iter().any(|it| it.0 == client)
    }

    /// It has served the client, after that time if one is given, and is not failing it now.
    pub fn serves(&self, client: IpAddr, since: Option<Instant>) -> bool {
        self.served
            .iter()
            .any(|it| it.0 == client && Some(it.1) > since)
            && self.failures.iter().all(|it| it.client != client)
    }

    /// It has served some client since then, or has not lately failed any.
    pub fn is_sound_since(&self, time: Instant) -> bool {
        let has_failed = !self.failures.is_empty() || self.has_failed_around(time);
        !self.fails_a_crowd() && (!has_failed || self.served.iter().any(|it| it.1 > time))
    }

    /// Nobody would miss it, as it fails every client that it has lately served.
    pub fn fails_all_its_clients(&self, now: Instant) -> bool {
        let failed = self.failed_clients();
        let mut lately_served = self.served.iter().filter(|it| now - it.1 < MEMORY);
        lately_served.all(|it| failed.contains(&it.0))
    }

    fn has_failed_around(&self, time: Instant) -> bool {
        self.last_failure
            .is_some_and(|it| it + FAILURE_MEMORY >= time)
    }

    /// It has served several clients since then, and has not lately failed any.
    pub fn serves_everyone_since(&self, time: Instant) -> bool {
        let served = self.served.iter().filter(|it| it.1 > time);
        served.count() >= 2 && !self.has_failed_around(time)
    }

    /// It fails one client, whom it has never served, and has just served others.
    pub fn may_refuse_one_client(&self, now: Instant) -> bool {
        let serves_others = (self.served.first()).is_some_and(|it| now - it.1 < FAILURE_MEMORY);
        matches!(self.failed_clients()[..], [client] if serves_others && !self.has_served(client))
    }
}
