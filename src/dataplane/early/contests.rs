//! Finds the NodePorts whose port some frontend also has on one of the node's own addresses.
//!
//! Such a frontend comes first. BPF knows only guarded frontends, and not even those while it
//! rewrites them, so it would take the packet for the NodePort's. It must leave that NodePort to
//! nftables.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use crate::model::{FrontendKey, FrontendKind, ObjectId, Ranges};
use crate::plan::Plan;

pub struct Contests {
    node_port_addresses: Ranges,
    /// Those that have a load-balancer IP or an external IP.
    plans: HashMap<Arc<ObjectId>, Arc<Plan>>,
    /// The NodePorts that each Service contests.
    by_service: HashMap<Arc<ObjectId>, Vec<FrontendKey>>,
    contested: BTreeSet<FrontendKey>,
}

/// Each method that changes it returns the NodePorts that have become contested, or ceased to be.
impl Contests {
    pub fn new() -> Self {
        Self {
            node_port_addresses: Ranges::nobody(),
            plans: HashMap::default(),
            by_service: HashMap::default(),
            contested: BTreeSet::new(),
        }
    }

    pub fn is_contested(&self, frontend: &FrontendKey) -> bool {
        self.contested.contains(frontend)
    }

    pub fn set_plan(&mut self, service: &Arc<ObjectId>, plan: &Arc<Plan>) -> BTreeSet<FrontendKey> {
        match addressed(plan).next() {
            Some(_) => self.plans.insert(service.clone(), plan.clone()),
            None => self.plans.remove(service),
        };
        let new = self.contested_by(plan);
        if self.by_service.get(service).map_or(&[][..], |old| old) == new {
            return BTreeSet::new();
        }
        match new.is_empty() {
            true => self.by_service.remove(service),
            false => self.by_service.insert(service.clone(), new),
        };
        self.sum_up()
    }

    pub fn set_node_port_addresses(&mut self, addresses: &Ranges) -> BTreeSet<FrontendKey> {
        if self.node_port_addresses == *addresses {
            return BTreeSet::new();
        }
        self.node_port_addresses = addresses.clone();
        let all = (self.plans.iter()).map(|(id, plan)| (id.clone(), self.contested_by(plan)));
        self.by_service = all.filter(|(_, ports)| !ports.is_empty()).collect();
        self.sum_up()
    }

    fn contested_by(&self, plan: &Plan) -> Vec<FrontendKey> {
        let on_node = addressed(plan).filter(|it| self.node_port_addresses.contains(it.address));
        on_node.map(FrontendKey::as_node_port).collect()
    }

    fn sum_up(&mut self) -> BTreeSet<FrontendKey> {
        let new = self.by_service.values().flatten().copied().collect();
        let old = std::mem::replace(&mut self.contested, new);
        &old ^ &self.contested
    }
}

fn addressed(plan: &Plan) -> impl Iterator<Item = FrontendKey> {
    let kinds = [FrontendKind::LoadBalancerIp, FrontendKind::ExternalIp];
    let frontends = plan.frontends.iter();
    frontends
        .filter(move |it| kinds.contains(&it.kind))
        .map(|it| it.key)
}
