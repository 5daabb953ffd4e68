//! All that this node knows of the cluster, and which Services each change touches.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use jiff::Timestamp;

use super::claims::Claims;
use super::kernel_room::{KernelRoom, PolicyShapes};
use super::limits::{self, Budgets, Demands};
use super::node::primary_addresses;
use super::peers::Peers;
use super::range_claims::RangeClaims;
use super::selection::{self, Candidate, Supply};
use super::slices::SliceIndex;
use super::{Defence, NodeRules, RareRules, Settings, Steering};
use crate::firewall::{Firewall, Guard, KeptRestrictions, Lists, SourceRules, restrict};
use crate::model::{
    Backend, Change, EndpointSlice, Family, FrontendKey, FrontendKind, Kind, ListName, Node,
    Object, ObjectId, Objects, Parsed, PortKey, Problem, Ranges, Reason, Replaced, Service,
    ServicePort, Store, Stored,
};

/// What some changes came to.
#[derive(Debug, Default)]
pub struct Touched {
    /// The objects that differ or whose problems do, deleted ones too.
    pub objects: Vec<(Kind, Arc<ObjectId>)>,
    /// The Services whose plans may differ. One may be named twice.
    pub services: Vec<Arc<ObjectId>>,
    /// The lists whose state differs. Editing a list touches none of its Services.
    pub lists: Vec<ListName>,
}

#[derive(Debug)]
pub struct Cluster {
    settings: Settings,
    /// False on a host that has none.
    ipv6: bool,
    /// Outlives the Node object, whose deletion should change no packet's fate.
    node: Node,
    objects: Objects,
    peers: Peers,
    pub(super) slice_index: SliceIndex,
    firewall: Firewall,
    /// The Services that have changed since the last revision.
    edited: Vec<Arc<ObjectId>>,
    needs_revision: bool,
    pub(super) kernel_room: KernelRoom,
    pub(super) claims: Claims,
    pub(super) range_claims: RangeClaims,
    /// What the kernel routes to this host itself, as far as that is known.
    local: Ranges,
    /// The Services that have affinity, and ask for failover too.
    sticky_failovers: HashSet<Arc<ObjectId>>,
    pub(super) budgets: Budgets,
    pub(super) steerings: HashMap<Arc<ObjectId>, Steering>,
    pub(super) defences: HashMap<Arc<ObjectId>, Defence>,
}

impl Cluster {
    /// `now` decides which entries of lists have expired.
    pub fn new(settings: Settings, ipv6: bool, now: Timestamp) -> Self {
        let mut cluster = Self {
            firewall: Firewall::new(settings.has_api_server),
            settings,
            ipv6,
            node: Node::default(),
            objects: Objects::default(),
            peers: Peers::new(),
            slice_index: SliceIndex::default(),
            edited: Vec::new(),
            needs_revision: true,
            kernel_room: KernelRoom::new(),
            claims: Claims::default(),
            range_claims: RangeClaims::default(),
            local: Ranges::nobody(),
            sticky_failovers: HashSet::default(),
            budgets: Budgets::new(),
            steerings: HashMap::default(),
            defences: HashMap::default(),
        };
        cluster.note_node_network();
        cluster.set_time(now);
        cluster
    }

    pub fn set_time(&mut self, now: Timestamp) {
        self.needs_revision |= self.firewall.note_time(now);
    }

    /// Takes in the changes, and revises.
    pub fn apply(&mut self, changes: impl IntoIterator<Item = Change>) -> Touched {
        let mut touched = Touched::default();
        for change in changes {
            self.take_in(change, &mut touched);
        }
        self.revise(&mut touched);
        touched
    }

    /// No plan may be made between this and the next [`Self::revise`].
    pub fn take_in(&mut self, change: Change, touched: &mut Touched) {
        let earlier = touched.services.len();
        match change {
            Change::Apply(mut parsed) => {
                if self.settings.ignores_external_ips {
                    leave_out_external_ips(&mut parsed);
                }
                self.edit(parsed.kind, touched, |store| store.put(parsed))
            }
            Change::Delete(kind, id) => self.edit(kind, touched, |store| store.remove(&id)),
            Change::ListBegins(kind) => self.objects[kind].begin_list(),
            Change::ListEnds(kind) => {
                for id in self.objects[kind].unlisted() {
                    self.edit(kind, touched, |store| store.remove(&id));
                }
                self.note_reading(kind, true);
            }
            Change::Unreadable(kind) => self.note_reading(kind, false),
            Change::Synced => {}
        }
        // Hash maps have no order, and the same changes should always lead to the same work.
        touched.services[earlier..].sort_unstable();
    }

