//! No text in an annotation loses the Service, loses an entry, or is read as less restrictive.

#![no_main]

use kube_sluice_fuzz::model::{Action, FieldMeaning, Kind, Object, Scope, decode, parse_entry};
use serde_json::json;

// The input is the five annotations, with `|` between them.
libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut parts = text.split('|');
    let [deny, legacy, scope, action, cilium] = std::array::from_fn(|_| parts.next());
    let service = json!({
        "metadata": {"name": "web", "annotations": {
            "kube-sluice/deny-source-ranges": deny,
            "service.beta.kubernetes.io/load-balancer-source-ranges": legacy,
            "kube-sluice/source-ranges-scope": scope,
            "kube-sluice/source-ranges-action": action,
            "service.cilium.io/src-ranges-policy": cilium,
        }},
        "spec": {"type": "LoadBalancer", "clusterIP": "10.96.0.1"},
    });
    let parsed = decode(Kind::Service, service.to_string().as_bytes(), "").unwrap();
    for problem in &parsed.problems {
        let line = problem.to_string();
        assert!(line.len() < 2000 && !line.contains(char::is_control));
    }
    let Some(Object::Service(service)) = parsed.object else {
        panic!("the Service is lost");
    };
    let [deny, legacy] = [deny, legacy].map(|list| list.filter(|text| !text.trim().is_empty()));
    let Some(read) = service.restriction else {
        assert_eq!((deny, legacy), (None, None));
        return;
    };
    assert_eq!(
        (read.deny.is_some(), read.legacy.is_some()),
        (deny.is_some(), legacy.is_some())
    );
    assert!(read.written_lists().all(|list| list.invalid == 0) || !parsed.problems.is_empty());
    if let Some((list, text)) = read
        .legacy
        .as_ref()
        .zip(legacy)
        .filter(|it| !it.0.oversized)
    {
        assert_eq!(list.valid.len() + list.invalid, text.split(',').count());
    }
    if let Some((list, text)) = read.deny.as_ref().zip(deny).filter(|it| !it.0.oversized) {
        let contents = text
            .lines()
            .filter_map(|line| line.split(['#', ';']).next());
        for range in contents
            .flat_map(|it| it.split(','))
            .filter_map(parse_entry)
        {
            assert!(list.valid.iter().any(|entry| entry.range == range));
        }
    }
    assert_eq!(
        read.allow_scope() == Scope::LoadBalancer,
        matches!(scope, None | Some("load-balancer"))
    );
    assert_eq!(read.action == Action::Audit, action == Some("audit"));
    assert_eq!(
        read.field_meaning == FieldMeaning::Allow,
        matches!(cilium, None | Some("allow"))
    );
});
