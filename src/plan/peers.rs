//! The addresses and pod ranges of all Nodes, which policies exempt.

use std::collections::BTreeMap;

use ipnet::IpNet;

use crate::model::{Family, PeerNode, Ranges};

#[derive(Debug)]
pub struct Peers {
    pub addresses: Tally,
    pub pod_ranges: Tally,
}

/// Ranges that several Nodes may each claim.
#[derive(Debug)]
pub struct Tally {
    claims: BTreeMap<IpNet, u32>,
    merged: Ranges,
    is_stale: bool,
}

impl Peers {
    pub fn new() -> Self {
        Self {
            addresses: Tally::new(),
            pod_ranges: Tally::new(),
        }
    }

    pub fn replace(&mut self, old: Option<&PeerNode>, new: Option<&PeerNode>) {
        let addresses = |node: Option<&PeerNode>| {
            Vec::from_iter(
                node.iter()
                    .flat_map(|it| &it.addresses)
                    .map(|&it| IpNet::from(it)),
            )
        };
        let pod_ranges = |node: Option<&PeerNode>| {
            Vec::from_iter(
                Family::ALL
                    .into_iter()
                    .filter_map(|family| node?.pod_cidrs[family]),
            )
        };
        self.addresses.replace(&addresses(old), &addresses(new));
        self.pod_ranges.replace(&pod_ranges(old), &pod_ranges(new));
    }

    /// Takes in a whole burst of changes at once.
    pub fn merge(&mut self) {
        for tally in [&mut self.addresses, &mut self.pod_ranges] {
            if std::mem::take(&mut tally.is_stale) {
                tally.merged = Ranges::new(tally.claims.keys().copied());
            }
        }
    }
}

impl Tally {
    fn new() -> Self {
        Self {
            claims: BTreeMap::new(),
            merged: Ranges::nobody(),
            is_stale: false,
        }
    }

    /// As of the last [`Peers::merge`].
    pub fn ranges(&self) -> &Ranges {
        &self.merged
    }

    fn replace(&mut self, old: &[IpNet], new: &[IpNet]) {
        self.is_stale |= old != new;
        for range in new {
            *self.claims.entry(*range).or_default() += 1;
        }
        for range in old {
            if let Some(claims) = self.claims.get_mut(range) {
                *claims -= 1;
                if *claims == 0 {
                    self.claims.remove(range);
                }
            }
        }
    }
}
