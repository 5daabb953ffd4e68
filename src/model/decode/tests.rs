use serde_json::{Value, json};

use super::ranges::MAX_RANGES;
use super::*;
use crate::model::*;

fn parse(kind: Kind, object: &Value) -> Parsed {
    decode(kind, object.to_string().as_bytes(), "here").unwrap()
}

fn balancer() -> Value {
    json!({
        "metadata": {"name": "web", "uid": "u", "annotations": {"a": "b"}},
        "spec": {
            "type": "LoadBalancer",
            "clusterIP": "10.96.0.1",
            "ports": [{"port": 80}],
            "loadBalancerSourceRanges": ["192.0.2.0/24"],
        },
        "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.1"}]}},
    })
}

fn with_spec(field: &str, value: Value) -> Parsed {
    let mut object = balancer();
    object["spec"][field] = value;
    parse(Kind::Service, &object)
}

fn with_annotations(annotations: Value) -> Parsed {
    let mut object = balancer();
    object["metadata"]["annotations"] = annotations;
    parse(Kind::Service, &object)
}

fn service(parsed: &Parsed) -> &Service {
    match &parsed.object {
        Some(Object::Service(service)) => service,
        _ => panic!("no Service in {parsed:?}"),
    }
}

fn restriction(parsed: &Parsed) -> &Restriction {
    service(parsed).restriction.as_deref().unwrap()
}

fn slices(parsed: &Parsed) -> &[EndpointSlice] {
    match &parsed.object {
        Some(Object::Slices(slices)) => slices,
        _ => panic!("no slices in {parsed:?}"),
    }
}

fn fields(parsed: &Parsed) -> Vec<&str> {
    parsed.problems.iter().map(|p| p.field.as_str()).collect()
}

#[test]
fn missing_fields_take_the_api_servers_defaults() {
    let parsed = with_spec("sessionAffinity", json!("ClientIP"));
    assert_eq!(parsed.problems, []);
    assert_eq!(parsed.id, ObjectId::new("default", "web"));
    let service = service(&parsed);
    assert_eq!(service.affinity, Some(10_800));
    assert_eq!(service.external_policy, TrafficPolicy::Cluster);
    let port = &service.ports[0];
    assert_eq!((port.name.as_str(), port.protocol), ("", Protocol::Tcp));
}

#[test]
fn services_that_are_not_ours_are_left_out_without_complaint() {
    let mut foreign = balancer();
    foreign["metadata"]["labels"] = json!({"service.kubernetes.io/service-proxy-name": null});
    for parsed in [
        parse(Kind::Service, &foreign),
        with_spec("clusterIP", json!("None")),
        with_spec("type", json!("ExternalName")),
    ] {
        assert_eq!((parsed.object, parsed.problems), (None, vec![]));
    }
}

#[test]
fn a_service_without_a_cluster_ip_is_reported_as_not_served() {
    let parsed = with_spec("clusterIP", json!(""));
    assert_eq!(parsed.object, None);
    assert_eq!(parsed.problems[0].reason, Reason::NoClusterIp);
}

#[test]
fn each_bad_range_is_one_entry_with_its_own_fix() {
    let list = json!([
        7,
        null,
        "192.0.2.9",
        " 198.51.100.7/24",
        "::/0,::/1",
        "::1/129",
        []
    ]);
    let parsed = with_spec("loadBalancerSourceRanges", list);
    let list = restriction(&parsed).field.as_ref().unwrap();
    let range = "198.51.100.0/24".parse().unwrap();
    assert_eq!(list.valid, [RangeEntry { index: 3, range }]);
    assert_eq!(list.invalid, 6);
    for (index, fix) in [
        (2, "192.0.2.9/32"),
        (3, "198.51.100.0/24"),
        (4, "own"),
        (5, "/128"),
    ] {
        let problem = &parsed.problems[index];
        assert_eq!(problem.field, format!("{FIELD_PATH}[{index}]"));
        assert!(problem.fix.as_ref().unwrap().contains(fix), "{problem}");
    }
}

#[test]
fn a_malformed_restriction_is_still_a_restriction() {
    for wrong in [json!("192.0.2.0/24"), json!(""), json!({}), json!(false)] {
        let parsed = with_spec("loadBalancerSourceRanges", wrong);
        assert!(restriction(&parsed).field.as_ref().unwrap().malformed);
    }
    let parsed = with_annotations(json!({"kube-sluice/deny-source-ranges": ["10.0.0.0/8"]}));
    assert!(restriction(&parsed).deny.as_ref().unwrap().malformed);
    assert_eq!(with_annotations(json!(["a"])).object, None);
}

