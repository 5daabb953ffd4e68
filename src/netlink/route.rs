//! Asks the kernel which way a packet would leave by.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::route::{RouteAddress, RouteAttribute};
use netlink_sys::protocols::NETLINK_ROUTE;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};

pub struct Routes(netlink_sys::Socket);

impl Routes {
    pub fn open() -> io::Result<Self> {
        netlink_sys::Socket::new(NETLINK_ROUTE).map(Self)
    }

    /// The link's name, or `None` if there is no route.
    pub fn link_to(&mut self, address: IpAddr) -> io::Result<Option<String>> {
        let index = self.link_index_to(address)?;
        let name = index.and_then(|index| nix::net::if_::if_indextoname(index).ok());
        Ok(name.map(|name| name.to_string_lossy().into_owned()))
    }

    pub fn link_index_to(&mut self, address: IpAddr) -> io::Result<Option<u32>> {
        Ok(link_index(&self.route_to(address)?))
    }

    /// A port of the next hop, or `None` if there is none.
    pub fn gateway_to(&mut self, address: IpAddr, port: u16) -> io::Result<Option<SocketAddr>> {
        let route = self.route_to(address)?;
        let link = link_index(&route).unwrap_or(0);
        Ok(route.iter().find_map(|attribute| match *attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(it)) => Some((it, port).into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(it)) => {
                Some(SocketAddrV6::new(it, port, 0, link).into())
            }
            _ => None,
        }))
    }

    /// Empty if there is no route.
    fn route_to(&mut self, address: IpAddr) -> io::Result<Vec<RouteAttribute>> {
        let length = ipnet::IpNet::from(address).prefix_len();
        let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, length);
        let route = route.map_err(io::Error::other)?.build();
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetRoute(route));
        request.header.flags = NLM_F_REQUEST;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let (bytes, _) = self.0.recv_from_full()?;
        let reply = NetlinkMessage::deserialize(&bytes).map_err(io::Error::other)?;
        Ok(match reply.payload {
            NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewRoute(route)) => route.attributes,
            _ => Vec::new(),
        })
    }
}

fn link_index(route: &[RouteAttribute]) -> Option<u32> {
    route.iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => Some(*index),
        _ => None,
    })
}
