//! Floods against node-1, as frames sent straight into its uplink.
//!
//! They come from [`NETWORKS`], whose hosts answer nothing. The pods let them time out: they answer
//! a SYN and keep no record of it, and drop all else. So a flood costs only the node.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TcpOptionElement, TransportSlice};
use nix::errno::Errno;
use nix::sys::socket::{LinkAddr, MsgFlags, bind, sendto};
use socket2::{Domain, Socket, Type};

use super::{Family, Lab, eventually, stretched};

pub const NETWORKS: [&str; 2] = ["100.64.0.0/10", "2001:db8:f000::/36"];
/// How many sources abandon their handshakes.
pub const ABANDONERS: u32 = 8;
/// Tells a flood's packets from all others, as the window of a segment or the length of a datagram.
const SIGNATURE: u16 = 77;
const BATCH: u32 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum FloodKind {
    ForgedSyns,
    BareAcks,
    ScatteredUdp,
    AbandonedHandshakes,
}

impl FloodKind {
    pub const ALL: [Self; 4] = [
        Self::ForgedSyns,
        Self::BareAcks,
        Self::ScatteredUdp,
        Self::AbandonedHandshakes,
    ];

    pub fn in_words(self) -> &'static str {
        match self {
            Self::ForgedSyns => "forged SYNs",
            Self::BareAcks => "bare ACKs",
            Self::ScatteredUdp => "UDP from scattered sources",
            Self::AbandonedHandshakes => "abandoned handshakes",
        }
    }
}

/// Host `number` of [`NETWORKS`]. In IPv6 each has a /64 of its own.
pub fn flooder(family: Family, number: u32) -> IpAddr {
    let number = number % (1 << 22);
    family.pick(
        Ipv4Addr::from_bits(0x6440_0000 + number).into(),
        Ipv6Addr::from_bits((0x2001_0db8_f000_0000 + u128::from(number)) << 64 | 1).into(),
    )
}

/// Sends one kind of flood to one frontend. No two of its flows are alike.
pub struct Attacker {
    kind: FloodKind,
    target: SocketAddr,
    sender: Socket,
    /// Hears the SYN-ACKs, where they are needed.
    listener: Option<Socket>,
    port: LinkAddr,
    router: [u8; 6],
    node: [u8; 6],
    begun: u32,
}

impl Lab {
    pub fn attacker(&self, kind: FloodKind, target: SocketAddr) -> Attacker {
        self.prepare_for_floods();
        let port = self.switch.link_address("port11");
        let open = |protocol| {
            self.switch
                .run(|| Socket::new(Domain::PACKET, Type::RAW, protocol))
        };
        let listener = (kind == FloodKind::AbandonedHandshakes).then(|| {
            let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
            let listener = open(Some(every_protocol.into())).unwrap();
            bind(listener.as_raw_fd(), &port).unwrap();
            listener.set_nonblocking(true).unwrap();
            listener
        });
        Attacker {
            kind,
            target,
            sender: open(None).unwrap(),
            listener,
            port,
            router: self.outside.link_address("eth0").addr().unwrap(),
            node: self.node().netns.link_address("eth0").addr().unwrap(),
            begun: 0,
        }
    }

    fn prepare_for_floods(&self) {
        let sink = |rules: String| {
            format!(
                "add table netdev flood
                 delete table netdev flood
                 table netdev flood {{
                    chain ingress {{
                        type filter hook ingress device eth0 priority 0
                        {rules}
                    }}
                }}"
            )
        };
        let [v4, v6] = NETWORKS;
        (self.outside).nft(&sink(format!("ip daddr {v4} drop; ip6 daddr {v6} drop")));
        for pod in self.nodes.iter().flat_map(|node| &node.pods) {
            pod.netns.sysctl("ipv4/tcp_syncookies", "2");
            pod.netns.nft(&sink(format!(
                "udp length {SIGNATURE} drop; tcp window {SIGNATURE} tcp flags ack drop"
            )));
        }
    }
}

impl Attacker {
    /// Begins so many more flows, as fast as it can.
    pub fn send(&mut self, flows: u32) {
        for _ in 0..flows {
            let (host, port) = match self.kind {
                FloodKind::AbandonedHandshakes => {
                    (self.begun % ABANDONERS, self.begun / ABANDONERS)
                }
                _ => (self.begun, self.begun),
            };
            let host = flooder(Family::of(self.target.ip()), host);
            self.send_from(SocketAddr::new(host, 1024 + (port % 64_000) as u16));
            self.begun += 1;
        }
    }

