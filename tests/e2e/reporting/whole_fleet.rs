//! `status --fleet` and `flows --fleet`, through a real API server to real daemons.

use std::time::{Duration, Instant};

use rayon::prelude::*;
use serde_json::{Value, json};

use super::flows::Follower;
use super::{assert_has_row, run};
use crate::rig::kubelet::{daemon_pod, forward_ports};
use crate::rig::*;

fn trial() -> Service {
    let service = Service::new("web", 1).only(V4).load_balancer();
    let service = service.ranges(["192.0.2.0/24"]);
    (service.annotation("kube-sluice/source-ranges-action", "audit"))
        .annotation("kube-sluice/source-ranges-scope", "all")
}

fn start_api(lab: &Lab) -> ApiServer {
    let api = ApiServer::start(lab);
    api.install_crds();
    let metadata = json!({"name": "default", "namespace": "kube-system"});
    api.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    api.apply_all(trial().with_slices([lab.pod("a")]));
    api.apply(list("bad", &["203.0.113.0/24"]));
    api.apply(policy(
        "edge",
        json!({"deny": ["bad"], "sourceConnectionLimit": 100}),
    ));
    api
}

/// A Node with a daemon pod, whose kubelet is that of `host`.
fn add_node(api: &ApiServer, name: &str, host: &Node) {
    let addresses = json!([{"type": "InternalIP", "address": host.ip(V4)}]);
    api.apply(json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name},
        "status": {"addresses": addresses},
    }));
    api.apply(daemon_pod(name, "template"));
}

#[test]
fn the_fleet_says_which_nodes_have_ejected_a_backend() {
    let lab = Lab::two_nodes();
    let api = start_api(&lab);
    let (web, admin) = (Service::new("mortal", 7).only(V4), api.admin_flag());
    api.apply_all(web.with_slices([lab.pod("a"), lab.pod("b")]));
    let _kubelets = Vec::from_iter(lab.nodes.iter().map(|it| forward_ports(&api, it)));
    let _daemons = Vec::from_iter(
        lab.nodes
            .iter()
            .map(|it| it.sluice(&api).arg(&admin).start()),
    );
    api.apply_all(["node-1", "node-2"].map(|node| daemon_pod(node, "template")));
    lab.pod("b").netns.nft(
        "table inet closed { chain in { type filter hook input priority 0; tcp dport 8080 reject with tcp reset; }; }",
    );
    let _clients = ["a", "c"].map(|pod| lab.pod(pod).client().tcp(web.cluster_ip(V4)).stream());
    let row = format!(
        "{}:8080 refuses connections node-1, node-2",
        lab.pod("b").ip(V4)
    );
    eventually(&row, || {
        let (_, table) = run(
            &lab.outside,
            &["status", "--fleet", &admin, "default/mortal"],
        );
        super::has_row(&table, &row)
    });
}

