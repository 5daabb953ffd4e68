//! Restrictions and annotations, valid and not, on which `check` and the admission policy must agree.

use serde_json::{Value, json};

use crate::floods::{CONNECTION_LIMIT, COOKIES, RATE_LIMIT};
use crate::policies::ports::PORTS;
use crate::rig::{ALLOW_LISTS, DENY_LISTS};

pub const DENY: &str = "kube-sluice/deny-source-ranges";
pub const SCOPE: &str = "kube-sluice/source-ranges-scope";
pub const LEGACY: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const ACTION: &str = "kube-sluice/source-ranges-action";
const BALANCING: &str = "kube-sluice/load-balancing";
const SPLIT: &str = "kube-sluice/split";
const CILIUM_ALGORITHM: &str = "service.cilium.io/lb-algorithm";
const CILIUM: &str = "service.cilium.io/src-ranges-policy";

pub const VALID_RANGES: &[&str] = &[
    "192.0.2.0/24",
    " 192.0.2.0/24\t",
    "192.0.2.77/24",
    "198.051.100.000/024",
    "0.0.0.0/0",
    "::/0",
    "255.255.255.255/32",
    "::ffff:192.0.2.0/120",
    "::FFFF:c000:0200/120",
    "::ffff:010.0.0.0/104",
    "::ffff:192.0.2.0/64",
    "2001:DB8:0::/32",
    "02001:db8::/32",
    "1:2:3:4:5:6:7::/128",
];

pub const INVALID_RANGES: &[&str] = &[
    "192.0.2.1",
    "2001:db8::1",
    "192.0.2.0/33",
    "::/129",
    "192.0.2/24",
    "192.0.2.256/24",
    "192.0.2.0/",
    "192.0.2.0/+8",
    "192.0.2.0 /24",
    "192.0.2.0/24 198.51.100.0/24",
    "192.0.2.0/255.255.255.0",
    "0x0a.0.0.0/8",
    "fe80::%eth0/64",
    "1:2:3:4:5:6:7:8::/128",
    "fffff::/16",
    "office",
    "192.0.2.0/24\n10.0.0.0/8",
    "\u{1b}[2J",
    "１０.0.0.0/8",
];

/// Invalid in Kubernetes' own lists, but what a pasted feed holds.
const FEED_ENTRIES: &[&str] = &[
    "192.0.2.1",
    "2001:db8::1",
    "192.0.2.0/24 198.51.100.0/24",
    "192.0.2.0/24\n10.0.0.0/8",
];

pub struct Case {
    pub service: Value,
    /// The field that is at fault, if one is.
    pub fault: Option<String>,
}

