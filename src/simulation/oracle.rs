//! Says which fates a packet may meet, from the plans and `Guard::decide` alone.
//!
//! While changes are on their way, a packet may be treated by any state that the cluster has had
//! since it was last at rest. But it must be treated by one of them, and not by a mixture.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::objects::SERVICES;
use super::packet::{Fate, Packet};
use crate::firewall::{Arrival, Client, ClusterSources, Guard, Lists, Outcome, Role};
use crate::model::{Backend, Change, Family, FrontendKey};
use crate::plan::fixtures::id;
use crate::plan::{Cluster, Frontend, HostView, NodeView, PodTest, Settings};

pub struct Oracle {
    cluster: Cluster,
    host: HostView,
    /// Never empty. The last is the newest.
    states: Vec<BTreeMap<FrontendKey, Frontend>>,
    /// Lists and Nodes are no part of a Service, so any of these may go with any state.
    lists: Vec<Lists>,
    /// Each edit's lists as they are by now. The kernel goes on ending the entries of an old one.
    ageing: Vec<Lists>,
    sources: Vec<ClusterSources>,
    /// The table has been damaged or a Service refused, so packets may be lost.
    pub excuses_losses: bool,
    /// A Service's own allow lists then admit nobody.
    pub lists_are_unreadable: bool,
    /// Whatever changes, every source must be treated as it was before.
    pub is_frozen: bool,
}

pub fn admits(guard: &Guard, packet: &Packet, sources: &ClusterSources, lists: &Lists) -> bool {
    let client = Client {
        address: packet.source.ip(),
        arrival: Arrival::Link(packet.link),
    };
    guard.decide(client, sources, lists).outcome() != Outcome::Drop
}

impl Oracle {
    pub fn new(settings: Settings, host: HostView, time: Timestamp) -> Self {
        Self {
            cluster: Cluster::new(settings, true, time),
            host,
            states: vec![BTreeMap::new()],
            lists: vec![Lists::default()],
            ageing: Vec::new(),
            sources: Vec::new(),
            excuses_losses: false,
            lists_are_unreadable: false,
            is_frozen: false,
        }
    }

    /// The changes that follow say all that there is.
    pub fn start_over(&mut self, time: Timestamp) {
        if !self.is_frozen {
            self.cluster = Cluster::new(self.cluster.settings().clone(), true, time);
        }
    }

    pub fn set_time(&mut self, time: Timestamp) {
        self.cluster.set_time(time);
        self.cluster.apply([]);
        for lists in &mut self.ageing {
            if lists.age(time) {
                self.lists.push(lists.clone());
            }
        }
    }

    pub fn apply(&mut self, changes: Vec<Change>) {
        if self.is_frozen || changes.is_empty() {
            return;
        }
        let is_restart = changes.contains(&Change::Synced);
        if !self.cluster.apply(changes).lists.is_empty() || is_restart {
            self.lists.push(self.cluster.lists().clone());
            self.ageing.push(self.cluster.lists().clone());
        }
        let sources = NodeView::new(self.cluster.node_rules(), self.host.clone()).sources;
        if !self.sources.contains(&sources) {
            self.sources.push(sources);
        } else if self.sources.last() != Some(&sources) {
            self.sources.reverse();
        }
        let plans = (1..=SERVICES).map(|number| self.cluster.plan(&id(&format!("s{number}"))));
        let frontends = plans.flat_map(|plan| plan.frontends);
        self.states.push(frontends.map(|it| (it.key, it)).collect());
    }

    /// From now on, only the newest state counts.
    pub fn come_to_rest(&mut self) {
        self.states.drain(..self.states.len() - 1);
        self.lists = vec![self.cluster.lists().clone()];
        self.ageing = self.lists.clone();
        self.sources.drain(..self.sources.len() - 1);
        self.excuses_losses = false;
    }

    pub fn frontends(&self) -> Vec<FrontendKey> {
        let recent = self.states.iter().rev().take(3);
        recent.flat_map(BTreeMap::keys).copied().collect()
    }

