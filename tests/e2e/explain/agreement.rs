//! `explain` against real packets, on generated Services and connections.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::world::{Case, PODS, World, extra_addresses};
use super::{column, parsed, unprivileged_explain};
use crate::rig::daemon::{Launch, METRICS_PORT};
use crate::rig::lab::{CLUSTER_CIDR, POD_PORT};
use crate::rig::responder::Responder;
use crate::rig::wait::setting;
use crate::rig::{Cluster, Daemon, Family, Lab, Manifests, Outcome, eventually_eq};

const CASES: u16 = 100;
/// Each case has a source port of its own, by which the node tells its packets.
const FIRST_PORT: u16 = 2000;

#[test]
fn in_strict_mode() {
    agree(1, &[&format!("--cluster-cidr={CLUSTER_CIDR}")]);
}

#[test]
fn in_audit_mode_with_the_nodes_pod_range() {
    agree(
        2,
        &["--source-range-mode=audit", "--detect-local-mode=NodeCIDR"],
    );
}

#[test]
fn in_kube_proxy_mode_with_no_pod_range_and_node_ports_everywhere() {
    let everywhere = "--nodeport-addresses=0.0.0.0/0,::/0";
    agree(3, &["--source-range-mode=kube-proxy", everywhere]);
}

#[test]
fn with_pods_known_by_an_interface_prefix() {
    let mode = "--detect-local-mode=InterfaceNamePrefix";
    agree(4, &[mode, "--pod-interface-name-prefix=pod-"]);
}

#[test]
fn with_a_pod_bridge_and_everything_masqueraded() {
    let mode = "--detect-local-mode=BridgeInterface";
    agree(
        5,
        &[mode, "--pod-bridge-interface=pod-a", "--masquerade-all"],
    );
}

fn agree(seed: u64, flags: &[&str]) {
    let lab = Lab::with_pods(&[&PODS]);
    let node = lab.node();
    let extra = Vec::from_iter(Family::BOTH.into_iter().flat_map(extra_addresses));
    for address in &extra {
        // Masquerading passes over a deprecated address.
        (node.netns).ip(&format!("address add {address} dev eth0 preferred_lft 0"));
    }
    let host_ports = Family::BOTH.map(|family| node.port(family, POD_PORT));
    let _host_network_pod = Responder::start(&node.netns, "host", &host_ports);

    let mut world = World::new(&lab, seed + 100 * setting("SLUICE_TEST_SEED", 0));
    let files = Manifests::new();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": world.objects});
    files.write("world.json", list.to_string());
    let daemon = (node.sluice(&files).without("--cluster-cidr"))
        .args(flags.iter().copied())
        .start();

    let local = Vec::from_iter(extra.iter().map(ToString::to_string)).join(",");
    let explain = |(case, port): (Case, u16)| {
        let mut command = if port % 8 == 0 {
            Launch::bare(&node.netns)
                .args(["explain", "--on-node"])
                .command()
        } else {
            let mut command = unprivileged_explain();
            command.args(["--local-address", &local]);
            command
        };
        command
            .args([&files.flag(), "--node=node-1"])
            .args(flags)
            .arg(format!("--from={}", case.from))
            .arg(format!("--to={}/{}", case.to, case.protocol.name()))
            .args(case.interface.iter().map(|it| format!("--interface={it}")));
        let answer = parsed(&mut command);
        Trial { case, port, answer }
    };
    let cases = (FIRST_PORT..FIRST_PORT + CASES).map(|port| (world.case(), port));
    let trials: Vec<Trial> = cases.map(explain).collect();

    node.netns.nft(WITNESS);
    let outcomes: Vec<Outcome> = thread::scope(|scope| {
        let probes = Vec::from_iter(trials.iter().map(|trial| scope.spawn(|| trial.send())));
        probes.into_iter().map(|it| it.join().unwrap()).collect()
    });
    let passed = listing(&lab, "list set inet witness passed", "set")[0]["elem"].clone();
    let passed: Vec<u16> = serde_json::from_value(passed).unwrap();

    let disagreements: Vec<String> = (trials.iter().zip(&outcomes))
        .filter_map(|(trial, outcome)| {
            let fault = trial
                .check(&lab, outcome, passed.contains(&trial.port))
                .err()?;
            Some(format!("{fault}: {outcome:?}, against {}", trial.answer))
        })
        .collect();
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
    assert_counters_agree(&daemon, &trials);

    let answers = Value::from_iter(trials.into_iter().map(|trial| trial.answer));
    let verdicts = BTreeSet::from_iter(column(&answers, "verdict"));
    assert_eq!(verdicts.len(), 4, "the cases reach only {verdicts:?}");
}

