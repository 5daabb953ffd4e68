//! One Service's plan, as `/status` and `--dry-run` show it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::LazyList;
use crate::firewall::{AppliedLimit, AppliedRule, Guard, Role};
use crate::model::{
    Action, AddressSet, Backend, Family, FrontendKind, ObjectId, Pick, Problem, Protocol,
    ServedRange,
};
use crate::plan::{Cluster, Flood, Frontend, Plan, Steering};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceStatus {
    pub namespace: String,
    pub name: String,
    pub frontends: LazyList<FrontendStatus>,
    /// What the Service's own ranges admit, merged. `None` when they drop nothing.
    pub admitted_ranges: Option<LazyList<IpNet>>,
    /// The merged ranges outside which packets are counted, and let through.
    pub audited_ranges: Option<LazyList<IpNet>>,
    /// The Service's own allow list, as written.
    #[serde(default, skip_serializing_if = "LazyList::is_empty")]
    pub allowed_ranges: LazyList<IpNet>,
    /// The Service's own deny list, as written.
    #[serde(default, skip_serializing_if = "LazyList::is_empty")]
    pub denied_ranges: LazyList<IpNet>,
    /// The ports that the Service's own ranges and lists are limited to, if they are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restricted_ports: Vec<String>,
    /// The named lists that apply too, by the Service's annotations or by policies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<AppliedRule>,
    /// What each source may use of it, on each node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub limits: Vec<AppliedLimit>,
    /// SYNs from outside are answered with cookies, whether for a flood or by its annotation.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub syn_cookies: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flood: Option<Box<Flood>>,
    #[serde(default)]
    pub balancing: Pick,
    /// A backend that stops answering is left.
    #[serde(default)]
    pub failover: bool,
    #[serde(flatten)]
    pub steering: Steering,
    /// Its own, and those of its slices.
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendStatus {
    pub kind: FrontendKind,
    /// `None` for a NodePort.
    pub address: Option<IpAddr>,
    pub family: Family,
    pub protocol: Protocol,
    pub port: u16,
    /// Set for a port range, whose backends have the port 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_port: Option<u16>,
    pub backends: LazyList<SocketAddr>,
    /// Where outside clients go under `externalTrafficPolicy: Local`.
    pub local_backends: Option<LazyList<SocketAddr>>,
    pub guarded: bool,
}

impl ServiceStatus {
    pub fn new(cluster: &Cluster, service: &ObjectId, plan: impl Into<Arc<Plan>>) -> Self {
        let plan: Arc<Plan> = plan.into();
        let slice_problems = cluster.slice_objects(service).flat_map(|(slice, stored)| {
            stored.problems.iter().cloned().map(move |mut problem| {
                problem.message = format!("in {slice}: {}", problem.message);
                problem
            })
        });
        // A Service's own ranges always cover its load balancer, whatever their scope.
        let sources = plan.sources.clone();
        let mut guards = sources
            .iter()
            .flat_map(|it| it.guards_of(FrontendKind::LoadBalancerIp));
        let guard = guards.find(|guard| !guard.own_tests().is_empty());
        let own_test = guard.and_then(|guard| guard.own_tests().first());
        Self {
            namespace: service.namespace.to_string(),
            name: service.name.to_string(),
            admitted_ranges: guard.and_then(|guard| admitted(&plan, guard, Action::Enforce)),
            audited_ranges: guard.and_then(|guard| admitted(&plan, guard, Action::Audit)),
            allowed_ranges: written(guard, Role::Allow),
            denied_ranges: written(guard, Role::Deny),
            restricted_ports: own_test.map(|it| it.ports.names()).unwrap_or_default(),
            rules: plan
                .sources
                .as_ref()
                .map(|it| it.rules())
                .unwrap_or_default(),
            limits: AppliedLimit::of_all(plan.frontends.iter().flat_map(|it| &it.limiter)),
            syn_cookies: plan.frontends.iter().any(Frontend::gives_cookies),
            flood: plan.flood.clone(),
            balancing: plan.pick,
            failover: plan.fails_over,
            steering: plan.steering.as_deref().cloned().unwrap_or_default(),
            problems: Vec::from_iter(plan.problems.iter().cloned().chain(slice_problems)),
            frontends: LazyList::new(plan, |plan| {
                Box::new(plan.joined_frontends().map(FrontendStatus::new))
            }),
        }
    }

    /// Of who may use which frontend. It leaves out all that may rightly differ between nodes, such
    /// as backends, and the addresses that are admitted because the node is.
    pub(super) fn restriction_digest(&self) -> String {
        // The node that holds an address serves no range on it.
        let frontends = self.frontends.iter().filter(|it| it.end_port.is_none());
        let frontends =
            frontends.map(|it| (it.address, it.family, it.protocol, it.port, it.guarded));
        let admits_nobody = [&self.admitted_ranges, &self.audited_ranges]
            .map(|ranges| ranges.as_ref().map(LazyList::is_empty));
        let facts = (
            Vec::from_iter(frontends),
            admits_nobody,
            &self.restricted_ports,
            (&self.allowed_ranges, &self.denied_ranges, &self.rules),
        );
        let mut digest = Sha256::new_with_prefix(serde_json::to_vec(&facts).unwrap_or_default());
        for limit in &self.limits {
            digest.update(limit.to_string());
        }
        hex::encode(&digest.finalize()[..8])
    }

    /// Where the merged ranges are the complement of a deny list, keeps only the first of them,
    /// which is enough to tell that somebody is admitted.
    pub(super) fn leave_out_complements(&mut self) {
        if !self.denied_ranges.is_empty() {
            for ranges in [&mut self.admitted_ranges, &mut self.audited_ranges]
                .into_iter()
                .flatten()
            {
                *ranges = Vec::from_iter(ranges.iter().take(1)).into();
            }
        }
    }
}

impl FrontendStatus {
    fn new((frontend, ports): (&Frontend, ServedRange)) -> Self {
        let key = frontend.key;
        Self {
            kind: frontend.kind,
            address: (!key.is_node_port()).then_some(key.address),
            family: key.family(),
            protocol: key.protocol,
            port: key.port,
            end_port: key.span.is_block().then_some(ports.last),
            backends: addresses(&frontend.backends),
            local_backends: frontend.local_backends.as_ref().map(addresses),
            guarded: frontend.guard.is_some(),
        }
    }
}

/// `None` if the Service's own ranges admit everyone, in every family that it serves.
fn admitted(plan: &Plan, guard: &Guard, action: Action) -> Option<LazyList<IpNet>> {
    let served = (Family::ALL.into_iter()).filter(|&family| plan.local_ready[family].is_some());
    served
        .clone()
        .find_map(|family| guard.admitted_by_ranges(action, family))?;
    let sets = served.map(|family| match guard.admitted_by_ranges(action, family) {
        Some(admitted) => admitted.clone(),
        None => AddressSet::full(family).into(),
    });
    Some(LazyList::new(Vec::from_iter(sets), |sets| {
        Box::new(sets.iter().flat_map(|set| set.prefixes()))
    }))
}

fn written(guard: Option<&Arc<Guard>>, role: Role) -> LazyList<IpNet> {
    let lists = guard.map(|guard| guard.written_lists(role));
    LazyList::new(lists.unwrap_or_default(), |lists| {
        Box::new(lists.iter().flat_map(|list| list.ranges()))
    })
}

fn addresses(backends: &Arc<[Backend]>) -> LazyList<SocketAddr> {
    LazyList::new(backends.clone(), |backends| {
        Box::new(backends.iter().map(|&it| it.into()))
    })
}
