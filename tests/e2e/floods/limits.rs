//! Whom a limit binds, and how tightly.

use std::time::Instant;

use serde_json::json;

use super::*;
use crate::policies::unreadable;
use crate::rig::flood::{FloodKind, flooder};

const SCOPE: &str = "kube-sluice/source-ranges-scope";

/// Opens connections until `most` are open or one is dropped.
fn hold(probe: &Probe, most: usize) -> Vec<Connection> {
    (0..most).map_while(|_| try_to_connect(probe)).collect()
}

fn limited(site: &Site, limit: &str) -> f64 {
    metric(
        site,
        "source_limited_packets_total",
        &format!(",limit=\"{limit}\""),
    )
}

#[test]
fn a_rate_limit_allows_a_burst_of_twice_its_value_and_then_its_rate() {
    let web = public("web", 1).annotation(RATE_LIMIT, "10");
    let other = public("other", 2).annotation(RATE_LIMIT, "10");
    let site = Site::start([&web, &other], &[LOGGED]);
    for family in Family::BOTH {
        let greedy = dial(&site.lab, 1, web.lb(family));
        let began = Instant::now();
        let first = hold(&greedy, 200);
        assert!(first.len() >= 20);
        let mut admitted = first.len();
        while admitted < first.len() + 10 {
            admitted += usize::from(try_to_connect(&greedy).is_some());
            assert!(began.elapsed() < wait::deadline());
        }
        assert!(admitted as f64 <= 21.0 + 10.0 * began.elapsed().as_secs_f64());
        assert_eq!(hold(&dial(&site.lab, 2, web.lb(family)), 20).len(), 20);
        assert_eq!(hold(&dial(&site.lab, 1, other.lb(family)), 20).len(), 20);
        assert_still_open(&first);
    }
    eventually("the count", || limited(&site, "rate") >= 2.0);
    assert_eq!(limited(&site, "connections"), 0.0);
    assert_eq!(site.metric("denied_packets_total", "web"), 0.0);
    let line = site.daemon.wait_for_log("packet limited");
    for part in ["default/web", "source=192.0.2.1", "limit=\"rate\""] {
        assert!(line.contains(part), "{line}");
    }
}

#[test]
fn a_connection_limit_counts_a_source_at_every_door_and_frees_what_it_closes() {
    let web = public("web", 1)
        .with_external_ips()
        .annotation(CONNECTION_LIMIT, "12");
    let site = Site::start([&web], &[]);
    let (lab, node) = (&site.lab, site.lab.node());
    for family in Family::BOTH {
        let node_port = node.port(family, web.node_port());
        let doors = [
            web.lb(family),
            web.external_ip(family),
            web.cluster_ip(family),
            node_port,
        ];
        let mut open = Vec::from_iter(doors.iter().flat_map(|&it| hold(&dial(lab, 1, it), 3)));
        assert_eq!(open.len(), 12);
        for door in doors {
            assert!(try_to_connect(&dial(lab, 1, door)).is_none(), "{door}");
        }
        assert_eq!(hold(&dial(lab, 2, web.lb(family)), 20).len(), 12);
        let pod = lab.pod("b").client();
        assert_eq!(hold(&pod.tcp(web.cluster_ip(family)), 20).len(), 20);
        assert_still_open(&open);

        open.truncate(7);
        eventually_eq("room for five more", 12, || {
            open.extend(hold(&dial(lab, 1, node_port), 20));
            open.len()
        });
    }
    let _all_of_its_network = hold(&lab.client("2001:db8:0:9::1").tcp(web.lb(V6)), 12);
    assert!(try_to_connect(&lab.client("2001:db8:0:9:ffff::2").tcp(web.lb(V6))).is_none());
    eventually("the count", || limited(&site, "connections") >= 11.0);
}

#[test]
fn no_burst_of_any_kind_passes_a_connection_limit_by_more_than_a_tenth() {
    let limits = [(1, 50), (2, 1200)];
    let service = |(number, limit): (u32, usize)| {
        public(&format!("web-{number}"), number)
            .annotation(CONNECTION_LIMIT, &limit.to_string())
            .annotation(COOKIES, "off")
    };
    let site = Site::start(&limits.map(service), &[]);
    site.netns()
        .sysctl("netfilter/nf_conntrack_udp_timeout", "600");
    for (host, kind) in (0..).zip(FloodKind::ALL) {
        for (number, limit) in limits {
            let (target, source) = (service((number, limit)).lb(V4), flooder(V4, host));
            let attacker = site.lab.attacker(kind, target);
            for port in 0..limit * 3 / 2 {
                attacker.send_from(SocketAddr::new(source, 2000 * number as u16 + port as u16));
            }
            let (source, target) = (source.to_string(), target.ip().to_string());
            let arguments = ["-L", "-s", &source, "-d", &target];
            let entries = site
                .netns()
                .exec("conntrack", &arguments, "")
                .lines()
                .count();
            assert!(
                (limit..=limit + limit / 10).contains(&entries),
                "{}: {entries} of {limit}",
                kind.in_words()
            );
            site.netns().exec("conntrack", &["-F"], "");
        }
    }
}

