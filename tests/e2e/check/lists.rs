//! Lists, policies, and the annotations that name lists or steer balancing.

use serde_json::json;

use super::cases::balancer;
use super::{expect_marked, findings};
use crate::rig::{list, policy};

#[test]
fn faults_in_lists_and_policies_are_found_with_their_lines() {
    expect_marked(
        &[],
        r#"
apiVersion: kube-sluice.dev/v1alpha1
kind: SourceRangeList
metadata: {name: office}
spec:
  ranges:
  - 192.0.2.7
  - 192.0.2.300                         #= InvalidSourceRange spec.ranges[1]
  - 198.51.100.0/2                      #= SourceRangeTooWide spec.ranges[2]
---
apiVersion: kube-sluice.dev/v1alpha1
kind: SourceRangeList
metadata: {name: feed}
spec:
  parts:
  - feed.gone                           #= MissingList spec.parts[0]
---
apiVersion: kube-sluice.dev/v1alpha1
kind: SourceRangePolicy
metadata: {name: edge}
spec:
  deny:
  - feed
  - fead                                #= MissingList spec.deny[1]
  defaultallow: [office]                #= InvalidField spec.defaultallow
"#,
    );
}

#[test]
fn the_annotations_for_lists_and_balancing_are_judged() {
    expect_marked(
        &[],
        r#"
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    kube-sluice/load-balancing: ring    #= InvalidAnnotation metadata.annotations[kube-sluice/load-balancing]
    kube-sluice/allow-list: office      #= UnknownName metadata.annotations[kube-sluice/allow-list]
spec: {ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web
  labels: {kubernetes.io/service-name: web}
  annotations:
    kube-sluice/weight: '65536'         #= InvalidAnnotation metadata.annotations[kube-sluice/weight]
addressType: IPv4
"#,
    );
}

fn reasons_and_messages(objects: &[serde_json::Value]) -> Vec<String> {
    reasons_and_messages_under(&["--ignore=SourceRangesBypassed"], objects)
}

fn reasons_and_messages_under(flags: &[&str], objects: &[serde_json::Value]) -> Vec<String> {
    let found = findings(flags, &json!(objects).to_string());
    let describe = |it: &serde_json::Value| {
        let [reason, message] = ["reason", "message"].map(|field| it[field].as_str().unwrap());
        format!("{reason}: {message}")
    };
    found.iter().map(describe).collect()
}

#[test]
fn a_list_is_missing_only_from_input_that_holds_lists() {
    let mut web = balancer("web");
    web["metadata"]["annotations"] = json!({"kube-sluice/allow-lists": "office"});
    let with = |more: &[_]| reasons_and_messages(&[std::slice::from_ref(&web), more].concat());
    assert_eq!(with(&[]), [""; 0]);
    assert_eq!(with(&[list("office", &["192.0.2.7"])]), [""; 0]);
    let found = with(&[list("vpn", &["192.0.2.7"])]);
    assert!(
        found.len() == 1 && found[0].starts_with("MissingList"),
        "{found:?}"
    );
}

#[test]
fn a_range_that_a_policy_refuses_names_the_policy_and_its_list() {
    let found = |spec, ranges: &[&str]| {
        reasons_and_messages(&[
            balancer("web"),
            list("listed", ranges),
            policy("edge", spec),
        ])
    };
    assert_eq!(
        found(
            json!({"deny": ["listed"]}),
            &["203.0.113.0/25", "203.0.113.128/25"]
        ),
        ["OverriddenByPolicy: admits nobody, because the policy edge denies listed"]
    );
    assert_eq!(
        found(json!({"allow": ["listed"]}), &["192.0.2.0/24"]),
        ["OverriddenByPolicy: admits nobody, because the policy edge allows only listed"]
    );
    for spec in [json!({"deny": ["listed"]}), json!({"allow": ["listed"]})] {
        assert_eq!(found(spec, &["203.0.113.64/26"]), [""; 0]);
    }
    let audit = json!({"deny": ["listed"], "action": "audit"});
    assert_eq!(found(audit, &["203.0.113.0/24"]), [""; 0]);
}

#[test]
fn a_short_prefix_is_told_apart_from_host_bits() {
    let found = |range: &str| {
        let mut web = balancer("web");
        web["spec"]["loadBalancerSourceRanges"] = json!(["192.0.2.0/32", range]);
        reasons_and_messages(&[web]).join("\n")
    };
    for (range, admitted) in [
        ("198.51.100.0/2", "192.0.0.0/2"),
        ("10.1.2.3/3", "0.0.0.0/3"),
        ("203.0.113.7/0", "0.0.0.0/0"),
        ("2001:db8:1::/4", "2000::/4"),
    ] {
        let found = found(range);
        let mut lines = found.lines();
        assert!(
            lines.any(|it| it.starts_with("SourceRangeTooWide") && it.contains(admitted)),
            "{found}"
        );
        assert!(!found.contains("NonCanonicalSpelling"), "{found}");
    }
    assert!(found("198.51.100.77/24").starts_with("NonCanonicalSpelling"));
    assert_eq!(found("10.0.0.0/8"), "");
}

#[test]
fn no_advice_is_given_to_remove_a_range_that_pods_or_nodes_may_need() {
    let found = |range: &str, more: &[serde_json::Value]| {
        let mut web = balancer("web");
        web["spec"]["loadBalancerSourceRanges"] = json!([range]);
        let policy = policy("edge", json!({"deny": ["private"], "except": ["none"]}));
        let objects = [
            web,
            list("private", &["10.0.0.0/8"]),
            list("none", &[]),
            policy,
        ];
        reasons_and_messages(&[&objects[..], more].concat()).len()
    };
    let node = [node("10.0.0.11")];
    assert_eq!(found("10.244.0.0/16", &[]), 0);
    assert_eq!(found("10.244.0.0/16", &node), 0);
    assert_eq!(found("10.0.0.0/24", &node), 0);
    assert_eq!(found("10.7.0.0/16", &node), 1);
}

fn node(address: &str) -> serde_json::Value {
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1"},
        "spec": {"podCIDR": "10.244.1.0/24"},
        "status": {"addresses": [{"type": "InternalIP", "address": address}]},
    })
}

