//! `--dry-run`, against what a real run then does.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{column, parsed, stderr, stdout};
use crate::rig::daemon::{Launch, METRICS_PORT};
use crate::rig::lab::ip;
use crate::rig::{Cluster, Lab, Manifests, Service, V4, eventually_eq};

/// A sound Service, among faults of every origin.
fn faulty(lab: &Lab) -> Manifests {
    let files = Manifests::new();
    files.apply(lab.node().object());
    let web = Service::new("web", 1).load_balancer();
    let web = web.ranges([" 192.0.2.0/25", "192.0.2.128/25", "198.51.100.7"]);
    files.apply(&web);
    files.apply_all(web.slices([lab.pod("a"), lab.pod("b")]));
    files.apply(web.slice(V4, [ip("127.0.0.1")]).named("loopback"));
    files.apply(Service::new("rival", 2).spec(json!({"externalIPs": [web.lb(V4).ip()]})));
    files.apply(Service::new("new", 3).spec(json!({"clusterIP": null, "clusterIPs": null})));
    files.write("broken-1.yaml", "kind: [");
    files.write("broken-2.yaml", "\tkind: 'Service");
    files
}

/// Each warning and error of a JSON log, without its time.
fn complaints(log: &str) -> BTreeSet<String> {
    let entries = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries
        .filter(|entry| entry["level"] == "WARN" || entry["level"] == "ERROR")
        .map(|mut entry| {
            entry["timestamp"].take();
            entry.to_string()
        })
        .collect()
}

#[test]
fn it_foretells_a_real_runs_services_and_warnings_without_privileges() {
    let lab = Lab::new();
    let files = faulty(&lab);
    let launch = (lab.node().sluice(&files)).args([
        "--logging-format=json",
        "--cluster-cidr=10.0.0.0/8",
        "--proxy-mode=ipvs",
    ]);
    let dry_run = launch.clone().unprivileged();
    let output = dry_run
        .args(["--dry-run", "-o=json"])
        .command()
        .output()
        .unwrap();
    let preview: Value = serde_json::from_str(&stdout(&output)).unwrap();
    let foretold = complaints(&stderr(&output));
    for part in [
        "198.51.100.7",
        "SourceRangesClosed",
        "FrontendConflict",
        "NoClusterIp",
        "127.0.0.1",
        "broken-1.yaml",
        "broken-2.yaml",
        "10.0.0.0/8",
    ] {
        assert!(
            foretold.iter().any(|it| it.contains(part)),
            "{part}: {foretold:#?}"
        );
    }

    // With files that were never good, it serves but is not ready.
    let daemon = launch.spawn();
    daemon.wait_for_log("\"serving\"");
    eventually_eq("the same warnings", foretold, || complaints(&daemon.log()));
    let mut status: Value =
        serde_json::from_str(&daemon.get(METRICS_PORT, "/status").body).unwrap();
    for service in status["services"].as_array_mut().unwrap() {
        service["denied"].take();
        service["audited"].take();
    }
    assert_eq!(preview["services"], status["services"]);
    assert_eq!(preview["ingressInterfaces"], json!(["eth0"]));
    assert_eq!(column(&status["interfaces"], "name"), ["eth0"]);
}

#[test]
fn its_text_has_every_frontend_backend_and_guard() {
    let lab = Lab::new();
    let files = faulty(&lab);
    let mut command = lab.node().sluice(&files).arg("--dry-run").command();
    let text = stdout(&command.output().unwrap());
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for row in [
        "Early drop on eth0",
        "default/web 172.20.0.1:80/TCP LoadBalancerIP yes 10.244.1.1:8080, 10.244.2.1:8080",
        "default/web *:30010/UDP NodePort no",
        "192.0.2.0/24",
    ] {
        assert!(words.contains(row), "{row}: {text}");
    }
}

#[test]
fn it_leaves_the_kernel_alone_even_with_every_privilege() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), faulty(&lab));
    let state = || {
        let timeout = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established";
        (
            node.netns.nft("list ruleset"),
            node.netns.exec("cat", &[timeout], ""),
        )
    };
    let dry_run = |files: &Manifests| {
        let before = state();
        let timeout = "--conntrack-tcp-timeout-established=1234s";
        parsed(&mut node.sluice(files).args(["--dry-run", timeout]).command());
        assert_eq!(state(), before);
    };
    // A real run would remove this, as a leftover.
    node.netns
        .nft("table ip kube-proxy { chain services { ct state new; }; }");
    dry_run(&files);

    // Nor does it wait for a running daemon's lock and ports, or touch its rules.
    node.netns.nft("delete table ip kube-proxy");
    let daemon = node.sluice(&files).spawn();
    daemon.wait_for_log("serving services=");
    dry_run(&Manifests::new());
    let web = Service::new("web", 1).cluster_ip(V4);
    lab.pod("a").client().tcp(web).answer();
}

#[test]
fn an_output_format_without_it_does_not_start_the_daemon() {
    let lab = Lab::new();
    let launch = Launch::bare(&lab.node().netns).args(["--manifests=/nonexistent", "-o=json"]);
    let output = launch.command().output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(stderr(&output).contains("--dry-run"), "{}", stderr(&output));
}
