//! A flow as `bpf/fast_path.c` holds it.

use std::net::SocketAddr;
use std::time::Duration;

use crate::dataplane::bpf::{address, address_bytes, family_number, plain_data};
use crate::model::{Family, Protocol};
use crate::netlink::conntrack::Flow;

/// Each direction of a flow sends one packet the slow way in this time.
pub const SLOW_PERIOD: Duration = Duration::from_secs(4);
/// The program stops forwarding a flow whose slow packet is overdue by this much.
pub const LAPSE: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Tuple {
    /// The source's, and then the destination's.
    addresses: [[u8; 16]; 2],
    ports: [[u8; 2]; 2],
    protocol: u8,
    family: u8,
    padding: u16,
}

/// One direction of a flow.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Way {
    becomes: Tuple,
    /// In nanoseconds of the monotonic clock.
    slow_due: u64,
    address_change: u16,
    port_change: u16,
    /// The program fills this in.
    hop: [u32; 7],
    is_closed: u64,
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Totals {
    pub packets: u64,
    pub bytes: u64,
}

plain_data!(Tuple: 40, Way: 88, Totals: 16);

impl Tuple {
    fn new(protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Self {
        Self {
            addresses: [from, to].map(|it| address_bytes(it.ip())),
            ports: [from, to].map(|it| it.port().to_be_bytes()),
            protocol: protocol.number(),
            family: family_number(Family::of(from.ip())),
            padding: 0,
        }
    }

    /// Those of the client's packets and of the server's, as they arrive.
    pub fn both_of(flow: &Flow) -> [Self; 2] {
        [(flow.client, flow.dialled), (flow.server, flow.seen_as)]
            .map(|(from, to)| Self::new(flow.protocol, from, to))
    }

    /// The protocol, source and destination.
    pub fn parts(self) -> Option<(Protocol, SocketAddr, SocketAddr)> {
        let end = |it: usize| {
            let ip = address(self.addresses[it], self.family.into());
            SocketAddr::new(ip, u16::from_be_bytes(self.ports[it]))
        };
        Some((Protocol::from_number(self.protocol)?, end(0), end(1)))
    }

    fn reversed(mut self) -> Self {
        self.addresses.reverse();
        self.ports.reverse();
        self
    }
}

impl Way {
    /// In the order of [`Tuple::both_of`]. `now` is the time of the monotonic clock.
    pub fn both_of(flow: &Flow, now: Duration) -> [Self; 2] {
        let [forth, back] = Tuple::both_of(flow);
        [(forth, back.reversed()), (back, forth.reversed())].map(|(was, becomes)| Self {
            becomes,
            slow_due: now.as_nanos() as u64,
            hop: [0; 7],
            address_change: change(
                was.addresses.as_flattened(),
                becomes.addresses.as_flattened(),
            ),
            port_change: change(was.ports.as_flattened(), becomes.ports.as_flattened()),
            is_closed: 0,
        })
    }

    /// As if the program had found that packets of any length come and go by loopback.
    #[cfg(test)]
    pub fn with_hop_by_loopback(mut self) -> Self {
        self.hop = [0, 1, 1, u16::MAX.into(), 0, 0, 0];
        self
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed != 0
    }

    pub fn has_lapsed(&self, now: Duration) -> bool {
        now > Duration::from_nanos(self.slow_due) + LAPSE
    }
}

/// What a one's complement sum gains when `old` is replaced with `new` (RFC 1624).
fn change(old: &[u8], new: &[u8]) -> u16 {
    let word = |bytes: &[u8; 2]| u16::from_ne_bytes(*bytes);
    let lost = old.as_chunks().0.iter().map(|it| !word(it));
    let gained = new.as_chunks().0.iter().map(word);
    lost.chain(gained).fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}
