//! A host firewall in iptables that refuses by default, on a node where kube-proxy's chains are gone.

use std::time::Duration;

use serde_json::json;

use super::{cleanup, direct, in_mode, run, web};
use crate::rig::daemon::Launch;
use crate::rig::responder::Responder;
use crate::rig::*;

const HEALTH_CHECK_PORT: u16 = 32_000;
const PRIVATE_PORT: u16 = 7000;
const HOST_PORT: u16 = 8443;

#[track_caller]
fn assert_dropped(probe: Probe) {
    let probe = probe.patience(Duration::from_millis(100));
    assert_eq!(probe.once(), Outcome::Dropped, "{probe}");
}

/// Ways to refuse all that no rule is about.
const POLICY: &[&str] = &["-P INPUT DROP", "-P FORWARD DROP"];
const NEW_STATE: &[&str] = &[
    "-A INPUT -m state --state NEW -j DROP",
    "-A FORWARD -m state --state NEW -j DROP",
];
/// One chain serves both, and refuses one source on purpose.
const SHARED_CHAIN: &[&str] = &[
    "-A END -i pod-b -j DROP",
    "-A END -j DROP",
    "-A INPUT -j END",
    "-A FORWARD -j END",
];

fn in_both(lab: &Lab, back_end: &str, arguments: &str) -> [String; 2] {
    ["iptables", "ip6tables"].map(|it| run(lab, &format!("{it}-{back_end} -w {arguments}")))
}

fn opens_services_and_nothing_else(back_end: &str, ending: &[&str]) {
    let lab = Lab::new();
    let (node, (files, web)) = (lab.node(), web(&lab));
    let local = Service::new("local", 2).load_balancer().external_local();
    let local = local.spec(json!({"healthCheckNodePort": HEALTH_CHECK_PORT}));
    files.apply_all(local.with_slices([lab.pod("a")]));
    let private = Family::BOTH.map(|family| node.port(family, PRIVATE_PORT));
    // A tenant's Services that lead to a private port of the node's, one of them without any DNAT.
    let onto_node = |name, number, port| {
        let service = Service::new(name, number)
            .only(V4)
            .ports(&[(Protocol::Tcp, port)]);
        let service = service.spec(json!({"externalIPs": [node.ip(V4)]}));
        let endpoint = Endpoint::from(node.ip(V4)).patch(json!({"nodeName": node.name}));
        let mut slice = service.slice(V4, [endpoint]);
        slice.0["ports"][0]["port"] = PRIVATE_PORT.into();
        files.apply(slice);
        service
    };
    files.apply(onto_node("same-port", 3, PRIVATE_PORT).external_local());
    files.apply(onto_node("other-port", 4, PRIVATE_PORT + 1));
    let _responder = Responder::start(&node.netns, "private", &private);
    // Another program's DNAT, and a VPN's mark that holds the masquerade bit.
    node.netns.nft(&format!(
        "table inet others {{
            chain prerouting {{
                type nat hook prerouting priority dstnat
                tcp dport {HOST_PORT} dnat ip to {}
                tcp dport {HOST_PORT} dnat ip6 to {}
                tcp dport 8080 meta mark set 51820
            }}
        }}",
        direct(lab.pod("b"), V4),
        direct(lab.pod("b"), V6)
    ));
    let others = Family::BOTH.into_iter().flat_map(|family| {
        let ports = [PRIVATE_PORT, HOST_PORT].map(|port| node.port(family, port));
        ports.into_iter().chain([direct(lab.pod("a"), family)])
    });
    let others: Vec<_> = others.map(|target| lab.outsider().tcp(target)).collect();
    others.iter().for_each(|probe| _ = probe.answer());

    let in_both = |arguments: &str| in_both(&lab, back_end, arguments);
    in_both("-N END");
    let load_firewall = || {
        for rule in [
            "-F",
            "-A INPUT -i lo -j ACCEPT",
            "-A INPUT -p ipv6-icmp -j ACCEPT",
            "-A FORWARD -p udp -m conntrack --ctorigdstport 30010 -j DROP",
        ]
        .iter()
        .chain(ending)
        {
            in_both(rule);
        }
    };
    load_firewall();
    let untouched = in_both("-S");

    let mut daemon = in_mode("nftables", &lab, &files).start();
    assert_dropped(lab.outsider().tcp(web.lb(V4)));
    daemon.kill();
    assert_eq!(in_both("-S"), untouched);

    daemon = in_mode("iptables", &lab, &files).start();
    let wait_until_open = || {
        for family in Family::BOTH {
            for service in [&web, &local] {
                let node_port = node.port(family, service.node_port());
                lab.outsider().tcp(node_port).wait_for_pod("a");
                lab.outsider().tcp(service.lb(family)).wait_for_pod("a");
                lab.outsider().udp(service.lb(family)).wait_for_pod("a");
            }
            eventually("the health check", || {
                let answer = lab
                    .outside
                    .http_get(node.port(family, HEALTH_CHECK_PORT), "/");
                answer.is_ok_and(|it| it.status == 200)
            });
        }
    };
    wait_until_open();
    others.into_iter().for_each(assert_dropped);
    assert_dropped(lab.outsider().tcp(node.port(V4, PRIVATE_PORT + 1)));
    if ending == SHARED_CHAIN {
        assert_dropped(lab.pod("b").client().tcp(web.lb(V4)));
    }
    // The firewall's own rule against this NodePort still holds.
    assert_dropped(lab.outsider().udp(node.port(V4, web.node_port())));

    let count_ours = || in_both("-S").concat().matches("kube-sluice").count();
    let with_local = count_ours();
    load_firewall();
    wait_until_open();
    let refused_on_purpose = lab.outsider().udp(node.port(V4, web.node_port()));
    refused_on_purpose.wait_for(Outcome::Dropped);

    files.delete(&local);
    let squatter = node.port(V4, HEALTH_CHECK_PORT);
    // Listening to find out would take the port for as long as another test's fork holds the socket.
    eventually("the port to be free", || {
        let filter = format!("sport = :{HEALTH_CHECK_PORT}");
        node.netns.exec("ss", &["-Hltn", &filter], "").is_empty()
    });
    let _squatter = Responder::start(&node.netns, "squatter", &[squatter]);
    assert_dropped(lab.outsider().tcp(squatter));
    eventually_eq("the same rules", with_local, count_ours);
    daemon.kill();
    cleanup(Launch::bare(&node.netns));
    assert_eq!(in_both("-S"), untouched);
}

