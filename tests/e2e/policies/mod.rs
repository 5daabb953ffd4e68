//! Shared lists and cluster-wide policies of source ranges.

mod bans;
mod budgets;
mod changes;
mod cluster;
mod decision;
mod doors;
mod exemptions;
mod expiry;
pub mod ports;
mod rules;
pub mod unreadable;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::firewall::{object, padded_list};
use crate::rig::*;

/// Hosts of the documentation networks. The office lies within the company, and holds the attacker.
const OFFICE: u8 = 7;
const ATTACKER: u8 = 66;
const COMPANY: u8 = 150;
const STRANGER: u8 = 200;
const EVERYONE: [u8; 4] = [OFFICE, ATTACKER, COMPANY, STRANGER];

/// Both addresses of each host, written bare.
fn hosts(numbers: &[u8]) -> Vec<IpAddr> {
    let both = |&host| Family::BOTH.map(|family| family.documentation_ip(host));
    numbers.iter().flat_map(both).collect()
}

fn lists() -> [Value; 3] {
    [
        list("office", &["192.0.2.0/25", "2001:db8::/121"]),
        list(
            "company",
            &[
                "192.0.2.0/25",
                "192.0.2.128/26",
                "2001:db8::/121",
                "2001:db8::80/122",
            ],
        ),
        object(
            "SourceRangeList",
            "feed",
            json!({"ranges": hosts(&[ATTACKER])}),
        ),
    ]
}

fn balancer(name: &str, number: u32) -> Service {
    Service::new(name, number).load_balancer()
}

fn labelled(service: Service, policy: &str) -> Service {
    service.patch(json!({"metadata": {"labels": {"under": policy}}}))
}

fn selecting(label: &str, mut spec: Value) -> Value {
    spec["serviceSelector"] = json!({"matchLabels": {"under": label}});
    spec
}

/// The ranges of [`hosts`], and so many others that hold no client of any test.
fn long_list(name: &str, numbers: &[u8], others: u32) -> Value {
    padded_list(name, &hosts(numbers), others)
}

/// What node-1's daemon says of a TCP or UDP connection that comes by `link`.
pub fn explain(lab: &Lab, source: IpAddr, link: &str, target: &str) -> Value {
    let explain = daemon::Launch::bare(&lab.node().netns).args(["explain", "-ojson"]);
    let question = [
        format!("--from={source}"),
        format!("--interface={link}"),
        format!("--to={target}"),
    ];
    let output = explain.args(question).command().output().unwrap();
    let answer: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(answer["askedDaemon"], true);
    answer
}

/// The kernel makes a whole TCP handshake inside `connect`, so a short silence is a drop.
fn is_admitted(probe: Probe) -> bool {
    match probe.clone().patience(Duration::from_millis(15)).once() {
        Outcome::Answered(_) => true,
        Outcome::Dropped => false,
        Outcome::Refused => panic!("{probe} was refused"),
    }
}

/// Waits until exactly these of [`EVERYONE`] get through, in both families.
#[track_caller]
fn wait_for_admitted(lab: &Lab, target: impl Fn(Family) -> SocketAddr, expected: &[u8]) {
    for family in Family::BOTH {
        let passes = |&host: &u8| {
            is_admitted(
                lab.client(family.documentation_ip(host))
                    .tcp(target(family)),
            )
        };
        eventually_eq(
            &format!("who reaches {}", target(family)),
            expected.to_vec(),
            || EVERYONE.into_iter().filter(passes).collect(),
        );
    }
}

/// Connections from a source that stays refused, and from one that stays admitted.
fn watch(lab: &Lab, target: SocketAddr) -> impl FnOnce() {
    let probe = |host| lab.client(V4.documentation_ip(host)).tcp(target);
    let refused = probe(ATTACKER).patience(Duration::from_millis(2)).stream();
    let admitted = probe(OFFICE).stream();
    move || {
        refused.finish().assert_all_dropped();
        admitted.finish().assert_all_answered();
    }
}

/// Manifests with the lab's Nodes, [`lists`], and some Services that pod `a` serves.
fn manifests<'a>(lab: &Lab, services: impl IntoIterator<Item = &'a Service>) -> Manifests {
    let files = Manifests::new();
    files.apply_all(lab.nodes.iter().map(Node::object).chain(lists()));
    for service in services {
        files.apply_all(service.with_slices([lab.pod("a")]));
    }
    files
}

fn not_enforced(daemon: &Daemon, service: &str, reason: &str) -> Option<f64> {
    daemon.metric(&format!(
        "sluice_source_range_not_enforced{{service=\"{service}\",reason=\"{reason}\"}}"
    ))
}
