//! Raises Events and renews them, at a pace that the whole cluster can afford.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use jiff::Timestamp;
use kube::Client;
use kube::core::params::{ListParams, Patch, PatchParams, PostParams};
use kube::core::{ListMeta, ObjectMeta, Request};
use serde::Deserialize;
use serde_json::json;

use super::Shared;
use super::outbox::Notice;
use crate::client::{Fault, fetch};
use crate::model::Backoff;

/// The mean time between two requests from the cluster as a whole.
const CLUSTER_INTERVAL: Duration = Duration::from_millis(20);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// Assumed until the nodes have been counted.
const NODES_UNKNOWN: u32 = 100;
const RECOUNT_AFTER: Duration = Duration::from_secs(3600);
/// By default, an API server deletes an Event an hour after it was last written.
const RENEW_AFTER: Duration = Duration::from_secs(30 * 60);
/// The nodes that did not write an Event look at it about twice in this long between them, in
/// case its writer has gone.
const STAND_IN_INTERVAL: Duration = Duration::from_secs(5 * 60);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// Leaves room for the key within the 253 characters of an Event's name.
const LONGEST_NAME: usize = 200;

pub async fn run(client: Client, node_name: String, shared: Arc<Shared>) {
    // Counted at start, since a count made when a fault appears would come from every node at
    // once.
    let mut census = Census::take(&client).await;
    let mut backoff = Backoff::default();
    let mut random = fastrand::Rng::new();
    let mut warned: Option<Instant> = None;
    loop {
        until_due(&shared).await;
        let nodes = census.map_or(NODES_UNKNOWN, |census| census.nodes);
        tokio::time::sleep(pause(nodes)).await;
        let Some(notice) = shared.outbox.lock().take_turn(Instant::now()) else {
            continue;
        };
        let (rest, failures) = match raise(&client, &node_name, &notice).await {
            Ok(standing) => {
                backoff = Backoff::default();
                (standing.rest(nodes), 0)
            }
            Err(fault) => {
                if warned.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                    warned = Some(Instant::now());
                    tracing::warn!(object = %notice.object, "{fault}");
                }
                if is_about_the_server(&fault) {
                    tokio::time::sleep(fault.retry_after + backoff.advance(&mut random)).await;
                }
                let doubled = Duration::from_secs(2_u64.saturating_pow(notice.failures));
                (doubled.min(RENEW_AFTER), notice.failures + 1)
            }
        };
        shared
            .outbox
            .lock()
            .rest(notice.key, Instant::now() + rest, failures);
        if failures == 0 && census.is_none_or(|census| census.taken.elapsed() > RECOUNT_AFTER) {
            census = Census::take(&client).await.or(census);
        }
    }
}

async fn until_due(shared: &Shared) {
    loop {
        let now = Instant::now();
        let due = shared.outbox.lock().next_due(now);
        match due {
            Some(due) if due <= now => return,
            Some(due) => _ = tokio::time::timeout_at(due.into(), shared.filled.notified()).await,
            None => shared.filled.notified().await,
        }
    }
}

/// Spread evenly, so that the soonest of many nodes is as quick as a node alone.
fn pause(nodes: u32) -> Duration {
    SHORTEST_PAUSE + (CLUSTER_INTERVAL * nodes).mul_f64(2.0 * fastrand::f64())
}

/// Any other refusal may concern one namespace alone, such as one whose quota is used up, so it
/// must not delay the Events of the rest.
fn is_about_the_server(fault: &Fault) -> bool {
    fault.code().is_none_or(|code| {
        code.is_server_error()
            || [StatusCode::TOO_MANY_REQUESTS, StatusCode::UNAUTHORIZED].contains(&code)
    })
}

/// An Event that the API server holds.
#[derive(Debug, Clone, Copy)]
struct Standing {
    /// The time since it was last written.
    age: Duration,
    written_here: bool,
}

impl Standing {
    fn just_written(written_here: bool) -> Self {
        let age = Duration::ZERO;
        Self { age, written_here }
    }

