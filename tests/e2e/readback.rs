//! The real `nft`, and the `nftables` crate, read what the daemon's own encoder wrote.

use nftables::schema::{NfListObject, NfObject, Nftables};
use serde_json::json;

use crate::floods::{CONNECTION_LIMIT, COOKIES, RATE_LIMIT};
use crate::rig::*;

/// A node that serves a Service of every shape.
struct Rich {
    daemon: Daemon,
    lab: Lab,
    files: Manifests,
    plain: Service,
    local: Service,
    sticky: Service,
    guarded: Service,
    empty: Service,
    ranged: Service,
}

impl Rich {
    fn start() -> Self {
        let (lab, files) = (Lab::two_nodes(), Manifests::new());
        let ports = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(|protocol| (protocol, 80));
        let exposed = |name, number| Service::new(name, number).ports(&ports).load_balancer();
        let plain = exposed("plain", 1).with_external_ips();
        let local = (exposed("local", 2).external_local())
            .annotation(COOKIES, "on")
            .annotation(RATE_LIMIT, "1000")
            .annotation(CONNECTION_LIMIT, "2000");
        let sticky = exposed("sticky", 3).external_local().affinity(600);
        let guarded = exposed("guarded", 4)
            .ranges(["192.0.2.0/24", "255.255.255.0/24", "2001:db8::/64"])
            .annotation(
                "kube-sluice/deny-source-ranges",
                "192.0.2.9/32,2001:db8::9/128",
            )
            .annotation("kube-sluice/source-ranges-scope", "all");
        let audited = exposed("audited", 5)
            .ranges(["192.0.2.0/24"])
            .annotation("kube-sluice/source-ranges-action", "audit");
        let empty = exposed("empty", 6);
        let ranged = (exposed("ranged", 12).affinity(600))
            .annotation("kube-sluice/port-ranges", "7999-20000/TCP")
            .annotation("kube-sluice/failover", "on")
            .annotation("kube-sluice/load-balancing", "round-robin");
        files.apply(&empty);
        for service in [&plain, &local, &sticky, &guarded, &audited, &ranged] {
            files.apply_all(service.with_slices(["a", "b", "c"].map(|name| lab.pod(name))));
        }
        let weighted = exposed("weighted", 7);
        let [hashed, maglev] = [("hashed", 8, "source-hash"), ("maglev", 9, "maglev")].map(
            |(name, number, method)| {
                exposed(name, number)
                    .ports(&ports[..1])
                    .annotation("kube-sluice/load-balancing", method)
            },
        );
        let chained = exposed("chained", 10).ranges(["192.0.2.0/24", "2001:db8::/80"]);
        let listed =
            exposed("listed", 11).patch(json!({"metadata": {"labels": {"under": "edge"}}}));
        let long = |name, host| {
            let others = (0..200).map(|it| format!("100.64.{it}.1"));
            let ranges = Vec::from_iter(others.chain([format!("192.0.2.{host}")]));
            let entries = [("198.51.100.0/24", "2999"), ("198.51.100.7", "3000"), ("2001:db8:9::/48", "2999")]
                .map(|(range, year)| json!({"range": range, "expires": format!("{year}-01-01T00:00:00Z")}));
            firewall::object(
                "SourceRangeList",
                name,
                json!({"ranges": ranges, "entries": entries}),
            )
        };
        let selector = json!({"matchLabels": {"under": "edge"}});
        let spec = json!({"serviceSelector": selector, "allow": ["a"], "deny": ["b"], "except": ["b"], "sourceRateLimit": 500});
        files.apply_all([long("a", 9), long("b", 9), policy("edge", spec)]);
        for service in [&hashed, &maglev, &chained, &listed] {
            files.apply_all(service.with_slices([lab.pod("a")]));
        }
        files.apply(&weighted);
        for (pod, weight) in [("a", "1"), ("b", "3")] {
            let annotations = json!({"metadata": {"annotations": {"kube-sluice/weight": weight}}});
            files.apply(
                weighted
                    .slice(V4, [lab.pod(pod)])
                    .named(pod)
                    .patch(annotations),
            );
        }
        let flags = [
            ruleset::UNOWNED,
            "--service-metrics",
            "--denial-log-rate=5",
            "--proxy-mode=iptables",
            "--early-drop=nftables",
            "--early-drop-stateless",
        ];
        let daemon = lab.node().sluice(&files).args(flags).start();
        // Edits leave the long lists patched.
        files.apply_all([long("b", 3), long("a", 1)]);
        for host in [1, 3] {
            lab.client(V4.documentation_ip(host))
                .tcp(listed.lb(V4))
                .wait_for_answer();
        }
        lab.client("198.51.100.9").tcp(audited.lb(V4)).answer();
        let sets = lab.node().netns.nft_names("sets");
        assert_eq!(sets.matches("removed4/").count(), 2);
        Self {
            daemon,
            lab,
            files,
            plain,
            local,
            sticky,
            guarded,
            empty,
            ranged,
        }
    }

