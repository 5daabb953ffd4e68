//! What the early drop keeps of a guarded Service, and of the node.

use std::net::IpAddr;
use std::sync::Arc;

use crate::firewall::Guard;
use crate::model::{Action, AddressSet, FrontendKey, FrontendKind, ObjectId, Ranges};
use crate::plan::{NodeView, Plan};

#[derive(Debug, PartialEq, Eq)]
pub struct GuardedService {
    /// Stands for the Service in the BPF maps, for as long as it is guarded.
    pub number: u32,
    pub id: Arc<ObjectId>,
    pub groups: Vec<GuardGroup>,
}

/// The frontends of one Service that have the same guard.
#[derive(Debug, PartialEq, Eq)]
pub struct GuardGroup {
    pub guard: Arc<Guard>,
    pub frontends: Vec<FrontendKey>,
}

impl GuardGroup {
    /// A cluster IP's guard depends on the link, so it is left to nftables, as are port ranges.
    pub fn of_plan(plan: &Plan) -> Vec<Self> {
        let exposed = plan
            .frontends
            .iter()
            .filter(|it| it.kind != FrontendKind::ClusterIp && !it.key.span.is_block());
        Self::gather(
            exposed
                .filter_map(|it| Some((it.key, it.guard.clone()?)))
                .collect(),
        )
    }

    /// A Service's frontends share a few guards by `Arc`, so no long list is compared here.
    pub fn gather(frontends: Vec<(FrontendKey, Arc<Guard>)>) -> Vec<Self> {
        let mut groups: Vec<Self> = Vec::new();
        for (frontend, guard) in frontends {
            match groups.iter_mut().find(|it| Arc::ptr_eq(&it.guard, &guard)) {
                Some(group) => group.frontends.push(frontend),
                None => groups.push(Self {
                    guard,
                    frontends: vec![frontend],
                }),
            }
        }
        groups
    }
}

impl GuardedService {
    /// The frontends that a card may judge, with the sources that the Service's own ranges admit.
    /// A packet to one of the node's addresses may be the reply to a connection that it made.
    pub fn stateless_checks<'a>(
        &'a self,
        node: &'a NodeAddresses,
    ) -> impl Iterator<Item = (FrontendKey, &'a Arc<AddressSet>)> {
        let groups = self.groups.iter();
        let strict = groups.filter(|group| group.guard.judges_open_connections(Action::Enforce));
        strict.flat_map(move |group| {
            let frontends = group.frontends.iter();
            frontends
                .filter(|it| !it.is_node_port() && !node.holds(it.address))
                .filter_map(|it| {
                    Some((
                        *it,
                        group
                            .guard
                            .admitted_by_ranges(Action::Enforce, it.family())?,
                    ))
                })
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeAddresses {
    /// What the node takes for its own, by an address or by a local route.
    pub own: Ranges,
    /// Those that answer on NodePorts.
    pub node_ports: Ranges,
    /// Every source that a policy may exempt. Whether a pod's address is exempt depends on the
    /// interface, which is left for nftables to weigh.
    pub cluster_sources: Ranges,
}

impl NodeAddresses {
    pub fn new(node: &NodeView) -> Self {
        Self {
            own: node.host.local(),
            node_ports: node.node_port_addresses.clone(),
            cluster_sources: node.sources.nodes.union(&node.sources.pods),
        }
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.own.contains(address)
    }
}

impl Default for NodeAddresses {
    fn default() -> Self {
        Self::new(&NodeView::default())
    }
}
