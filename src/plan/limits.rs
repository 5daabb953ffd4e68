//! What a Service may cost. Addresses, ports and endpoints multiply, so a few small objects could
//! otherwise exhaust every node. All that is here is reckoned from counts, before any work is done.

use std::sync::Arc;

use jiff::Timestamp;

use super::balance::{Resolution, longest_round};
use super::budget::{Budget, Limits};
use super::slices::Totals;
use crate::model::{Family, ObjectId, Pick, Problem, Reason, Service, TrafficPolicy};

pub const MOST_FRONTENDS: usize = 100_000;
/// The most backends that one frontend spreads its connections over.
pub const MOST_BACKENDS: usize = 1 << 16;
/// The most that one Service's frontends may weigh together. It also bounds the endpoints that
/// must be looked at, ready or not, to find their backends.
pub const HEAVIEST: usize = 2_000_000;
/// What a frontend weighs without its backends.
pub const FRONTEND_WEIGHT: usize = 4;

/// A frontend takes as much memory as this many backends.
const FRONTEND_FOOTPRINT: usize = 8;
/// A Service with a smaller footprint is not counted against its namespace, so it is never refused
/// for what others do.
const LARGE_FOOTPRINT: usize = 2_000;
/// It exceeds the largest footprint of one Service.
const NAMESPACE_FOOTPRINT: usize = 3_000_000;
const TABLE_SLOTS: Limits = Limits {
    service: 1 << 19,
    namespace: usize::MAX,
    node: 1 << 21,
};

/// A round of round robin takes a chain, and counts once more for each [`TURNS_PER_UNIT`] turns.
/// Each edit of one has the kernel validate them all.
const ROUNDS: Limits = Limits {
    service: 128,
    namespace: usize::MAX,
    node: 512,
};
const TURNS_PER_UNIT: usize = 512;

/// At one address, before policies and other Services cut them further.
pub fn block_count(service: &Service) -> usize {
    service
        .port_ranges
        .iter()
        .flat_map(|it| it.blocks())
        .count()
}

/// Its ports, and one for the ranges of each protocol.
fn pool_count(service: &Service) -> usize {
    let of_protocols = service
        .port_ranges
        .chunk_by(|a, b| a.protocol == b.protocol);
    service.ports.len() + of_protocols.count()
}

/// An address that is listed twice counts twice.
pub fn frontend_count(service: &Service) -> usize {
    let served = |family: &&Family| service.cluster_ips[**family].is_some();
    let families = Family::ALL.iter().filter(served).count();
    let addresses = families + service.load_balancer_ips.len() + service.external_ips.len();
    let node_ports = service.ports.iter().filter(|it| it.node_port.is_some());
    let ports = service.ports.len() + block_count(service);
    (ports.saturating_mul(addresses)).saturating_add(node_ports.count() * families)
}

/// At least as many backends as the Service's distinct lists and its affinity hold.
pub fn backend_count(service: &Service, totals: &Totals) -> usize {
    let (ports, endpoints) = (pool_count(service), totals.endpoint_count());
    let of_ranges = endpoints * (ports - service.ports.len());
    let listed = (totals.pairs + of_ranges).min(endpoints.saturating_mul(ports));
    let frontends_of_port = frontend_count(service).div_ceil(ports.max(1));
    let copies = 1 + service.affinity.map_or(0, |_| frontends_of_port);
    listed.saturating_mul(copies).min(HEAVIEST)
}

/// At least as many slots as the Service's tables have on any node.
fn slot_count(service: &Service, totals: &Totals, weighted: bool, resolution: Resolution) -> usize {
    over_pools(service, totals, |backends| {
        resolution.length(backends, weighted)
    })
}

/// Adds up what each of the Service's pools costs, given the most backends that it can have.
fn over_pools(service: &Service, totals: &Totals, cost: impl Fn(usize) -> usize) -> usize {
    let policies = [service.internal_policy, service.external_policy];
    let lists = 1 + usize::from(policies.contains(&TrafficPolicy::Local));
    let served = Family::ALL
        .into_iter()
        .filter(|&it| service.cluster_ips[it].is_some());
    let costs = served.map(|family| cost(totals.endpoints[family]));
    costs.sum::<usize>() * lists * pool_count(service)
}

fn is_weighted(service: &Service, totals: &Totals, pick: Pick) -> bool {
    totals.weighted_slices > 0
        || !service.split.is_empty()
        || service.slow_start.is_some()
        || pick == Pick::LeastConnections
}

/// What Services share on this node.
#[derive(Debug)]
pub struct Budgets {
    footprints: Budget,
    coarse_tables: Budget,
    fine_tables: Budget,
    /// Of the Services that ask for round robin, and of those that the node's configuration gives it.
    rounds: [Budget; 2],
}

/// What a Service takes of each budget.
#[derive(Default)]
pub struct Demands {
    pub footprint: usize,
    pub coarse_slots: usize,
    pub fine_slots: usize,
    pub rounds: usize,
}

