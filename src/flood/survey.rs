//! What is read of conntrack.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::model::FrontendKey;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fill {
    pub entries: u32,
    /// `nf_conntrack_max`, where zero stands for none.
    pub limit: u32,
}

impl Fill {
    /// So many entries, or this fraction of a table that is too small for that.
    pub(super) fn at_most(self, entries: u32, one_in: u32) -> u32 {
        match self.limit {
            0 => entries,
            limit => entries.min(limit / one_in).max(1),
        }
    }

    /// What is left for Services. The last twentieth is kept for pods and the node itself.
    pub(super) fn room(self) -> u32 {
        match self.limit {
            0 => u32::MAX,
            limit => (limit - limit / 20).saturating_sub(self.entries),
        }
    }
}

/// The first entries of a dump. The kernel orders them by a secret hash, so they are a fair sample
/// of the table, and much the same ones each time.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    pub fill: Fill,
    /// How many entries the table has gained in the last quarter of a second.
    pub growth: u32,
    /// How many were read, of any protocol.
    pub sampled: usize,
    /// Those of them that have ports.
    pub flows: Vec<SampledFlow>,
    /// Whether any open connection began with a cookie, if that was looked for.
    pub has_cookie_connections: Option<bool>,
}

impl Survey {
    /// How many entries of the table so many of the sample stand for.
    pub(super) fn estimate(&self, sampled: usize) -> u32 {
        let entries = u64::from(self.fill.entries).max(self.sampled as u64);
        (sampled as u64 * entries / self.sampled.max(1) as u64) as u32
    }
}

#[derive(Debug, Clone, Copy)]
pub struct SampledFlow {
    /// Tells it from a later entry with the same tuple.
    pub id: u32,
    pub client: IpAddr,
    pub dialled: FrontendKey,
    pub handshake: Handshake,
    /// The server's, if both ends scale their windows.
    pub window_scale: Option<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Handshake {
    /// It is over, or the protocol has none that cookies could help.
    Done,
    AwaitsServer,
    AwaitsClient,
}
