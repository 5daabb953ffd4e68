//! The fate of one new connection, step by step as the kernel's rules decide it.
//!
//! The types' serialised names are what `explain -o json` prints.

mod endpoints;
mod sources;
mod tracer;

use std::net::SocketAddr;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

pub use self::endpoints::{Excluded, Exclusion};
pub use self::sources::{Judgement, SourceCheck};
pub use self::tracer::{PlanSource, Tracer};
use crate::firewall::AppliedLimit;
use crate::model::{FrontendKind, Pick};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    Forward,
    Drop,
    Reject,
    NotAService,
}

/// Why a connection has its verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    HasBackends,
    SourceRanges,
    /// The Service crowds conntrack on this node just now.
    TurnedAway,
    NoEndpoints,
    /// The Service is past a limit, or the kernel refused it.
    ServiceClosed,
    NoLocalEndpoints,
    NoSuchPort,
    UnallocatedClusterIp,
    NotANodePortAddress,
    NoFrontend,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Pod,
    Node,
    Outside,
}

/// Why a backend sees the node's address in place of the client's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Masquerade {
    #[serde(rename = "masquerade-all")]
    Always,
    ExternalPolicyCluster,
    NotFromAPod,
    FromTheNode,
    Hairpin,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    pub verdict: Fate,
    pub reason: Cause,
    pub origin: Origin,
    pub frontend: Option<Match>,
    pub source_ranges: Option<SourceCheck>,
    /// Those that this client is held to, on each node.
    #[serde(default)]
    pub limits: Vec<AppliedLimit>,
    /// The node answers its SYN with a cookie.
    #[serde(default)]
    pub syn_cookie: bool,
    /// Where it would go, even if the source ranges stop it first.
    pub backends: Vec<Choice>,
    pub excluded: Vec<Excluded>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Match {
    pub service: String,
    pub kind: FrontendKind,
    pub port_name: CompactString,
    /// This client is held to a `Local` traffic policy.
    pub local_only: bool,
    pub affinity_seconds: Option<u32>,
    pub balancing: Pick,
    /// The range that the port is in, unless it is a declared one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port_range: Option<String>,
    /// A backend that stops answering is left.
    #[serde(default)]
    pub failover: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slow_start_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain_timeout_seconds: Option<f64>,
    /// The backend that the hash gives this client, if enough of the connection is known.
    pub hashed_to: Option<SocketAddr>,
    /// A pod's connection would be treated otherwise than another's.
    #[serde(skip)]
    pub tells_pods_apart: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Choice {
    pub address: SocketAddr,
    /// Always `Forward`. Readers of the JSON expect the field.
    pub verdict: Fate,
    pub masquerade: Option<Masquerade>,
    /// Its part of all clients' new connections, from 0 to 1.
    pub share: f64,
}
