//! Remembers what the kernel's rules do with each frontend, and judges conntrack entries by
//! that. It does no I/O.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::list_changes::{ListChange, is_tightened};
use super::suspects::{Concerns, Suspects, Urgency};
use crate::firewall::{Arrival, Client, Guard, ListState, Lists};
use crate::model::{Action, Backend, Family, FrontendKey, ListName, PerFamily, Protocol};
use crate::netlink::conntrack::Flow;
use crate::plan::{Frontend, NodeView};

/// What a sweep does with one conntrack entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disposal {
    Keep,
    /// The entry leads where the rules would no longer send it.
    Stale,
    /// The guard no longer admits the client.
    Excluded,
    /// The connection goes on, but fails this frontend's audited check.
    Audited(FrontendKey),
}

#[derive(Default)]
pub struct Ledger {
    frontends: HashMap<FrontendKey, Served>,
    /// The guards that the kernel is about to get, where they differ from those that it has.
    expected_guards: HashMap<FrontendKey, Option<Arc<Guard>>>,
    /// The newest, which the kernel may not have yet.
    lists: Lists,
    /// What has been done to each list since the kernel last had its newest version.
    list_changes: HashMap<ListName, PerFamily<ListChange>>,
    /// Changes that are in force, and that may concern no guard.
    unsifted: PerFamily<HashMap<ListName, ListChange>>,
    expected_node: Arc<NodeView>,
    node: Arc<NodeView>,
    suspects: PerFamily<Suspects>,
    /// Until every Service and list has been told, a verdict could rest on half of the facts.
    resumed: bool,
}

/// What the rules do with one frontend. It shares every list with the plan that it came from.
#[derive(Clone, PartialEq, Eq)]
struct Served {
    /// For UDP these are all endpoints whose flows may go on, which includes those that get no
    /// new flows. Sorted, as is the next.
    backends: Arc<[Backend]>,
    local_backends: Option<Arc<[Backend]>>,
    guard: Option<Arc<Guard>>,
}

impl Served {
    fn new(frontend: &Frontend) -> Self {
        let (backends, local_backends) = match &frontend.serving {
            Some(serving) => (serving.clone(), None),
            None => (frontend.backends.clone(), frontend.local_backends.clone()),
        };
        Self {
            backends,
            local_backends,
            guard: guard_of_open_connections(frontend),
        }
    }

    fn leads_to(&self, flow: &Flow) -> bool {
        let server = Backend::from(flow.server);
        let holds = |list: &Arc<[Backend]>| match list.first() {
            Some(first) if first.keeps_port() => {
                server.port == flow.dialled.port()
                    && (list.binary_search_by_key(&server.address, |it| it.address)).is_ok()
            }
            _ => list.binary_search(&server).is_ok(),
        };
        holds(&self.backends) || self.local_backends.as_ref().is_some_and(holds)
    }
}

fn guard_of_open_connections(frontend: &Frontend) -> Option<Arc<Guard>> {
    let guard = frontend.guard.as_ref()?;
    let mut actions = [Action::Enforce, Action::Audit].into_iter();
    (actions.any(|it| guard.judges_open_connections(it))).then(|| guard.clone())
}

/// Compares a frontend's old and new values. One port's frontends come in a row and share their
/// lists, so remembering the last answer saves comparing those lists for each of them.
struct Comparison<T: ?Sized> {
    last: Option<(Arc<T>, Arc<T>, bool)>,
    test: fn(&T, &T) -> bool,
}

impl<T: ?Sized> Comparison<T> {
    fn new(test: fn(&T, &T) -> bool) -> Self {
        Self { last: None, test }
    }

    /// The test must be one that a value passes against itself.
    fn holds(&mut self, old: &Arc<T>, new: &Arc<T>) -> bool {
        match &self.last {
            _ if Arc::ptr_eq(old, new) => true,
            Some((was, is, answer)) if Arc::ptr_eq(was, old) && Arc::ptr_eq(is, new) => *answer,
            _ => {
                let answer = (self.test)(old, new);
                self.last = Some((old.clone(), new.clone(), answer));
                answer
            }
        }
    }
}

impl Ledger {
    pub fn expect_guards(&mut self, frontends: &[Frontend]) {
        for frontend in frontends {
            let Some(served) = self.frontends.get(&frontend.key) else {
                continue;
            };
            let guard = guard_of_open_connections(frontend);
            if guard.as_ref().map(Arc::as_ptr) == served.guard.as_ref().map(Arc::as_ptr) {
                self.expected_guards.remove(&frontend.key);
            } else {
                self.expected_guards.insert(frontend.key, guard);
            }
        }
    }

    pub fn expect_list(&mut self, name: ListName, state: ListState) {
        let changes = self.list_changes.entry(name.clone()).or_default();
        for family in Family::ALL {
            changes[family] |= ListChange::between(self.lists.get(&name), &state, family);
        }
        self.lists.set(name, state);
    }

    pub fn expect_node(&mut self, node: Arc<NodeView>) {
        self.expected_node = node;
    }

