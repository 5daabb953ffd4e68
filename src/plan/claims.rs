//! Who gets a frontend that several Services ask for. Every node comes to the same answer.
//!
//! Addresses times ports can make a hundred thousand frontends out of one small object. So only
//! ordinary Services are indexed by frontend. A *wide* one is indexed by address, and keeps its
//! ports beside that.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use smallvec::SmallVec;

use super::limits::{MOST_FRONTENDS, frontend_count};
use crate::model::{Family, FrontendKey, FrontendKind, ObjectId, Protocol, Service, ServicePort};

/// A Service with more frontends than this is wide.
const MOST_INDEXED: usize = 64;
const MOST_LOSSES_NAMED: usize = 16;

#[derive(Debug)]
struct Claimant {
    /// A Service that does not say when it was made counts as the newest.
    created: Timestamp,
    id: Arc<ObjectId>,
    /// Sorted. Empty unless the Service is wide.
    ports: Box<[(Protocol, u16)]>,
}

#[derive(Debug)]
struct Claim {
    kind: FrontendKind,
    by: Arc<Claimant>,
}

/// The least wins.
type Rank<'a> = (FrontendKind, Timestamp, &'a ObjectId);

impl Claim {
    fn rank(&self) -> Rank<'_> {
        (self.kind, self.by.created, &self.by.id)
    }

    fn has_port(&self, protocol: Protocol, port: u16) -> bool {
        self.by.ports.binary_search(&(protocol, port)).is_ok()
    }
}

/// Sorted by rank, and never empty.
type Queue = SmallVec<[Claim; 1]>;

#[derive(Debug, Default)]
pub struct Claims {
    /// The frontends of ordinary Services, and all NodePorts.
    by_frontend: HashMap<FrontendKey, Queue>,
    by_address: HashMap<IpAddr, Queue>,
}

/// How a Service's claims in one family come out.
#[derive(Default)]
pub struct Outcome {
    /// Each with the index of its port.
    pub won: Vec<(usize, FrontendKey, FrontendKind)>,
    /// Only the first few.
    pub lost: Vec<(FrontendKey, FrontendKind)>,
}

impl Claims {
    pub fn winner(&self, key: &FrontendKey) -> Option<&ObjectId> {
        let ordinary = self.by_frontend.get(key).map(|queue| &queue[0]);
        let mut wide = self.wide(key.address).iter();
        let wide = wide.find(|claim| claim.has_port(key.protocol, key.port));
        ordinary
            .into_iter()
            .chain(wide)
            .map(Claim::rank)
            .min()
            .map(|rank| rank.2)
    }

    pub fn outcome(&self, id: &ObjectId, service: &Service, family: Family) -> Outcome {
        let rank = |kind| (kind, service.seniority(), id);
        let addresses = addresses(service, family);
        let mut overlaps = Overlaps::new(&service.ports);
        let taken = Vec::from_iter(addresses.iter().map(|&(address, kind)| {
            let ahead = self.wide(address).iter();
            overlaps.union(ahead.take_while(|claim| claim.rank() < rank(kind)))
        }));
        let mut outcome = Outcome::default();
        for (index, port) in service.ports.iter().enumerate() {
            for (place, (key, kind)) in port_frontends(&addresses, port, family).enumerate() {
                let lost = taken.get(place).is_some_and(|ports| ports.contains(index))
                    || (self.by_frontend.get(&key)).is_some_and(|it| it[0].rank() < rank(kind));
                if !lost {
                    outcome.won.push((index, key, kind));
                } else if outcome.lost.len() < MOST_LOSSES_NAMED {
                    outcome.lost.push((key, kind));
                }
            }
        }
        outcome
    }

    /// Replaces a Service's claims, and returns the other Services whose standing may change.
    pub fn replace(
        &mut self,
        id: &Arc<ObjectId>,
        old: Option<&Service>,
        new: Option<&Service>,
    ) -> HashSet<Arc<ObjectId>> {
        let [old, new] = [old, new].map(|it| it.filter(|it| frontend_count(it) <= MOST_FRONTENDS));
        let mut rivals = HashSet::default();
        if old.zip(new).is_some_and(|(old, new)| claim_alike(old, new)) {
            return rivals;
        }
        for family in Family::ALL {
            if let Some(old) = old {
                self.withdraw(id, old, family);
                self.find_outranked(id, old, family, &mut rivals);
            }
        }
        if let Some(new) = new {
            for family in Family::ALL {
                self.find_outranked(id, new, family, &mut rivals);
            }
            self.enter(id, new);
        }
        rivals
    }

