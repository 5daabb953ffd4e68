//! The body of `/status`, which is also what `status -o json` prints.

use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::census::{PrefixReport, SourceReport};
use super::clients::TopClient;
use super::health::LastSync;
use super::readings::Snapshot;
use super::status::ServiceStatus;
use super::{
    EarlyDropKind, FastPathState, FloodCounts, Observer, ServiceCounts, TablesState, Traffic, lock,
};
use crate::firewall::{ListSummary, PolicySummary};
use crate::flood::Fill;
use crate::model::{Problem, Protocol};

/// Anyone on the internet can be denied, so only the busiest such sources are shown.
pub const MOST_DENIED_SOURCES: usize = 20;

/// The parameters of `/status`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Query {
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// Leaves out Services, lists and policies.
    pub summary: bool,
    /// Cuts `admittedRanges` and `auditedRanges` short where they are the complement of a deny
    /// list, which can be many times as long as the list.
    pub as_written: bool,
    /// Reads the conntrack table once for each Service, for its backends and its top clients.
    pub open_connections: bool,
    /// Asks for this node's part in a report on the whole fleet. That has a digest in place of a
    /// Service's frontends and ranges, and at most so many rows of each kind of source.
    pub fleet_rows: Option<usize>,
}

impl Query {
    pub fn selects(&self, namespace: &str, name: &str) -> bool {
        self.namespace.as_ref().is_none_or(|it| it == namespace)
            && self.name.as_ref().is_none_or(|it| it == name)
    }
}

/// The daemon makes `Services` as it writes them out, and a command holds them all.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report<Services = Vec<ServiceReport>> {
    pub version: String,
    pub node: String,
    pub source_range_mode: String,
    /// Empty once the daemon is ready.
    pub waiting_for: Vec<String>,
    pub last_sync: Option<LastSync>,
    /// For how long the kernel has lacked some change without a break.
    pub lag_seconds: f64,
    /// `None` when there is no API server.
    pub api_contact_age_seconds: Option<f64>,
    pub tables: Option<TablesState>,
    /// Eight hexadecimal digits, equal on nodes that hold the same lists and policies.
    pub policy_digest: Option<String>,
    pub policies_kept_unread: bool,
    pub totals: ReportTotals,
    #[serde(default)]
    pub conntrack: Fill,
    pub interfaces: Vec<InterfaceReport>,
    /// Whether BPF drops more than SYNs. `None` until it is loaded.
    pub early_drop_asks_conntrack: Option<bool>,
    /// `None` without `--fast-path`.
    pub fast_path: Option<FastPathState>,
    pub missing_kernel_features: Vec<String>,
    pub lists: Vec<ListSummary>,
    pub policies: Vec<PolicySummary>,
    /// Those of the node as a whole.
    pub problems: Vec<Problem>,
    pub services: Services,
}

/// Over all of the node's Services, whichever of them the report lists.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReportTotals {
    pub services: i64,
    pub guarded_services: i64,
    pub denied_packets: u64,
    pub audited_packets: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InterfaceReport {
    pub name: String,
    /// Denied packets are dropped as they arrive, by any means.
    pub hooked: bool,
    pub early_drop: String,
    pub offload: String,
    pub offload_rules: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceReport {
    #[serde(flatten)]
    pub status: ServiceStatus,
    /// The Service has changed, and the kernel still holds what is shown here.
    pub pending: bool,
    #[serde(flatten)]
    pub refusals: Refusals,
    /// Equal on nodes that restrict the Service alike. Only a report for the fleet has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restriction_digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connections: Option<ServiceCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_connections: Option<Vec<BackendConnections>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_clients: Option<Vec<TopClient>>,
    #[serde(skip_serializing_if = "FloodCounts::is_empty")]
    pub flood_counts: FloodCounts,
}

/// What a Service has denied and audited, and from whom.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Refusals {
    pub denied: Option<Traffic>,
    pub audited: Option<Traffic>,
    /// The busiest first, as in the other two.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub denied_sources: Vec<SourceReport>,
    /// Only those that would still be cut off.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub audited_sources: Vec<SourceReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub audited_prefixes: Vec<PrefixReport>,
    /// Audited packets that are in no row, and never were.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unattributed_packets: Option<NonZeroU64>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendConnections {
    pub backend: SocketAddr,
    pub protocol: Protocol,
    pub open: u64,
    /// False for a backend that is draining, and gets no new connections.
    pub current: bool,
}

impl BackendConnections {
    pub(super) fn idle(backend: SocketAddr, protocol: Protocol, current: bool) -> Self {
        Self {
            backend,
            protocol,
            open: 0,
            current,
        }
    }
}

/// With no counts, as for a Service that is not in the kernel.
impl From<ServiceStatus> for ServiceReport {
    fn from(status: ServiceStatus) -> Self {
        Self {
            status,
            ..Self::default()
        }
    }
}

impl<Services> Report<Services> {
    /// Leaves the lists, policies and problems empty, since only the sync loop knows them.
    pub(super) fn new(observer: &Observer, readings: &Snapshot, services: Services) -> Self {
        let health = lock(&observer.health).clone();
        let interfaces = observer.interfaces.get();
        let interfaces = interfaces.iter().map(|state| InterfaceReport {
            name: state.name.clone(),
            hooked: state.early_drop != EarlyDropKind::None,
            early_drop: state.early_drop.name().into(),
            offload: state.offload.name().into(),
            offload_rules: state.offload.rules(),
        });
        let mut totals = ReportTotals {
            services: observer.metrics.sluice.services.get(),
            guarded_services: observer.metrics.sluice.guarded_services.get(),
            ..ReportTotals::default()
        };
        for (_, denials) in readings.denials() {
            totals.denied_packets += denials.denied.packets;
            totals.audited_packets += denials.audited.unwrap_or_default().packets;
        }
        let policy_state = *observer.policy_state.get();
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            node: observer.settings.node_name.clone(),
            source_range_mode: observer.settings.source_range_mode.name(),
            waiting_for: health.waiting_for().into_iter().map(Into::into).collect(),
            last_sync: health.last_sync,
            lag_seconds: health.lag(Instant::now()).as_secs_f64(),
            api_contact_age_seconds: observer.api_contact_age(),
            tables: *observer.tables.get(),
            policy_digest: policy_state.map(|state| format!("{:08x}", state.digest)),
            policies_kept_unread: policy_state.is_some_and(|state| state.kept_unread),
            totals,
            conntrack: Fill {
                entries: observer.metrics.sluice.conntrack_entries.get() as u32,
                limit: observer.metrics.sluice.conntrack_limit.get() as u32,
            },
            interfaces: interfaces.collect(),
            early_drop_asks_conntrack: *observer.early_drop_asks_conntrack.get(),
            fast_path: Option::clone(&observer.fast_path.get()),
            missing_kernel_features: (observer.missing_features.get().iter())
                .map(|&it| it.into())
                .collect(),
            lists: Vec::new(),
            policies: Vec::new(),
            problems: Vec::new(),
            services,
        }
    }
}
