//! Why an endpoint is not among a connection's backends.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::model::{Backend, Endpoint, Family, ObjectId, Placement, Protocol, ServicePort};
use crate::plan::selection::{Candidate, Hints};
use crate::plan::{Cluster, Plan};

#[derive(Debug, Serialize, Deserialize)]
pub struct Excluded {
    pub address: IpAddr,
    /// `None` for an endpoint that is no candidate for this port and family at all.
    pub port: Option<u16>,
    pub reason: Exclusion,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exclusion {
    OtherNode,
    NoNodeName,
    NotReady,
    /// Terminating, and still a last resort.
    Draining,
    Terminating,
    NodeHint,
    ZoneHint,
    OverLimit,
    ZeroWeight,
    /// It has stopped answering this node, or refuses every connection.
    Ejected,
    /// The Service is past a limit, or the kernel refused it.
    ServiceClosed,
    PortMissing,
    OtherFamily,
}

/// `chosen` is sorted.
pub(super) fn excluded(
    cluster: &Cluster,
    service: &ObjectId,
    port: &ServicePort,
    family: Family,
    local_only: bool,
    plan: &Plan,
    chosen: &[Backend],
) -> Vec<Excluded> {
    let candidates = cluster.candidates(service, port, family);
    let (taken, left): (Vec<&Candidate>, Vec<_>) =
        (candidates.iter()).partition(|it| chosen.binary_search(&it.backend).is_ok());
    let any_ready = taken.iter().any(|it| it.endpoint.ready);
    let hints = if local_only {
        Hints::Unused
    } else {
        Hints::in_force(&candidates, cluster.node().zone.as_deref())
    };
    let is_ejected = |backend: Backend| {
        let mut ejected = plan.steering.iter().flat_map(|it| &it.ejected);
        ejected.any(|it| Backend::from(it.backend) == backend)
    };
    let why = |candidate: &Candidate| match *candidate.endpoint {
        _ if plan.closed => Exclusion::ServiceClosed,
        _ if port.protocol == Protocol::Tcp && is_ejected(candidate.backend) => Exclusion::Ejected,
        _ if candidate.weight == 0 => Exclusion::ZeroWeight,
        Endpoint {
            placement: Placement::OtherNode,
            ..
        } if local_only => Exclusion::OtherNode,
        Endpoint {
            placement: Placement::Unknown,
            ..
        } if local_only => Exclusion::NoNodeName,
        Endpoint { ready: true, .. } => match hints {
            _ if hints.keep(candidate.endpoint) => Exclusion::OverLimit,
            Hints::Node => Exclusion::NodeHint,
            _ => Exclusion::ZoneHint,
        },
        _ if candidate.is_draining() && any_ready => Exclusion::Draining,
        _ if candidate.is_draining() => Exclusion::OverLimit,
        Endpoint {
            terminating: true, ..
        } => Exclusion::Terminating,
        _ => Exclusion::NotReady,
    };
    let passed_over = left.into_iter().map(|candidate| Excluded {
        address: candidate.backend.address,
        port: Some(candidate.backend.reached_by(port.port).port()),
        reason: why(candidate),
    });

    let mut others: BTreeSet<IpAddr> = (cluster.supplies(service).into_iter())
        .flat_map(|supply| &supply.slice.endpoints)
        .map(|endpoint| endpoint.address)
        .collect();
    // A dual-stack pod is in both families, so the other is news only when this one is empty.
    if others.iter().any(|&address| Family::of(address) == family) {
        others.retain(|&address| Family::of(address) == family);
    }
    for candidate in &candidates {
        others.remove(&candidate.backend.address);
    }
    let unfit = others.into_iter().map(|address| Excluded {
        address,
        port: None,
        reason: if Family::of(address) == family {
            Exclusion::PortMissing
        } else {
            Exclusion::OtherFamily
        },
    });
    passed_over.chain(unfit).collect()
}
