//! Counters, gauges and the denial log.

use serde_json::Value;

use super::*;
use crate::ingress::frames::{Packet, Shape, Wire};

/// Sends one datagram in each family from outside, from a pod and from the node.
fn knock(site: &Site, service: &Service, admitted: bool) {
    for family in Family::BOTH {
        let lab = &site.lab;
        for client in [
            lab.client(unlisted(family)),
            lab.pod("b").client(),
            lab.node().client(),
        ] {
            assert_verdict(client.udp(service.lb(family)), admitted);
        }
        assert_verdict(lab.client(listed(family)).udp(service.lb(family)), true);
    }
}

fn traffic(site: &Site, fate: &str, service: &str) -> [f64; 2] {
    ["packets", "bytes"].map(|unit| site.metric(&format!("{fate}_{unit}_total"), service))
}

#[test]
fn each_packet_counts_once_and_counts_survive_edits_repairs_and_restarts() {
    // Each probe is one byte behind a UDP and an IP header.
    const KNOCK: [f64; 2] = [6.0, 3.0 * (29.0 + 49.0)];
    let (web, trial) = (
        guarded("web", 1),
        guarded("trial", 2).annotation(ACTION, "audit"),
    );
    let mut site = Site::start([&web, &trial], &[ruleset::UNOWNED]);
    let knock_both = |site: &Site| {
        knock(site, &web, false);
        knock(site, &trial, true);
    };
    let assert_knocks = |site: &Site, knocks: f64| {
        eventually_eq("the knocks", [KNOCK.map(|it| knocks * it); 2], || {
            [
                traffic(site, "denied", "web"),
                traffic(site, "audited", "trial"),
            ]
        });
    };
    knock_both(&site);
    for service in [&web, &trial] {
        site.edit(&service.clone().annotation(DENY, "192.0.2.9/32"));
    }
    knock_both(&site);
    site.netns()
        .nft(&format!("add chain {} stray", ruleset::TABLE));
    eventually("a repair", || {
        site.daemon.metric("sluice_repairs_total") > Some(0.0)
    });
    // BPF's counts are saved as they are read, so SIGKILL loses those of the last few seconds.
    assert_knocks(&site, 2.0);
    site.daemon.restart();
    // The node's own packets now go round by loopback.
    for target in [&web, &trial].map(|it| it.lb(V4).ip()) {
        site.netns().ip(&format!("address add {target} dev lo"));
    }
    knock_both(&site);

    assert_knocks(&site, 3.0);
    assert_eq!(
        [
            traffic(&site, "audited", "web"),
            traffic(&site, "denied", "trial")
        ],
        [[0.0; 2]; 2]
    );
}

#[test]
fn gauges_follow_a_list_as_it_breaks_mends_and_goes() {
    let web = guarded("web", 1);
    let site = Site::start([&web], &[]);
    let closed = |family| format!("sluice_source_range_closed{{ip_family=\"{family}\"}}");
    let gauges = || {
        let names = [
            "sluice_source_range_invalid_entries".into(),
            closed("IPv4"),
            closed("IPv6"),
        ];
        names.map(|name| site.daemon.metric(&name).unwrap_or(0.0))
    };
    let edits: [(&[&str], _); 4] = [
        (&["oops", LISTED[0]], [1.0, 0.0, 1.0]),
        (&["oops", ""], [2.0, 1.0, 1.0]),
        (&LISTED, [0.0; 3]),
        (&[LISTED[1]], [0.0, 1.0, 0.0]),
    ];
    for (ranges, expected) in edits {
        site.files.apply(web.clone().ranges(ranges));
        eventually_eq(&format!("{ranges:?}"), expected, gauges);
    }
    site.files.delete(&web);
    eventually_eq("the series to go", None, || {
        site.daemon.metric(&closed("IPv4"))
    });
}

#[test]
fn a_denied_packet_leaves_no_conntrack_entry() {
    let web = guarded("web", 1);
    for interfaces in ["auto", "none"] {
        let site = Site::start([&web], &[&format!("--ingress-interfaces={interfaces}")]);
        for family in Family::BOTH {
            site.assert_guarded(web.lb(family));
            let list = ["-L", "-f", family.pick("ipv4", "ipv6")];
            let entries = site.netns().exec("conntrack", &list, "");
            let tracked = |source| entries.contains(&format!("src={source} "));
            assert!(
                tracked(listed(family)) && !tracked(unlisted(family)),
                "{entries}"
            );
        }
    }
}

