//! `kube-sluice status`, and the route behind it.

use std::net::TcpListener;
use std::time::Duration;

use serde_json::{Value, json};

use crate::reporting::{STATUS_PORT, assert_has_row, run};
use crate::rig::daemon::{HEALTH_PORT, METRICS_PORT};
use crate::rig::*;

fn status(netns: &Netns, args: &[&str]) -> (Option<i32>, String) {
    run(netns, &[&["status"], args].concat())
}

#[test]
fn status_shows_frontends_backends_ranges_denials_and_problems() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    let web = Service::new("web", 1).only(V4).load_balancer().ranges([
        "192.0.2.0/25",
        "192.0.2.128/25",
        "10.1.0.0/16",
        "10.3.0.0/16",
        "\x1b[2Jx",
    ]);
    files.apply(&web);
    files.apply_all(web.slices([lab.pod("a")]));
    files.apply(Service::new("db", 2).namespace("shop"));
    let daemon = node.sluice(&files).start();
    let stranger = lab.client("198.51.100.7").udp(web.lb(V4));
    let stranger = stranger.patience(Duration::from_millis(20));
    assert_eq!(stranger.once(), Outcome::Dropped);

    let report = |args: &[&str]| -> Value {
        let (_, printed) = status(&node.netns, &[args, &["-o", "json"]].concat());
        serde_json::from_str(&printed).expect(&printed)
    };
    eventually("the denial to be counted", || {
        report(&["web"])["services"][0]["denied"]["packets"] == 1
    });
    let all = report(&[]);
    assert_eq!(
        (&all["node"], &all["waitingFor"]),
        (&json!("node-1"), &json!([]))
    );
    let owned = daemon.metric("sluice_tables_owned") == Some(1.0);
    assert_eq!(all["tables"], json!({"format": 2, "owned": owned}));
    assert!(all["lastSync"]["time"].is_string());
    let ranges = json!(["10.1.0.0/16", "10.3.0.0/16", "192.0.2.0/24"]);
    assert_eq!(all["services"][0]["admittedRanges"], ranges);
    assert_eq!(
        report(&["-n", "shop"])["services"],
        json!([all["services"][1]])
    );

    let (code, table) = status(&node.netns, &[]);
    assert_eq!(code, Some(0));
    let (lb, backend) = (web.lb(V4), lab.pod("a").ip(V4));
    assert_has_row(
        &table,
        &format!("default/web {lb}/TCP LoadBalancerIP yes {backend}:8080"),
    );
    assert_has_row(
        &table,
        "default/web 1 0 10.1.0.0/16, 10.3.0.0/16 and 1 more",
    );
    let early_drop = all["interfaces"][0]["earlyDrop"].as_str().unwrap();
    assert!(all["interfaces"][0]["hooked"] == true && early_drop != "none");
    assert_has_row(&table, &format!("eth0 {early_drop} off"));
    let problem = r#"error: default/web: spec.loadBalancerSourceRanges[4]: "\u{1b}[2Jx""#;
    assert!(
        table.contains(problem) && !table.contains('\x1b'),
        "{table}"
    );

    let (_, one) = status(&node.netns, &["default/web"]);
    assert_has_row(
        &one,
        "default/web 1 0 10.1.0.0/16, 10.3.0.0/16, 192.0.2.0/24",
    );
    assert!(!one.contains("shop/db"));
    assert_eq!(status(&node.netns, &["shop/web"]).0, Some(2));
}

#[test]
fn only_the_node_itself_may_ask_wherever_metrics_are_bound() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    let (code, printed) = status(&node.netns, &[]);
    assert_eq!(code, Some(2));
    assert!(
        printed.contains("no daemon listens on 127.0.0.1:10266;"),
        "{printed}"
    );

    let [v4, v6] = Family::BOTH.map(|family| node.port(family, METRICS_PORT));
    let anywhere = ([0, 0, 0, 0], METRICS_PORT).into();
    for (bound, reached) in [(anywhere, v6), (anywhere, v4), (v4, v4), (v6, v6)] {
        let flag = format!("--metrics-bind-address={bound}");
        let _daemon = node.sluice(&files).arg(&flag).start();
        for peer in [&lab.outside, &lab.pod("a").netns] {
            assert_eq!(peer.http_get(reached, "/metrics").unwrap().status, 200);
            for path in ["/status", "/explain"] {
                assert_eq!(peer.http_get(reached, path).unwrap().status, 403);
            }
        }
        let (code, printed) = status(&node.netns, &[&flag]);
        assert_eq!(code, Some(0), "{bound}: {printed}");
    }
}

#[test]
fn the_status_port_answers_while_another_proxy_holds_the_other_two() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    files.apply(Service::new("web", 1));
    let hold = |port| {
        node.netns
            .run(|| TcpListener::bind(("0.0.0.0", port)).unwrap())
    };
    let _held = [HEALTH_PORT, METRICS_PORT].map(hold);
    let daemon = node.sluice(&files).spawn();
    eventually_eq("readiness", 200, || {
        daemon.get(STATUS_PORT, "/readyz").status
    });
    assert_eq!(daemon.get(STATUS_PORT, "/livez").status, 200);
    assert_eq!(daemon.get(STATUS_PORT, "/status?summary=maybe").status, 400);
    let (code, printed) = status(&node.netns, &["web"]);
    assert_eq!(code, Some(0), "{printed}");
    assert!(printed.contains("default/web"), "{printed}");
}