    fn assert_forwards(&self) {
        let lab = &self.lab;
        for family in Family::BOTH {
            let client = |host| lab.client(family.documentation_ip(host));
            let node_port = lab.node().port(family, self.plain.node_port());
            for target in [
                self.plain.cluster_ip(family),
                self.plain.external_ip(family),
                node_port,
            ] {
                assert_eq!(client(1).udp(target).pods(60), ["a", "b", "c"], "{target}");
            }
            assert_eq!(client(1).tcp(self.local.lb(family)).pods(32), ["a", "b"]);
            assert_eq!(client(1).tcp(self.sticky.lb(family)).pods(32).len(), 1);
            assert_eq!(
                client(1).tcp(self.empty.lb(family)).once(),
                Outcome::Refused
            );
            let in_range = (self.ranged.lb(family).ip(), lab::POD_PORT).into();
            assert_eq!(client(1).tcp(in_range).pods(8).len(), 1);
            client(1).tcp(self.guarded.lb(family)).answer();
            for denied in [client(9), lab.outsider()] {
                let probe = denied.tcp(self.guarded.lb(family));
                assert_eq!(
                    probe.patience(std::time::Duration::from_millis(100)).once(),
                    Outcome::Dropped
                );
            }
        }
    }
}

#[test]
fn nfts_listing_loads_again_and_still_forwards() {
    let mut rich = Rich::start();
    rich.assert_forwards();
    rich.daemon.stop();

    let netns = &rich.lab.node().netns;
    let (listing, forwarding) = (netns.nft("list ruleset"), netns.forwarding());
    netns.nft("flush ruleset");
    assert!(netns.sluice_objects().is_empty());
    netns.nft(&listing);
    netns.forwarding().same_as(&forwarding).unwrap();
    rich.assert_forwards();

    // As after a reboot on a host that saves its ruleset.
    rich.daemon.restart();
    netns.wait_for_forwarding("the same rules", &forwarding);
    rich.assert_forwards();
}

#[test]
fn the_nftables_crate_reads_our_chains() {
    let rich = Rich::start();
    let objects = rich.lab.node().netns.sluice_objects();

    // The crate's schema has no verdict maps, no `typeof`, and no statement that writes to a map.
    let typed = objects
        .iter()
        .filter(|(kind, _)| kind == "table" || kind == "chain");
    let typed: Vec<_> = typed.map(|(kind, object)| json!({kind: object})).collect();
    let text = json!({"nftables": typed}).to_string();
    let document: Nftables = serde_json::from_str(&text).unwrap();
    let (mut tables, mut dnat_priorities) = (Vec::new(), Vec::new());
    for object in document.objects.iter() {
        match object {
            NfObject::ListObject(NfListObject::Table(table)) => {
                tables.push(format!("{:?} {}", table.family, table.name));
            }
            NfObject::ListObject(NfListObject::Chain(chain)) => {
                use nftables::types::{NfChainType::NAT, NfHook::Postrouting};
                if chain._type == Some(NAT) && chain.hook != Some(Postrouting) {
                    dnat_priorities.push(chain.prio.unwrap());
                }
            }
            _ => {}
        }
    }
    tables.retain(|table| table.contains("-v2"));
    assert_eq!(tables, ["INet kube-sluice-v2"]);
    dnat_priorities.sort_unstable();
    assert_eq!(dnat_priorities, [-199, -101, -101, 110, 110]);
}

/// Debian 11's. Version 1.0.2 aborts for the same reason, a bare integer in a concatenated key.
#[test]
fn nft_0_9_8_lists_the_table() {
    let rich = Rich::start();
    rich.assert_forwards();
    let (old, netns) = (api_server::asset("nft-0.9.8"), &rich.lab.node().netns);
    let run = |arguments: &[&str]| netns.command(&old).args(arguments).output().unwrap();
    assert!(String::from_utf8_lossy(&run(&["--version"]).stdout).contains("v0.9.8"));

    let listed = run(&["list", "ruleset"]);
    let (listing, errors) = (
        String::from_utf8_lossy(&listed.stdout),
        String::from_utf8_lossy(&listed.stderr),
    );
    assert!(
        listed.status.success() && errors.is_empty(),
        "{}: {errors}",
        listed.status
    );
    assert!(
        listing.contains(&format!("{} . 8080", rich.lab.pod("c").ip(V6))),
        "{listing}"
    );
    assert!(listing.contains("chain nat-output"), "{listing}");

    // The control: format 1 has a bare integer in a key.
    let twin = rich.lab.add_twin();
    let format1 = twin
        .sluice(&rich.files)
        .program(api_server::asset("kube-sluice-b8b45c8"));
    let _daemon = format1.start();
    let run = |arguments: &[&str]| twin.netns.command(&old).args(arguments).output().unwrap();
    assert!(
        !run(&["list", "ruleset"]).status.success(),
        "a bare integer should make it abort"
    );
}