/// The Service, source and frontend of each line with this message.
fn logged(site: &Site, message: &str) -> Vec<[String; 3]> {
    let log = site.daemon.log();
    let lines = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let fields = |line: Value| {
        ["service", "source", "frontend"].map(|key| line[key].as_str().unwrap().to_owned())
    };
    lines
        .filter(|line| line["message"] == message)
        .map(fields)
        .collect()
}

fn send(wire: &Wire, target: SocketAddr, shape: Shape) {
    let source = SocketAddr::new(unlisted(Family::of(target.ip())), 1000);
    wire.send(&Packet {
        source,
        target,
        shape,
    });
}

/// Waits until the three threads have their groups.
fn start_logging<'a>(services: impl IntoIterator<Item = &'a Service>, rate: u32) -> Site {
    let rate = format!("--denial-log-rate={rate}");
    let site = Site::start(services, &[&rate, "--logging-format=json"]);
    let groups = || std::fs::read_to_string("/proc/thread-self/net/netfilter/nfnetlink_log");
    eventually("the groups to be bound", || {
        let groups = site.netns().run(groups).unwrap();
        groups.lines().filter(|line| line.contains(" 512 ")).count() == 3
    });
    site
}

#[test]
fn the_denial_log_names_source_frontend_and_service() {
    let long = "n".repeat(63);
    let web = guarded(&long, 1).namespace(&long).annotation(SCOPE, "all");
    let trial = guarded("trial", 2).annotation(ACTION, "audit");
    let site = start_logging([&web, &trial], 10);
    let wire = Wire::to_node(&site.lab);
    let node_port = site.lab.node().port(V4, web.node_port());
    send(&wire, web.lb(V4), Shape::Syn);
    send(&wire, web.lb(V6), Shape::Options);
    send(&wire, web.lb(V6), Shape::Fragments);
    send(&wire, node_port, Shape::Plain);
    send(&wire, trial.lb(V4), Shape::Plain);

    let line = |service: &str, target: SocketAddr, protocol| {
        let source = unlisted(Family::of(target.ip()));
        [
            service.to_owned(),
            source.to_string(),
            format!("{target}/{protocol}"),
        ]
    };
    let name = format!("{long}/{long}");
    let denied = [
        (web.lb(V4), "TCP"),
        (web.lb(V6), "UDP"),
        (web.lb(V6), "UDP"),
        (node_port, "UDP"),
    ];
    // BPF and nftables each log some of them, in no common order.
    let mut denied = denied.map(|(target, protocol)| line(&name, target, protocol));
    denied.sort();
    eventually_eq("the denials", denied.into(), || {
        let mut lines = logged(&site, "packet denied");
        lines.sort();
        lines
    });
    let audited = vec![line("default/trial", trial.lb(V4), "UDP")];
    eventually_eq("the audit", audited, || logged(&site, "packet audited"));
}

#[test]
fn the_denial_log_is_limited_for_each_service_and_overall() {
    let services = Vec::from_iter((1..=40).map(|n| guarded(&format!("s{n}"), n).only(V4)));
    let site = start_logging(&services, 5);
    let (wire, start) = (Wire::to_node(&site.lab), std::time::Instant::now());
    (0..500).for_each(|_| send(&wire, services[0].lb(V4), Shape::Plain));
    let seconds = start.elapsed().as_secs() as usize + 1;
    send(&wire, services[1].lb(V4), Shape::Plain);
    site.daemon.wait_for_log("default/s2");
    // The kernel's bucket starts with the rate and as much again.
    let lines = logged(&site, "packet denied").len() - 1;
    assert!((5..=10 + 5 * seconds).contains(&lines), "{lines} lines");

    eventually("the overall limit", || {
        for service in services.iter().cycle().take(200) {
            send(&wire, service.lb(V4), Shape::Plain);
        }
        site.daemon
            .log()
            .contains("too many denied packets to log in a second")
    });
    let lines = logged(&site, "packet denied").len();
    assert!(
        lines <= services.len() + 100 * (start.elapsed().as_secs() as usize + 2),
        "{lines} lines"
    );
}

#[test]
fn nothing_is_logged_unless_asked_for() {
    let site = Site::start([&guarded("web", 1)], &[]);
    let table = site.netns().nft(&format!("list table {}", ruleset::TABLE));
    assert!(table.contains("default/web"), "{table}");
    // That one tells BPF of conntrack zones.
    let mut logging = table.lines().filter(|it| it.contains(" log "));
    assert!(logging.all(|it| it.contains("ct zone != 0")), "{table}");
}
