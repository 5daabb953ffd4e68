use super::*;
use crate::model::ObjectId;

fn annotated(mut object: Value, key: &str, value: &str) -> Value {
    object["metadata"]["annotations"][key] = json!(value);
    object
}

/// A slice of `service` with the endpoints 10.1.0.N.
fn pods(name: &str, service: &str, numbers: impl IntoIterator<Item = u8>) -> Value {
    let endpoint = |number| json!({"addresses": [format!("10.1.0.{number}")]});
    slice(
        name,
        service,
        "TCP",
        &Vec::from_iter(numbers.into_iter().map(endpoint)),
    )
}

fn weighted(slice: Value, weight: &str) -> Change {
    apply(
        Kind::EndpointSlice,
        &annotated(slice, "kube-sluice/weight", weight),
    )
}

/// Each backend's last byte, and its share in whole percent.
fn shares(cluster: &Cluster) -> Vec<(u8, u8)> {
    let Frontend {
        backends, table, ..
    } = cluster.plan(&id("web")).frontends.remove(0);
    let even = vec![1.0 / backends.len() as f64; backends.len()];
    let shares = table.map_or(even, |table| table.shares(&backends));
    let number = |backend: &Backend| {
        backend.address.to_string()["10.1.0.".len()..]
            .parse()
            .unwrap()
    };
    backends
        .iter()
        .zip(shares)
        .map(|(it, share)| (number(it), (share * 100.0).round() as u8))
        .collect()
}

fn reasons(cluster: &Cluster, id: &ObjectId) -> Vec<Reason> {
    cluster
        .plan(id)
        .problems
        .iter()
        .map(|it| it.reason)
        .collect()
}

#[test]
fn a_weight_of_zero_gives_way_to_draining_endpoints_and_then_rejects() {
    let mut draining = pods("b", "web", [2]);
    draining["endpoints"][0]["conditions"] = json!({"ready": false, "terminating": true});
    let web = apply(Kind::Service, &service("web", 1, &[]));
    let mut cluster = cluster([
        web,
        weighted(pods("a", "web", [1]), "0"),
        weighted(draining.clone(), "5"),
    ]);
    assert_eq!(shares(&cluster), [(2, 100)]);
    cluster.apply([weighted(draining, "0")]);
    assert_eq!(shares(&cluster), []);
    assert_eq!(reasons(&cluster, &id("web")), [Reason::BalancingDegraded]);
    cluster.apply([
        weighted(pods("a", "web", [1]), "65536"),
        weighted(pods("c", "web", [3]), "300"),
    ]);
    assert_eq!(shares(&cluster), [(1, 25), (3, 75)]);
}

#[test]
fn a_split_follows_its_services_whatever_their_number_of_pods() {
    let web = annotated(
        service("web", 1, &[]),
        "kube-sluice/split",
        "stable=75, canary=25",
    );
    let slice = |service, numbers: &[u8]| {
        apply(
            Kind::EndpointSlice,
            &pods(service, service, numbers.to_vec()),
        )
    };
    let mut cluster = cluster([
        apply(Kind::Service, &web),
        slice("web", &[1, 2]),
        slice("canary", &[2]),
    ]);
    assert_eq!(
        shares(&cluster),
        [(1, 50), (2, 50)],
        "one of the two is missing"
    );
    assert_eq!(reasons(&cluster, &id("web")), [Reason::BalancingDegraded]);

    assert_eq!(
        cluster.apply([slice("stable", &[1])]).services,
        [id("web").into()]
    );
    assert_eq!(shares(&cluster), [(1, 75), (2, 25)]);
    cluster.apply([slice("stable", &[1, 2, 3, 4])]);
    assert_eq!(
        shares(&cluster),
        [(1, 25), (2, 25), (3, 25), (4, 25)],
        "the later name has pod 2"
    );
    cluster.apply([slice("canary", &[])]);
    assert_eq!(reasons(&cluster, &id("web")), []);
    assert_eq!(shares(&cluster).len(), 4);
}

#[test]
fn a_hashed_table_ignores_how_endpoints_are_sliced_and_which_are_not_ready() {
    let web = apply(
        Kind::Service,
        &annotated(
            service("web", 1, &[]),
            "kube-sluice/load-balancing",
            "source-hash",
        ),
    );
    let table = |slices: Vec<Value>| {
        let slices = slices.iter().map(|it| apply(Kind::EndpointSlice, it));
        cluster(slices.chain([web.clone()]))
            .plan(&id("web"))
            .frontends[0]
            .table
            .clone()
            .unwrap()
    };
    let mut unready = pods("c", "web", [9]);
    unready["endpoints"][0]["conditions"] = json!({"ready": false});
    let sliced = vec![
        pods("a", "web", [4, 2]),
        unready,
        pods("b", "web", [3, 1, 2]),
    ];
    assert!(table(vec![pods("a", "web", 1..=4)]) == table(sliced));
}

