//! Where our verdicts on a Service differ from kube-proxy's, and where the mode decides them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use crate::cli::enforcement::as_kube_proxy_reads;
use crate::cli::exposure::audience::{Audiences, Extent};
use crate::firewall::{Guard, Lists, SourceRangeMode, Standing, restrict};
use crate::model::{
    AddressSet, Change, Family, FrontendKind, ObjectId, PerFamily, Problem, Reason, Restriction,
    Service,
};
use crate::plan::{Cluster, Settings};
use crate::source::files::Cursor;

pub struct Comparison<'a> {
    cluster: &'a Cluster,
    audiences: Audiences,
}

#[derive(Default)]
pub struct Differences {
    /// Those that come of reading a Service otherwise than kube-proxy does.
    pub surprises: Vec<Problem>,
    /// Those that a policy or one of our own annotations makes, as it is meant to.
    pub asked_for: Vec<Problem>,
}

impl<'a> Comparison<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let audiences = Audiences::default();
        Self { cluster, audiences }
    }

    pub fn differences(&mut self, id: &ObjectId, service: &Service, root: &Cursor) -> Differences {
        let Some(sources) = self.cluster.firewall().source_rules(id) else {
            return Differences::default();
        };
        let awaits_address = service.is_load_balancer
            && root.follow("status.loadBalancer.ingress").items().len() == 0;
        let has_node_ports = service.ports.iter().any(|it| it.node_port.is_some());
        let written = service
            .restriction
            .as_deref()
            .and_then(|it| it.deny.as_ref().or(it.kubernetes_ranges()));
        let path = written.map_or("", |list| list.path);
        let under = match sources.policies().join(", ") {
            policies if policies.is_empty() => policies,
            policies => format!(", under the policy {}", policies.escape_debug()),
        };

        let mode = self.cluster.settings().source_range_mode;
        let mut differences = Differences::default();
        let ports = sources.distinct_ports(service.ports.iter());
        let served = Family::ALL
            .into_iter()
            .filter(|&it| service.cluster_ips[it].is_some());
        for (family, &port) in served.flat_map(|family| ports.iter().map(move |it| (family, it))) {
            let on_port = match ports.len() {
                1 => String::new(),
                _ => format!(" on ports such as {}/{}", port.1, port.0),
            };
            let mut compare = |frontends: &str, kind, theirs: AddressSet| {
                let ours = self.audiences.of(self.cluster, id, (kind, port), family);
                if theirs != ours.admitted() {
                    let message = format!(
                        "over {family} at {frontends}{on_port}, kube-proxy admits {} and kube-sluice admits {}{under}",
                        Extent::of(&theirs, true).in_words(),
                        ours.extent.in_words(),
                    );
                    let problem = Problem::new(Reason::DiffersFromKubeProxy, path, message);
                    if kind == FrontendKind::LoadBalancerIp
                        && is_read_otherwise(service, mode, family)
                    {
                        let fix = "make sure that this is meant, before replacing kube-proxy";
                        differences.surprises.push(problem.with_fix(fix));
                    } else {
                        differences.asked_for.push(problem);
                    }
                }
            };
            let has = |addresses: &[IpAddr]| addresses.iter().any(|&it| Family::of(it) == family);
            if awaits_address || has(&service.load_balancer_ips) {
                let theirs = admitted_by_kube_proxy(service, family);
                compare("the load balancer", FrontendKind::LoadBalancerIp, theirs);
            }
            if has_node_ports || has(&service.external_ips) {
                let theirs = AddressSet::full(family);
                compare("NodePorts and external IPs", FrontendKind::NodePort, theirs);
            }
        }
        differences
    }
}

fn admitted_by_kube_proxy(service: &Service, family: Family) -> AddressSet {
    let restriction = service.restriction.as_deref().map(as_kube_proxy_reads);
    admitted_under(service, restriction, SourceRangeMode::KubeProxy, family)
}

