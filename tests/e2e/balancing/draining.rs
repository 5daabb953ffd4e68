//! Connections to an endpoint that has left go on for a while, and are then reset.

use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use super::*;
use crate::rig::probe::Connection;

const DRAIN_TIMEOUT: &str = "kube-sluice/drain-timeout";

/// It sends nothing, as a client that waits for an answer does not.
#[track_caller]
fn wait_for_reset(socket: &socket2::Socket) {
    socket.set_read_timeout(Some(wait::deadline())).unwrap();
    let error = { socket }.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn idle_connections_to_a_pod_that_left_go_on_and_are_then_reset_at_both_ends() {
    let lab = Lab::two_nodes();
    let web = Service::new("web", 1)
        .load_balancer()
        .annotation(DRAIN_TIMEOUT, "1h");
    let (plain, files) = (Service::new("plain", 2), Manifests::new());
    for service in [&web, &plain] {
        files.apply_all(service.with_slices([lab.pod("c")]));
    }
    let daemon = lab.node().sluice(&files).start();
    let mut doomed = Vec::new();
    for family in Family::BOTH {
        let node_port = lab.node().port(family, web.node_port());
        for client in [lab.outsider(), lab.pod("a").client(), lab.node().client()] {
            let targets = [web.cluster_ip(family), web.lb(family), node_port];
            doomed.extend(targets.map(|target| client.tcp(target).connect()));
        }
    }
    let bystander = lab.pod("a").client().tcp(plain.cluster_ip(V4)).connect();
    let is_on = |connection: &Connection, pod| connection.ask().pod() == Some(pod);
    assert!(doomed.iter().all(|it| is_on(it, "c")));

    let left = Instant::now();
    files.apply_all(plain.slices([lab.pod("d")]));
    files.apply_all(web.slices([
        Endpoint::from(lab.pod("c")).terminating(),
        lab.pod("d").into(),
    ]));
    let probe = lab.outsider().tcp(web.lb(V4));
    probe.wait_for_pod("d");
    let current = probe.connect();
    eventually("the drain to show", || {
        ask(&lab, "status web").contains("its connections are reset in")
    });

    assert!(doomed.iter().all(|it| is_on(it, "c")));

    files.apply(web.clone().annotation(DRAIN_TIMEOUT, "3s"));
    doomed.iter().for_each(|it| wait_for_reset(it.socket()));
    assert!(left.elapsed() >= Duration::from_secs(3));
    eventually_eq("the pod to have only the bystander", 1, || {
        let sockets = lab
            .pod("c")
            .netns
            .exec("ss", &["-Htn", "state", "established"], "");
        sockets.lines().count()
    });
    assert!(is_on(&bystander, "c") && is_on(&current, "d"));
    let drained = "sluice_service_drained_connections_total";
    eventually("the count", || {
        daemon.metric(drained) >= Some(doomed.len() as f64)
    });
}

#[test]
fn a_drain_ends_though_the_pod_is_dead_and_left_while_no_daemon_ran() {
    let lab = Lab::new();
    let web = Service::new("web", 1)
        .only(V4)
        .annotation(DRAIN_TIMEOUT, "1s");
    let web = web.annotation("kube-sluice/port-ranges", "9000-9100/TCP");
    let files = Manifests::new();
    files.apply_all(web.with_slices([lab.pod("a")]));
    let launch = lab.node().sluice(&files);
    let mut daemon = launch.start();
    let _listener = lab
        .pod("a")
        .netns
        .run(|| TcpListener::bind("0.0.0.0:9050").unwrap());
    let in_range = SocketAddr::new(web.cluster_ip(V4).ip(), 9050);
    let probes = [(web.cluster_ip(V4), 20_000), (in_range, 20_001)];
    let probes = probes.map(|(target, port)| lab.outsider().tcp(target).source_port(port));
    let connections = probes.each_ref().map(Probe::connect);
    daemon.kill();
    lab.pod("a")
        .netns
        .nft("table inet dead { chain in { type filter hook input priority 0; drop; }; }");
    files.apply_all(web.slices([lab.pod("b")]));

    let _daemon = launch.start();
    connections
        .iter()
        .for_each(|it| wait_for_reset(it.socket()));
    drop(connections);
    probes[0].wait_for_pod("b");
}