#[test]
fn a_namespace_that_hashes_too_much_loses_its_own_tables_and_is_told() {
    let mut cluster = cluster([]);
    let mut add = |namespace: &str, number: u8| {
        let name = format!("s{number}");
        let mut service = annotated(
            service(&name, number, &[]),
            "service.cilium.io/lb-algorithm",
            "maglev",
        );
        let mut slice = pods(&name, &name, [1, 2]);
        service["metadata"]["namespace"] = json!(namespace);
        slice["metadata"]["namespace"] = json!(namespace);
        cluster.apply([
            apply(Kind::Service, &service),
            apply(Kind::EndpointSlice, &slice),
        ]);
    };
    (1..200).for_each(|number| add("greedy", number));
    add("modest", 200);
    let length = |id| {
        cluster.plan(id).frontends[0]
            .table
            .as_ref()
            .unwrap()
            .slots
            .len()
    };
    let (late, last) = (
        ObjectId::new("modest", "s200"),
        ObjectId::new("greedy", "s99"),
    );
    assert_eq!((length(&late), reasons(&cluster, &late)), (16_384, vec![]));
    assert_eq!(
        (length(&last), reasons(&cluster, &last)),
        (64, vec![Reason::BalancingDegraded])
    );
}

#[test]
fn a_selector_limits_which_services_are_counted() {
    let service_metrics = Some("tier=edge".parse().unwrap());
    let mut cluster = Cluster::new(
        Settings {
            service_metrics,
            ..Settings::default()
        },
        true,
        jiff::Timestamp::UNIX_EPOCH,
    );
    let mut edge = service("edge", 1, &[]);
    edge["metadata"]["labels"] = json!({"tier": "edge"});
    cluster.apply([edge, service("inner", 2, &[])].map(|it| apply(Kind::Service, &it)));
    assert_eq!(
        ["edge", "inner"].map(|it| cluster.plan(&id(it)).counted),
        [true, false]
    );
}

#[test]
fn a_round_gives_each_backend_exactly_its_weight_and_spreads_its_turns() {
    let web = annotated(
        service("web", 1, &[]),
        "kube-sluice/load-balancing",
        "round-robin",
    );
    let cluster = cluster([
        apply(Kind::Service, &web),
        weighted(pods("a", "web", [1]), "500"),
        weighted(pods("b", "web", [2, 3]), "200"),
    ]);
    let table = cluster.plan(&id("web")).frontends.remove(0).table.unwrap();
    let turns = Vec::from_iter(
        table
            .turns
            .iter()
            .map(|it| it.address.to_string().pop().unwrap()),
    );
    assert_eq!(String::from_iter(turns), "123111231");
}

#[test]
fn past_its_budget_round_robin_is_random_and_says_so() {
    let mut changes = Vec::new();
    for number in 0..520 {
        let name = format!("s{number:03}");
        let mut object = annotated(
            service(&name, 1, &[]),
            "kube-sluice/load-balancing",
            "round-robin",
        );
        object["spec"]["clusterIPs"] =
            json!([format!("10.96.{}.{}", number / 200, 1 + number % 200)]);
        changes.extend([
            apply(Kind::Service, &object),
            apply(Kind::EndpointSlice, &pods(&name, &name, 1..=3)),
        ]);
    }
    let cluster = cluster(changes);
    let outcome = |name| {
        (
            cluster.plan(&id(name)).frontends[0].table.is_some(),
            reasons(&cluster, &id(name)),
        )
    };
    assert_eq!(outcome("s511"), (true, vec![]));
    assert_eq!(outcome("s512"), (false, vec![Reason::BalancingDegraded]));
}

#[test]
fn under_a_split_an_ejected_backend_leaves_its_share_to_its_own_service() {
    let web = annotated(
        service("web", 1, &[]),
        "kube-sluice/split",
        "stable=90,canary=10",
    );
    let mut cluster = cluster([
        apply(Kind::Service, &web),
        apply(Kind::EndpointSlice, &pods("a", "stable", [1, 2])),
        apply(Kind::EndpointSlice, &pods("b", "canary", [3])),
    ]);
    let ejection = Ejection {
        backend: "10.1.0.1:8080".parse().unwrap(),
        cause: Ailment::Silent,
        since: jiff::Timestamp::UNIX_EPOCH,
        on_trial: false,
    };
    let steering = Steering {
        ejected: vec![ejection],
        ..Steering::default()
    };
    cluster.set_steering(&id("web").into(), steering);
    assert_eq!(shares(&cluster), [(2, 90), (3, 10)]);
}
