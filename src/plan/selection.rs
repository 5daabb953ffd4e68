//! Which endpoints of one Service port may be chosen.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::model::{Backend, Endpoint, EndpointSlice, Family, NodeHint, Placement};

/// A slice that a Service draws endpoints from.
#[derive(Debug, Clone, Copy)]
pub struct Supply<'a> {
    pub slice: &'a EndpointSlice,
    /// Under a split, the place in it of the slice's Service, and that Service's weight.
    pub lender: u8,
    pub share: Option<u16>,
}

#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub backend: Backend,
    pub endpoint: &'a Endpoint,
    /// 0 if either the slice's weight or its Service's share is.
    pub weight: u16,
    lender: u8,
    share: Option<u16>,
}

impl Candidate<'_> {
    pub fn is_local(&self) -> bool {
        self.endpoint.placement == Placement::ThisNode
    }

    pub fn is_ready(&self) -> bool {
        self.endpoint.ready && self.weight > 0
    }

    /// A last resort, which beats refusing the connection.
    pub fn is_draining(&self) -> bool {
        self.endpoint.serving && self.endpoint.terminating && self.weight > 0
    }
}

/// Every endpoint in one family of some slices, each on the port given with its slice. They are
/// sorted, and each address and port comes once.
pub fn candidates<'a>(
    leads: impl Iterator<Item = (Supply<'a>, u16)>,
    family: Family,
) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    for (
        Supply {
            slice,
            lender,
            share,
        },
        port,
    ) in leads
    {
        let weight = if share == Some(0) { 0 } else { slice.weight };
        candidates.extend(slice.endpoints_of(family).iter().map(|endpoint| Candidate {
            backend: Backend {
                address: endpoint.address,
                port,
            },
            endpoint,
            weight,
            lender,
            share,
        }));
    }
    // A dying pod must not hide the live one that took over its address. A pod that two Services
    // of a split select belongs to the later one. The remaining fields only make the choice
    // independent of the slices' order, and those that differ between nodes come last.
    let preference = |candidate: &Candidate<'a>| {
        let it = candidate.endpoint;
        let health = (!it.terminating, it.ready, it.serving);
        let placement = (
            Reverse(it.placement as u8),
            it.node_hint as u8,
            &it.zone_hints,
        );
        Reverse((health, candidate.lender, candidate.weight, placement))
    };
    // Each slice is in order already, and this sort only has to merge them.
    candidates.sort_by(|a, b| {
        a.backend
            .cmp(&b.backend)
            .then_with(|| preference(a).cmp(&preference(b)))
    });
    candidates.dedup_by_key(|candidate| candidate.backend);
    candidates
}

/// The backends that new connections go to.
#[derive(Debug, Clone, Default)]
pub struct Chosen {
    pub backends: Vec<Backend>,
    /// One for each backend, above zero.
    pub weights: Vec<u64>,
    /// Under a split, the place in it of each backend's Service. Otherwise empty.
    lenders: Vec<u8>,
}

impl Chosen {
    fn new(candidates: &[Candidate], keep: impl Fn(&Candidate) -> bool) -> Self {
        let kept = Vec::from_iter(candidates.iter().filter(|it| keep(it)));
        let mut by_lender = SmallVec::<[u64; 4]>::new();
        for it in kept.iter().filter(|it| it.share.is_some()) {
            let lender = usize::from(it.lender);
            by_lender.resize(by_lender.len().max(lender + 1), 0);
            by_lender[lender] += u64::from(it.weight);
        }
        // A Service's share of a split does not grow with its number of pods, which divide it.
        let weight = |it: &&Candidate| match it.share {
            None => u64::from(it.weight),
            Some(share) => {
                let scaled = (u64::from(share) * u64::from(it.weight)) << 24;
                (scaled / by_lender[usize::from(it.lender)]).max(1)
            }
        };
        Self {
            backends: kept.iter().map(|it| it.backend).collect(),
            weights: kept.iter().map(weight).collect(),
            lenders: (kept.iter().filter_map(|it| it.share.map(|_| it.lender))).collect(),
        }
    }

