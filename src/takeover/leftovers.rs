//! Decides whether kube-proxy's rules are leftovers, or a live proxy's. Pure.
//!
//! A kube-proxy in a PID namespace of its own, whose ports we hold, cannot be seen. It shows
//! only by writing rules, and may write none for an hour.

use std::time::{Duration, Instant};

use super::rules::Stamp;

/// A kube-proxy that has gone may only be restarting.
const RESTART_ALLOWANCE: Duration = Duration::from_secs(5);
/// A live kube-proxy rewrites all of its rules at the first sync that comes an hour after it
/// last did, and syncs at least hourly.
const LONGEST_SILENCE: Duration = Duration::from_mins(130);

/// What to do about kube-proxy's rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextStep {
    /// There is nothing to do.
    Wait,
    RemoveRules,
    /// A kube-proxy can be seen to run.
    KeepForVisible,
    /// Rules were written while no kube-proxy could be seen.
    KeepForHidden,
}

#[derive(Debug)]
enum State {
    Starting,
    Clear,
    Visible,
    Departed(Stamp, Instant),
    Hidden(Stamp, Instant),
    Removing,
}

#[derive(Debug)]
pub struct Detector(State);

impl Detector {
    /// `marked` says that our last run knew of a hidden kube-proxy.
    pub fn new(marked: bool) -> Self {
        Self(if marked {
            State::Clear
        } else {
            State::Starting
        })
    }

    pub fn handle_look(&mut self, stamp: Stamp, visible: bool, now: Instant) -> NextStep {
        self.0 = match std::mem::replace(&mut self.0, State::Clear) {
            _ if visible => State::Visible,
            // Even with no stamp: a removal that was cut short leaves chains that nothing enters.
            State::Starting | State::Removing => State::Removing,
            State::Visible => State::Departed(stamp, now),
            _ if stamp.is_empty() => State::Clear,
            State::Departed(last, since) if last == stamp => {
                if now - since < RESTART_ALLOWANCE {
                    State::Departed(last, since)
                } else {
                    State::Removing
                }
            }
            State::Hidden(last, since) if last == stamp => {
                if now - since < LONGEST_SILENCE {
                    State::Hidden(last, since)
                } else {
                    State::Removing
                }
            }
            State::Clear | State::Departed(..) | State::Hidden(..) => State::Hidden(stamp, now),
        };
        match self.0 {
            State::Starting | State::Clear | State::Departed(..) => NextStep::Wait,
            State::Visible => NextStep::KeepForVisible,
            State::Hidden(..) => NextStep::KeepForHidden,
            State::Removing => NextStep::RemoveRules,
        }
    }

    /// The removal has to wait. It is asked for again in a while, unless kube-proxy has shown
    /// itself by then.
    pub fn handle_postponement(&mut self, stamp: Stamp, now: Instant) {
        self.0 = State::Departed(stamp, now);
    }

    /// Until this is called, each look asks for the removal again.
    pub fn handle_removal(&mut self) {
        self.0 = State::Clear;
    }
}

#[cfg(test)]
mod tests {
    use super::NextStep::{KeepForHidden, KeepForVisible, RemoveRules, Wait};
    use super::*;

    const NO_RULES: u64 = 0;

    /// Each look is a time in seconds, a version of the rules, and whether the proxy is visible.
    fn steps<const N: usize>(marked: bool, looks: [(u64, u64, bool); N]) -> [NextStep; N] {
        let mut detector = Detector::new(marked);
        let start = Instant::now();
        looks.map(|(second, version, visible)| {
            let stamp = Stamp(Vec::from_iter((version != NO_RULES).then_some(version)));
            let step = detector.handle_look(stamp, visible, start + Duration::from_secs(second));
            if step == RemoveRules {
                detector.handle_removal();
            }
            step
        })
    }

    #[test]
    fn leftovers_go_at_once_and_rules_that_come_back_stay() {
        let looks = [
            (0, 1, false),
            (1, NO_RULES, false),
            (2, 2, false),
            (900, 2, false),
        ];
        assert_eq!(
            steps(false, looks),
            [RemoveRules, Wait, KeepForHidden, KeepForHidden]
        );
    }

    #[test]
    fn a_visible_proxy_keeps_its_rules_until_it_has_stayed_away() {
        let looks = [(0, 1, true), (1, 2, false), (2, 2, false), (9, 2, false)];
        assert_eq!(
            steps(false, looks),
            [KeepForVisible, Wait, Wait, RemoveRules]
        );
    }

    #[test]
    fn a_proxy_that_restarts_out_of_sight_keeps_its_rules() {
        let looks = [(0, 1, true), (1, 1, false), (3, 2, false), (60, 2, false)];
        assert_eq!(
            steps(false, looks),
            [KeepForVisible, Wait, KeepForHidden, KeepForHidden]
        );
    }

    #[test]
    fn a_hidden_proxy_outlasts_our_restart_and_is_given_up_after_two_missed_rewrites() {
        let looks = [
            (0, 1, false),
            (7000, 2, false),
            (14_000, 2, false),
            (15_000, 2, false),
        ];
        assert_eq!(
            steps(true, looks),
            [KeepForHidden, KeepForHidden, KeepForHidden, RemoveRules]
        );
    }
}