#[test]
fn unknown_annotation_values_are_read_the_safe_way() {
    let parsed = with_annotations(json!({
        "kube-sluice/source-ranges-scope": "lb",
        "kube-sluice/source-ranges-action": true,
        "service.cilium.io/src-ranges-policy": "",
        "kube-sluice/deny-source-ranges": "10.0.0.0/8, ::1/128",
    }));
    let read = restriction(&parsed);
    assert_eq!(
        (read.scope, read.action),
        (Some(Scope::All), Action::Enforce)
    );
    assert_eq!(read.field_meaning, FieldMeaning::Unknown);
    assert_eq!(read.deny.as_ref().unwrap().valid.len(), 2);
    assert_eq!(parsed.problems.len(), 3);
}

#[test]
fn a_pasted_feed_denies_what_a_clean_list_does() {
    let denied = |text: &str| {
        let parsed = with_annotations(json!({"kube-sluice/deny-source-ranges": text}));
        assert_eq!(parsed.problems, [], "{text:?}");
        let entries = &restriction(&parsed).deny.as_ref().unwrap().valid;
        Vec::from_iter(entries.iter().map(|entry| entry.range))
    };
    for text in [
        "\u{feff}; A feed\r\n192.0.2.0/24 ; SBL1\r\n\r\n198.51.100.7\t# one, alone\r\n::1\r\n",
        "# 10.0.0.0/8\n192.0.2.0/24,\n198.51.100.7, ::1,\n",
        "192.0.2.0/24 198.51.100.7/32 ::1/128\n",
    ] {
        assert_eq!(denied(text), denied("192.0.2.0/24,198.51.100.7/32,::1/128"));
    }
}

#[test]
fn a_range_that_is_far_wider_than_it_looks_has_a_reason_of_its_own() {
    let list = json!({"metadata": {"name": "a"}, "spec": {"ranges": ["198.51.100.0/2"]}});
    for parsed in [
        with_spec("loadBalancerSourceRanges", json!(["198.51.100.0/2"])),
        with_annotations(json!({"kube-sluice/deny-source-ranges": "198.51.100.0/2"})),
        parse(Kind::SourceRangeList, &list),
    ] {
        let [problem] = &parsed.problems[..] else {
            panic!("{parsed:?}")
        };
        assert_eq!(problem.reason, Reason::SourceRangeTooWide);
        assert!(problem.message.contains("192.0.0.0/2"));
        assert!(problem.fix.as_ref().unwrap().contains("198.51.100.0/24"));
    }
}

#[test]
fn a_misspelt_annotation_is_told_its_name() {
    for (key, meant) in [
        ("kube-sluice/allow-list", annotation::ALLOW_LISTS),
        ("kube-sluice.dev/deny-lists", annotation::DENY_LISTS),
        ("kubesluice/loadbalancing", annotation::LOAD_BALANCING),
        ("example.com/deny-source-range", annotation::DENY_RANGES),
        ("kube-sluice/\u{1b}", annotation::SCOPE),
        (annotation::WEIGHT, annotation::SPLIT),
    ] {
        let problem = with_annotations(json!({key: "1"})).problems.remove(0);
        assert_eq!(problem.reason, Reason::UnknownName);
        assert!(problem.fix.as_ref().unwrap().contains(meant), "{problem}");
        assert!(!problem.to_string().contains(char::is_control));
    }
}

#[test]
fn a_faulty_policy_selects_and_restricts_more() {
    let expressions = json!([{"key": "a", "operator": "In"}, {"key": "b", "operator": "Exists"}]);
    let spec = json!({
        "serviceSelector": {"tier": "inner", "matchExpressions": expressions},
        "deny": "feed", "defaultallow": ["office"], "scope": "every", "action": "log",
    });
    let parsed = parse(
        Kind::SourceRangePolicy,
        &json!({"metadata": {"name": "a"}, "spec": spec}),
    );
    let Some(Object::Policy(policy)) = &parsed.object else {
        panic!("{parsed:?}")
    };
    assert_eq!(policy.service_selector.to_string(), "b");
    assert_eq!(*policy.deny.as_ref().unwrap().names, ["feed"]);
    assert_eq!((policy.scope, policy.action), (Scope::All, Action::Enforce));
    assert_eq!(parsed.problems.len(), 6);
}

#[test]
fn a_list_past_the_limit_is_not_read() {
    for (length, oversized) in [(MAX_RANGES, false), (MAX_RANGES + 1, true)] {
        let parsed = with_spec(
            "loadBalancerSourceRanges",
            json!(vec!["10.0.0.0/8"; length]),
        );
        let list = restriction(&parsed).field.as_ref().unwrap();
        assert_eq!(
            (list.oversized, list.valid.is_empty()),
            (oversized, oversized)
        );
    }
}

