//! The table's sets, and the chains that every Service shares. A Service exists only as elements
//! of those sets: a new jump would make the kernel validate the whole table again.

mod affinity;
mod balancing;
mod entrances;
mod guard;
mod ingress;
mod key_kind;
mod masquerade;
mod node;
mod openings;
mod origin;
pub(super) mod scratch;
mod screen;
mod sets;
mod unserved;

use compact_str::CompactString;
use ipnet::IpNet;

pub(super) use affinity::{client_hash, endpoint_id, timeout_chain};
pub(super) use balancing::{source_fields, table_bits, width_bits};
pub use guard::{AUDITED_LOG_GROUP, DENIED_LOG_GROUP};
pub(super) use guard::{PREFIX_LENGTHS, SPARE_CLUSTER, filter_bits};
pub use ingress::EarlyHook;
pub(super) use ingress::HOOK_CHAIN;
pub(super) use key_kind::{KeyKind, frontend_key};
pub use masquerade::ZONES_LOG_GROUP;
pub use node::{HostView, LoopbackRouting, NodeView};
pub(super) use node::{NodeSet, NodeSetNames};
pub use openings::connection_mark_mask;
pub use sets::Set;
pub(super) use sets::{Column, Lane};

use super::{Feature, Options, TABLE};
use crate::model::Family;
use crate::wire::nft::{BaseChain, Batch, Rule, Table};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Chain {
    pub name: CompactString,
    pub base: Option<BaseChain<'static>>,
    pub rules: Vec<Rule>,
}

/// Writes down the shared chains, each before any that jumps to it.
struct Layout<'a> {
    options: Options,
    node: &'a NodeView,
    node_sets: &'a NodeSetNames,
    chains: Vec<Chain>,
}

impl Layout<'_> {
    fn chain(&mut self, name: impl Into<CompactString>, rules: impl IntoIterator<Item = Rule>) {
        self.chains.push(Chain {
            name: name.into(),
            base: None,
            rules: rules.into_iter().collect(),
        });
    }

    fn base_chain(&mut self, name: &str, base: BaseChain<'static>, rules: Vec<Rule>) {
        let (name, base) = (name.into(), Some(base));
        self.chains.push(Chain { name, base, rules });
    }

    fn key_kinds(&self) -> impl Iterator<Item = KeyKind> + Clone + use<> {
        self.options.families().flat_map(KeyKind::both)
    }

    fn node_set(&self, set: NodeSet, family: Family) -> Option<&str> {
        self.node_sets[family][set as usize].as_deref()
    }
}

pub(super) fn shared_chains(
    options: Options,
    node: &NodeView,
    node_sets: &NodeSetNames,
) -> Vec<Chain> {
    let mut layout = Layout {
        options,
        node,
        node_sets,
        chains: Vec::new(),
    };
    layout.chain(scratch::RESTORE, scratch::restore());
    layout.balancing();
    layout.affinity();
    layout.guard();
    layout.ingress();
    layout.entrances();
    layout.chains
}

/// Uses every kind of hook and expression that Services need, in a table that nothing else uses.
/// It is for a check that is never committed.
pub fn feature_probe(options: Options) -> Batch {
    let mut batch = Batch::default();
    batch.add_table_with(TABLE, options.table_flags());
    for set in Set::all() {
        set.declare(&mut batch, TABLE);
    }
    // Any set of addresses can stand for the node's own.
    let mut node_sets = NodeSetNames::default();
    for family in Family::ALL {
        node_sets[family][NodeSet::Local as usize] = Some(Set::ClusterIps(family).name().into());
    }
    let mut chains = shared_chains(options, &NodeView::default(), &node_sets);
    chains.extend(
        options
            .has(Feature::Hash)
            .then(|| timeout_chain(options, 1)),
    );
    for Chain { name, base, rules } in chains {
        match base {
            Some(base) => batch.add_base_chain(TABLE, &name, base),
            None => batch.add_chain(TABLE, &name),
        }
        batch.set_rules(TABLE, &name, &rules);
    }
    batch.in_scratch_tables()
}

/// Changes nothing, and is accepted by any table of ours that can be written to.
pub fn harmless_edit(table: Table) -> Batch {
    let (set, key) = (Set::Tables.name(), scratch::key(scratch::REJECT));
    let (mut batch, mut undo) = (Batch::default(), Batch::default());
    batch.additions(table, set).value(&key, &key);
    undo.deletions(table, set).key(&key);
    batch.append(undo);
    batch
}

fn loopback(family: Family) -> IpNet {
    match family {
        Family::V4 => IpNet::new_assert([127, 0, 0, 0].into(), 8),
        Family::V6 => IpNet::new_assert(std::net::Ipv6Addr::LOCALHOST.into(), 128),
    }
}

/// The name of one family's copy of a set or chain.
pub(super) fn per_family(base: &str, family: Family) -> CompactString {
    compact_str::format_compact!("{base}{}", if family == Family::V4 { 4 } else { 6 })
}

/// A lookup can miss an element that a commit replaces at that very moment, so it is made twice.
fn twice(rule: Rule) -> [Rule; 2] {
    [rule.clone(), rule]
}
