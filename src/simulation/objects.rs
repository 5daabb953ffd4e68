//! Random objects. Few addresses are in play, so frontends collide and pass between Services.

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::model::{Change, Kind, ObjectId};
use crate::plan::fixtures::{self, NODE};

pub const SERVICES: u8 = 4;
pub const NODE_ADDRESSES: [&str; 2] = ["10.0.0.11", "fd00::11"];
/// Another node, which comes and goes.
const PEER: [&str; 2] = ["192.0.2.130", "2001:db8:1::130"];
pub const POD_RANGES: [&str; 2] = ["192.0.2.16/28", "2001:db8:0:244::/64"];
pub const UPLINK: &str = "eth0";
/// Each with the link that it comes by. All but the last outsider of a family are in some of
/// [`RANGES`].
pub const CLIENTS: [(&str, &str); 16] = [
    ("192.0.2.1", UPLINK),
    ("192.0.2.70", UPLINK),
    ("192.0.2.200", UPLINK),
    ("203.0.113.9", UPLINK),
    (PEER[0], UPLINK),
    ("192.0.2.17", "veth1"),
    // An outsider with a pod's address.
    ("192.0.2.18", UPLINK),
    ("192.0.2.71", "tunnel"),
    ("2001:db8::1", UPLINK),
    ("2001:db8:1::1", UPLINK),
    ("2001:db8:2::1", UPLINK),
    ("2001:db9::1", UPLINK),
    (PEER[1], UPLINK),
    ("2001:db8:0:244::1", "veth1"),
    ("2001:db8:0:244::2", UPLINK),
    ("2001:db8:2::2", "tunnel"),
];
/// The /80 is too fine to split into prefixes, and so takes an interval set.
const RANGES: [&str; 7] = [
    "192.0.2.0/26",
    "192.0.2.64/27",
    "192.0.2.128/25",
    "192.0.2.0/24",
    "2001:db8::/48",
    "2001:db8:1::/80",
    "2001:db8::/33",
];
/// From this seed on, Services also have port ranges and round robin.
pub const FIRST_SEED_WITH_RANGES: u64 = 1_000_000;
const LISTS: [&str; 2] = ["office", "feed"];

/// Entries that hold none of the [`CLIENTS`], and that cannot be merged.
pub fn filler_entries(count: u32) -> Vec<String> {
    Vec::from_iter((0..count).map(|it| format!("100.64.{}.{}", it / 128, 2 * (it % 128))))
}

pub struct Objects {
    pub rng: Rng,
    pub time: Timestamp,
    /// Pods mostly get addresses that were never used, so that a backend tells which edit it came with.
    next_pod: u16,
    has_ranges: bool,
}

