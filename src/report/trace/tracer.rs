//! Follows a connection through the plans that the kernel is given.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;

use super::{Cause, Choice, Fate, Masquerade, Match, Origin, SourceCheck, Trace, endpoints};
use crate::firewall::{AppliedLimit, Arrival, Client, Ground};
use crate::model::{
    AddressSet, Family, FrontendKey, FrontendKind, ObjectId, Pick, Placement, Protocol, Ranges,
    ServicePort, Span, TrafficPolicy,
};
use crate::plan::{Cluster, Frontend, NodeView, Plan, PodTest, claims};

/// Gives the plan that is in force for a Service.
pub type PlanSource<'a> = &'a dyn Fn(&ObjectId) -> Option<Arc<Plan>>;

/// One client, at one node.
pub struct Tracer<'a> {
    cluster: &'a Cluster,
    plan_of: PlanSource<'a>,
    plans: RefCell<HashMap<ObjectId, Option<Arc<Plan>>>>,
    node: &'a NodeView,
    /// What the kernel routes to the node itself.
    local: Ranges,
    /// Every cluster IP of the client's family, with the Services that ask for it.
    cluster_ips: HashMap<IpAddr, Vec<&'a ObjectId>>,
    pub client: Client<'a>,
    source_port: Option<u16>,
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
        node: &'a NodeView,
        client: Client<'a>,
        source_port: Option<u16>,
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
            local: node.host.local(),
            plans: RefCell::default(),
            cluster,
            plan_of,
            cluster_ips,
            node,
            client,
            source_port,
        }
    }

    /// A NodePort's own key stands for any address that answers on it.
    pub fn trace(&self, to: FrontendKey) -> Trace {
        let Some(served) = self.dialled(to) else {
            return self.unserved(to);
        };
        let mut trace = self.route(&served, to);
        trace.source_ranges = served.plan.sources.as_ref().map(|_| {
            let guard = served.frontend().guard.as_deref();
            let lists = self.cluster.lists();
            SourceCheck::new(
                served.service,
                guard,
                self.client,
                &self.node.sources,
                lists,
            )
        });
        if let Some(check) = trace.source_ranges.as_ref().filter(|it| it.drops()) {
            (trace.verdict, trace.reason) = (Fate::Drop, cause_of_drop(check));
        } else {
            self.add_defences(&served, &mut trace);
        }
        trace
    }

    fn add_defences(&self, served: &Served, trace: &mut Trace) {
        let (frontend, sources) = (served.frontend(), &self.node.sources);
        let may_be_flooding = !self.is_from_node() && sources.may_be_flooding(self.client);
        if may_be_flooding
            && served
                .plan
                .turns_away(self.client.address, frontend.key.protocol)
        {
            (trace.verdict, trace.reason) = (Fate::Drop, Cause::TurnedAway);
            return;
        }
        trace.syn_cookie = may_be_flooding && frontend.gives_cookies();
        if let Some(limiter) = &frontend.limiter {
            let binding = limiter.binding(self.client, sources, self.cluster.lists());
            trace.limits = binding.into_iter().map(AppliedLimit::of).collect();
        }
    }

    /// The addresses in `range` that the guard in front of `to` lets through.
    pub fn admitted_within(&self, range: IpNet, to: FrontendKey) -> AddressSet {
        let all = AddressSet::new(self.family(), [range]);
        let Some(guard) = self.dialled(to).and_then(|it| it.frontend().guard.clone()) else {
            return all;
        };
        let mut admitted = AddressSet::empty(self.family());
        for (standing, part) in self.node.sources.divide(&all, self.client.arrival) {
            admitted = admitted.union(&guard.admitted_among(part, standing, self.cluster.lists()));
        }
        admitted
    }

    /// What a port asks for in the client's family, strongest claim first.
    pub fn frontends(&self, id: &ObjectId, port: &ServicePort) -> Vec<(FrontendKey, FrontendKind)> {
        let service = self.cluster.service(id);
        let addresses = service.map_or(Vec::new(), |it| claims::addresses(it, self.family()));
        let dialled = |(key, kind): (FrontendKey, _)| {
            (
                FrontendKey {
                    span: Span::Declared,
                    ..key
                },
                kind,
            )
        };
        (claims::port_frontends(&addresses, port, self.family()).map(dialled)).collect()
    }

    /// The Service and the port that have a frontend.
    pub fn owner(&self, key: FrontendKey) -> Option<(&'a ObjectId, ServicePort)> {
        let id = self.cluster.winner(&key)?;
        if key.span.is_block() {
            return Some((id, ServicePort::in_range(key.protocol, key.port)));
        }
        let port = self.cluster.service(id)?.ports.iter().find(|port| {
            let number = if key.is_node_port() {
                port.node_port
            } else {
                Some(port.port)
            };
            (port.protocol, number) == (key.protocol, Some(key.port))
        });
        Some((id, port?.clone()))
    }

    /// The frontend that the kernel has for it.
    pub fn matched(&self, to: FrontendKey) -> Option<FrontendKey> {
        Some(self.dialled(to)?.frontend().key)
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

    fn dialled(&self, to: FrontendKey) -> Option<Served<'a>> {
        // The rules drop a packet for a loopback address that comes from anywhere else.
        if to.address.is_loopback() && !self.is_from_node() {
            return None;
        }
        to.resolve(&self.node.node_port_addresses, |key| {
            self.served(key)
                .filter(|_| !(key.span.is_block() && self.is_own(key.address)))
        })
    }

    fn unserved(&self, to: FrontendKey) -> Trace {
        let destination = to.address;
        let has_node_port = self.is_own(destination) && self.served(to.as_node_port()).is_some();
        let (verdict, reason) = match self.filter(destination) {
            Some(Fate::Reject) => (Fate::Reject, Cause::NoSuchPort),
            Some(verdict) => (verdict, Cause::UnallocatedClusterIp),
            None if has_node_port => (Fate::NotAService, Cause::NotANodePortAddress),
            None => (Fate::NotAService, Cause::NoFrontend),
        };
        Trace {
            verdict,
            reason,
            origin: self.origin(),
            frontend: None,
            source_ranges: None,
            limits: Vec::new(),
            syn_cookie: false,
            backends: Vec::new(),
            excluded: Vec::new(),
        }
    }

    fn route(&self, served: &Served, to: FrontendKey) -> Trace {
        let (id, frontend) = (served.service, served.frontend());
        let (service, mut port) = (self.cluster.service(id))
            .zip(self.owner(frontend.key).map(|(_, port)| port))
            .expect("the winner of a frontend has a port that claims it");
        let in_range = port.span.is_block();
        if in_range {
            port.port = to.port;
        }
        let mut ranges = service.port_ranges.iter().filter(|_| in_range);
        let port_range = ranges.find(|it| it.contains(&port.range()));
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
        let choices = Vec::from_iter(
            choices.map(|(&it, share)| self.choice(it.reached_by(to.port), mark, share)),
        );
        let hashed_to = table.as_ref().and_then(|table| {
            let source_port = match table.pick {
                Pick::FlowHash => self.source_port.filter(|_| !to.is_node_port())?,
                _ => 0,
            };
            let backend =
                table.backend_for(SocketAddr::new(self.client.address, source_port), to)?;
            Some(backend.reached_by(to.port))
        });
        let (verdict, reason) = if !choices.is_empty() {
            (Fate::Forward, Cause::HasBackends)
        } else if served.plan.closed {
            (Fate::Reject, Cause::ServiceClosed)
        } else if frontend.drops {
            (Fate::Drop, Cause::NoLocalEndpoints)
        } else {
            (Fate::Reject, Cause::NoEndpoints)
        };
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
                balancing: match served.plan.pick {
                    pick if pick.is_hash() && table.is_none() => Pick::Random,
                    pick => pick,
                },
                port_range: port_range.map(ToString::to_string),
                failover: served.plan.fails_over && to.protocol == Protocol::Tcp && !in_range,
                slow_start_seconds: service.slow_start().map(|it| it.as_secs_f64()),
                drain_timeout_seconds: service.drain_timeout().map(|it| it.as_secs_f64()),
                hashed_to,
                tells_pods_apart: frontend.local_backends.is_some()
                    || (to_cluster_ip && !frontend.masquerade),
            }),
            source_ranges: None,
            limits: Vec::new(),
            syn_cookie: false,
            backends: choices,
            excluded: endpoints::excluded(
                self.cluster,
                id,
                &port,
                frontend.key.family(),
                local_only,
                &served.plan,
                backends,
            ),
        }
    }

    fn choice(&self, backend: SocketAddr, mark: Option<Masquerade>, share: f64) -> Choice {
        let hairpin = backend.ip() == self.client.address && self.is_hairpin(backend.ip());
        let masquerade = mark.or(hairpin.then_some(Masquerade::Hairpin));
        Choice {
            address: backend,
            verdict: Fate::Forward,
            masquerade: masquerade.filter(|_| !self.is_delivered_at_once(backend.ip())),
            share,
        }
    }

    /// What happens to a connection that no frontend takes.
    fn filter(&self, destination: IpAddr) -> Option<Fate> {
        let cidrs = &self.node.rules.service_cidrs;
        if self.node.rules.iptables_behaviour || self.is_delivered_at_once(destination) {
            None
        } else if self.is_cluster_ip(destination) {
            Some(Fate::Reject)
        } else {
            (cidrs.iter().any(|cidr| cidr.contains(&destination))).then_some(Fate::Drop)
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
        address.is_loopback() || self.local.contains(address)
    }

    fn is_from_node(&self) -> bool {
        let address = self.client.address;
        address.is_loopback() || self.node.host.own_addresses.contains(&address)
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
        Some(match self.node.rules.pods[self.family()].as_ref()? {
            PodTest::Source(cidr) => cidr.contains(&self.client.address),
            // The node's own packets come by no link.
            PodTest::Link(_) if self.is_from_node() => false,
            PodTest::Link(pattern) => {
                matches!(self.client.arrival, Arrival::Link(link) if pattern.matches(link))
            }
        })
    }
}

fn cause_of_drop(check: &SourceCheck) -> Cause {
    match check.enforced.reason {
        Ground::ServiceClosed => Cause::ServiceClosed,
        _ => Cause::SourceRanges,
    }
}
