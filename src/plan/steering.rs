//! What time and this node's own traffic say of one Service's backends. [`crate::steering`] decides
//! it, and here it changes the backends' shares.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::selection::Chosen;
use crate::model::Backend;

/// Shares are whole numbers that add up to about this.
const WHOLE: f64 = (1_u64 << 40) as f64;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Steering {
    /// The earliest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ejected: Vec<Ejection>,
    /// In order of address, as is the next.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warming: Vec<Warming>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub draining: Vec<Draining>,
    #[serde(skip)]
    pub load: Load,
}

/// A TCP backend that takes no new connections from this node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ejection {
    pub backend: SocketAddr,
    pub cause: Ailment,
    pub since: Timestamp,
    /// It takes them for a moment, to show whether it has recovered.
    pub on_trial: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ailment {
    Silent,
    Refusing,
}

impl Ailment {
    pub const ALL: [Self; 2] = [Self::Silent, Self::Refusing];

    pub fn name(self) -> &'static str {
        match self {
            Self::Silent => "silent",
            Self::Refusing => "refusing",
        }
    }
}

/// An endpoint in its slow start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Warming {
    pub address: IpAddr,
    pub since: Timestamp,
    /// Of its full share, from 1 to 99.
    pub percent: u8,
}

/// An endpoint that has left the Service, and whose connections are yet to be reset.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Draining {
    pub address: IpAddr,
    pub until: Timestamp,
}

/// The connections that this node has to a Service's endpoints.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Load {
    /// Lacks those that have none.
    pub open: BTreeMap<IpAddr, u32>,
    /// How many began between the last two counts.
    pub arrivals: u32,
}

impl Steering {
    /// Which of a pool's backends are left out, by index. It is never more than half of them.
    pub(super) fn left_out(&self, backends: &[Backend]) -> Vec<usize> {
        let ejected = self.ejected.iter().filter(|it| !it.on_trial);
        let indexes = ejected.filter_map(|it| backends.binary_search(&it.backend.into()).ok());
        indexes.take(backends.len() / 2).collect()
    }

    /// Gives a new endpoint its part of its share, and the rest to those that are furthest along.
    /// So endpoints that are all new together take all the traffic.
    pub(super) fn warm_up(&self, chosen: &mut Chosen) {
        if self.warming.is_empty() {
            return;
        }
        let percent = |backend: &Backend| {
            let found = (self.warming).binary_search_by_key(&backend.address, |it| it.address);
            found.map_or(100, |index| self.warming[index].percent)
        };
        let percents = Vec::from_iter(chosen.backends.iter().map(percent));
        let furthest = percents.iter().copied().max().unwrap_or(100);
        if percents.iter().all(|&it| it == furthest) {
            return;
        }
        let part = |percent: u8| f64::from(percent) / f64::from(furthest);
        let fair = Vec::from_iter(percents.into_iter().zip(shares(&chosen.weights)));
        let forgone: f64 = fair
            .iter()
            .map(|&(it, share)| share * (1.0 - part(it)))
            .sum();
        let of_furthest: f64 = fair
            .iter()
            .filter(|it| it.0 == furthest)
            .map(|it| it.1)
            .sum();
        chosen.weights = weights(
            fair.iter()
                .map(|&(percent, share)| match percent == furthest {
                    true => share * (1.0 + forgone / of_furthest),
                    false => share * part(percent),
                }),
        );
    }

    /// Shares out the connections that are expected before the next count, so that they raise the
    /// least loaded backends to one level.
    pub(super) fn favour_least_loaded(&self, chosen: &mut Chosen) {
        let open = |it: &Backend| f64::from(self.load.open.get(&it.address).copied().unwrap_or(0));
        let loads = Vec::from_iter(
            chosen
                .backends
                .iter()
                .map(open)
                .zip(shares(&chosen.weights)),
        );
        if loads.iter().all(|it| it.0 == 0.0) {
            return;
        }
        let mut ascending = loads.clone();
        ascending.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        // A burst that nothing foretold must not all go to a backend that is one connection short.
        let expected = f64::from(self.load.arrivals).max(2.0 * loads.len() as f64);
        let (mut connections, mut capacity) = (expected, 0.0);
        for (open, share) in ascending {
            if open * capacity >= connections * share {
                break;
            }
            connections += open;
            capacity += share;
        }
        let level = connections / capacity;
        chosen.weights = weights(
            loads
                .iter()
                .map(|(open, share)| (level * share - open) / expected),
        );
    }
}

fn shares(weights: &[u64]) -> impl Iterator<Item = f64> {
    let total: f64 = weights.iter().map(|&it| it as f64).sum();
    weights.iter().map(move |&it| it as f64 / total)
}

fn weights(shares: impl Iterator<Item = f64>) -> Vec<u64> {
    shares
        .map(|share| (share * WHOLE).max(1.0) as u64)
        .collect()
}