    fn wide(&self, address: IpAddr) -> &[Claim] {
        self.by_address.get(&address).map_or(&[], |queue| queue)
    }

    fn enter(&mut self, id: &Arc<ObjectId>, service: &Service) {
        let ports = service.ports.iter().filter(|_| is_wide(service));
        let mut ports: Box<[_]> = ports.map(|port| (port.protocol, port.port)).collect();
        ports.sort_unstable();
        let claimant = Arc::new(Claimant {
            created: service.seniority(),
            id: id.clone(),
            ports,
        });
        let join = |queue: &mut Queue, kind| {
            let claim = Claim {
                kind,
                by: claimant.clone(),
            };
            queue.insert(queue.partition_point(|it| it.rank() < claim.rank()), claim);
        };
        for family in Family::ALL {
            let Entries {
                frontends,
                addresses,
            } = entries(service, family);
            for (key, kind) in frontends {
                join(self.by_frontend.entry(key).or_default(), kind);
            }
            for (address, kind) in addresses {
                join(self.by_address.entry(address).or_default(), kind);
            }
        }
    }

    fn withdraw(&mut self, id: &ObjectId, service: &Service, family: Family) {
        // True if the queue is left empty.
        let leave = |queue: &mut Queue, kind| {
            let rank = (kind, service.seniority(), id);
            if let Ok(place) = queue.binary_search_by(|claim| claim.rank().cmp(&rank)) {
                queue.remove(place);
            }
            queue.is_empty()
        };
        let Entries {
            frontends,
            addresses,
        } = entries(service, family);
        for (key, kind) in frontends {
            if self
                .by_frontend
                .get_mut(&key)
                .is_some_and(|it| leave(it, kind))
            {
                self.by_frontend.remove(&key);
            }
        }
        for (address, kind) in addresses {
            if self
                .by_address
                .get_mut(&address)
                .is_some_and(|it| leave(it, kind))
            {
                self.by_address.remove(&address);
            }
        }
    }

    /// Losers name the winner in their problem, so all of them are affected when it changes. The
    /// Service's own claims must not be in the index.
    fn find_outranked(
        &self,
        id: &ObjectId,
        service: &Service,
        family: Family,
        rivals: &mut HashSet<Arc<ObjectId>>,
    ) {
        let is_behind = |claim: &Claim, kind| claim.rank() > (kind, service.seniority(), id);
        let addresses = addresses(service, family);
        for port in &service.ports {
            for (key, kind) in port_frontends(&addresses, port, family) {
                let queue = self.by_frontend.get(&key);
                let behind = queue.filter(|queue| is_behind(&queue[0], kind));
                rivals.extend(behind.into_iter().flatten().map(|it| it.by.id.clone()));
            }
        }
        let mut overlaps = Overlaps::new(&service.ports);
        let mut seen = HashSet::default();
        for &(address, kind) in &addresses {
            let queue = self.wide(address);
            for claim in &queue[queue.partition_point(|claim| !is_behind(claim, kind))..] {
                if seen.insert(Arc::as_ptr(&claim.by)) && !overlaps.with(&claim.by).is_empty() {
                    rivals.insert(claim.by.id.clone());
                }
            }
        }
    }
}

/// Some of a Service's ports, as one bit for each index.
#[derive(Default)]
struct PortSet(SmallVec<[u64; 2]>);

impl PortSet {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    fn contains(&self, index: usize) -> bool {
        (self.0.get(index / 64)).is_some_and(|word| word >> (index % 64) & 1 == 1)
    }

    fn insert(&mut self, index: usize) {
        self.0.resize(self.0.len().max(index / 64 + 1), 0);
        self.0[index / 64] |= 1 << (index % 64);
    }

    fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (word, other) in self.0.iter_mut().zip(&other.0) {
            *word |= other;
        }
    }
}

