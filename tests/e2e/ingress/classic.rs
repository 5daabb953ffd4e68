//! The classic tc filter, which shares a list with other programs' filters and outlives its process.

use super::frames::Wire;
use super::{Kind, drops_early, wait_for_early_drop, wait_for_hooks};
use crate::rig::daemon::Launch;
use crate::rig::*;
use crate::source_ranges::{Site, guarded, listed, unlisted};

/// Classic BPF that gives every packet a verdict.
const ACCEPT_ALL: &str = "bpf bytecode \"1,6 0 0 1,\" flowid 1:1";
const MATCH_NOTHING: &str = "u32 match ip src 203.0.113.99/32 flowid 1:1";

/// Each filter's priority and kind, in the order that they run.
fn filters(netns: &Netns) -> Vec<String> {
    let listing = netns.tc("filter show dev eth0 ingress");
    let filter = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace().skip_while(|it| *it != "pref"));
        match line.contains("kube-sluice") {
            true => Some(format!("{} ours", words[1])),
            false => (line.contains("flowid")).then(|| format!("{} {}", words[1], words[2])),
        }
    };
    let lines = listing.lines().filter(|it| !it.contains("fast-path"));
    lines.filter_map(filter).collect()
}

#[test]
fn it_stays_ahead_of_a_cnis_filters_and_keeps_their_order() {
    let (lab, web) = (Lab::new(), guarded("web", 1));
    let netns = lab.node().netns.clone();
    netns.tc(&format!(
        "qdisc add dev eth0 ingress
         filter add dev eth0 ingress protocol ip prio 50 {MATCH_NOTHING}
         filter add dev eth0 ingress prio 60 {ACCEPT_ALL}"
    ));
    let mut site = Site::start_in(lab, [&web], &[Kind::Tc.flag()]);
    let wire = Wire::to_node(&site.lab);
    let expect = |order: &[&str]| {
        eventually_eq("the filters", order.join(", "), || {
            filters(&netns).join(", ")
        });
        wait_for_early_drop(&site, &wire, &web);
    };
    expect(&["49 ours", "50 u32", "60 bpf"]);

    netns.tc(&format!(
        "filter add dev eth0 ingress prio 1 handle 1 {ACCEPT_ALL}"
    ));
    expect(&["1 ours", "1 bpf", "50 u32", "60 bpf"]);
    site.assert_verdict(listed(V4), web.lb(V4), true);

    netns.tc("qdisc del dev eth0 ingress");
    expect(&["10249 ours"]);
    netns.tc(&format!(
        "filter add dev eth0 ingress protocol ip prio 1 {MATCH_NOTHING}"
    ));
    expect(&["1 u32", "2 ours"]);

    site.daemon.stop();
    assert_eq!(filters(&netns), ["1 u32"]);
}

#[test]
fn after_a_sigkill_it_drops_nothing_and_the_next_start_or_cleanup_removes_it() {
    let web = guarded("web", 1);
    let mut site = Site::start([&web], &[Kind::Tc.flag()]);
    let wire = Wire::to_node(&site.lab);
    for is_cleanup in [false, true] {
        wait_for_hooks(&site, Kind::Tc, &["eth0"]);
        wait_for_early_drop(&site, &wire, &web);
        site.daemon.kill();
        eventually("the filter to stop dropping", || {
            !drops_early(&site, &wire, &web)
        });
        assert_eq!(filters(site.netns()), ["10249 ours"]);
        site.assert_verdict(unlisted(V4), web.lb(V4), false);

        if is_cleanup {
            let cleanup = Launch::bare(site.netns()).arg("--cleanup");
            assert!(cleanup.command().output().unwrap().status.success());
        } else {
            site.relaunch(&["--ingress-interfaces=none"]);
        }
        assert!(filters(site.netns()).is_empty());
        site.relaunch(&[Kind::Tc.flag()]);
    }
}
