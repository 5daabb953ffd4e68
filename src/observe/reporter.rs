//! Tells the log, the metrics, the health checks and the API server what each Service came to.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::events::EventSink;
use super::{HealthCheck, Observer, RangeState, ServiceState, SyncReport, Totals, lock};
use crate::model::{EndpointSlice, Family, Kind, Object, ObjectId, PerFamily, Problem, Reason};
use crate::plan::{Cluster, Ejection, Plan, Steering};

/// How many of an object's new problems get a line each. One list can have thousands.
const MOST_LINES: usize = 20;

/// What a Service adds to the node's totals.
#[derive(Debug, Default, PartialEq, Eq)]
struct Share {
    frontends: u32,
    backends: u32,
    guarded: bool,
    no_local_internal: PerFamily<u32>,
    no_local_external: PerFamily<u32>,
    has_health_check: bool,
}

impl Share {
    fn new(plan: &Plan, has_health_check: bool) -> Self {
        let backends = plan.joined_frontends().map(|it| it.0.backends.len() as u32);
        Self {
            frontends: plan.joined_frontends().count() as u32,
            backends: backends.fold(0, u32::saturating_add),
            guarded: plan.frontends.iter().any(|it| it.guard.is_some()),
            no_local_internal: plan.no_local_internal,
            no_local_external: plan.no_local_external,
            has_health_check,
        }
    }

    fn add_to(&self, totals: &mut Totals, sign: i64) {
        totals.services += sign * i64::from(self.frontends > 0);
        totals.frontends += sign * i64::from(self.frontends);
        totals.backends += sign * i64::from(self.backends);
        totals.guarded_services += sign * i64::from(self.guarded);
        for family in Family::ALL {
            totals.no_local_internal[family] += sign * i64::from(self.no_local_internal[family]);
            totals.no_local_external[family] += sign * i64::from(self.no_local_external[family]);
        }
    }
}

pub struct Reporter {
    observer: Arc<Observer>,
    /// `None` without an API server.
    events: Option<EventSink>,
    shares: HashMap<Arc<ObjectId>, Share>,
    totals: Totals,
    /// For each object that has problems, the hashes of those that have been reported.
    reported: HashMap<(Kind, ObjectId), HashSet<u64>>,
    /// By Service, the trigger times of slices that the kernel does not have yet.
    triggers: HashMap<ObjectId, PerFamily<Option<Timestamp>>>,
    applied_triggers: Vec<(Family, Timestamp)>,
    /// The first lists are in the kernel. Until then, a slice's trigger time says nothing of how
    /// fast this node is.
    serving: bool,
}

