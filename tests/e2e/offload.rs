//! The rules for a card. `--hardware-offload=emulate` runs them in software, ahead of the ingress
//! hook, and netdevsim shows that the kernel translates them.

use std::net::{IpAddr, SocketAddr};

use crate::ingress::frames::{Packet, Shape, Wire, Witness};
use crate::ingress::verdicts::{Case, End, assert_passed, cases, neighbours};
use crate::rig::process::Process;
use crate::rig::*;
use crate::source_ranges::{Site, guarded, listed, unlisted};

const EMULATE: &str = "--hardware-offload=emulate";
/// BPF would run ahead of the emulated card, and hide what that does.
const NO_BPF: &str = "--early-drop=nftables";
const TABLE: &str = "netdev kube-sluice-offload";

/// Between the card and the nftables hook.
fn past_the_card(site: &Site) -> Witness {
    Witness::at_ingress(site.netns(), "eth0", -400)
}

/// Which of these packets the card drops.
fn card_drops(site: &Site, packets: &[(IpAddr, SocketAddr)]) -> Vec<bool> {
    let (witness, wire) = (past_the_card(site), Wire::to_node(&site.lab));
    site.netns().nft("flush set netdev witness-eth0 ports");
    let last = (listed(V4), site.lab.node().port(V4, 9));
    for (port, &(source, target)) in (1000..).zip(packets.iter().chain([&last])) {
        let (source, shape) = (SocketAddr::new(source, port), Shape::Plain);
        wire.send(&Packet {
            source,
            target,
            shape,
        });
    }
    let end = 1000 + packets.len() as u16;
    eventually("the last packet", || witness.ports().contains(&end));
    let passed = witness.ports();
    (1000..end).map(|port| !passed.contains(&port)).collect()
}

#[track_caller]
fn wait_for_state(daemon: &Daemon, state: &str, rules: u32) {
    let selector = format!("sluice_interface_offload_state{{state=\"{state}\"}}");
    eventually_eq(state, [Some(1.0), Some(rules.into())], || {
        [selector.as_str(), "sluice_interface_offload_rules"].map(|name| daemon.metric(name))
    });
}

/// On UDP and IPv4 alone, where `192.0.2.0/LENGTH` takes LENGTH rules.
fn costing(number: u32, length: u8) -> Service {
    let service = guarded(&format!("s{number}"), number).only(V4);
    let range = format!("192.0.2.0/{length}");
    service.ports(&[(Protocol::Udp, 80)]).ranges([range])
}

#[test]
fn the_card_drops_only_frames_that_the_guard_would() {
    let services = neighbours();
    let site = Site::start(&services, &[EMULATE, NO_BPF]);
    let (card, pod) = (
        past_the_card(&site),
        Witness::on_arrival(&site.lab.pod("a").netns),
    );
    let mut cases = cases(&services[0]);
    // No rule that a card takes can tell a later IPv4 fragment from a packet with these ports.
    cases.retain(|Case { packet, .. }| {
        let fragmented = [Shape::Fragments, Shape::LastFragmentFirst].contains(&packet.shape);
        !(fragmented && packet.target.is_ipv4() && packet.target.port() == 81)
    });
    let wire = Wire::to_node(&site.lab);
    cases.iter().for_each(|case| wire.send(&case.packet));
    assert_passed(&card, &cases, |case| case.end > End::Card);
    assert_passed(&pod, &cases, |case| case.end == End::Pod);

    let listing = site.netns().nft(&format!("list table {TABLE}"));
    assert!(listing.contains("ip saddr 192.0.2.128/25"), "{listing}");
    site.lab.add_host(50).nft(&listing);
}

