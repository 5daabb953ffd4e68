//! What others do to forwarded packets keeps them on the slow path, and `doctor` says so.

use super::*;
use crate::doctor::{Diagnosis, doctor};
use crate::ingress::Kind;
use crate::ingress::coexistence::attach_neighbour;
use crate::reporting::run;

/// Each is a program with the arguments that do it and undo it, and the words that tell of it.
const OBSTACLES: [(&str, &str, &str, &str); 6] = [
    (
        "tc",
        "qdisc add dev pod-a root tbf rate 1gbit burst 1mb latency 1s",
        "qdisc del dev pod-a root",
        "it has the qdisc tbf",
    ),
    (
        "tc",
        "filter add dev eth0 egress prio 7 u32 match ip src 203.0.113.9/32 flowid 1:1",
        "filter del dev eth0 egress prio 7",
        "it has another's tc filter",
    ),
    (
        "nft",
        "table netdev cni { chain in { type filter hook ingress device pod-a priority 0; }; }",
        "delete table netdev cni",
        "it has the nftables chain netdev cni in",
    ),
    (
        "ip",
        "rule add fwmark 0x80/0x80 lookup 7",
        "rule del fwmark 0x80/0x80 lookup 7",
        "routes by mark",
    ),
    (
        "ip",
        "xfrm policy add src 203.0.113.9 dir fwd action block",
        "xfrm policy flush",
        "IPsec",
    ),
    (
        "sysctl",
        "net.netfilter.nf_conntrack_acct=1",
        "net.netfilter.nf_conntrack_acct=0",
        "nf_conntrack_acct",
    ),
];

#[test]
fn each_obstacle_stops_it_while_it_lasts_and_is_named() {
    let site = Site::start(Lab::new(), &[]);
    // The early drop's own program is no obstacle.
    site.files.apply(site.web.clone().ranges(["192.0.2.0/24"]));
    site.daemon.wait_for_log("dropping denied packets");
    // Before Linux 6.6 it is there already.
    _ = (site.node().command("tc"))
        .args("qdisc add dev eth0 clsact".split(' '))
        .output();
    let client = site.lab.client("192.0.2.7");
    let flows = [client.tcp(site.web.lb(V4)).connect()];
    let diagnosis = || Diagnosis::of(&doctor(site.lab.node(), &site.files).arg("--fast-path"));
    site.wait_until_fast(&flows);
    let skipped = ["3 of 3 interfaces", "they skip inet firewall forward"];
    diagnosis().expect("fast-path", "warning", &skipped);

    for (program, arguments, undoing, words) in OBSTACLES {
        let exec = |line: &str| (site.node()).exec(program, &Vec::from_iter(line.split(' ')), "");
        exec(arguments);
        site.wait_until_slow(&flows);
        eventually(words, || run(site.node(), &["status"]).1.contains(words));
        diagnosis().expect("fast-path", "warning", &[words]);
        exec(undoing);
        site.wait_until_fast(&flows);
    }
    site.node().nft("delete table inet firewall");
    diagnosis().expect("fast-path", "ok", &["3 of 3 interfaces"]);
    let without_flag = Diagnosis::of(&doctor(site.lab.node(), &site.files));
    without_flag.expect("fast-path", "skipped", &["off", "3 of 3 interfaces"]);
}

#[test]
fn anothers_tcx_program_stops_it_while_it_lasts() {
    const NEXT: u32 = u32::MAX;
    let site = Site::start(Lab::new(), &[]);
    let flows = [site.lab.outsider().tcp(site.web.lb(V4)).connect()];
    site.wait_until_fast(&flows);
    let neighbour = attach_neighbour(site.node(), Kind::Tcx, NEXT);
    site.wait_until_slow(&flows);
    site.daemon.wait_for_log("it has another's tcx program");
    drop(neighbour);
    site.wait_until_fast(&flows);
}

#[test]
fn without_bpf_it_says_so_and_serves_all_the_same() {
    let (lab, files, web) = (Lab::new(), Manifests::new(), Service::new("web", 1));
    files.apply_all(web.with_slices([lab.pod("a")]));
    let launch = lab.node().sluice(&files).lacking("bpf");
    let daemon = launch.arg("--fast-path=true").start();
    let warning = daemon.wait_for_log("the fast path is not used");
    assert!(warning.contains("CAP_BPF"), "{warning}");
    lab.outsider().tcp(web.cluster_ip(V4)).wait_for_pod("a");
    assert_eq!(daemon.metric("sluice_fast_path_interfaces"), Some(0.0));
}
