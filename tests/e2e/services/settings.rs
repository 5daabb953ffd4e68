//! Flags and Node changes that decide a packet's fate.

use std::net::SocketAddr;

use serde_json::json;

use super::Stage;
use crate::rig::lab::{CLUSTER_CIDR, ip};
use crate::rig::objects::merge;
use crate::rig::probe::Client;
use crate::rig::*;

scenarios![
    masquerade_all_includes_pods,
    each_detector_tells_pods_from_others,
    node_port_addresses_choose_where_node_ports_answer,
    bind_address_overrides_the_nodes_address,
    the_node_name_is_lowercased_and_its_zone_followed,
];

fn masquerade_all_includes_pods(stage: &Stage) {
    let (lab, web) = (&stage.lab, stage.service());
    let _daemon = stage.start(&["--masquerade-all"]);
    stage.serve(&web, &["c"]);
    for family in Family::BOTH {
        let answer = lab.pod("a").client().tcp(web.cluster_ip(family)).answer();
        assert_eq!(answer.source, lab.node().ip(family));
    }
}

/// A pod keeps its source at a ClusterIP, and is exempt from `externalTrafficPolicy: Local`.
fn each_detector_tells_pods_from_others(stage: &Stage) {
    let lab = &stage.lab;
    let near = stage.service();
    let far = stage.service().with_node_ports().external_local();
    stage.api.apply_all([&near, &far]);
    stage.api.apply_all(near.slices([lab.pod("a")]));
    stage.api.apply_all(far.slices([lab.pod("d")]));
    // In node-2's pod network, but routed like any outsider, so that replies pass node-1.
    let remote = |family: Family| ip(family.pick("10.245.99.1", "fd00:10:244:1::99:1"));
    for family in Family::BOTH {
        let route = format!("route add {} via {}", remote(family), family.bridge_ip(1));
        lab.node().netns.ip(&route);
    }

    let cluster_cidr = format!("--cluster-cidr={CLUSTER_CIDR}");
    // The flags, and whether pod `b` and the remote pod count as pods; `None` for no detector.
    let cases: [(&[&str], Option<[bool; 2]>); 6] = [
        (&[&cluster_cidr], Some([true, true])),
        (&["--detect-local-mode=NodeCIDR"], Some([true, false])),
        (
            &[
                "--detect-local-mode=BridgeInterface",
                "--pod-bridge-interface=pod-b",
            ],
            Some([true, false]),
        ),
        (
            &[
                "--detect-local-mode=BridgeInterface",
                "--pod-bridge-interface=pod-",
            ],
            Some([false, false]),
        ),
        (
            &[
                "--detect-local-mode=InterfaceNamePrefix",
                "--pod-interface-name-prefix=pod-",
            ],
            Some([true, false]),
        ),
        (&[], None),
    ];
    for (flags, verdicts) in cases {
        let launch = stage.launch().without("--cluster-cidr");
        let _daemon = launch.args(flags.iter().copied()).start();
        stage.settle();
        for family in Family::BOTH {
            let clients = [
                (lab.pod("b").client(), lab.pod("b").ip(family)),
                (lab.client(remote(family)), remote(family)),
            ];
            for (index, (client, source)) in clients.iter().enumerate() {
                let seen = client.tcp(near.cluster_ip(family)).answer().source;
                let kept = verdicts.is_none_or(|is_pod| is_pod[index]);
                assert_eq!(
                    seen == *source,
                    kept,
                    "{flags:?}: {source} was seen as {seen}"
                );
            }
            let exempt = lab
                .pod("b")
                .client()
                .tcp(lab.node().port(family, far.node_port()));
            let expected = verdicts.is_some_and(|is_pod| is_pod[0]).then_some("d");
            assert_eq!(exempt.once().pod(), expected, "{flags:?}: {exempt}");
        }
    }
}

/// Gives node-1 a second address in each family.
fn secondary_addresses(stage: &Stage) -> [std::net::IpAddr; 2] {
    ["172.31.0.1", "fd00:31::1"].map(|address| {
        stage
            .lab
            .node()
            .netns
            .ip(&format!("address replace {address} dev eth0"));
        ip(address)
    })
}

fn serves(client: Client, address: std::net::IpAddr, service: &Service) -> bool {
    let probe = client.tcp(SocketAddr::new(address, service.node_port()));
    probe.once().pod().is_some()
}

fn node_port_addresses_choose_where_node_ports_answer(stage: &Stage) {
    let (lab, web) = (&stage.lab, stage.service().with_node_ports());
    let [second_v4, second_v6] = secondary_addresses(stage);
    let addresses = [lab.node().ip(V4), second_v4, lab.node().ip(V6), second_v6];
    stage.api.apply(&web);
    stage.api.apply_all(web.slices([lab.pod("a")]));
    for (value, expected) in [
        ("172.31.0.0/16,fd00::/64", [false, true, true, false]),
        // A family with no entry answers everywhere.
        ("fd00:31::/64", [true, true, false, true]),
        ("0.0.0.0/0,::/0", [true; 4]),
    ] {
        let _daemon = stage.start(&[&format!("--nodeport-addresses={value}")]);
        let served = addresses.map(|address| serves(lab.outsider(), address, &web));
        assert_eq!(served, expected, "{value}");
        for loopback in ["127.0.0.1", "::1"] {
            let probe = lab
                .node()
                .client()
                .tcp(SocketAddr::new(ip(loopback), web.node_port()));
            assert_eq!(probe.once(), Outcome::Refused, "{value}: {probe}");
        }
    }
}

fn bind_address_overrides_the_nodes_address(stage: &Stage) {
    let (lab, web) = (&stage.lab, stage.service().with_node_ports());
    let [second, _] = secondary_addresses(stage);
    let _daemon = stage.start(&[&format!("--bind-address={second}")]);
    stage.serve(&web, &["a"]);
    let addresses = [second, lab.node().ip(V4), lab.node().ip(V6)];
    let served = addresses.map(|address| serves(lab.outsider(), address, &web));
    assert_eq!(served, [true, false, true]);
}

fn the_node_name_is_lowercased_and_its_zone_followed(stage: &Stage) {
    let (lab, web) = (&stage.lab, stage.service());
    let _daemon = stage.start(&["--hostname-override=NODE-1"]);
    let hinted = |(pod, zone)| {
        stage
            .endpoint(pod)
            .patch(json!({"hints": {"forZones": [{"name": zone}]}}))
    };
    stage.serve_endpoints(&web, [("a", "zone-1"), ("c", "zone-2")].map(hinted));
    let probe = lab.outsider().tcp(web.cluster_ip(V4));
    assert_eq!(probe.pods(32), ["a"]);

    let mut node = lab.node().object();
    merge(
        &mut node,
        &json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "zone-2"}}}),
    );
    stage.api.apply(node);
    probe.wait_for_pod("c");
    assert_eq!(probe.pods(32), ["c"]);
}