impl Objects {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            time: Timestamp::constant(1_000_000_000, 500_000_000),
            next_pod: 1,
            has_ranges: seed >= FIRST_SEED_WITH_RANGES,
        }
    }

    /// Changes that arrive together, and often change several fields of one Service at once.
    pub fn edit(&mut self) -> Vec<Change> {
        let number = self.rng.u8(1..=SERVICES);
        let name = format!("s{number}");
        match self.rng.u8(..27) {
            0 => vec![Change::Delete(Kind::Service, fixtures::id(&name))],
            1..5 => vec![self.service(number)],
            5..9 => self.slices(number),
            9..16 => [vec![self.service(number)], self.slices(number)].concat(),
            16 | 19..22 => vec![self.list()],
            17 | 22..24 => vec![self.policy()],
            24 => {
                let addresses =
                    PEER.map(|address| json!({"type": "InternalIP", "address": address}));
                let peer =
                    json!({"metadata": {"name": "peer"}, "status": {"addresses": addresses}});
                vec![fixtures::apply(Kind::PeerNode, &peer)]
            }
            25 => vec![Change::Delete(Kind::PeerNode, ObjectId::new("", "peer"))],
            18 => vec![Change::Delete(
                Kind::SourceRangePolicy,
                ObjectId::new("", "policy"),
            )],
            _ => vec![Change::Delete(
                Kind::SourceRangeList,
                ObjectId::new("", self.list_name()),
            )],
        }
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.rng.u8(..odds) == 0
    }

    fn list_name(&mut self) -> &'static str {
        self.rng.choice(LISTS).unwrap()
    }

    fn ranges(&mut self) -> Vec<&'static str> {
        RANGES.into_iter().filter(|_| self.one_in(3)).collect()
    }

    /// A long one is patched when it is edited, and written anew when the patches grow long too.
    fn list(&mut self) -> Change {
        let filler = self.rng.choice([0, 0, 20, 20, 21, 24, 90]).unwrap();
        let mut ranges = filler_entries(filler);
        ranges.extend(self.ranges().into_iter().map(String::from));
        let mut entries = Vec::new();
        if self.one_in(3) {
            for range in self.ranges() {
                let ends = self.time.as_second() + self.rng.i64(-1..12);
                entries.push(json!({"range": range, "expires": Timestamp::constant(ends, 0)}));
            }
        }
        fixtures::list(
            self.list_name(),
            json!({"ranges": ranges, "entries": entries}),
        )
    }

    fn policy(&mut self) -> Change {
        let role = self.rng.choice(["deny", "allow", "defaultAllow"]).unwrap();
        let scope = self.rng.choice(["all", "load-balancer"]);
        let action = if self.one_in(4) { "audit" } else { "enforce" };
        let mut spec = json!({role: [self.list_name()], "scope": scope, "action": action});
        if self.one_in(3) {
            spec["except"] = json!([self.list_name()]);
        }
        if self.one_in(3) {
            spec["ports"] = json!([{"port": 80, "protocol": self.rng.choice(["TCP", "UDP"])}]);
        }
        if self.has_ranges && self.one_in(2) {
            spec["ports"] = json!([{"port": 4096 + 16, "endPort": 2 * 4096 + 255}]);
        }
        for field in ["sourceRateLimit", "sourceConnectionLimit"] {
            if self.one_in(4) {
                spec[field] = json!(self.rng.choice([10, 900]));
            }
        }
        fixtures::policy("policy", spec)
    }

    fn service(&mut self, number: u8) -> Change {
        let shared = if self.one_in(3) { 9 } else { number };
        let addresses = [format!("198.18.0.{shared}"), format!("fd00:18::{shared}")];
        let mut service = fixtures::service(
            &format!("s{number}"),
            number,
            &addresses.each_ref().map(String::as_str),
        );
        let node_port = 30_000 + u16::from(number);
        let ports = [("a", "TCP"), ("b", "UDP")].map(|(name, protocol)| json!({"name": name, "port": 80, "protocol": protocol, "nodePort": node_port}));
        service["spec"]["ports"] = json!(ports[..self.rng.usize(1..=2)]);
        let timeout = self.rng.choice([60, 600]);
        let fields = [
            (2, "loadBalancerSourceRanges", json!(self.ranges())),
            (3, "externalTrafficPolicy", json!("Local")),
            (6, "internalTrafficPolicy", json!("Local")),
            (6, "externalIPs", json!(["198.18.0.9"])),
            (3, "sessionAffinity", json!("ClientIP")),
            (
                1,
                "sessionAffinityConfig",
                json!({"clientIP": {"timeoutSeconds": timeout}}),
            ),
        ];
        for (odds, field, value) in fields {
            if self.one_in(odds) {
                service["spec"][field] = value;
            }
        }
        let annotations = [
            (3, "source-ranges-scope", "all"),
            (8, "source-ranges-action", "audit"),
            (6, "deny-source-ranges", "192.0.2.70/32"),
            (6, "allow-lists", "office"),
            (6, "deny-lists", "feed"),
            (4, "source-ranges-ports", "b"),
            (5, "source-rate-limit", "20"),
            (5, "source-connection-limit", "600"),
            (8, "syn-cookies", "on"),
            (2, "load-balancing", "random"),
        ];
        for (odds, key, value) in annotations {
            if self.one_in(odds) {
                service["metadata"]["annotations"][format!("kube-sluice/{key}")] = json!(value);
            }
        }
        if self.has_ranges {
            // No two Services' ranges meet.
            let first = 4096 * u16::from(number);
            let ranges = [(0, 4095), (0, 16), (255, 511)].map(|(low, high)| {
                format!(
                    "{}-{}/{}",
                    first + low,
                    first + high,
                    self.rng.choice(["TCP", "UDP"]).unwrap()
                )
            });
            for (key, value) in [
                ("port-ranges", self.rng.choice(&ranges).unwrap().as_str()),
                ("load-balancing", "round-robin"),
            ] {
                if !self.one_in(3) {
                    service["metadata"]["annotations"][format!("kube-sluice/{key}")] = json!(value);
                }
            }
        }
        fixtures::apply(Kind::Service, &service)
    }

    /// Two slices of different weights in IPv4, and one in IPv6.
    fn slices(&mut self, number: u8) -> Vec<Change> {
        let slice = |(suffix, family): (&str, &str)| {
            let count = self
                .rng
                .choice([0, 1, 1, 2, 2, 3, 3, 5, 5, 9, 140])
                .unwrap();
            let count = if suffix == "light" && !self.one_in(5) {
                0
            } else {
                count
            };
            self.next_pod -= self.rng.u16(..3).min(self.next_pod - 1);
            let endpoints = Vec::from_iter((0..count).map(|_| self.endpoint(family)));
            let mut slice = fixtures::slice(
                &format!("s{number}-{suffix}"),
                &format!("s{number}"),
                "TCP",
                &endpoints,
            );
            slice["addressType"] = json!(family);
            slice["ports"] = json!([{"name": "a", "port": 8080}, {"name": "b", "port": 8080, "protocol": "UDP"}]);
            slice["metadata"]["annotations"] =
                json!({"kube-sluice/weight": if suffix == "light" { "30" } else { "100" }});
            fixtures::apply(Kind::EndpointSlice, &slice)
        };
        [("v4", "IPv4"), ("light", "IPv4"), ("v6", "IPv6")]
            .map(slice)
            .into()
    }

    fn endpoint(&mut self, family: &str) -> Value {
        self.next_pod += 1;
        let [high, low] = self.next_pod.to_be_bytes();
        let address = if family == "IPv4" {
            format!("10.244.{high}.{low}")
        } else {
            format!("fd00:244::{high:x}:{low:x}")
        };
        let node = if self.one_in(3) { "elsewhere" } else { NODE };
        json!({"addresses": [address], "nodeName": node, "conditions": {"ready": !self.one_in(10)}})
    }
}