pub fn balancer(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "type": "LoadBalancer",
            "ports": [{"port": 443}],
            "loadBalancerSourceRanges": ["203.0.113.0/24"],
        },
    })
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |key: Option<&str>, value: Value, valid: bool| {
        let mut service = balancer(&format!("case-{}", cases.len()));
        let field = match key {
            Some(key) => {
                service["metadata"]["annotations"][key] = value;
                format!("metadata.annotations[{key}]")
            }
            None => {
                service["spec"]["loadBalancerSourceRanges"] = value;
                "spec.loadBalancerSourceRanges".into()
            }
        };
        let fault = (!valid).then_some(field);
        cases.push(Case { service, fault });
    };
    for (ranges, valid) in [(VALID_RANGES, true), (INVALID_RANGES, false)] {
        for range in ranges {
            add(None, json!(["10.0.0.0/8", range]), valid);
            let deniable = valid || FEED_ENTRIES.contains(range);
            add(Some(DENY), json!(format!("10.0.0.0/8, {range}")), deniable);
            add(Some(LEGACY), json!(range), valid);
        }
    }
    for (key, value, valid) in [
        (DENY, "", true),
        (DENY, " ", true),
        (DENY, "10.0.0.0/8,", true),
        (LEGACY, "10.0.0.0/8,", false),
        (
            DENY,
            "\u{feff}; a, feed\r\n192.0.2.0/24 ; SBL1\r\n\r\n010.0.0.1 # one\r\n",
            true,
        ),
        (
            DENY,
            "::ffff:192.0.2.1\n192.0.2.0/24 198.051.100.0/24",
            true,
        ),
        (DENY, "# a feed\n192.0.2.0/24\n<html>", false),
        (DENY, "10.0.0.0 255.0.0.0", false),
        (DENY, "10.0.0.0/8 192.0.2.1", false),
        (ALLOW_LISTS, "office, vpn.eu,\nlab-2,", true),
        (ALLOW_LISTS, "", true),
        (ALLOW_LISTS, ",", false),
        (ALLOW_LISTS, "office vpn", false),
        (DENY_LISTS, "feed", true),
        (DENY_LISTS, "Feed", false),
        (DENY_LISTS, "192.0.2.0/24", false),
        (PORTS, " 443,\n", true),
        (PORTS, "", true),
        (PORTS, "443,22", false),
        (PORTS, "https", false),
        (BALANCING, "source-hash", true),
        (BALANCING, "maglev", true),
        (BALANCING, "round-robin", true),
        (BALANCING, "least-connections", true),
        (BALANCING, "fastest", false),
        ("kube-sluice/failover", "off", true),
        ("kube-sluice/failover", "no", false),
        ("kube-sluice/slow-start", "1m30s", true),
        ("kube-sluice/slow-start", "30", false),
        ("kube-sluice/drain-timeout", "30s", true),
        ("kube-sluice/drain-timeout", "0s", false),
        ("kube-sluice/port-ranges", "8000-20000/UDP, 5060/tcp,", true),
        ("kube-sluice/port-ranges", "8000-20000", false),
        ("kube-sluice/port-ranges", "9000-8000/TCP", false),
        (CILIUM_ALGORITHM, "maglev", true),
        (CILIUM_ALGORITHM, "Maglev", false),
        (SPLIT, "stable = 65535,\ncanary=0,", true),
        (SPLIT, "", true),
        (SPLIT, "stable=65536", false),
        (SPLIT, "stable=95%", false),
        (SPLIT, "stable", false),
        (SPLIT, "stable=1,stable=2", false),
        (DENY, "10.0.0.0/8,\n::1/128\n", true),
        (SCOPE, "all", true),
        (SCOPE, "load-balancer", true),
        (SCOPE, "All", false),
        (SCOPE, "", false),
        (ACTION, "audit", true),
        (ACTION, "enforce", true),
        (ACTION, "audit ", false),
        (CILIUM, "allow", true),
        (CILIUM, "deny", true),
        (CILIUM, "block", false),
        (RATE_LIMIT, "1", true),
        (RATE_LIMIT, " 020\n", true),
        (RATE_LIMIT, "0", false),
        (RATE_LIMIT, "20/s", false),
        (RATE_LIMIT, "", false),
        (CONNECTION_LIMIT, "100000", true),
        (CONNECTION_LIMIT, "100001", false),
        (CONNECTION_LIMIT, "-5", false),
        (COOKIES, "on", true),
        (COOKIES, "auto", true),
        (COOKIES, "true", false),
    ] {
        add(Some(key), json!(value), valid);
    }
    let many = |count: u32| {
        (0..count)
            .map(|n| format!("10.{}.{}.0/24", n / 256, n % 256))
            .collect::<Vec<_>>()
    };
    add(None, json!(many(50_000)), true);
    add(None, json!(many(50_001)), false);
    // Nearly as many as annotations can hold.
    for separator in [",", "\n", " "] {
        add(Some(DENY), json!(many(16_000).join(separator)), true);
    }
    add(Some(DENY), json!(many(10_000).join(" ; SBL1\n")), true);
    add(
        Some(DENY),
        json!(many(16_000).join("\n").replace("/24", "")),
        true,
    );
    for (count, valid) in [(32, true), (33, false)] {
        let names = Vec::from_iter((0..count).map(|n| format!("list-{n}")));
        add(Some(DENY_LISTS), json!(names.join(",")), valid);
    }
    cases
}
