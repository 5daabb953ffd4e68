//! What the BPF program drops, worked out without a kernel, for the simulation. `bpf/tests.rs`
//! holds the real program to the same refusals.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::bpf::conditions::{Condition, SetName, refusals};
use super::contests::Contests;
use super::guarded::{GuardGroup, NodeAddresses};
use crate::firewall::Guard;
use crate::model::{FrontendKey, ListName, ObjectId, Ranges};
use crate::plan::{NodeView, Plan};

pub struct ModelProgram {
    frontends: HashMap<FrontendKey, (Arc<ObjectId>, Arc<Guard>)>,
    lists: HashMap<ListName, Option<Ranges>>,
    node: NodeAddresses,
    contests: Contests,
}

impl ModelProgram {
    pub fn new() -> Self {
        Self {
            frontends: HashMap::default(),
            lists: HashMap::default(),
            node: NodeAddresses::default(),
            contests: Contests::new(),
        }
    }

    pub fn set_plan(&mut self, service: &Arc<ObjectId>, plan: &Arc<Plan>) {
        self.contests.set_plan(service, plan);
        self.frontends.retain(|_, (owner, _)| owner != service);
        for group in GuardGroup::of_plan(plan) {
            for frontend in group.frontends {
                self.frontends
                    .insert(frontend, (service.clone(), group.guard.clone()));
            }
        }
    }

    pub fn set_list(&mut self, name: ListName, ranges: Option<Ranges>) {
        self.lists.insert(name, ranges);
    }

    pub fn set_node(&mut self, node: &NodeView) {
        self.contests
            .set_node_port_addresses(&node.node_port_addresses);
        self.node = NodeAddresses::new(node);
    }

    pub fn drops(&self, source: IpAddr, dialled: FrontendKey) -> bool {
        let known = |key| {
            self.frontends
                .get(&key)
                .filter(|_| !self.contests.is_contested(&key))
        };
        let Some((_, guard)) = dialled.resolve(&self.node.node_ports, known) else {
            return false;
        };
        let is_met = |condition: &Condition| {
            let is_inside = match &condition.set {
                SetName::Own(addresses) => Some(addresses.contains(source)),
                SetName::List(name) => self
                    .lists
                    .get(name)
                    .and_then(|it| Some(it.as_ref()?.contains(source))),
                SetName::ClusterSources => Some(self.node.cluster_sources.contains(source)),
            };
            is_inside == Some(condition.wants_inside)
        };
        let refusals = refusals(guard, dialled.family());
        refusals.iter().any(|refusal| refusal.iter().all(is_met))
    }
}
