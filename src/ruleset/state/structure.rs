//! The table itself, its fixed sets and its shared chains. Only what differs is written.

use std::collections::BTreeMap;
use std::sync::Arc;

use compact_str::CompactString;

use super::Ruleset;
use crate::model::PerFamily;
use crate::ruleset::edits::finish;
use crate::ruleset::filter::set_name;
use crate::ruleset::layout::{Chain, NodeSet, NodeSetNames, shared_chains};
use crate::ruleset::{Edits, NodeView, Progress, Set};
use crate::wire::nft::ChainDump;

#[derive(Debug)]
pub enum HeldChain {
    Found(ChainDump),
    Written(Chain),
}

#[derive(Debug, Default)]
pub struct Structure {
    /// The table is missing, dormant, or not yet ours.
    pub needs_table: bool,
    pub missing_sets: Vec<Set>,
    /// Interval sets that no rule uses, and whose filling may have been cut short.
    pub partial_sets: Vec<String>,
    pub foreign_sets: Vec<String>,
    /// All but those of fences and timeouts, and the early drop's hook.
    pub chains: BTreeMap<CompactString, HeldChain>,
    /// The interval sets that the shared chains use.
    node_sets: Vec<CompactString>,
    /// How the node has changed, until its rules are being written.
    node: Option<NodeView>,
    next: Option<Rewrite>,
    is_complete: bool,
}

#[derive(Debug)]
struct Rewrite {
    chains: Vec<Chain>,
    node_sets: Vec<CompactString>,
}

impl Ruleset {
    pub fn set_node(&mut self, node: NodeView) {
        self.structure.node = Some(node);
    }

    /// Services can be written once the structure has been, though the node may have changed since.
    pub fn has_structure(&self) -> bool {
        self.structure.is_complete
    }

    pub fn has_stale_structure(&self) -> bool {
        self.structure.node.is_some() || self.structure.next.is_some()
    }

    pub fn write_structure(&mut self, edits: &mut Edits) -> Progress {
        if !self.structure.is_complete {
            finish!(self.prepare_table(edits));
        }
        while let Some(next) = self.structure.next.take().or_else(|| self.plan_rewrite()) {
            let progress = self.rewrite(&next, edits);
            if progress != Progress::Done {
                self.structure.next = Some(next);
                return progress;
            }
            for name in std::mem::replace(&mut self.structure.node_sets, next.node_sets) {
                self.range_sets.release(&name, self.now);
            }
            self.structure.is_complete = true;
            edits.keep_order();
        }
        Progress::Done
    }

    fn prepare_table(&mut self, edits: &mut Edits) -> Progress {
        // Waking a dormant table cannot share a transaction with changes to its base chains.
        if std::mem::take(&mut self.structure.needs_table) {
            let flags = self.options.table_flags();
            edits.structure(|batch, table| batch.add_table_with(table, flags));
            return Progress::OutOfRoom;
        }
        for set in std::mem::take(&mut self.structure.missing_sets) {
            edits.structure(|batch, table| set.declare(batch, table));
        }
        finish!(self.empty_trash(edits));
        finish!(delete_sets(&mut self.structure.partial_sets, edits));
        edits.keep_order();
        Progress::Done
    }

    fn plan_rewrite(&mut self) -> Option<Rewrite> {
        let node = self.structure.node.take()?;
        let mut node_sets = Vec::new();
        let names: NodeSetNames = PerFamily::from_fn(|family| {
            NodeSet::ALL.map(|set| {
                let addresses = Some(Arc::new(set.addresses(self.options, &node, family)))
                    .filter(|it| !it.is_empty())?;
                let name = set_name(None, &addresses);
                self.acquire_range_set(&name, Some(&addresses));
                Some(node_sets.push_mut(name).clone())
            })
        });
        Some(Rewrite {
            chains: shared_chains(self.options, &node, &names),
            node_sets,
        })
    }

    fn rewrite(&mut self, next: &Rewrite, edits: &mut Edits) -> Progress {
        finish!(self.fill_range_sets(&next.node_sets, edits));
        // No Service may be edited while a packet from before the restart is still on its way.
        if !edits.is_settled(1) {
            return Progress::Waiting;
        }
        for chain in &next.chains {
            finish!(self.structure.write_chain(chain, edits));
        }
        finish!(self.structure.delete_chains_except(&next.chains, edits));
        delete_sets(&mut self.structure.foreign_sets, edits)
    }
}

impl Structure {
    fn write_chain(&mut self, chain: &Chain, edits: &mut Edits) -> Progress {
        let (has_hook, has_rules) = match self.chains.get(&chain.name) {
            None => (None, false),
            Some(HeldChain::Found(found)) => (
                Some(found.is_hooked_as(chain.base)),
                found.holds(&chain.rules),
            ),
            Some(HeldChain::Written(written)) => (Some(true), written == chain),
        };
        if (has_hook, has_rules) != (Some(true), true) {
            if !edits.has_room(Edits::weight_of(&chain.rules) + Ruleset::ROOM_FOR_A_STEP) {
                return Progress::OutOfRoom;
            }
            if has_hook == Some(false) {
                edits.structure(|batch, table| batch.delete_chain(table, &chain.name));
                edits.keep_order();
            }
            if has_hook != Some(true) {
                edits.add_chain(&chain.name, chain.base);
            }
            edits.set_rules(&chain.name, &chain.rules);
        }
        self.chains
            .insert(chain.name.clone(), HeldChain::Written(chain.clone()));
        Progress::Done
    }

    /// All are emptied first, since one may jump to another.
    fn delete_chains_except(&mut self, wanted: &[Chain], edits: &mut Edits) -> Progress {
        let is_stray = |name: &CompactString| !wanted.iter().any(|chain| chain.name == name);
        for (name, held) in self.chains.iter_mut().filter(|(name, _)| is_stray(name)) {
            let rules = match held {
                HeldChain::Found(found) => found.rules.len(),
                HeldChain::Written(written) => written.rules.len(),
            };
            if rules > 0 {
                if !edits.has_room(rules + Ruleset::ROOM_FOR_A_STEP) {
                    return Progress::OutOfRoom;
                }
                edits.charge(rules);
                edits.set_rules(name, &[]);
                *held = HeldChain::Found(ChainDump::default());
            }
        }
        for name in Vec::from_iter(self.chains.keys().filter(|name| is_stray(name)).cloned()) {
            if !edits.has_room(Ruleset::ROOM_FOR_A_STEP) {
                return Progress::OutOfRoom;
            }
            edits.structure(|batch, table| batch.delete_chain(table, &name));
            self.chains.remove(&name);
        }
        Progress::Done
    }
}

fn delete_sets(names: &mut Vec<String>, edits: &mut Edits) -> Progress {
    while edits.has_room(Ruleset::ROOM_FOR_A_STEP) {
        let Some(name) = names.pop() else {
            return Progress::Done;
        };
        edits.structure(|batch, table| batch.delete_set(table, &name));
    }
    Progress::OutOfRoom
}