    /// Works out what follows from all that was taken in: who restricts whom, and who has room.
    pub fn revise(&mut self, touched: &mut Touched) {
        if !std::mem::take(&mut self.needs_revision) {
            return;
        }
        self.peers.merge();
        let claims = (&self.claims, &self.range_claims);
        let wins = |id: &ObjectId, key: &FrontendKey| winner(claims, key) == Some(id);
        let revision = self.firewall.revise(&self.objects, &wins);
        let mut affected = revision.services;
        let mut asking = std::mem::take(&mut self.edited);
        asking.extend(affected.iter().cloned());
        asking.sort_unstable();
        asking.dedup();
        let mut shapes = PolicyShapes::default();
        for id in &asking {
            let rules = self.firewall.source_rules(id).map(Arc::as_ref);
            let limits = self.firewall.limits(id);
            (self.kernel_room).ask(id, self.objects.service(id), rules, limits, &mut shapes);
        }
        self.kernel_room.share_out(&mut affected);
        affected.sort_unstable();
        touched.services.extend(affected);
        touched.lists.extend(revision.lists);
        for (kind, name) in revision.objects {
            let id = self.objects[kind].shared_id(&ObjectId::new("", &name));
            touched.objects.extend(id.map(|id| (kind, id)));
        }
    }

    /// Lets what the kernel holds stand in for the lists and policies that cannot be read.
    pub fn keep(&mut self, found: KeptRestrictions) {
        self.firewall.keep(found);
        self.needs_revision = true;
    }

    /// True if it differs, and the Service must be planned again.
    pub fn set_defence(&mut self, service: &Arc<ObjectId>, defence: Defence) -> bool {
        let old = match defence == Defence::default() {
            true => self.defences.remove(service),
            false => self.defences.insert(service.clone(), defence.clone()),
        };
        old.unwrap_or_default() != defence
    }

    /// True if it differs, and the Service must be planned again.
    pub fn set_steering(&mut self, service: &Arc<ObjectId>, steering: Steering) -> bool {
        if steering == Steering::default() {
            return self.steerings.remove(service).is_some();
        }
        let differs = self.steerings.get(service) != Some(&steering);
        self.steerings.insert(service.clone(), steering);
        differs
    }

    pub fn needs_revision(&self) -> bool {
        self.needs_revision
    }

