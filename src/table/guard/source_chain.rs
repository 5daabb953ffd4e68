//! The two kinds of chain that Services share, and that follow the named lists.

use compact_str::{CompactString, format_compact};

use super::chain::{GuardChain, Label, Versions, parse_versions};
use super::limits::{LIMITERS, LimiterChain};
use super::sets::CHAINS;
use crate::model::Family;
use crate::table::base::register::{ID_BITS, Id, TAG};
use crate::table::base::{Feature, Options, SetName};
use crate::wire::nft::{Rule, RuleDump};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SourceChain {
    Guard(GuardChain),
    Limiter(LimiterChain),
}

impl SourceChain {
    /// The maps from a chain's id to that chain, one for each kind.
    pub const MAPS: [&str; 2] = [CHAINS, LIMITERS];

    pub fn map(&self) -> &'static str {
        match self {
            Self::Guard(_) => CHAINS,
            Self::Limiter(_) => LIMITERS,
        }
    }

    pub fn name(map: &str, id: Id) -> CompactString {
        let kind = if map == CHAINS { "fence" } else { "limiter" };
        format_compact!("{kind}-{}", id & ID_BITS & !TAG)
    }

    /// What the rules of a chain in this map stand for, if [`Self::rules`] gives them again.
    pub fn parse(map: &str, rules: &[RuleDump], options: Options) -> Option<(Self, Versions)> {
        let chain = match map {
            CHAINS => Self::Guard(GuardChain::parse(rules).filter(|it| it.verdict().is_none())?),
            _ => Self::Limiter(LimiterChain::parse(rules, options.has(Feature::Hash))?),
        };
        Some((chain, parse_versions(rules)))
    }

    pub fn rules(&self, family: Family, versions: &Versions) -> Option<Vec<Rule>> {
        match self {
            Self::Guard(chain) => chain.rules(family, versions),
            Self::Limiter(chain) => chain.rules(family, versions),
        }
    }

    /// About how many rules it has.
    pub fn size(&self) -> usize {
        const RULES_PER_LIMIT: usize = 7;
        match self {
            Self::Guard(chain) => chain.tests().len(),
            Self::Limiter(chain) => chain.limits().len() * RULES_PER_LIMIT,
        }
    }

    /// One may come twice.
    pub fn lists(&self) -> impl Iterator<Item = &Label> {
        let of_guard = self.as_guard().into_iter().flat_map(GuardChain::lists);
        of_guard.chain(self.as_limiter().into_iter().flat_map(LimiterChain::lists))
    }

    pub fn own_sets(&self) -> impl Iterator<Item = &SetName> {
        self.as_guard().into_iter().flat_map(GuardChain::own_sets)
    }

    pub fn as_guard(&self) -> Option<&GuardChain> {
        match self {
            Self::Guard(chain) => Some(chain),
            Self::Limiter(_) => None,
        }
    }

    pub fn as_limiter(&self) -> Option<&LimiterChain> {
        match self {
            Self::Limiter(chain) => Some(chain),
            Self::Guard(_) => None,
        }
    }
}