/// Whether the load balancer would admit other sources than under kube-proxy, even if nobody had
/// written anything for kube-sluice.
fn is_read_otherwise(service: &Service, mode: SourceRangeMode, family: Family) -> bool {
    // Named lists add to the ranges, so whoever names one has said who is admitted.
    let Some(written) = service
        .restriction
        .as_deref()
        .filter(|it| it.allow_lists.is_none())
    else {
        return false;
    };
    let without_ours = Restriction {
        field: written.field.clone(),
        legacy: written.legacy.clone(),
        field_meaning: written.field_meaning,
        ..Restriction::default()
    };
    admitted_under(service, Some(without_ours.into()), mode, family)
        != admitted_by_kube_proxy(service, family)
}

/// Whom the load balancer would admit, if the Service had just this restriction.
fn admitted_under(
    service: &Service,
    restriction: Option<Box<Restriction>>,
    mode: SourceRangeMode,
    family: Family,
) -> AddressSet {
    let service = Service {
        restriction,
        ..service.clone()
    };
    let restricted = restrict(&service, mode, PerFamily::default());
    let guard = Guard::new(
        restricted.map(|it| it.tests).unwrap_or_default(),
        Arc::default(),
        false,
    );
    guard.admitted_among(
        AddressSet::full(family),
        Standing::Outsider,
        &Lists::default(),
    )
}

/// Frontends of one kind and family that admit other sources in the strict mode.
pub struct ModeDifference {
    pub service: ObjectId,
    pub kind: FrontendKind,
    pub family: Family,
    /// Who is admitted in the audit mode, in words.
    pub audit: String,
    pub strict: String,
}

/// What changes from the audit mode, which reads ranges as kube-proxy does, to the strict mode.
/// Policies and annotations hold in both, so they alone make no difference.
pub fn mode_differences(objects: &[Change], settings: &Settings) -> Vec<ModeDifference> {
    let cluster_in = |source_range_mode| {
        let settings = Settings {
            source_range_mode,
            ..settings.clone()
        };
        let mut cluster = Cluster::new(settings, true, jiff::Timestamp::now());
        cluster.apply(objects.iter().cloned());
        cluster
    };
    let audit = cluster_in(SourceRangeMode::Audit);
    let strict = cluster_in(SourceRangeMode::Strict);
    let mut audit_audiences = Audiences::default();
    let mut strict_audiences = Audiences::default();

    let mut ids = Vec::from_iter(strict.service_ids());
    ids.sort_unstable();
    let mut differences = Vec::new();
    for id in ids {
        let Some(service) = strict.service(id) else {
            continue;
        };
        let rules = strict.firewall().source_rules(id);
        let ports = rules
            .map(|it| it.distinct_ports(service.ports.iter().chain(strict.firewall().blocks(id))))
            .unwrap_or_default();
        for (family, kind) in eventual_frontend_kinds(service) {
            let mut by_port = ports.iter().map(|&port| {
                let before = audit_audiences.of(&audit, id, (kind, port), family);
                (
                    before,
                    strict_audiences.of(&strict, id, (kind, port), family),
                )
            });
            if let Some((before, after)) = by_port.find(|(a, b)| a.admitted() != b.admitted()) {
                differences.push(ModeDifference {
                    service: ObjectId::clone(id),
                    kind,
                    family,
                    audit: before.extent.in_words(),
                    strict: after.extent.in_words(),
                });
            }
        }
    }
    differences
}

/// The kinds of frontend that a Service has, or will have once its load balancer gets an address.
fn eventual_frontend_kinds(service: &Service) -> BTreeSet<(Family, FrontendKind)> {
    let awaits_address = service.is_load_balancer
        && service.load_balancer_ips.is_empty()
        && service.hidden_clients.is_none();
    let mut kinds = BTreeSet::new();
    for (family, kind) in service.frontend_kinds() {
        kinds.insert((family, kind));
        if awaits_address {
            kinds.insert((family, FrontendKind::LoadBalancerIp));
        }
    }
    kinds
}
