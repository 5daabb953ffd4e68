//! Kernels that lack a module, or forbid BPF. `scripts/proof/stock` makes each such kernel.

use crate::doctor::{Diagnosis, doctor};
use crate::floods::{CONNECTION_LIMIT, COOKIES};
use crate::ingress::frames::Wire;
use crate::ingress::{Kind, wait_for_early_drop, wait_for_hooks};
use crate::rig::*;
use crate::source_ranges::{Site, guarded};

fn is_missing(site: &Site, feature: &str) -> bool {
    let metric = format!("sluice_kernel_feature_missing{{feature=\"{feature}\"}}");
    site.daemon.metric(&metric) == Some(1.0) && site.daemon.log().contains(feature)
}

#[test]
#[ignore = "needs a kernel without nft_fib_ipv6"]
fn without_fib_every_verdict_is_the_same() {
    let (lab, web) = (Lab::two_nodes(), guarded("web", 1));
    let site = Site::start_in(lab, [&web], &["--nodeport-addresses=0.0.0.0/0,::/0"]);
    let (lab, node) = (&site.lab, site.lab.node());
    assert!(is_missing(&site, "NFT_FIB_INET") && !is_missing(&site, "NFT_HASH"));
    Diagnosis::of(&doctor(node, &site.files)).expect("nftables", "ok", &["NFT_FIB_INET"]);
    let elsewhere = Service::new("elsewhere", 2)
        .load_balancer()
        .external_local();
    site.files.apply_all(elsewhere.with_slices([lab.pod("c")]));
    lab.settle(&site.files);

    for family in Family::BOTH {
        site.assert_guarded(web.lb(family));
        let outsider = lab.outsider();
        assert_eq!(
            outsider
                .tcp(node.port(family, web.node_port()))
                .answer()
                .pod,
            "a"
        );
        // The same port of another host is not the node's to take.
        let passing = outsider.tcp((lab.pod("b").ip(family), web.node_port()).into());
        assert_eq!(passing.once(), Outcome::Refused);
        // The node itself is let off the policy `Local`.
        assert_eq!(node.client().tcp(elsewhere.lb(family)).answer().pod, "c");
        let held = outsider.tcp(elsewhere.lb(family));
        assert_eq!(
            held.patience(std::time::Duration::from_millis(20)).once(),
            Outcome::Dropped
        );
        let other_port = outsider.tcp((web.cluster_ip(family).ip(), 81).into());
        assert_eq!(other_port.once(), Outcome::Refused);

        let routed = family.pick("198.51.100.1", "2001:db8:7::1");
        node.netns.ip(&format!("route add local {routed} dev lo"));
        outsider
            .tcp((lab::ip(routed), web.node_port()).into())
            .wait_for_pod("a");
    }
}

#[test]
#[ignore = "needs a kernel without nft_fib, nft_log, nft_limit, nft_hash, nft_reject, nft_connlimit, nft_synproxy and xt_connmark"]
fn without_any_optional_module_it_still_serves_and_guards_and_says_what_is_lost() {
    let web = guarded("web", 1);
    let sticky = Service::new("sticky", 2).affinity(60);
    let hashed = Service::new("hashed", 3).annotation("kube-sluice/load-balancing", "source-hash");
    let hashed = hashed
        .annotation(CONNECTION_LIMIT, "1")
        .annotation(COOKIES, "on");
    let lab = Lab::new();
    let firewall = "*filter\n:FORWARD DROP\nCOMMIT\n";
    lab.node().netns.exec("iptables-nft-restore", &[], firewall);
    let site = Site::start_in(lab, [&web, &sticky, &hashed], &["--proxy-mode=iptables"]);
    site.daemon.wait_for_log("the kernel lacks xt_connmark");
    let features = [
        "NFT_FIB_INET",
        "NFT_LOG",
        "NFT_LIMIT",
        "NFT_HASH",
        "NFT_REJECT_INET",
        "NFT_CONNLIMIT",
        "NFT_SYNPROXY",
    ];
    for feature in features {
        assert!(is_missing(&site, feature), "{feature}");
    }
    Diagnosis::of(&doctor(site.lab.node(), &site.files)).expect("nftables", "warning", &features);
    wait_for_hooks(&site, Kind::automatic(), &["eth0"]);
    for family in Family::BOTH {
        site.assert_guarded(web.lb(family));
        for service in [&sticky, &hashed] {
            assert_eq!(
                site.lab
                    .outsider()
                    .tcp(service.cluster_ip(family))
                    .answer()
                    .pod,
                "a"
            );
        }
    }
    let status = site.daemon.get(daemon::METRICS_PORT, "/status").body;
    assert_eq!(status.matches("BalancingDegraded").count(), 2, "{status}");
    assert_eq!(status.matches("FloodDefenceMissing").count(), 2, "{status}");
    assert_eq!(site.metric("not_enforced", "hashed"), 1.0);
    eventually("the denials to be counted", || {
        site.metric("denied_packets_total", "web") >= 4.0
    });
}

#[test]
#[ignore = "needs an SELinux policy that forbids BPF"]
fn selinux_is_named_as_the_cause_and_nftables_stands_in() {
    let web = guarded("web", 1);
    let site = Site::start([&web], &[]);
    let line = site.daemon.wait_for_log("SELinux");
    assert!(line.contains("WARN") && line.contains("spc_t"), "{line}");
    let diagnosis = Diagnosis::of(&doctor(site.lab.node(), &site.files));
    diagnosis.expect(
        "ingress-hook",
        "warning",
        &["eth0: nftables", "SELinux", "spc_t"],
    );
    wait_for_hooks(&site, Kind::Nftables, &["eth0"]);
    wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
    site.assert_guarded(web.lb(V4));
}