/// Which of a Service's ports each wide rival has too, worked out once for all shared addresses.
struct Overlaps<'a> {
    ports: &'a [ServicePort],
    /// Filled when the first rival is met.
    indexes: HashMap<(Protocol, u16), usize>,
    by_rival: HashMap<*const Claimant, PortSet>,
}

impl<'a> Overlaps<'a> {
    fn new(ports: &'a [ServicePort]) -> Self {
        Self {
            ports,
            indexes: HashMap::default(),
            by_rival: HashMap::default(),
        }
    }

    fn with(&mut self, rival: &Arc<Claimant>) -> &PortSet {
        if self.indexes.is_empty() {
            let numbers = self.ports.iter().map(|port| (port.protocol, port.port));
            self.indexes.extend(numbers.zip(0..));
        }
        self.by_rival.entry(Arc::as_ptr(rival)).or_insert_with(|| {
            let mut shared = PortSet::default();
            // Going through the shorter list keeps a small Service cheap beside a huge one.
            if rival.ports.len() < self.ports.len() {
                let indexes = rival.ports.iter().filter_map(|port| self.indexes.get(port));
                indexes.for_each(|&index| shared.insert(index));
            } else {
                let ours = self.indexes.iter();
                ours.filter(|(port, _)| rival.ports.binary_search(port).is_ok())
                    .for_each(|(_, &index)| shared.insert(index));
            }
            shared
        })
    }

    fn union<'c>(&mut self, claims: impl Iterator<Item = &'c Claim>) -> PortSet {
        let mut union = PortSet::default();
        for claim in claims {
            union.add(self.with(&claim.by));
            if union.len() == self.ports.len() {
                break;
            }
        }
        union
    }
}

/// What a Service puts into each of the two indexes, in one family.
struct Entries {
    frontends: Vec<(FrontendKey, FrontendKind)>,
    addresses: Vec<(IpAddr, FrontendKind)>,
}

fn entries(service: &Service, family: Family) -> Entries {
    let addresses = addresses(service, family);
    let ports = service.ports.iter();
    if is_wide(service) && !addresses.is_empty() {
        let frontends = ports.filter_map(|port| node_port(port, family)).collect();
        return Entries {
            frontends,
            addresses,
        };
    }
    Entries {
        frontends: ports
            .flat_map(|port| port_frontends(&addresses, port, family))
            .collect(),
        addresses: Vec::new(),
    }
}

fn is_wide(service: &Service) -> bool {
    frontend_count(service) > MOST_INDEXED
}

fn claim_alike(a: &Service, b: &Service) -> bool {
    (a.created, a.cluster_ips, &a.ports) == (b.created, b.cluster_ips, &b.ports)
        && (&a.load_balancer_ips, &a.external_ips) == (&b.load_balancer_ips, &b.external_ips)
}

/// A Service's addresses in one family, each once with its strongest kind, strongest first. It has
/// none in a family in which it has no cluster IP.
pub fn addresses(service: &Service, family: Family) -> Vec<(IpAddr, FrontendKind)> {
    let Some(cluster_ip) = service.cluster_ips[family] else {
        return Vec::new();
    };
    let mut addresses = vec![(cluster_ip, FrontendKind::ClusterIp)];
    let mut seen = HashSet::default();
    for (list, kind) in [
        (&service.load_balancer_ips, FrontendKind::LoadBalancerIp),
        (&service.external_ips, FrontendKind::ExternalIp),
    ] {
        let others = (list.iter().copied())
            .filter(|&it| Family::of(it) == family && it != cluster_ip && seen.insert(it));
        addresses.extend(others.map(|address| (address, kind)));
    }
    addresses
}

/// What one port asks for: a frontend on each of `addresses`, and then its NodePort.
pub fn port_frontends(
    addresses: &[(IpAddr, FrontendKind)],
    port: &ServicePort,
    family: Family,
) -> impl Iterator<Item = (FrontendKey, FrontendKind)> {
    let key = move |&(address, kind)| (port.at(address), kind);
    let node_port = node_port(port, family).filter(|_| !addresses.is_empty());
    addresses.iter().map(key).chain(node_port)
}

fn node_port(port: &ServicePort, family: Family) -> Option<(FrontendKey, FrontendKind)> {
    let key = FrontendKey::node_port(family, port.protocol, port.node_port?);
    Some((key, FrontendKind::NodePort))
}
