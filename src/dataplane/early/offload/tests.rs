//! The faults that only a real card has. The rules themselves are tested with packets.

use super::denial::{Denial, cost};
use super::*;
use crate::model::{Family, Protocol, Span};

#[derive(Default)]
struct FakeCard {
    capacity: usize,
    held: Vec<Denial>,
    refuses_removals: bool,
    refuses_clearing: bool,
}

fn refuse_if(refused: bool) -> io::Result<()> {
    match refused {
        true => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        false => Ok(()),
    }
}

impl Driver for FakeCard {
    fn attach(&mut self, _: &Device) -> Result<(), AttachError> {
        refuse_if(self.capacity == 0).map_err(AttachError::Refused)
    }

    fn add(&mut self, _: &Device, denials: &[&Denial]) -> io::Result<()> {
        refuse_if(cost(&self.held) + cost(denials.iter().copied()) > self.capacity)?;
        self.held.extend(denials.iter().copied().cloned());
        Ok(())
    }

    fn remove(&mut self, _: &Device, frontends: &[FrontendKey]) -> io::Result<()> {
        refuse_if(self.refuses_removals)?;
        self.held.retain(|it| !frontends.contains(&it.frontend));
        Ok(())
    }

    fn detach(&mut self, _: &Device) -> io::Result<()> {
        self.clear()
    }

    fn clear(&mut self) -> io::Result<()> {
        refuse_if(self.refuses_clearing).map(|()| self.held.clear())
    }
}

struct Node {
    offload: Offload,
    card: FakeCard,
    checks: Vec<(FrontendKey, Arc<AddressSet>)>,
}

impl Node {
    fn new(mode: HardwareOffload, capacity: usize) -> Self {
        let card = FakeCard {
            capacity,
            ..FakeCard::default()
        };
        let offload = Offload::new(mode, 1024);
        let checks = Vec::new();
        Self {
            offload,
            card,
            checks,
        }
    }

    /// Each port admits `10.0.0.0/LENGTH`, which takes LENGTH rules.
    fn guard(&mut self, ports: &[(u16, u8)]) -> anyhow::Result<OffloadState> {
        let check = |&(port, length)| {
            let frontend = FrontendKey {
                address: [203, 0, 113, 1].into(),
                protocol: Protocol::Tcp,
                port,
                span: Span::Declared,
            };
            let range = format!("10.0.0.0/{length}").parse().unwrap();
            (frontend, Arc::new(AddressSet::new(Family::V4, [range])))
        };
        let old = std::mem::replace(&mut self.checks, ports.iter().map(check).collect());
        let old = old.iter().map(|(frontend, set)| (*frontend, set));
        let checks = || self.checks.iter().map(|(frontend, set)| (*frontend, set));
        let link = Link::default();
        self.offload.retract(&mut self.card, old, checks());
        let current = |it: &Denial| checks().any(|check| check == (it.frontend, &it.admitted));
        assert!(self.card.refuses_clearing || self.card.held.iter().all(current));
        self.offload.extend(&mut self.card, checks(), &[&link])?;
        Ok(self.offload.state(&link))
    }
}

#[test]
fn a_card_smaller_than_the_budget_keeps_what_fits_even_under_require() {
    let mut node = Node::new(HardwareOffload::Require, 30);
    let state = node.guard(&[(1, 8), (2, 16)]).unwrap();
    assert_eq!(state, OffloadState::Active { rules: 24 });
    let state = node.guard(&[(1, 8), (2, 16), (3, 32)]).unwrap();
    assert_eq!(state, OffloadState::OverBudget { rules: 24 });
    assert_eq!(cost(&node.card.held), 24);
}

#[test]
fn a_card_that_stops_taking_rules_is_fatal_only_under_require() {
    let outcome = |mode| {
        let mut node = Node::new(mode, 100);
        node.guard(&[(1, 8)]).unwrap();
        node.card.capacity = 0;
        let outcome = node.guard(&[(1, 8), (2, 8)]);
        assert_eq!(node.card.held, []);
        outcome
    };
    let fallback = outcome(HardwareOffload::Auto).unwrap();
    assert_eq!(fallback, OffloadState::Refused);
    let error = outcome(HardwareOffload::Require).unwrap_err();
    assert!(error.to_string().contains("the card refused"), "{error}");
}

#[test]
fn a_failed_removal_empties_the_card_before_the_list_widens() {
    let mut node = Node::new(HardwareOffload::Require, 100);
    node.guard(&[(1, 24), (2, 8)]).unwrap();
    node.card.refuses_removals = true;
    let state = node.guard(&[(1, 16), (2, 8)]).unwrap();
    assert_eq!(state, OffloadState::Active { rules: 24 });
}

#[test]
fn a_card_that_keeps_stale_rules_is_reported_until_it_gives_them_back() {
    let mut node = Node::new(HardwareOffload::Auto, 100);
    node.guard(&[(1, 24)]).unwrap();
    (node.card.refuses_removals, node.card.refuses_clearing) = (true, true);
    assert_eq!(node.guard(&[(1, 16)]).unwrap(), OffloadState::Refused);
    node.card.refuses_clearing = false;
    node.offload
        .extend(&mut node.card, std::iter::empty(), &[])
        .unwrap();
    assert_eq!(node.card.held, []);
}

#[test]
fn the_choice_does_not_depend_on_the_order_of_arrival() {
    let ports = Vec::from_iter((1..=40).map(|port| (port, 32 - (port % 3) as u8)));
    let held = |histories: &[&[(u16, u8)]]| {
        let mut node = Node::new(HardwareOffload::Auto, 1024);
        for ports in histories {
            node.guard(ports).unwrap();
        }
        node.card.held.sort_by_key(|it| it.frontend);
        node.card.held
    };
    let reversed = Vec::from_iter(ports.iter().rev().copied());
    assert_eq!(held(&[&ports]).len(), 33);
    assert_eq!(held(&[&ports]), held(&[&reversed[..20], &reversed]));
}
