//! A packet that the kernel has told us of.

use std::net::IpAddr;

use etherparse::LaxIpSlice;

use crate::model::{FrontendKey, Protocol, Span};
use crate::netlink::log::LoggedPacket;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sighting {
    pub source: IpAddr,
    /// BPF does not tell it.
    pub source_port: Option<u16>,
    /// A sender can push its ports out of what is copied, but cannot hide its address that way.
    pub dialled: Option<FrontendKey>,
    pub way: Way,
}

/// How a packet came.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// By the link that has this index.
    Link(u32),
    FromTheNode,
    DroppedByBpf,
}

impl Sighting {
    /// Enough bytes to reach the ports behind any ordinary chain of extension headers.
    pub const HEAD: u32 = 512;

    pub fn of_packet(logged: LoggedPacket) -> Option<Self> {
        let (packet, _) = LaxIpSlice::from_slice(logged.head).ok()?;
        // TCP, UDP and SCTP all begin with the two ports.
        let ports = packet.payload().payload.first_chunk();
        let ports = ports.map(|&[a, b, c, d]| [[a, b], [c, d]].map(u16::from_be_bytes));
        let protocol = Protocol::from_number(packet.payload_ip_number().0);
        Some(Self {
            source: packet.source_addr(),
            source_port: ports.map(|[source, _]| source),
            dialled: ports
                .zip(protocol)
                .map(|([_, port], protocol)| FrontendKey {
                    address: packet.destination_addr(),
                    protocol,
                    port,
                    span: Span::Declared,
                }),
            way: logged.input_link.map_or(Way::FromTheNode, Way::Link),
        })
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    #[test]
    fn a_packet_cut_short_gives_as_much_as_it_holds() {
        let mut packet = Vec::new();
        PacketBuilder::ipv4([192, 0, 2, 7], [203, 0, 113, 1], 64)
            .udp(4000, 53)
            .write(&mut packet, &[0; 100])
            .unwrap();
        let read = |length| {
            let head = &packet[..length];
            let it = Sighting::of_packet(LoggedPacket {
                head,
                input_link: None,
                prefix: "",
            })?;
            let dialled = it.dialled.map(|it| it.to_string());
            Some((it.source.to_string(), it.source_port, dialled))
        };
        let source = || "192.0.2.7".to_owned();
        let dialled = Some("203.0.113.1:53/UDP".into());
        assert_eq!(read(24), Some((source(), Some(4000), dialled)));
        assert_eq!(read(23), Some((source(), None, None)));
        assert_eq!(read(19), None);
    }
}
