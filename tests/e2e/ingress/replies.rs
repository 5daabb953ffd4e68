//! A packet from a denied source to a guarded frontend can be the reply to a connection that the
//! node or a pod has made.

use std::net::SocketAddr;

use nix::sys::signal::Signal;

use super::frames::Wire;
use super::{Kind, wait_for_early_drop};
use crate::rig::responder::Responder;
use crate::rig::*;
use crate::source_ranges::{Site, guarded};

const PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];

/// A server outside, at addresses that the Service does not admit.
fn serve_outside(site: &Site) -> (Responder, [SocketAddr; 2]) {
    let servers = Family::BOTH.map(|family| SocketAddr::new(family.bridge_ip(1), 7000));
    (
        Responder::start(&site.lab.outside, "server", &servers),
        servers,
    )
}

/// Whether a pod gets its answers when the node gives its connections the frontend as their source.
fn replies_arrive(args: &[&str]) -> Vec<bool> {
    let web = guarded("web", 1);
    let site = Site::start([&web], args);
    wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
    let (_server, servers) = serve_outside(&site);
    source_nat_to(&site, &web);
    let client = site.lab.pod("b").client();
    let probes = servers.map(|server| PROTOCOLS.map(|it| client.probe(it, server)));
    let arrive = probes
        .as_flattened()
        .iter()
        .map(|probe| probe.once().pod() == Some("server"));
    arrive.collect()
}

fn source_nat_to(site: &Site, web: &Service) {
    site.netns().nft(&format!(
        "table inet egress {{
            chain postrouting {{
                type nat hook postrouting priority 0
                meta l4proto {{ tcp, udp }} th dport 7000 snat ip to {}
                meta l4proto {{ tcp, udp }} th dport 7000 snat ip6 to {}
            }}
        }}",
        web.lb(V4),
        web.lb(V6),
    ));
}

#[test]
fn replies_reach_a_pod_that_is_source_natted_to_the_frontend() {
    for kind in Kind::all() {
        assert_eq!(replies_arrive(&[kind.flag()]), [true; 4], "{kind:?}");
    }
}

#[test]
fn replies_in_another_conntrack_zone_arrive_from_the_very_first_and_across_a_restart() {
    let web = guarded("web", 1);
    let asks_conntrack = |site: &Site| site.daemon.metric("sluice_early_drop_asks_conntrack");
    for zone in ["ct zone", "ct reply zone"] {
        let mut site = Site::start([&web], &["--ingress-interfaces=none"]);
        site.daemon.kill();
        site.daemon = site.lab.node().sluice(&site.files).with_sys_admin().start();
        wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
        let (_server, [server, _]) = serve_outside(&site);
        source_nat_to(&site, &web);
        site.netns().nft(&format!(
            "table inet cni {{
                chain zones {{
                    type filter hook prerouting priority raw
                    th dport 7000 {zone} set 7
                    th sport 7000 {zone} set 7
                }}
            }}"
        ));
        assert_eq!(asks_conntrack(&site), Some(1.0));

        // A daemon that is stopped cannot be what spares the reply.
        site.daemon.signal(Signal::SIGSTOP);
        let flow = site.lab.pod("b").client().udp(server).connect();
        assert_eq!(flow.ask().pod(), Some("server"), "{zone}");
        site.daemon.signal(Signal::SIGCONT);
        eventually_eq("the metric", Some(0.0), || asks_conntrack(&site));

        site.daemon.restart();
        wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
        assert_eq!(flow.ask().pod(), Some("server"), "{zone}");
        site.assert_guarded(web.lb(V4));
    }
}

#[test]
fn the_stateless_flag_takes_those_replies_for_denied_packets() {
    assert_eq!(replies_arrive(&["--early-drop-stateless"]), [false; 4]);
}

#[test]
fn replies_reach_a_node_whose_own_address_is_the_frontend_even_with_the_stateless_flag() {
    let web = guarded("web", 1).annotation("kube-sluice/source-ranges-scope", "all");
    for kind in Kind::all() {
        let site = Site::start([&web], &[kind.flag(), "--early-drop-stateless"]);
        wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
        let (_server, servers) = serve_outside(&site);
        for (family, server) in Family::BOTH.into_iter().zip(servers) {
            // The address arrives while the daemon runs, as a virtual one does.
            let lb = web.lb(family);
            site.netns()
                .ip(&format!("address add {} dev eth0", lb.ip()));
            for own in [lb, site.lab.node().port(family, web.node_port())] {
                let client = probe::Client::new(site.netns(), Some(own.ip()));
                for protocol in PROTOCOLS {
                    let probe = client.probe(protocol, server).source_port(own.port());
                    probe.wait_for_pod("server");
                }
                site.assert_guarded(own);
            }
        }
    }
}
