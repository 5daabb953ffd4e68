//! What is amiss between the node, its configuration and the cluster.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::{Family, PerFamily};
use crate::plan::{Cluster, NodeRules, PodDetector};

/// Each warning is a sentence for the log. This does no I/O.
pub fn node_warnings(cluster: &Cluster, rules: &NodeRules) -> Vec<String> {
    let node = cluster.node();
    let settings = cluster.settings();
    let pod_range = |family| settings.cluster_cidrs[family].or(node.pod_cidrs[family]);
    let pod_ranges = Vec::from_iter(Family::ALL.into_iter().filter_map(pod_range));
    let service_ranges = match settings.iptables_behaviour {
        // Nothing is dropped for being in one.
        true => Vec::new(),
        false => rules.service_cidrs.clone(),
    };
    let mut warnings = overlaps(&pod_ranges, &service_ranges, &node.addresses);
    if settings.pod_detector == PodDetector::NodeCidr && node.pod_cidrs == PerFamily::default() {
        warnings.push("the Node has no pod CIDR yet, so no source is taken for a pod".into());
    }
    warnings
}

/// A warning for each way in which the pod, Service and node networks overlap.
fn overlaps(
    pod_ranges: &[IpNet],
    service_ranges: &[IpNet],
    node_addresses: &[IpAddr],
) -> Vec<String> {
    let mut warnings = Vec::new();
    for pods in pod_ranges {
        for services in service_ranges {
            if pods.contains(services) || services.contains(pods) {
                warnings.push(format!(
                    "the pod range {pods} overlaps the Service range {services}: new connections \
                     to pods in both are dropped"
                ));
            }
        }
    }
    for address in node_addresses {
        for pods in pod_ranges.iter().filter(|net| net.contains(address)) {
            warnings.push(format!(
                "the node address {address} is in the pod range {pods}: its neighbours are taken \
                 for pods, and are not masqueraded"
            ));
        }
        for services in service_ranges.iter().filter(|net| net.contains(address)) {
            warnings.push(format!(
                "the node address {address} is in the Service range {services}: new connections \
                 to its neighbours in that range are dropped"
            ));
        }
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_overlap_gets_a_warning() {
        let count = |pods: &str, services: &str, node: &str| {
            let pods = pods.parse().unwrap();
            let services = services.parse().unwrap();
            overlaps(&[pods], &[services], &[node.parse().unwrap()]).len()
        };
        assert_eq!(count("10.0.0.0/9", "10.96.0.0/12", "10.96.0.7"), 3);
        assert_eq!(count("10.0.0.0/9", "10.128.0.0/12", "10.200.0.1"), 0);
    }
}
