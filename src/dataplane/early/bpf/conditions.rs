//! Restates a guard's clauses as the refusals that the program looks for.

use std::sync::Arc;

use super::layout::MOST_CONDITIONS;
use crate::firewall::{Clause, Guard, Sources};
use crate::model::{Action, AddressSet, Family, ListName};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SetName {
    /// A Service's own ranges. Services whose ranges are equal share the set.
    Own(Arc<AddressSet>),
    List(ListName),
    ClusterSources,
}

#[derive(Debug, Clone)]
pub struct Condition {
    pub set: SetName,
    pub wants_inside: bool,
}

/// A source is refused if it meets every condition of any one refusal. A refusal that does not
/// fit is left out whole, which only leaves its packets to nftables.
pub fn refusals(guard: &Guard, family: Family) -> Vec<Vec<Condition>> {
    let enforced = guard
        .clauses(family)
        .filter(|it| it.action == Action::Enforce);
    let mut refusals = Vec::new();
    let mut room = MOST_CONDITIONS;
    for clause in enforced.take(MOST_CONDITIONS) {
        let refusal = refusal(clause, family);
        if let Some(left) = room.checked_sub(refusal.len()) {
            room = left;
            refusals.push(refusal);
        }
    }
    refusals
}

fn refusal(clause: Clause, family: Family) -> Vec<Condition> {
    let condition = |wants_inside, set| Condition { set, wants_inside };
    let mut conditions = Vec::from_iter(clause.inside.map(|it| condition(true, SetName::List(it))));
    conditions.extend(clause.outside.into_iter().map(|sources| match sources {
        Sources::Own(addresses) => condition(false, SetName::Own(addresses)),
        Sources::List(name) => condition(false, SetName::List(name)),
    }));
    if clause.spares_members {
        conditions.push(condition(false, SetName::ClusterSources));
    }
    // The program needs a condition, even to refuse everyone.
    if conditions.is_empty() {
        conditions.push(condition(
            false,
            SetName::Own(Arc::new(AddressSet::empty(family))),
        ));
    }
    conditions
}