    pub fn judge(&self, key: FrontendKey, packet: &Packet, fate: Fate) -> Result<(), String> {
        let mut versions = self.versions(key, packet);
        let fault = match fate {
            Fate::Sent { to, masqueraded } => {
                // Any backend can answer a masqueraded connection. A frontend that has lost its
                // local route falls back on all of them too.
                let leads_there = |it: &Frontend| {
                    let is_it =
                        |it: &Backend| Backend::from(it.reached_by(packet.target.port())) == to;
                    self.backends(it, packet).iter().any(is_it)
                        || (masqueraded || self.excuses_losses) && it.backends.iter().any(is_it)
                };
                let allows = |it: &Frontend| self.may_admit(it, packet) && leads_there(it);
                // Replies to a pod come back through its node anyway.
                let is_answerable = |it: &Frontend| {
                    masqueraded || !it.masquerade || self.is_pod(packet) || self.excuses_losses
                };
                match Vec::from_iter(versions.flatten().filter(|it| allows(it))) {
                    allowing if allowing.is_empty() => {
                        "no state lets this source reach this backend"
                    }
                    allowing if !allowing.iter().any(|it| is_answerable(it)) => {
                        "it was not masqueraded"
                    }
                    _ => return Ok(()),
                }
            }
            _ if self.excuses_losses => return Ok(()),
            _ => {
                let serves = |it: &Frontend| {
                    !self.may_refuse(it, packet) && !self.backends(it, packet).is_empty()
                };
                if fate == Fate::Untouched && versions.clone().all(|it| it.is_some()) {
                    "it left untranslated"
                } else if versions.all(|it| it.is_some_and(serves)) {
                    "every state serves this source"
                } else {
                    return Ok(());
                }
            }
        };
        let damage = if self.excuses_losses {
            " after damage"
        } else {
            ""
        };
        Err(format!("{packet:?} met {fate:?}{damage}, but {fault}"))
    }

    /// No state has the frontend without refusing the packet.
    pub fn always_refuses(&self, key: FrontendKey, packet: &Packet) -> bool {
        (self.versions(key, packet)).all(|it| it.is_some_and(|it| !self.may_admit(it, packet)))
    }

    /// No state has the frontend, and refuses the packet.
    pub fn never_refuses(&self, key: FrontendKey, packet: &Packet) -> bool {
        !self
            .versions(key, packet)
            .flatten()
            .any(|it| self.may_refuse(it, packet))
    }

    /// Each state may have a range's port in another block.
    fn versions(
        &self,
        key: FrontendKey,
        packet: &Packet,
    ) -> impl Iterator<Item = Option<&Frontend>> + Clone {
        let blocks = FrontendKey::new(packet.target, packet.protocol).blocks();
        self.states
            .iter()
            .map(move |state| match key.span.is_block() {
                true => blocks.iter().find_map(|block| state.get(block)),
                false => state.get(&key),
            })
    }

    fn may_admit(&self, frontend: &Frontend, packet: &Packet) -> bool {
        self.may_decide(frontend, packet, true)
    }

    fn may_refuse(&self, frontend: &Frontend, packet: &Packet) -> bool {
        let mut own_tests = frontend.guard.iter().flat_map(|guard| guard.own_tests());
        let has_allow_list = own_tests.any(|it| it.role == Role::Allow && it.lists.is_some());
        (self.lists_are_unreadable && has_allow_list) || self.may_decide(frontend, packet, false)
    }

    /// Under some mixture of the versions of the lists and of the Nodes.
    fn may_decide(&self, frontend: &Frontend, packet: &Packet, to_admit: bool) -> bool {
        let Some(guard) = &frontend.guard else {
            return to_admit;
        };
        self.lists.iter().any(|of_feed| {
            self.lists.iter().any(|of_others| {
                let mut lists = of_others.clone();
                lists.set("feed".into(), of_feed.get("feed").clone());
                (self.sources.iter())
                    .any(|sources| admits(guard, packet, sources, &lists) == to_admit)
            })
        })
    }

    fn is_pod(&self, packet: &Packet) -> bool {
        match &self.cluster.node_rules().pods[Family::of(packet.source.ip())] {
            Some(PodTest::Source(range)) => range.contains(&packet.source.ip()),
            Some(PodTest::Link(pattern)) => pattern.matches(packet.link),
            None => false,
        }
    }

    fn backends<'f>(&self, frontend: &'f Frontend, packet: &Packet) -> &'f [Backend] {
        match &frontend.local_backends {
            Some(local) if !self.is_pod(packet) => local,
            _ => &frontend.backends,
        }
    }
}
