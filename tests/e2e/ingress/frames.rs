//! Frames that no ordinary socket sends, and witnesses of how far they get.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use etherparse::{
    EtherType, IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, PacketBuilder,
    TcpHeader,
};
use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
use socket2::{Domain, Socket, Type};

use super::Kind;
use crate::rig::*;

/// The length of each fragment but the last.
const FRAGMENT: usize = 64;

pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shape {
    Plain,
    Syn,
    Options,
    Fragments,
    LastFragmentFirst,
    /// IPv6 fragments of a packet that begins with destination options.
    FragmentedOptions,
    Tagged(u16),
    ForAnotherHost,
    With(Traits),
}

#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub struct Traits {
    /// Without them the packet is UDP.
    pub tcp_flags: Option<u8>,
    /// Words of IPv4 options, or IPv6 headers of destination options.
    pub options: u8,
    /// An unfragmented IPv6 packet begins with this header.
    pub hop_by_hop: bool,
    pub fragmented: bool,
    pub last_fragment_first: bool,
    pub tag: Option<u16>,
    pub for_another_host: bool,
}

impl Shape {
    pub fn traits(self) -> Traits {
        let mut traits = Traits::default();
        match self {
            Self::Plain => {}
            Self::Syn => traits.tcp_flags = Some(SYN),
            Self::Options => (traits.options, traits.hop_by_hop) = (1, true),
            Self::Fragments => traits.fragmented = true,
            Self::LastFragmentFirst => {
                (traits.fragmented, traits.last_fragment_first) = (true, true)
            }
            Self::FragmentedOptions => (traits.fragmented, traits.options) = (true, 1),
            Self::Tagged(id) => traits.tag = Some(id),
            Self::ForAnotherHost => traits.for_another_host = true,
            Self::With(all) => traits = all,
        }
        traits
    }
}

/// Its source port tells it apart. Its payload is the number 80 over and over, so that a later
/// fragment looks like a packet for port 80.
#[derive(Debug, Clone, Copy)]
pub struct Packet {
    pub source: SocketAddr,
    pub target: SocketAddr,
    pub shape: Shape,
}

impl Packet {
    fn segment(&self) -> (IpNumber, Vec<u8>) {
        let (builder, header) = match (self.source.ip(), self.target.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => (
                PacketBuilder::ipv4(from.octets(), to.octets(), 64),
                Ipv4Header::MIN_LEN,
            ),
            (IpAddr::V6(from), IpAddr::V6(to)) => (
                PacketBuilder::ipv6(from.octets(), to.octets(), 64),
                Ipv6Header::LEN,
            ),
            _ => panic!("the families differ"),
        };
        let (from, to, mut bytes) = (self.source.port(), self.target.port(), Vec::new());
        let (traits, payload) = (self.shape.traits(), 80_u16.to_be_bytes().repeat(FRAGMENT));
        let protocol = if let Some(flags) = traits.tcp_flags {
            let mut tcp = TcpHeader::new(from, to, 1, 1024);
            [tcp.syn, tcp.rst, tcp.ack] = [SYN, RST, ACK].map(|flag| flags & flag != 0);
            let payload = if traits.fragmented { &payload[..] } else { &[] };
            builder.tcp_header(tcp).write(&mut bytes, payload).unwrap();
            IpNumber::TCP
        } else {
            builder.udp(from, to).write(&mut bytes, &payload).unwrap();
            IpNumber::UDP
        };
        (protocol, bytes.split_off(header))
    }

    fn ip_packets(&self) -> Vec<Vec<u8>> {
        let (mut protocol, mut body) = self.segment();
        let traits = self.shape.traits();
        let hop_by_hop = traits.hop_by_hop && !traits.fragmented;
        let extensions =
            std::iter::repeat_n(IpNumber::IPV6_DESTINATION_OPTIONS, traits.options.into())
                .chain(hop_by_hop.then_some(IpNumber::IPV6_HEADER_HOP_BY_HOP));
        for extension in extensions.filter(|_| self.source.is_ipv6()) {
            let padding_only = [protocol.0, 0, 1, 4, 0, 0, 0, 0];
            (protocol, body) = (extension, [&padding_only, &body[..]].concat());
        }
        let fragments = body.chunks(FRAGMENT).enumerate().map(|(number, piece)| {
            let offset = number * FRAGMENT;
            self.wrap(
                protocol,
                piece,
                Some((offset, offset + FRAGMENT < body.len())),
            )
        });
        match (traits.fragmented, traits.last_fragment_first) {
            (true, false) => fragments.collect(),
            (true, true) => fragments.rev().collect(),
            (false, _) => vec![self.wrap(protocol, &body, None)],
        }
    }

