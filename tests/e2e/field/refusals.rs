//! Services with no pods, and addresses with no Service.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};

use serde_json::json;

use super::{at, in_mode, web};
use crate::rig::daemon::Launch;
use crate::rig::responder::Responder;
use crate::rig::*;

#[test]
fn every_connection_is_refused_at_once_under_the_kernels_icmp_rate_limit() {
    let lab = Lab::new();
    let (node, (files, web)) = (lab.node(), web(&lab));
    let web = web.with_external_ips();
    files.apply(&web);
    files.apply_all(web.empty_slices());
    // These are the kernel's defaults, which the rig lifts.
    node.netns.sysctl("ipv4/icmp_ratemask", "6168");
    node.netns.sysctl("ipv6/icmp/ratemask", "0-1,3-127");
    let _daemon = in_mode("nftables", &lab, &files).start();

    for family in Family::BOTH {
        let mut other_port = web.cluster_ip(family);
        other_port.set_port(81);
        let node_port = node.port(family, web.node_port());
        let frontends = [
            web.cluster_ip(family),
            web.lb(family),
            web.external_ip(family),
        ];
        for target in frontends.into_iter().chain([node_port, other_port]) {
            for client in [node.client(), lab.pod("b").client(), lab.outsider()] {
                let probe = client.tcp(target);
                for attempt in 0..20 {
                    assert_eq!(probe.once(), Outcome::Refused, "{probe}, attempt {attempt}");
                }
            }
        }
    }
}

/// The rig's own probes forgive an EPERM from `send`, which a resolver does not.
#[test]
fn the_nodes_own_udp_to_a_node_port_is_sent_and_then_refused() {
    let lab = Lab::new();
    let (node, (files, web)) = (lab.node(), web(&lab));
    files.apply_all(web.empty_slices());
    let _daemon = in_mode("nftables", &lab, &files).start();
    for family in Family::BOTH {
        // A program on the node that happens to listen there must not get the Service's traffic.
        let target = node.port(family, web.node_port());
        let _squatter = node.netns.run(|| UdpSocket::bind(target)).unwrap();
        let socket = node
            .netns
            .run(|| UdpSocket::bind(node.port(family, 0)))
            .unwrap();
        socket.connect(target).unwrap();
        socket.set_read_timeout(Some(wait::deadline())).unwrap();
        socket.send(b"?").unwrap();
        let refusal = socket.recv(&mut [0; 64]).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn in_iptables_mode_a_real_host_or_a_program_on_the_node_may_be_in_the_service_range() {
    let lab = Lab::new();
    let (node, (files, web)) = (lab.node(), web(&lab));
    files.apply(json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR",
        "metadata": {"name": "kubernetes"}, "spec": {"cidrs": ["10.96.0.0/12"]},
    }));
    let (host, own) = (at("10.96.77.1", 7000), at("10.96.77.2", 7000));
    let beside_a_service = (web.cluster_ip(V4).ip(), 7000).into();
    let neighbour = lab.add_host(20);
    neighbour.ip("route add default via 10.0.0.11");
    for address in [host, beside_a_service].map(|it: SocketAddr| it.ip()) {
        neighbour.ip(&format!("address add {address} dev lo"));
        node.netns.ip(&format!("route add {address} via 10.0.0.20"));
    }
    node.netns.ip("address add 10.96.77.2 dev lo");
    let _responders = [
        Responder::start(&neighbour, "host", &[host, beside_a_service]),
        Responder::start(&node.netns, "own", &[own]),
    ];
    let (pod, itself) = (lab.pod("b").client(), node.client());
    let probes = [
        pod.tcp(host),
        pod.tcp(beside_a_service),
        itself.tcp(host),
        itself.tcp(own),
    ];
    for (mode, is_reached) in [("nftables", false), ("iptables", true)] {
        let _daemon = in_mode(mode, &lab, &files).start();
        for probe in &probes {
            assert_eq!(probe.once().pod().is_some(), is_reached, "{mode}: {probe}");
        }
        let explain = Launch::bare(&node.netns).args([
            "explain",
            "--from=10.244.2.1",
            "--to=10.96.77.1:7000",
            "-ojson",
        ]);
        let answer = String::from_utf8(explain.command().output().unwrap().stdout).unwrap();
        assert_eq!(answer.contains("not-a-service"), is_reached, "{answer}");
    }
}

#[test]
fn the_feature_gate_turns_external_ips_off_and_each_service_says_so() {
    let lab = Lab::new();
    let (files, web) = web(&lab);
    let web = web.with_external_ips();
    files.apply(&web);
    for is_allowed in [true, false] {
        let gate = format!("--feature-gates=AllowServiceExternalIPs={is_allowed}");
        let daemon = in_mode("nftables", &lab, &files).arg(gate).start();
        for family in Family::BOTH {
            let outcome = lab.pod("b").client().tcp(web.external_ip(family)).once();
            assert_eq!(outcome.pod().is_some(), is_allowed);
            assert_eq!(lab.outsider().tcp(web.lb(family)).answer().pod, "a");
        }
        let status = daemon.get(daemon::METRICS_PORT, "/status").body;
        assert_eq!(status.contains("ExternalIpsNotServed"), !is_allowed);
        assert!(!daemon.log().contains("has no effect"));
    }
}