#[test]
fn many_warnings_are_counted_and_hide_no_error() {
    let mut list = vec!["10.0.0.1/8"; 1000];
    list.push("bad");
    let parsed = with_spec("loadBalancerSourceRanges", json!(list));
    assert_eq!(parsed.problems.len(), PROBLEMS_PER_REASON + 2);
    assert!(fields(&parsed).contains(&"spec.loadBalancerSourceRanges[1000]"));
    assert!(parsed.problems.last().unwrap().message.contains("980 more"));
}

#[test]
fn a_bad_port_or_address_drops_only_itself() {
    let ports = json!([{"port": "80"}, {"port": 0, "protocol": "tcp"}, {"port": 1, "nodePort": -1}, {"port": 1}]);
    let parsed = with_spec("ports", ports);
    assert_eq!(service(&parsed).ports.len(), 1);
    let expected = [
        "[0].port",
        "[1].protocol",
        "[1].port",
        "[2].nodePort",
        "[3].port",
    ];
    assert_eq!(fields(&parsed), expected.map(|f| format!("spec.ports{f}")));

    let addresses = json!([
        "0.0.0.0",
        "::ffff:127.0.0.1",
        "ff02::1",
        "x",
        "192.0.2.1",
        "192.0.2.1"
    ]);
    let parsed = with_spec("externalIPs", addresses);
    assert_eq!(service(&parsed).external_ips.len(), 1);
    assert_eq!(parsed.problems.len(), 4);
}

#[test]
fn ranges_that_no_packet_can_meet_are_reported() {
    let mut object = balancer();
    object["status"]["loadBalancer"]["ingress"] =
        json!([{"ip": "203.0.113.1", "ipMode": "Proxy"}, {"hostname": "lb.example"}]);
    let parsed = parse(Kind::Service, &object);
    assert!(service(&parsed).load_balancer_ips.is_empty());
    let reasons: Vec<_> = parsed.problems.iter().map(|p| p.reason).collect();
    assert_eq!(reasons, [Reason::SourceRangesNotEnforced; 2]);

    object["spec"]["loadBalancerSourceRanges"] = json!(["0.0.0.0/0"]);
    assert_eq!(parse(Kind::Service, &object).problems, []);
}

#[test]
fn an_undecodable_object_still_has_its_name() {
    let json = br#"{"metadata":{"name":"a","namespace":"b"},"spec":{"ports":[],"ports":[]}}"#;
    let parsed = decode(Kind::Service, json, "").unwrap();
    assert_eq!((parsed.id, parsed.object), (ObjectId::new("b", "a"), None));
    assert_eq!(parsed.problems[0].reason, Reason::Undecodable);
    assert!(decode(Kind::Service, b"{}", "").is_err());
}

#[test]
fn a_switch_that_lacks_its_quotes_is_obeyed_and_reported() {
    for (written, meant, word) in [
        (true, SynCookies::On, "on"),
        (false, SynCookies::Off, "off"),
    ] {
        let parsed = with_annotations(json!({"kube-sluice/syn-cookies": written}));
        assert_eq!(service(&parsed).syn_cookies, meant);
        let [problem] = &parsed.problems[..] else {
            panic!("{:?}", parsed.problems);
        };
        let fix = format!("write \"{word}\", in quotes");
        assert!(problem.to_string().contains(&fix), "{problem}");
    }
}

#[test]
fn a_bad_balancing_value_is_reported_and_the_default_applies() {
    let read = |key: &str, value: Value| {
        let parsed = with_annotations(json!({format!("kube-sluice/{key}"): value}));
        (service(&parsed).clone(), parsed.problems.len())
    };
    for (value, meant, problems) in [
        (json!("on"), Some(true), 0),
        (json!("off"), Some(false), 0),
        (json!(false), Some(false), 1),
        (json!("never"), None, 1),
    ] {
        let (service, reported) = read("failover", value);
        assert_eq!((service.failover, reported), (meant, problems));
    }
    for (value, meant) in [
        (json!(" 1m30s\n"), Some(90_000)),
        (json!("500ms"), Some(500)),
        (json!("24h"), Some(86_400_000)),
        (json!("25h"), None),
        (json!("0s"), None),
        (json!("-5s"), None),
        (json!("30"), None),
        (json!(30), None),
    ] {
        let expected = (meant, usize::from(meant.is_none()));
        let (service, reported) = read("slow-start", value.clone());
        assert_eq!((service.slow_start, reported), expected, "{value}");
        let (service, reported) = read("drain-timeout", value);
        assert_eq!((service.drain_timeout, reported), expected);
    }
    let too_many = Vec::from_iter((1..=17).map(|it| format!("{}/UDP", 2 * it))).join(",");
    for (value, meant, problems) in [
        (
            "8000-20000/UDP,5060-5061/TCP",
            "5060-5061/TCP 8000-20000/UDP",
            0,
        ),
        (" 10 - 20 / udp,\r\n21/UDP, 15-18/UDP,", "10-21/UDP", 0),
        (
            "10-20,20-10/TCP,0-5/TCP,1-65536/TCP,1-2/ICMP,7-9/SCTP",
            "7-9/SCTP",
            5,
        ),
        (&too_many, "", 1),
    ] {
        let (service, reported) = read("port-ranges", json!(value));
        let ranges = Vec::from_iter(service.port_ranges.iter().map(ToString::to_string));
        assert_eq!((ranges.join(" ").as_str(), reported), (meant, problems));
    }
}

