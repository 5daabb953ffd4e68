//! Whose the entries of a survey are.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{SampledFlow, Survey, relayed};
use crate::firewall::{Arrival, Client, Standing};
use crate::model::{Kind, ObjectId};
use crate::plan::{Cluster, NodeView};

/// The sampled flows of each Service that has any.
pub struct Holdings<'s>(pub BTreeMap<Arc<ObjectId>, Held<'s>>);

#[derive(Default)]
pub struct Held<'s> {
    /// Those that dial its frontends here.
    pub direct: Vec<&'s SampledFlow>,
    pub relayed: Vec<&'s SampledFlow>,
}

impl Held<'_> {
    pub fn len(&self) -> usize {
        self.direct.len() + self.relayed.len()
    }
}

impl<'s> Holdings<'s> {
    /// A flood can forge a pod's address, so such flows are left out only at a cluster IP.
    pub fn of(survey: &'s Survey, cluster: &Cluster, node: &NodeView) -> Self {
        let mut by_service = BTreeMap::<&ObjectId, Vec<_>>::new();
        let mut others = Vec::new();
        for flow in &survey.flows {
            let owner = (flow.dialled).resolve(&node.node_port_addresses, |it| cluster.winner(&it));
            let Some((id, service)) = owner.and_then(|id| Some((id, cluster.service(id)?))) else {
                others.push(flow);
                continue;
            };
            let client = Client {
                address: flow.client,
                arrival: Arrival::ByAddress,
            };
            let is_cluster_ip =
                service.cluster_ips[flow.dialled.family()] == Some(flow.dialled.address);
            if !is_cluster_ip || node.sources.standing(client) != Standing::Member {
                by_service.entry(id).or_default().push(flow);
            }
        }
        let services = &cluster.objects()[Kind::Service];
        let mut held = BTreeMap::<_, Held>::new();
        for (id, flows) in by_service {
            if let Some(id) = services.shared_id(id) {
                held.entry(id).or_default().direct = flows;
            }
        }
        for (id, flows) in relayed::by_service(&others, survey, cluster) {
            held.entry(id).or_default().relayed = flows;
        }
        Self(held)
    }
}
