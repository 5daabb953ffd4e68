//! The BPF program that forwards open flows, and its maps. Its source is `bpf/fast_path.c`.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aya::maps::{Array, HashMap, MapData, PerCpuArray, Queue};
use aya_obj::generated::BPF_NOEXIST;
use nix::time::ClockId;

use super::layout::{Totals, Tuple, Way};
use crate::dataplane::bpf::{LoadError, Object, Trailer, TrailingProgram};
use crate::netlink::conntrack::Flow;

const OBJECT: &[u8] = include_bytes!("../../../bpf/fast_path.o");

pub struct Program {
    pub code: TrailingProgram,
    hints: Queue<MapData, Tuple>,
    fit_links: HashMap<MapData, u32, u8>,
    pub epoch: Arc<Epoch>,
    totals: PerCpuArray<MapData, Totals>,
}

/// The program trusts what it has found of routes and neighbours for one epoch.
pub struct Epoch(Mutex<Array<MapData, u32>>);

impl Epoch {
    pub fn raise(&self) {
        let mut epoch = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let next = epoch.get(&0, 0).unwrap_or(0).wrapping_add(1);
        _ = epoch.set(0, next, 0);
    }
}

/// The flows that the program forwards.
pub struct Ways(HashMap<MapData, Tuple, Way>);

impl Program {
    pub fn load() -> Result<(Self, Ways), LoadError> {
        let mut object = Object::new(OBJECT)?;
        let program = Self {
            code: TrailingProgram::load(&mut object, Trailer::FastPath)?,
            hints: object.take_map("hints")?,
            fit_links: object.take_map("fit_links")?,
            epoch: Arc::new(Epoch(Mutex::new(object.take_map(".bss")?))),
            totals: object.take_map("totals")?,
        };
        Ok((program, Ways(object.take_map("ways")?)))
    }

    /// The tuples of some packets that were in no flow of the program's.
    pub fn take_hints(&mut self) -> Vec<Tuple> {
        const QUEUE_LENGTH: usize = 1024;
        let hints = std::iter::from_fn(|| self.hints.pop(0).ok());
        hints.take(QUEUE_LENGTH).collect()
    }

    /// A link for which the map has no room gets its packets the slow way.
    pub fn set_fit(&mut self, link_index: u32, is_fit: bool) {
        _ = match is_fit {
            true => self.fit_links.insert(link_index, 1, 0),
            false => self.fit_links.remove(&link_index),
        };
        self.epoch.raise();
    }

    pub fn totals(&self) -> Totals {
        let mut sum = Totals::default();
        for of_cpu in self.totals.get(&0, 0).iter().flat_map(|it| it.iter()) {
            sum.packets += of_cpu.packets;
            sum.bytes += of_cpu.bytes;
        }
        sum
    }
}

impl Ways {
    /// Inserts both directions or neither, and never replaces another flow's.
    pub fn insert(&mut self, flow: &Flow) -> bool {
        let [forth, back] = Tuple::both_of(flow);
        let [way_forth, way_back] = Way::both_of(flow, monotonic_now());
        if self.0.insert(forth, way_forth, BPF_NOEXIST.into()).is_err() {
            return false;
        }
        let is_whole = self.0.insert(back, way_back, BPF_NOEXIST.into()).is_ok();
        if !is_whole {
            _ = self.0.remove(&forth);
        }
        is_whole
    }

    pub fn remove(&mut self, flow: &Flow) {
        for tuple in Tuple::both_of(flow) {
            _ = self.0.remove(&tuple);
        }
    }

    /// Neither end has closed it, and one of them has sent something lately.
    pub fn is_in_use(&self, flow: &Flow) -> bool {
        let [Ok(forth), Ok(back)] = Tuple::both_of(flow).map(|it| self.0.get(&it, 0)) else {
            return false;
        };
        let (ways, now) = ([forth, back], monotonic_now());
        !ways.iter().any(Way::is_closed) && !ways.iter().all(|it| it.has_lapsed(now))
    }
}

fn monotonic_now() -> Duration {
    (ClockId::CLOCK_MONOTONIC.now()).map_or(Duration::ZERO, Duration::from)
}

#[cfg(test)]
pub mod tests;
