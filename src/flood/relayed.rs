//! The flows that other nodes have translated, and sent on to this node's backends.
//!
//! A flood that enters by many nodes adds up on the few that hold its Service's pods.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::{SampledFlow, Survey};
use crate::model::{FrontendKey, FrontendKind, ObjectId, Placement, Service, Span, TrafficPolicy};
use crate::plan::Cluster;

/// Finding a backend's Service takes a look at every public one, so it waits until the table holds
/// one entry in this many.
const WORTH_A_LOOK: u32 = 8;

/// By Service, those of the flows that lead to one of its backends here, from a source that has many.
/// Every node masquerades what it relays, so it is such a source, and few pods are.
pub fn by_service<'s>(
    flows: &[&'s SampledFlow],
    survey: &Survey,
    cluster: &Cluster,
) -> BTreeMap<Arc<ObjectId>, Vec<&'s SampledFlow>> {
    let mut relayed = BTreeMap::new();
    if survey.fill.entries < survey.fill.limit / WORTH_A_LOOK || survey.fill.limit == 0 {
        return relayed;
    }
    let mut sampled = HashMap::<IpAddr, usize>::default();
    for flow in flows {
        *sampled.entry(flow.client).or_default() += 1;
    }
    let mut by_backend = HashMap::<FrontendKey, Vec<_>>::default();
    for &flow in flows.iter().filter(|flow| sampled[&flow.client] > 1) {
        by_backend.entry(flow.dialled).or_default().push(flow);
    }
    if by_backend.is_empty() {
        return relayed;
    }
    let is_public = |id: &&Arc<ObjectId>| cluster.service(id).is_some_and(is_relayed_to);
    let mut services = Vec::from_iter(cluster.service_ids().filter(is_public));
    // Of the Services that share a backend, it is always the same one that answers for it.
    services.sort_unstable();
    for id in services {
        let flows = backends_here(id, cluster).filter_map(|it| by_backend.remove(&it));
        let flows = Vec::from_iter(flows.flatten());
        relayed.extend((!flows.is_empty()).then(|| (id.clone(), flows)));
    }
    relayed
}

fn is_relayed_to(service: &Service) -> bool {
    service.external_policy == TrafficPolicy::Cluster
        && (service.frontend_kinds()).any(|(_, kind)| kind != FrontendKind::ClusterIp)
}

fn backends_here(id: &ObjectId, cluster: &Cluster) -> impl Iterator<Item = FrontendKey> {
    cluster.supplies(id).into_iter().flat_map(|supply| {
        let endpoints = supply.slice.endpoints.iter();
        let here = endpoints.filter(|it| it.placement == Placement::ThisNode);
        here.flat_map(move |endpoint| {
            supply.slice.ports.iter().map(|port| FrontendKey {
                address: endpoint.address,
                protocol: port.protocol,
                port: port.port,
                span: Span::Declared,
            })
        })
    })
}
