//! The question that `explain` asks, and its answer: a trace with what lies around it.
//!
//! Both can be serialised, so that a running daemon can answer from the plans that its kernel has.

mod target;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::target::{Target, Via};
use super::trace::{Fate, Origin, PlanSource, Trace, Tracer};
use crate::firewall::{Arrival, Client, Ground};
use crate::model::{
    AddressSet, Family, FrontendKey, FrontendKind, Kind, ObjectId, Problem, Protocol, Service,
    quote,
};
use crate::plan::{Cluster, NodeView, PodTest, claims};

/// Each neighbour costs a trace of its own.
const MOST_NEIGHBOURS: usize = 16;
/// A wide range that meets a feed falls into as many pieces as the feed has.
const MOST_PIECES: usize = 100;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// An address is a range of one. A pod may have one in each family, and the first is taken
    /// that suits the target.
    pub from: Vec<IpNet>,
    pub source_port: Option<u16>,
    pub interface: Option<String>,
    /// The packet arrives by an interface that faces outside the cluster.
    pub from_outside: bool,
    pub to: Target,
    pub via: Option<Via>,
    /// For a Service that is named without one.
    pub namespace: String,
    /// The node's addresses were read from the node, so it has no others.
    pub on_node: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub node: String,
    pub source_range_mode: String,
    /// The running daemon gave this answer, from the plans that its kernel has acknowledged.
    pub asked_daemon: bool,
    /// The address that is traced. Of a range, it is the first that is refused, or else the first.
    pub from: IpAddr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_range: Option<RangeDivision>,
    pub to: SocketAddr,
    pub protocol: Protocol,
    #[serde(flatten)]
    pub trace: Trace,
    pub other_frontends: Vec<Neighbour>,
    pub problems: Vec<Problem>,
    pub assumptions: Vec<String>,
}

/// How the source ranges divide a range of clients.
#[derive(Debug, Serialize, Deserialize)]
pub struct RangeDivision {
    pub range: IpNet,
    pub admitted: Vec<IpNet>,
    pub refused: Vec<IpNet>,
    /// One of the two lists was too long, and is cut short.
    pub truncated: bool,
}

/// Another way to the same Service port or, if nothing matched, another port at the address.
#[derive(Debug, Serialize, Deserialize)]
pub struct Neighbour {
    pub service: String,
    pub kind: FrontendKind,
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub verdict: Fate,
}

/// The error is for the user to read.
pub fn explain(
    cluster: &Cluster,
    node_name: &str,
    node: &NodeView,
    plan_of: PlanSource,
    request: &Request,
) -> Result<Answer, String> {
    let range = request.source_range(cluster).map_err(|it| it.to_string())?;
    let client = Client {
        address: range.network(),
        arrival: request.arrival(node),
    };
    let mut tracer = Tracer::new(cluster, plan_of, node, client, request.source_port);
    let to = match &request.to {
        Target::Address(key) => *key,
        Target::Service(named) => {
            (named.resolve(cluster, &tracer, &request.namespace, request.via))
                .map_err(|error| error.to_string())?
        }
    };
    let is_range = range.prefix_len() < range.max_prefix_len();
    let from_range = is_range.then(|| RangeDivision::new(range, tracer.admitted_within(range, to)));
    if let Some(refused) = from_range.as_ref().and_then(|it| it.refused.first()) {
        tracer.client.address = refused.network();
    }
    let trace = tracer.trace(to);
    Ok(Answer {
        node: node_name.into(),
        source_range_mode: cluster.settings().source_range_mode.name(),
        asked_daemon: false,
        from: tracer.client.address,
        from_range,
        to: socket(to),
        protocol: to.protocol,
        other_frontends: neighbours(cluster, &tracer, to),
        problems: problems(cluster, &tracer, to, &trace),
        assumptions: assumptions(cluster, (node_name, node), request, to, &trace),
        trace,
    })
}

