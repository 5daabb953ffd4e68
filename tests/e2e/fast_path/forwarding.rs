//! Packets arrive by the fast path as they would by the slow one.

use std::io::{Read, Write};
use std::net::Shutdown;

use super::*;
use crate::reporting::run;

/// Has the link's checksums filled in by the kernel, so that its peer verifies them.
fn finish_checksums(netns: &Netns, link: &str) {
    netns.exec("ethtool", &["-K", link, "tx", "off"], "");
}

#[test]
fn every_kind_of_flow_takes_it_with_true_checksums_and_counts() {
    let site = Site::start(Lab::two_nodes(), &[]);
    let lab = &site.lab;
    let remote = Service::new("remote", 2).load_balancer();
    let unmasked = Service::new("unmasked", 3).load_balancer().external_local();
    site.files.apply_all(remote.with_slices([lab.pod("c")]));
    site.files.apply_all(unmasked.with_slices([lab.pod("a")]));
    lab.settle(&site.files);
    // The pods' packets come with a checksum that is only begun, and the others with a whole one.
    for link in ["eth0", "pod-a", "pod-b"] {
        finish_checksums(site.node(), link);
    }
    finish_checksums(&lab.outside, "eth0");

    let mut connections = Vec::new();
    for family in Family::BOTH {
        let outsider = lab.client(family.documentation_ip(7));
        for (client, target) in [
            (&outsider, site.web.lb(family)),
            (&outsider, unmasked.lb(family)),
            (&outsider, lab.node().port(family, remote.node_port())),
            (&lab.pod("b").client(), site.web.cluster_ip(family)),
            (&lab.pod("b").client(), remote.cluster_ip(family)),
            (&lab.pod("a").client(), site.web.cluster_ip(family)),
        ] {
            let protocols = [Protocol::Tcp, Protocol::Udp];
            connections.extend(protocols.map(|it| client.probe(it, target).connect()));
        }
    }
    let answers = || Vec::from_iter(connections.iter().map(Connection::ask));
    let slow_answers = answers();
    assert!(site.take_slow_packets() >= 2 * connections.len() as u64);

    site.wait_until_fast(&connections);
    assert_eq!(answers(), slow_answers);
    let flows = Some(connections.len() as f64);
    assert_eq!(site.daemon.metric("sluice_fast_path_flows"), flows);
    let (_, status) = run(site.node(), &["status"]);
    assert!(status.contains("has 24 flows on 3 interfaces"), "{status}");

    let sent_to_pod = || -> u64 {
        let counter = ["/sys/class/net/pod-a/statistics/tx_bytes"];
        let text = site.node().exec("cat", &counter, "");
        text.trim().parse().unwrap()
    };
    let forwarded = || site.daemon.metric("sluice_fast_path_bytes_total").unwrap();
    let (link_before, metric_before) = (sent_to_pod(), forwarded());
    let udp = connections[1].socket();
    for _ in 0..100 {
        udp.send(&[0; 1000]).unwrap();
    }
    let counted = sent_to_pod() - link_before;
    assert!((104_200..110_000).contains(&counted), "{counted}");
    eventually("the metric", || forwarded() - metric_before > 100_000.0);
}

#[test]
fn a_connection_that_is_no_services_or_ends_on_the_node_is_left_alone() {
    let site = Site::start(Lab::new(), &[]);
    let (lab, pod) = (&site.lab, site.lab.pod("b").ip(V4));
    site.node().nft(&format!(
        "table ip host-ports {{
            chain prerouting {{
                type nat hook prerouting priority 0
                tcp dport 81 dnat to {pod}:8080
            }}
        }}"
    ));
    let others = [
        lab.outsider().tcp((pod, lab::POD_PORT).into()).connect(),
        lab.outsider().tcp(lab.node().port(V4, 81)).connect(),
        lab.node().client().tcp(site.web.cluster_ip(V4)).connect(),
    ];
    // A UDP flow is taken only after 2 s, so the others have had their chance by then.
    let [_, control, ..] = site.connect_from(7);
    let control = [control];
    eventually("the control to take the fast path", || {
        assert!(site.slow_packets_of(&others) >= 4 * ROUND_TRIPS);
        site.slow_packets_of(&control) < ROUND_TRIPS / 4
    });
    eventually_eq("the flows", Some(1.0), || {
        site.daemon.metric("sluice_fast_path_flows")
    });
}