impl Demands {
    pub fn new(service: &Service, totals: &Totals, default_pick: Pick) -> Self {
        let frontends = frontend_count(service);
        if frontends > MOST_FRONTENDS {
            return Self::default();
        }
        let pick = service.pick.unwrap_or(default_pick);
        let weighted = is_weighted(service, totals, pick);
        let slots = |wanted: bool, resolution| {
            if wanted {
                slot_count(service, totals, weighted, resolution)
            } else {
                0
            }
        };
        let round = |backends: usize| match backends {
            0 | 1 => 0,
            _ if weighted => longest_round(backends).div_ceil(TURNS_PER_UNIT),
            _ => backends.div_ceil(TURNS_PER_UNIT),
        };
        Self {
            footprint: frontends * FRONTEND_FOOTPRINT + backend_count(service, totals),
            coarse_slots: slots(pick.is_hash() || weighted, Resolution::Coarse),
            fine_slots: slots(asks_for_hashing(service), Resolution::Fine),
            rounds: match pick {
                Pick::RoundRobin => over_pools(service, totals, round),
                _ => 0,
            },
        }
    }
}

/// Hashing that the node's configuration gives to every Service could not afford fine tables.
fn asks_for_hashing(service: &Service) -> bool {
    service.pick.is_some_and(Pick::is_hash)
}

impl Budgets {
    pub fn new() -> Self {
        Self {
            footprints: Budget::new(Limits {
                service: usize::MAX,
                namespace: NAMESPACE_FOOTPRINT,
                node: usize::MAX,
            }),
            coarse_tables: Budget::new(TABLE_SLOTS),
            fine_tables: Budget::new(TABLE_SLOTS),
            rounds: [ROUNDS; 2].map(Budget::new),
        }
    }

    /// Adds to `affected` the Services that gain or lose by it.
    pub fn ask(
        &mut self,
        id: &Arc<ObjectId>,
        service: Option<&Service>,
        demands: &Demands,
        affected: &mut Vec<Arc<ObjectId>>,
    ) {
        let created = service.map_or(Timestamp::MAX, Service::seniority);
        let footprint = Some(demands.footprint).filter(|&it| it > LARGE_FOOTPRINT);
        (self.footprints).ask(id, created, footprint.unwrap_or(0), affected);
        (self.coarse_tables).ask(id, created, demands.coarse_slots, affected);
        (self.fine_tables).ask(id, created, demands.fine_slots, affected);
        let asks_itself = service.is_some_and(|it| it.pick.is_some());
        for (budget, applies) in self.rounds.iter_mut().zip([asks_itself, !asks_itself]) {
            budget.ask(id, created, demands.rounds * usize::from(applies), affected);
        }
    }

    /// Why a Service does not get the round robin that it should.
    pub fn lack_of_turns(&self, id: &ObjectId) -> Option<Problem> {
        let message = "round robin does not fit the node's budget, so it is balanced at random";
        let fix = "use round robin for fewer Services, or give this one fewer ports";
        (!self.rounds.iter().all(|it| it.grants(id)))
            .then(|| Problem::new(Reason::BalancingDegraded, "", message).with_fix(fix))
    }

    /// Why a Service is not served at all.
    pub fn refusal(&self, id: &ObjectId, service: &Service) -> Option<Problem> {
        let (message, fix) = if frontend_count(service) > MOST_FRONTENDS {
            let message =
                format!("its addresses and ports make more than {MOST_FRONTENDS} frontends");
            (message, "split the Service")
        } else if !self.footprints.grants(id) {
            let message = "it and the other large Services of its namespace are past their limit";
            (
                message.into(),
                "give them fewer addresses, ports or endpoints, or move some to another namespace",
            )
        } else {
            return None;
        };
        let message = format!("{message}, so it is not served");
        Some(Problem::new(Reason::InvalidField, "spec.ports", message).with_fix(fix))
    }

    /// The tables that a Service gets, and a problem if it asks for better ones.
    pub fn resolution(
        &self,
        id: &ObjectId,
        service: &Service,
    ) -> (Option<Resolution>, Option<Problem>) {
        let (fine, coarse) = (self.fine_tables.grants(id), self.coarse_tables.grants(id));
        let (resolution, outcome) = match (asks_for_hashing(service), fine, coarse) {
            (true, true, _) => return (Some(Resolution::Fine), None),
            (false, _, true) => return (Some(Resolution::Coarse), None),
            (true, false, true) => (
                Some(Resolution::Coarse),
                "it is hashed with small ones, and more clients move when its endpoints change",
            ),
            (_, _, false) => (None, "it is balanced evenly and at random"),
        };
        let message = format!("its balancing tables do not fit the node's budget, so {outcome}");
        let fix = "hash or weigh fewer Services in this namespace, or give this one fewer ports";
        (
            resolution,
            Some(Problem::new(Reason::BalancingDegraded, "", message).with_fix(fix)),
        )
    }
}