#[test]
fn a_policy_is_warned_of_the_doors_that_it_leaves_open_and_of_the_nodes_network() {
    let found = |spec| {
        let mut web = balancer("web");
        web["spec"]["loadBalancerSourceRanges"] = json!([]);
        web["spec"]["externalIPs"] = json!(["198.18.0.1"]);
        let lists = [
            list("private", &["10.0.0.0/8"]),
            list("probes", &["10.0.0.0/24"]),
        ];
        reasons_and_messages_under(
            &[],
            &[&lists[..], &[web, node("10.0.0.11"), policy("edge", spec)]].concat(),
        )
        .join("\n")
    };
    let open = found(json!({"deny": ["private"], "scope": "load-balancer"}));
    for text in [
        "SourceRangesBypassed",
        "NodePorts",
        "external IPs (of default/web)",
        "cluster IPs",
    ] {
        assert!(open.contains(text), "{open}");
    }
    assert!(found(json!({"deny": ["private"]})).starts_with("RefusesNodeNetwork"));
    assert_eq!(
        found(json!({"deny": ["private"], "except": ["probes"]})),
        ""
    );
}

#[test]
fn what_would_break_a_file_for_the_daemon_is_an_error() {
    let mut cut_short = list("feed", &[]);
    cut_short["spec"] = json!({});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "Shop"}});
    for object in [cut_short, policy("edge", json!({})), namespace] {
        let found = findings(&[], &object.to_string());
        assert!(found.iter().any(|it| it["severity"] == "error"), "{object}");
    }
}

#[test]
fn a_selector_that_matches_nothing_is_a_warning_if_the_files_hold_what_it_selects_among() {
    let shop = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default", "labels": {"stage": "prod"}}});
    let mut web = balancer("web");
    web["metadata"]["labels"] = json!({"tier": "edge"});
    let both = [shop, web];
    let report = |field: &str, labels, objects: &[serde_json::Value]| {
        let policy = policy(
            "edge",
            json!({"deny": ["feed"], field: {"matchLabels": labels}}),
        );
        let input = json!([objects, &[policy]].concat()).to_string();
        let output = super::run(&["--strict", "--ignore=SourceRangesBypassed", "-"], &input);
        (
            output.status.success(),
            String::from_utf8(output.stdout).unwrap(),
        )
    };
    assert!(report("serviceSelector", json!({"tier": "edge"}), &both).0);
    assert!(report("namespaceSelector", json!({"stage": "prod"}), &both).0);
    for (field, words) in [
        ("serviceSelector", "matches no Service"),
        ("namespaceSelector", "matches no namespace"),
    ] {
        let (passed, text) = report(field, json!({"teir": "edge"}), &both);
        assert!(!passed && text.contains(words), "{text}");
        let (passed, text) = report(field, json!({"teir": "edge"}), &[]);
        assert!(
            passed && text.contains("may match something elsewhere"),
            "{text}"
        );
    }
}

#[test]
fn limits_that_are_invalid_or_cannot_do_their_job_are_named() {
    expect_marked(
        &[],
        r#"
apiVersion: kube-sluice.dev/v1alpha1
kind: SourceRangePolicy
metadata: {name: public}
spec: {sourceRateLimit: 20}
---
apiVersion: kube-sluice.dev/v1alpha1
kind: SourceRangePolicy
metadata: {name: slip}
spec:
  sourceRateLimit: 50
  sourceConnectionLimit: 0                     #= InvalidField spec.sourceConnectionLimit
---
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    kube-sluice/source-rate-limit: "30"        #= OverriddenByPolicy metadata.annotations[kube-sluice/source-rate-limit]
    kube-sluice/source-connection-limit: 1k    #= InvalidAnnotation metadata.annotations[kube-sluice/source-connection-limit]
    kube-sluice/syn-cookie: "on"               #= UnknownName metadata.annotations[kube-sluice/syn-cookie]
spec:
  type: LoadBalancer
  ports: [{port: 80}]
status:
  loadBalancer:
    ingress:
    - ip: 203.0.113.1
      ipMode: Proxy                            #= LimitBehindProxy status.loadBalancer.ingress[0].ipMode
"#,
    );
}
