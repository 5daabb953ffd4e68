//! Builders of named lists and policies.

use std::net::IpAddr;
use std::ops::Range;

use serde_json::{Value, json};

pub const ALLOW_LISTS: &str = "kube-sluice/allow-lists";
pub const DENY_LISTS: &str = "kube-sluice/deny-lists";

/// Addresses that no client has. No two are adjacent, so each stays an entry of its own.
pub fn filler(numbers: Range<u32>) -> impl Iterator<Item = IpAddr> {
    numbers.map(|it| IpAddr::from((0x6440_0000 + 2 * it).to_be_bytes()))
}

/// These hosts, after so many entries of [`filler`].
pub fn padded_list(name: &str, hosts: &[IpAddr], others: u32) -> Value {
    let ranges = Vec::from_iter(filler(0..others).chain(hosts.iter().copied()));
    object("SourceRangeList", name, json!({"ranges": ranges}))
}

pub fn list(name: &str, ranges: &[&str]) -> Value {
    object("SourceRangeList", name, json!({"ranges": ranges}))
}

pub fn policy(name: &str, spec: Value) -> Value {
    object("SourceRangePolicy", name, spec)
}

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "kube-sluice.dev/v1alpha1", "kind": kind,
        "metadata": {"name": name}, "spec": spec,
    })
}
