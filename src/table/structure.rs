//! The table itself, its fixed sets and its shared chains. Only what differs is written.

use std::collections::BTreeMap;

use compact_str::CompactString;

use super::base::{
    Chain, Declaration, Edits, Epoch, FIRST_EPOCH, Layout, NodeSet, NodeSetVersions, Options,
    Progress, ROOM_FOR_A_STEP, SetName, finish, register,
};
use super::guard::HOOK_CHAIN;
use super::interval_sets::{IntervalSets, ParsedName, PatchedSet};
use super::{
    accounts, affinity, balancing, defence, frontends, guard, handshakes, leases, masquerade,
    sources, warming,
};
use crate::model::{Family, PerFamily};
use crate::plan::NodeView;
use crate::wire::nft::{ChainDump, TableDump};

/// The sets and maps that the table always has.
pub fn declarations() -> Vec<Declaration> {
    let of_features = [
        frontends::declarations(),
        balancing::declarations(),
        guard::declarations(),
        guard::limit_declarations(),
        defence::declarations(),
        affinity::declarations(),
        masquerade::declarations(),
        accounts::declarations(),
        sources::declarations(),
        handshakes::declarations(),
        leases::declarations(),
        warming::declarations(),
        vec![register::declaration()],
    ];
    let mut sets = of_features.concat();
    // The kernel finds a set by a linear search, and few nodes use those of port ranges.
    sets.sort_by_key(|set| set.name.starts_with("block"));
    sets
}

/// The chains that every Service shares, each before any that jumps to it.
pub fn shared_chains(options: Options, node: &NodeView, node_sets: &NodeSetVersions) -> Vec<Chain> {
    let mut layout = Layout {
        options,
        node,
        node_sets,
        chains: Vec::new(),
    };
    layout.chain(register::RESTORE, register::restore());
    layout.balancing();
    layout.affinity();
    layout.guard();
    layout.early_drop();
    layout.screen();
    layout.after_routing();
    layout.frontends();
    layout.unserved();
    layout.cookies_after_routing();
    layout.chains
}

#[derive(Debug)]
enum HeldChain {
    Found(ChainDump),
    Written(Chain),
}

#[derive(Debug, Default)]
pub struct Structure {
    /// The table is missing, dormant, or not yet ours.
    needs_table: bool,
    missing_sets: Vec<Declaration>,
    /// Interval sets that no rule uses, and whose filling may have been cut short.
    partial_sets: Vec<String>,
    foreign_sets: Vec<String>,
    /// All but guard chains, those of timeouts, and the early drop's hook.
    chains: BTreeMap<CompactString, HeldChain>,
    /// When a chain that was found got other rules.
    replaced_found_rules: Epoch,
    /// Those that are not empty.
    node_sets: PerFamily<[Option<PatchedSet>; NodeSet::ALL.len()]>,
    /// The interval sets that the shared chains name. It is a user of those.
    sets_in_use: Vec<SetName>,
    /// The node as it is now, until its sets are begun.
    changed_node: Option<NodeView>,
    /// The node whose sets are being filled, or whose rules are being written.
    node_in_hand: Option<NodeView>,
    rewrite: Option<Rewrite>,
    is_complete: bool,
}

#[derive(Debug)]
struct Rewrite {
    chains: Vec<Chain>,
    sets: Vec<SetName>,
}

impl Structure {
    /// Takes in the sets. [`Self::read_back_chains`] must follow.
    pub fn read_back(
        dump: Option<&TableDump>,
        options: Options,
        partial_sets: Vec<String>,
    ) -> Self {
        let mut missing_sets = declarations();
        let names = dump.into_iter().flat_map(|dump| dump.sets.keys());
        let others = names.filter(|name| ParsedName::of(name).is_none());
        let foreign = others.filter(|&name| !missing_sets.iter().any(|it| it.name == name));
        let foreign_sets = foreign.cloned().collect();
        missing_sets.retain(|set| dump.is_none_or(|it| !it.sets.contains_key(set.name.as_str())));
        Self {
            needs_table: dump.is_none_or(|it| it.flags != options.table_flags()),
            missing_sets,
            partial_sets,
            foreign_sets,
            ..Self::default()
        }
    }

