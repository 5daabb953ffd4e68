//! All that the daemon tells the world: logs, metrics, health, `/status` and Events.

pub mod census;
pub mod clients;
mod denial_log;
pub mod descriptors;
pub mod events;
mod facts;
pub mod flows;
mod health;
mod health_checks;
mod http;
mod lazy;
pub mod logging;
mod metrics;
mod readings;
pub mod report;
mod reporter;
mod routes;
mod servers;
mod settings;
pub mod status;
mod throttle;
mod view;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::mpsc;

use crate::firewall::ListSummary;
use crate::flood::Fill;
use crate::model::{Family, FrontendKey, Kind, Node, ObjectId, PerFamily, Ranges};
pub use crate::reconcile::RepairCause;
use census::{Census, Fate, SourceCount, Tally};
use denial_log::DenialLog;
pub use facts::{
    Denials, EarlyDropKind, FastPathState, FloodCounts, HealthCheck, InterfaceState, LimitCounts,
    OffloadState, PolicyState, RangeState, ServiceCounts, ServiceState, SlowLink, SyncReport,
    TablesState, Totals, Traffic,
};
use health::Health;
use health_checks::HealthChecks;
pub use lazy::LazyList;
use metrics::Metrics;
use readings::{Latest, Readings};
pub use reporter::{Reporter, log_problem};
pub use settings::Settings;
pub use view::{Question, View};

/// Where every part of the daemon says what happened. No method waits on I/O, and each costs
/// the same in a cluster of any size, apart from the length of its arguments.
///
/// Its locks are held only to copy a value in or out, so neither a scrape nor the sync loop ever
/// waits for the other's work.
pub struct Observer {
    settings: Settings,
    started: Timestamp,
    metrics: Metrics,
    health: Mutex<Health>,
    health_checks: HealthChecks,
    /// Begins as the time of start. `None` when there is no API server.
    api_contact: Mutex<Option<Instant>>,
    /// Every Service whose acknowledged plan has a frontend or a problem.
    services: Mutex<BTreeMap<Arc<ObjectId>, ServiceState>>,
    readings: Readings,
    /// By [`Fate`]. These locks are held for longer, and the sync loop takes neither.
    censuses: [Mutex<Census>; 2],
    denial_log: DenialLog,
    pub flow_followers: flows::Followers,
    lists: Latest<Vec<ListSummary>>,
    interfaces: Latest<Vec<InterfaceState>>,
    /// `None` until BPF is loaded.
    early_drop_asks_conntrack: Latest<Option<bool>>,
    /// `None` without `--fast-path`.
    fast_path: Latest<Option<FastPathState>>,
    /// By the kernel's build options.
    missing_features: Latest<Vec<&'static str>>,
    tables: Latest<Option<TablesState>>,
    policy_state: Latest<Option<PolicyState>>,
}

