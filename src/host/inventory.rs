//! What the kernel's route messages have said so far.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoKind, InfoPortKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use super::{Link, LinkRole};

#[derive(Default)]
pub struct Inventory {
    devices: BTreeMap<u32, Device>,
    default_routed: BTreeSet<u32>,
    /// Those of them whose default route is in the main table.
    main_default_routed: BTreeSet<u32>,
    /// The main table's other routes by links that are not on a card, as of the last dump.
    virtual_routes: BTreeMap<u32, Vec<IpNet>>,
    /// The routes of type `local` that no single address accounts for, with their links.
    local_routes: BTreeSet<(u32, IpNet)>,
    routes_stale: bool,
}

#[derive(Default)]
struct Device {
    /// Unknown while an address has been heard of, and its link not yet.
    name: Option<String>,
    hardware_address: Option<[u8; 6]>,
    role: LinkRole,
    mtu: Option<u32>,
    on_card: bool,
    is_bridge: bool,
    /// The index of the link that a VLAN or its like is built on.
    lower: Option<u32>,
    /// The index of the bridge or bond whose port it is.
    controller: Option<u32>,
    addresses: BTreeSet<Assignment>,
}

/// A link can hold one address several times, under other prefixes or with other peers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Assignment {
    local: IpAddr,
    peer: Option<IpAddr>,
    prefix_length: u8,
}

impl Inventory {
    /// Takes one part of a dump.
    pub fn record(&mut self, message: RouteNetlinkMessage) {
        match message {
            RouteNetlinkMessage::NewRoute(route) if is_default(&route) => {
                self.default_routed.extend(exits(&route));
                if route.header.table == libc::RT_TABLE_MAIN {
                    self.main_default_routed.extend(exits(&route));
                }
            }
            RouteNetlinkMessage::NewRoute(route) if route.header.kind == RouteType::Unicast => {
                let is_virtual = |link: &u32| self.devices.get(link).is_some_and(|it| !it.on_card);
                if route.header.table == libc::RT_TABLE_MAIN {
                    for link in exits(&route).filter(is_virtual) {
                        let routes = self.virtual_routes.entry(link).or_default();
                        routes.extend(destination(&route));
                    }
                }
            }
            RouteNetlinkMessage::NewRoute(route) => self.local_routes.extend(local_route(&route)),
            other => self.handle_event(other),
        }
    }

    /// Routes are not tracked from events, because IPv4 sends none for those that it removes
    /// along with an address or a link. An event that may bear on them marks them stale.
    pub fn handle_event(&mut self, event: RouteNetlinkMessage) {
        match event {
            // A bridge announces its ports in the same group, under its own family.
            RouteNetlinkMessage::NewLink(link) | RouteNetlinkMessage::DelLink(link)
                if link.header.interface_family != AddressFamily::Unspec => {}
            RouteNetlinkMessage::NewLink(link) => {
                if !link.header.flags.contains(LinkFlags::Up) {
                    self.doubt_routes_of(link.header.index);
                }
                let device = self.devices.entry(link.header.index).or_default();
                device.role = role(&link);
                device.on_card = is_on_card(&link);
                device.is_bridge = kind(&link) == Some(&InfoKind::Bridge);
                (device.controller, device.lower, device.mtu) = (None, None, None);
                let is_up = link.header.flags.contains(LinkFlags::Up);
                // A veth's is its peer, and any link's can be in another namespace.
                let is_elsewhere = |it| matches!(it, &LinkAttribute::LinkNetNsId(_));
                let is_stacked = device.on_card && !link.attributes.iter().any(is_elsewhere);
                let ethernet = link.header.link_layer_type == LinkLayerType::Ether;
                for attribute in link.attributes {
                    match attribute {
                        LinkAttribute::IfName(name) => device.name = Some(name),
                        LinkAttribute::Mtu(mtu) if is_up => device.mtu = Some(mtu),
                        LinkAttribute::Controller(index) => device.controller = Some(index),
                        LinkAttribute::Link(index) if is_stacked => device.lower = Some(index),
                        LinkAttribute::Address(address) if ethernet => {
                            device.hardware_address = address.try_into().ok();
                        }
                        _ => {}
                    }
                }
            }
            RouteNetlinkMessage::DelLink(link) => {
                self.doubt_routes_of(link.header.index);
                self.devices.remove(&link.header.index);
            }
            RouteNetlinkMessage::NewAddress(address) => {
                let device = self.devices.entry(address.header.index).or_default();
                device.addresses.extend(assignment(&address));
            }
            RouteNetlinkMessage::DelAddress(address) => {
                self.doubt_routes_of(address.header.index);
                if let Some(device) = self.devices.get_mut(&address.header.index)
                    && let Some(gone) = assignment(&address)
                {
                    device.addresses.remove(&gone);
                }
            }
            RouteNetlinkMessage::NewRoute(route) | RouteNetlinkMessage::DelRoute(route) => {
                self.routes_stale |=
                    route.header.destination_prefix_length == 0 || local_route(&route).is_some();
            }
            _ => {}
        }
    }