fn slice() -> Value {
    json!({
        "metadata": {"name": "s", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv4",
        "ports": [{"port": 8080}, {"name": "any"}],
        "endpoints": [
            {"addresses": ["10.0.0.1", "ignored"], "nodeName": "here",
             "hints": {"forNodes": [{"name": "there"}], "forZones": [{"name": "z"}]}},
            {"addresses": ["fd00::1"]},
            {"addresses": ["10.0.0.2"], "conditions": {"ready": "false"}},
            {"addresses": ["10.0.0.3"], "conditions": {"ready": false, "terminating": true}},
        ],
    })
}

#[test]
fn a_slice_is_read_from_this_nodes_point_of_view() {
    let parsed = parse(Kind::EndpointSlice, &slice());
    assert_eq!(
        fields(&parsed),
        ["endpoints[1].addresses[0]", "endpoints[2].conditions.ready"]
    );
    let slice = &slices(&parsed)[0];
    assert_eq!(slice.ports.len(), 1);
    let [local, dying] = &*slice.endpoints else {
        panic!("{slice:?}");
    };
    assert_eq!(
        (local.placement, local.node_hint),
        (Placement::ThisNode, NodeHint::OtherNodes)
    );
    assert_eq!(*local.zone_hints, ["z"]);
    assert!(local.ready && !dying.ready && dying.serving && dying.terminating);
}

#[test]
fn each_subset_of_v1_endpoints_is_a_slice() {
    let object = json!({"metadata": {"name": "web"}, "subsets": [
        {"addresses": [{"ip": "10.0.0.1"}], "notReadyAddresses": [{"ip": "fd00::1"}], "ports": [{"port": 1}]},
        {},
    ]});
    let parsed = parse(Kind::Endpoints, &object);
    let [first, _] = slices(&parsed) else {
        panic!("{parsed:?}");
    };
    assert_eq!(first.service, "web");
    let serving: Vec<_> = first.endpoints.iter().map(|e| e.serving).collect();
    assert_eq!(serving, [true, false]);
}

#[test]
fn a_nodes_internal_addresses_come_before_its_external_ones() {
    let object = json!({
        "metadata": {"name": "here"},
        "spec": {"podCIDR": "10.1.0.0/24", "taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]},
        "status": {"addresses": [
            {"type": "Hostname", "address": "here"},
            {"type": "ExternalIP", "address": "203.0.113.1"},
            {"type": "ExternalIP", "address": "2001:db8::1"},
            {"type": "InternalIP", "address": "10.0.0.1"},
        ]},
    });
    let Some(Object::Node(node)) = parse(Kind::Node, &object).object else {
        panic!("no Node");
    };
    assert_eq!(node.primary[Family::V4], parse_address("10.0.0.1"));
    assert_eq!(node.primary[Family::V6], parse_address("2001:db8::1"));
    assert_eq!(node.pod_cidrs[Family::V4], parse_range("10.1.0.0/24"));
    assert!(node.leaving);
}

/// Puts a value of some other type at a random place below `value`.
fn corrupt(value: &mut Value, random: &mut fastrand::Rng) {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(entries) => entries.values_mut().collect(),
        _ => Vec::new(),
    };
    match random.choice(children) {
        Some(child) if random.u8(..4) > 0 => corrupt(child, random),
        _ => {
            let odd = [
                json!(1.5),
                json!(u64::MAX),
                json!("\u{1b}"),
                json!([[]]),
                json!(true),
            ];
            *value = random.choice(odd).unwrap();
        }
    }
}

#[test]
fn no_corruption_lifts_a_restriction_or_leaks_a_control_character() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..3000 {
        let (mut object, mut endpoints) = (balancer(), slice());
        corrupt(
            &mut object[random.choice(["spec", "status"]).unwrap()],
            &mut random,
        );
        corrupt(&mut endpoints["endpoints"], &mut random);
        let (parsed, endpoints) = (
            parse(Kind::Service, &object),
            parse(Kind::EndpointSlice, &endpoints),
        );
        if parsed.object.is_some() {
            assert!(restriction(&parsed).field.is_some(), "{object}");
        }
        assert!(!parsed.problems.is_empty(), "{object}");
        for problem in parsed.problems.iter().chain(&endpoints.problems) {
            assert_ne!(problem.reason, Reason::Undecodable);
            assert!(!problem.to_string().contains(char::is_control), "{problem}");
        }
    }
}