impl Reporter {
    pub fn new(observer: Arc<Observer>, events: Option<EventSink>) -> Self {
        Self {
            observer,
            events,
            shares: HashMap::default(),
            totals: Totals::default(),
            reported: HashMap::default(),
            triggers: HashMap::default(),
            applied_triggers: Vec::new(),
            serving: false,
        }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// An object has changed, or is gone.
    pub fn object(&mut self, cluster: &Cluster, kind: Kind, id: &ObjectId) {
        self.observer.queued(kind);
        // A Service's problems wait for its plan, which may add to them.
        if kind != Kind::Service {
            self.problems(cluster, kind, id, &cluster.problems(kind, id));
        }
        match cluster.stored(kind, id).and_then(|it| it.object.as_ref()) {
            Some(Object::Node(node)) => self.observer.set_node(Some(node)),
            None if kind == Kind::Node && self.observer.settings.has_api_server => {
                tracing::warn!(node = %id, "the Node is gone; keeping its last known addresses");
                self.observer.set_node(None);
            }
            Some(Object::Slices(slices)) if self.serving => {
                slices
                    .iter()
                    .for_each(|slice| _ = self.note_trigger(cluster, id, slice));
            }
            _ => {}
        }
    }

    fn note_trigger(
        &mut self,
        cluster: &Cluster,
        id: &ObjectId,
        slice: &EndpointSlice,
    ) -> Option<()> {
        let (time, service) = (
            slice.triggered?,
            ObjectId::new(&id.namespace, &slice.service),
        );
        let cluster_ips = cluster.service(&service)?.cluster_ips;
        let listed = slice.endpoints.first().map(|it| Family::of(it.address));
        let family = listed.or(Family::ALL
            .into_iter()
            .find(|&it| cluster_ips[it].is_some()))?;
        self.triggers.entry(service).or_default()[family].get_or_insert(time);
        Some(())
    }

    /// The kernel now holds this plan, which is the default one if the Service is gone.
    pub fn service(&mut self, cluster: &Cluster, service: &Arc<ObjectId>, plan: &Plan) {
        let times = self.triggers.remove(&**service).unwrap_or_default();
        let times = (Family::ALL.into_iter()).filter_map(|family| Some((family, times[family]?)));
        self.applied_triggers.extend(times);
        self.problems(cluster, Kind::Service, service, &plan.problems);

        let node_port = cluster
            .service(service)
            .and_then(|it| it.health_check_node_port);
        let health_check = node_port.map(|node_port| HealthCheck {
            node_port,
            local_endpoints: plan.local_ready,
        });
        let old = self.shares.remove(service).unwrap_or_default();
        let new = Share::new(plan, health_check.is_some());
        old.add_to(&mut self.totals, -1);
        new.add_to(&mut self.totals, 1);
        if old.has_health_check || new.has_health_check {
            self.observer.health_checks.set(service, health_check);
        }
        if new != Share::default() {
            self.shares.insert(service.clone(), new);
        }

        if plan.frontends.is_empty() && plan.problems.is_empty() {
            lock(&self.observer.services).remove(service);
            return;
        }
        let mut state = ServiceState {
            ranges: cluster.firewall().restricted(service).map(|it| RangeState {
                invalid_entries: it.invalid_entries,
                closed: it.closed,
            }),
            has_affinity: plan.frontends.iter().any(|it| it.affinity.is_some()),
            flood: plan.flood.clone(),
            not_enforced: plan.not_enforced.clone(),
            steering: None,
        };
        let mut services = lock(&self.observer.services);
        state.steering = services.get_mut(service).and_then(|it| it.steering.take());
        services.insert(service.clone(), state);
    }

    /// Follows [`Self::service`].
    pub fn steering(&self, service: &ObjectId, old: &Plan, new: &Plan) {
        if old.steering == new.steering {
            return;
        }
        let none = Steering::default();
        let [old, new] = [old, new].map(|it| it.steering.as_deref().unwrap_or(&none));
        let is_in = |it: &Ejection, other: &Steering| {
            (other.ejected.iter()).any(|same| (same.backend, same.since) == (it.backend, it.since))
        };
        let fresh = Vec::from_iter(new.ejected.iter().filter(|it| !is_in(it, old)));
        for Ejection { backend, cause, .. } in &fresh {
            tracing::warn!(%service, %backend, cause = cause.name(), "ejected a backend");
        }
        for Ejection { backend, .. } in old.ejected.iter().filter(|it| !is_in(it, new)) {
            tracing::info!(%service, %backend, "a backend is no longer ejected");
        }
        if let Some(state) = lock(&self.observer.services).get_mut(service) {
            let counts = state.steering.get_or_insert_default();
            counts.ejected = new.ejected.len() as u64;
            counts.warming = new.warming.len() as u64;
            counts.draining = new.draining.len() as u64;
            fresh
                .iter()
                .for_each(|it| counts.ejections[it.cause as usize] += 1);
        }
        for ejection in fresh {
            let ejections = &self.observer.metrics.sluice.ejections;
            ejections.with_label_values(&[ejection.cause.name()]).inc();
        }
    }

    /// Logs the problems that are new, and replaces the object's Events if any came or went.
    fn problems(&mut self, cluster: &Cluster, kind: Kind, id: &ObjectId, problems: &[Problem]) {
        let key = (kind, id.clone());
        let before = self.reported.remove(&key).unwrap_or_default();
        if before.is_empty() && problems.is_empty() {
            return;
        }
        // An object that is made again needs Events of its own.
        let uid = cluster.stored(kind, id).and_then(|it| it.uid.as_deref());
        let hash = |problem: &Problem| FixedState::default().hash_one((uid, problem));
        let mut fresh = Vec::from_iter(problems.iter().filter(|it| !before.contains(&hash(it))));
        // Faults of single entries come last, so that they cannot crowd out what they lead to.
        fresh.sort_by_key(|it| {
            (
                it.reason == Reason::NonCanonicalSpelling,
                it.reason == Reason::InvalidSourceRange,
            )
        });
        for problem in fresh.iter().take(MOST_LINES) {
            log_problem(kind, id, problem);
        }
        if let more @ 1.. = fresh.len().saturating_sub(MOST_LINES) {
            tracing::warn!(?kind, object = %id, "and {more} more problems, which `kube-sluice check` lists");
        }

        let after: HashSet<u64> = problems.iter().map(hash).collect();
        let has_events = matches!(
            kind,
            Kind::Service | Kind::SourceRangeList | Kind::SourceRangePolicy
        );
        if let Some(events) = self
            .events
            .as_ref()
            .filter(|_| has_events && before != after)
        {
            events.report(kind, id, uid, problems);
        }
        if !after.is_empty() {
            self.reported.insert(key, after);
        }
    }

    pub fn round_ended(&mut self, full: bool, duration: Duration, caught_up: bool, skipped: usize) {
        self.totals.skipped_objects = skipped as i64;
        self.serving |= caught_up;
        let triggers = std::mem::take(&mut self.applied_triggers);
        self.observer.synced(&SyncReport {
            full,
            duration,
            caught_up,
            triggers,
            totals: self.totals,
        });
    }
}

pub fn log_problem(kind: Kind, object: &ObjectId, problem: &Problem) {
    let reason = problem.reason;
    if reason == Reason::NonCanonicalSpelling {
        tracing::info!(?kind, %object, ?reason, "{problem}");
    } else {
        tracing::warn!(?kind, %object, ?reason, "{problem}");
    }
}
