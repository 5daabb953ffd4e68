//! The time of day, by which the entries of lists expire and backends are steered.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

use super::Reconciler;

/// The kernel counts timeouts in ticks, which are this long at most.
const KERNEL_TICK: Duration = Duration::from_millis(10);
/// A clock that gains or loses this much between two readings has been set.
const JUMP: SignedDuration = SignedDuration::from_secs(1);
/// Nothing wakes the loop when the clock is set, so it is looked at this often.
const LOOK_EVERY: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Clock {
    /// The latest reading, and when it was taken.
    reading: Option<(Timestamp, Instant)>,
    /// A timeout starts when the kernel takes it, and so runs out this much later than was meant.
    longest_delay: Duration,
}

impl Clock {
    pub fn time(&self) -> Timestamp {
        self.reading.map(|(time, _)| time).unwrap_or_default()
    }

    pub fn time_at(&self, now: Instant) -> Timestamp {
        let later = |(time, read_at): (Timestamp, Instant)| time.checked_add(now - read_at).ok();
        self.reading.and_then(later).unwrap_or_default()
    }

    pub fn handle_timeouts_written(&mut self, now: Instant) {
        let delay = self.reading.map(|(_, read_at)| now - read_at);
        self.longest_delay = self.longest_delay.max(delay.unwrap_or_default());
    }

    /// What has ended by this time has ended in the kernel too. Were a grant's connections cut any
    /// sooner, its client could connect again and stay.
    fn kernel_time(&self) -> Timestamp {
        let time = self.time().checked_sub(self.longest_delay + KERNEL_TICK);
        time.unwrap_or(Timestamp::MIN)
    }
}

impl Reconciler {
    /// Call it before each [`Self::handle_time`], and whenever [`Self::clock_deadline`] has come.
    pub fn handle_clock(&mut self, time: Timestamp, now: Instant) {
        let has_jumped =
            (self.clock.reading.replace((time, now))).is_some_and(|(then, read_at)| {
                let passed = SignedDuration::try_from(now - read_at).unwrap_or(SignedDuration::MAX);
                time.duration_since(then).saturating_sub(passed).abs() >= JUMP
            });
        match self.cluster.firewall().next_expiry() {
            // A load writes every timeout anew.
            Some(_) if has_jumped => self.repairs.handle_doubt(now, &mut self.rng),
            Some(_) => {}
            None => self.clock.longest_delay = Duration::ZERO,
        }
        self.cluster.set_time(self.clock.kernel_time());
        self.news.any |= self.cluster.needs_revision();
        self.steer_by_time(now);
    }

    pub fn clock_deadline(&self) -> Option<Instant> {
        self.expiry_deadline()
            .into_iter()
            .chain(self.helm.deadline())
            .min()
    }

    fn expiry_deadline(&self) -> Option<Instant> {
        let (_, read_at) = self.clock.reading?;
        let left =
            (self.cluster.firewall().next_expiry()?).duration_since(self.clock.kernel_time());
        // An entry that is due has been noted already, and ends in the next round.
        let left = Duration::try_from(left).ok().filter(|left| !left.is_zero());
        Some(read_at + left.map_or(LOOK_EVERY, |left| left.min(LOOK_EVERY)))
    }
}