#[test]
fn the_rules_cover_exactly_the_sources_that_a_list_denies() {
    let ranges = [
        "192.0.2.3/32",
        "192.0.2.4/30",
        "192.0.2.64/26",
        "192.0.2.255/32",
    ];
    let web = guarded("web", 1).ranges(ranges);
    let web = web.annotation("kube-sluice/deny-source-ranges", "192.0.2.100/31");
    let site = Site::start([&web], &[EMULATE, NO_BPF]);
    let denied = |host| !matches!(host, 3..8 | 64..100 | 102..128 | 255);
    let sources = (0..=255).map(|host| (V4.documentation_ip(host), denied(host)));
    let far = [
        "0.0.0.0",
        "192.0.1.255",
        "192.0.3.0",
        "255.255.255.255",
        "2001:db8::3",
    ];
    let sources = sources.chain(far.map(|source| (lab::ip(source), true)));
    let (packets, expected): (Vec<_>, Vec<_>) = sources
        .map(|(source, denied)| ((source, web.lb(Family::of(source))), denied))
        .unzip();
    assert_eq!(card_drops(&site, &packets), expected);
}

#[test]
fn only_frontends_whose_every_denied_packet_may_die_are_offloaded() {
    let own = costing(1, 25).annotation("kube-sluice/source-ranges-scope", "all");
    let audited = costing(2, 25).annotation("kube-sluice/source-ranges-action", "audit");
    let sctp = costing(3, 25).ports(&[(Protocol::Sctp, 80)]);
    let mut site = Site::start([&own, &audited, &sctp], &[EMULATE, NO_BPF]);
    wait_for_state(&site.daemon, "active", 25);

    let address = format!("{} dev eth0", own.lb(V4).ip());
    site.netns().ip(&format!("address add {address}"));
    wait_for_state(&site.daemon, "active", 0);
    site.netns().ip(&format!("address delete {address}"));
    wait_for_state(&site.daemon, "active", 25);

    site.relaunch(&[EMULATE, NO_BPF, "--source-range-mode=kube-proxy"]);
    wait_for_state(&site.daemon, "active", 0);
    assert_eq!(card_drops(&site, &[(unlisted(V4), own.lb(V4))]), [false]);
}

#[test]
fn the_budget_takes_whole_frontends_cheapest_first() {
    let services = [costing(1, 32), costing(2, 25), costing(3, 26)];
    let site = Site::start(
        &services,
        &[EMULATE, NO_BPF, "--hardware-offload-budget=60"],
    );
    let packets = services.each_ref().map(|it| (unlisted(V4), it.lb(V4)));
    wait_for_state(&site.daemon, "over_budget", 51);
    site.daemon.wait_for_log("some frontends do not fit");
    assert_eq!(card_drops(&site, &packets), [false, true, true]);
    let left_out = site.lab.client(unlisted(V4)).udp(services[0].lb(V4));
    assert_eq!(left_out.once(), Outcome::Dropped);

    site.files.delete(&services[1]);
    wait_for_state(&site.daemon, "active", 58);
    assert_eq!(card_drops(&site, &packets), [true, false, true]);
    site.files.apply(&services[1]);
    wait_for_state(&site.daemon, "over_budget", 51);
    assert_eq!(card_drops(&site, &packets), [false, true, true]);
}

#[test]
fn stale_rules_go_before_a_list_widens() {
    let (web, other) = (costing(1, 25), costing(2, 8));
    let site = Site::start([&web, &other], &[EMULATE, NO_BPF]);
    let mut monitor = site.netns().command("nft");
    monitor.arg("monitor");
    let monitor = Process::spawn(monitor);
    eventually("the monitor to listen", || {
        site.netns()
            .nft("add table ip beacon\ndelete table ip beacon");
        monitor.log().contains("beacon")
    });

    site.edit(&costing(1, 24));
    wait_for_state(&site.daemon, "active", 24 + 8);
    site.lab.client(unlisted(V4)).udp(web.lb(V4)).answer();
    monitor.wait_for_log(&format!("add rule {TABLE}"));
    let events = monitor.log();
    let removal = format!("delete rule {TABLE}");
    let order = [
        events.rfind(&removal),
        events.find("inet kube-sluice-v2 "),
        events.find(&format!("add rule {TABLE}")),
    ];
    assert!(order[0].is_some() && order.is_sorted(), "{events}");
    assert_eq!(
        events.matches(&removal).count(),
        25,
        "the other Service's rules stay"
    );
    assert_eq!(
        site.daemon.metric("sluice_repairs_total").unwrap_or(0.0),
        0.0
    );
}