#[test]
fn iptables_nft_is_opened_for_services_and_nothing_else() {
    for ending in [POLICY, NEW_STATE, SHARED_CHAIN] {
        opens_services_and_nothing_else("nft", ending);
    }
}

#[test]
fn iptables_legacy_is_opened_for_services_and_nothing_else() {
    for ending in [POLICY, NEW_STATE, SHARED_CHAIN] {
        opens_services_and_nothing_else("legacy", ending);
    }
}

#[test]
fn the_rules_stay_the_same_and_no_service_is_dark_whatever_the_services_do() {
    let lab = Lab::new();
    let (files, web) = web(&lab);
    in_both(&lab, "nft", "-P FORWARD DROP");
    let _daemon = in_mode("iptables", &lab, &files).start();
    let probes = Family::BOTH.map(|family| lab.outsider().tcp(web.lb(family)));
    probes.iter().for_each(|probe| _ = probe.wait_for_pod("a"));
    let (rules, streams) = (
        in_both(&lab, "nft", "-S"),
        probes.clone().map(|it| it.stream()),
    );

    // 20,480 frontends in each family.
    let ports = Vec::from_iter((1..=256).map(|port| (Protocol::Tcp, port)));
    let crowd = Vec::from_iter((1000..1080).map(|number| {
        let service = Service::new(&format!("s{number}"), number).ports(&ports);
        service.load_balancer().external_local()
    }));
    files.write_list(
        "crowd.json",
        crowd.iter().flat_map(|it| it.with_slices([lab.pod("b")])),
    );
    for _ in 0..5 {
        for (service, is_masqueraded) in
            [(web.clone().external_local(), false), (web.clone(), true)]
        {
            files.apply(service);
            eventually_eq("the policy", is_masqueraded, || {
                probes[0].answer().source != V4.bridge_ip(1)
            });
        }
    }
    let last = (crowd[79].lb(V6).ip(), 256).into();
    lab.outsider().tcp(last).wait_for_pod("b");
    streams
        .into_iter()
        .for_each(|it| it.finish().assert_all_answered());
    assert_eq!(in_both(&lab, "nft", "-S"), rules);
}