    /// A fragment has an offset, and says whether more follow.
    fn wrap(&self, protocol: IpNumber, body: &[u8], fragment: Option<(usize, bool)>) -> Vec<u8> {
        let (offset, more) = fragment.unwrap_or_default();
        let (offset, id) = (
            IpFragOffset::try_new(offset as u16 / 8).unwrap(),
            self.source.port(),
        );
        match (self.source.ip(), self.target.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut header =
                    Ipv4Header::new(0, 64, protocol, from.octets(), to.octets()).unwrap();
                let no_operations = [1_u8; 4].repeat(self.shape.traits().options.into());
                header.options = no_operations[..].try_into().unwrap();
                (header.fragment_offset, header.more_fragments) = (offset, more);
                (header.identification, header.dont_fragment) = (id, false);
                header.set_payload_len(body.len()).unwrap();
                header.header_checksum = header.calc_header_checksum();
                [&header.to_bytes()[..], body].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let split = Ipv6FragmentHeader::new(protocol, offset, more, id.into()).to_bytes();
                let (next_header, split) = match fragment {
                    Some(_) => (IpNumber::IPV6_FRAGMENTATION_HEADER, &split[..]),
                    None => (protocol, &[][..]),
                };
                let header = Ipv6Header {
                    payload_length: (split.len() + body.len()) as u16,
                    next_header,
                    hop_limit: 64,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                [&header.to_bytes()[..], split, body].concat()
            }
            _ => panic!("the families differ"),
        }
    }
}

/// Sends frames from one interface to another's hardware address.
pub struct Wire {
    socket: Socket,
    from: LinkAddr,
    to: [u8; 6],
}

impl Wire {
    pub fn new((sender, from): (&Netns, &str), (receiver, to): (&Netns, &str)) -> Self {
        let socket = sender.run(|| Socket::new(Domain::PACKET, Type::RAW, None));
        Self {
            socket: socket.unwrap(),
            from: sender.link_address(from),
            to: receiver.link_address(to).addr().unwrap(),
        }
    }

    /// From outside to node-1's `eth0`.
    pub fn to_node(lab: &Lab) -> Self {
        Self::new((&lab.outside, "eth0"), (&lab.node().netns, "eth0"))
    }

    pub fn send(&self, packet: &Packet) {
        let traits = packet.shape.traits();
        let to = match traits.for_another_host {
            true => [2, 0, 0, 0, 0, 99],
            false => self.to,
        };
        let tag = traits.tag.map(|id| {
            [EtherType::VLAN_TAGGED_FRAME.0, id]
                .map(u16::to_be_bytes)
                .concat()
        });
        let tag = tag.unwrap_or_default();
        let kind = Family::of(packet.source.ip()).pick(EtherType::IPV4, EtherType::IPV6);
        let from = self.from.addr().unwrap();
        for body in packet.ip_packets() {
            let frame = [&to[..], &from, &tag, &kind.0.to_be_bytes(), &body].concat();
            sendto(
                self.socket.as_raw_fd(),
                &frame,
                &self.from,
                MsgFlags::empty(),
            )
            .unwrap();
        }
    }
}

/// Notes the source port of each TCP and UDP packet that reaches a hook.
pub struct Witness {
    netns: Netns,
    table: String,
}

impl Witness {
    /// Just past BPF, ahead of the IP stack.
    pub fn past_bpf(netns: &Netns, device: &str) -> Self {
        Self::at_ingress(netns, device, -100)
    }

    /// Past every kind of early drop, and ahead of conntrack.
    pub fn past_the_early_drop(netns: &Netns) -> Self {
        Self::new(netns, "inet late-witness", "prerouting priority -250")
    }

    /// The first that a frame meets after this kind of early drop.
    pub fn past(kind: Option<Kind>, netns: &Netns) -> Self {
        match kind {
            Some(Kind::Nftables) => Self::past_the_early_drop(netns),
            _ => Self::past_bpf(netns, "eth0"),
        }
    }

    pub fn at_ingress(netns: &Netns, device: &str, priority: i32) -> Self {
        let hook = format!("ingress device {device} priority {priority}");
        Self::new(netns, &format!("netdev witness-{device}"), &hook)
    }

    /// First in the IP stack, whatever the interface.
    pub fn on_arrival(netns: &Netns) -> Self {
        Self::new(netns, "inet witness", "prerouting priority -500")
    }

    fn new(netns: &Netns, table: &str, hook: &str) -> Self {
        netns.nft(&format!(
            "table {table} {{
                set ports {{ type inet_service; flags dynamic; size 65535; }}
                chain note {{
                    type filter hook {hook}
                    meta l4proto {{ tcp, udp }} add @ports {{ th sport }}
                }}
            }}"
        ));
        let (netns, table) = (netns.clone(), table.to_owned());
        Self { netns, table }
    }

    pub fn ports(&self) -> BTreeSet<u16> {
        let listing = self.netns.nft(&format!("list set {} ports", self.table));
        let elements = listing.split_once("elements").unwrap_or_default().1;
        let numbers = elements.split(|c: char| !c.is_ascii_digit());
        numbers.filter_map(|number| number.parse().ok()).collect()
    }
}