    /// Lists or policies cannot be read, and nothing stands in for them yet.
    pub fn wants_kept_restrictions(&self) -> bool {
        let kinds = [Kind::SourceRangeList, Kind::SourceRangePolicy];
        kinds.iter().any(|&it| self.objects[it].is_unreadable()) && !self.firewall.has_kept()
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    pub fn firewall(&self) -> &Firewall {
        &self.firewall
    }

    pub fn lists(&self) -> &Lists {
        self.firewall.lists()
    }

    /// The guards that a Service's frontends have, or would have.
    pub fn guards(&self, id: &ObjectId) -> Option<Arc<SourceRules>> {
        let wanted = self.firewall.source_rules(id)?;
        Some(self.kernel_room.guards(id, wanted, &mut Vec::new()))
    }

    pub fn guard(&self, id: &ObjectId, kind: FrontendKind, port: PortKey) -> Option<Arc<Guard>> {
        self.guards(id)?.guard(kind, port).cloned()
    }

    /// An object's own problems, and those that it has with other objects. A Service's are in its
    /// plan. The object is touched whenever they change.
    pub fn problems(&self, kind: Kind, id: &ObjectId) -> Vec<Problem> {
        let Some(stored) = self.stored(kind, id) else {
            return Vec::new();
        };
        let mut problems = stored.problems.to_vec();
        match kind {
            Kind::SourceRangeList => problems.extend(self.firewall.problems_of_list(&id.name)),
            Kind::SourceRangePolicy => {
                problems.extend(self.firewall.problems_of_policy(&id.name, &self.objects));
            }
            _ => {}
        }
        problems
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn has_ipv6(&self) -> bool {
        self.ipv6
    }

    /// As last seen.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// May differ after a change to a Node, a peer or a ServiceCIDR.
    pub fn node_rules(&self) -> NodeRules {
        let mut service_cidrs = Vec::new();
        for (_, stored) in self.objects[Kind::ServiceCidr].iter() {
            if let Some(Object::ServiceCidr(cidrs)) = &stored.object {
                service_cidrs.extend(cidrs);
            }
        }
        let mut rules = NodeRules::new(&self.settings, &self.node, service_cidrs);
        rules.rare = self.rare_rules();
        // Ranges given by a flag stand in for the other Nodes.
        if self.settings.node_cidrs.is_empty() {
            rules.node_sources = rules.node_sources.union(self.peers.addresses.ranges());
            rules.pod_sources = rules.pod_sources.union(self.peers.pod_ranges.ranges());
        }
        rules
    }

    /// Why NodePorts answer nowhere, if that is so in a family that the host has.
    pub fn node_problem(&self) -> Option<Problem> {
        let closed = NodeRules::new(&self.settings, &self.node, Vec::new()).node_ports_closed;
        let families = Family::ALL.into_iter();
        let closed = families.filter(|&it| closed[it] && (it == Family::V4 || self.ipv6));
        let names = Vec::from_iter(closed.map(Family::name));
        let message = format!(
            "{} NodePorts answer on no address, because --nodeport-addresses is primary and no \
             Node object gives this host an address",
            names.join(" and ")
        );
        let fix = "set --hostname-override to the Node's name, or give --nodeport-addresses ranges";
        (!names.is_empty())
            .then(|| Problem::new(Reason::NodePortsClosed, "", message).with_fix(fix))
    }

    pub fn stored(&self, kind: Kind, id: &ObjectId) -> Option<&Stored> {
        self.objects[kind].get(id)
    }

    /// In no order, with those that are not served.
    pub fn service_ids(&self) -> impl Iterator<Item = &Arc<ObjectId>> {
        self.objects[Kind::Service].iter().map(|(id, _)| id)
    }

    pub fn service(&self, id: &ObjectId) -> Option<&Service> {
        self.objects.service(id)
    }

    /// About the work of planning a Service and writing it to the kernel, counted in set elements.
    /// It looks at no endpoint.
    pub fn cost(&self, id: &ObjectId) -> usize {
        let service = self.service(id);
        let Some(service) = service.filter(|it| self.budgets.refusal(id, it).is_none()) else {
            return 1;
        };
        let totals = self.slice_index.totals(id, service);
        let demands = Demands::new(service, &totals, self.settings.default_pick);
        let slots = demands.coarse_slots.max(demands.fine_slots);
        limits::frontend_count(service) * limits::FRONTEND_WEIGHT
            + limits::backend_count(service, &totals).max(totals.endpoint_count())
            + totals.ports
            + slots
    }

    /// The objects that hold a Service's own endpoints.
    pub fn slice_objects(
        &self,
        service: &ObjectId,
    ) -> impl Iterator<Item = (&ObjectId, &Stored)> + Clone + use<'_> {
        let objects = self.slice_index.objects(service).iter();
        objects.filter_map(|(kind, id)| Some((&**id, self.stored(*kind, id)?)))
    }

    /// The slices that a Service uses: its own, or those of the Services that it is split over.
    pub fn supplies(&self, id: &ObjectId) -> Vec<Supply<'_>> {
        let lenders = self.service(id).map(|it| self.slice_index.lenders(id, it));
        let mut supplies = Vec::new();
        for (lender, (service, share)) in (0..).zip(lenders.into_iter().flatten()) {
            let objects = self.slice_objects(&service);
            let slices = objects.flat_map(|(_, stored)| as_slices(stored.object.as_ref()));
            supplies.extend(slices.map(|slice| Supply {
                slice,
                lender,
                share,
            }));
        }
        supplies
    }