    /// How long this node can leave it alone. Its writer renews it, and the others only look now
    /// and then, so that the cost does not grow with the cluster.
    fn rest(self, nodes: u32) -> Duration {
        let until_renewal = RENEW_AFTER.saturating_sub(self.age);
        if self.written_here {
            return until_renewal;
        }
        until_renewal + STAND_IN_INTERVAL.mul_f64(1.0 + f64::from(nodes) * fastrand::f64())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredEvent {
    metadata: ObjectMeta,
    last_timestamp: Option<Timestamp>,
    count: i32,
    reporting_instance: String,
}

/// Creates the Event if there is none, and renews it if it is old.
async fn raise(client: &Client, node_name: &str, notice: &Notice) -> Result<Standing, Fault> {
    let object = &notice.object;
    // Kubernetes keeps the Events of cluster-scoped objects in `default`.
    let namespace = Some(&*object.namespace).filter(|namespace| !namespace.is_empty());
    let events = format!(
        "/api/v1/namespaces/{}/events",
        namespace.unwrap_or("default")
    );
    let events = Request::new(events);
    let stem = &object.name[..object.name.floor_char_boundary(LONGEST_NAME)];
    let name = format!("{}.{:016x}", stem.trim_end_matches(['.', '-']), notice.key);
    let patch = |patch| {
        let request = events.patch(&name, &PatchParams::default(), &Patch::Merge(patch));
        fetch(client, "patch", "events", request)
    };

    // kube-proxy's role may patch Events but not get them. An empty patch reads one and writes
    // nothing, whereas even a create that fails is a transaction in etcd.
    let stored: Option<StoredEvent> = match patch(json!({})).await {
        Ok(body) => Some(serde_json::from_slice(&body).unwrap_or_default()),
        Err(fault) if fault.code().is_some_and(|code| code == 403 || code == 404) => None,
        Err(fault) => return Err(fault),
    };
    let now = Timestamp::now();
    let written = if let Some(stored) = stored {
        let age = now.duration_since(stored.last_timestamp.unwrap_or_default());
        // The writer's clock may be ahead of ours.
        let age = Duration::try_from(age).unwrap_or_default();
        if age < RENEW_AFTER {
            let written_here = stored.reporting_instance == node_name;
            return Ok(Standing { age, written_here });
        }
        // The version lets only one of several nodes succeed.
        let renewal = json!({
            "metadata": {"resourceVersion": stored.metadata.resource_version},
            "message": notice.message,
            "source": {"host": node_name},
            "reportingInstance": node_name,
            "lastTimestamp": format!("{now:.0}"),
            "count": stored.count.saturating_add(1),
        });
        patch(renewal).await
    } else {
        let event = new_event(&name, notice, node_name, now);
        let create = events.create(&PostParams::default(), event.to_string().into_bytes());
        fetch(client, "create", "events", create).await
    };
    match written {
        Ok(_) => Ok(Standing::just_written(true)),
        Err(fault) if fault.code() == Some(StatusCode::CONFLICT) => {
            Ok(Standing::just_written(false))
        }
        Err(fault) => Err(fault),
    }
}

fn new_event(name: &str, notice: &Notice, node_name: &str, now: Timestamp) -> serde_json::Value {
    let now = format!("{now:.0}");
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name},
        "involvedObject": {
            "apiVersion": notice.kind.api_version(),
            "kind": notice.kind.name(),
            "namespace": notice.object.namespace,
            "name": notice.object.name,
            "uid": notice.uid,
        },
        "type": "Warning",
        "reason": notice.reason,
        "message": notice.message,
        "source": {"component": "kube-sluice", "host": node_name},
        "reportingComponent": "kube-sluice",
        "reportingInstance": node_name,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    })
}

#[derive(Clone, Copy)]
struct Census {
    nodes: u32,
    taken: Instant,
}

impl Census {
    /// Asks for one Node's metadata, which comes with the number of the others.
    async fn take(client: &Client) -> Option<Self> {
        #[derive(Deserialize)]
        struct Page {
            metadata: ListMeta,
        }
        let first = Request::new("/api/v1/nodes").list_metadata(&ListParams::default().limit(1));
        let body = fetch(client, "list", "nodes", first).await.ok()?;
        let Page { metadata } = serde_json::from_slice(&body).ok()?;
        let more = metadata.continue_.is_some_and(|token| !token.is_empty());
        let nodes = match metadata.remaining_item_count {
            Some(others) => u32::try_from(others).ok()?.saturating_add(1),
            None if more => NODES_UNKNOWN,
            None => 1,
        };
        let taken = Instant::now();
        Some(Self { nodes, taken })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_thousand_nodes_raise_a_fault_promptly_but_not_all_at_once() {
        fastrand::seed(1);
        let mut pauses: Vec<_> = (0..5000).map(|_| pause(5000)).collect();
        pauses.sort();
        assert!(pauses[0] < Duration::from_secs(1));
        let second = Duration::from_secs(1);
        assert!(pauses.windows(60).all(|run| run[59] - run[0] > second));
    }

    #[test]
    fn the_writer_renews_an_event_and_a_few_others_would_stand_in_before_it_expires() {
        fastrand::seed(1);
        let expiry = Duration::from_secs(3600);
        for nodes in [2, 10, 5000] {
            assert_eq!(Standing::just_written(true).rest(nodes), RENEW_AFTER);
            let rests = (1..nodes).map(|_| Standing::just_written(false).rest(nodes));
            let in_time = Vec::from_iter(rests.filter(|rest| *rest < expiry));
            assert!((1..=12).contains(&in_time.len()), "{nodes}: {in_time:?}");
            assert!(in_time.iter().all(|rest| *rest > RENEW_AFTER));
        }
    }

    #[test]
    fn a_lone_node_is_prompt_and_still_limited() {
        assert!((SHORTEST_PAUSE..SHORTEST_PAUSE * 2).contains(&pause(1)));
    }
}
