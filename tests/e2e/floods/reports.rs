//! What `status` and `explain` say of limits, cookies and clients.

use serde_json::json;

use super::*;
use crate::policies::explain;
use crate::reporting::{assert_has_row, has_row, status_json, status_text};
use crate::rig::flood::FloodKind;

#[test]
fn status_names_the_busiest_clients_with_no_setting_and_marks_those_that_may_be_forged() {
    let (web, other) = (public("web", 1), public("other", 2));
    let site = Site::start([&web, &other], &[]);
    let (lab, pod) = (&site.lab, site.lab.pod("b"));
    let node_port = lab.node().port(V4, web.node_port());
    let probes = [
        (dial(lab, 1, web.lb(V4)), 5),
        (dial(lab, 1, node_port), 4),
        (lab.client("2001:db8:0:7::1").tcp(web.lb(V6)), 3),
        (lab.client("2001:db8:0:7::2").tcp(web.lb(V6)), 3),
        (pod.client().tcp(web.cluster_ip(V6)), 2),
        (dial(lab, 2, other.lb(V4)), 20),
    ];
    let connect = |(probe, count): (Probe, usize)| (0..count).map(move |_| probe.connect());
    let _open = Vec::from_iter(probes.into_iter().flat_map(connect));
    dial(lab, 3, web.lb(V4)).pods(20);
    let forger = lab.attacker(FloodKind::ForgedSyns, web.lb(V4));
    (1..=4).for_each(|port| forger.send_from(([100, 64, 0, 1], port).into()));

    let table = status_text(lab, &["web"]);
    let rows = table
        .lines()
        .skip_while(|it| !it.contains("TOP CLIENT"))
        .skip(1);
    let rows = rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" "));
    let expected = [
        "default/web 9 0 192.0.2.1",
        "default/web 6 0 2001:db8:0:7::/64",
        "default/web 4 4 100.64.0.1",
        &format!("default/web 2 0 {} (in the cluster)", pod.ip(V6)),
    ];
    assert_eq!(Vec::from_iter(rows), expected, "{table}");
    assert!(table.contains("Conntrack holds "), "{table}");
    assert_eq!(
        status_json(lab, &["web"])["services"][0]["topClients"][1],
        json!({"source": "2001:db8:0:7::/64", "connections": 6, "unconfirmed": 0, "inCluster": false})
    );
}

#[test]
fn status_and_explain_know_the_limits_and_the_cookies() {
    let web = public("web", 1)
        .annotation(CONNECTION_LIMIT, "2")
        .annotation(COOKIES, "on");
    let site = Site::start([&web], &[]);
    let lab = &site.lab;
    site.files.apply(list("probes", &["192.0.2.2"]));
    site.files.apply(policy(
        "public",
        json!({"sourceRateLimit": 50, "except": ["probes"]}),
    ));
    let ask = |source: &str, link| explain(lab, lab::ip(source), link, &web.lb(V4).to_string());
    let limits = |source: &str, link| {
        let answer = ask(source, link);
        Vec::from_iter(
            answer["limits"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["value"].clone()),
        )
    };
    eventually_eq("both limits", vec![json!(50), json!(2)], || {
        limits("192.0.2.1", "eth0")
    });
    assert_eq!(limits("192.0.2.2", "eth0"), [2]);
    let pod = lab.pod("b").ip(V4).to_string();
    assert_eq!(limits(&pod, "pod-b"), [2]);
    assert_eq!(ask("192.0.2.1", "eth0")["synCookie"], true);
    assert_eq!(ask(&pod, "pod-b")["synCookie"], false);

    let client = dial(lab, 1, web.lb(V4));
    let _open = [client.connect(), client.connect()];
    assert_eq!(client.once(), Outcome::Refused);
    eventually("the counts", || {
        let table = status_text(lab, &[]);
        has_row(&table, "default/web 3 2 - SYN cookies, by its annotation")
    });
    let table = status_text(lab, &[]);
    assert_has_row(&table, "public 50 -");
    assert_has_row(
        &table,
        "default/web 1 0 50 new connections a second, by policy public, except probes; \
         2 open connections, by the Service",
    );
    let report = status_json(lab, &["web"]);
    assert_eq!(
        report["services"][0]["floodCounts"]["limited"]["connections"],
        1
    );
}
