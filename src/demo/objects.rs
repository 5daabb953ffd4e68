//! The manifests that the demo's daemon reads.

use serde_json::{Value, json};

use super::{FRONTEND, POD_PORT, PODS};
use crate::model::{Kind, annotation};

/// The name and the one range of the list that the Service allows.
pub const OFFICE: (&str, &str) = ("office", "192.0.2.0/24");
/// The same for the list that the policy denies.
pub const FEED: (&str, &str) = ("feed", "198.51.100.0/24");
pub const POLICY: &str = "edge";

pub fn with_ranges(ranges: &[&str]) -> Value {
    list_of([service(ranges), slice()])
}

/// The Service also allows `OFFICE`, and a policy denies `FEED` to every Service.
pub fn with_policy(ranges: &[&str]) -> Value {
    let object = |kind: Kind, name, spec| {
        json!({
            "apiVersion": kind.api_version(),
            "kind": kind.name(),
            "metadata": {"name": name},
            "spec": spec,
        })
    };
    let list = |(name, range)| object(Kind::SourceRangeList, name, json!({"ranges": [range]}));
    let policy = object(Kind::SourceRangePolicy, POLICY, json!({"deny": [FEED.0]}));
    let mut service = service(ranges);
    service["metadata"]["annotations"] = json!({"kube-sluice/allow-lists": OFFICE.0});
    list_of([list(OFFICE), list(FEED), policy, service, slice()])
}

/// The Service is open to all, and limits each source.
pub fn with_rate_limit(limit: u32) -> Value {
    let mut service = service(&[]);
    service["metadata"]["annotations"] = json!({annotation::RATE_LIMIT: limit.to_string()});
    list_of([service, slice()])
}

fn list_of<const N: usize>(items: [Value; N]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items.as_slice()})
}

fn service(ranges: &[&str]) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": "default", "name": "web"},
        "spec": {
            "type": "LoadBalancer",
            "clusterIP": "10.96.0.10",
            "ports": [{"port": FRONTEND.port()}],
            "loadBalancerSourceRanges": ranges,
        },
        "status": {"loadBalancer": {"ingress": [{"ip": FRONTEND.ip()}]}},
    })
}

fn slice() -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "namespace": "default",
            "name": "web",
            "labels": {"kubernetes.io/service-name": "web"},
        },
        "addressType": "IPv4",
        "ports": [{"port": POD_PORT}],
        "endpoints": PODS.map(|(_, address)| json!({"addresses": [address]})),
    })
}
