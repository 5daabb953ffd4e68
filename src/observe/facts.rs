//! What the daemon's parts tell the [`Observer`](super::Observer).

use std::ops::AddAssign;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Family, Lapse, PerFamily};
use crate::plan::Flood;
use crate::reconcile::RepairCause;

/// One round of the sync loop that reached the kernel's acknowledgement, or had nothing to send.
#[derive(Debug, Clone, Default)]
pub struct SyncReport {
    pub full: bool,
    pub duration: Duration,
    /// No change is left pending.
    pub caught_up: bool,
    /// The trigger times of the slices that it applied.
    pub triggers: Vec<(Family, Timestamp)>,
    pub totals: Totals,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub services: i64,
    pub frontends: i64,
    pub backends: i64,
    pub guarded_services: i64,
    /// Undecodable, invalid or refused by the kernel.
    pub skipped_objects: i64,
    /// Ports under a Local policy with no local endpoint.
    pub no_local_internal: PerFamily<i64>,
    pub no_local_external: PerFamily<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HealthCheck {
    pub node_port: u16,
    /// Distinct local ready addresses; `None` in a family that the Service lacks.
    pub local_endpoints: PerFamily<Option<u32>>,
}

/// What the metrics say of a Service, apart from its counters.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ServiceState {
    /// `None` if it restricts nothing.
    pub ranges: Option<RangeState>,
    pub not_enforced: Vec<Lapse>,
    pub has_affinity: bool,
    pub flood: Option<Box<Flood>>,
    /// `None` until some backend has been ejected, warming or draining.
    pub steering: Option<Box<SteeringCounts>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SteeringCounts {
    /// Backends, at this moment.
    pub ejected: u64,
    pub warming: u64,
    pub draining: u64,
    /// Since the start, by [`Ailment`](crate::plan::Ailment).
    pub ejections: [u64; 2],
    pub drained_connections: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RangeState {
    pub invalid_entries: usize,
    /// Closed for lack of a valid range.
    pub closed: PerFamily<bool>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.packets = self.packets.saturating_add(more.packets);
        self.bytes = self.bytes.saturating_add(more.bytes);
    }
}

/// The kernel's counters for one guarded Service.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Denials {
    pub denied: Traffic,
    pub audited: Option<Traffic>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InterfaceState {
    pub name: String,
    pub early_drop: EarlyDropKind,
    pub offload: OffloadState,
}

/// What drops denied packets as they arrive on an interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EarlyDropKind {
    None,
    /// An nftables chain ahead of conntrack.
    Nftables,
    Tcx,
    /// A classic tc filter.
    Tc,
    XdpGeneric,
    XdpDriver,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TablesState {
    /// The version of the layout of our rules.
    pub format: u32,
    /// The kernel keeps every other program from changing or flushing them.
    pub owned: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PolicyState {
    /// Equal on nodes that hold the same lists and policies.
    pub digest: u32,
    /// Policies from before the restart are still in force, because they cannot be read.
    pub kept_unread: bool,
}

/// The kernel's counts of one Service's new connections.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceCounts {
    /// `None`, like `no_backend`, unless `--service-metrics` selects the Service.
    pub forwarded: Option<u64>,
    pub no_backend: Option<u64>,
    /// Clients that got a backend but no affinity to it, because there was no room for the pin.
    pub pins_refused: u64,
}

/// The kernel's counts of one Service's limits and defences. Each is `None` without those.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FloodCounts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limited: Option<LimitCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turned_away: Option<u64>,
    /// By nftables.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cookies_sent: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cookies_sent_by_bpf: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cookies_accepted: Option<u64>,
}

impl FloodCounts {
    pub fn all_cookies_sent(self) -> Option<u64> {
        Some(
            self.cookies_sent?
                .saturating_add(self.cookies_sent_by_bpf.unwrap_or(0)),
        )
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The first packets that were over a limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimitCounts {
    pub rate: u64,
    pub connections: u64,
    /// These were let through.
    pub audited: u64,
}

impl LimitCounts {
    pub fn dropped(self) -> u64 {
        self.rate.saturating_add(self.connections)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OffloadState {
    Off,
    Active {
        rules: usize,
    },
    /// Some frontends did not fit the budget, and stay in software.
    OverBudget {
        rules: usize,
    },
    /// The driver has no offload.
    Unsupported,
    /// The card refused the rules.
    Refused,
}

impl RepairCause {
    pub const ALL: [Self; 3] = [Self::Drift, Self::Doubt, Self::Refusal];

    pub fn name(self) -> &'static str {
        match self {
            Self::Drift => "drift",
            Self::Doubt => "doubt",
            Self::Refusal => "refusal",
        }
    }
}

impl EarlyDropKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Nftables => "nftables",
            Self::Tcx => "tcx",
            Self::Tc => "tc",
            Self::XdpGeneric => "xdp-generic",
            Self::XdpDriver => "xdp-driver",
        }
    }
}

impl OffloadState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Active { .. } => "active",
            Self::OverBudget { .. } => "over_budget",
            Self::Unsupported => "unsupported",
            Self::Refused => "refused",
        }
    }

    /// How many rules the card holds.
    pub fn rules(self) -> usize {
        match self {
            Self::Active { rules } | Self::OverBudget { rules } => rules,
            Self::Off | Self::Unsupported | Self::Refused => 0,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FastPathState {
    /// Why no packet takes it.
    pub obstacle: Option<String>,
    /// How many links it is on.
    pub links: usize,
    pub slow_links: Vec<SlowLink>,
    pub flows: usize,
    pub packets: u64,
    pub bytes: u64,
}

/// A link whose packets do not take the fast path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlowLink {
    pub name: String,
    pub reason: String,
}
