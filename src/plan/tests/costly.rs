//! Services that multiply out. `benches/sync` measures their speed.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::*;
use crate::model::ObjectId;

fn addresses(base: u32, count: u32) -> impl Iterator<Item = Ipv4Addr> {
    (base..base + count).map(Ipv4Addr::from)
}

/// An IPv4 Service with these external IPs, as offsets from 198.18.0.0, and these ports.
pub fn wide(
    name: &str,
    number: u8,
    ips: impl Iterator<Item = u32>,
    ports: impl Iterator<Item = u16>,
    protocol: &str,
) -> Value {
    let port = |port| json!({"port": port, "name": format!("p{port}"), "protocol": protocol});
    json!({
        "metadata": {"namespace": "default", "name": name},
        "spec": {
            "clusterIP": format!("10.96.0.{number}"),
            "externalIPs": Vec::from_iter(ips.map(|it| Ipv4Addr::from(0xc612_0000 + it))),
            "ports": Vec::from_iter(ports.map(port)),
        },
    })
}

/// A slice with all the ports of `service`.
pub fn endpoints(service: &Value, count: u32, ready: bool) -> Change {
    let endpoint = |ip| json!({"addresses": [ip], "conditions": {"ready": ready}});
    let name = service["metadata"]["name"].as_str().unwrap();
    let mut slice = slice(
        name,
        name,
        "TCP",
        &Vec::from_iter(addresses(0x0a01_0001, count).map(endpoint)),
    );
    slice["ports"] = service["spec"]["ports"].clone();
    apply(Kind::EndpointSlice, &slice)
}

#[test]
fn a_large_service_within_the_limits_is_served_and_its_frontends_share_lists() {
    let large = wide("large", 1, 0..10, 1..=100, "TCP");
    let plan =
        cluster([apply(Kind::Service, &large), endpoints(&large, 1000, true)]).plan(&id("large"));
    assert_eq!((plan.frontends.len(), plan.problems), (1100, vec![]));
    assert!(
        plan.frontends
            .iter()
            .all(|it| it.backends.len() == 1000 && it.backends[0].port == it.key.port)
    );
    let lists = BTreeSet::from_iter(plan.frontends.iter().map(|it| it.backends.as_ptr()));
    assert_eq!(lists.len(), 100);
}

#[test]
fn endpoints_that_are_not_ready_count_against_the_limit() {
    let udp = wide("udp", 1, 0..0, 1..=10_000, "UDP");
    let plan = cluster([apply(Kind::Service, &udp), endpoints(&udp, 2000, false)]).plan(&id("udp"));
    assert!(plan.closed && plan.frontends.iter().all(|it| it.serving.is_none()));
    assert_eq!(plan.problems[0].reason, Reason::TooManyEndpoints);
}

#[test]
fn a_namespace_of_large_services_harms_neither_small_ones_nor_other_namespaces() {
    let large = |number: u8| {
        wide(
            &format!("s{number}"),
            number,
            (0..330).map(|it| it + 330 * u32::from(number)),
            1..=300,
            "TCP",
        )
    };
    let mut elsewhere = large(6);
    elsewhere["metadata"]["namespace"] = json!("other");
    let objects = (1..=5)
        .map(large)
        .chain([elsewhere, service("small", 7, &[SHARED])]);
    let mut cluster = cluster(objects.map(|it| apply(Kind::Service, &it)));
    let is_served = |cluster: &Cluster, id: &ObjectId| {
        let plan = cluster.plan(id);
        assert_eq!(plan.frontends.is_empty(), !plan.problems.is_empty());
        !plan.frontends.is_empty()
    };
    assert!(
        is_served(&cluster, &id("small")) && is_served(&cluster, &ObjectId::new("other", "s6"))
    );
    assert!(is_served(&cluster, &id("s3")) && !is_served(&cluster, &id("s4")));
    let touched = cluster.apply([Change::Delete(Kind::Service, id("s1"))]);
    assert!(touched.services.contains(&id("s4").into()) && is_served(&cluster, &id("s4")));
}

#[test]
fn wide_and_ordinary_claims_have_one_winner_and_every_changed_plan_is_touched() {
    let mut random = fastrand::Rng::with_seed(1);
    let ids = Vec::from_iter((0..6).map(|number| id(&format!("s{number}"))));
    let (mut cluster, mut plans) = (cluster([]), vec![Plan::default(); ids.len()]);
    for _ in 0..150 {
        let number = random.u8(..6);
        let change = if random.u8(..5) == 0 {
            Change::Delete(Kind::Service, ids[usize::from(number)].clone())
        } else {
            let (ip, port) = (random.u32(..4), random.u16(1..90));
            let ports = port..port + random.choice([1, 3, 70]).unwrap();
            let mut object = wide(
                &format!("s{number}"),
                number + 1,
                ip..ip + random.u32(..4),
                ports,
                "TCP",
            );
            object["spec"]["ports"][0]["nodePort"] = json!(random.u16(30_000..30_003));
            object["metadata"]["creationTimestamp"] =
                json!(format!("202{}-01-01T00:00:00Z", random.u8(..3)));
            object["status"] = json!({"loadBalancer": {"ingress": [{"ip": format!("198.18.0.{}", random.u8(..9))}]}});
            apply(Kind::Service, &object)
        };
        let touched = cluster.apply([change]).services;

        let mut strongest = BTreeMap::new();
        for (id, service) in ids.iter().filter_map(|id| Some((id, cluster.service(id)?))) {
            let addresses = claims::addresses(service, Family::V4);
            for (key, kind) in service
                .ports
                .iter()
                .flat_map(|it| claims::port_frontends(&addresses, it, Family::V4))
            {
                let rank = (kind, service.created, id);
                let best = strongest.entry(key).or_insert(rank);
                *best = rank.min(*best);
            }
        }
        for (id, before) in ids.iter().zip(&mut plans) {
            let plan = cluster.plan(id);
            assert!(plan == *before || touched.iter().any(|it| **it == *id));
            for frontend in &plan.frontends {
                assert_eq!(strongest.remove(&frontend.key).map(|rank| rank.2), Some(id));
                assert_eq!(cluster.winner(&frontend.key), Some(id));
            }
            *before = plan;
        }
        assert!(strongest.is_empty(), "nobody serves {strongest:?}");
    }
}
