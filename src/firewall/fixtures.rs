//! Tests and guards for unit tests, made without any object.

use std::sync::Arc;

use super::guard::{ListUse, OwnRanges};
use super::{Guard, Origin, Role, Test};
use crate::model::{Action, ListName, PerFamily, Ranges, Scope};

pub fn ranges(texts: &[&str]) -> Ranges {
    Ranges::new(texts.iter().map(|text| text.parse().unwrap()))
}

/// A Service's own allow list.
pub fn admitting(addresses: &Ranges) -> Test {
    Test {
        own: Some(OwnRanges {
            written: None,
            addresses: addresses.clone(),
            flaws: PerFamily::default(),
            balancer_addresses: Box::default(),
        }),
        ..Test::new(Role::Allow, Action::Enforce, Scope::All)
    }
}

/// A Service's annotation.
pub fn naming(role: Role, lists: &[ListName]) -> Test {
    Test {
        lists: Some(ListUse::all(lists, |_| true)),
        ..Test::new(role, Action::Enforce, Scope::All)
    }
}

pub fn of_policy(role: Role, lists: &[ListName], except: &[ListName]) -> Test {
    Test {
        origin: Origin::Policy("policy".into()),
        except: ListUse::all(except, |_| true),
        ..naming(role, lists)
    }
}

pub fn guard(tests: impl IntoIterator<Item = Test>) -> Arc<Guard> {
    let (of_policies, own) = tests.into_iter().partition(Test::spares_members);
    Arc::new(Guard::new(own, Arc::new(of_policies), false))
}
