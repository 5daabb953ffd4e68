//! A CNI's own source NAT, beside ours.

use std::net::SocketAddr;

use serde_json::json;

use super::{in_mode, run, web};
use crate::rig::lab::POD_PORT;
use crate::rig::responder::Responder;
use crate::rig::*;

/// A load balancer with affinity, whose backends are these addresses.
fn sticky(files: &Manifests, family: Family, backends: &[SocketAddr], service: Service) -> Service {
    let service = service.only(family).affinity(600);
    files.apply(&service);
    files.apply(service.slice(family, backends.iter().map(SocketAddr::ip)));
    service
}

#[test]
fn a_cni_that_masquerades_first_costs_no_client_its_pin_and_no_packet_its_priority() {
    let lab = Lab::two_nodes();
    let (node, (files, _)) = (lab.node(), web(&lab));
    // As kindnet has it. The second chain sees the packet as a qdisc would.
    node.netns.nft(
        r#"table inet cni {
            counter borrowed {}
            counter kept {}
            chain postrouting {
                type nat hook postrouting priority 90
                oifname eth0 th dport 8080 masquerade
            }
            chain last {
                type filter hook postrouting priority 300
                th dport 8080 meta priority >= c000:0 counter name borrowed
                th dport 8080 meta priority 0:5 counter name kept
            }
        }"#,
    );
    let services = Family::BOTH.map(|family| {
        let backends = ["c", "d"].map(|it| SocketAddr::new(lab.pod(it).ip(family), POD_PORT));
        let number = family.pick(2, 3);
        sticky(
            &files,
            family,
            &backends,
            Service::new(&format!("s{number}"), number),
        )
    });
    for mode in ["nftables", "iptables"] {
        let _daemon = in_mode(mode, &lab, &files).start();
        for (family, service) in Family::BOTH.into_iter().zip(&services) {
            for client in [lab.pod("a").client(), node.client()] {
                assert_eq!(client.tcp(service.cluster_ip(family)).pods(24).len(), 1);
            }
            let target = service.cluster_ip(family);
            let socket = node.netns.run(|| {
                socket2::Socket::new(
                    socket2::Domain::for_address(target),
                    socket2::Type::DGRAM,
                    None,
                )
            });
            let socket = socket.unwrap();
            socket.set_priority(5).unwrap();
            socket.send_to(b"?", &target.into()).unwrap();
        }
    }
    let count = |name: &str| node.netns.nft(&format!("list counter inet cni {name}"));
    assert!(count("kept").contains("packets 4 "), "{}", count("kept"));
    assert!(
        count("borrowed").contains("packets 0 "),
        "{}",
        count("borrowed")
    );
}

#[test]
fn a_client_stays_with_a_backend_that_has_the_very_address_that_it_dialled() {
    let lab = Lab::two_nodes();
    let (files, _) = web(&lab);
    let backends = |family| [0, 1].map(|index| lab.nodes[index].port(family, POD_PORT));
    let _responders = [0, 1].map(|index| {
        let node = &lab.nodes[index];
        Responder::start(
            &node.netns,
            &node.name,
            &Family::BOTH.map(|it| backends(it)[index]),
        )
    });
    for family in Family::BOTH {
        let number = family.pick(2, 3);
        let service =
            Service::new(&format!("s{number}"), number).ports(&[(Protocol::Tcp, POD_PORT)]);
        let service = service.spec(json!({"externalIPs": [lab.node().ip(family)]}));
        sticky(&files, family, &backends(family), service);
    }
    let _daemon = in_mode("nftables", &lab, &files).start();
    for family in Family::BOTH {
        let pods_of = |host| {
            lab.client(family.documentation_ip(host))
                .tcp(backends(family)[0])
                .pods(12)
        };
        let mut seen = Vec::from_iter((1..=24).map(pods_of));
        seen.sort();
        seen.dedup();
        assert_eq!(seen, [["node-1"], ["node-2"]]);
    }
}

/// kube-proxy puts its jump at the head of POSTROUTING as it starts.
fn an_inserted_snat_wins_and_an_appended_one_does_not(back_end: &str) {
    let lab = Lab::new();
    let (node, (files, web)) = (lab.node(), web(&lab));
    let iptables =
        |arguments: &str| run(&lab, &format!("iptables-{back_end} -w -t nat {arguments}"));
    node.netns
        .ip("address add 10.0.0.77/24 dev eth0\naddress add 10.0.0.88/24 dev eth0");
    let snat = |to: &str| format!("POSTROUTING -o pod-a -j SNAT --to-source {to}");
    iptables(&format!("-A {}", snat("10.0.0.77")));
    let _daemon = in_mode("iptables", &lab, &files).start();
    eventually("our rule", || {
        iptables("-S POSTROUTING").contains("kube-sluice")
    });
    let source_seen = || lab.outsider().tcp(web.lb(V4)).answer().source.to_string();
    let masqueraded = node.ip(V4).to_string();
    assert_eq!(source_seen(), masqueraded);

    iptables(&format!("-A {}", snat("10.0.0.88")));
    assert_eq!(source_seen(), masqueraded);
    iptables("-I POSTROUTING -o pod-a -j SNAT --to-source 10.0.0.99");
    node.netns.ip("address add 10.0.0.99/24 dev eth0");
    assert_eq!(source_seen(), "10.0.0.99");
    lab.settle(&files);
    assert_eq!(source_seen(), "10.0.0.99");
}

#[test]
fn in_iptables_nft_an_inserted_snat_wins_and_an_appended_one_does_not() {
    an_inserted_snat_wins_and_an_appended_one_does_not("nft");
}

#[test]
fn in_iptables_legacy_an_inserted_snat_wins_and_an_appended_one_does_not() {
    an_inserted_snat_wins_and_an_appended_one_does_not("legacy");
}
