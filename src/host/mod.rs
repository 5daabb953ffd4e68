//! The node's links, addresses and sysctls.

mod follow;
mod inventory;
mod lock;
mod node_ports;
mod privileges;
mod release;
mod tuning;
mod warnings;

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use crate::plan::{HostView, LoopbackRouting, OutsideLink};
pub use follow::{kernel_has_ipv6, watch};
pub use lock::InstanceLock;
pub use node_ports::IPVS_DEVICE;
use node_ports::LINK_LOCAL;
pub use privileges::{spend_sys_admin, with_shipped_capabilities};
pub use release::KernelRelease;
pub use tuning::{ConntrackSysctls, default_window_scale, sysctl, tune};
pub use warnings::node_warnings;

/// The links and addresses at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Host {
    /// False when the kernel was booted or built without IPv6.
    pub ipv6: bool,
    /// In order of index.
    pub links: Vec<Link>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// What the kernel treats as the node's own beyond `addresses`, because of a route such as
    /// `local 192.0.2.0/24 dev lo`. Some clouds deliver a load balancer's address this way.
    pub local_routes: Vec<IpNet>,
    /// Only an Ethernet link has one.
    pub hardware_address: Option<[u8; 6]>,
    pub role: LinkRole,
    /// `None` while it is down.
    pub mtu: Option<u32>,
    /// A default route of any family and table leaves by it.
    pub default_route: bool,
    /// Its routes in the main table, if it is not on a card, and its default routes are all in
    /// other tables.
    pub routes_beside_side_default: Option<Vec<IpNet>>,
    /// It is a bridge, or is built on one as a VLAN can be.
    pub on_bridge: bool,
    /// It is a network card, or is built on one as a bond, a VLAN or a card's bridge is.
    pub on_card: bool,
    /// It is a bridge with a virtual port, such as a pod's, beside another port.
    pub has_guests: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LinkRole {
    #[default]
    Ordinary,
    Loopback,
    /// It also carries frames that are not for this host.
    BridgePort,
    /// Part of a bond, a team or a virtual switch.
    OtherPort,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum IngressInterfaces {
    /// Those that hold a node address or a default route.
    #[default]
    Auto,
    None,
    /// Names, which may hold `*` and `?`.
    Named(Vec<String>),
}

impl Host {
    /// Every address on every link, except loopback addresses.
    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.links
            .iter()
            .flat_map(|link| &link.addresses)
            .copied()
            .filter(|address| !address.is_loopback())
            .collect()
    }

    /// What the rules need to know. A pod's link coming or going leaves it equal, unless
    /// that is the narrowest.
    pub fn view(&self) -> HostView {
        let never_node_ports = self.never_node_port_addresses();
        let mut own_addresses = self.addresses();
        own_addresses.retain(|address| !LINK_LOCAL.contains(address));
        let local_routes = self.links.iter().flat_map(|link| &link.local_routes);
        let narrowest = self.links.iter().filter_map(|link| link.mtu).min();
        HostView {
            own_addresses,
            local_ranges: local_routes.copied().chain([LINK_LOCAL]).collect(),
            never_node_ports,
            outside_links: self.outside_links(),
            loopback_routing: LoopbackRouting::default(),
            narrowest_mtu: narrowest
                .and_then(|it| it.try_into().ok())
                .unwrap_or(u16::MAX),
        }
    }

    /// The links by which packets from outside the cluster can arrive: network cards, what is
    /// built on them, and whatever else a default route leaves by. Pods' links, their bridge and
    /// overlay tunnels are not among them.
    fn outside_links(&self) -> Vec<OutsideLink> {
        let routed = self.links.iter().filter(|it| it.role == LinkRole::Ordinary);
        let outside = routed.filter(|link| link.default_route || link.on_card);
        Vec::from_iter(outside.map(|link| {
            let addresses = link.addresses.iter().copied().map(IpNet::from);
            let routes = link.routes_beside_side_default.as_ref();
            OutsideLink {
                name: link.name.clone(),
                doubtful_networks: routes.map(|it| addresses.chain(it.clone()).collect()),
                has_guests: link.has_guests,
            }
        }))
    }

    /// The links on which denied packets are dropped early. Never a loopback device, nor the
    /// port of a bridge or bond.
    pub fn ingress_links(
        &self,
        wanted: &IngressInterfaces,
        node_addresses: &[IpAddr],
    ) -> Vec<&Link> {
        let hookable = self
            .links
            .iter()
            .filter(|link| link.role == LinkRole::Ordinary);
        match wanted {
            IngressInterfaces::None => Vec::new(),
            IngressInterfaces::Auto => hookable
                .filter(|link| {
                    link.default_route
                        || node_addresses.iter().any(|ip| link.addresses.contains(ip))
                })
                .collect(),
            IngressInterfaces::Named(names) => {
                let globs: Vec<_> = names.iter().map(|name| WildMatch::new(name)).collect();
                hookable
                    .filter(|link| globs.iter().any(|glob| glob.matches(&link.name)))
                    .collect()
            }
        }
    }
}

#[cfg(test)]
mod tests;
