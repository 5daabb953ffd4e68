//! The node's rules and its links together: who is the cluster's own, and where NodePorts answer.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;

use super::{NodeRules, PodTest};
use crate::firewall::{ClusterSources, Uplink};
use crate::model::{AddressSet, Family, PerFamily, Ranges};

/// What the rules need to know of the host.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HostView {
    /// Without loopback and link-local addresses.
    pub own_addresses: BTreeSet<IpAddr>,
    /// What else the kernel takes for the node's own, apart from loopback addresses.
    pub local_ranges: Vec<IpNet>,
    /// Local addresses that must not answer on NodePorts.
    pub never_node_ports: Vec<IpAddr>,
    pub outside_links: Vec<OutsideLink>,
    pub loopback_routing: LoopbackRouting,
    /// Of the links that are up. No way to a backend is taken to be narrower.
    pub narrowest_mtu: u16,
}

/// A link by which packets from outside the cluster may arrive.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct OutsideLink {
    pub name: String,
    /// Its addresses and routes, if its only sign of facing outside is a default route in a side
    /// table. A CNI gives the pods' own gateway such a route, to steer their egress.
    pub doubtful_networks: Option<Vec<IpNet>>,
    /// It is a bridge with virtual ports beside the one that leads outside.
    pub has_guests: bool,
}

/// Who has turned `route_localnet` on.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LoopbackRouting {
    pub is_opened_by_us: bool,
    /// The links on which the host itself wants packets for 127.0.0.0/8, as WSL does.
    pub opened_by_host: Vec<String>,
}

/// How much of the kernel's SYN proxy is in the table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CookieRules {
    #[default]
    Absent,
    /// Only what the connections need that began with a cookie.
    ForOpenConnections,
    All,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeView {
    pub rules: NodeRules,
    pub host: HostView,
    pub sources: ClusterSources,
    pub node_port_addresses: Ranges,
    pub cookie_rules: CookieRules,
}

pub fn loopback(family: Family) -> IpNet {
    match family {
        Family::V4 => IpNet::new_assert(Ipv4Addr::new(127, 0, 0, 0).into(), 8),
        Family::V6 => IpNet::new_assert(Ipv6Addr::LOCALHOST.into(), 128),
    }
}

impl Default for NodeView {
    fn default() -> Self {
        Self::new(NodeRules::default(), HostView::default())
    }
}

impl NodeView {
    pub fn new(rules: NodeRules, host: HostView) -> Self {
        Self {
            sources: cluster_sources(&rules, &host),
            node_port_addresses: host.node_port_addresses(&rules),
            cookie_rules: CookieRules::Absent,
            rules,
            host,
        }
    }
}

impl HostView {
    /// All that the kernel routes to the node itself, apart from loopback addresses.
    pub fn local(&self) -> Ranges {
        Ranges::new(self.own_networks().chain(self.local_ranges.iter().copied()))
    }

    /// Every destination at which the rules serve NodePorts.
    pub fn node_port_addresses(&self, rules: &NodeRules) -> Ranges {
        let local = self.local();
        Ranges::from_fn(|family| {
            if rules.node_ports_closed[family] {
                return Arc::new(AddressSet::empty(family));
            }
            let never = AddressSet::new(family, self.never_node_ports.iter().map(|&it| it.into()));
            let mut answering = local[family].without(&never);
            if rules.loopback_node_ports {
                answering = answering.union(&AddressSet::new(family, [loopback(Family::V4)]));
            }
            Arc::new(match &rules.node_port_ranges[family][..] {
                [] => answering,
                ranges => answering.intersection(&AddressSet::new(family, ranges.iter().copied())),
            })
        })
    }

    fn own_networks(&self) -> impl Iterator<Item = IpNet> + Clone {
        self.own_addresses.iter().copied().map(IpNet::from)
    }
}

fn cluster_sources(rules: &NodeRules, host: &HostView) -> ClusterSources {
    let pod_links = match &rules.pods[Family::V4] {
        Some(PodTest::Link(pattern)) => Some(pattern.clone()),
        Some(PodTest::Source(_)) | None => None,
    };
    let is_of_pods = |&network: &IpNet| {
        let family = Family::of(network.addr());
        let network = AddressSet::new(family, [network]);
        rules.pod_sources[family].intersection(&network) == network
    };
    let uplink = |link: &OutsideLink| {
        let is_named = pod_links.as_ref().is_some_and(|it| it.matches(&link.name));
        if let Some(networks) = &link.doubtful_networks
            && (is_named || networks.iter().any(is_of_pods))
        {
            return None;
        }
        Some(Uplink {
            name: link.name.clone(),
            carries_pods: is_named || link.has_guests,
        })
    };
    ClusterSources {
        nodes: rules.node_sources.union(&Ranges::new(host.own_networks())),
        pods: rules
            .pod_sources
            .union(&Ranges::new(Family::ALL.map(loopback))),
        knows_pods: PerFamily::from_fn(|family| !rules.pod_sources[family].is_empty()),
        uplinks: host.outside_links.iter().filter_map(uplink).collect(),
        pod_links,
    }
}
