//! Keeps every Service's guards up to date with the lists, policies and Namespaces.
//!
//! Each `note_*` method only records what has changed. [`Firewall::revise`] then does the work once
//! for a whole burst, so that a thousand policies cost one pass over the Services.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::blocks;
use super::catalogue::{self, Catalogue};
use super::composer::{Composer, Demands, KeptTests};
use super::kept::revive;
use super::lists::{Gaps, List};
use super::policies::{self, Policies, Policy};
use super::source_rules::GUARDED_KINDS;
use super::{
    Guard, KeptLimit, KeptRestrictions, KeptTest, ListState, Lists, Restricted, Role, SourceLimit,
    SourceRules, Standing, Test, label,
};
use crate::model::{
    Action, Family, FrontendKey, Kind, ListName, ObjectId, Objects, PerFamily, PortRange, Ranges,
    Scope, Service, ServicePort, SourceRangeList,
};

#[derive(Debug)]
pub struct Firewall {
    pub(super) has_api_server: bool,
    catalogue: Catalogue,
    lists: Lists,
    /// For each list that lacks some, the parts that its head names in vain.
    missing_parts: BTreeMap<ListName, Vec<ListName>>,
    /// For each list whose entries expire, the time in which it stays as it is.
    periods: BTreeMap<ListName, Range<Timestamp>>,
    /// It rises whenever some list may differ.
    list_revisions: u64,
    policies: Policies,
    /// Those that refuse an address of `node_network`, and have no `except`.
    refusing_nodes: BTreeSet<CompactString>,
    node_network: Ranges,
    kept: Option<Kept>,
    /// Merging a long list is slow, so it is not done again when only policies change.
    restrictions: HashMap<Arc<ObjectId>, Restricted>,
    by_service: HashMap<Arc<ObjectId>, Arc<SourceRules>>,
    limits: HashMap<Arc<ObjectId>, Box<[Arc<SourceLimit>]>>,
    /// Of the Services that have port ranges.
    blocks: HashMap<Arc<ObjectId>, Box<[ServicePort]>>,
    composer: Composer,
    stale: Stale,
}

#[derive(Debug)]
struct Kept {
    found: KeptRestrictions,
    /// For a frontend that is new. Nothing says which policies select it, so all apply.
    all: PerFamily<BTreeSet<KeptTest>>,
    all_limits: BTreeSet<KeptLimit>,
    /// The lists whose labels differ from their names.
    long_names: HashMap<CompactString, ListName>,
}

impl Kept {
    fn name_of(&self, label: &CompactString) -> ListName {
        self.long_names.get(label).unwrap_or(label).clone()
    }
}

#[derive(Debug, Default)]
struct Stale {
    lists: BTreeSet<ListName>,
    policies: BTreeSet<CompactString>,
    namespaces: HashSet<CompactString>,
    services: HashSet<Arc<ObjectId>>,
    node_network: bool,
    everything: bool,
}

/// Whether a Service has won a frontend that it claims.
pub type Wins<'a> = &'a dyn Fn(&ObjectId, &FrontendKey) -> bool;

/// What differs after a revision.
#[derive(Debug, Default)]
pub struct Revision {
    /// The Services whose guards differ, or whose problems may.
    pub services: Vec<Arc<ObjectId>>,
    /// The lists whose state differs. Editing a list touches none of its Services.
    pub lists: Vec<ListName>,
    /// The lists and policies whose problems may differ.
    pub objects: Vec<(Kind, CompactString)>,
}

impl Firewall {
    pub fn new(has_api_server: bool) -> Self {
        Self {
            has_api_server,
            catalogue: Catalogue::default(),
            lists: Lists::default(),
            missing_parts: BTreeMap::new(),
            periods: BTreeMap::new(),
            list_revisions: 0,
            policies: Policies::new(),
            refusing_nodes: BTreeSet::new(),
            node_network: Ranges::nobody(),
            kept: None,
            restrictions: HashMap::default(),
            by_service: HashMap::default(),
            limits: HashMap::default(),
            blocks: HashMap::default(),
            composer: Composer::default(),
            stale: Stale::default(),
        }
    }

    pub fn lists(&self) -> &Lists {
        &self.lists
    }

    pub fn list_revisions(&self) -> u64 {
        self.list_revisions
    }

