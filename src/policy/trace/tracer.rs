//! Follows a connection through the plans that the kernel is given.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;

use super::sources::Judge;
use super::{
    Cause, Choice, Ground, Masquerade, Match, Origin, SourceCheck, Trace, Verdict, endpoints,
};
use crate::model::{Backend, Family, ObjectId, Pick, Placement, ServicePort, TrafficPolicy};
use crate::policy::{
    AddressSet, Cluster, Frontend, FrontendKey, FrontendKind, NodeRules, Plan, PodTest, claims,
};

/// Gives the plan that is in force for a Service.
pub type PlanSource<'a> = &'a dyn Fn(&ObjectId) -> Option<Arc<Plan>>;

#[derive(Debug, Clone, Copy)]
pub struct Client<'a> {
    pub address: IpAddr,
    pub port: Option<u16>,
    /// The interface that its packets arrive by.
    pub interface: Option<&'a str>,
    /// That interface faces outside the cluster, where a pod's address counts for nothing.
    pub arrives_from_outside: bool,
}

/// One client, at one node.
pub struct Tracer<'a> {
    cluster: &'a Cluster,
    plan_of: PlanSource<'a>,
    plans: RefCell<HashMap<ObjectId, Option<Arc<Plan>>>>,
    rules: NodeRules,
    /// Every cluster IP of the client's family, with the Services that ask for it.
    cluster_ips: HashMap<IpAddr, Vec<&'a ObjectId>>,
    own_addresses: &'a BTreeSet<IpAddr>,
    pub client: Client<'a>,
}

/// A frontend that the kernel has.
struct Served<'a> {
    service: &'a ObjectId,
    plan: Arc<Plan>,
    index: usize,
}

impl Served<'_> {
    fn frontend(&self) -> &Frontend {
        &self.plan.frontends[self.index]
    }
}

impl<'a> Tracer<'a> {
    pub fn new(
        cluster: &'a Cluster,
        plan_of: PlanSource<'a>,
        own_addresses: &'a BTreeSet<IpAddr>,
        client: Client<'a>,
    ) -> Self {
        let mut cluster_ips = HashMap::<_, Vec<_>>::default();
        for id in cluster.service_ids() {
            let service = cluster.service(id);
            if let Some(address) = service.and_then(|it| it.cluster_ips[Family::of(client.address)])
            {
                cluster_ips.entry(address).or_default().push(&**id);
            }
        }
        Self {
            rules: cluster.node_rules(),
            plans: RefCell::default(),
            cluster,
            plan_of,
            cluster_ips,
            own_addresses,
            client,
        }
    }

    /// A NodePort's own key stands for any address that answers on it.
    pub fn trace(&self, to: FrontendKey) -> Trace {
        let (addressed, node_port) = (self.served(to), self.node_port(to));
        let answering = node_port
            .as_ref()
            .filter(|_| self.answers_node_ports(to.address));
        let matched = addressed.as_ref().or(answering);
        let mut trace = match matched {
            Some(served) => self.route(served, to),
            None => self.unserved(to.address, node_port.is_some()),
        };
        let gate = self.gate(to);
        trace.source_ranges = gate.as_ref().or(matched).and_then(|served| {
            let judge = Judge {
                cluster: self.cluster,
                id: served.service,
                plan: &served.plan,
                frontend: served.frontend(),
                source: self.client.address,
                is_cluster_source: self.is_cluster_source(),
            };
            judge.check()
        });
        if let Some(check) = trace.source_ranges.as_ref().filter(|it| it.drops()) {
            (trace.verdict, trace.reason) = (Verdict::Drop, cause_of_drop(check));
        }
        trace
    }

    /// The addresses in `range` that the guard in front of `to` lets through.
    pub fn admitted_within(&self, range: IpNet, to: FrontendKey) -> AddressSet {
        let all = AddressSet::new(self.family(), [range]);
        let Some(guard) = self.gate(to).and_then(|it| it.frontend().guard.clone()) else {
            return all;
        };
        let inside = if self.is_on_pod_interface() {
            all.clone()
        } else {
            all.intersection(&self.cluster_sources())
        };
        let passing = |sources, are_inside| {
            guard
                .enforced
                .passing(sources, are_inside, |name| self.cluster.list(name))
        };
        passing(all.without(&inside), false).union(&passing(inside, true))
    }

    /// What a port asks for in the client's family, strongest claim first.
    pub fn frontends(&self, id: &ObjectId, port: &ServicePort) -> Vec<(FrontendKey, FrontendKind)> {
        let service = self.cluster.service(id);
        let addresses = service.map_or(Vec::new(), |it| claims::addresses(it, self.family()));
        claims::port_frontends(&addresses, port, self.family()).collect()
    }

    /// The Service and the port that have a frontend.
    pub fn owner(&self, key: FrontendKey) -> Option<(&'a ObjectId, &'a ServicePort)> {
        let id = self.cluster.winner(&key)?;
        let port = self.cluster.service(id)?.ports.iter().find(|port| {
            let number = if key.is_node_port() {
                port.node_port
            } else {
                Some(port.port)
            };
            (port.protocol, number) == (key.protocol, Some(key.port))
        });
        Some((id, port?))
    }