/// Notes the source port of each packet that gets past all of the proxy's rules, which tells one
/// that was left alone from one that was stopped.
const WITNESS: &str = "table inet witness {
    set passed { type inet_service; flags dynamic; }
    chain note { meta l4proto { tcp, udp } add @passed { th sport }; }
    chain input { type filter hook input priority 10; jump note; }
    chain postrouting { type filter hook postrouting priority 10; jump note; }
}";

fn listing(lab: &Lab, command: &str, kind: &str) -> Vec<Value> {
    let text = lab.node().netns.exec("nft", &["--json", command], "");
    let listing: Value = serde_json::from_str(&text).unwrap();
    let items = listing["nftables"].as_array().unwrap().iter();
    items.filter_map(|item| item.get(kind).cloned()).collect()
}

/// The kernel has counted for just those Services that are said to deny or audit some case.
fn assert_counters_agree(daemon: &Daemon, trials: &[Trial]) {
    let mut expected = BTreeSet::new();
    for check in trials.iter().map(|trial| &trial.answer["sourceRanges"]) {
        for (judgement, counter) in [("enforced", "denied"), ("audit", "audited")] {
            if check[judgement]["admitted"] == false {
                expected.insert(format!("{counter}/{}", check["service"].as_str().unwrap()));
            }
        }
    }
    eventually_eq("the counters", expected, || {
        let metrics = daemon.get(METRICS_PORT, "/metrics").body;
        let counted = metrics.lines().filter_map(|line| {
            let (counter, rest) = line
                .strip_prefix("sluice_source_range_")?
                .split_once("_packets_total{")?;
            let (service, _) = rest.split_once("service=\"")?.1.split_once('"')?;
            (!line.ends_with(" 0")).then(|| format!("{counter}/default/{service}"))
        });
        counted.collect()
    });
}

struct Trial {
    case: Case,
    port: u16,
    answer: Value,
}

impl Trial {
    /// It is sent to a backend in the Service network, which is not translated again.
    fn leads_nowhere(&self) -> bool {
        let backend = self.answer["backends"][0]["address"]
            .as_str()
            .unwrap_or_default();
        self.answer["verdict"] == "forward"
            && (backend.starts_with("10.96.") || backend.starts_with("[fd00:96:"))
    }

    fn send(&self) -> Outcome {
        let probe = self.case.client.probe(self.case.protocol, self.case.to);
        let probe = probe.source_port(self.port);
        // Where silence is expected, the witness makes up for the short wait.
        match self.answer["verdict"].as_str() {
            Some("forward" | "reject") if !self.leads_nowhere() => {
                probe.patience(Duration::from_secs(15)).once()
            }
            _ => probe.once(),
        }
    }

    fn check(&self, lab: &Lab, outcome: &Outcome, passed: bool) -> Result<(), &'static str> {
        let verdict = match outcome {
            Outcome::Answered(_) => "forward",
            _ if passed && self.leads_nowhere() => "forward",
            _ if passed => "not-a-service",
            Outcome::Refused => "reject",
            Outcome::Dropped => "drop",
        };
        if self.answer["verdict"] != verdict {
            return Err(verdict);
        }
        let Outcome::Answered(answer) = outcome else {
            return Ok(());
        };
        // A pod's UDP socket knows only its wildcard address.
        let address = match answer.pod.as_str() {
            "host" => answer.at,
            pod => SocketAddr::new(lab.pod(pod).ip(Family::of(self.case.from)), POD_PORT),
        };
        let backends = self.answer["backends"].as_array().unwrap();
        let reached = (backends.iter())
            .find(|backend| backend["address"] == address.to_string())
            .ok_or("another backend")?;
        let masqueraded = answer.source != self.case.from;
        if masqueraded == reached["masquerade"].is_null() {
            return Err("another source");
        }
        Ok(())
    }
}