impl Request {
    fn arrival(&self, node: &NodeView) -> Arrival<'_> {
        match &self.interface {
            _ if self.from_outside => Arrival::Outside,
            // Away from the node, only the configuration says anything about a link.
            Some(link) if self.on_node || node.sources.leads_to_pods(link) => Arrival::Link(link),
            _ => Arrival::ByAddress,
        }
    }

    fn source_range(&self, cluster: &Cluster) -> anyhow::Result<IpNet> {
        let family = |range: &IpNet| Family::of(range.addr());
        let first = self.from.first().context("--from has no address")?;
        let suiting = |wanted: &dyn Fn(Family) -> bool| {
            self.from.iter().find(|it| wanted(family(it))).copied()
        };
        match &self.to {
            Target::Address(to) => suiting(&|it| it == to.family()).with_context(|| {
                let (from, to) = (family(first), to.family());
                format!("--from is {from} and --to is {to}, but a connection has one family")
            }),
            Target::Service(named) => {
                let service = cluster.service(&named.id(&self.namespace));
                let is_served = |family| service.is_some_and(|it| it.cluster_ips[family].is_some());
                Ok(suiting(&is_served).unwrap_or(*first))
            }
        }
    }
}

impl RangeDivision {
    fn new(range: IpNet, admitted: AddressSet) -> Self {
        let refused = AddressSet::new(admitted.family(), [range]).without(&admitted);
        let both = [&admitted, &refused];
        let truncated = both
            .iter()
            .any(|it| it.prefixes().nth(MOST_PIECES).is_some());
        let [admitted, refused] = both.map(|it| it.prefixes().take(MOST_PIECES).collect());
        Self {
            range,
            admitted,
            refused,
            truncated,
        }
    }
}

/// Those of the Service that claims the frontend, of its slices and policies, and of the node.
fn problems(cluster: &Cluster, tracer: &Tracer, to: FrontendKey, trace: &Trace) -> Vec<Problem> {
    let within = |place: String| {
        move |problem: Problem| Problem {
            message: format!("in {place}: {}", problem.message),
            ..problem
        }
    };
    let mut problems = Vec::new();
    let claimed = [tracer.matched(to).unwrap_or(to), to.blocks()[0]];
    if let Some(id) = claimed.iter().find_map(|key| cluster.winner(key)) {
        let plan = tracer.plan(id).unwrap_or_default();
        problems.extend(plan.problems.iter().cloned());
        for (slice, stored) in cluster.slice_objects(id) {
            problems.extend(
                stored
                    .problems
                    .iter()
                    .cloned()
                    .map(within(slice.to_string())),
            );
        }
        let of_limits = trace.limits.iter().filter_map(|it| it.policy.clone());
        let of_guards = plan.sources.iter().flat_map(|it| it.policies());
        for name in BTreeSet::from_iter(of_guards.chain(of_limits)) {
            let policy = ObjectId::new("", &name);
            let found = cluster
                .problems(Kind::SourceRangePolicy, &policy)
                .into_iter();
            problems.extend(found.map(within(format!("SourceRangePolicy {policy}"))));
        }
    }
    let node_port = to.as_node_port();
    problems.extend(
        cluster
            .winner(&node_port)
            .and_then(|_| cluster.node_problem()),
    );
    problems
}

fn socket(key: FrontendKey) -> SocketAddr {
    SocketAddr::new(key.address, key.port)
}