    /// Begins one flow.
    pub fn send_from(&self, source: SocketAddr) {
        self.transmit(&self.first_frame(source));
        let mut frame = [0; 256];
        while let Some(Ok(length)) = self.listener.as_ref().map(|mut it| it.read(&mut frame)) {
            if let Some((source, sequence)) = self.syn_ack(&frame[..length]) {
                self.transmit(&self.frame(source, Some(sequence.wrapping_add(1))));
            }
        }
    }

    fn first_frame(&self, source: SocketAddr) -> Vec<u8> {
        self.frame(source, (self.kind == FloodKind::BareAcks).then_some(1))
    }

    /// Goes on in the background at so many flows a second, or as many as it can, until dropped.
    pub fn start(mut self, rate: u32) -> Flood {
        let (sent, stop) = (Arc::<AtomicU32>::default(), Arc::<AtomicBool>::default());
        let thread = std::thread::spawn({
            let (sent, stop) = (sent.clone(), stop.clone());
            let (began, limit) = (Instant::now(), stretched(Duration::from_secs(120)));
            move || {
                while !stop.load(Ordering::Relaxed) && began.elapsed() < limit {
                    let flows = BATCH.min(rate.div_ceil(100));
                    self.send(flows);
                    let total = sent.fetch_add(flows, Ordering::Relaxed) + flows;
                    let due = Duration::from_secs(total.into()) / rate;
                    std::thread::sleep(due.saturating_sub(began.elapsed()));
                }
                self
            }
        });
        let thread = Some(thread);
        Flood { sent, stop, thread }
    }

    /// Without an acknowledgement, a segment is a SYN.
    fn frame(&self, source: SocketAddr, acknowledgement: Option<u32>) -> Vec<u8> {
        let link = PacketBuilder::ethernet2(self.router, self.node);
        let network = match (source.ip(), self.target.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
            _ => panic!("the families differ"),
        };
        let (from, to, mut frame) = (source.port(), self.target.port(), Vec::with_capacity(160));
        let written = match (self.kind, acknowledgement) {
            (FloodKind::ScatteredUdp, _) => {
                (network.udp(from, to)).write(&mut frame, &[0; SIGNATURE as usize - 8])
            }
            (_, Some(number)) => {
                (network.tcp(from, to, 2, SIGNATURE).ack(number)).write(&mut frame, &[])
            }
            (_, None) => {
                let syn = network.tcp(from, to, 1, SIGNATURE).syn();
                let syn = syn.options(&[TcpOptionElement::MaximumSegmentSize(1440)]);
                syn.unwrap().write(&mut frame, &[])
            }
        };
        written.unwrap();
        frame
    }

    fn transmit(&self, frame: &[u8]) {
        match sendto(
            self.sender.as_raw_fd(),
            frame,
            &self.port,
            MsgFlags::empty(),
        ) {
            // The node's queue is full, if it has one.
            Ok(_) | Err(Errno::ENOBUFS) => {}
            Err(error) => panic!("cannot send a frame: {error}"),
        }
    }

    /// To whom the frame is addressed and its sequence number, if it answers one of our SYNs.
    fn syn_ack(&self, frame: &[u8]) -> Option<(SocketAddr, u32)> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let TransportSlice::Tcp(segment) = packet.transport? else {
            return None;
        };
        let client: IpAddr = match packet.net? {
            NetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
            NetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
            NetSlice::Arp(_) => return None,
        };
        let client = SocketAddr::new(client, segment.destination_port());
        (segment.syn() && segment.ack() && segment.acknowledgment_number() == 2)
            .then(|| (client, segment.sequence_number()))
    }
}

pub struct Flood {
    sent: Arc<AtomicU32>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Attacker>>,
}

impl Flood {
    /// How many flows it has begun.
    pub fn sent(&self) -> u32 {
        self.sent.load(Ordering::Relaxed)
    }

    pub fn finish(mut self) -> Attacker {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }

    #[track_caller]
    pub fn wait_for_more(&self, flows: u32) {
        let goal = self.sent() + flows;
        eventually("the flood to go on", || self.sent() >= goal);
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        _ = self.thread.take().map(JoinHandle::join);
    }
}