    /// Without the backends at these indexes. Under a split, each leaves its share to the other
    /// backends of its own Service.
    pub fn without(&self, left_out: &[usize]) -> Self {
        let mut stays = vec![true; self.backends.len()];
        left_out.iter().for_each(|&index| stays[index] = false);
        let lender = |index: usize| self.lenders.get(index).map_or(0, |&it| usize::from(it));
        let mut sums = [(0_u128, 0_u128); 1 << u8::BITS];
        for (index, &weight) in self.weights.iter().enumerate() {
            let (all, staying) = &mut sums[lender(index)];
            *all += u128::from(weight);
            *staying += u128::from(weight) * u128::from(stays[index]);
        }
        let kept = || (0..stays.len()).filter(|&index| stays[index]);
        let weight = |index: usize| match self.lenders.is_empty() {
            true => self.weights[index],
            false => {
                let (all, staying) = sums[lender(index)];
                (u128::from(self.weights[index]) * all / staying) as u64
            }
        };
        Self {
            backends: kept().map(|index| self.backends[index]).collect(),
            weights: kept().map(weight).collect(),
            lenders: kept()
                .filter_map(|index| self.lenders.get(index).copied())
                .collect(),
        }
    }

    fn or_else(self, other: impl FnOnce() -> Self) -> Self {
        if self.backends.is_empty() {
            other()
        } else {
            self
        }
    }

    /// True if any were left out.
    pub fn truncate(&mut self, most: usize) -> bool {
        let too_many = self.backends.len() > most;
        self.backends.truncate(most);
        self.weights.truncate(most);
        self.lenders.truncate(most);
        too_many
    }
}

/// Which hints narrow the ready endpoints.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hints<'a> {
    Node,
    Zone(&'a str),
    Unused,
}

impl<'a> Hints<'a> {
    /// Hints count only when every ready endpoint has them, and they leave this node something.
    pub fn in_force(candidates: &[Candidate], zone: Option<&'a str>) -> Self {
        let ready = || {
            candidates
                .iter()
                .filter(|it| it.is_ready())
                .map(|it| it.endpoint)
        };
        let usable = |hints: &Self| {
            ready().all(|endpoint| hints.are_on(endpoint))
                && ready().any(|endpoint| hints.keep(endpoint))
        };
        [Some(Self::Node), zone.map(Self::Zone)]
            .into_iter()
            .flatten()
            .find(usable)
            .unwrap_or(Self::Unused)
    }

    pub fn keep(self, endpoint: &Endpoint) -> bool {
        match self {
            Self::Node => endpoint.node_hint == NodeHint::ThisNode,
            Self::Zone(zone) => endpoint.zone_hints.iter().any(|hint| hint == zone),
            Self::Unused => true,
        }
    }

    fn are_on(self, endpoint: &Endpoint) -> bool {
        match self {
            Self::Node => endpoint.node_hint != NodeHint::Absent,
            Self::Zone(_) => !endpoint.zone_hints.is_empty(),
            Self::Unused => true,
        }
    }
}

/// The backends under a `Cluster` policy.
pub fn cluster_backends(candidates: &[Candidate], zone: Option<&str>) -> Chosen {
    let hints = Hints::in_force(candidates, zone);
    Chosen::new(candidates, |it| it.is_ready() && hints.keep(it.endpoint))
        .or_else(|| Chosen::new(candidates, |it| it.is_draining()))
}

/// The backends under a `Local` policy.
pub fn local_backends(candidates: &[Candidate]) -> Chosen {
    Chosen::new(candidates, |it| it.is_local() && it.is_ready())
        .or_else(|| Chosen::new(candidates, |it| it.is_local() && it.is_draining()))
}

/// The endpoints whose flows may go on, whatever their weight. Under `publishNotReadyAddresses` an
/// endpoint is ready without serving, and is still chosen.
pub fn serving_backends(candidates: &[Candidate]) -> Vec<Backend> {
    let serving = candidates
        .iter()
        .filter(|it| it.endpoint.serving || it.endpoint.ready);
    serving.map(|it| it.backend).collect()
}
