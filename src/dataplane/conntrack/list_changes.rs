//! Which edits of a list can refuse a client who was admitted before.

use std::ops::BitOrAssign;

use foldhash::HashMap;

use crate::firewall::{ListState, Role, Test};
use crate::model::{Family, ListName};

/// What edits have done to a list, in one family.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ListChange {
    has_gained: bool,
    has_lost: bool,
}

impl BitOrAssign for ListChange {
    fn bitor_assign(&mut self, other: Self) {
        self.has_gained |= other.has_gained;
        self.has_lost |= other.has_lost;
    }
}

impl ListChange {
    pub fn between(old: &ListState, new: &ListState, family: Family) -> Self {
        let Some((old, new)) = old.addresses().zip(new.addresses()) else {
            return Self {
                has_gained: true,
                has_lost: true,
            };
        };
        let (gained, lost) = old[family].changes_to(&new[family]);
        Self {
            has_gained: !gained.is_empty(),
            has_lost: !lost.is_empty(),
        }
    }
}

pub fn is_tightened(test: &Test, changes: &HashMap<ListName, ListChange>) -> bool {
    let change = |name| changes.get(name).copied().unwrap_or_default();
    let mut named = test.named_lists().iter().map(|list| change(&list.name));
    let refuses_more = match test.role {
        Role::Deny => named.any(|it| it.has_gained),
        Role::Allow | Role::DefaultAllow => named.any(|it| it.has_lost),
    };
    refuses_more || test.except.iter().any(|list| change(&list.name).has_lost)
}