    fn doubt_routes_of(&mut self, index: u32) {
        self.routes_stale |= self.default_routed.contains(&index)
            || self.local_routes.iter().any(|(link, _)| *link == index);
    }

    /// When this is true the routes are forgotten, and the caller records a dump of them.
    pub fn take_stale_routes(&mut self) -> bool {
        if self.routes_stale {
            self.default_routed.clear();
            self.main_default_routed.clear();
            self.virtual_routes.clear();
            self.local_routes.clear();
        }
        std::mem::take(&mut self.routes_stale)
    }

    pub fn links(&self) -> Vec<Link> {
        let cards = self.devices.values().filter(|device| device.on_card);
        let holding_cards: BTreeSet<_> = cards.filter_map(|card| card.controller).collect();
        let bridges_with_guests = self.bridges_with_guests();
        let link = |(&index, device): (&u32, &Device)| {
            let mut addresses: Vec<_> = device.addresses.iter().map(|held| held.local).collect();
            addresses.dedup();
            let local_routes = self.local_routes.iter().filter(|(link, _)| *link == index);
            let on_card = device.on_card || holding_cards.contains(&index);
            let default_route = self.default_routed.contains(&index);
            let is_doubtful =
                default_route && !on_card && !self.main_default_routed.contains(&index);
            let routes = || self.virtual_routes.get(&index).cloned().unwrap_or_default();
            Some(Link {
                routes_beside_side_default: is_doubtful.then(routes),
                on_bridge: self.is_on_bridge(device),
                local_routes: local_routes.map(|(_, range)| *range).collect(),
                on_card,
                has_guests: bridges_with_guests.contains(&index),
                index,
                name: device.name.clone()?,
                addresses,
                hardware_address: device.hardware_address,
                role: device.role,
                mtu: device.mtu,
                default_route,
            })
        };
        self.devices.iter().filter_map(link).collect()
    }

    /// A bridge's only port is its way out, whatever its kind.
    fn bridges_with_guests(&self) -> BTreeSet<u32> {
        let mut ports_by_bridge = BTreeMap::<u32, Vec<&Device>>::new();
        for device in self.devices.values() {
            if let (LinkRole::BridgePort, Some(bridge)) = (device.role, device.controller) {
                ports_by_bridge.entry(bridge).or_default().push(device);
            }
        }
        ports_by_bridge.retain(|_, ports| ports.len() > 1 && ports.iter().any(|it| !it.on_card));
        ports_by_bridge.into_keys().collect()
    }

    fn is_on_bridge(&self, device: &Device) -> bool {
        /// The kernel stacks no more links than this.
        const MOST_LAYERS: usize = 8;
        let layers = std::iter::successors(Some(device), |it| self.devices.get(&it.lower?));
        layers.take(MOST_LAYERS).any(|it| it.is_bridge)
    }
}

