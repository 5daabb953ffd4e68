//! This release takes over from each earlier one under traffic.

use std::time::{Duration, Instant};

use crate::faults::Served;
use crate::faults::restart::pins;
use crate::rig::daemon::Launch;
use crate::rig::ruleset::TABLE;
use crate::rig::*;

const DENIED: &str = "sluice_source_range_denied_packets_total{service=\"counted\"}";

fn format1(launch: Launch) -> Launch {
    launch.program(api_server::asset("kube-sluice-b8b45c8"))
}

fn tables(node: &Served) -> Vec<String> {
    let tables = node.netns().nft("list tables");
    let mut ours = Vec::from_iter(
        tables
            .lines()
            .filter(|it| it.contains("kube-sluice") && !it.ends_with("-early"))
            .map(String::from),
    );
    ours.sort();
    ours
}

/// With `kills`, the upgrade is killed at that many moments, from its start to past its end.
fn upgrade(kills: u32) {
    let mut node = Served::start_in(Lab::with_pods(&[&["a", "b"]]), format1);
    let sticky = Service::new("sticky", 3).affinity(3600);
    let counted = Service::new("counted", 4)
        .load_balancer()
        .ranges(["192.0.2.0/24"]);
    let ballast = (1000..1300)
        .flat_map(|n| Service::new(&format!("s{n}"), n).with_slices([node.lab.pod("a")]));
    node.files.write_list("ballast.json", ballast);
    for service in [&sticky, &counted] {
        node.files
            .apply_all(service.with_slices(&node.lab.node().pods));
    }
    node.lab
        .client("192.0.2.1")
        .tcp(counted.lb(V4))
        .wait_for_answer();
    let pinned = pins(&node.lab, &sticky);
    for _ in 0..3 {
        let probe = node.lab.outsider().tcp(counted.lb(V4));
        assert_eq!(
            probe.patience(Duration::from_millis(5)).once(),
            Outcome::Dropped
        );
    }
    assert_eq!(tables(&node).len(), 3);

    let open = node.allowed(V6).connect();
    let node_port = node
        .lab
        .outsider()
        .tcp(node.lab.node().port(V4, node.open.node_port()));
    let served = [node.allowed(V4), node.allowed(V6), node_port].map(|probe| probe.stream());
    let denied = Family::BOTH.map(|family| node.denied(family).stream());
    let launch = node.lab.node().sluice(&node.files);
    let twin = node.lab.add_twin();
    let started = Instant::now();
    drop((kills > 0).then(|| twin.sluice(&node.files).start()));
    let start_up = started.elapsed();
    for kill in 1..=kills {
        node.daemon.kill();
        node.daemon = launch.spawn();
        std::thread::sleep(start_up * kill / (kills - 2));
    }
    node.daemon.kill();
    node.daemon = launch.start();

    assert_eq!(tables(&node), [format!("table {TABLE}")]);
    assert_eq!(pins(&node.lab, &sticky), pinned);
    eventually_eq("the old count", Some(3.0), || node.daemon.metric(DENIED));
    assert!(open.ask().pod().is_some());
    served
        .into_iter()
        .for_each(|stream| stream.finish().assert_all_answered());
    denied
        .into_iter()
        .for_each(|stream| stream.finish().assert_all_dropped());
}

#[test]
fn an_upgrade_keeps_connections_guards_pins_and_counts() {
    upgrade(0);
}

#[test]
fn so_does_one_that_is_killed_again_and_again() {
    upgrade(10);
}

#[test]
fn cleanup_removes_both_formats() {
    let mut node = Served::start();
    node.daemon.stop();
    format1(node.lab.node().sluice(&node.files)).start().stop();
    assert_eq!(tables(&node).len(), 4);
    let cleanup = Launch::bare(node.netns())
        .arg("--cleanup")
        .command()
        .output()
        .unwrap();
    assert!(cleanup.status.success(), "{cleanup:?}");
    assert_eq!(node.netns().nft("list tables"), "");
}

/// That release has an `inet` ingress chain, masquerades elsewhere, and opens iptables with a rule
/// for each frontend and health-check port.
#[test]
fn an_upgrade_from_the_first_release_of_format_2_loses_nothing_and_leaves_nothing() {
    let in_iptables_mode =
        |launch: Launch| launch.args(["--proxy-mode=iptables", "--early-drop=nftables"]);
    let earlier =
        |launch| in_iptables_mode(launch).program(api_server::asset("kube-sluice-d9582a5"));
    let lab = Lab::new();
    lab.node()
        .netns
        .exec("iptables", &["-P", "FORWARD", "DROP"], "");
    let mut node = Served::start_in(lab, earlier);
    let sticky = Service::new("sticky", 3).affinity(3600);
    let local = Service::new("local", 4).load_balancer().external_local();
    for service in [&sticky, &local] {
        node.files
            .apply_all(service.with_slices(&node.lab.node().pods));
    }
    let probes = [
        node.allowed(V4),
        node.allowed(V6),
        node.lab.outsider().tcp(local.lb(V4)),
    ];
    probes.iter().for_each(|probe| _ = probe.wait_for_answer());
    let pinned = pins(&node.lab, &sticky);
    let traces = |node: &Served| {
        let iptables = node.netns().exec("iptables", &["-S"], "");
        let table = node.netns().nft(&format!("list table {TABLE}"));
        [
            iptables.contains("--ctorigdst"),
            table.contains("hook ingress"),
        ]
    };
    assert_eq!(traces(&node), [true; 2]);

    let open = node.allowed(V4).connect();
    let (served, denied) = (probes.map(|it| it.stream()), node.denied(V4).stream());
    node.daemon.kill();
    node.daemon = in_iptables_mode(node.lab.node().sluice(&node.files)).start();
    eventually_eq("its traces to go", [false; 2], || traces(&node));
    assert_eq!(pins(&node.lab, &sticky), pinned);
    assert!(open.ask().pod().is_some());
    served
        .into_iter()
        .for_each(|it| it.finish().assert_all_answered());
    denied.finish().assert_all_dropped();
}
