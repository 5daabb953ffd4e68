//! Which of a Service's frontends a restriction guards, and whom a policy does not judge.

use super::*;
use crate::ingress::Kind;

const ALL_BUT_THE_ATTACKER: &[u8] = &[OFFICE, COMPANY, STRANGER];

#[track_caller]
fn wait_for_doors(lab: &Lab, service: &Service, front: &[u8], others: &[u8]) {
    wait_for_admitted(lab, |family| service.lb(family), front);
    wait_for_admitted(lab, |family| service.external_ip(family), others);
    wait_for_admitted(
        lab,
        |family| lab.node().port(family, service.node_port()),
        others,
    );
    wait_for_admitted(lab, |family| service.cluster_ip(family), others);
}

#[test]
fn policies_and_deny_annotations_guard_every_door_unless_they_name_a_scope() {
    let service = |name, number| labelled(balancer(name, number).with_external_ips(), name);
    let cases: [(Service, &[u8]); 5] = [
        (service("policy", 1), ALL_BUT_THE_ATTACKER),
        (service("narrow", 2), &EVERYONE),
        (
            service("lists", 3).annotation(DENY_LISTS, "feed"),
            ALL_BUT_THE_ATTACKER,
        ),
        (
            service("ranges", 4).annotation(
                "kube-sluice/deny-source-ranges",
                "192.0.2.66/32,2001:db8::42/128",
            ),
            ALL_BUT_THE_ATTACKER,
        ),
        (
            (service("chosen", 5).annotation(DENY_LISTS, "feed"))
                .annotation("kube-sluice/source-ranges-scope", "load-balancer"),
            &EVERYONE,
        ),
    ];
    let lab = Lab::new();
    let files = manifests(&lab, cases.iter().map(|case| &case.0));
    files.apply_all([
        policy("policy", selecting("policy", json!({"deny": ["feed"]}))),
        policy(
            "narrow",
            selecting(
                "narrow",
                json!({"deny": ["feed"], "scope": "load-balancer"}),
            ),
        ),
    ]);
    let _daemon = lab.node().sluice(&files).start();
    for (service, others) in &cases {
        wait_for_doors(&lab, service, ALL_BUT_THE_ATTACKER, others);
    }
    let over_udp = |host| {
        lab.client(V4.documentation_ip(host))
            .udp(cases[0].0.cluster_ip(V4))
    };
    assert_eq!(over_udp(OFFICE).answer().pod, "a");
    assert_eq!(over_udp(ATTACKER).once(), Outcome::Dropped);
}

#[test]
fn a_pod_keeps_every_cluster_ip_though_no_pod_range_is_known_and_health_checks_stay_open() {
    let web = balancer("web", 1)
        .external_local()
        .spec(json!({"healthCheckNodePort": 32100}));
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    files.delete(lab.node().object());
    files.apply(policy("office", json!({"allow": ["office"]})));
    let _daemon = lab.node().sluice(&files).without("--cluster-cidr").start();
    for family in Family::BOTH {
        for client in [lab.pod("b").client(), lab.node().client()] {
            assert_eq!(client.tcp(web.cluster_ip(family)).answer().pod, "a");
        }
        assert!(!is_admitted(lab.outsider().tcp(web.cluster_ip(family))));
        lab.outsider().tcp(lab.node().port(family, 32100)).connect();
    }
}

#[test]
fn a_connection_to_a_cluster_ip_is_cut_only_if_it_comes_from_outside() {
    let web = Service::new("web", 1);
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    files.delete(lab.node().object());
    let _daemon = lab.node().sluice(&files).without("--cluster-cidr").start();
    let [kept, cut] =
        [lab.pod("b").client(), lab.outsider()].map(|it| it.tcp(web.cluster_ip(V4)).connect());
    assert_eq!(cut.ask().pod(), Some("a"));
    files.apply(policy("office", json!({"allow": ["office"]})));
    eventually("the connection to stop", || cut.ask().pod().is_none());
    assert_eq!(kept.ask().pod(), Some("a"));
}

#[test]
fn a_policy_does_not_judge_its_exceptions_but_others_do() {
    let excepted = labelled(balancer("excepted", 1).with_external_ips(), "excepted");
    let own =
        labelled(balancer("own", 2).with_external_ips(), "excepted").annotation(DENY_LISTS, "feed");
    let lab = Lab::new();
    let files = manifests(&lab, [&excepted, &own]);
    let mut spec = selecting("excepted", json!({"deny": ["company"]}));
    files.apply(list("probes", &["10.0.0.0/24", "fd00::/64"]));
    files.apply(policy(
        "edge",
        selecting("excepted", json!({"deny": ["company", "probes"]})),
    ));
    let daemon = lab.node().sluice(&files).start();
    wait_for_doors(&lab, &excepted, &[STRANGER], &[STRANGER]);
    daemon.wait_for_log("refuses the nodes' own network");
    let health_probe = lab
        .outsider()
        .tcp(lab.node().port(V4, excepted.node_port()));
    assert!(!is_admitted(health_probe.clone()));

    spec["deny"] = json!(["company", "probes"]);
    spec["except"] = json!(["office", "probes"]);
    files.apply(policy("edge", spec));
    health_probe.wait_for_pod("a");
    let passing = [OFFICE, ATTACKER, STRANGER];
    wait_for_doors(&lab, &excepted, &passing, &passing);
    wait_for_doors(&lab, &own, &[OFFICE, STRANGER], &[OFFICE, STRANGER]);
    let answer = explain(
        &lab,
        V4.documentation_ip(OFFICE),
        "eth0",
        &excepted.lb(V4).to_string(),
    );
    let ground = &answer["sourceRanges"]["enforced"];
    assert_eq!(
        json!([ground["reason"], ground["policy"], ground["lists"]]),
        json!(["excepted", "edge", ["office"]])
    );
}

#[test]
fn an_external_ip_on_the_port_of_anothers_guarded_node_port_has_one_fate() {
    let lab = Lab::new();
    let guarded = balancer("guarded", 1).annotation(DENY_LISTS, "feed");
    let shared = lab.node().port(V4, guarded.node_port());
    let open = (Service::new("open", 2).ports(&[(Protocol::Tcp, shared.port())]))
        .spec(json!({"externalIPs": [shared.ip()]}));
    let files = manifests(&lab, [&guarded]);
    files.apply_all(open.with_slices([lab.pod("b")]));
    let attacker = |family: Family| {
        lab.client(family.documentation_ip(ATTACKER))
            .tcp(lab.node().port(family, shared.port()))
    };
    for kind in Kind::all() {
        let daemon = lab.node().sluice(&files).arg(kind.flag()).start();
        let hooked = format!(
            "sluice_interface_early_drop{{interface=\"eth0\",kind=\"{}\"}}",
            kind.name()
        );
        eventually_eq("the early drop", Some(1.0), || daemon.metric(&hooked));
        assert!(!is_admitted(attacker(V6)), "{kind:?}");
        assert_eq!(attacker(V4).pods(20), ["b"], "{kind:?}");
        let answer = explain(
            &lab,
            V4.documentation_ip(ATTACKER),
            "eth0",
            &shared.to_string(),
        );
        assert_eq!(
            json!([answer["verdict"], answer["frontend"]["service"]]),
            json!(["forward", "default/open"])
        );
    }
}
