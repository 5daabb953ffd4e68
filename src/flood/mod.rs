//! Decides, from readings of conntrack, which Services are flooded and what to do about it. Does no
//! I/O, and reads no clock.
//!
//! Nothing here costs a packet anything until it has decided on a [`Defence`].

mod cookies;
mod crowding;
mod holdings;
mod pace;
mod relayed;
mod survey;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use cookies::CookieCounts;
pub use pace::{Pace, Vigilance};
pub use survey::{Fill, Handshake, SampledFlow, Survey};

use crate::model::{FrontendKey, ObjectId};
use crate::plan::{Cluster, CookieRules, Cookies, Defence, NodeView};
use cookies::CookieWatch;
use crowding::CrowdWatch;
use holdings::Holdings;

/// Each `handle_*` method returns the Services whose [`Self::defence`] may differ.
#[derive(Debug, Default)]
pub struct FloodWatch {
    cookies: CookieWatch,
    crowding: CrowdWatch,
}

impl FloodWatch {
    pub fn handle_survey(
        &mut self,
        survey: &Survey,
        (cluster, node): (&Cluster, &NodeView),
        now: Instant,
    ) -> Vec<Arc<ObjectId>> {
        let holdings = Holdings::of(survey, cluster, node);
        let mut touched = self.cookies.handle_survey(survey, &holdings, cluster, now);
        touched.extend(self.crowding.handle_survey(survey, &holdings, now));
        touched
    }

    pub fn handle_cookie_counts(&mut self, counts: &[(ObjectId, CookieCounts)], now: Instant) {
        self.cookies.handle_counts(counts, now);
    }

    /// The Service has changed, or is gone.
    pub fn handle_service(&mut self, id: &Arc<ObjectId>, cluster: &Cluster, now: Instant) {
        self.cookies.handle_service(id, cluster, now);
    }

    /// Takes what an earlier process left in the table. A flood that meets cookies leaves no entry,
    /// so no survey would show it.
    pub fn handle_found(
        &mut self,
        (has_proxy, frontends): (bool, Vec<(FrontendKey, Cookies)>),
        cluster: &Cluster,
        now: Instant,
    ) -> Vec<Arc<ObjectId>> {
        self.cookies.adopt(has_proxy, frontends, cluster, now)
    }

    pub fn defence(&self, service: &ObjectId) -> Defence {
        let mut defence = Defence::default();
        self.cookies.add_to(service, &mut defence);
        self.crowding.add_to(service, &mut defence);
        defence
    }

    pub fn cookie_rules(&self) -> CookieRules {
        self.cookies.rules()
    }

    pub fn vigilance(&self) -> Vigilance {
        let period = if self.crowding.is_active() {
            Some(Duration::from_millis(250))
        } else if self.cookies.is_undecided() {
            Some(Duration::from_secs(1))
        } else if self.cookie_rules() != CookieRules::Absent {
            Some(pace::USUAL_PERIOD)
        } else {
            None
        };
        Vigilance {
            period,
            seeks_cookie_connections: self.cookie_rules() == CookieRules::ForOpenConnections,
        }
    }
}
