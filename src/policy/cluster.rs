//! All that this node knows of the cluster, and which Services each change touches.

use std::sync::Arc;

use foldhash::HashMap;

use super::claims::Claims;
use super::firewall::Firewall;
use super::limits::{self, Budgets, Demands};
use super::node_rules::primary_addresses;
use super::restriction::Restricted;
use super::selection::{self, Candidate, Supply};
use super::slices::SliceIndex;
use super::store::{Replaced, Store, Stored};
use super::{FrontendKey, ListName, NodeRules, Settings, restrict};
use crate::model::{
    Change, EndpointSlice, Family, Kind, Node, Object, ObjectId, Parsed, Problem, Reason, Service,
    ServicePort,
};

/// What some changes came to.
#[derive(Debug, Default)]
pub struct Touched {
    /// The objects that differ or whose problems do, deleted ones too.
    pub objects: Vec<(Kind, Arc<ObjectId>)>,
    /// The Services whose plans may differ. One may be named twice.
    pub services: Vec<Arc<ObjectId>>,
    /// The lists whose addresses may differ. Editing a list touches none of its Services.
    pub lists: Vec<ListName>,
}

#[derive(Debug)]
pub struct Cluster {
    settings: Settings,
    /// False on a host that has none.
    ipv6: bool,
    /// Outlives the Node object, whose deletion should change no packet's fate.
    node: Node,
    /// Indexed by kind.
    pub(super) stores: [Store; Kind::COUNT],
    pub(super) slice_index: SliceIndex,
    /// Merging a long list is slow, so it is not done again when only endpoints change.
    pub(super) restrictions: HashMap<Arc<ObjectId>, Restricted>,
    pub(super) firewall: Firewall,
    pub(super) claims: Claims,
    pub(super) budgets: Budgets,
}

impl Cluster {
    pub fn new(settings: Settings, ipv6: bool) -> Self {
        Self {
            settings,
            ipv6,
            node: Node::default(),
            stores: Default::default(),
            slice_index: SliceIndex::default(),
            restrictions: HashMap::default(),
            firewall: Firewall::default(),
            claims: Claims::default(),
            budgets: Budgets::new(),
        }
    }

    pub fn apply(&mut self, changes: impl IntoIterator<Item = Change>) -> Touched {
        let mut touched = Touched::default();
        for change in changes {
            let earlier = touched.services.len();
            match change {
                Change::Apply(mut parsed) => {
                    if self.settings.ignores_external_ips {
                        leave_out_external_ips(&mut parsed);
                    }
                    self.edit(parsed.kind, &mut touched, |store| store.put(parsed))
                }
                Change::Delete(kind, id) => {
                    self.edit(kind, &mut touched, |store| store.remove(&id))
                }
                Change::ListBegins(kind) => self.stores[kind as usize].begin_list(),
                Change::ListEnds(kind) => {
                    for id in self.store(kind).unlisted() {
                        self.edit(kind, &mut touched, |store| store.remove(&id));
                    }
                    self.note_reading(kind, true, &mut touched);
                }
                Change::Unreadable(kind) => self.note_reading(kind, false, &mut touched),
                Change::Synced => {}
            }
            // Hash maps have no order, and the same changes should always lead to the same work.
            touched.services[earlier..].sort_unstable();
        }
        touched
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
        let (mut service_cidrs, mut peers) = (Vec::new(), Vec::new());
        let stored = [Kind::ServiceCidr, Kind::PeerNode].map(|kind| self.store(kind).iter());
        for (_, stored) in stored.into_iter().flatten() {
            match &stored.object {
                Some(Object::ServiceCidr(cidrs)) => service_cidrs.extend(cidrs),
                // Ranges given by a flag stand in for the other Nodes.
                Some(Object::Peer(peer)) if self.settings.node_cidrs.is_empty() => {
                    peers.push(&**peer)
                }
                _ => {}
            }
        }
        NodeRules::new(&self.settings, &self.node, service_cidrs).with_peers(&peers)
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
        self.store(kind).get(id)
    }

    /// In no order, with those that are not served.
    pub fn service_ids(&self) -> impl Iterator<Item = &Arc<ObjectId>> {
        self.store(Kind::Service).iter().map(|(id, _)| id)
    }

    pub fn service(&self, id: &ObjectId) -> Option<&Service> {
        as_service(self.store(Kind::Service).object(id))
    }

