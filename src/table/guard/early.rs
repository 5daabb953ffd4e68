//! The nftables hook that drops denied packets ahead of conntrack, on links that have no BPF.
//!
//! It is at prerouting, and not at a link's own ingress. There, any `inet` chain makes the kernel
//! drop the later fragments of an IPv6 packet that has a header behind its fragment header, and a
//! bridge sees frames only after `br_netfilter` has translated them.

use super::rules::{screen_chain, screen_found_chain};
use crate::table::base::{KeyKind, Layout};
use crate::wire::nft::numbers::DATA_VALUE;
use crate::wire::nft::{BaseChain, Batch, Field, Hook, Rule, RuleDump, Table, TableDump};

/// It is written apart from the shared chains, since it comes and goes with BPF.
pub const HOOK_CHAIN: &str = "early-prerouting";
/// After fragments are put together, and before conntrack and the `raw` table.
const PRIORITY: i32 = -350;
const EARLY: &str = "early";
const EARLY_SYN: &str = "early-syn";

/// What a table has of the hook.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum EarlyHook {
    #[default]
    Absent,
    /// The indexes of its links. There is at least one.
    On(Vec<u32>),
    /// Another program has changed it.
    Damaged { is_hooked_rightly: bool },
}

impl EarlyHook {
    pub fn found_in(table: &TableDump) -> Self {
        let Some(chain) = table.chains.get(HOOK_CHAIN) else {
            return Self::Absent;
        };
        let links = Vec::from_iter(chain.rules.iter().filter_map(link_of));
        let is_hooked_rightly = chain.is_hooked_as(Some(base()));
        match is_hooked_rightly && !links.is_empty() && chain.holds(&rules(&links)) {
            true => Self::On(links),
            false => Self::Damaged { is_hooked_rightly },
        }
    }

    pub fn on(links: Vec<u32>) -> Self {
        match links.is_empty() {
            true => Self::Absent,
            false => Self::On(links),
        }
    }

    pub fn links(&self) -> &[u32] {
        match self {
            Self::On(links) => links,
            Self::Absent | Self::Damaged { .. } => &[],
        }
    }

    /// The transaction that makes it `wanted`, which must differ.
    pub fn change_to(&self, wanted: &Self, table: Table) -> Batch {
        let (mut removal, mut addition) = (Batch::default(), Batch::default());
        let has_wrong_hook = matches!(
            self,
            Self::Damaged {
                is_hooked_rightly: false
            }
        );
        if has_wrong_hook || *wanted == Self::Absent {
            removal.delete_chain(table, HOOK_CHAIN);
        }
        if let Self::On(links) = wanted {
            addition.add_base_chain(table, HOOK_CHAIN, base());
            addition.set_rules(table, HOOK_CHAIN, &rules(links));
        }
        removal.append(addition);
        removal
    }
}

fn base() -> BaseChain<'static> {
    BaseChain::filter(Hook::Prerouting, PRIORITY)
}

fn rules(links: &[u32]) -> Vec<Rule> {
    let enter = |link: &u32| Rule::new().is(Field::InputIndex, &link.to_ne_bytes());
    links.iter().map(|link| enter(link).goto(EARLY)).collect()
}

fn link_of(rule: &RuleDump) -> Option<u32> {
    const COMPARED_WITH: u16 = 3;
    let (_, comparison) = rule.expressions().find(|(name, _)| *name == "cmp")?;
    let index = comparison.nested(COMPARED_WITH)?.bytes(DATA_VALUE)?;
    Some(u32::from_ne_bytes(index.try_into().ok()?))
}

impl Layout<'_> {
    pub fn early_drop(&mut self) {
        let syn = self.on_dialling_or_shortcut(screen_chain, screen_found_chain);
        self.chain(EARLY_SYN, syn);
        let mut early = vec![Rule::new().bare_syn().goto(EARLY_SYN)];
        if self.options.stateless_ingress {
            early.extend(self.options.families().map(|family| {
                let [addressed, _] = KeyKind::declared(family);
                // A packet to one of the node's own addresses may be the reply to a connection it made.
                let own = self.local_set(family);
                (addressed.rule())
                    .in_set(&addressed.fields(), &addressed.frontends())
                    .not_in_set(&[Field::Destination(family)], own)
                    .goto(&screen_chain(addressed))
            }));
        }
        self.chain(EARLY, early);
    }
}