#[test]
fn the_strictest_limit_wins_and_a_policys_spares_the_cluster_and_its_exceptions() {
    let limit = |name, number, value| public(name, number).annotation(CONNECTION_LIMIT, value);
    let (web, lax, strict) = (
        public("web", 1),
        limit("lax", 2, "9"),
        limit("strict", 3, "2"),
    );
    let invalid = limit("invalid", 4, "many")
        .annotation("kube-sluice/source-ranges-action", "audit")
        .annotation(SCOPE, "load-balancer");
    let site = Site::start_in(Lab::two_nodes(), [&web, &lax, &strict, &invalid], &[]);
    let lab = &site.lab;
    site.files.apply_all(lab.nodes.iter().map(Node::object));
    site.files.apply_all([
        list("probes", &["192.0.2.2", "2001:db8:0:2::/64"]),
        policy(
            "public",
            json!({"sourceConnectionLimit": 4, "except": ["probes"]}),
        ),
        policy("wider", json!({"sourceConnectionLimit": 6})),
    ]);
    lab.settle(&site.files);
    for family in Family::BOTH {
        let held = |probe: Probe| hold(&probe, 12).len();
        for (service, expected) in [(&web, [4, 6, 12]), (&lax, [4, 6, 9]), (&strict, [2; 3])] {
            let target = service.lb(family);
            let neighbour = lab.nodes[1]
                .client()
                .tcp(lab.node().port(family, service.node_port()));
            let clients = [dial(lab, 1, target), dial(lab, 2, target), neighbour];
            assert_eq!(clients.map(held), expected, "{target}");
        }
        assert_eq!(held(lab.pod("b").client().tcp(web.lb(family))), 12);
        assert_eq!(
            held(dial(lab, 1, lab.node().port(family, invalid.node_port()))),
            4
        );
    }
    let lapse = r#"sluice_source_range_not_enforced{service="invalid",reason="invalid_limit"}"#;
    assert_eq!(site.daemon.metric(lapse), Some(1.0));

    site.files.apply(list("probes", &["192.0.2.3"]));
    eventually_eq("the edited exception", 6, || {
        hold(&dial(lab, 3, web.lb(V4)), 12).len()
    });
}

#[test]
fn a_scope_narrows_a_limit_and_an_audit_only_counts() {
    let web = public("web", 1).annotation(CONNECTION_LIMIT, "3");
    let site = Site::start([&web.clone().annotation(SCOPE, "load-balancer")], &[LOGGED]);
    let node_port = site.lab.node().port(V4, web.node_port());
    let held = |number, door| hold(&dial(&site.lab, number, door), 8).len();
    assert_eq!([held(1, web.lb(V4)), held(2, node_port)], [3, 8]);

    site.edit(
        &web.clone()
            .annotation("kube-sluice/source-ranges-action", "audit"),
    );
    eventually("the audit", || held(3, web.lb(V4)) == 8);
    eventually("the count", || {
        metric(&site, "source_limit_audited_packets_total", "") >= 5.0
    });
    // Lines for the packets that were still limited can have used up the Service's share of the log.
    eventually("the audit's line", || {
        held(3, web.lb(V4));
        site.daemon.log().contains("packet over an audited limit")
    });

    site.edit(&public("web", 1));
    eventually("the limiter to go", || {
        !site.netns().nft_names("chains").contains("limiter-")
    });
}

#[test]
fn with_cookies_a_limit_counts_only_proven_clients_and_resets_the_rest() {
    let web = public("web", 1)
        .annotation(CONNECTION_LIMIT, "3")
        .annotation(RATE_LIMIT, "20");
    let site = Site::start([&web.clone().annotation(COOKIES, "on")], &[]);
    let forger = site.lab.attacker(FloodKind::ForgedSyns, web.lb(V4));
    for port in 2000..2100 {
        forger.send_from(SocketAddr::new(lab::ip(&source(V4, 1)), port));
    }
    let victim = dial(&site.lab, 1, web.lb(V4));
    let open = [(); 3].map(|()| victim.connect());
    assert_still_open(&open);
    assert_eq!(victim.once(), Outcome::Refused);
}

#[test]
fn a_policys_limit_outlives_a_restart_that_cannot_read_policies() {
    let lab = Lab::new();
    let api = ApiServer::start(&lab);
    api.install_crds();
    unreadable::grant(&api, &[]);
    let web = public("web", 1);
    api.apply_all(web.with_slices([lab.pod("a")]));
    api.apply(list("probes", &["192.0.2.2"]));
    let spec = json!({"sourceConnectionLimit": 3, "sourceRateLimit": 500, "except": ["probes"]});
    api.apply(policy("public", spec));
    let mut daemon = unreadable::launch(&lab, &api, "admin").start();
    let open = hold(&dial(&lab, 1, web.lb(V4)), 8);
    assert_eq!(open.len(), 3);

    daemon.kill();
    let _daemon = unreadable::launch(&lab, &api, "limited").start();
    let held = |number| hold(&dial(&lab, number, web.lb(V4)), 8).len();
    assert_eq!([1, 2, 3].map(held), [0, 8, 3]);

    let path = "/apis/kube-sluice.dev/v1alpha1/sourcerangepolicies";
    for value in [0, 100_001] {
        let invalid = policy("invalid", json!({"sourceRateLimit": value}));
        assert_eq!(api.request("POST", path, &invalid).0, 422);
    }
}
