//! Which of the node's addresses answer on NodePorts.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;

use super::{Host, Link};
use crate::plan::NodeRules;

/// kube-proxy's IPVS mode assigns every Service address to this link. Those addresses are local
/// only as a trick, and a NodePort on one would be a way around the Service's source ranges.
pub const IPVS_DEVICE: &str = "kube-ipvs0";

/// It counts as a whole, because each pod's link brings such an address and takes it away again.
pub(super) const LINK_LOCAL: IpNet =
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10);

impl Host {
    /// The assigned addresses at which a neighbour reaches NodePorts, in order. Loopback and
    /// link-local addresses are left out.
    pub fn node_port_addresses(&self, rules: &NodeRules) -> Vec<IpAddr> {
        let view = self.view();
        let answering = view.node_port_addresses(rules);
        let assigned = view.own_addresses.into_iter();
        assigned.filter(|&it| answering.contains(it)).collect()
    }

    /// The addresses that [`IPVS_DEVICE`] holds and no other link does, in order.
    pub(super) fn never_node_port_addresses(&self) -> Vec<IpAddr> {
        let held = |on_ipvs_device: bool| -> BTreeSet<IpAddr> {
            let chosen = |link: &&Link| (link.name == IPVS_DEVICE) == on_ipvs_device;
            let links = self.links.iter().filter(chosen);
            let addresses = links.flat_map(|link| &link.addresses).copied();
            addresses.filter(|it| !LINK_LOCAL.contains(it)).collect()
        };
        held(true).difference(&held(false)).copied().collect()
    }
}