    /// Of all its ports and families, whatever their weight.
    pub fn ready_addresses(&self, id: &ObjectId) -> BTreeSet<IpAddr> {
        let endpoints = self
            .supplies(id)
            .into_iter()
            .flat_map(|it| &it.slice.endpoints);
        endpoints
            .filter(|it| it.ready)
            .map(|it| it.address)
            .collect()
    }

    /// Every endpoint of one port in one family, chosen or not.
    pub fn candidates(
        &self,
        id: &ObjectId,
        port: &ServicePort,
        family: Family,
    ) -> Vec<Candidate<'_>> {
        if port.span.is_block() {
            let leads = self.supplies(id).into_iter();
            return selection::candidates(leads.map(|it| (it, Backend::SAME_PORT)), family);
        }
        let leads = self.supplies(id).into_iter().flat_map(|supply| {
            let ports = supply.slice.ports.iter();
            let ports = ports.filter(|it| it.name == port.name && it.protocol == port.protocol);
            ports.map(move |target| (supply, target.port))
        });
        selection::candidates(leads, family)
    }

    pub fn winner(&self, key: &FrontendKey) -> Option<&ObjectId> {
        winner((&self.claims, &self.range_claims), key)
    }

    /// A range there would take ports from the node's own programs.
    pub(super) fn is_a_nodes(&self, address: IpAddr) -> bool {
        self.local.contains(address)
            || self.node.addresses.contains(&address)
            || self.peers.addresses.ranges().contains(address)
    }

    /// Returns the Services whose plans may differ.
    pub fn set_local_addresses(&mut self, local: Ranges) -> Vec<Arc<ObjectId>> {
        match std::mem::replace(&mut self.local, local) == self.local {
            true => Vec::new(),
            false => self.range_claims.services().iter().cloned().collect(),
        }
    }

    pub fn rare_rules(&self) -> RareRules {
        RareRules {
            port_ranges: !self.range_claims.services().is_empty(),
            sticky_failover: !self.sticky_failovers.is_empty(),
        }
    }

    fn note_reading(&mut self, kind: Kind, succeeded: bool) {
        let was_unreadable = self.objects[kind].is_unreadable();
        self.objects[kind].note_reading(succeeded);
        let bears_on_guards = matches!(
            kind,
            Kind::SourceRangeList | Kind::SourceRangePolicy | Kind::Namespace
        );
        if bears_on_guards && self.objects[kind].is_unreadable() != was_unreadable {
            self.firewall.note_readability();
            self.needs_revision = true;
        }
    }

    fn edit(
        &mut self,
        kind: Kind,
        touched: &mut Touched,
        edit: impl FnOnce(&mut Store) -> Option<Replaced>,
    ) {
        let Some(Replaced { id, old }) = edit(&mut self.objects[kind]) else {
            return;
        };
        match kind {
            Kind::Service => {
                self.follow_service(&id, old.as_ref().and_then(Object::as_service), touched)
            }
            Kind::EndpointSlice | Kind::Endpoints => {
                self.follow_slices((kind, &id), as_slices(old.as_ref()), touched)
            }
            Kind::Node => self.follow_node(&id, touched),
            Kind::SourceRangeList => {
                let old = old.as_ref().and_then(Object::as_list).map(Arc::as_ref);
                let new = self.objects.list(&id).map(Arc::as_ref);
                self.firewall.note_list(&id.name, old, new);
            }
            Kind::SourceRangePolicy => self.firewall.note_policy(&id.name),
            Kind::Namespace => self.firewall.note_namespace(&id.name),
            Kind::PeerNode => {
                let new = self.objects[kind].object(&id).and_then(Object::as_peer);
                let old = old.as_ref().and_then(Object::as_peer);
                if old.map(|it| &it.addresses) != new.map(|it| &it.addresses) {
                    (touched.services).extend(self.range_claims.services().iter().cloned());
                }
                self.peers.replace(old, new);
            }
            Kind::ServiceCidr => {}
        }
        self.needs_revision |= !matches!(kind, Kind::EndpointSlice | Kind::Endpoints);
        touched.objects.push((kind, id));
    }

    fn follow_service(&mut self, id: &Arc<ObjectId>, old: Option<&Service>, touched: &mut Touched) {
        let new = self.objects.service(id);
        let mut rivals = self.claims.replace(id, old, new);
        self.range_claims.replace(id, old, new, &mut rivals);
        match new.is_some_and(|it| it.affinity.is_some() && self.settings.fails_over(it)) {
            true => self.sticky_failovers.insert(id.clone()),
            false => self.sticky_failovers.remove(id),
        };
        self.slice_index.replace_split(id, old, new);
        self.restrict(id);
        self.resize(id.clone(), touched);
        touched.services.extend(rivals);
    }

    fn restrict(&mut self, id: &Arc<ObjectId>) {
        let node = primary_addresses(&self.settings, &self.node);
        let mode = self.settings.source_range_mode;
        let restricted = self.service(id).and_then(|it| restrict(it, mode, node));
        self.firewall.note_service(id, restricted);
        self.edited.push(id.clone());
    }

    /// Touches a Service whose size may differ, and those that gain or lose a budget by that.
    fn resize(&mut self, id: Arc<ObjectId>, touched: &mut Touched) {
        let service = self.objects.service(&id);
        let demands = service.map_or_else(Demands::default, |service| {
            let totals = self.slice_index.totals(&id, service);
            Demands::new(service, &totals, self.settings.default_pick)
        });
        touched.services.push(id.clone());
        self.budgets
            .ask(&id, service, &demands, &mut touched.services);
    }

    fn follow_slices(
        &mut self,
        object: (Kind, &Arc<ObjectId>),
        old: &[EndpointSlice],
        touched: &mut Touched,
    ) {
        let new = as_slices(self.objects[object.0].object(object.1));
        for owner in self.slice_index.replace_object(object, old, new) {
            let borrowers = self.slice_index.borrowers(&owner).to_vec();
            let owner = self.objects[Kind::Service].shared_id(&owner);
            for service in owner.into_iter().chain(borrowers) {
                self.resize(service, touched);
            }
        }
    }

    fn follow_node(&mut self, id: &ObjectId, touched: &mut Touched) {
        let Some(Object::Node(node)) = self.objects[Kind::Node].object(id) else {
            return;
        };
        let old = std::mem::replace(&mut self.node, Node::clone(node));
        if old.primary != self.node.primary {
            let restricted: Vec<_> = self.firewall.restricted_services().cloned().collect();
            restricted.iter().for_each(|id| self.restrict(id));
            touched.services.extend(restricted);
        }
        if old.addresses != self.node.addresses {
            (touched.services).extend(self.range_claims.services().iter().cloned());
        }
        if old.zone != self.node.zone {
            touched.services.extend(self.service_ids().cloned());
        }
        self.note_node_network();
    }

    fn note_node_network(&mut self) {
        let primary = primary_addresses(&self.settings, &self.node);
        let own = Family::ALL.into_iter().filter_map(|family| primary[family]);
        let given = self.settings.node_cidrs.iter().copied();
        (self.firewall).note_node_network(Ranges::new(own.map(IpNet::from).chain(given)));
    }
}

fn winner<'a>(
    (of_ports, of_ranges): (&'a Claims, &'a RangeClaims),
    key: &FrontendKey,
) -> Option<&'a ObjectId> {
    match key.span.is_block() {
        true => of_ranges.winner(key),
        false => of_ports.winner(key),
    }
}

fn as_slices(object: Option<&Object>) -> &[EndpointSlice] {
    match object {
        Some(Object::Slices(slices)) => slices,
        _ => &[],
    }
}

fn leave_out_external_ips(parsed: &mut Parsed) {
    if let Some(Object::Service(service)) = &mut parsed.object
        && !std::mem::take(&mut service.external_ips).is_empty()
    {
        let message = "are not served, since the feature gate AllowServiceExternalIPs is off";
        let problem = Problem::new(Reason::ExternalIpsNotServed, "spec.externalIPs", message);
        parsed
            .problems
            .push(problem.with_fix("use a load balancer or a NodePort"));
    }
}
