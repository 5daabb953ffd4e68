//! What the sync loop is told, given that a broken file with no good version may hide anything.

use super::damage::POLICY_KINDS;
use super::versions::Versions;
use crate::model::{Change, Kind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    /// Some file is yet to be read for the first time.
    Starting,
    /// The kernel keeps an earlier run's rules, and is not written.
    Frozen,
    /// Edits apply, but no list, policy or Namespace goes away.
    Incomplete,
    /// Every file has a good version in force.
    Complete,
}

pub struct Sender {
    rules_inherited: bool,
    state: State,
}

impl Sender {
    pub fn new(rules_inherited: bool) -> Self {
        Self {
            rules_inherited,
            state: State::Starting,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.state == State::Complete
    }

    /// `edits`, with what must be said beside them and without what must wait.
    pub fn next_batch(
        &mut self,
        edits: Vec<Change>,
        versions: &Versions,
        has_seen_all: bool,
    ) -> Vec<Change> {
        let before = self.state;
        self.state = self.next_state(versions, has_seen_all);
        let mut batch = edits;
        if self.state == State::Incomplete {
            // The object may have moved into the broken file.
            batch
                .retain(|it| !matches!(it, Change::Delete(kind, _) if POLICY_KINDS.contains(kind)));
        }
        match (before, self.state) {
            (State::Starting, State::Frozen) => tracing::error!(
                "the rules of the last run stay as they are, and no edit applies, until every \
                 unreadable manifest is mended or removed; --state-dir prevents this"
            ),
            (State::Starting | State::Frozen, State::Incomplete) => {
                if self.rules_inherited {
                    // The kernel then keeps the restrictions that it holds.
                    batch.push(Change::Unreadable(Kind::SourceRangeList));
                    batch.push(Change::Unreadable(Kind::SourceRangePolicy));
                }
                batch.push(Change::Synced);
            }
            (State::Starting | State::Frozen, State::Complete) => batch.push(Change::Synced),
            (State::Incomplete, State::Complete) => {
                // A whole list lifts what the kernel kept, and what was deleted meanwhile.
                for kind in POLICY_KINDS {
                    batch.push(Change::ListBegins(kind));
                    batch.extend(versions.objects(kind).into_iter().map(Change::Apply));
                    batch.push(Change::ListEnds(kind));
                }
            }
            _ => {}
        }
        batch
    }

    fn next_state(&self, versions: &Versions, has_seen_all: bool) -> State {
        let is_synced = matches!(self.state, State::Incomplete | State::Complete);
        if !is_synced && !has_seen_all {
            return self.state;
        }
        // With no state directory, the kernel's rules are all that is left of a broken file's
        // Services, and the first sync would wipe them.
        let only_the_kernel_knows = self.rules_inherited && !versions.has_state_dir();
        if !is_synced && only_the_kernel_knows && versions.may_lack_services() {
            State::Frozen
        } else if versions.lacks_a_good_version() {
            State::Incomplete
        } else {
            State::Complete
        }
    }
}