#[test]
fn what_is_unusual_goes_the_slow_way_and_gets_the_kernels_answer() {
    let site = Site::start(Lab::new(), &[]);
    let connections = site.connect_from(7);
    site.wait_until_fast(&connections);
    let [tcp4, udp4, tcp6, udp6] = connections;
    // The kernel's ICMP errors are counted where they are made.
    let errors = |name: &str| {
        let arguments = ["--ignore", "--noupdate", "--zeros", name];
        let listing = site.node().exec("nstat", &arguments, "");
        let count = listing.split_whitespace().nth(2);
        count.unwrap().parse::<u64>().unwrap()
    };

    for (udp, family) in [(&udp4, V4), (&udp6, V6)] {
        let socket = udp.socket();
        let set_hops = |hops| match family {
            V4 => socket.set_ttl_v4(hops).unwrap(),
            V6 => socket.set_unicast_hops_v6(hops).unwrap(),
        };
        let expired = family.pick("IcmpOutTimeExcds", "Icmp6OutTimeExcds");
        assert_eq!(errors(expired), 0);
        set_hops(1);
        socket.send(b"?").unwrap();
        eventually_eq("an error for the last hop", 1, || errors(expired));
        set_hops(2);
        assert_eq!(udp.ask().pod(), Some("a"));

        site.take_slow_packets();
        socket.send(&[0; 3000]).unwrap();
        assert!({ socket }.read(&mut [0; 512]).unwrap() > 0);
        assert!(site.take_slow_packets() >= 1, "fragments were forwarded");
    }

    // A segment that the pod's link cannot take is refused, and its sender learns the MTU.
    site.node().ip("link set pod-a mtu 1300");
    site.lab.pod("a").netns.ip("link set eth0 mtu 1300");
    for (tcp, family) in [(&tcp4, V4), (&tcp6, V6)] {
        let too_big = family.pick("IcmpOutDestUnreachs", "Icmp6OutPktTooBigs");
        site.wait_until_fast(std::slice::from_ref(tcp));
        assert_eq!(errors(too_big), 0);
        let mut socket = tcp.socket();
        socket.write_all(&[0; 20_000]).unwrap();
        eventually("an error for the size", || errors(too_big) > 0);

        socket.shutdown(Shutdown::Write).unwrap();
        socket.set_read_timeout(Some(wait::deadline())).unwrap();
        assert!(socket.read_to_end(&mut Vec::new()).unwrap() > 0);
        eventually("conntrack to see the end", || {
            site.entry_of(tcp).contains("TIME_WAIT")
        });
    }
    let datagrams = [udp4, udp6];
    eventually_eq("the flows", Some(2.0), || {
        site.slow_packets_of(&datagrams);
        site.daemon.metric("sluice_fast_path_flows")
    });
}

#[test]
fn it_reaches_pods_on_a_bridge_and_behind_vxlan() {
    let lab = Lab::two_nodes();
    let (pod, nodes) = (lab.pod("a"), &lab.nodes);
    for (here, there, [own, other]) in [
        (&nodes[0], &nodes[1], [1, 2]),
        (&nodes[1], &nodes[0], [2, 1]),
    ] {
        here.netns.ip(&format!(
            "link add overlay up type vxlan id 1 remote {} dstport 4789 dev eth0
             address add 172.16.0.{own}/24 dev overlay
             route replace {} via 172.16.0.{other}",
            there.ip(V4),
            there.pod_cidr(V4)
        ));
    }
    lab.node().netns.ip(&format!(
        "link add cni0 up type bridge
         link set pod-a master cni0
         route replace {} dev cni0",
        pod.ip(V4)
    ));
    (lab.node().netns).sysctl("bridge/bridge-nf-call-iptables", "1");
    pod.netns.ip("neigh flush all");
    let site = Site::start(lab, &["--proxy-mode=iptables"]);
    let lab = &site.lab;
    let remote = Service::new("remote", 2).load_balancer();
    let unmasked = Service::new("unmasked", 3).load_balancer().external_local();
    site.files.apply_all(remote.with_slices([lab.pod("c")]));
    site.files.apply_all(unmasked.with_slices([lab.pod("a")]));
    lab.outsider().tcp(unmasked.lb(V4)).wait_for_pod("a");
    lab.outsider().tcp(remote.lb(V4)).wait_for_pod("c");

    site.wait_until_fast(&[
        lab.outsider().tcp(unmasked.lb(V4)).connect(),
        lab.outsider().tcp(remote.lb(V4)).connect(),
        (lab.pod("b").client().tcp(remote.cluster_ip(V4))).connect(),
    ]);
    // `br_netfilter` translates one direction of these before the program sees it.
    let half_fast = [
        lab.outsider().tcp(site.web.lb(V4)).connect(),
        (lab.pod("a").client().tcp(remote.cluster_ip(V4))).connect(),
    ];
    eventually("one direction to go fast", || {
        let slow = site.slow_packets_of(&half_fast);
        assert!(slow >= 2 * ROUND_TRIPS);
        slow < 2 * ROUND_TRIPS + ROUND_TRIPS / 4
    });
}