    pub fn family(&self) -> Family {
        Family::of(self.client.address)
    }

    pub fn origin(&self) -> Origin {
        if self.is_from_node() {
            Origin::Node
        } else if self.is_from_pod() == Some(true) {
            Origin::Pod
        } else {
            Origin::Outside
        }
    }

    /// Each Service is planned once, however many of its frontends are traced.
    pub fn plan(&self, id: &ObjectId) -> Option<Arc<Plan>> {
        let mut plans = self.plans.borrow_mut();
        (plans
            .entry(id.clone())
            .or_insert_with(|| (self.plan_of)(id)))
        .clone()
    }

    fn served(&self, key: FrontendKey) -> Option<Served<'a>> {
        let service = self.cluster.winner(&key)?;
        let plan = self.plan(service)?;
        let index = plan.frontends.iter().position(|it| it.key == key)?;
        Some(Served {
            service,
            plan,
            index,
        })
    }

    fn node_port(&self, to: FrontendKey) -> Option<Served<'a>> {
        let key = FrontendKey::node_port(to.family(), to.protocol, to.port);
        self.is_own(to.address).then(|| self.served(key))?
    }

    fn answers_node_ports(&self, address: IpAddr) -> bool {
        if address.is_loopback() {
            return self.rules.loopback_node_ports && address.is_ipv4() && self.is_from_node();
        }
        self.rules.answers_node_ports(address)
    }

    /// The frontend whose guard judges the connection. The early drop knows only guarded frontends,
    /// so for packets from other hosts, a NodePort's guard also covers an unguarded frontend that
    /// has the same address and port.
    fn gate(&self, to: FrontendKey) -> Option<Served<'a>> {
        let is_reached = self.origin() == Origin::Outside || self.served(to).is_none();
        let node_port = self
            .node_port(to)
            .filter(|_| is_reached && self.answers_node_ports(to.address));
        let mut gates = self.served(to).into_iter().chain(node_port);
        gates.find(|served| served.frontend().guard.is_some())
    }

    fn unserved(&self, destination: IpAddr, has_node_port: bool) -> Trace {
        let (verdict, reason) = match self.filter(destination) {
            Some(Verdict::Reject) => (Verdict::Reject, Cause::NoSuchPort),
            Some(verdict) => (verdict, Cause::UnallocatedClusterIp),
            None if has_node_port => (Verdict::NotAService, Cause::NotANodePortAddress),
            None => (Verdict::NotAService, Cause::NoFrontend),
        };
        Trace {
            verdict,
            reason,
            origin: self.origin(),
            frontend: None,
            source_ranges: None,
            backends: Vec::new(),
            excluded: Vec::new(),
        }
    }

    fn route(&self, served: &Served, to: FrontendKey) -> Trace {
        let (id, frontend) = (served.service, served.frontend());
        let (service, port) = (self.cluster.service(id))
            .zip(self.owner(frontend.key).map(|(_, port)| port))
            .expect("the winner of a frontend has a port that claims it");
        let from_pod = self.is_from_pod();
        let to_cluster_ip = self.is_cluster_ip(frontend.key.address);
        // The node itself, like a pod, is let off an external `Local` policy.
        let held = (frontend.local_backends.as_ref()).filter(|_| from_pod != Some(true));
        let let_off = held.is_some() && self.is_from_node();
        let internal = frontend.kind == FrontendKind::ClusterIp;
        let (backends, table, local_only) = match held {
            Some(local) if !let_off => (local, &frontend.local_table, true),
            _ => (
                &frontend.backends,
                &frontend.table,
                internal && service.internal_policy == TrafficPolicy::Local,
            ),
        };
        let mark = match frontend.kind {
            FrontendKind::ClusterIp if frontend.masquerade => Some(Masquerade::Always),
            _ if frontend.masquerade => Some(Masquerade::ExternalPolicyCluster),
            _ if to_cluster_ip && from_pod == Some(false) => Some(Masquerade::NotFromAPod),
            _ => let_off.then_some(Masquerade::FromTheNode),
        };

        let shares = match table {
            Some(table) => table.shares(backends),
            None => vec![1.0 / backends.len() as f64; backends.len()],
        };
        let choices = backends.iter().zip(shares);
        let choices = Vec::from_iter(choices.map(|(&it, share)| self.choice(it, mark, share)));
        let hashed_to = table.as_ref().and_then(|table| {
            let source_port = match table.pick {
                Pick::FlowHash => self.client.port.filter(|_| !to.is_node_port())?,
                _ => 0,
            };
            let backend =
                table.backend_for(SocketAddr::new(self.client.address, source_port), to)?;
            Some(SocketAddr::new(backend.address, backend.port))
        });
        let (verdict, reason) = if !choices.is_empty() {
            (Verdict::Forward, Cause::HasBackends)
        } else if served.plan.closed {
            (Verdict::Reject, Cause::ServiceClosed)
        } else if frontend.drops {
            (Verdict::Drop, Cause::NoLocalEndpoints)
        } else {
            (Verdict::Reject, Cause::NoEndpoints)
        };
        let (family, closed) = (frontend.key.family(), served.plan.closed);
        Trace {
            verdict,
            reason,
            origin: self.origin(),
            frontend: Some(Match {
                service: id.to_string(),
                kind: frontend.kind,
                port_name: port.name.clone(),
                local_only,
                affinity_seconds: frontend.affinity.map(|it| it.timeout_seconds),
                balancing: table.as_ref().map_or(Pick::Random, |table| table.pick),
                hashed_to,
                tells_pods_apart: frontend.local_backends.is_some()
                    || (to_cluster_ip && !frontend.masquerade),
            }),
            source_ranges: None,
            backends: choices,
            excluded: endpoints::excluded(
                self.cluster,
                id,
                port,
                family,
                local_only,
                closed,
                backends,
            ),
        }
    }

    fn choice(&self, backend: Backend, mark: Option<Masquerade>, share: f64) -> Choice {
        let hairpin = backend.address == self.client.address && self.is_hairpin(backend.address);
        let masquerade = mark.or(hairpin.then_some(Masquerade::Hairpin));
        Choice {
            address: SocketAddr::new(backend.address, backend.port),
            verdict: Verdict::Forward,
            masquerade: masquerade.filter(|_| !self.is_delivered_at_once(backend.address)),
            share,
        }
    }

    /// What happens to a connection that no frontend takes.
    fn filter(&self, destination: IpAddr) -> Option<Verdict> {
        let cidrs = &self.rules.service_cidrs;
        if self.rules.iptables_behaviour || self.is_delivered_at_once(destination) {
            None
        } else if self.is_cluster_ip(destination) {
            Some(Verdict::Reject)
        } else {
            (cidrs.iter().any(|cidr| cidr.contains(&destination))).then_some(Verdict::Drop)
        }
    }

    /// It is one that the kernel has a frontend for.
    fn is_cluster_ip(&self, address: IpAddr) -> bool {
        let is_here =
            |it: &Frontend| it.kind == FrontendKind::ClusterIp && it.key.address == address;
        let services = self.cluster_ips.get(&address).into_iter().flatten();
        services
            .filter_map(|id| self.plan(id))
            .any(|plan| plan.frontends.iter().any(is_here))
    }

    /// A packet that comes in for the node itself passes no forward or postrouting hook.
    fn is_delivered_at_once(&self, destination: IpAddr) -> bool {
        self.is_own(destination) && !self.is_from_node()
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.own_addresses.contains(&address)
    }

    fn is_from_node(&self) -> bool {
        self.is_own(self.client.address)
    }

    /// The kernel has one set of these for all Services.
    fn is_hairpin(&self, address: IpAddr) -> bool {
        let may_have_it = |id: &&Arc<ObjectId>| {
            let supplies = self.cluster.supplies(id).into_iter();
            let mut endpoints = supplies.flat_map(|supply| &supply.slice.endpoints);
            endpoints.any(|it| it.address == address && it.placement != Placement::OtherNode)
        };
        let services = self.cluster.service_ids().filter(may_have_it);
        services
            .filter_map(|id| self.plan(id))
            .any(|plan| plan.hairpins.contains(&address))
    }

    /// `None` when nothing tells pods apart.
    fn is_from_pod(&self) -> Option<bool> {
        Some(match self.rules.pods[self.family()].as_ref()? {
            PodTest::Source(cidr) => cidr.contains(&self.client.address),
            PodTest::Interface(_) | PodTest::InterfacePrefix(_) => self.is_on_pod_interface(),
        })
    }

    fn is_on_pod_interface(&self) -> bool {
        // The node's own packets have no input interface.
        let interface = self.client.interface.filter(|_| !self.is_from_node());
        match (&self.rules.pods[self.family()], interface) {
            (Some(PodTest::Interface(name)), Some(interface)) => interface == name,
            (Some(PodTest::InterfacePrefix(prefix)), Some(interface)) => {
                interface.starts_with(prefix)
            }
            _ => false,
        }
    }

    fn is_cluster_source(&self) -> bool {
        self.is_from_node()
            || self.is_on_pod_interface()
            || self.cluster_sources().contains(self.client.address)
    }

    /// The addresses that policies exempt on the client's interface.
    fn cluster_sources(&self) -> AddressSet {
        let own = self
            .own_addresses
            .iter()
            .map(|&address| IpNet::from(address));
        let pods = (self.rules.pod_sources.iter()).filter(|_| !self.client.arrives_from_outside);
        let others = self.rules.node_sources.iter().chain(pods).copied();
        AddressSet::new(self.family(), own.chain(others))
    }
}

fn cause_of_drop(check: &SourceCheck) -> Cause {
    match check.enforced.reason {
        Ground::ServiceClosed => Cause::ServiceClosed,
        _ => Cause::SourceRanges,
    }
}
