//! When conntrack is worth a survey. Its count of entries is cheap, and is read all the time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Fill;

/// While the table holds enough entries for a slow flood to hide among them.
pub(super) const USUAL_PERIOD: Duration = Duration::from_secs(5);
const GROWTH_WINDOW: Duration = Duration::from_millis(250);

/// What the decisions ask of the surveys to come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Vigilance {
    /// The longest time between two, however still the table is.
    pub period: Option<Duration>,
    pub seeks_cookie_connections: bool,
}

#[derive(Debug, Default)]
pub struct Pace {
    last_survey: Option<Instant>,
    /// The fewest entries since then.
    lowest: u32,
    /// The counts within the [`GROWTH_WINDOW`], and the last one before it.
    recent: VecDeque<(Instant, u32)>,
}

impl Pace {
    /// Takes a count. If this is true, the caller makes a survey.
    pub fn is_due(&mut self, fill: Fill, vigilance: Vigilance, now: Instant) -> bool {
        self.recent.push_back((now, fill.entries));
        while (self.recent.get(1)).is_some_and(|&(time, _)| now - time >= GROWTH_WINDOW) {
            self.recent.pop_front();
        }
        self.lowest = self.lowest.min(fill.entries);
        let least = fill.at_most(256, 256);
        let step = (self.lowest / 4).min(fill.room() / 8).max(least);
        let usual = (fill.entries >= least).then_some(USUAL_PERIOD);
        let is_due = match (self.last_survey, vigilance.period.or(usual)) {
            (None, _) => true,
            _ if fill.entries - self.lowest >= step => true,
            (Some(last), Some(period)) => now - last >= period,
            (Some(_), None) => false,
        };
        if is_due {
            self.last_survey = Some(now);
            self.lowest = fill.entries;
        }
        is_due
    }

    /// For [`Survey::growth`](super::Survey::growth).
    pub fn growth(&self, fill: Fill) -> u32 {
        let earlier = self.recent.iter().map(|&(_, entries)| entries).min();
        earlier.map_or(0, |earlier| fill.entries.saturating_sub(earlier))
    }
}
