//! Takes in readings of conntrack, and has the Services planned again whose defence they change.

use std::sync::Arc;
use std::time::Instant;

use super::queue::Urgency;
use super::{Command, Reconciler};
use crate::flood::{CookieCounts, Survey};
use crate::model::ObjectId;
use crate::table::Found;

impl Reconciler {
    /// One that comes before the Services are known waits for them. So a restart in a flood writes
    /// no Service without its defence.
    pub fn handle_survey(&mut self, survey: Survey, now: Instant) {
        let Some(node) = &self.node else {
            self.early_survey = Some(survey);
            return;
        };
        let touched = (self.floods).handle_survey(&survey, (&self.cluster, node), now);
        self.follow_defences(&touched);
    }

    pub fn handle_cookie_counts(&mut self, counts: &[(ObjectId, CookieCounts)], now: Instant) {
        self.floods.handle_cookie_counts(counts, now);
    }

    /// Only what an earlier process left is news.
    pub(super) fn adopt_cookies(&mut self, found: &Found, now: Instant) {
        if self.node.is_none() {
            let touched = (self.floods).handle_found(found.cookies(), &self.cluster, now);
            self.follow_defences(&touched);
        }
    }

    /// The Services that were edited may ask for cookies, or no longer.
    pub(super) fn follow_edited_services(&mut self, now: Instant) {
        let edited = std::mem::take(&mut self.news.services);
        for service in &edited {
            self.floods.handle_service(service, &self.cluster, now);
        }
        self.follow_defences(&edited);
    }

    fn follow_defences(&mut self, services: &[Arc<ObjectId>]) {
        for service in services {
            if (self.cluster).set_defence(service, self.floods.defence(service)) {
                self.mark(service, Urgency::Urgent);
            }
        }
        let rules = self.floods.cookie_rules();
        if self
            .node
            .as_ref()
            .is_some_and(|it| it.cookie_rules != rules)
        {
            self.news.node = true;
            self.news.any = true;
        }
        let vigilance = self.floods.vigilance();
        if std::mem::replace(&mut self.vigilance, vigilance) != vigilance {
            self.commands.push_back(Command::SetVigilance(vigilance));
        }
    }
}
