//! What the shared chains know of the node, and their tests of whether an address is its own.

use std::collections::BTreeSet;
use std::net::IpAddr;

use compact_str::CompactString;
use ipnet::IpNet;

use super::{Layout, loopback};
use crate::model::{Family, PerFamily};
use crate::policy::{AddressSet, NodeRules, OutsideLink};
use crate::ruleset::{Feature, Options};
use crate::wire::nft::{Field, Rule};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeView {
    pub rules: NodeRules,
    pub host: HostView,
}

/// What the rules need to know of the host.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HostView {
    pub own_addresses: BTreeSet<IpAddr>,
    /// What else the kernel takes for the node's own, apart from loopback addresses.
    pub local_ranges: Vec<IpNet>,
    /// Local addresses that must not answer on NodePorts.
    pub never_node_ports: Vec<IpAddr>,
    pub outside_links: Vec<OutsideLink>,
    pub loopback_routing: LoopbackRouting,
}

/// Who has turned `route_localnet` on.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LoopbackRouting {
    pub is_opened_by_us: bool,
    /// The links on which the host itself wants packets for 127.0.0.0/8, as WSL does.
    pub opened_by_host: Vec<String>,
}

/// The sets of addresses that the shared chains look in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeSet {
    /// All that the kernel routes to the node itself.
    Local,
    NeverNodePorts,
    /// Sources that no policy refuses, on any link.
    Nodes,
    /// Sources that no policy refuses, unless they come from outside.
    Pods,
}

impl NodeSet {
    pub const ALL: [Self; 4] = [Self::Local, Self::NeverNodePorts, Self::Nodes, Self::Pods];

    /// Empty if no rule looks in it, since a load cannot trust a set that no rule uses.
    pub fn addresses(self, options: Options, node: &NodeView, family: Family) -> AddressSet {
        let NodeView { rules, host } = node;
        let own = Vec::from_iter(host.own_addresses.iter().copied().map(IpNet::from));
        let loopback = [loopback(family)];
        let ranges = match self {
            Self::Local if options.has(Feature::Fib) && !options.stateless_ingress => Vec::new(),
            Self::Local => [&own[..], &host.local_ranges, &loopback].concat(),
            Self::NeverNodePorts => host.never_node_ports.iter().map(|&it| it.into()).collect(),
            Self::Nodes => [&own[..], &rules.node_sources].concat(),
            Self::Pods => [&rules.pod_sources[..], &loopback].concat(),
        };
        AddressSet::new(family, ranges)
    }
}

/// The kernel's name for each [`NodeSet`] that is not empty.
pub type NodeSetNames = PerFamily<[Option<CompactString>; NodeSet::ALL.len()]>;

/// Each of these adds its test to a rule that has named its family.
impl Layout<'_> {
    pub(super) fn to_node(&self, rule: Rule, family: Family, expected: bool) -> Rule {
        let destination = [Field::Destination(family)];
        match (self.options.has(Feature::Fib), expected) {
            (true, true) => rule.routes_locally(Field::DestinationRouteType),
            (true, false) => rule.routes_elsewhere(Field::DestinationRouteType),
            (false, true) => rule.in_set(&destination, self.local_set(family)),
            (false, false) => rule.not_in_set(&destination, self.local_set(family)),
        }
    }

    pub(super) fn sent_by_node(&self, rule: Rule, family: Family) -> Rule {
        match self.options.has(Feature::Fib) {
            true => rule.routes_locally(Field::SourceRouteType),
            false => rule.in_set(&[Field::Source(family)], self.local_set(family)),
        }
    }

    pub(super) fn local_set(&self, family: Family) -> &str {
        self.node_set(NodeSet::Local, family).unwrap_or_default()
    }
}