    /// Takes the chains that no feature has claimed.
    pub fn read_back_chains(&mut self, dump: TableDump) {
        let chains = dump
            .chains
            .into_iter()
            .filter(|(name, _)| name != HOOK_CHAIN);
        self.chains
            .extend(chains.map(|(name, chain)| (name.into(), HeldChain::Found(chain))));
    }

    pub fn set_node(&mut self, node: NodeView) {
        self.changed_node = Some(node);
    }

    /// Services can be written once it has been, though the node may have changed since.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn is_stale(&self) -> bool {
        self.changed_node.is_some() || self.node_in_hand.is_some()
    }

    /// Done once the table and its fixed sets are there.
    pub fn write_table(&mut self, options: Options, edits: &mut Edits) -> Progress {
        // Waking a dormant table cannot share a transaction with changes to its base chains.
        if std::mem::take(&mut self.needs_table) {
            edits.structure(|batch, table| batch.add_table_with(table, options.table_flags()));
            return Progress::OutOfRoom;
        }
        while !self.missing_sets.is_empty() {
            if !edits.has_room(ROOM_FOR_A_STEP) {
                return Progress::OutOfRoom;
            }
            let set = self.missing_sets.remove(0);
            edits.structure(|batch, table| set.write(batch, table));
        }
        delete_sets(&mut self.partial_sets, edits)
    }

    /// A further change to the node waits its turn, so that the rules get written however often it
    /// changes.
    pub fn write_chains(
        &mut self,
        options: Options,
        sets: &mut IntervalSets,
        edits: &mut Edits,
    ) -> Progress {
        while self.is_stale() {
            if self.node_in_hand.is_none() {
                self.begin_node(options, sets, edits.now);
            }
            if self.rewrite.is_none() {
                finish!(self.fill_node_sets(sets, edits));
                self.rewrite = self.plan_rewrite(options, sets);
            }
            if let Some(rewrite) = self.rewrite.take() {
                let progress = self.write_rewrite(&rewrite, edits);
                if progress != Progress::Done {
                    self.rewrite = Some(rewrite);
                    return progress;
                }
                let old = std::mem::replace(&mut self.sets_in_use, rewrite.sets);
                sets.release(&old, edits.now);
            }
            self.node_in_hand = None;
            self.is_complete = true;
            edits.keep_order();
        }
        Progress::Done
    }

    fn begin_node(&mut self, options: Options, sets: &mut IntervalSets, now: Epoch) {
        self.node_in_hand = self.changed_node.take();
        let Some(node) = &self.node_in_hand else {
            return;
        };
        for family in Family::ALL {
            for (kind, held) in NodeSet::ALL.into_iter().zip(&mut self.node_sets[family]) {
                let addresses = kind.addresses(options, node, family);
                if !addresses.is_empty() && options.families().any(|it| it == family) {
                    let set = held.get_or_insert_with(|| PatchedSet::new(kind.label()));
                    set.set_addresses(&addresses);
                } else if let Some(set) = held.take() {
                    set.release(sets, now);
                }
            }
        }
    }

    /// These sets are small enough that a new base need not be filled in the background.
    fn fill_node_sets(&mut self, sets: &mut IntervalSets, edits: &mut Edits) -> Progress {
        let mut progress = Progress::Done;
        for family in Family::ALL {
            for set in self.node_sets[family].iter_mut().flatten() {
                progress = progress.and_then(|| {
                    while set.has_work() {
                        finish!(set.write_version(sets, edits));
                        finish!(set.write_next_base(sets, edits));
                    }
                    Progress::Done
                });
            }
        }
        progress
    }

    fn plan_rewrite(&self, options: Options, sets: &mut IntervalSets) -> Option<Rewrite> {
        let ready = |set: &Option<PatchedSet>| set.as_ref()?.ready().cloned();
        let versions = PerFamily::from_fn(|family| self.node_sets[family].each_ref().map(ready));
        let in_use = Family::ALL
            .into_iter()
            .flat_map(|it| versions[it].iter().flatten());
        let rewrite = Rewrite {
            chains: shared_chains(options, self.node_in_hand.as_ref()?, &versions),
            sets: in_use.flat_map(|version| version.sets()).cloned().collect(),
        };
        sets.share(&rewrite.sets);
        Some(rewrite)
    }

    fn write_rewrite(&mut self, rewrite: &Rewrite, edits: &mut Edits) -> Progress {
        // No Service may be edited while a packet from before the restart is still on its way.
        if !edits.is_settled(FIRST_EPOCH) {
            return Progress::Waiting;
        }
        self.delete_ingress_chains(edits);
        for chain in &rewrite.chains {
            finish!(self.write_chain(chain, edits));
        }
        // Nor while one is in the rules of an earlier release, which may not know our values.
        if !edits.is_settled(self.replaced_found_rules) {
            return Progress::Waiting;
        }
        finish!(self.delete_chains_except(&rewrite.chains, edits));
        delete_sets(&mut self.foreign_sets, edits)
    }

    /// A table of format 2 may drop early at a link's ingress. The kernel refuses some of our rules
    /// in any chain that is reached from there.
    fn delete_ingress_chains(&mut self, edits: &mut Edits) {
        let is_at_ingress = |_: &_, held: &mut HeldChain| matches!(held, HeldChain::Found(it) if it.is_at_ingress());
        for (name, _) in self.chains.extract_if(.., is_at_ingress) {
            edits.delete_chain(&name);
        }
    }

    fn write_chain(&mut self, chain: &Chain, edits: &mut Edits) -> Progress {
        let (has_hook, has_rules) = match self.chains.get(&chain.name) {
            None => (None, false),
            Some(HeldChain::Found(found)) => (
                Some(found.is_hooked_as(chain.base)),
                found.holds(&chain.rules),
            ),
            Some(HeldChain::Written(written)) if written == chain => return Progress::Done,
            Some(HeldChain::Written(_)) => (Some(true), false),
        };
        if (has_hook, has_rules) != (Some(true), true) {
            if !edits.has_room(Edits::weight_of(&chain.rules) + ROOM_FOR_A_STEP) {
                return Progress::OutOfRoom;
            }
            if has_hook == Some(false) {
                edits.delete_chain(&chain.name);
                edits.keep_order();
            }
            if has_hook != Some(true) {
                edits.add_chain(&chain.name, chain.base);
            }
            edits.set_rules(&chain.name, &chain.rules);
            if let Some(HeldChain::Found(_)) = self.chains.get(&chain.name) {
                self.replaced_found_rules = edits.now;
            }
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
                if !edits.has_room(rules + ROOM_FOR_A_STEP) {
                    return Progress::OutOfRoom;
                }
                edits.charge(rules);
                edits.set_rules(name, &[]);
                *held = HeldChain::Found(ChainDump::default());
            }
        }
        for name in Vec::from_iter(self.chains.keys().filter(|name| is_stray(name)).cloned()) {
            if !edits.has_room(ROOM_FOR_A_STEP) {
                return Progress::OutOfRoom;
            }
            edits.delete_chain(&name);
            self.chains.remove(&name);
        }
        Progress::Done
    }
}

fn delete_sets(names: &mut Vec<String>, edits: &mut Edits) -> Progress {
    while edits.has_room(ROOM_FOR_A_STEP) {
        let Some(name) = names.pop() else {
            return Progress::Done;
        };
        edits.delete_set(&name);
    }
    Progress::OutOfRoom
}
