//! The resources on a real API server.

use super::*;
use crate::rig::api_server::path_of;

fn namespace(name: &str, tier: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"tier": tier}}})
}

fn assert_schemas_validate(api: &ApiServer) {
    let create = |object: &Value| {
        let collection = path_of(object).rsplit_once('/').unwrap().0.to_owned();
        api.request(
            "POST",
            &format!("{collection}?dryRun=All&fieldValidation=Strict"),
            object,
        )
    };
    let expression = |expression| json!({"serviceSelector": {"matchExpressions": [expression]}});
    let too_many = Vec::from_iter((0..33).map(|number| format!("list-{number}")));
    for (spec, fault) in [
        (json!({"scope": "every"}), "spec.scope"),
        (json!({"action": "log"}), "spec.action"),
        (json!({"deny": "feed"}), "spec.deny"),
        (json!({"allow": ["Office"]}), "spec.allow[0]"),
        (json!({"except": too_many}), "at most 16"),
        (json!({"defaultAllow": too_many}), "at most 32"),
        (json!({"denny": ["feed"]}), "spec.denny"),
        (
            json!({"namespaceSelector": {"matchLabels": {"a": "b c"}}}),
            "matchLabels",
        ),
        (
            expression(json!({"key": "a", "operator": "In"})),
            "need values",
        ),
        (
            expression(json!({"key": "a b", "operator": "Exists"})),
            "key",
        ),
    ] {
        let (status, reply) = create(&policy("faulty", spec));
        let message = reply["message"].as_str().unwrap_or_default();
        assert!(status >= 400 && message.contains(fault), "{fault}: {reply}");
    }
    let both = object(
        "SourceRangeList",
        "faulty",
        json!({"partOf": "a", "parts": ["b"]}),
    );
    assert_eq!(create(&both).0, 422);
    assert_eq!(create(&list("lenient", &["not a range"])).0, 201);
    let (status, stored) = create(&policy(
        "sound",
        expression(json!({"key": "example.com/a", "operator": "Exists"})),
    ));
    assert_eq!((status, &stored["spec"]["scope"]), (201, &json!("all")));
}

#[test]
fn crds_are_picked_up_live_validate_and_select_by_namespace() {
    let lab = Lab::new();
    let api = ApiServer::start(&lab);
    let web = balancer("web", 1).namespace("shop");
    let named = balancer("named", 2).annotation(ALLOW_LISTS, "office");
    api.apply(namespace("shop", "outer"));
    for service in [&web, &named] {
        api.apply_all(service.with_slices([lab.pod("a")]));
    }
    let admin = api.admin_flag();
    let _daemon = lab.node().sluice(&api).arg(&admin).start();
    let expect =
        |service: &Service, hosts| wait_for_admitted(&lab, |family| service.lb(family), hosts);
    expect(&web, &EVERYONE);
    expect(&named, &[]);

    api.install_crds();
    assert_schemas_validate(&api);
    api.apply_all(lists());
    let inner =
        json!({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["outer"]}]});
    api.apply(policy(
        "inner",
        json!({"namespaceSelector": inner, "deny": ["feed", "gone"]}),
    ));
    expect(&named, &[OFFICE]);
    expect(&web, &EVERYONE);
    api.apply(namespace("shop", "inner"));
    expect(&web, &[OFFICE, COMPANY, STRANGER]);

    let cache = tempfile::tempdir().unwrap();
    let cache = format!("--cache-dir={}", cache.path().display());
    let kubectl = api_server::asset("kubectl");
    let table = lab.outside.exec(
        kubectl.to_str().unwrap(),
        &[&admin, &cache, "get", "kube-sluice"],
        "",
    );
    for text in [
        "FIRST RANGE",
        "192.0.2.66",
        "DEFAULT ALLOW",
        "\"gone\"",
        "enforce",
    ] {
        assert!(table.contains(text), "{table}");
    }
    api.apply(policy("office", json!({"allow": ["office"]})));
    wait_for_event(&api, "MissingList");
    wait_for_event(&api, "RefusesNodeNetwork");
}

#[track_caller]
fn wait_for_event(api: &ApiServer, reason: &str) {
    eventually(reason, || {
        let events = api.get("/api/v1/events?fieldSelector=involvedObject.kind=SourceRangePolicy");
        events["items"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["reason"] == reason)
    });
}
