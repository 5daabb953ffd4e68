//! Warning Events on Services, under kube-proxy's own RBAC role.

use serde_json::{Value, json};

use crate::api::relay::{Relay, Trick};
use crate::rig::api_server::{asset, path_of};
use crate::rig::*;

pub fn events_on(api: &ApiServer, name: &str) -> Vec<Value> {
    let path =
        format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{name}");
    let mut events = api.get(&path)["items"].as_array().unwrap().clone();
    events.retain(|event| event["source"]["component"] == "kube-sluice");
    events
}

/// Dual-stack with IPv4 ranges alone, which closes IPv6.
fn half_closed(name: &str, number: u32) -> Service {
    Service::new(name, number)
        .load_balancer()
        .ranges(["192.0.2.0/24"])
}

#[test]
fn faults_reach_their_services_as_events() {
    let lab = Lab::two_nodes();
    let api = ApiServer::start(&lab);
    one_fault_gives_one_event_across_nodes_and_restarts(&lab, &api);
    bad_entries_are_quoted_and_capped(&lab, &api);
    a_standing_problem_is_renewed_by_the_node_that_raised_it(&lab, &api);
    a_crowd_of_faults_does_not_keep_another_waiting(&lab, &api);
    a_refusal_is_named_and_holds_nothing_up(&lab, &api);
    lists_and_policies_get_events_too(&lab, &api);
}

fn one_fault_gives_one_event_across_nodes_and_restarts(lab: &Lab, api: &ApiServer) {
    let relay = Relay::start(api);
    let mut daemons: Vec<_> = lab
        .nodes
        .iter()
        .map(|node| relay.sluice(node, api).start())
        .collect();
    let web = half_closed("web", 1);
    api.apply(&web);
    let asked = || relay.requests(&["PATCH", "/events/web."]).len();
    eventually_eq("both nodes to ask", 2, asked);
    eventually_eq("the Event", 1, || events_on(api, "web").len());
    let event = events_on(api, "web").remove(0);
    assert_eq!(event["type"], "Warning");
    assert_eq!(event["reason"], "SourceRangesClosed");
    assert_eq!(
        event["involvedObject"]["uid"],
        api.get(&path_of(&web.json()))["metadata"]["uid"]
    );
    let message = event["message"].as_str().unwrap();
    assert!(
        message.contains("spec.loadBalancerSourceRanges") && message.contains("IPv6"),
        "{message}"
    );

    // Later syncs ask nothing, and a restart asks once and writes nothing.
    api.apply_all(web.slices([lab.pod("a")]));
    lab.settle(api);
    let creates = relay.requests(&["POST"]).len();
    daemons[0].restart();
    eventually_eq("the restarted node to ask", 3, asked);
    api.apply(half_closed("next", 2));
    eventually_eq("the next Event", 1, || events_on(api, "next").len());
    assert_eq!(events_on(api, "web"), [event]);
    assert_eq!(asked(), 3);
    assert!(relay.requests(&["POST"]).len() <= creates + 2);
    api.delete(&web);
    api.delete(half_closed("next", 2));
}

