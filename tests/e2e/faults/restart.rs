//! The daemon stops, dies or cannot start.

use std::time::Duration;

use super::Served;
use crate::rig::*;

#[test]
fn rules_outlive_the_process_and_a_restart_catches_up() {
    let mut node = Served::start();
    assert!(node.daemon.stop().success());
    node.assert_serving();

    let added = Service::new("added", 3);
    node.files.apply_all(added.with_slices([node.lab.pod("b")]));
    node.files
        .apply_all(node.guarded.slices([node.lab.pod("a")]));
    node.files.delete(&node.open);
    node.daemon.restart();
    for family in Family::BOTH {
        let client = node.lab.outsider();
        assert_eq!(client.tcp(added.cluster_ip(family)).answer().pod, "b");
        assert_eq!(node.allowed(family).pods(32), ["a"]);
        let node_port = node.lab.node().port(family, node.open.node_port());
        assert_eq!(client.tcp(node_port).once(), Outcome::Refused);
    }
}

#[test]
fn sigkill_at_any_moment_loses_no_connection_and_admits_no_stranger() {
    let mut node = Served::start();
    let (lab, files) = (&node.lab, &node.files);
    let sticky = Service::new("sticky", 3).affinity(3600);
    files.apply_all(sticky.with_slices(&lab.node().pods));
    // Enough to make a start last, so that kills land inside it.
    let ballast =
        (1000..1200).flat_map(|n| Service::new(&format!("s{n}"), n).with_slices([lab.pod("a")]));
    files.write_list("ballast.json", ballast);
    let pinned = lab.outsider().tcp(sticky.cluster_ip(V4));
    let pin = pinned.wait_for_answer().pod;

    let open_connection = node.allowed(V4).connect();
    let node_port = lab
        .outsider()
        .tcp(lab.node().port(V6, node.open.node_port()));
    let served =
        [node.allowed(V4), node.allowed(V6), node_port, pinned].map(|probe| probe.stream());
    let denied = node.denied(V4).stream();

    let start = std::time::Instant::now();
    node.daemon.restart();
    let start_up = start.elapsed();
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..20 {
        node.daemon.kill();
        // Each start finds work to do: another list, and another number of backends.
        let extra = format!("198.51.100.{round}/32");
        let guarded = node
            .guarded
            .clone()
            .ranges(["192.0.2.0/24", "2001:db8::/64", &extra]);
        let endpoints = (1..=random.u8(1..10)).map(|alias| Endpoint::alias(lab.pod("a"), alias));
        files.apply_all(guarded.with_slices(endpoints));
        node.daemon = lab.node().sluice(files).spawn();
        std::thread::sleep(
            start_up
                .mul_f64(1.2 * random.f64())
                .min(stretched(Duration::from_secs(1))),
        );
    }
    node.daemon.restart();

    let tallies = served.map(|stream| stream.finish());
    tallies.iter().for_each(|tally| tally.assert_all_answered());
    assert_eq!(Vec::from_iter(tallies[3].answers.keys()), [&pin]);
    denied.finish().assert_all_dropped();
    assert!(open_connection.ask().pod().is_some());
}

/// Which pod each of 24 clients in each family reaches.
pub fn pins(lab: &Lab, service: &Service) -> Vec<String> {
    let clients = Family::BOTH
        .into_iter()
        .flat_map(|f| (1..=24).map(move |host| (f, host)));
    let reach = |(family, host): (Family, u8)| {
        let client = lab.client(family.documentation_ip(host));
        client.tcp(service.cluster_ip(family)).answer().pod
    };
    clients.map(reach).collect()
}

#[test]
fn affinity_survives_sigkill_and_a_repair() {
    let (lab, files) = (Lab::with_pods(&[&["a", "b", "c"]]), Manifests::new());
    let web = Service::new("web", 5).affinity(3600);
    files.apply_all(web.with_slices([lab.pod("c"), lab.pod("b")]));
    let mut daemon = lab.node().sluice(&files).arg(ruleset::UNOWNED).start();
    let before = pins(&lab, &web);

    // An endpoint and a Service that sort first would shift ids that were merely counted out.
    daemon.kill();
    files.apply_all(web.slices(&lab.node().pods));
    files.apply_all(
        Service::new("earlier", 1)
            .affinity(60)
            .with_slices(&lab.node().pods),
    );
    daemon.restart();
    assert_eq!(pins(&lab, &web), before);

    let (netns, sound) = (&lab.node().netns, lab.node().netns.forwarding());
    netns.nft(&format!("flush table {}", ruleset::TABLE));
    netns.wait_for_forwarding("the repair", &sound);
    assert_eq!(pins(&lab, &web), before);
}

#[test]
fn a_client_that_moved_stays_put_when_its_old_endpoint_returns() {
    for killed in [false, true] {
        let (lab, files) = (Lab::new(), Manifests::new());
        let web = Service::new("web", 1).affinity(3600);
        files.apply_all(web.with_slices(&lab.node().pods));
        let mut daemon = lab.node().sluice(&files).start();
        pins(&lab, &web);
        for survivor in ["b", "a"] {
            files.apply_all(web.slices([lab.pod(survivor)]));
            lab.settle(&files);
            assert_eq!(pins(&lab, &web), [survivor; 48]);
            if killed {
                daemon.restart();
            }
            files.apply_all(web.slices(&lab.node().pods));
            lab.settle(&files);
            assert_eq!(
                pins(&lab, &web),
                [survivor; 48],
                "killed meanwhile: {killed}"
            );
        }
    }
}

#[test]
fn missing_privileges_end_in_one_line_with_the_remedy() {
    let (lab, files) = (Lab::with_pods(&[&[]]), Manifests::new());
    let launch = lab.node().sluice(&files);
    let mut daemon = launch.unprivileged().spawn();
    assert_eq!(daemon.wait_for_exit().code(), Some(1));

    let log = daemon.log();
    let complaints: Vec<_> = log.lines().filter(|line| !line.contains("INFO")).collect();
    let [complaint] = complaints[..] else {
        panic!("not one complaint: {log}");
    };
    assert!(
        complaint.contains("NET_ADMIN") && complaint.contains("root"),
        "{complaint}"
    );
    assert!(lab.node().netns.sluice_objects().is_empty());
}
