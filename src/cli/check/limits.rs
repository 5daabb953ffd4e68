//! Limits for each source that are valid, and do not do what their author would think.

use crate::cli::repository::balancer_address::INGRESS;
use crate::firewall::SourceLimit;
use crate::model::annotation::{self, CONNECTION_LIMIT, RATE_LIMIT};
use crate::model::{Action, LimitKind, ObjectId, Problem, Reason, Scope};
use crate::plan::Cluster;
use crate::source::files::{Cursor, Located};

pub fn of_service(cluster: &Cluster, id: &ObjectId, root: &Cursor) -> Vec<Located> {
    let limits = cluster.firewall().limits(id);
    let own = limits.iter().filter(|it| it.origin.policy().is_none());
    let overridden = own.filter_map(|own| limits.iter().find_map(|other| overridden(own, other)));
    let mut found = Vec::from_iter(root.locate(overridden.collect()));

    let is_unspared = |it: &SourceLimit| it.action == Action::Enforce && it.except.is_empty();
    if limits.iter().any(|it| is_unspared(it)) {
        let modes = root.follow(INGRESS).items().map(|it| it.field("ipMode"));
        let message = "makes the load balancer's own addresses the only sources, so all of its \
                       clients share their limits";
        let fix =
            "limit clients at the load balancer, or name its network in a policy's spec.except";
        found.extend(
            modes
                .filter(|mode| mode.text() == Some("Proxy"))
                .map(|mode| mode.problem(Reason::LimitBehindProxy, message, fix)),
        );
    }
    found
}

fn overridden(own: &SourceLimit, other: &SourceLimit) -> Option<Problem> {
    let policy = other.origin.policy()?.escape_debug();
    let binds_wherever_own_does = other.action == Action::Enforce
        && (other.scope == Scope::All || own.scope == Scope::LoadBalancer)
        && other.ports == own.ports
        && other.except.is_empty();
    if other.kind != own.kind || other.value >= own.value || !binds_wherever_own_does {
        return None;
    }
    let key = match own.kind {
        LimitKind::Rate => RATE_LIMIT,
        LimitKind::Connections => CONNECTION_LIMIT,
    };
    let message = format!(
        "lifts nothing, because the policy {policy} holds outsiders to {}",
        other.value
    );
    let problem = Problem::new(Reason::OverriddenByPolicy, annotation::path(key), message);
    Some(
        (problem.with_value(&own.value.to_string()))
            .with_fix("lower it, or have the policy changed"),
    )
}
