//! An ejected backend, and when it is tried again.
//!
//! Probes cost clients nothing, but a NetworkPolicy may refuse them. So now and then the backend
//! also gets real connections, until one of them shows how it is.

use std::time::{Duration, Instant};

use crate::plan::Ejection;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const FIRST_TRIAL: Duration = Duration::from_secs(10);
const BETWEEN_TRIALS: Duration = Duration::from_secs(20);
pub const PROBE_PATIENCE: Duration = Duration::from_secs(3);
/// Every connection of a failed trial waits a second, so it is cut short.
pub const TRIAL_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Exile {
    pub ejection: Ejection,
    pause: Duration,
    next_probe: Instant,
    /// When the trial under way began, or else when the next does.
    pub trial: Instant,
}

impl Exile {
    /// `earlier_pause` is the one that it had reached, if it has only just been back.
    pub fn new(ejection: Ejection, earlier_pause: Option<Duration>, now: Instant) -> Self {
        let pause = earlier_pause.unwrap_or(FIRST_PAUSE);
        Self {
            ejection,
            pause,
            next_probe: now + pause,
            trial: now + FIRST_TRIAL,
        }
    }

    pub fn pause(&self) -> Duration {
        self.pause
    }

    pub fn deadline(&self) -> Instant {
        match self.ejection.on_trial {
            true => self.next_probe,
            false => self.next_probe.min(self.trial),
        }
    }

    pub fn takes_probe(&mut self, now: Instant) -> bool {
        let is_due = self.next_probe <= now;
        if is_due {
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
            self.next_probe = now + self.pause;
        }
        is_due
    }

    pub fn begins_trial(&mut self, now: Instant) -> bool {
        let is_due = !self.ejection.on_trial && self.trial <= now;
        if is_due {
            (self.ejection.on_trial, self.trial) = (true, now);
        }
        is_due
    }

    pub fn fail_trial(&mut self, now: Instant) {
        (self.ejection.on_trial, self.trial) = (false, now + BETWEEN_TRIALS);
    }
}
