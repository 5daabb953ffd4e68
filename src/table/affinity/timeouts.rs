//! The timeouts in use, each of which has a chain.

use std::time::Duration;

use foldhash::HashMap;

use super::Retiming;
use super::rules::{BY_ADDRESS, timeout_chain};
use super::sets::TIMEOUTS;
use crate::table::base::register::{self, TAG};
use crate::table::base::{Edits, Epoch, FIRST_EPOCH, Options, Progress, ReadBack, Store};
use crate::wire::nft::Verdict;

/// Each timeout goes by its value in the register: its seconds, with the tag.
#[derive(Debug, Default)]
pub struct Timeouts {
    /// The epoch in which each chain was made.
    chains: Store<u32, Epoch>,
    /// By sticky port.
    retimings: HashMap<u32, Retiming>,
}

impl Timeouts {
    pub fn read_back(found: &mut ReadBack) -> Self {
        let mut timeouts = Self::default();
        found.each(TIMEOUTS, |found, element| {
            let timeout = register::parse(element.key()).filter(|it| it & TAG == TAG)?;
            let chain = timeout_chain(found.options, timeout & !TAG);
            let name = element.target().filter(|target| *target == chain.name)?;
            found
                .dump
                .chains
                .get(&name)
                .filter(|dump| dump.holds(&chain.rules))?;
            found.dump.chains.remove(&name);
            timeouts
                .chains
                .insert_idle(timeout, FIRST_EPOCH, FIRST_EPOCH);
            Some(())
        });
        timeouts
    }

    pub fn has(&self, timeout: u32) -> bool {
        self.chains.get(&timeout).is_some()
    }

    /// Makes the caller a user of the timeout's chain.
    pub fn acquire(&mut self, timeout: u32, options: Options, edits: &mut Edits) {
        if self.chains.acquire(&timeout) {
            return;
        }
        let chain = timeout_chain(options, timeout & !TAG);
        edits.add_chain(&chain.name, None);
        edits.set_rules(&chain.name, &chain.rules);
        edits
            .add(TIMEOUTS)
            .verdict(&register::key(timeout), Verdict::Goto(&chain.name));
        self.chains.insert(timeout, edits.now);
    }

    /// For a timeout that has another user, or was found in the kernel.
    pub fn share(&mut self, timeout: u32) {
        self.chains.acquire(&timeout);
    }

    pub fn release(&mut self, timeout: u32, now: Epoch) {
        self.chains.release(&timeout, now);
    }

    /// A packet that began before a chain was made would find that chain empty.
    pub fn await_chain(&self, timeout: u32, edits: &Edits) -> Progress {
        match self.chains.get(&timeout) {
            Some(&made) if !edits.is_settled(made) => Progress::Waiting,
            _ => Progress::Done,
        }
    }

    /// Edits that wait for one reading of the pins count as one.
    pub fn note_retiming(&mut self, port: u32, old: u32, new: u32) {
        let duration = |timeout: u32| Duration::from_secs((timeout & !(TAG | BY_ADDRESS)).into());
        let first = Retiming {
            port,
            old: duration(old),
            new: duration(new),
        };
        self.retimings.entry(port).or_insert(first).new = first.new;
    }

    pub fn has_retimings(&self) -> bool {
        !self.retimings.is_empty()
    }

    pub fn take_retimings(&mut self) -> Vec<Retiming> {
        std::mem::take(&mut self.retimings).into_values().collect()
    }

    pub fn has_garbage(&self) -> bool {
        self.chains.has_idle()
    }

    pub fn collect_garbage(&mut self, options: Options, edits: &mut Edits) -> bool {
        let Some((timeout, _)) = self.chains.take_unused(edits) else {
            return false;
        };
        edits.delete(TIMEOUTS, &register::key(timeout));
        edits.delete_chain(&timeout_chain(options, timeout & !TAG).name);
        true
    }
}