fn bad_entries_are_quoted_and_capped(lab: &Lab, api: &ApiServer) {
    let relay = Relay::start(api);
    // A passing fault of the server loses no Event.
    relay.once(&["POST"], Trick::Answer(500, "etcd is unwell"));
    let _daemon = relay.sluice(lab.node(), api).start();
    let denying = |name, number, list: &str| {
        let service = Service::new(name, number).only(V4).load_balancer();
        service
            .ranges([" 192.0.2.0/24 "])
            .annotation("kube-sluice/deny-source-ranges", list)
    };
    api.apply(denying("typo", 3, "192.0.2.8/32,ten\u{1b}[2J"));
    let many: Vec<_> = (0..50).map(|index| format!("bad-{index}")).collect();
    api.apply(denying("many", 4, &many.join(",")));

    eventually("the entry to be quoted", || {
        events_on(api, "typo").iter().any(|event| {
            let message = event["message"].as_str().unwrap();
            message.contains(r#""ten\u{1b}[2J""#)
                && message.contains("kube-sluice/deny-source-ranges")
        })
    });
    eventually_eq("the capped Events", 8, || events_on(api, "many").len());
    let says_more = |event: &Value| event["message"].as_str().unwrap().contains("more;");
    assert!(events_on(api, "many").iter().any(says_more));
    let reasons: Vec<_> = events_on(api, "typo")
        .iter()
        .map(|e| e["reason"].clone())
        .collect();
    assert!(
        !reasons.contains(&json!("NonCanonicalSpelling")),
        "{reasons:?}"
    );
    api.delete(denying("typo", 3, ""));
    api.delete(denying("many", 4, ""));
}

fn a_standing_problem_is_renewed_by_the_node_that_raised_it(lab: &Lab, api: &ApiServer) {
    let old = half_closed("old", 6);
    api.apply(&old);
    let first = lab.nodes[0].sluice(api).start();
    eventually_eq("the Event", 1, || events_on(api, "old").len());
    drop(first);

    // Renewal is due 30 minutes after the last write, which is now a few seconds away.
    let written = jiff::Timestamp::now() - jiff::SignedDuration::from_secs(30 * 60 - 4);
    let name = events_on(api, "old")[0]["metadata"]["name"].take();
    let path = format!(
        "/api/v1/namespaces/default/events/{}",
        name.as_str().unwrap()
    );
    let aged = json!({"lastTimestamp": format!("{written:.0}")});
    assert_eq!(api.request("PATCH", &path, &aged).0, 200);
    let _first = lab.nodes[0].sluice(api).start();
    eventually_eq("the renewal", json!(2), || api.get(&path)["count"].take());
    let renewed = api.get(&path);
    assert_ne!(renewed["lastTimestamp"], aged["lastTimestamp"]);

    // Another node finds it fresh, and leaves it alone.
    let relay = Relay::start(api);
    let _second = relay.sluice(&lab.nodes[1], api).start();
    eventually_eq("a look at it", 1, || {
        relay.requests(&["PATCH", "/events/old."]).len()
    });
    api.apply(half_closed("after", 7));
    eventually("the node to go on", || {
        !relay.requests(&["PATCH", "/events/after."]).is_empty()
    });
    assert_eq!(api.get(&path), renewed);
    api.delete(&old);
    api.delete(half_closed("after", 7));
}

fn a_crowd_of_faults_does_not_keep_another_waiting(lab: &Lab, api: &ApiServer) {
    // Sent in turn, their Events would take longer than this test waits.
    let crowd = Vec::from_iter((100..160).map(|number| {
        let entries = Vec::from_iter((0..8).map(|entry| format!("bad-{entry}"))).join(",");
        let service = Service::new(&format!("s{number}"), number)
            .namespace("noisy")
            .only(V4);
        service
            .load_balancer()
            .annotation("kube-sluice/deny-source-ranges", &entries)
    }));
    api.apply(half_closed("early", 8));
    api.apply_all(&crowd);
    let _daemon = lab.node().sluice(api).start();
    api.apply(half_closed("late", 9));
    for name in ["early", "late"] {
        eventually_eq(name, 1, || events_on(api, name).len());
    }
    let sent = api.get("/api/v1/namespaces/noisy/events")["items"].take();
    assert!(sent.as_array().unwrap().len() < crowd.len());
    let others = [half_closed("early", 8), half_closed("late", 9)];
    crowd
        .iter()
        .chain(&others)
        .for_each(|service| api.delete(service));
}

fn a_refusal_is_named_and_holds_nothing_up(lab: &Lab, api: &ApiServer) {
    let read = json!({"apiGroups": ["*"], "verbs": ["list", "watch"], "resources": ["*"]});
    api.grant("limited", json!([read]));
    let kubeconfig = format!("--kubeconfig={}", api.kubeconfig("limited").display());
    let daemon = lab.node().sluice(api).arg(kubeconfig).start();
    api.apply(half_closed("quiet", 5));
    daemon.wait_for_log("grant the verb `create` on `events`");
    lab.settle(api);

    let create = json!({"apiGroups": [""], "verbs": ["create"], "resources": ["events"]});
    api.grant("limited", json!([read, create]));
    eventually_eq("the Event", 1, || events_on(api, "quiet").len());
}

fn lists_and_policies_get_events_too(lab: &Lab, api: &ApiServer) {
    let admin = api.admin_flag();
    let crds = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/crds");
    let wait = ["wait", "--for=condition=Established", "crd", "--all"];
    for words in [&["apply", "-k", crds][..], &wait] {
        let mut kubectl = lab.outside.command(asset("kubectl"));
        kubectl.args(words).args([&admin, "--cache-dir="]);
        let output = kubectl.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    api.apply(list("office", &["192.0.2.0/24", "192.0.2.0/33"]));
    api.apply(policy("threats", json!({"deny": ["absent"]})));
    let _daemon = lab.node().sluice(api).arg(admin).start();
    for (name, kind, reason) in [
        ("office", "SourceRangeList", "InvalidSourceRange"),
        ("threats", "SourceRangePolicy", "MissingList"),
    ] {
        eventually_eq(name, 1, || events_on(api, name).len());
        let event = events_on(api, name).remove(0);
        assert_eq!(
            [&event["involvedObject"]["kind"], &event["reason"]],
            [kind, reason]
        );
        assert!(event["involvedObject"]["uid"].is_string());
    }
}
