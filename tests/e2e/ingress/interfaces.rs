//! Which interfaces get which kind of early drop.

use super::frames::{Wire, Witness};
use super::{Kind, drops_early, wait_for_early_drop, wait_for_hooks};
use crate::rig::*;
use crate::source_ranges::{Site, guarded};

/// Gives the node another interface, and returns the namespace at its far end.
fn plug(site: &Site, name: &str) -> (Netns, Wire) {
    let peer = Netns::new();
    site.netns().link(name, &peer, "eth0");
    let wire = Wire::new((&peer, "eth0"), (site.netns(), name));
    (peer, wire)
}

#[test]
fn every_kind_follows_hot_plug_rename_and_removal() {
    Kind::all().into_iter().for_each(plug_rename_and_remove);
}

fn plug_rename_and_remove(kind: Kind) {
    let web = guarded("web", 1);
    let site = Site::start([&web], &[kind.flag()]);
    let route_by = |name: &str| {
        site.netns()
            .ip(&format!("route add default dev {name} table 7"));
    };
    for _ in 0..2 {
        let (_peer, wire) = plug(&site, "eth1");
        assert!(!drops_early(&site, &wire, &web));
        route_by("eth1");
        wait_for_hooks(&site, kind, &["eth0", "eth1"]);
        wait_for_early_drop(&site, &wire, &web);

        site.netns()
            .ip("link set eth1 down\nlink set eth1 name wan\nlink set wan up");
        route_by("wan");
        wait_for_hooks(&site, kind, &["eth0", "wan"]);
        wait_for_early_drop(&site, &wire, &web);

        site.netns().ip("link delete wan");
        wait_for_hooks(&site, kind, &["eth0"]);
    }
    wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
    assert_eq!(
        site.daemon.metric("sluice_repairs_total").unwrap_or(0.0),
        0.0
    );
}

#[test]
fn the_hook_follows_the_nodes_address() {
    let (web, kind) = (guarded("web", 1), Kind::automatic());
    let site = Site::start([&web], &["--bind-address=10.9.0.1"]);
    let [(_first, one), (_second, two)] = ["eth1", "eth2"].map(|name| plug(&site, name));
    let dropping = || [&one, &two].map(|wire| drops_early(&site, wire, &web));

    site.netns().ip("address add 10.9.0.1/24 dev eth1");
    wait_for_hooks(&site, kind, &["eth0", "eth1"]);
    assert_eq!(dropping(), [true, false]);

    site.netns()
        .ip("address flush dev eth1\naddress add 10.9.0.1/24 dev eth2");
    wait_for_hooks(&site, kind, &["eth0", "eth2"]);
    assert_eq!(dropping(), [false, true]);
}

#[test]
fn named_interfaces_replace_the_automatic_choice_across_a_restart() {
    let (web, kind) = (guarded("web", 1), Kind::automatic());
    let mut site = Site::start([&web], &[]);
    let (_peer, wire) = plug(&site, "uplink");
    site.relaunch(&["--ingress-interfaces=uplink,ens*"]);
    wait_for_hooks(&site, kind, &["uplink"]);
    wait_for_early_drop(&site, &wire, &web);
    assert!(!drops_early(&site, &Wire::to_node(&site.lab), &web));

    let (_peer, wire) = plug(&site, "ens5");
    wait_for_hooks(&site, kind, &["ens5", "uplink"]);
    wait_for_early_drop(&site, &wire, &web);

    site.relaunch(&["--ingress-interfaces=none"]);
    wait_for_hooks(&site, kind, &[]);
    site.assert_guarded(web.lb(V4));
}

#[test]
fn a_kernel_that_refuses_the_hook_gets_one_warning_and_is_asked_again() {
    // A hook takes no more than this many chains.
    const MOST_CHAINS: usize = 1024;
    let web = guarded("web", 1);
    let site = Site::start([&web.clone().ranges([""; 0])], &[Kind::Nftables.flag()]);
    let _witness = Witness::past_the_early_drop(site.netns());
    let add_chains = |numbers: std::ops::Range<usize>| {
        let chain = |n| format!("chain c{n} {{ type filter hook prerouting priority 0; }}\n");
        format!(
            "table ip crowd {{\n{}}}",
            String::from_iter(numbers.map(chain))
        )
    };
    // Conntrack and NAT have a few of the places.
    site.netns().nft(&add_chains(8..MOST_CHAINS));
    for number in 0..8 {
        _ = site
            .netns()
            .command("nft")
            .arg(add_chains(number..number + 1))
            .output()
            .unwrap();
    }
    site.edit(&web);
    let warning = site
        .daemon
        .wait_for_log("cannot drop denied packets at ingress");
    assert!(
        warning.contains("WARN") && warning.contains("eth0"),
        "{warning}"
    );
    assert_eq!(site.daemon.metric("sluice_interface_hooked"), Some(0.0));
    assert!(!drops_early(&site, &Wire::to_node(&site.lab), &web));
    for family in Family::BOTH {
        site.assert_guarded(web.lb(family));
    }

    site.netns().nft("delete table ip crowd");
    wait_for_hooks(&site, Kind::Nftables, &["eth0"]);
    wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
    let log = site.daemon.log();
    assert_eq!(log.matches("cannot drop denied").count(), 1, "{log}");
}

#[test]
fn there_is_no_early_drop_while_nothing_is_guarded() {
    let (open, web) = (Service::new("web", 1).load_balancer(), guarded("web", 1));
    for kind in Kind::all().into_iter().filter(|it| *it != Kind::Xdp) {
        let site = Site::start([&open], &[kind.flag()]);
        let wire = Wire::to_node(&site.lab);
        for _ in 0..2 {
            wait_for_hooks(&site, kind, &[]);
            assert!(!drops_early(&site, &wire, &web));
            site.edit(&web);
            wait_for_hooks(&site, kind, &["eth0"]);
            wait_for_early_drop(&site, &wire, &web);
            site.edit(&open);
        }
    }
}

#[test]
fn cap_bpf_is_enough_for_bpf_and_without_it_nftables_stands_in() {
    let web = guarded("web", 1);
    let mut site = Site::start([&web], &["--ingress-interfaces=none"]);
    for kind in Kind::in_bpf() {
        for (lacking, expected) in [("sys_admin", kind), ("bpf", Kind::Nftables)] {
            site.daemon.kill();
            let launch = site.lab.node().sluice(&site.files).arg(kind.flag());
            site.daemon = launch.lacking(lacking).start();
            wait_for_hooks(&site, expected, &["eth0"]);
            wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
            site.edit(&web);
            site.daemon
                .wait_for_log("dropping denied packets at ingress");
            let log = site.daemon.log();
            let is_hint = |it: &&str| it.contains("early drop") && it.contains("grant it CAP_BPF");
            let hints = log.lines().filter(is_hint).count();
            assert_eq!(hints, usize::from(expected != kind), "{log}");
        }
    }
}
