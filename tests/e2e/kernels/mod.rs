//! What must hold on every kernel. `scripts/proof/stock` runs these on Debian's own.

mod lacking;

use std::net::SocketAddr;

use crate::doctor::{Diagnosis, doctor};
use crate::ingress::frames::{Packet, Shape, Wire, Witness};
use crate::ingress::{Kind, conntrack_is_built_in, wait_for_early_drop, wait_for_hooks};
use crate::rig::*;
use crate::source_ranges::{Site, guarded, listed, unlisted};

const ASKS_CONNTRACK: &str = "sluice_early_drop_asks_conntrack";

/// Whether a denied packet of this shape dies before the IP stack, in each family.
fn dies_in_bpf(site: &Site, web: &Service, shape: Shape, port: u16) -> [bool; 2] {
    let (wire, stack) = (Wire::to_node(&site.lab), Witness::on_arrival(site.netns()));
    Family::BOTH.map(|family| {
        let denied_port = port + family.pick(0, 2);
        for (source, port) in [
            (unlisted(family), denied_port),
            (listed(family), denied_port + 1),
        ] {
            wire.send(&Packet {
                source: SocketAddr::new(source, port),
                target: web.lb(family),
                shape,
            });
        }
        eventually("the admitted packet", || {
            stack.ports().contains(&(denied_port + 1))
        });
        !stack.ports().contains(&denied_port)
    })
}

#[test]
fn with_the_shipped_capabilities_it_serves_guards_and_drops_in_bpf() {
    let (web, kind) = (guarded("web", 1), Kind::automatic());
    let site = Site::start([&web], &[]);
    let status = std::fs::read_to_string(format!("/proc/{}/status", site.daemon.pid()));
    assert!(status.unwrap().contains("CapEff:\t0000008000001000"));
    wait_for_hooks(&site, kind, &["eth0"]);
    wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
    for family in Family::BOTH {
        site.assert_guarded(web.lb(family));
        let pod = site.lab.pod("b").client();
        assert_eq!(pod.tcp(web.cluster_ip(family)).answer().pod, "a");
        let node_port = site.lab.node().port(family, web.node_port());
        assert_eq!(site.lab.outsider().udp(node_port).answer().pod, "a");
    }
    let asks = conntrack_is_built_in();
    assert_eq!(dies_in_bpf(&site, &web, Shape::Syn, 100), [true; 2]);
    assert_eq!(dies_in_bpf(&site, &web, Shape::Plain, 200), [asks; 2]);
    assert_eq!(
        site.daemon.metric(ASKS_CONNTRACK),
        Some(f64::from(u8::from(asks)))
    );

    // Root gets the answer that holds for the daemon.
    let diagnosis = Diagnosis::of(&doctor(site.lab.node(), &site.files).as_root());
    let forecast = format!("eth0: {}", kind.name());
    diagnosis.expect("ingress-hook", "ok", &[&forecast]);
    if !asks {
        diagnosis.expect("ingress-hook", "ok", &["only SYNs", "CAP_SYS_ADMIN"]);
    }
}

#[test]
fn cap_sys_admin_at_the_start_has_udp_dropped_in_bpf_and_is_then_gone() {
    let web = guarded("web", 1);
    let mut site = Site::start([&web], &["--ingress-interfaces=none"]);
    for (kind, port) in [(Kind::automatic(), 100), (Kind::Xdp, 200)] {
        site.daemon.kill();
        let launch = site.lab.node().sluice(&site.files).arg(kind.flag());
        site.daemon = launch.with_sys_admin().start();
        wait_for_hooks(&site, kind, &["eth0"]);
        wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
        assert_eq!(dies_in_bpf(&site, &web, Shape::Plain, port), [true; 2]);
        assert_eq!(site.daemon.metric(ASKS_CONNTRACK), Some(1.0));
        site.assert_guarded(web.lb(V6));

        let threads = std::fs::read_dir(format!("/proc/{}/task", site.daemon.pid())).unwrap();
        let statuses =
            threads.filter_map(|it| std::fs::read_to_string(it.ok()?.path().join("status")).ok());
        let statuses = Vec::from_iter(statuses);
        assert!(statuses.len() > 1);
        for status in statuses {
            assert!(status.contains("CapPrm:\t0000008000001000"), "{status}");
            assert!(status.contains("NoNewPrivs:\t1"), "{status}");
        }
    }
}
