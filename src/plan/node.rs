//! What this node does alike for every Service.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::{PodDetector, Settings};
use crate::firewall::LinkPattern;
use crate::model::{Family, Node, PerFamily, Ranges};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeRules {
    pub rare: RareRules,
    /// Without one, no source counts as a pod, and none is masqueraded for not being one.
    pub pods: PerFamily<Option<PodTest>>,
    /// A local address answers on NodePorts if it is in one of these, or if there are none.
    pub node_port_ranges: PerFamily<Vec<IpNet>>,
    /// Without `iptables_behaviour`, new connections to their unallocated addresses are dropped.
    pub service_cidrs: Vec<IpNet>,
    /// The addresses of all Nodes.
    pub node_sources: Ranges,
    /// Every pod range that is known.
    pub pod_sources: Ranges,
    /// NodePorts answer on no address, because the Node that names the primary one is missing.
    pub node_ports_closed: PerFamily<bool>,
    /// NodePorts answer on 127.0.0.0/8, for the node itself.
    pub loopback_node_ports: bool,
    /// The configuration names iptables or ipvs mode.
    pub iptables_behaviour: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PodTest {
    Source(IpNet),
    Link(LinkPattern),
}

impl Default for NodeRules {
    fn default() -> Self {
        Self::new(&Settings::default(), &Node::default(), Vec::new())
    }
}

impl NodeRules {
    pub fn new(settings: &Settings, node: &Node, mut service_cidrs: Vec<IpNet>) -> Self {
        let pods = PerFamily::from_fn(|family| match &settings.pod_detector {
            PodDetector::ClusterCidr(cidrs) => cidrs[family].map(PodTest::Source),
            PodDetector::NodeCidr => node.pod_cidrs[family].map(PodTest::Source),
            PodDetector::BridgeInterface(name) => {
                Some(PodTest::Link(LinkPattern::Name(name.clone())))
            }
            PodDetector::InterfaceNamePrefix(prefix) => {
                Some(PodTest::Link(LinkPattern::Prefix(prefix.clone())))
            }
        });
        let wanted = &settings.node_port_addresses;
        let listed_ranges = PerFamily::from_fn(|family| {
            let primary = primary_addresses(settings, node)[family].filter(|_| wanted.primary);
            let listed = wanted
                .ranges
                .iter()
                .copied()
                .filter(|it| Family::of(it.addr()) == family);
            Vec::from_iter(listed.chain(primary.map(IpNet::from)))
        });
        // With no range at all, NodePorts would answer on every address. A host that reads files
        // often has no Node, and means that.
        let lacks_node = settings.has_api_server && node.addresses.is_empty();
        let node_ports_closed = PerFamily::from_fn(|family| {
            wanted.primary && lacks_node && listed_ranges[family].is_empty()
        });
        let node_port_ranges = PerFamily::from_fn(|family| {
            let ranges = &listed_ranges[family];
            if ranges.iter().any(|range| range.prefix_len() == 0) {
                Vec::new()
            } else {
                ranges.clone()
            }
        });
        service_cidrs.sort_unstable();
        service_cidrs.dedup();
        let ipv4_ranges = &node_port_ranges[Family::V4];
        let localhost = IpAddr::from(Ipv4Addr::LOCALHOST);
        let own_addresses = node.addresses.iter().chain(&settings.node_address);
        let own_addresses = own_addresses.map(|&address| IpNet::from(address));
        let detected = match settings.pod_detector {
            PodDetector::ClusterCidr(cidrs) => cidrs,
            _ => PerFamily::default(),
        };
        let pod_cidrs = [settings.cluster_cidrs, detected, node.pod_cidrs];
        let covers_localhost =
            ipv4_ranges.is_empty() || ipv4_ranges.iter().any(|it| it.contains(&localhost));
        Self {
            rare: RareRules::default(),
            node_sources: Ranges::new(own_addresses.chain(settings.node_cidrs.iter().copied())),
            pod_sources: Ranges::new(pod_cidrs.into_iter().flat_map(either_family)),
            node_ports_closed,
            loopback_node_ports: settings.localhost_node_ports
                && covers_localhost
                && !node_ports_closed[Family::V4],
            iptables_behaviour: settings.iptables_behaviour,
            pods,
            node_port_ranges,
            service_cidrs,
        }
    }
}

fn either_family(cidrs: PerFamily<Option<IpNet>>) -> impl Iterator<Item = IpNet> + Clone {
    Family::ALL
        .into_iter()
        .filter_map(move |family| cidrs[family])
}

pub(super) fn primary_addresses(settings: &Settings, node: &Node) -> PerFamily<Option<IpAddr>> {
    let mut addresses = node.primary;
    if let Some(address) = settings.node_address {
        addresses[Family::of(address)] = Some(address);
    }
    addresses
}

/// The rules that a node has only while some Service needs them, so that no other pays for them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RareRules {
    pub port_ranges: bool,
    pub sticky_failover: bool,
}
