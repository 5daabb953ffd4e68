//! What a Service or a policy asks for against floods.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Action, Family, Scope};

/// The highest value of either limit. The CRD has the same.
pub const HIGHEST_LIMIT: u32 = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LimitKind {
    /// New connections a second, with a burst of twice that.
    Rate,
    /// Open connections.
    Connections,
}

impl LimitKind {
    pub const ALL: [Self; 2] = [Self::Rate, Self::Connections];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rate => "rate",
            Self::Connections => "connections",
        }
    }
}

/// What one source may use of a Service on one node. Each value is from 1 to [`HIGHEST_LIMIT`].
pub type LimitValues = Box<[(LimitKind, u32)]>;

/// The limits in a Service's annotations.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnLimits {
    /// Never empty.
    pub values: LimitValues,
    pub scope: Scope,
    pub action: Action,
}

/// The annotation `kube-sluice/syn-cookies`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SynCookies {
    /// Under a flood.
    #[default]
    Auto,
    On,
    Off,
}

/// An IPv6 host can pick any address of its /64, so all of those count as one source.
pub const fn source_prefix_length(family: Family) -> u8 {
    match family {
        Family::V4 => 32,
        Family::V6 => 64,
    }
}

/// The source that an address belongs to.
pub fn source_of(address: IpAddr) -> IpNet {
    IpNet::new_assert(address, source_prefix_length(Family::of(address))).trunc()
}