    pub fn service_changed(&mut self, old: &[Frontend], new: &[Frontend]) {
        let mut backends_stay = Comparison::new(all_stay);
        let mut local_backends_stay = Comparison::new(all_stay);
        let mut same_guard = Comparison::new(Guard::eq);
        for frontend in new {
            let key = frontend.key;
            let is = Served::new(frontend);
            let expected = self.expected_guards.get(&key);
            if expected.is_some_and(|it| {
                it.as_ref().map(Arc::as_ptr) == is.guard.as_ref().map(Arc::as_ptr)
            }) {
                self.expected_guards.remove(&key);
            }
            let was = self.frontends.insert(key, is.clone());
            let lost_backend = was.as_ref().is_some_and(|was| {
                let local = match (&was.local_backends, &is.local_backends) {
                    (Some(old), Some(new)) => local_backends_stay.holds(old, new),
                    (old, _) => old.is_none(),
                };
                !(local && backends_stay.holds(&was.backends, &is.backends))
            });
            let was_guard = was.as_ref().and_then(|was| was.guard.as_ref());
            let new_guard = (is.guard.as_ref())
                .is_some_and(|new| !was_guard.is_some_and(|old| same_guard.holds(old, new)));
            let was_served = was.is_some();
            // Packets that came while nothing served them may have left untranslated entries.
            let opened = was.is_none_or(|was| was.backends.is_empty() && !is.backends.is_empty());
            let udp = key.protocol == Protocol::Udp;
            let concerns = Concerns {
                udp: udp && (opened || lost_backend),
                handshakes: !udp && (opened || lost_backend),
                sources: new_guard,
            };
            // The SYNs that an ejected backend has swallowed are sent again within the second.
            let is_ejection = lost_backend && frontend.has_ejections();
            let urgency = if (new_guard && was_served) || is_ejection {
                Urgency::Immediate
            } else if udp || opened || new_guard {
                Urgency::Prompt
            } else {
                Urgency::Leisurely
            };
            self.suspect(key, concerns, urgency);
        }

        let kept: HashSet<_> = new.iter().map(|frontend| frontend.key).collect();
        for frontend in old.iter().filter(|it| !kept.contains(&it.key)) {
            // If the entry differs, another Service has taken the frontend already.
            if self.frontends.get(&frontend.key) == Some(&Served::new(frontend)) {
                self.remove_frontend(frontend.key);
            }
        }
    }

    pub fn remove_frontend(&mut self, key: FrontendKey) {
        self.frontends.remove(&key);
        self.expected_guards.remove(&key);
        // This one is kept before `resume` too, because nothing else remembers the frontend.
        match key.protocol {
            Protocol::Udp => self.suspects[key.family()].add(key, Concerns::UDP, Urgency::Prompt),
            _ => self.suspects[key.family()].add(key, Concerns::HANDSHAKES, Urgency::Leisurely),
        }
    }

    fn suspect(&mut self, key: FrontendKey, concerns: Concerns, urgency: Urgency) {
        if self.resumed && concerns != Concerns::default() {
            self.suspects[key.family()].add(key, concerns, urgency);
        }
    }

    /// `in_force` is the version that the kernel has, if that is known.
    pub fn list_changed(&mut self, name: &ListName, in_force: Option<&ListState>) {
        let Some(&changes) = self.list_changes.get(name) else {
            return;
        };
        for family in Family::ALL {
            if changes[family] != ListChange::default() {
                *self.unsifted[family].entry(name.clone()).or_default() |= changes[family];
            }
        }
        if in_force.is_some_and(|it| it.is_same_version(self.lists.get(name))) {
            self.list_changes.remove(name);
        }
    }

    pub fn has_unsifted_lists(&self) -> bool {
        Family::ALL
            .into_iter()
            .any(|it| !self.unsifted[it].is_empty())
    }

    /// Suspects the frontends whose guards the lists' changes have tightened. It visits every
    /// frontend, so it is left to the sweeping thread.
    pub fn sift_lists(&mut self) {
        if !self.has_unsifted_lists() {
            return;
        }
        let changes = std::mem::take(&mut self.unsifted);
        let mut known = HashMap::default();
        for (&key, served) in &self.frontends {
            let Some(guard) = &served.guard else { continue };
            let family = key.family();
            let is_tightened = || {
                guard
                    .tests()
                    .any(|test| is_tightened(test, &changes[family]))
            };
            if *known
                .entry((Arc::as_ptr(guard), family))
                .or_insert_with(is_tightened)
            {
                self.suspects[family].add(key, Concerns::SOURCES, Urgency::Immediate);
            }
        }
    }

    pub fn node_changed(&mut self, node: Arc<NodeView>) {
        let old = std::mem::replace(&mut self.node, node);
        let (was, is) = (&old.sources, &self.node.sources);
        for family in Family::ALL {
            let suspects = &mut self.suspects[family];
            if old.node_port_addresses[family] != self.node.node_port_addresses[family] {
                suspects.add_former_node_port_addresses(&old.node_port_addresses[family]);
            }
            let (_, former_nodes) = was.nodes[family].changes_to(&is.nodes[family]);
            let (_, former_pods) = was.pods[family].changes_to(&is.pods[family]);
            if !former_nodes.is_empty() || !former_pods.is_empty() || was.uplinks != is.uplinks {
                suspects.add_all_sources();
            }
        }
    }

