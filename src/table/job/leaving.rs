//! The steps that take out the frontends which a Service no longer has.

use super::Job;
use crate::model::FrontendKey;
use crate::table::base::{Columns, Edits, Progress, RouteKind, finish};
use crate::table::ruleset::Ruleset;

impl Job {
    /// The Service has the frontend from an earlier job, and this one has not claimed it.
    fn is_unwanted(&self, key: &FrontendKey, ruleset: &Ruleset) -> bool {
        let claim = (ruleset.frontends.entries.get(key)).and_then(|entry| entry.claim.as_ref());
        claim.is_some_and(|(owner, serial)| *owner == self.service && *serial != self.serial)
    }

    /// A block's ports may go on in blocks of other sizes. It stays until no packet can have missed
    /// those, and its columns until no packet can have found it.
    pub(super) fn retire_block(
        &mut self,
        ruleset: &mut Ruleset,
        edits: &mut Edits,
        has_heir: &dyn Fn(&FrontendKey) -> bool,
    ) -> Progress {
        let key = ruleset.service(&self.service).frontends[self.cursor];
        if !key.span.is_block() || !self.is_unwanted(&key, ruleset) {
            return Progress::Done;
        }
        if !edits.is_settled(*self.switched.get_or_insert(edits.now)) || has_heir(&key) {
            return Progress::Waiting;
        }
        ruleset.frontends.retire(&key, edits);
        Progress::Done
    }

    pub(super) fn leave(
        &mut self,
        ruleset: &mut Ruleset,
        edits: &mut Edits,
        has_heir: &dyn Fn(&FrontendKey) -> bool,
    ) -> Progress {
        let key = ruleset.service(&self.service).frontends[self.cursor];
        if !self.is_unwanted(&key, ruleset) {
            return Progress::Done;
        }
        if has_heir(&key) || (key.span.is_block() && ruleset.frontends.has_unsettled_guard(&key)) {
            return Progress::Waiting;
        }
        for route in RouteKind::BOTH {
            finish!(ruleset.affinity.pinnable.write(&key, route, None, edits));
        }
        ruleset.write_frontend(&key, Columns::default(), edits);
        ruleset.frontends.entries.remove(&key);
        self.removed.push(key);
        Progress::Done
    }
}
