mod balancing;
pub mod costly;
mod firewall;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::fixtures::{NODE, apply, id, node, service, slice};
use super::*;
use crate::firewall::{Arrival, Client, Outcome, SourceRangeMode};
use crate::model::{
    Backend, Change, Family, FrontendKey, FrontendKind, Kind, Protocol, Reason, Span,
};

const SHARED: &str = "203.0.113.1";

fn cluster(changes: impl IntoIterator<Item = Change>) -> Cluster {
    let mut cluster = Cluster::new(Settings::default(), true, jiff::Timestamp::UNIX_EPOCH);
    cluster.apply(changes);
    cluster
}

/// What the Service `web` says of a client from outside.
fn outcome(cluster: &Cluster, kind: FrontendKind, source: &str) -> Outcome {
    let client = Client {
        address: source.parse().unwrap(),
        arrival: Arrival::Outside,
    };
    let guards = cluster.guards(&id("web"));
    let guard = guards.and_then(|it| it.guards_of(kind).next().cloned());
    (guard.unwrap_or_default())
        .decide(client, &NodeView::default().sources, cluster.lists())
        .outcome()
}

/// What each of strict, kube-proxy and audit does with a source: admit, drop or count.
fn verdicts(ranges: Value, annotations: Value, source: &str) -> [&'static str; 3] {
    let mut object = service("web", 1, &[SHARED]);
    object["spec"]["loadBalancerSourceRanges"] = ranges;
    object["metadata"]["annotations"] = annotations;
    [
        SourceRangeMode::Strict,
        SourceRangeMode::KubeProxy,
        SourceRangeMode::Audit,
    ]
    .map(|source_range_mode| {
        let mut cluster = Cluster::new(
            Settings {
                source_range_mode,
                ..Settings::default()
            },
            true,
            jiff::Timestamp::UNIX_EPOCH,
        );
        cluster.apply([
            apply(Kind::Service, &object),
            apply(Kind::Node, &node("10.0.0.1", "a")),
        ]);
        match outcome(&cluster, FrontendKind::LoadBalancerIp, source) {
            Outcome::Drop => "drop",
            Outcome::Audit => "count",
            Outcome::Admit => "admit",
        }
    })
}

#[test]
fn each_mode_reads_each_kind_of_list_as_documented() {
    const ADMIT: [&str; 3] = ["admit"; 3];
    const DROP: [&str; 3] = ["drop"; 3];
    const STRICT_ONLY: [&str; 3] = ["drop", "admit", "count"];
    let legacy =
        json!({"service.beta.kubernetes.io/load-balancer-source-ranges": "198.51.100.0/24"});
    let deny = |list| json!({"kube-sluice/deny-source-ranges": list});
    let cilium = |policy| json!({"service.cilium.io/src-ranges-policy": policy});
    let (listed, none) = (json!(["192.0.2.0/24"]), json!({}));
    let cases = [
        (
            json!(["192.0.2.0/24", "bad"]),
            none.clone(),
            "192.0.2.1",
            ADMIT,
        ),
        (
            json!(["192.0.2.0/24", "bad"]),
            none.clone(),
            "192.0.3.1",
            DROP,
        ),
        (json!(["bad"]), none.clone(), "192.0.2.1", STRICT_ONLY),
        (json!("192.0.2.0/24"), none.clone(), "192.0.3.1", DROP),
        (listed.clone(), none.clone(), "2001:db8::1", STRICT_ONLY),
        (json!(["0.0.0.0/0"]), none.clone(), "2001:db8::1", ADMIT),
        (
            json!(["0.0.0.0/0", "2001:db8::/64"]),
            none.clone(),
            "2001:db9::1",
            DROP,
        ),
        (json!(["::/0"]), none.clone(), "192.0.2.1", STRICT_ONLY),
        (json!(["10.0.0.0/24"]), none.clone(), SHARED, ADMIT),
        (listed.clone(), none, SHARED, DROP),
        (json!([]), legacy.clone(), "192.0.2.1", STRICT_ONLY),
        (listed.clone(), legacy, "198.51.100.1", DROP),
        (listed.clone(), deny("192.0.2.0/25"), "192.0.2.1", DROP),
        (json!([]), deny("192.0.2.0/25"), "2001:db8::1", ADMIT),
        (json!([]), deny("bad"), "192.0.2.1", STRICT_ONLY),
        (listed.clone(), cilium("deny"), "192.0.2.1", DROP),
        (listed.clone(), cilium("deny"), "192.0.3.1", ADMIT),
        (listed.clone(), cilium("maybe"), "192.0.2.1", DROP),
        (
            listed,
            json!({"kube-sluice/source-ranges-action": "audit"}),
            "192.0.3.1",
            ["count"; 3],
        ),
    ];
    for (ranges, annotations, source, expected) in cases {
        let case = format!("{source} against {ranges} with {annotations}");
        assert_eq!(verdicts(ranges, annotations, source), expected, "{case}");
    }
}

