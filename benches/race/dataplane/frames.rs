//! Ready-made frames, sent straight into a node's uplink.

use std::io::IoSlice;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::time::Instant;

use etherparse::PacketBuilder;
use nix::sys::socket::{LinkAddr, MsgFlags, MultiHeaders, sendmmsg};
use socket2::{Domain, Socket, Type};

use crate::rig::{Lab, Netns, Protocol, V4};
use crate::workload::PODS;

/// Few enough that most batches see no interrupt, so that the median sees none.
pub const BATCH: usize = 256;
/// Tells these frames from all others, as the window of a SYN or the length of a datagram.
const SIGNATURE: u16 = 77;

pub struct Wire<'a> {
    socket: Socket,
    from: LinkAddr,
    to: [u8; 6],
    far_end: &'a Netns,
}

impl<'a> Wire<'a> {
    /// The first pod counts the frames that reach it, and drops them at once.
    pub fn new(lab: &'a Lab) -> Self {
        let far_end = &lab.pod(PODS[0]).netns;
        far_end.nft(&format!(
            "add table netdev sink
             delete table netdev sink
             table netdev sink {{
                counter arrived {{}}
                chain ingress {{
                    type filter hook ingress device eth0 priority 0
                    udp length {SIGNATURE} counter name arrived drop
                    tcp window {SIGNATURE} counter name arrived drop
                }}
            }}"
        ));
        let uplink = lab.node().ip(V4).to_string();
        let port = format!("port{}", uplink.rsplit('.').next().unwrap());
        let socket = lab
            .switch
            .run(|| Socket::new(Domain::PACKET, Type::RAW, None));
        Self {
            socket: socket.unwrap(),
            from: lab.switch.link_address(&port),
            to: lab.node().netns.link_address("eth0").addr().unwrap(),
            far_end,
        }
    }

    /// A SYN or a datagram.
    pub fn frame(&self, protocol: Protocol, source: SocketAddrV4, target: SocketAddr) -> Vec<u8> {
        let SocketAddr::V4(target) = target else {
            panic!("the race is run over IPv4");
        };
        let network = PacketBuilder::ethernet2(self.from.addr().unwrap(), self.to).ipv4(
            source.ip().octets(),
            target.ip().octets(),
            64,
        );
        let (from, to, mut frame) = (source.port(), target.port(), Vec::new());
        let payload = [0; SIGNATURE as usize - 8];
        let written = match protocol {
            Protocol::Tcp => (network.tcp(from, to, 1, SIGNATURE).syn()).write(&mut frame, &[]),
            _ => network.udp(from, to).write(&mut frame, &payload),
        };
        written.unwrap();
        frame
    }

    /// The seconds that each frame takes. The node handles it inside the call that sends it.
    pub fn send(&self, frames: &[Vec<u8>]) -> f64 {
        // Where a lane's frames happen to lie in memory would bias it by tens of nanoseconds, so
        // each turn sends from a fresh copy.
        let packed = frames.concat();
        let mut rest = &packed[..];
        let next = |frame: &Vec<u8>| [IoSlice::new(rest.split_off(..frame.len()).unwrap())];
        let slices = Vec::from_iter(frames.iter().map(next));
        let addresses = vec![Some(self.from); frames.len()];
        let mut headers = MultiHeaders::preallocate(frames.len(), None);
        let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
        let began = Instant::now();
        let sent = sendmmsg(socket, &mut headers, &slices, addresses, [], flags);
        let took = began.elapsed();
        assert_eq!(sent.unwrap().count(), frames.len());
        took.as_secs_f64() / frames.len() as f64
    }

    /// How many frames have reached the far end since the last call.
    pub fn take_arrivals(&self) -> usize {
        self.far_end
            .nft_packets("reset counter netdev sink arrived") as usize
    }
}
