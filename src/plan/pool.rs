//! Turns the backends that are chosen for a port into the lists and tables that the kernel draws from.

use std::borrow::Cow;
use std::sync::Arc;

use super::balance::{self, Resolution};
use super::ports::Target;
use super::selection::Chosen;
use super::{SlotTable, Steering};
use crate::model::{Backend, Pick};

/// What a frontend spreads its connections over.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pool {
    /// Sorted.
    pub backends: Arc<[Backend]>,
    pub table: Option<Arc<SlotTable>>,
}

/// How one Service is balanced on this node.
#[derive(Clone, Copy)]
pub struct Balancer<'a> {
    pub pick: Pick,
    /// `None` if the Service may have no tables.
    pub resolution: Option<Resolution>,
    pub steering: Option<&'a Steering>,
}

/// A pool's table, with the indexes of its backends. Ports that have the same pods share it.
pub struct Shares {
    slots: Option<Vec<Option<u32>>>,
    turns: Vec<u32>,
}

impl Balancer<'_> {
    pub fn shares(self, chosen: &Chosen) -> Shares {
        let mut chosen = Cow::Borrowed(chosen);
        if let Some(steering) = self.steering.filter(|_| self.resolution.is_some()) {
            steering.warm_up(chosen.to_mut());
            if self.pick == Pick::LeastConnections {
                steering.favour_least_loaded(chosen.to_mut());
            }
        }
        let fill = |it| balance::fill(self.pick, it, &chosen.backends, &chosen.weights);
        Shares {
            slots: self.resolution.and_then(fill),
            turns: match self.pick {
                Pick::RoundRobin => balance::turns(&chosen.weights),
                _ => Vec::new(),
            },
        }
    }

    pub fn pool(self, chosen: &Chosen, shares: &Shares, target: &Target) -> Pool {
        let backends = on_target(&chosen.backends, target);
        let backend = |index: u32| backends[index as usize];
        let has_table = shares.slots.is_some() || !shares.turns.is_empty();
        let table = has_table.then(|| SlotTable {
            pick: self.pick,
            slots: (shares.slots.iter().flatten())
                .map(|slot| slot.map(backend))
                .collect(),
            turns: shares.turns.iter().copied().map(backend).collect(),
        });
        Pool {
            table: table.map(Arc::new),
            backends,
        }
    }

    /// The pool without its ejected backends, if it has any.
    pub fn healthy_part(self, chosen: &Chosen, whole: &Pool, target: &Target) -> Option<Pool> {
        let left_out = self.steering?.left_out(&whole.backends);
        let healthy = (!left_out.is_empty()).then(|| chosen.without(&left_out))?;
        Some(self.pool(&healthy, &self.shares(&healthy), target))
    }
}

/// Puts the target's port numbers in place of their indexes, which keeps the order.
pub fn on_target(backends: &[Backend], target: &Target) -> Arc<[Backend]> {
    let numbered = |backend: &Backend| Backend {
        address: backend.address,
        port: target.numbers[usize::from(backend.port)],
    };
    backends.iter().map(numbered).collect()
}
