//! A limiter chain, as rules and back.

use std::sync::Arc;

use super::meters::Meter;
use super::rules::{IS_MEMBER, account_chain, over_chain, standing_chain};
use crate::firewall::{Limiter, label};
use crate::model::{Family, LimitKind};
use crate::table::base::register::{ADMIT, Register, extra};
use crate::table::guard::chain::{Label, SetRef, Suspects, Versions, parse_lookups};
use crate::wire::nft::{Field, Rule, RuleDump};

/// Flags beside the account in the register. The source is in one of this limit's `except` lists.
const EXCEPTED: u32 = extra(2);
/// This limit binds the source, and no meter has found room for the connection yet.
const UNPAID: u32 = extra(4);
/// A lower limit of this kind and action has bound it.
const SETTLED: u32 = extra(8);

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChainLimit {
    pub meter: Meter,
    /// Sorted.
    pub except: Vec<Label>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct LimiterChain {
    /// Sorted.
    limits: Arc<[ChainLimit]>,
    /// The kernel can hash, which the shared meters need.
    hashes: bool,
}

impl LimiterChain {
    pub fn compile(limiter: &Limiter, hashes: bool) -> Self {
        let limits = limiter.limits().iter().map(|limit| ChainLimit {
            meter: Meter {
                action: limit.action,
                kind: limit.kind,
                value: limit.value,
                spares_members: limit.spares_members(),
            },
            except: limit.exceptions().map(|name| label(name)).collect(),
        });
        Self::new(limits.collect(), hashes)
    }

    fn new(mut limits: Vec<ChainLimit>, hashes: bool) -> Self {
        for limit in &mut limits {
            limit.except.sort_unstable();
            limit.except.dedup();
        }
        limits.sort_unstable();
        Self {
            limits: limits.into(),
            hashes,
        }
    }

    pub fn limits(&self) -> &[ChainLimit] {
        &self.limits
    }

    /// One may come twice.
    pub fn lists(&self) -> impl Iterator<Item = &Label> {
        self.limits.iter().flat_map(|limit| &limit.except)
    }

    /// They leave a verdict in the register. `None` if a list has no version.
    pub fn rules(&self, family: Family, versions: &Versions) -> Option<Vec<Rule>> {
        let first = match self.limits.iter().any(|it| it.meter.spares_members) {
            true => standing_chain(family),
            false => account_chain(family),
        };
        let mut rules = vec![Rule::new().jump(&first)];
        let group = |limit: &ChainLimit| (limit.meter.action, limit.meter.kind);
        for limits in self.limits.chunk_by(|a, b| group(a) == group(b)) {
            for limit in limits {
                rules.extend(limit.binding_rules(family, versions)?);
                rules.extend(self.metering_rules(limit.meter, family));
            }
            rules.push(Rule::new().mask_priority(!SETTLED));
        }
        rules.push(Rule::new().set_priority(ADMIT));
        Some(rules)
    }

    fn metering_rules(&self, meter: Meter, family: Family) -> Vec<Rule> {
        let unpaid = || Rule::new().has(UNPAID).family(family);
        let over = over_chain(meter.action, meter.kind);
        let counts_connections = meter.kind == LimitKind::Connections;
        let mut rules = Vec::new();
        if counts_connections {
            rules.push(meter.is_held(unpaid(), family).goto(&over));
        }
        rules.push(meter.has_room(unpaid(), family).mask_priority(!UNPAID));
        if self.hashes {
            rules.push(meter.shares_room(unpaid(), family).mask_priority(!UNPAID));
        }
        if counts_connections {
            rules.push(meter.hold(unpaid(), family));
        }
        rules.push(Rule::new().has(UNPAID).goto(&over));
        rules
    }

    /// The inverse of [`Self::rules`], if that is what they are. The caller must compare the two.
    pub fn parse(rules: &[RuleDump], hashes: bool) -> Option<Self> {
        let mut limits = Vec::new();
        let mut except = Vec::new();
        let mut is_metering = false;
        for rule in rules {
            let meter = rule.turn_offset();
            match meter {
                Some(_) if is_metering => {}
                Some(number) => limits.push(ChainLimit {
                    meter: Meter::from_number(number)?,
                    except: std::mem::take(&mut except),
                }),
                None => except.extend(lists_in(rule)?),
            }
            is_metering = meter.is_some();
        }
        (!limits.is_empty()).then(|| Self::new(limits, hashes))
    }
}

impl ChainLimit {
    /// They set [`UNPAID`] if the limit binds the source.
    fn binding_rules(&self, family: Family, versions: &Versions) -> Option<Vec<Rule>> {
        let member = if self.meter.spares_members {
            IS_MEMBER
        } else {
            0
        };
        let mut binds = Rule::new().flags_are(EXCEPTED | SETTLED | member, 0);
        if !self.except.is_empty() {
            binds = binds.family(family);
        }
        let mut rules = Vec::new();
        for label in &self.except {
            let version = versions.get(label)?;
            if version.has_several_sets() {
                let listed = version.holding_source(Rule::new().family(family), family);
                rules.extend(listed.into_iter().map(|it| it.add_to_priority(EXCEPTED)));
            } else {
                binds = binds.not_in_set(&[Field::Source(family)], &version.base);
            }
        }
        let marks = !rules.is_empty();
        rules.push(binds.add_to_priority(UNPAID | SETTLED));
        rules.extend(marks.then(|| Rule::new().mask_priority(!EXCEPTED)));
        Some(rules)
    }
}

fn lists_in(rule: &RuleDump) -> Option<Vec<Label>> {
    let (inside, outside) = parse_lookups(rule)?;
    let mut lists = Vec::from_iter(outside.iter().filter_map(SetRef::label).cloned());
    if let Suspects::Listed(label) = inside {
        lists.push(label);
    }
    Some(lists)
}