    /// What the Service itself restricts, without the policies that select it.
    pub fn restricted(&self, id: &ObjectId) -> Option<&Restricted> {
        self.restrictions.get(id)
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
    pub(super) fn supplies(&self, id: &ObjectId) -> Vec<Supply<'_>> {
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

    /// Every endpoint of one port in one family, chosen or not.
    pub(super) fn candidates(
        &self,
        id: &ObjectId,
        port: &ServicePort,
        family: Family,
    ) -> Vec<Candidate<'_>> {
        let leads = self.supplies(id).into_iter().flat_map(|supply| {
            let ports = supply.slice.ports.iter();
            let ports = ports.filter(|it| it.name == port.name && it.protocol == port.protocol);
            ports.map(move |target| (supply, target.port))
        });
        selection::candidates(leads, family)
    }

    pub fn winner(&self, key: &FrontendKey) -> Option<&ObjectId> {
        self.claims.winner(key)
    }

    /// How many objects are left out through a fault.
    pub fn skipped(&self) -> usize {
        self.stores.iter().map(Store::skipped).sum()
    }

    pub(super) fn store(&self, kind: Kind) -> &Store {
        &self.stores[kind as usize]
    }

    fn note_reading(&mut self, kind: Kind, succeeded: bool, touched: &mut Touched) {
        let was_unreadable = self.store(kind).is_unreadable();
        self.stores[kind as usize].note_reading(succeeded);
        if self.store(kind).is_unreadable() != was_unreadable {
            self.follow_readability(kind, touched);
        }
    }

    fn edit(
        &mut self,
        kind: Kind,
        touched: &mut Touched,
        edit: impl FnOnce(&mut Store) -> Option<Replaced>,
    ) {
        let Some(Replaced { id, old }) = edit(&mut self.stores[kind as usize]) else {
            return;
        };
        match kind {
            Kind::Service => self.follow_service(&id, as_service(old.as_ref()), touched),
            Kind::EndpointSlice | Kind::Endpoints => {
                self.follow_slices((kind, &id), as_slices(old.as_ref()), touched)
            }
            Kind::Node => self.follow_node(&id, touched),
            Kind::SourceRangeList => self.follow_list(&id, old.as_ref(), touched),
            Kind::SourceRangePolicy => self.follow_policy(&id, touched),
            Kind::Namespace => self.follow_namespace(&id, touched),
            Kind::ServiceCidr | Kind::PeerNode => {}
        }
        touched.objects.push((kind, id));
    }

    fn follow_service(&mut self, id: &Arc<ObjectId>, old: Option<&Service>, touched: &mut Touched) {
        let new = as_service(self.stores[Kind::Service as usize].object(id));
        let rivals = self.claims.replace(id, old, new);
        self.slice_index.replace_split(id, old, new);
        self.restrict(id);
        self.resize(id.clone(), touched);
        touched.services.extend(rivals);
    }

    fn restrict(&mut self, id: &Arc<ObjectId>) {
        let node = primary_addresses(&self.settings, &self.node);
        let mode = self.settings.source_range_mode;
        match self.service(id).and_then(|it| restrict(it, mode, node)) {
            Some(restricted) => self.restrictions.insert(id.clone(), restricted),
            None => self.restrictions.remove(id),
        };
        self.reselect(id);
    }

    /// Touches a Service whose size may differ, and those that gain or lose a budget by that.
    fn resize(&mut self, id: Arc<ObjectId>, touched: &mut Touched) {
        let service = as_service(self.stores[Kind::Service as usize].object(&id));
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
        let new = as_slices(self.stores[object.0 as usize].object(object.1));
        for owner in self.slice_index.replace_object(object, old, new) {
            let borrowers = self.slice_index.borrowers(&owner).to_vec();
            let owner = self.store(Kind::Service).shared_id(&owner);
            for service in owner.into_iter().chain(borrowers) {
                self.resize(service, touched);
            }
        }
    }

    fn follow_node(&mut self, id: &ObjectId, touched: &mut Touched) {
        let Some(Object::Node(node)) = self.stores[Kind::Node as usize].object(id) else {
            return;
        };
        let old = std::mem::replace(&mut self.node, Node::clone(node));
        if old.primary != self.node.primary {
            let restricted: Vec<_> = self.restrictions.keys().cloned().collect();
            restricted.iter().for_each(|id| self.restrict(id));
            touched.services.extend(restricted);
        }
        if old.zone != self.node.zone {
            touched.services.extend(self.service_ids().cloned());
        }
    }
}

fn as_service(object: Option<&Object>) -> Option<&Service> {
    match object {
        Some(Object::Service(service)) => Some(service),
        _ => None,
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
