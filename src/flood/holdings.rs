//! Whose the entries of a survey are.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{SampledFlow, Survey};
use crate::firewall::{Arrival, Client, Standing};
use crate::model::{Kind, ObjectId};
use crate::plan::{Cluster, NodeView};

/// The sampled flows of each Service that has any.
pub struct Holdings<'s>(pub BTreeMap<Arc<ObjectId>, Vec<&'s SampledFlow>>);

impl<'s> Holdings<'s> {
    /// A flood can forge a pod's address, so such flows are left out only at a cluster IP.
    pub fn of(survey: &'s Survey, cluster: &Cluster, node: &NodeView) -> Self {
        let mut by_service = BTreeMap::<&ObjectId, Vec<_>>::new();
        for flow in &survey.flows {
            let owner = (flow.dialled).resolve(&node.node_port_addresses, |it| cluster.winner(&it));
            let Some((id, service)) = owner.and_then(|id| Some((id, cluster.service(id)?))) else {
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
        let shared = |(id, flows)| Some((services.shared_id(id)?, flows));
        Self(by_service.into_iter().filter_map(shared).collect())
    }

    pub fn of_service(&self, service: &ObjectId) -> &[&'s SampledFlow] {
        self.0.get(service).map_or(&[], Vec::as_slice)
    }
}