    pub fn resume(&mut self) {
        self.resumed = true;
        self.suspect_everything();
    }

    fn suspect_everything(&mut self) {
        for family in Family::ALL {
            self.suspects[family].add_everything();
        }
    }

    /// How soon a sweep is needed, if one is.
    pub fn urgency(&self) -> Option<Urgency> {
        let urgencies = Family::ALL.map(|family| self.suspects[family].urgency);
        urgencies
            .into_iter()
            .max()
            .flatten()
            .filter(|_| self.resumed)
    }

    /// Takes what has changed since the last sweep, with the dumps that it calls for.
    pub fn take_suspects(&mut self, family: Family) -> Suspects {
        let mut suspects = std::mem::take(&mut self.suspects[family]);
        if suspects.reach_beyond_named_frontends() {
            for (key, served) in (self.frontends.iter()).filter(|(key, _)| key.family() == family) {
                let concerns = suspects.concerns_of(key, served.guard.as_deref());
                suspects.all_concerns |= concerns;
            }
        }
        suspects
    }

    /// Puts back the suspects of a sweep that failed.
    pub fn restore_suspects(&mut self, family: Family, suspects: Suspects) {
        self.suspects[family].merge(suspects);
    }

    pub fn serves(&self, flow: &Flow) -> bool {
        self.frontend_of(flow).is_some()
    }

    fn frontend_of(&self, flow: &Flow) -> Option<(&FrontendKey, &Served)> {
        let find = |key| self.frontends.get_key_value(&key);
        (flow.dialled_key()).resolve(&self.node.node_port_addresses, find)
    }

    /// `link_to` gives the link that leads to a client, since an entry does not record the one that
    /// its packets come by. It is asked only where that decides.
    pub fn judge(
        &self,
        flow: &Flow,
        suspects: &Suspects,
        link_to: impl FnOnce(IpAddr) -> Option<String>,
    ) -> Disposal {
        let dialled = flow.dialled_key();
        let node_port_addresses = &self.node.node_port_addresses;
        let served = self.frontend_of(flow);

        let concerns_of = |key| {
            let served = self.frontends.get(&key);
            let guard = served.and_then(|served| served.guard.as_deref());
            match served {
                Some(_) => suspects.concerns_of(&key, guard),
                None => suspects.concerns_of_named(&key),
            }
        };
        let mut concerns = concerns_of(dialled);
        if node_port_addresses.contains(dialled.address)
            || suspects.was_node_port_address(dialled.address)
        {
            concerns |= concerns_of(dialled.as_node_port());
        }

        if served.is_none_or(|(key, _)| key.span.is_block()) {
            dialled
                .blocks()
                .into_iter()
                .for_each(|block| concerns |= concerns_of(block));
        }

        let by_source = match served {
            Some((key, served)) if concerns.sources => {
                self.judge_source(flow, *key, served, link_to)
            }
            _ => Disposal::Keep,
        };
        let may_be_stale = match flow.protocol {
            Protocol::Udp => concerns.udp,
            // A SYN's retransmissions follow its entry, wherever that leads.
            Protocol::Tcp | Protocol::Sctp => concerns.handshakes && !flow.answered,
        };
        let misdirected = match served {
            Some((_, served)) => !served.leads_to(flow),
            // With the frontend gone, an untranslated flow goes where it should.
            None => flow.is_translated(),
        };
        if may_be_stale && misdirected {
            Disposal::Stale
        } else {
            by_source
        }
    }

    fn judge_source(
        &self,
        flow: &Flow,
        key: FrontendKey,
        served: &Served,
        link_to: impl FnOnce(IpAddr) -> Option<String>,
    ) -> Disposal {
        let Some(guard) = self.expected_guards.get(&key).unwrap_or(&served.guard) else {
            return Disposal::Keep;
        };
        if flow.closed || flow.dialled.ip().is_loopback() {
            return Disposal::Keep;
        }
        let address = flow.client.ip();
        let judge = |arrival: Arrival| {
            let client = Client { address, arrival };
            let standing = self.expected_node.sources.standing(client);
            let fails = |action| {
                let mut findings = guard.findings(action, address, standing, &self.lists);
                guard.judges_open_connections(action)
                    && findings.any(|it| !it.admits && it.is_certain(&self.lists))
            };
            if fails(Action::Enforce) {
                Disposal::Excluded
            } else if fails(Action::Audit) {
                Disposal::Audited(key)
            } else {
                Disposal::Keep
            }
        };
        let from_outside = judge(Arrival::Outside);
        if from_outside == Disposal::Keep || from_outside == judge(Arrival::Innermost) {
            return from_outside;
        }
        match link_to(address) {
            Some(link) => judge(Arrival::Link(&link)),
            None => judge(Arrival::ByAddress),
        }
    }
}

/// Whether every backend of the first sorted list is in the second.
fn all_stay(old: &[Backend], new: &[Backend]) -> bool {
    let mut candidates = new.iter();
    old.iter().all(|kept| candidates.any(|it| it == kept))
}