#[test]
fn one_answer_adds_up_every_node_and_names_those_that_disagree_or_are_silent() {
    let lab = Lab::two_nodes();
    let api = start_api(&lab);
    let (web, admin) = (trial(), api.admin_flag());
    let mut kubelets = Vec::from_iter(lab.nodes.iter().map(|it| forward_ports(&api, it)));
    let launch = |index: usize| lab.nodes[index].sluice(&api).arg(&admin);
    let mut daemons = vec![launch(0).start(), launch(1).start()];
    api.apply_all(["node-1", "node-2"].map(|node| daemon_pod(node, "template")));
    let status = |more: &[&str]| {
        run(
            &lab.outside,
            &[&["status", "--fleet", &admin], more].concat(),
        )
    };

    let follower = Follower::start(&lab.outside, &["--fleet", &admin, "--from=203.0.113.7"]);
    for (node, times) in lab.nodes.iter().zip([1, 2]) {
        let door = node.port(V4, web.node_port());
        let denied = lab
            .client("203.0.113.7")
            .tcp(door)
            .patience(Duration::from_millis(20));
        (0..times).for_each(|_| assert_eq!(denied.once(), Outcome::Dropped));
        lab.client("198.51.100.7").tcp(door).pods(10 * times);
    }
    follower.wait_for(
        &["node", "verdict", "policy", "entry"],
        &["node-1", "node-2", "node-2"]
            .map(|it| format!("{it} denied edge 203.0.113.0/24"))
            .each_ref()
            .map(String::as_str),
    );
    eventually("the counts of both nodes", || {
        status(&["web"])
            .1
            .contains("on 2 of 2 nodes: 3 packets denied, 30 audited")
    });
    let (code, table) = status(&["default/web"]);
    assert_eq!(code, Some(0), "{table}");
    assert_has_row(&table, "default/web denied 3 203.0.113.7");
    assert_has_row(&table, "default/web audited 30 198.51.100.7");
    assert_has_row(&table, "node-2 2 20");

    let greedy = |node: &Node| lab.client("192.0.2.9").tcp(node.port(V4, web.node_port()));
    let open = [0, 0, 1].map(|node| greedy(&lab.nodes[node]).connect());
    let (_, table) = status(&["web"]);
    assert_has_row(&table, "default/web 3 0 192.0.2.9");
    assert!(table.contains("0 packets limited"), "{table}");
    drop(open);
    assert!(
        status(&["web", "--node=node-1"])
            .1
            .contains("1 of 1 nodes: 1 packets denied")
    );
    for (arguments, why) in [
        (&["nope"][..], "no node that answers knows it"),
        (&[], "name a Service"),
    ] {
        let (code, printed) = status(arguments);
        assert!(code == Some(2) && printed.contains(why), "{printed}");
    }

    // A third node answers as the first does, so the second is in the minority.
    add_node(&api, "node-3", lab.node());
    api.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-4"}}));
    let stale = Manifests::new();
    stale.apply(web.ranges(["198.51.100.0/24"]));
    daemons.pop();
    daemons.push(
        lab.nodes[1]
            .sluice(&stale)
            .arg("--source-range-mode=audit")
            .start(),
    );
    let concerns = || {
        let (code, report) = status(&["web", "-ojson"]);
        assert_eq!(code, Some(1), "{report}");
        let report: Value = serde_json::from_str(&report).unwrap();
        [0, 1, 2, 3].map(|node| report["nodes"][node]["concerns"].to_string())
    };
    let [first, second, third, fourth] = concerns();
    assert_eq!(
        [first, third, fourth],
        ["[]", "[]", r#"["it has no daemon pod"]"#]
    );
    for concern in [
        "mode is audit",
        "policies differ",
        "restricts the Service otherwise",
    ] {
        assert!(second.contains(concern), "{second}");
    }
    kubelets.pop();
    assert!(concerns()[1].contains("cannot forward a port"));
}

/// One daemon answers for all the nodes. `SLUICE_TEST_NODES` says how many there are.
#[test]
#[ignore = "takes minutes"]
fn thousands_of_nodes_give_one_short_answer() {
    let count: u64 = wait::setting("SLUICE_TEST_NODES", 5000);
    let lab = Lab::new();
    let api = start_api(&lab);
    let _kubelet = forward_ports(&api, lab.node());
    let launch = lab.node().sluice(&api).arg(api.admin_flag());
    let daemon = launch.arg("--node-cidrs=10.0.0.0/24").start();
    for host in 1..=250 {
        lab.client(format!("198.51.100.{host}"))
            .tcp(trial().lb(V4))
            .answer();
    }
    eventually_eq("the count", Some(250.0), || {
        daemon.metric("sluice_source_range_audited_packets_total")
    });
    api.apply(daemon_pod("node-1", "template"));
    let others = (2..=count).into_par_iter();
    others.for_each(|number| add_node(&api, &format!("node-{number}"), lab.node()));

    let began = Instant::now();
    let (code, table) = run(
        &lab.outside,
        &["status", "--fleet", "web", &api.admin_flag()],
    );
    println!("{count} nodes answered in {:?}", began.elapsed());
    assert_eq!(code, Some(0), "{table}");
    let summary = format!(
        "on {count} of {count} nodes: 0 packets denied, {} audited",
        250 * count
    );
    assert!(
        table.contains(&summary) && table.lines().count() < 300,
        "{table}"
    );
}
