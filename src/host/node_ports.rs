//! Which of the node's addresses answer on NodePorts.
//!
//! The rules ask the kernel whether a destination is local. This module gives the same answer
//! from the links, for conntrack cleanup, health checks and `explain`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::{Host, Link};
use crate::model::{Family, PerFamily};
use crate::policy::{AddressSet, NodeRules};

/// kube-proxy's IPVS mode assigns every Service address to this link. Those addresses are local
/// only as a trick, and a NodePort on one would be a way around the Service's source ranges.
pub const IPVS_DEVICE: &str = "kube-ipvs0";

const LOOPBACK: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8);
/// It counts as a whole, because each pod's link brings such an address and takes it away again.
pub(super) const LINK_LOCAL: IpNet =
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10);

/// Every destination at which the rules serve NodePorts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodePortScope(PerFamily<AddressSet>);

impl Default for NodePortScope {
    fn default() -> Self {
        Self(PerFamily::from_fn(AddressSet::empty))
    }
}

impl NodePortScope {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.of(Family::of(address)).contains(address)
    }

    pub fn of(&self, family: Family) -> &AddressSet {
        &self.0[family]
    }
}

impl Host {
    pub fn node_port_scope(&self, rules: &NodeRules) -> NodePortScope {
        let never = self.never_node_port_addresses();
        NodePortScope(PerFamily::from_fn(|family| {
            if rules.node_ports_closed[family] {
                return AddressSet::empty(family);
            }
            let set = |ranges: Vec<IpNet>| AddressSet::new(family, ranges);
            let mut local = Vec::from_iter(self.addresses().into_iter().map(IpNet::from));
            local.extend(self.local_ranges());
            local.extend(rules.loopback_node_ports.then_some(LOOPBACK));
            let scope = set(local).without(&set(never.iter().map(|&it| it.into()).collect()));
            match &rules.node_port_ranges[family][..] {
                [] => scope,
                ranges => scope.without(&set(ranges.to_vec()).complement()),
            }
        }))
    }

    /// The assigned addresses at which a neighbour reaches NodePorts, in order. Loopback and
    /// link-local addresses are left out.
    pub fn node_port_addresses(&self, rules: &NodeRules) -> Vec<IpAddr> {
        let scope = self.node_port_scope(rules);
        let addresses = self.addresses().into_iter();
        addresses
            .filter(|it| scope.contains(*it) && !LINK_LOCAL.contains(it))
            .collect()
    }

    /// The addresses that [`IPVS_DEVICE`] holds and no other link does, in order.
    pub fn never_node_port_addresses(&self) -> Vec<IpAddr> {
        let held = |on_ipvs_device: bool| -> BTreeSet<IpAddr> {
            let chosen = |link: &&Link| (link.name == IPVS_DEVICE) == on_ipvs_device;
            let links = self.links.iter().filter(chosen);
            let addresses = links.flat_map(|link| &link.addresses).copied();
            addresses.filter(|it| !LINK_LOCAL.contains(it)).collect()
        };
        held(true).difference(&held(false)).copied().collect()
    }
}
