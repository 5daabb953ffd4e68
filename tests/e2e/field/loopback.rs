//! NodePorts on 127.0.0.1, as local image registries use them.

use super::{at, cleanup, in_mode, run, web};
use crate::rig::daemon::Launch;
use crate::rig::probe::Client;
use crate::rig::responder::Responder;
use crate::rig::*;

/// As in an unprivileged container.
const READ_ONLY_SYSCTLS: [&str; 4] = [
    "sh",
    "-c",
    r#"mount --bind -o ro /proc/sys /proc/sys && exec "$@""#,
    "sh",
];

/// The links of node-1 on which `route_localnet` is on, with `all` as one of them.
fn routing_localnet(lab: &Lab) -> Vec<&'static str> {
    let is_on = |link: &&str| {
        run(
            lab,
            &format!("cat /proc/sys/net/ipv4/conf/{link}/route_localnet"),
        )
        .trim()
            == "1"
    };
    ["all", "eth0", "pod-a", "pod-b"]
        .into_iter()
        .filter(is_on)
        .collect()
}

#[test]
fn the_node_reaches_a_node_port_on_loopback_and_cleanup_restores_the_sysctl() {
    let lab = Lab::two_nodes();
    let (node, (files, web)) = (lab.node(), web(&lab));
    let remote = Service::new("remote", 2).with_node_ports();
    files.apply_all(remote.with_slices([lab.pod("c")]));
    // Another program's setting, which must outlast ours.
    node.netns.sysctl("ipv4/conf/pod-b/route_localnet", "1");

    for (wrapper, while_running) in [
        (&[][..], &["all", "pod-b"][..]),
        (&READ_ONLY_SYSCTLS, &["eth0", "pod-a", "pod-b"]),
    ] {
        let mut daemon = in_mode("iptables", &lab, &files).under(wrapper).start();
        eventually_eq("the sysctl", while_running.to_vec(), || {
            routing_localnet(&lab)
        });
        for (address, service, pod) in [("127.0.0.1", &web, "a"), ("127.0.0.9", &remote, "c")] {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let probe = node
                    .client()
                    .probe(protocol, at(address, service.node_port()));
                assert_eq!(probe.answer().source, node.ip(V4), "{probe}");
                assert_eq!(probe.answer().pod, pod);
            }
        }
        daemon.kill();
        cleanup(Launch::bare(&node.netns).under(wrapper));
        assert_eq!(routing_localnet(&lab), ["pod-b"]);
        assert_eq!(node.netns.nft("list tables"), "");
    }
}

#[test]
fn other_settings_leave_loopback_alone() {
    let lab = Lab::new();
    let (files, web) = web(&lab);
    let probe = lab.node().client().tcp(at("127.0.0.1", web.node_port()));
    let iptables = in_mode("iptables", &lab, &files);
    for without in [
        in_mode("nftables", &lab, &files),
        iptables.clone().arg("--iptables-localhost-nodeports=false"),
        iptables.clone().arg("--nodeport-addresses=10.0.0.0/24"),
    ] {
        let mut daemon = iptables.start();
        probe.wait_for_pod("a");
        daemon.kill();
        let _daemon = without.start();
        assert_eq!(probe.once(), Outcome::Refused);
        eventually("the sysctl to be off", || routing_localnet(&lab).is_empty());
    }
}

#[test]
fn a_neighbour_gains_no_way_to_the_nodes_loopback_services() {
    let lab = Lab::new();
    let (node, (files, web)) = (lab.node(), web(&lab));
    let private = at("127.0.0.1", 7000);
    let _responder = Responder::start(&node.netns, "private", &[private]);
    let neighbour = lab.add_host(20);
    neighbour.sysctl("ipv4/conf/all/route_localnet", "1");
    neighbour.ip("address del 127.0.0.1/8 dev lo\nroute add 127.0.0.0/8 via 10.0.0.11");
    let neighbour = Client::new(&neighbour, None);

    let mut daemon = in_mode("iptables", &lab, &files).start();
    let node_port = at("127.0.0.1", web.node_port());
    node.client().tcp(node_port).wait_for_pod("a");
    let probes = [neighbour.tcp(private), neighbour.udp(private)];
    for probe in probes.iter().chain([&neighbour.tcp(node_port)]) {
        assert_eq!(probe.once(), Outcome::Dropped, "{probe}");
    }
    assert_eq!(node.client().tcp(private).answer().pod, "private");

    // Without our table the same packets do arrive.
    daemon.kill();
    node.netns.nft("flush ruleset");
    for probe in probes {
        assert_eq!(probe.answer().pod, "private");
    }
}

/// Under WSL's mirrored networking, Windows' own packets for 127.0.0.1 arrive by an Ethernet link.
#[test]
fn a_link_on_which_the_host_itself_routes_loopback_is_left_open() {
    let lab = Lab::new();
    let (node, (files, _)) = (lab.node(), web(&lab));
    let private = at("127.0.0.1", 7000);
    let _responder = Responder::start(&node.netns, "private", &[private]);
    let [windows, neighbour] = [Netns::new(), lab.add_host(20)];
    node.netns.link("loopback0", &windows, "eth0");
    node.netns.ip("address add 10.9.0.1/24 dev loopback0");
    node.netns.sysctl("ipv4/conf/loopback0/route_localnet", "1");
    windows.ip("address add 10.9.0.2/24 dev eth0");
    let [windows, neighbour] =
        [(windows, "10.9.0.1"), (neighbour, "10.0.0.11")].map(|(host, via)| {
            host.sysctl("ipv4/conf/all/route_localnet", "1");
            host.ip(&format!(
                "address del 127.0.0.1/8 dev lo\nroute add 127.0.0.0/8 via {via}"
            ));
            Client::new(&host, None).tcp(private)
        });

    let iptables = in_mode("iptables", &lab, &files);
    for launch in [
        iptables.clone().arg("--iptables-localhost-nodeports=false"),
        iptables.clone().under(&READ_ONLY_SYSCTLS),
        iptables,
    ] {
        let _daemon = launch.start();
        assert_eq!(windows.answer().pod, "private");
        lab.settle(&files);
        assert_eq!(neighbour.once(), Outcome::Dropped);
    }
}

#[test]
fn links_that_we_opened_stay_shielded_when_our_record_of_them_is_flushed() {
    let lab = Lab::new();
    let (node, (files, _)) = (lab.node(), web(&lab));
    let launch = in_mode("iptables", &lab, &files).under(&READ_ONLY_SYSCTLS);
    let mut daemon = launch.start();
    eventually("the sysctl", || routing_localnet(&lab).contains(&"pod-b"));
    let private = at("127.0.0.1", 7000);
    let _responder = Responder::start(&node.netns, "private", &[private]);
    let pod = &lab.pod("b").netns;
    pod.sysctl("ipv4/conf/all/route_localnet", "1");
    pod.ip("address del 127.0.0.1/8 dev lo");
    let probe = lab.pod("b").client().tcp(private);

    daemon.kill();
    node.netns.nft("flush ruleset");
    assert_eq!(probe.answer().pod, "private");
    daemon.restart();
    assert_eq!(probe.once(), Outcome::Dropped);
}
