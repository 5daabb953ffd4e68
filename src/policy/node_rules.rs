//! What this node does alike for every Service.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::{AddressSet, PodDetector, Settings};
use crate::model::{Family, Node, PeerNode, PerFamily};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeRules {
    /// Without one, no source counts as a pod, and none is masqueraded for not being one.
    pub pods: PerFamily<Option<PodTest>>,
    /// A local address answers on NodePorts if it is in one of these, or if there are none.
    pub node_port_ranges: PerFamily<Vec<IpNet>>,
    /// Without `iptables_behaviour`, new connections to their unallocated addresses are dropped.
    pub service_cidrs: Vec<IpNet>,
    /// Exempt from policies on any interface, as are the node's own addresses. Sorted and merged.
    pub node_sources: Vec<IpNet>,
    /// Exempt from policies unless the packet came in on an interface that faces outside. Sorted
    /// and merged.
    pub pod_sources: Vec<IpNet>,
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
    Interface(String),
    InterfacePrefix(String),
}

/// A link by which packets from outside the cluster may arrive.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct OutsideLink {
    pub name: String,
    /// Its addresses and routes, if its only sign of facing outside is a default route in a side
    /// table. A CNI gives the pods' own gateway such a route, to steer their egress.
    pub doubtful_networks: Option<Vec<IpNet>>,
}

impl NodeRules {
    pub fn new(settings: &Settings, node: &Node, mut service_cidrs: Vec<IpNet>) -> Self {
        let pods = PerFamily::from_fn(|family| match &settings.pod_detector {
            PodDetector::ClusterCidr(cidrs) => cidrs[family].map(PodTest::Source),
            PodDetector::NodeCidr => node.pod_cidrs[family].map(PodTest::Source),
            PodDetector::BridgeInterface(name) => Some(PodTest::Interface(name.clone())),
            PodDetector::InterfaceNamePrefix(prefix) => {
                Some(PodTest::InterfacePrefix(prefix.clone()))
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
            node_sources: merged(own_addresses.chain(settings.node_cidrs.iter().copied())),
            pod_sources: merged(pod_cidrs.into_iter().flat_map(either_family)),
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

    pub(super) fn with_peers(mut self, peers: &[&PeerNode]) -> Self {
        let addresses = peers
            .iter()
            .flat_map(|it| &it.addresses)
            .map(|&it| IpNet::from(it));
        self.node_sources = merged(addresses.chain(self.node_sources));
        let pod_cidrs = peers.iter().flat_map(|it| either_family(it.pod_cidrs));
        self.pod_sources = merged(pod_cidrs.chain(self.pod_sources));
        self
    }

    /// Whether a pod's address counts for nothing on this link.
    pub fn faces_outside(&self, link: &OutsideLink) -> bool {
        let Some(networks) = &link.doubtful_networks else {
            return true;
        };
        let is_of_pods = |network| self.pod_sources.iter().any(|pods| pods.contains(network));
        let is_named = match &self.pods[Family::V4] {
            Some(PodTest::Interface(name)) => link.name == *name,
            Some(PodTest::InterfacePrefix(prefix)) => link.name.starts_with(prefix),
            Some(PodTest::Source(_)) | None => false,
        };
        !is_named && !networks.iter().any(is_of_pods)
    }

    /// `address` must be one of the node's own, and not loopback.
    pub fn answers_node_ports(&self, address: IpAddr) -> bool {
        let family = Family::of(address);
        let ranges = &self.node_port_ranges[family];
        !address.is_loopback()
            && !self.node_ports_closed[family]
            && (ranges.is_empty() || ranges.iter().any(|it| it.contains(&address)))
    }
}

fn either_family(cidrs: PerFamily<Option<IpNet>>) -> impl Iterator<Item = IpNet> {
    Family::ALL
        .into_iter()
        .filter_map(move |family| cidrs[family])
}

fn merged(ranges: impl Iterator<Item = IpNet>) -> Vec<IpNet> {
    let ranges = Vec::from_iter(ranges);
    let sets = Family::ALL.map(|family| AddressSet::new(family, ranges.iter().copied()));
    sets.iter().flat_map(AddressSet::prefixes).collect()
}

pub(super) fn primary_addresses(settings: &Settings, node: &Node) -> PerFamily<Option<IpAddr>> {
    let mut addresses = node.primary;
    if let Some(address) = settings.node_address {
        addresses[Family::of(address)] = Some(address);
    }
    addresses
}