fn neighbours(cluster: &Cluster, tracer: &Tracer, to: FrontendKey) -> Vec<Neighbour> {
    let matched = tracer.matched(to);
    let owner = matched.and_then(|key| match key.span.is_block() {
        true => tracer.owner(to.blocks()[0]),
        false => tracer.owner(key),
    });
    let mut near: BTreeSet<FrontendKey> = match owner {
        Some((id, port)) => (tracer.frontends(id, &port).into_iter())
            .map(|(key, _)| key)
            .filter(|key| Some(*key) != matched)
            .collect(),
        None => (cluster.service_ids().filter_map(|id| cluster.service(id)))
            .flat_map(|service| keys_at(service, to.address))
            .collect(),
    };
    near.remove(&to);
    let traced = near.into_iter().take(MOST_NEIGHBOURS).filter_map(|key| {
        let trace = tracer.trace(key);
        let matched = trace.frontend?;
        Some(Neighbour {
            service: matched.service,
            kind: matched.kind,
            to: socket(key),
            protocol: key.protocol,
            verdict: trace.verdict,
        })
    });
    traced.collect()
}

/// The frontends that a Service claims on one address.
fn keys_at(service: &Service, address: IpAddr) -> impl Iterator<Item = FrontendKey> {
    let addresses = claims::addresses(service, Family::of(address));
    let has_address = addresses.iter().any(|&(it, _)| it == address);
    let ports = service.ports.iter().map(|it| it.key());
    let ports = ports.chain(service.port_ranges.iter().map(|it| (it.protocol, it.first)));
    (ports.filter(move |_| has_address))
        .map(move |(protocol, port)| FrontendKey::new((address, port).into(), protocol))
}

/// What could not be known, and the option that would tell it.
fn assumptions(
    cluster: &Cluster,
    (name, node): (&str, &NodeView),
    request: &Request,
    to: FrontendKey,
    trace: &Trace,
) -> Vec<String> {
    let own_addresses = &node.host.own_addresses;
    let mut assumed = Vec::new();
    if cluster
        .stored(Kind::Node, &ObjectId::new("", name))
        .is_none()
    {
        assumed.push(format!(
            "no Node named {} was found, so it has no zone or pod range; --node names another",
            quote(name)
        ));
    }
    if !request.on_node {
        let own = Vec::from_iter(own_addresses.iter().map(IpAddr::to_string));
        assumed.push(format!(
            "the node holds {}; give other addresses with --local-address, or use --on-node there",
            if own.is_empty() {
                "no address".into()
            } else {
                own.join(", ")
            }
        ));
        let node_port = to.as_node_port();
        let foreign = !to.address.is_loopback() && !own_addresses.contains(&to.address);
        if let (Some(service), None, true) = (cluster.winner(&node_port), &trace.frontend, foreign)
        {
            assumed.push(format!(
                "{} is not the node's; if it is, this is the NodePort of {service}",
                to.address
            ));
        }
    }
    if trace
        .frontend
        .as_ref()
        .is_some_and(|it| it.tells_pods_apart)
    {
        match node.rules.pods[to.family()] {
            None => assumed.push(format!(
                "the daemon has no {} pod range, so it takes no source for a pod; if it has one, \
                 give its --cluster-cidr, --detect-local-mode or --config",
                to.family()
            )),
            Some(PodTest::Link(_))
                if request.interface.is_none() && trace.origin != Origin::Node =>
            {
                let text = "the packet does not arrive by a pod's interface; --interface names one";
                assumed.push(text.into());
            }
            Some(_) => {}
        }
    }
    let ground = trace.source_ranges.as_ref().map(|it| it.enforced.reason);
    let is_refused = trace.source_ranges.as_ref().is_some_and(|it| it.drops());
    let to_cluster_ip = trace
        .frontend
        .as_ref()
        .is_some_and(|it| it.kind == FrontendKind::ClusterIp);
    if request.arrival(node) == Arrival::ByAddress && trace.origin != Origin::Node {
        if ground == Some(Ground::ClusterSource) {
            let text = "the packet arrives from inside the cluster; with --from-outside it arrives \
                        by an interface that faces outside, where a pod's address is not exempt";
            assumed.push(text.into());
        } else if is_refused && to_cluster_ip {
            let text = "the packet arrives by an interface that faces outside, as by no other is \
                        anyone kept from a cluster IP; on the node, --interface names one";
            assumed.push(text.into());
        }
    }
    assumed
}
