//! Objects for unit tests, read from JSON as the daemon reads them.

use serde_json::{Value, json};

use crate::model::{Change, Kind, ObjectId, decode};

pub const NODE: &str = "here";

pub fn id(name: &str) -> ObjectId {
    ObjectId::new("default", name)
}

pub fn apply(kind: Kind, object: &Value) -> Change {
    Change::Apply(decode(kind, object.to_string().as_bytes(), NODE).unwrap())
}

/// A dual-stack LoadBalancer on TCP port 80, whose ClusterIPs end in `number`.
pub fn service(name: &str, number: u8, load_balancer_ips: &[&str]) -> Value {
    let ingress = Vec::from_iter(load_balancer_ips.iter().map(|ip| json!({"ip": ip})));
    json!({
        "metadata": {"namespace": "default", "name": name},
        "spec": {
            "type": "LoadBalancer",
            "clusterIPs": [format!("10.96.0.{number}"), format!("fd00:96::{number}")],
            "ports": [{"port": 80}],
        },
        "status": {"loadBalancer": {"ingress": ingress}},
    })
}

pub fn slice(name: &str, service: &str, protocol: &str, endpoints: &[Value]) -> Value {
    json!({
        "metadata": {"namespace": "default", "name": name, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 8080, "protocol": protocol}],
        "endpoints": endpoints,
    })
}

pub fn node(address: &str, zone: &str) -> Value {
    json!({
        "metadata": {"name": NODE, "labels": {"topology.kubernetes.io/zone": zone}},
        "status": {"addresses": [{"type": "InternalIP", "address": address}]},
    })
}

pub fn list(name: &str, spec: Value) -> Change {
    apply(
        Kind::SourceRangeList,
        &json!({"metadata": {"name": name}, "spec": spec}),
    )
}

pub fn policy(name: &str, spec: Value) -> Change {
    apply(
        Kind::SourceRangePolicy,
        &json!({"metadata": {"name": name}, "spec": spec}),
    )
}
