//! The tables through which weights and hashing choose a backend.

mod hashed;
mod jhash;
#[cfg(test)]
mod tests;
mod turns;
mod weighted;

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;

pub use self::jhash::{HASH_SEED, jhash};
use crate::model::{Backend, FrontendKey, Pick, scramble};

const LONGEST_TABLE: usize = 1 << 16;

/// The kernel picks one slot. An empty slot leaves the choice to an even draw over all backends.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SlotTable {
    pub pick: Pick,
    /// The length is a power of two from 2 to 65,536, or zero beside `turns`.
    pub slots: Box<[Option<Backend>]>,
    /// One round of round robin. The slots then serve only where no turn can be taken, as under
    /// SYN cookies.
    pub turns: Box<[Backend]>,
}

impl SlotTable {
    pub fn without_turns(&self) -> Self {
        Self {
            pick: self.pick,
            slots: self.slots.clone(),
            turns: Box::default(),
        }
    }

    /// The backend that the kernel's hash gives a connection. `None` for a random pick.
    pub fn backend_for(&self, source: SocketAddr, to: FrontendKey) -> Option<Backend> {
        let mut key = octets(source.ip());
        match self.pick {
            Pick::Random | Pick::RoundRobin | Pick::LeastConnections => return None,
            Pick::SourceHash => {}
            Pick::FlowHash => {
                // Each field fills whole 32-bit registers. `nft` has too few of them for two IPv6
                // addresses, so only the end of the destination counts.
                let destination = octets(to.address);
                key.extend(&destination[destination.len() - 4..]);
                key.extend([to.protocol.number(), 0, 0, 0]);
                for port in [source.port(), to.port] {
                    key.extend(port.to_be_bytes().into_iter().chain([0, 0]));
                }
            }
        }
        let hash = u64::from(jhash(&key, HASH_SEED));
        self.slots[((hash * self.slots.len() as u64) >> 32) as usize]
    }

    /// The part of all new connections that each of `backends` gets.
    pub fn shares(&self, backends: &[Backend]) -> Vec<f64> {
        let mut counts = HashMap::<Option<Backend>, f64>::default();
        let turns = Vec::from_iter(self.turns.iter().copied().map(Some));
        let slots = if turns.is_empty() {
            &self.slots[..]
        } else {
            &turns
        };
        for &slot in slots {
            *counts.entry(slot).or_default() += 1.0;
        }
        let count = |slot| counts.get(&slot).copied().unwrap_or(0.0);
        let drawn = count(None) / backends.len() as f64;
        let share = |&backend| (count(Some(backend)) + drawn) / slots.len() as f64;
        backends.iter().map(share).collect()
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// How long a table is, for a given number of backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    /// Just enough slots for the right shares. Many hashed clients move when the length changes.
    Coarse,
    /// Enough that few hashed clients move. A change of length would move half of them, so small
    /// Services get the length that 512 backends need.
    Fine,
}

impl Resolution {
    pub fn length(self, backends: usize, weighted: bool) -> usize {
        match self {
            _ if backends < 2 => 0,
            Self::Fine if backends <= 512 => 1 << 14,
            Self::Fine => LONGEST_TABLE,
            Self::Coarse => {
                let shortest = if weighted { 256 } else { 64 };
                let wanted = backends.min(LONGEST_TABLE) * 16;
                wanted.next_power_of_two().clamp(shortest, LONGEST_TABLE)
            }
        }
    }
}

/// Gives each slot the index of its backend, or returns `None` where an even draw does as well.
/// `backends` is sorted, and each has a weight above zero.
pub fn fill(
    pick: Pick,
    resolution: Resolution,
    backends: &[Backend],
    weights: &[u64],
) -> Option<Vec<Option<u32>>> {
    let weighted = weights.iter().any(|&weight| weight != weights[0]);
    let length = resolution.length(backends.len(), weighted);
    if length == 0 {
        return None;
    }
    if !pick.is_hash() {
        return weighted.then(|| weighted::fill(weights, length));
    }
    let keyed = Vec::from_iter(keys(backends).zip(weights.iter().copied()));
    Some(hashed::fill(&keyed, length).into_iter().map(Some).collect())
}

/// Gives each turn of a round the index of its backend. One backend needs no turns.
pub fn turns(weights: &[u64]) -> Vec<u32> {
    match weights.len() {
        0 | 1 => Vec::new(),
        backends => turns::fill(weights, longest_round(backends)),
    }
}

/// Of unequal weights. Rounding can add a turn for each backend.
pub fn longest_round(backends: usize) -> usize {
    Resolution::Coarse.length(backends, true)
}

/// A key leaves out the port, so that a client gets the same pod on every port of a Service.
fn keys(backends: &[Backend]) -> impl Iterator<Item = u64> {
    let by_address = backends.chunk_by(|a, b| a.address == b.address);
    by_address.flat_map(|same| {
        let bits = match same[0].address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let key = scramble(scramble((bits >> 64) as u64) ^ bits as u64);
        (0..same.len() as u64).map(move |repeat| scramble(key ^ repeat))
    })
}
