//! Waits, cheaply, for a kind that the server lacks or forbids.

use std::time::Duration;

use http::StatusCode;
use kube::Client;
use tokio::time::{Instant, sleep};

use super::query::{Query, resource};
use crate::client::Fault;
use crate::model::Kind;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1200);
/// Only an upgrade brings a built-in kind, and the server's restart for it ends this pause early.
const UNTIL_UPGRADE: Duration = Duration::from_secs(3600);

/// A run of answers that say 403 or 404.
pub struct Absence {
    since: Instant,
    /// Watching for the CRD has done all that it can: the CRD is there, or the watch was refused.
    must_poll: bool,
}

impl Absence {
    pub fn begin() -> Self {
        Self {
            since: Instant::now(),
            must_poll: false,
        }
    }

    /// Returns when it is worth asking for the kind again.
    pub async fn wait(&mut self, client: &Client, query: &Query, fault: &Fault) {
        if query.is_not_served(fault) && !query.kind.is_custom() {
            return sleep(UNTIL_UPGRADE).await;
        }
        if query.is_not_served(fault) && !self.must_poll {
            match query.definition_appears(client).await {
                // The server takes a moment more to serve the kind.
                Ok(true) => (self.since, self.must_poll) = (Instant::now(), true),
                Ok(false) => {}
                Err(fault) => self.must_poll = fault.code() == Some(StatusCode::FORBIDDEN),
            }
            if !self.must_poll {
                return sleep(pause(self.since.elapsed().min(Duration::from_secs(30)))).await;
            }
        }
        sleep(pause(self.since.elapsed())).await;
    }
}

/// Logs what it means that `kind` cannot be read. `was_listed` says that it could be before.
pub fn report_absence(kind: Kind, fault: &Fault, was_listed: bool) {
    let plural = resource(kind).plural;
    let is_missing = fault.code() == Some(StatusCode::NOT_FOUND);
    match (was_listed, is_missing) {
        (true, true) => tracing::error!(
            "the API server no longer has {plural}. Deleting a CRD deletes its objects, and those \
             no longer apply; any that this node did not see deleted stay in force"
        ),
        (true, false) => tracing::error!("{fault}; until then, those last read stay in force"),
        (false, true) => tracing::info!("the API server has no {plural}"),
        (false, false) => {
            let meanwhile = match kind {
                Kind::SourceRangeList => "a Service that names an allow list is closed",
                Kind::SourceRangePolicy => "no new policy is seen",
                Kind::Namespace => "a policy's namespaceSelector selects every namespace",
                _ => "policies may refuse other nodes",
            };
            tracing::warn!("{fault}; until then, {meanwhile}");
        }
    }
}

/// No longer than the absence has lasted, so that what is installed just after the daemon is found
/// at once, and what is never installed costs about as many requests as a watch would.
fn pause(lasted: Duration) -> Duration {
    let ceiling = lasted.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_that_never_comes_is_asked_for_about_four_times_an_hour() {
        fastrand::seed(1);
        let hour = Duration::from_secs(3600);
        let asked = std::iter::successors(Some(Duration::ZERO), |&at| Some(at + pause(at)));
        let asked: Vec<_> = asked.take_while(|&at| at < 11 * hour).collect();
        let in_first_hour = asked.iter().filter(|&&at| at < hour).count();
        assert!(in_first_hour <= 25, "{asked:?}");
        assert!((35..=45).contains(&(asked.len() - in_first_hour)));
    }
}
