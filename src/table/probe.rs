//! Transactions that are only checked, and never committed. They ask what the kernel would take.

use super::base::register::{self, REJECT};
use super::base::{
    Chain, Feature, NodeSet, NodeSetVersions, Options, TABLE, Version, source_fields,
};
use super::{affinity, balancing, frontends, structure};
use crate::model::Family;
use crate::plan::{CookieRules, NodeView};
use crate::wire::nft::{BaseChain, Batch, Field, Hook, Limit, Rule, SetKind, Table};

impl Feature {
    /// Uses it and nothing else that a kernel may lack.
    pub fn probe(self) -> Batch {
        const NAME: &str = "probe";
        let minute = std::time::Duration::from_secs(60);
        let zero = 0_u32.to_ne_bytes();
        let rule = match self {
            Self::Fib => Rule::new().routes_locally(Field::DestinationRouteType),
            Self::Log => Rule::new().log(0),
            Self::Limit => {
                let limit = Limit {
                    rate: 1,
                    unit: minute,
                    burst: 1,
                    over: false,
                };
                Rule::new().metered(&[Field::Priority], NAME, minute, limit)
            }
            Self::Hash => {
                let hash = Field::Hash {
                    of: source_fields(Family::V4),
                    seed: 0,
                    modulus: 2,
                    offset: 0,
                };
                Rule::new().is(hash, &zero)
            }
            Self::Reject => Rule::new().reject(),
            Self::ConnectionMark => Rule::new().is(Field::ConnectionMark, &zero),
            Self::ConnectionZone => Rule::new().is(Field::ConnectionZone, &zero[..2]),
            Self::ConnectionCount => Rule::new().has_at_most_open(&[Field::Priority], NAME, 1),
            Self::SynProxy => Rule::new().syn_proxy(1460, 0),
            Self::PacketRewriting => Rule::new().undo_tcp_dnat(Family::V4),
        };
        let meter = match self {
            Self::ConnectionCount => SetKind::OpenConnections { size: 1 },
            _ => SetKind::Dynamic {
                size: 1,
                value: &[],
            },
        };
        let mut batch = Batch::default();
        batch.add_table(TABLE);
        batch.add_set(TABLE, NAME, &[Field::Priority], meter);
        batch.add_base_chain(TABLE, NAME, BaseChain::filter(Hook::Input, 0));
        batch.add_rule(TABLE, NAME, &rule);
        batch.in_scratch_tables()
    }
}

/// Uses every kind of hook and expression that Services need, in a table that nothing else uses.
pub fn feature_probe(options: Options, cookie_rules: CookieRules) -> Batch {
    let mut batch = Batch::default();
    batch.add_table_with(TABLE, options.table_flags());
    for set in structure::declarations() {
        set.write(&mut batch, TABLE);
    }
    // Any set of addresses can stand for the node's own.
    let mut node_sets = NodeSetVersions::default();
    for family in Family::ALL {
        let stand_in = Version::unpatched(frontends::cluster_ips(family));
        node_sets[family][NodeSet::Local as usize] = Some(stand_in);
    }
    let node = NodeView {
        cookie_rules,
        ..NodeView::default()
    };
    let mut chains = structure::shared_chains(options, &node, &node_sets);
    if options.has(Feature::Hash) {
        chains.push(affinity::timeout_chain(options, 1));
    }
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
    let key = register::key(REJECT);
    let mut batch = Batch::default();
    batch
        .additions(table, balancing::SLOT_TABLES)
        .value(&key, &key);
    let mut undo = Batch::default();
    undo.deletions(table, balancing::SLOT_TABLES).key(&key);
    batch.append(undo);
    batch
}