#[test]
fn a_shared_frontend_goes_to_the_stronger_kind_then_the_older_then_the_first_name() {
    let claimant = |name: &str, number, year: u32, load_balancer: bool| {
        let mut object = service(name, number, if load_balancer { &[SHARED] } else { &[] });
        object["spec"]["externalIPs"] = json!([SHARED]);
        object["metadata"]["creationTimestamp"] = json!(format!("{year}-01-01T00:00:00Z"));
        apply(Kind::Service, &object)
    };
    let key = FrontendKey {
        address: SHARED.parse().unwrap(),
        protocol: Protocol::Tcp,
        port: 80,
        span: Span::Declared,
    };
    let mut cluster = cluster([
        claimant("external", 1, 2000, false),
        claimant("b", 2, 2020, true),
        claimant("old", 3, 2010, true),
        claimant("a", 4, 2020, true),
    ]);
    for pair in ["old", "a", "b", "external"].windows(2) {
        let (winner, next) = (id(pair[0]), id(pair[1]));
        assert_eq!(cluster.winner(&key), Some(&winner));
        let reasons = Vec::from_iter(cluster.plan(&next).problems.iter().map(|it| it.reason));
        assert_eq!(reasons, [Reason::FrontendConflict]);
        let touched = cluster.apply([Change::Delete(Kind::Service, winner)]);
        assert!(touched.services.iter().any(|service| **service == next));
    }
}

#[test]
fn a_relist_touches_only_what_differs() {
    let [kept, edited, gone] = [("kept", 1), ("edited", 2), ("gone", 3)]
        .map(|(name, n)| apply(Kind::Service, &service(name, n, &[])));
    let mut cluster = cluster([kept.clone(), edited, gone]);
    let edited = apply(Kind::Service, &service("edited", 2, &[SHARED]));
    let touched = cluster.apply([
        Change::ListBegins(Kind::Service),
        kept,
        edited,
        Change::ListEnds(Kind::Service),
    ]);
    assert_eq!(touched.services, [id("edited").into(), id("gone").into()]);
}

#[test]
fn a_dying_copy_of_an_endpoint_hides_no_live_one_in_either_order() {
    let conditions = json!({"ready": false, "serving": false, "terminating": true});
    let dying = json!({"addresses": ["10.1.0.1"], "nodeName": NODE, "conditions": conditions});
    let live = json!({"addresses": ["10.1.0.1"], "nodeName": "elsewhere"});
    for endpoints in [[dying.clone(), live.clone()], [live, dying]] {
        let slice = apply(
            Kind::EndpointSlice,
            &slice("web-1", "web", "TCP", &endpoints),
        );
        let plan = cluster([apply(Kind::Service, &service("web", 1, &[])), slice]).plan(&id("web"));
        assert_eq!(
            *plan.frontends[0].backends,
            [Backend {
                address: [10, 1, 0, 1].into(),
                port: 8080
            }]
        );
    }
}

#[test]
fn the_ids_in_a_clients_pin_are_the_same_in_every_release() {
    let mut object = service("web", 1, &[]);
    object["spec"]["sessionAffinity"] = json!("ClientIP");
    let affinity = cluster([apply(Kind::Service, &object)])
        .plan(&id("web"))
        .frontends[0]
        .affinity
        .unwrap();
    assert_eq!(
        affinity.endpoint_id(Backend {
            address: [10, 1, 0, 1].into(),
            port: 8080
        }),
        720_066_700
    );
    assert_eq!(affinity.port_id(), 522_506_997);
}

#[test]
fn a_service_that_multiplies_out_past_the_limits_is_refused_and_takes_nothing_from_others() {
    let plans = |addresses: u32, ports: u16, endpoints: u32| {
        let ips = |base: u32, count| (0..count).map(move |it| std::net::Ipv4Addr::from(base + it));
        let mut huge = service("huge", 1, &[SHARED]);
        huge["spec"]["externalIPs"] = json!(Vec::from_iter(ips(0xc612_0000, addresses)));
        let port = |port| json!({"port": port, "name": if port == 80 { String::new() } else { format!("p{port}") }});
        huge["spec"]["ports"] = (80..80 + ports).map(port).collect();
        let endpoints =
            Vec::from_iter(ips(0x0a01_0001, endpoints).map(|ip| json!({"addresses": [ip]})));
        let cluster = cluster([
            apply(Kind::Service, &huge),
            apply(
                Kind::EndpointSlice,
                &slice("huge", "huge", "TCP", &endpoints),
            ),
            apply(Kind::Service, &service("small", 2, &["198.18.0.1"])),
        ]);
        assert_eq!(cluster.plan(&id("small")).frontends.len(), 3);
        cluster.plan(&id("huge"))
    };
    let many_frontends = plans(1000, 1000, 1);
    assert!(many_frontends.frontends.is_empty());
    assert_eq!(many_frontends.problems[0].reason, Reason::InvalidField);

    let many_backends = plans(3000, 1, 1000);
    assert!(many_backends.frontends.len() >= 3000);
    assert!(
        many_backends
            .frontends
            .iter()
            .all(|it| it.backends.is_empty())
    );
    assert_eq!(
        many_backends.problems.last().unwrap().reason,
        Reason::TooManyEndpoints
    );
}
