//! Writes guards and lists into the maps, on a thread of its own.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, mpsc};

use aya::maps::{HashMap as BpfHashMap, MapData, MapError};
use foldhash::HashMap;

use super::conditions::{SetName, refusals};
use super::layout::{
    self, MOST_CONDITIONS, NODE_PAUSE, SET_CLUSTER_SOURCES, SET_NODE_PORT_ADDRESSES,
    SET_OWN_ADDRESSES,
};
use super::pauses::{Pause, Pauses, pause_of};
use super::sets::Sets;
use crate::dataplane::bpf::Frontend;
use crate::dataplane::early::guarded::{GuardedService, NodeAddresses};
use crate::firewall::Guard;
use crate::model::{Action, Family, FrontendKey, ListName, PerFamily, Ranges};

/// A Service's further frontends are left to nftables, so that it cannot fill the map alone.
const MOST_FRONTENDS_PER_SERVICE: usize = 4096;

enum Change {
    /// With the frontends to leave out.
    Service(Arc<GuardedService>, BTreeSet<FrontendKey>),
    List(ListName, Option<Ranges>),
    Node(NodeAddresses),
}

/// When one of its methods returns, the program has stopped dropping by what the change
/// replaces. It drops by the new state a moment later.
pub struct Writer {
    pauses: Pauses,
    changes: mpsc::Sender<(Change, Pause)>,
}

impl Writer {
    pub(super) fn start(mut maps: GuardMaps, pauses: Pauses) -> io::Result<Self> {
        let (changes, queue) = mpsc::channel::<(Change, Pause)>();
        let write = move || {
            for (change, pause) in queue {
                maps.apply(change);
                drop(pause);
            }
        };
        let thread = std::thread::Builder::new().name("bpf-maps".into());
        thread.spawn(write)?;
        Ok(Self { pauses, changes })
    }

    pub fn set_service(&self, service: Arc<GuardedService>, left_out: BTreeSet<FrontendKey>) {
        self.send(pause_of(service.number), Change::Service(service, left_out));
    }

    pub fn set_list(&self, name: ListName, ranges: Option<Ranges>) {
        self.send(pause_of(&name), Change::List(name, ranges));
    }

    pub fn set_node(&self, node: NodeAddresses) {
        self.send(NODE_PAUSE, Change::Node(node));
    }

    fn send(&self, pause: u16, change: Change) {
        if let Err(unsent) = self.changes.send((change, self.pauses.begin(pause))) {
            // Nobody is left to make the change, so its pause must never end.
            let (_, pause) = unsent.0;
            std::mem::forget(pause);
        }
    }
}

pub(super) struct GuardMaps {
    frontends: BpfHashMap<MapData, Frontend, layout::Guard>,
    sets: Sets,
    is_stateless: bool,
    /// By the Service's number.
    services: HashMap<u32, Written>,
    /// The number of the Service that wrote each frontend last.
    owners: HashMap<FrontendKey, u32>,
    has_warned: bool,
}

/// What has to be removed when a Service changes.
#[derive(Default)]
struct Written {
    frontends: Vec<FrontendKey>,
    sets: Vec<SetName>,
}

impl GuardMaps {
    pub fn new(
        frontends: BpfHashMap<MapData, Frontend, layout::Guard>,
        sets: Sets,
        is_stateless: bool,
    ) -> Self {
        Self {
            frontends,
            sets,
            is_stateless,
            services: HashMap::default(),
            owners: HashMap::default(),
            has_warned: false,
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Service(service, left_out) => self.replace_service(&service, &left_out),
            Change::List(name, ranges) => {
                let outcome = self.sets.set_list(name, ranges);
                self.note(outcome);
            }
            Change::Node(node) => {
                for (id, ranges) in [
                    (SET_CLUSTER_SOURCES, &node.cluster_sources),
                    (SET_OWN_ADDRESSES, &node.own),
                    (SET_NODE_PORT_ADDRESSES, &node.node_ports),
                ] {
                    let outcome = self.sets.replace(id, Some(ranges));
                    self.note(outcome);
                }
            }
        }
    }

    /// The old entries go first, so that a failed write leaves nothing stale. The old sets go
    /// last, so that one which is still wanted is not written again.
    fn replace_service(&mut self, service: &GuardedService, left_out: &BTreeSet<FrontendKey>) {
        let old = self.services.remove(&service.number).unwrap_or_default();
        for frontend in old.frontends {
            if self.owners.get(&frontend) == Some(&service.number) {
                self.owners.remove(&frontend);
                _ = self.frontends.remove(&frontend.into());
            }
        }
        let mut new = Written::default();
        for (number, group) in (0..).zip(&service.groups) {
            let mut guards = PerFamily::<Option<layout::Guard>>::default();
            let room = MOST_FRONTENDS_PER_SERVICE - new.frontends.len();
            let frontends = group.frontends.iter().filter(|it| !left_out.contains(it));
            for &frontend in frontends.take(room) {
                let family = frontend.family();
                let write = || self.guard((service.number, number), &group.guard, family, &mut new);
                let guard = *guards[family].get_or_insert_with(write);
                if self.owners.insert(frontend, service.number).is_some() {
                    _ = self.frontends.remove(&frontend.into());
                }
                new.frontends.push(frontend);
                let key = Frontend::from(frontend);
                let outcome = self.frontends.insert(key, guard, 0);
                self.note(outcome);
            }
        }
        old.sets.iter().for_each(|set| self.sets.release(set));
        if !service.groups.is_empty() {
            self.services.insert(service.number, new);
        }
    }

    /// Writes the sets that it names.
    fn guard(
        &mut self,
        (service, number): (u32, u32),
        source: &Guard,
        family: Family,
        written: &mut Written,
    ) -> layout::Guard {
        let mut guard = layout::Guard {
            service,
            number,
            pause: pause_of(service),
            is_stateless: (self.is_stateless && source.judges_open_connections(Action::Enforce))
                .into(),
            conditions: [layout::Condition::default(); MOST_CONDITIONS],
        };
        let mut length = 0;
        for refusal in refusals(source, family) {
            let last = refusal.len() - 1;
            for (index, condition) in refusal.into_iter().enumerate() {
                let (set, outcome) = self.sets.acquire(&condition.set);
                self.note(outcome);
                guard.conditions[length] = layout::Condition {
                    set,
                    pause: match &condition.set {
                        SetName::Own(_) => guard.pause,
                        SetName::List(name) => pause_of(name),
                        SetName::ClusterSources => NODE_PAUSE,
                    },
                    wants_inside: condition.wants_inside.into(),
                    ends_refusal: (index == last).into(),
                };
                length += 1;
                written.sets.push(condition.set);
            }
        }
        guard
    }

    fn note(&mut self, outcome: Result<(), MapError>) {
        if let Err(error) = outcome
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                error = format!("{:#}", anyhow::Error::from(error)),
                "some guards do not fit in the BPF maps; their source ranges hold in nftables"
            );
        }
    }
}