/// Every value here is whole between statements, so a panic elsewhere cannot have spoilt it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Observer {
    pub fn new(settings: impl Into<Settings>) -> anyhow::Result<Self> {
        let settings = settings.into();
        let has_api = settings.has_api_server;
        Ok(Self {
            metrics: Metrics::new(settings.source_range_mode)?,
            health: Mutex::new(Health::new(settings.sync_period, !has_api)),
            health_checks: HealthChecks::default(),
            api_contact: Mutex::new(has_api.then(Instant::now)),
            services: Mutex::default(),
            readings: Readings::default(),
            censuses: [Fate::Denied, Fate::Audited].map(|fate| Census::new(fate).into()),
            denial_log: DenialLog::new(settings.denial_log_rate),
            flow_followers: flows::Followers::default(),
            lists: Latest::default(),
            interfaces: Latest::default(),
            early_drop_asks_conntrack: Latest::default(),
            fast_path: Latest::default(),
            missing_features: Latest::default(),
            tables: Latest::default(),
            policy_state: Latest::default(),
            started: Timestamp::now(),
            settings,
        })
    }

    /// Starts the metrics, health and health-check servers and the denial log, on threads of
    /// their own.
    pub fn serve(self: &Arc<Self>, questions: mpsc::Sender<Question>) -> anyhow::Result<()> {
        servers::start(self, questions)?;
        denial_log::start(self)
    }

    /// Every Service that has a frontend or a problem, in order of namespace and name. They are
    /// copied out a few at a time, so that a slow reader holds neither the lock nor much memory.
    fn services(&self) -> impl Iterator<Item = (Arc<ObjectId>, ServiceState)> {
        let mut start = Bound::Unbounded;
        let pages = std::iter::from_fn(move || {
            let services = lock(&self.services);
            let page = services.range((start.clone(), Bound::Unbounded)).take(256);
            let page = Vec::from_iter(page.map(|(id, state)| (id.clone(), state.clone())));
            start = Bound::Excluded(page.last()?.0.clone());
            Some(page)
        });
        pages.flatten().fuse()
    }

    /// In seconds. `None` when there is no API server.
    fn api_contact_age(&self) -> Option<f64> {
        lock(&self.api_contact).map(|contact| contact.elapsed().as_secs_f64())
    }

    // Sources.

    /// `/readyz` names each thing that is waited for, such as "the first list of services".
    pub fn set_waiting(&self, what: &'static str, waiting: bool) {
        lock(&self.health).set_waiting(what, waiting, Instant::now());
    }

    /// `code` is `None` when no response came.
    pub fn api_request(&self, host: &str, method: &str, code: Option<u16>, duration: Duration) {
        let metrics = &self.metrics.kube_proxy;
        metrics.api_request(host, method, code, duration);
    }

    /// Bytes arrived from the API server.
    pub fn api_contact(&self) {
        *lock(&self.api_contact) = Some(Instant::now());
    }

    /// `false` is for a resource that could be read before, and whose objects are now frozen.
    pub fn set_api_readable(&self, resource: &'static str, readable: bool) {
        let lost = &self.metrics.sluice.lost_resources;
        lost.with_label_values(&[resource]).set((!readable).into());
    }

    pub fn set_unreadable_files(&self, count: usize) {
        self.metrics.sluice.unreadable_files.set(count as i64);
    }

    // The sync loop.

    /// An object changed, and the kernel does not have it yet.
    pub fn queued(&self, kind: Kind) {
        lock(&self.health).queued(Instant::now());
        self.metrics.kube_proxy.queued(kind);
    }

    /// `/readyz` passes after the first that is `caught_up`.
    pub fn synced(&self, report: &SyncReport) {
        self.metrics.kube_proxy.synced(report);
        self.metrics.sluice.set_totals(&report.totals);
        lock(&self.health).synced(report, Instant::now());
    }

    pub fn sync_failed(&self) {
        lock(&self.health).queued(Instant::now());
        self.metrics.kube_proxy.sync_failed();
    }

    /// From sending one transaction to its acknowledgement.
    pub fn committed(&self, latency: Duration) {
        let commits = &self.metrics.sluice.commit_duration;
        commits.observe(latency.as_secs_f64());
    }

    pub fn repaired(&self, cause: RepairCause) {
        let repairs = &self.metrics.sluice.repairs;
        repairs.with_label_values(&[cause.name()]).inc();
    }

    /// Not called under `--manifests`, where there need be no Node.
    pub fn set_node(&self, node: Option<&Node>) {
        lock(&self.health).node_eligible = node.is_some_and(|node| !node.leaving);
    }

    /// Where health-check ports listen; `None` is every address of the family.
    pub fn set_node_port_addresses(&self, addresses: PerFamily<Option<Vec<IpAddr>>>) {
        self.health_checks.set_addresses(&addresses);
    }

    /// Every address that answers on NodePorts.
    pub fn set_node_port_destinations(&self, addresses: Ranges) {
        self.denial_log.set_node_port_addresses(addresses);
    }

    pub fn set_interfaces(&self, interfaces: Vec<InterfaceState>) {
        self.interfaces.set(interfaces);
    }

    pub fn set_early_drop_asks_conntrack(&self, asks: bool) {
        self.early_drop_asks_conntrack.set(Some(asks));
    }

    pub fn set_fast_path(&self, state: FastPathState) {
        self.fast_path.set(Some(state));
    }

    pub fn set_missing_features(&self, names: Vec<&'static str>) {
        self.missing_features.set(names);
    }

    pub fn set_tables(&self, state: TablesState) {
        self.tables.set(Some(state));
    }

    pub fn set_policy_state(&self, state: PolicyState) {
        self.policy_state.set(Some(state));
    }

    pub fn set_lists(&self, lists: Vec<ListSummary>) {
        self.lists.set(lists);
    }

    /// Tells the denial log whose each frontend is that may refuse a packet. `None` forgets a frontend.
    pub fn set_frontend_owners(&self, changes: &[(FrontendKey, Option<Arc<ObjectId>>)]) {
        self.denial_log.set_owners(changes);
    }

    // Background threads. Each reading of counters replaces the last one whole.

    /// `sources` has what is new since the last call, and was read after `denials`.
    pub fn set_denials(
        &self,
        denials: Vec<(ObjectId, Denials)>,
        sources: Vec<(Fate, Vec<SourceCount>)>,
    ) {
        let denials = BTreeMap::from_iter(denials);
        let now = Timestamp::now();
        let denied = |id: &_| Some(denials.get(id)?.denied.packets);
        let audited = |id: &_| Some(denials.get(id)?.audited?.packets);
        self.census(Fate::Denied).follow_totals(denied, now);
        self.census(Fate::Audited).follow_totals(audited, now);
        for (fate, counts) in sources {
            self.census(fate).add(counts);
        }
        self.publish_open_audits();
        self.readings.denials.set(denials);
    }

    fn census(&self, fate: Fate) -> MutexGuard<'_, Census> {
        lock(&self.censuses[fate as usize])
    }

    fn publish_open_audits(&self) {
        let census = self.census(Fate::Audited);
        self.readings.open_audits.set(census.uncounted().collect());
    }

    /// Running totals of what BPF dropped, which are added to the nftables counts.
    pub fn set_early_denials(&self, denials: Vec<(ObjectId, Traffic)>) {
        self.readings
            .early_denials
            .set(denials.into_iter().collect());
    }

    pub fn set_service_counts(&self, counts: Vec<(ObjectId, ServiceCounts)>) {
        let counts = counts.into_iter().collect();
        self.readings.service_counts.set(Some(counts));
    }

    pub fn set_flood_counts(&self, counts: Vec<(ObjectId, FloodCounts)>) {
        self.readings.floods.set(counts.into_iter().collect());
    }

    pub fn set_cookies_of_bpf(&self, sent: BTreeMap<ObjectId, u64>) {
        self.readings.cookies_of_bpf.set(sent);
    }

    pub fn set_conntrack_fill(&self, fill: Fill) {
        let metrics = &self.metrics.sluice;
        metrics.conntrack_entries.set(fill.entries.into());
        metrics.conntrack_limit.set(fill.limit.into());
    }

    /// What BPF has dropped since the last call.
    pub fn add_early_sources(&self, sources: Vec<SourceCount>) {
        self.census(Fate::Denied).add(sources);
    }

    /// Hands the denial log a packet that BPF dropped.
    pub fn early_denial(&self, source: IpAddr, frontend: FrontendKey) {
        self.denial_log.denied_early(source, frontend);
    }

    /// How many connections each source has open that its frontend's guard would now audit. The
    /// kernel counts only a connection's first packet, which these sent before the ranges changed.
    pub fn audited_connections(&self, found: &[(FrontendKey, IpAddr, u64)]) {
        let mut open = BTreeMap::<_, u64>::new();
        for &(frontend, source, connections) in found {
            let Some(service) = self.denial_log.owner(frontend) else {
                continue;
            };
            *open.entry((service.clone(), source)).or_default() += connections;
            let service = service.to_string();
            tracing::info!(service, %source, %frontend, connections, "open connection audited");
        }
        let now = Timestamp::now();
        let counts = open
            .into_iter()
            .map(|((service, source), count)| SourceCount {
                service,
                source,
                tally: Tally::at(now, count),
            });
        self.census(Fate::Audited).add_open(counts.collect());
        self.publish_open_audits();
    }

    pub fn connections_drained(&self, service: &ObjectId, connections: u64) {
        if let Some(state) = lock(&self.services).get_mut(service) {
            state.steering.get_or_insert_default().drained_connections += connections;
        }
    }

    pub fn conntrack_pass(&self, family: Family, duration: Duration, deleted: u64) {
        let metrics = &self.metrics.kube_proxy;
        metrics.conntrack_pass(family, duration, deleted);
    }

    pub fn set_kube_proxy_running(&self, running: bool) {
        self.metrics.sluice.kube_proxy_running.set(running.into());
    }

    pub fn takeover_failed(&self, family: Family) {
        self.metrics.kube_proxy.cleanup_failures[family].inc();
    }
}

#[cfg(test)]
impl Default for Observer {
    fn default() -> Self {
        Self::new(Settings::default()).unwrap()
    }
}
