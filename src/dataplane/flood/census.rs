//! Tells BPF which sources conntrack knows, so that it leaves their SYNs to nftables.
//!
//! A SYN may reuse the port of an earlier connection, whose entry gives way only if it sees that
//! SYN. Otherwise the ACK that returns the cookie would be taken for a stray of the old connection.

use std::net::IpAddr;
use std::sync::mpsc;
use std::time::Duration;

use aya::maps::{Array, MapData};

use crate::dataplane::bpf::plain_data;
use crate::netlink::conntrack::{Conntrack, Selection};

/// The program remembers by itself whoever has returned a cookie, for over twice this long.
const PERIOD: Duration = Duration::from_secs(60);
const SLOT_BITS: u32 = 20;

/// `struct census`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Census {
    sources: [u8; 1 << SLOT_BITS >> 3],
    /// Last, so that it is written last.
    number: u32,
}

plain_data!(Census: (1 << SLOT_BITS >> 3) + 4);

/// A handle on the thread, which ends when this is dropped.
pub struct CensusTaker {
    /// `None` lets it rest.
    orders: mpsc::Sender<Option<u32>>,
    ordered: u32,
}

impl CensusTaker {
    pub fn start(mut map: Array<MapData, Census>) -> std::io::Result<Self> {
        let (orders, inbox) = mpsc::channel();
        let run = move || {
            let mut wanted = None;
            loop {
                match inbox.recv_timeout(PERIOD) {
                    Ok(order) => wanted = inbox.try_iter().last().unwrap_or(order),
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                }
                if let Some(number) = wanted {
                    _ = map.set(0, take(number), 0);
                }
            }
        };
        std::thread::Builder::new()
            .name("census".into())
            .spawn(run)?;
        Ok(Self { orders, ordered: 0 })
    }

    /// The number of the census that the next [`Self::order`] brings.
    pub fn next_number(&self) -> u32 {
        self.ordered + 1
    }

    /// It is then repeated until [`Self::rest`].
    pub fn order(&mut self) {
        self.ordered += 1;
        _ = self.orders.send(Some(self.ordered));
    }

    pub fn rest(&self) {
        _ = self.orders.send(None);
    }
}

/// One that fails has the number zero, under which the program answers nothing.
fn take(number: u32) -> Census {
    let mut sources = [0; _];
    let walked = Conntrack::open().and_then(|mut conntrack| {
        conntrack.walk(None, Selection::Translated, |flow| {
            if let Some(slot) = flow.map(|flow| slot_of(flow.client.ip())) {
                sources[slot / 8] |= 1 << (slot % 8);
            }
            true
        })
    });
    let number = walked.map_or(0, |()| number);
    Census { sources, number }
}

/// `hash_of` in the program.
fn slot_of(source: IpAddr) -> usize {
    let word = |bytes: &[u8; 4]| u32::from_ne_bytes(*bytes);
    let folded = match source {
        IpAddr::V4(it) => word(&it.octets()),
        IpAddr::V6(it) => (it.octets().as_chunks().0.iter()).fold(0, |all, it| all ^ word(it)),
    };
    (folded.wrapping_mul(0x9e37_79b1) >> (32 - SLOT_BITS)) as usize
}
