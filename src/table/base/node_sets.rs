//! The sets of addresses that the shared chains look in.

use std::sync::Arc;

use super::{Feature, Options, Version};
use crate::model::{AddressSet, Family, PerFamily};
use crate::plan::{NodeView, loopback};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeSet {
    /// All that the kernel routes to the node itself.
    Local,
    NeverNodePorts,
    /// The two sets of [`ClusterSources`](crate::firewall::ClusterSources).
    Nodes,
    Pods,
}

/// What holds each [`NodeSet`] that is not empty.
pub type NodeSetVersions = PerFamily<[Option<Version>; NodeSet::ALL.len()]>;

impl NodeSet {
    pub const ALL: [Self; 4] = [Self::Local, Self::NeverNodePorts, Self::Nodes, Self::Pods];

    /// Those that grow with the cluster are held as lists are, under labels that no list can have.
    pub fn label(self) -> Option<&'static str> {
        match self {
            Self::Local | Self::NeverNodePorts => None,
            Self::Nodes => Some("_nodes"),
            Self::Pods => Some("_pods"),
        }
    }

    /// Empty if no rule looks in it, since a load cannot trust a set that no rule uses.
    pub fn addresses(self, options: Options, node: &NodeView, family: Family) -> Arc<AddressSet> {
        match self {
            Self::Local if options.has(Feature::Fib) && !options.stateless_ingress => {
                Arc::new(AddressSet::empty(family))
            }
            Self::Local => {
                let loopback = AddressSet::new(family, [loopback(family)]);
                Arc::new(node.host.local()[family].union(&loopback))
            }
            Self::NeverNodePorts => {
                let never = node.host.never_node_ports.iter().map(|&it| it.into());
                Arc::new(AddressSet::new(family, never))
            }
            Self::Nodes => node.sources.nodes[family].clone(),
            Self::Pods => node.sources.pods[family].clone(),
        }
    }
}