#[test]
fn the_rules_follow_the_interface_repairs_and_restarts() {
    let web = costing(1, 25);
    let mut site = Site::start([&web], &[EMULATE, NO_BPF]);
    let packets = [(unlisted(V4), web.lb(V4))];
    site.netns().ip("link set eth0 address 02:00:00:00:00:42");
    eventually_eq("the new address", vec![true], || {
        card_drops(&site, &packets)
    });
    site.netns().nft(&format!("flush table {TABLE}"));
    eventually_eq("a repair", vec![true], || card_drops(&site, &packets));

    site.daemon.kill();
    site.files.apply(costing(1, 24));
    site.daemon.restart();
    wait_for_state(&site.daemon, "active", 24);
    assert_eq!(card_drops(&site, &packets), [false]);

    site.relaunch(&[]);
    wait_for_state(&site.daemon, "off", 0);
    assert!(!site.netns().nft("list tables").contains(TABLE));
}

/// Expects `state` under `auto`, and an exit under `require`, both for this reason.
fn assert_falls_back(lab: Lab, interface: &str, state: &str, reason: &str) {
    let (web, flag) = (
        guarded("web", 1),
        format!("--ingress-interfaces={interface}"),
    );
    let mut site = Site::start_in(lab, [&web], &[&flag, "--hardware-offload=auto"]);
    wait_for_state(&site.daemon, state, 0);
    let warning = site.daemon.wait_for_log("cannot offload");
    assert!(
        warning.contains(interface) && warning.contains(reason),
        "{warning}"
    );
    site.assert_guarded(web.lb(V4));

    site.daemon.kill();
    let launch = site.lab.node().sluice(&site.files);
    let mut daemon = launch
        .args([flag.as_str(), "--hardware-offload=require"])
        .spawn();
    assert_eq!(daemon.wait_for_exit().code(), Some(1));
    let error = daemon.wait_for_log("--hardware-offload=require");
    assert!(
        error.contains(interface) && error.contains(reason),
        "{error}"
    );
    site.assert_guarded(web.lb(V4));
}

#[test]
fn a_driver_without_offload_is_a_warning_under_auto_and_fatal_under_require() {
    assert_falls_back(Lab::new(), "eth0", "unsupported", "has no nftables offload");
}

/// netdevsim takes an offloaded chain, and refuses every rule that the kernel hands it.
#[test]
#[ignore = "needs the netdevsim module, and a writable /sys"]
fn the_kernel_translates_the_rules_for_a_netdevsim_card() {
    let lab = Lab::new();
    let node = lab.node().netns.clone();
    let id = std::process::id().to_string();
    let bus = |file: &str, text: &str| {
        let path = format!("/sys/bus/netdevsim/{file}");
        node.run(|| std::fs::write(&path, text))
            .expect("is netdevsim loaded?");
    };
    bus("new_device", &format!("{id} 1"));
    eventually("the card's interface", || {
        node.ip("link show").contains("eth1:")
    });

    let chain = "chain c { type filter hook ingress device eth1 priority 1; flags offload;";
    let translates = |rule: &str| {
        let script = format!("table netdev control {{ {chain} {rule}; }}; }}");
        let check = node.command("nft").args(["--check", &script]).output();
        check.unwrap().status.success()
    };
    assert!(translates("ip saddr 192.0.2.1 drop") && !translates("ip saddr != 192.0.2.1 drop"));

    let reason = "the kernel translated the rules, but the card refused them";
    assert_falls_back(lab, "eth1", "refused", reason);
    bus("del_device", &id);
}