    /// When an entry of some list next ends. It is [`Timestamp::MAX`] if all have ended, and `None`
    /// if no entry has an end.
    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.periods.values().map(|period| period.end).min()
    }

    /// What a Service demands by itself.
    pub fn restricted(&self, id: &ObjectId) -> Option<&Restricted> {
        self.restrictions.get(id)
    }

    pub fn restricted_services(&self) -> impl Iterator<Item = &Arc<ObjectId>> {
        self.restrictions.keys()
    }

    pub fn source_rules(&self, id: &ObjectId) -> Option<&Arc<SourceRules>> {
        self.by_service.get(id)
    }

    /// Its own, and those of the policies that select it.
    pub fn limits(&self, id: &ObjectId) -> &[Arc<SourceLimit>] {
        self.limits.get(id).map_or(&[], |limits| limits)
    }

    /// The Service's port ranges, in order. All ports of a block have the same guard and limits.
    pub fn blocks(&self, id: &ObjectId) -> &[ServicePort] {
        self.blocks.get(id).map_or(&[], |it| it)
    }

    /// The limits that stand in, on one frontend, for those of policies that cannot be read.
    pub fn kept_limits(&self, frontend: &FrontendKey, objects: &Objects) -> Vec<Arc<SourceLimit>> {
        let Some(kept) = self.kept_policies(objects) else {
            return Vec::new();
        };
        let limits = match kept.found.limits.get(frontend) {
            Some(limits) => limits,
            None if kept.found.by_frontend.contains_key(frontend) => return Vec::new(),
            None => &kept.all_limits,
        };
        let revive = |limit: &KeptLimit| limit.revive(&self.lists, |label| kept.name_of(label));
        limits.iter().map(revive).collect()
    }

    /// Whether what the kernel held at the start stands in for something unreadable.
    pub fn has_kept(&self) -> bool {
        self.kept.is_some()
    }

    /// The same, if that is more than nothing.
    pub fn keeps_anything(&self, objects: &Objects) -> bool {
        self.kept.as_ref().is_some_and(|Kept { found, .. }| {
            (objects[Kind::SourceRangePolicy].is_unreadable() && found.has_policies())
                || (objects[Kind::SourceRangeList].is_unreadable() && !found.lists.is_empty())
        })
    }

    pub(super) fn policies(&self) -> &Policies {
        &self.policies
    }

    pub(super) fn missing_parts(&self, list: &str) -> &[ListName] {
        self.missing_parts.get(list).map_or(&[], |parts| parts)
    }

    pub(super) fn refuses_node_network(&self, policy: &str) -> bool {
        self.refusing_nodes.contains(policy)
    }

    pub fn note_service(&mut self, id: &Arc<ObjectId>, restricted: Option<Restricted>) {
        match restricted {
            Some(restricted) => self.restrictions.insert(id.clone(), restricted),
            None => self.restrictions.remove(id),
        };
        self.stale.services.insert(id.clone());
    }

    pub fn note_list(
        &mut self,
        object: &ListName,
        old: Option<&SourceRangeList>,
        new: Option<&SourceRangeList>,
    ) {
        self.stale
            .lists
            .extend(self.catalogue.replace(object, old, new));
    }

    /// Returns whether some list differs by that.
    pub fn note_time(&mut self, now: Timestamp) -> bool {
        self.lists.now = now;
        let over = self.periods.iter().filter(|(_, it)| !it.contains(&now));
        self.stale.lists.extend(over.map(|(name, _)| name.clone()));
        !self.stale.lists.is_empty()
    }

    pub fn note_policy(&mut self, name: &CompactString) {
        self.stale.policies.insert(name.clone());
    }

    pub fn note_namespace(&mut self, name: &CompactString) {
        self.stale.namespaces.insert(name.clone());
    }

    /// Some of the addresses that the nodes have among their neighbours.
    pub fn note_node_network(&mut self, network: Ranges) {
        self.stale.node_network |= self.node_network != network;
        self.node_network = network;
    }

    /// Lists, policies or Namespaces have become readable, or unreadable.
    pub fn note_readability(&mut self) {
        self.stale.everything = true;
    }

    pub fn keep(&mut self, found: KeptRestrictions) {
        let names = self
            .lists
            .iter()
            .map(|(name, _)| (label(name), name.clone()));
        self.kept = Some(Kept {
            all: found.all_tests(),
            all_limits: found.limits.values().flatten().cloned().collect(),
            long_names: names.filter(|(label, name)| label != name).collect(),
            found,
        });
        self.stale.everything = true;
    }

    pub fn revise(&mut self, objects: &Objects, wins: Wins) -> Revision {
        let mut stale = std::mem::take(&mut self.stale);
        let mut revision = Revision::default();
        let had_kept_limits = self.has_kept_limits();
        if stale.everything {
            self.suspect_everything(&mut stale, objects);
        }
        self.add_unreadable_lists(&mut stale, objects);
        let appeared_or_gone = self.revise_lists(&stale, objects, &mut revision);
        let changed = self.revise_policies(&stale, &appeared_or_gone, objects, &mut revision);
        self.revise_node_refusals(&stale, &mut revision);

        if !appeared_or_gone.is_empty() {
            let names_one = |own: &Restricted| {
                let mut uses = own.tests.iter().flat_map(Test::named_lists);
                uses.any(|list| appeared_or_gone.contains(&list.name))
            };
            let users = self.restrictions.iter().filter(|(_, own)| names_one(own));
            let users = Vec::from_iter(users.map(|(id, _)| id.clone()));
            revision.services.extend(users.iter().cloned());
            stale.services.extend(users);
        }
        self.add_selected_services(&mut stale, &changed, objects);
        if stale.everything && (had_kept_limits || self.has_kept_limits()) {
            revision.services.extend(stale.services.iter().cloned());
        }
        self.revise_services(stale.services, objects, wins, &mut revision);
        // Hash maps have no order, and the same changes should always lead to the same work.
        revision.services.sort_unstable();
        revision.services.dedup();
        revision
    }

    fn has_kept_limits(&self) -> bool {
        (self.kept.as_ref()).is_some_and(|kept| !kept.all_limits.is_empty())
    }

    fn suspect_everything(&mut self, stale: &mut Stale, objects: &Objects) {
        let kinds = [Kind::SourceRangeList, Kind::SourceRangePolicy];
        if !kinds.iter().any(|&kind| objects[kind].is_unreadable()) {
            self.kept = None;
        }
        (stale.lists).extend(self.lists.iter().map(|(name, _)| name.clone()));
        let kept = self.kept.iter().flat_map(|kept| kept.found.lists.keys());
        stale.lists.extend(kept.cloned());
        stale.policies.extend(self.policies.keys().cloned());
        (stale.services).extend(objects[Kind::Service].iter().map(|(id, _)| id.clone()));
    }

    /// While lists cannot be read, each that is named gets a state that says so.
    fn add_unreadable_lists(&self, stale: &mut Stale, objects: &Objects) {
        if !objects[Kind::SourceRangeList].is_unreadable() {
            return;
        }
        let policies = stale.policies.iter().filter_map(|it| objects.policy(it));
        let services = stale.services.iter().filter_map(|it| objects.service(it));
        let restrictions = services.filter_map(|it| it.restriction.as_deref());
        let named = (policies.flat_map(|it| it.named_lists()))
            .chain(restrictions.flat_map(|it| it.named_lists()));
        (stale.lists).extend(named.flat_map(|(_, named)| named.names.iter().cloned()));
    }

    /// Returns the lists that have come or gone, or whose gaps differ.
    fn revise_lists(
        &mut self,
        stale: &Stale,
        objects: &Objects,
        revision: &mut Revision,
    ) -> HashSet<ListName> {
        let mut appeared_or_gone = HashSet::default();
        for name in &stale.lists {
            self.list_revisions += 1;
            let assembly = self.catalogue.assemble(name, objects);
            let old = self.lists.get(name);
            let new = if assembly.objects.is_empty() {
                self.stand_in(name, objects)
            } else {
                ListState::Read(catalogue::merge(assembly.objects, old, self.lists.now))
            };
            if !new.is_alike(old)
                || new.has_invalid_entries() != old.has_invalid_entries()
                || assembly.missing_parts != self.missing_parts(name)
            {
                appeared_or_gone.insert(name.clone());
                revision.objects.push((Kind::SourceRangeList, name.clone()));
            }
            if !new.is_alike(old)
                || new.listing() != old.listing()
                || new.addresses() != old.addresses()
            {
                revision.lists.push(name.clone());
            }
            self.periods.remove(name);
            if let ListState::Read(list) = &new {
                (self.periods).extend(list.period.clone().map(|period| (name.clone(), period)));
            }
            self.lists.set(name.clone(), new);
            match assembly.missing_parts.is_empty() {
                true => self.missing_parts.remove(name),
                false => self
                    .missing_parts
                    .insert(name.clone(), assembly.missing_parts),
            };
        }
        appeared_or_gone
    }

    /// The state of a list that no object makes.
    fn stand_in(&self, name: &ListName, objects: &Objects) -> ListState {
        if !objects[Kind::SourceRangeList].is_unreadable() {
            return ListState::Missing;
        }
        match self
            .kept
            .as_ref()
            .and_then(|kept| kept.found.lists.get(&label(name)))
        {
            Some(listing) => {
                ListState::Read(List::new(listing.clone(), Vec::new(), self.lists.now))
            }
            None => ListState::Unreadable,
        }
    }

    fn gaps_in(&self, list: &str) -> Gaps {
        let state = self.lists.get(list);
        Gaps {
            is_incomplete: state.addresses().is_none() || !self.missing_parts(list).is_empty(),
            has_invalid_entries: state.has_invalid_entries(),
        }
    }

    /// Returns the old and the new version of each policy that differs.
    fn revise_policies(
        &mut self,
        stale: &Stale,
        appeared_or_gone: &HashSet<ListName>,
        objects: &Objects,
        revision: &mut Revision,
    ) -> Vec<Arc<Policy>> {
        let mut names = stale.policies.clone();
        if !appeared_or_gone.is_empty() {
            let users = self.policies.values();
            let users = users.filter(|it| it.names_list(|list| appeared_or_gone.contains(list)));
            names.extend(users.map(|policy| policy.name.clone()));
        }
        let mut changed = Vec::new();
        for name in names {
            let make = |spec: &Arc<_>| {
                Policy::new(&name, Arc::clone(spec), &self.lists, |it| self.gaps_in(it))
            };
            let new = objects.policy(&name).map(make);
            if self.policies.get(&name).map(Arc::as_ref) != new.as_ref() {
                changed.extend(self.policies.remove(&name));
                if let Some(new) = new.map(Arc::new) {
                    self.policies.insert(name.clone(), new.clone());
                    changed.push(new);
                }
            }
            revision.objects.push((Kind::SourceRangePolicy, name));
        }
        changed
    }

    fn revise_node_refusals(&mut self, stale: &Stale, revision: &mut Revision) {
        if !stale.node_network && stale.policies.is_empty() && revision.lists.is_empty() {
            return;
        }
        let refusing = self
            .policies
            .values()
            .filter(|it| self.refuses_neighbours(it));
        let refusing = BTreeSet::from_iter(refusing.map(|policy| policy.name.clone()));
        let flipped = refusing.symmetric_difference(&self.refusing_nodes);
        (revision.objects).extend(flipped.map(|name| (Kind::SourceRangePolicy, name.clone())));
        self.refusing_nodes = refusing;
    }

    /// The nodes themselves are exempt. If they would not pass otherwise, nor will their neighbours.
    fn refuses_neighbours(&self, policy: &Policy) -> bool {
        if policy.spec.except.is_some() || policy.spec.scope != Scope::All {
            return false;
        }
        let guard = Guard::new(Vec::new(), Arc::new(policy.tests.clone()), false);
        Family::ALL.into_iter().any(|family| {
            let network = &*self.node_network[family];
            guard.admitted_among(network.clone(), Standing::Outsider, &self.lists) != *network
        })
    }

    /// Adds the Services that a changed policy or Namespace may bear on.
    fn add_selected_services(&self, stale: &mut Stale, changed: &[Arc<Policy>], objects: &Objects) {
        if !self.policies.values().any(|it| it.needs_namespace_labels()) {
            stale.namespaces.clear();
        }
        if changed.is_empty() && stale.namespaces.is_empty() {
            return;
        }
        let mut by_namespace = HashMap::default();
        for (id, _) in objects[Kind::Service].iter() {
            let Some(service) = objects.service(id) else {
                continue;
            };
            if stale.services.contains(id) {
                continue;
            }
            let candidates = by_namespace.entry(&id.namespace).or_insert_with(|| {
                policies::of_namespace(changed.iter(), &id.namespace, objects, self.has_api_server)
            });
            let selects =
                |policy: &&Arc<Policy>| policy.spec.service_selector.matches(&service.labels);
            if stale.namespaces.contains(&id.namespace) || candidates.iter().any(selects) {
                stale.services.insert(id.clone());
            }
        }
    }

    fn revise_services(
        &mut self,
        services: HashSet<Arc<ObjectId>>,
        objects: &Objects,
        wins: Wins,
        revision: &mut Revision,
    ) {
        let mut composer = std::mem::take(&mut self.composer);
        if !revision.objects.is_empty() {
            composer.forget();
        }
        let mut by_namespace = HashMap::default();
        let mut revised = Vec::with_capacity(services.len());
        for id in &services {
            let (mut limits, mut blocks) = (Vec::new(), Box::default());
            let rules = objects.service(id).and_then(|service| {
                let candidates = by_namespace.entry(&id.namespace).or_insert_with(|| {
                    policies::of_namespace(
                        self.policies.values(),
                        &id.namespace,
                        objects,
                        self.has_api_server,
                    )
                });
                let selected = candidates.iter().copied();
                let selected = Vec::from_iter(
                    selected.filter(|it| it.spec.service_selector.matches(&service.labels)),
                );
                limits.extend(
                    service
                        .limits
                        .iter()
                        .flat_map(|own| SourceLimit::of_service(own)),
                );
                limits.extend(selected.iter().flat_map(|it| &it.limits).cloned());
                let demands = Demands {
                    own: self
                        .restrictions
                        .get(id)
                        .map(|own| (own, self.deny_gaps(own))),
                    policies: selected,
                    kept: KeptTests::default(),
                };
                let apart = demands
                    .port_ranges()
                    .chain(self.kept_blocks(service, objects));
                blocks = blocks::cut(&service.port_ranges, apart);
                let ports = service.ports.iter().chain(&blocks);
                let kept_on = |port: &_| self.kept_tests((id, service, port), objects, wins);
                composer.compose(demands, ports, kept_on, &self.lists)
            });
            if self.by_service.get(id) != rules.as_ref()
                || self.limits(id) != limits
                || *self.blocks(id) != *blocks
            {
                revised.push((id, rules, limits, blocks));
            }
        }
        self.composer = composer;
        for (id, rules, limits, blocks) in revised {
            match blocks.is_empty() {
                true => self.blocks.remove(id),
                false => self.blocks.insert(id.clone(), blocks),
            };
            match limits.is_empty() {
                true => self.limits.remove(id),
                false => self.limits.insert(id.clone(), limits.into()),
            };
            match rules {
                Some(rules) => self.by_service.insert(id.clone(), rules),
                None => self.by_service.remove(id),
            };
            revision.services.push(id.clone());
        }
    }

    fn deny_gaps(&self, own: &Restricted) -> Gaps {
        let tests = own.tests.iter();
        let denying = tests.filter(|it| it.role == Role::Deny && it.action == Action::Enforce);
        Gaps::of_all(
            denying
                .flat_map(Test::named_lists)
                .map(|it| self.gaps_in(&it.name)),
        )
    }

    fn kept_policies(&self, objects: &Objects) -> Option<&Kept> {
        let is_unreadable = objects[Kind::SourceRangePolicy].is_unreadable();
        self.kept.as_ref().filter(|_| is_unreadable)
    }

    /// The kernel's own blocks tell where the policies that cannot be read begin and end.
    fn kept_blocks(&self, service: &Service, objects: &Objects) -> impl Iterator<Item = PortRange> {
        let kept = self.kept_policies(objects).into_iter();
        let frontends = kept.flat_map(|it| it.found.by_frontend.keys());
        let is_its_own = |key: &&FrontendKey| {
            key.span.is_block() && service.cluster_ips[key.family()] == Some(key.address)
        };
        frontends.filter(is_its_own).map(|key| key.range().into())
    }

    fn kept_tests(
        &self,
        (id, service, port): (&ObjectId, &Service, &ServicePort),
        objects: &Objects,
        wins: Wins,
    ) -> KeptTests {
        let Some(kept) = self.kept_policies(objects) else {
            return KeptTests::default();
        };
        GUARDED_KINDS.map(|kind| {
            let tests = PerFamily::from_fn(|family| {
                let found = (kept.found).tests_of((service, port), kind, family, |it| wins(id, it));
                found.unwrap_or_else(|| kept.all[family].clone())
            });
            revive(&tests, &self.lists, |label| kept.name_of(label))
        })
    }
}
