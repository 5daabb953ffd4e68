//! Nothing that tenants write grows the table, or the daemon, without bound.

use super::*;
use crate::rig::wait::deadline;

#[test]
fn a_missing_list_makes_no_set() {
    let naming = |number: u32| {
        let names =
            |role| Vec::from_iter((0..32).map(|it| format!("{role}-{number}-{it}"))).join(",");
        let service = balancer(&format!("s{number}"), number);
        (service.annotation(ALLOW_LISTS, &names("allow"))).annotation(DENY_LISTS, &names("deny"))
    };
    let lab = Lab::new();
    let files = manifests(&lab, [&naming(1)]);
    let _daemon = lab.node().sluice(&files).start();
    let before = lab.node().netns.nft_count("set");
    files.apply_all((2..=20).map(naming));
    lab.settle(&files);
    assert_eq!(lab.node().netns.nft_count("set"), before);

    files.apply(long_list("allow-1-0", &[OFFICE], 0));
    wait_for_admitted(&lab, |family| naming(1).lb(family), &[OFFICE]);
    assert_eq!(lab.node().netns.nft_count("set"), before + 2);
}

#[test]
fn a_namespace_that_asks_for_too_many_sets_is_closed_and_harms_no_other() {
    const MOST_SETS: usize = 2048;
    // A range this narrow cannot be split into prefixes, and so takes a set.
    let own_set = |service: Service, number: u32| {
        service.only(V6).ports(&[(Protocol::Tcp, 80)]).ranges([
            "2001:db8::7/128".into(),
            format!("2001:db9:{number:x}::/80"),
        ])
    };
    let greedy = |number| {
        own_set(
            balancer(&format!("s{number}"), number).namespace("greedy"),
            number,
        )
    };
    let modest = own_set(balancer("modest", 9000), 9000);
    let lab = Lab::new();
    let files = manifests(&lab, [&modest]);
    // Only those that are dialled get endpoints, which keeps the unoptimised daemon's start short.
    files.write_list("greedy.json", (1..=2100).map(greedy));
    for dialled in [greedy(1), greedy(999)] {
        files.apply_all(dialled.slices([lab.pod("a")]));
    }
    let mut daemon = lab.node().sluice(&files).spawn();
    // This start takes seconds of CPU, which it must share with the other tests.
    daemon.wait_until_ready_within(deadline() * 4);
    daemon.wait_for_log("do not fit the node's budget");
    let sets = lab.node().netns.nft_names("sets");
    assert_eq!(sets.matches("set ranges6/").count(), MOST_SETS);

    let admits = |service: &Service, host| {
        is_admitted(lab.client(V6.documentation_ip(host)).tcp(service.lb(V6)))
    };
    assert!(admits(&modest, OFFICE) && !admits(&modest, STRANGER));
    // Of Services that have no age, the last by name is the first to go without.
    let refused = greedy(999);
    assert!(admits(&greedy(1), OFFICE) && !admits(&refused, OFFICE) && !admits(&refused, STRANGER));
}

#[test]
fn edits_of_an_affinity_timeout_start_no_more_threads() {
    let sticky = |seconds| Service::new("sticky", 1).affinity(seconds);
    let lab = Lab::new();
    let files = manifests(&lab, [&sticky(1000)]);
    let daemon = lab.node().sluice(&files).start();
    lab.pod("b")
        .client()
        .tcp(sticky(1000).cluster_ip(V4))
        .wait_for_pod("a");
    let threads = || {
        std::fs::read_dir(format!("/proc/{}/task", daemon.pid()))
            .unwrap()
            .count()
    };
    let before = threads();
    for seconds in 1001..1100 {
        files.apply(sticky(seconds));
        lab.settle(&files);
        assert!(threads() <= before + 4, "{} after {before}", threads());
    }
}