fn role(link: &LinkMessage) -> LinkRole {
    let port_of = link
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            LinkAttribute::LinkInfo(infos) => infos.iter().find_map(|info| match info {
                LinkInfo::PortKind(kind) => Some(kind),
                _ => None,
            }),
            _ => None,
        });
    match port_of {
        _ if link.header.flags.contains(LinkFlags::Loopback) => LinkRole::Loopback,
        // A VRF's members are routed interfaces like any other.
        None | Some(InfoPortKind::Vrf) => LinkRole::Ordinary,
        Some(InfoPortKind::Bridge) => LinkRole::BridgePort,
        Some(_) => LinkRole::OtherPort,
    }
}

fn kind(link: &LinkMessage) -> Option<&InfoKind> {
    let mut infos = link
        .attributes
        .iter()
        .flat_map(|attribute| match attribute {
            LinkAttribute::LinkInfo(infos) => &infos[..],
            _ => &[],
        });
    infos.find_map(|info| match info {
        LinkInfo::Kind(kind) => Some(kind),
        _ => None,
    })
}

/// A network card is a link without a kind, since only virtual links have one.
fn is_on_card(link: &LinkMessage) -> bool {
    match kind(link) {
        None => !link.header.flags.contains(LinkFlags::Loopback),
        Some(kind) => matches!(
            kind,
            InfoKind::Bond
                | InfoKind::Team
                | InfoKind::Vlan
                | InfoKind::MacVlan
                | InfoKind::IpVlan
                | InfoKind::MacSec
                | InfoKind::Ipoib
                | InfoKind::Dsa
        ),
    }
}

/// The link and range of a route that makes addresses local for every packet. The kernel's own
/// route for one assigned address is left out, and so is 127.0.0.0/8.
fn local_route(route: &RouteMessage) -> Option<(u32, IpNet)> {
    let header = &route.header;
    let always_consulted = [libc::RT_TABLE_LOCAL, libc::RT_TABLE_MAIN].contains(&header.table);
    if header.kind != RouteType::Local || !always_consulted {
        return None;
    }
    let range = destination(route)?;
    let assigned = u8::from(header.protocol) == libc::RTPROT_KERNEL
        && range.prefix_len() == range.max_prefix_len();
    let link = exits(route).next()?;
    (!assigned && !range.addr().is_loopback()).then_some((link, range))
}

fn destination(route: &RouteMessage) -> Option<IpNet> {
    let address = route
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(address)) => {
                Some(IpAddr::from(*address))
            }
            RouteAttribute::Destination(RouteAddress::Inet6(address)) => {
                Some(IpAddr::from(*address))
            }
            _ => None,
        })?;
    IpNet::new(address, route.header.destination_prefix_length).ok()
}

/// `IFA_ADDRESS` is the peer's address wherever `IFA_LOCAL` comes with it.
fn assignment(message: &AddressMessage) -> Option<Assignment> {
    let mut local = None;
    let mut peer = None;
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(address) => local = Some(*address),
            AddressAttribute::Address(address) => peer = Some(*address),
            _ => {}
        }
    }
    let local = local.or(peer)?;
    // IPv6 holds an address once per link, and changes its peer in place.
    let (peer, prefix_length) = match local {
        IpAddr::V4(_) => (peer, message.header.prefix_len),
        IpAddr::V6(_) => (None, 0),
    };
    Some(Assignment {
        local,
        peer,
        prefix_length,
    })
}

fn is_default(route: &RouteMessage) -> bool {
    route.header.destination_prefix_length == 0 && route.header.kind == RouteType::Unicast
}

fn exits(route: &RouteMessage) -> impl Iterator<Item = u32> {
    route
        .attributes
        .iter()
        .flat_map(|attribute| match attribute {
            RouteAttribute::Oif(index) => vec![*index],
            RouteAttribute::MultiPath(hops) => hops.iter().map(|hop| hop.interface_index).collect(),
            _ => Vec::new(),
        })
}
