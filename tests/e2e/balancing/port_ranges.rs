//! Each port of a range goes to the same port of a backend.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::*;
use crate::rig::responder::Responder;

const RANGES: &str = "kube-sluice/port-ranges";
/// The ends of `7999-20000`, a port in a block of each size, and the ports on either side.
const INSIDE: [u16; 5] = [7999, 8001, 9000, 17000, 20000];
const OUTSIDE: [u16; 2] = [7998, 20001];

fn listen(netns: &Netns, name: &str, ports: &[u16]) -> Responder {
    let at = |&port: &u16| ["0.0.0.0", "::"].map(|any| SocketAddr::new(lab::ip(any), port));
    Responder::start(netns, name, &Vec::from_iter(ports.iter().flat_map(at)))
}

fn listen_in_pods(lab: &Lab) -> Vec<Responder> {
    let pods = lab.nodes.iter().flat_map(|node| &node.pods);
    Vec::from_iter(pods.map(|pod| listen(&pod.netns, &pod.name, &[&INSIDE[..], &OUTSIDE].concat())))
}

fn at(frontend: SocketAddr, port: u16) -> SocketAddr {
    SocketAddr::new(frontend.ip(), port)
}

fn is_served(probe: Probe) -> bool {
    probe
        .patience(Duration::from_millis(100))
        .once()
        .pod()
        .is_some()
}

#[test]
fn every_port_reaches_its_twin_on_every_address_and_a_declared_port_wins() {
    let lab = Lab::new();
    let _listeners = listen_in_pods(&lab);
    let media = (Service::new("media", 1).load_balancer().with_external_ips())
        .ports(&[(Protocol::Udp, 8500)])
        .annotation(RANGES, "7999-20000/UDP,9000-9001/TCP");
    let files = Manifests::new();
    files.apply_all(media.with_slices([lab.pod("a"), lab.pod("b")]));
    let _daemon = lab.node().sluice(&files).start();
    for family in Family::BOTH {
        for frontend in [
            media.cluster_ip(family),
            media.lb(family),
            media.external_ip(family),
        ] {
            for client in [lab.outsider(), lab.pod("a").client(), lab.node().client()] {
                for port in INSIDE {
                    assert_eq!(client.udp(at(frontend, port)).answer().at.port(), port);
                }
                assert_eq!(client.udp(frontend).answer().at.port(), lab::POD_PORT);
                assert_eq!(client.tcp(at(frontend, 9000)).answer().at.port(), 9000);
            }
        }
        let (client, frontend) = (lab.pod("a").client(), media.cluster_ip(family));
        assert_eq!(client.udp(at(frontend, 9000)).pods(40), ["a", "b"]);
        for port in OUTSIDE {
            assert!(!is_served(client.udp(at(frontend, port))));
        }
        assert_eq!(client.tcp(at(frontend, 8001)).once(), Outcome::Refused);
    }
    let table = ask(&lab, "status media");
    assert!(
        table.contains(&format!("{}-20000/UDP", at(media.lb(V4), 7999))),
        "{table}"
    );
    let answer = ask(
        &lab,
        "explain --from=192.0.2.1 --to=default/media:17000/udp",
    );
    let backend = format!("{}:17000", lab.pod("a").ip(V4));
    assert!(
        answer.contains("in its range 7999-20000/UDP") && answer.contains(&backend),
        "{answer}"
    );
    let exposed = ask(&lab, &format!("exposure {}", files.path().display()));
    assert!(exposed.contains(":7999-20000/UDP"), "{exposed}");
}

#[test]
fn a_range_takes_no_port_from_another_service_or_from_a_node() {
    let lab = Lab::new();
    let _listeners = listen_in_pods(&lab);
    let _own = listen(&lab.node().netns, "node", &[9000]);
    let (shared, node, later): (IpAddr, _, IpAddr) = (
        lab::ip("198.18.0.9"),
        lab.node().ip(V4),
        lab::ip("198.18.0.10"),
    );
    let service = |name, number, created: &str| {
        (Service::new(name, number).only(V4))
            .spec(json!({"externalIPs": [shared, node, later]}))
            .patch(json!({"metadata": {"creationTimestamp": format!("{created}-01-01T00:00:00Z")}}))
    };
    let older = service("older", 1, "2020")
        .ports(&[(Protocol::Tcp, 81)])
        .annotation(RANGES, "8500-9500/TCP");
    let greedy = service("greedy", 2, "2021")
        .ports(&[(Protocol::Tcp, 82)])
        .annotation(RANGES, "1-65535/TCP");
    let declared = service("declared", 3, "2022")
        .ports(&[(Protocol::Tcp, 17000)])
        .with_node_ports();
    let files = Manifests::new();
    files.apply_all(greedy.with_slices([lab.pod("b")]));
    for service in [&older, &declared] {
        files.apply_all(service.with_slices([lab.pod("a")]));
    }
    let daemon = lab.node().sluice(&files).start();
    let to = |address, port| lab.outsider().tcp(SocketAddr::new(address, port));
    for (address, port, pod) in [
        (shared, 8001, "b"),
        (shared, 9000, "a"),
        (shared, 17000, "a"),
        (shared, 20000, "b"),
        (node, 9000, "node"),
        (node, declared.node_port(), "a"),
        (later, 9000, "a"),
    ] {
        assert_eq!(to(address, port).answer().pod, pod, "{address}:{port}");
    }
    daemon.wait_for_log("8500-9500/TCP on 198.18.0.9 goes to Service default/older");
    daemon.wait_for_log("10.0.0.11 is a node's own address");

    lab.node()
        .netns
        .ip(&format!("address add {later}/32 dev lo"));
    assert_eq!(to(later, 9000).answer().pod, "node");
    files.delete(&older);
    to(shared, 9000).wait_for_pod("b");
}

#[test]
fn guards_limits_policies_affinity_and_cleanup_apply_to_a_range() {
    let lab = Lab::two_nodes();
    let _listeners = listen_in_pods(&lab);
    let ranged = |name, number| {
        (Service::new(name, number).load_balancer())
            .annotation(RANGES, "7999-20000/UDP,7999-20000/TCP")
    };
    let guarded = ranged("guarded", 1)
        .ranges(["192.0.2.0/24", "2001:db8::/64"])
        .external_local();
    let sticky = ranged("sticky", 2).affinity(600);
    let limited = ranged("limited", 3).annotation("kube-sluice/source-connection-limit", "2");
    let files = Manifests::new();
    for service in [&guarded, &sticky, &limited] {
        files.apply_all(service.with_slices(["a", "b", "c"].map(|name| lab.pod(name))));
    }
    let on_some_ports = json!({"deny": ["banned"], "ports": [{"port": 8990, "endPort": 9000}]});
    files.apply_all([
        list("banned", &["192.0.2.9", "2001:db8::9"]),
        policy("some", on_some_ports),
    ]);
    let _daemon = lab.node().sluice(&files).start();
    for family in Family::BOTH {
        let from = |host| lab.client(family.documentation_ip(host));
        for port in INSIDE {
            let target = at(guarded.lb(family), port);
            assert_eq!(
                from(1).udp(target).answer().source,
                family.documentation_ip(1)
            );
            assert!(
                !is_served(lab.outsider().udp(target)) && !is_served(lab.outsider().tcp(target))
            );
            assert_eq!(is_served(from(9).tcp(target)), port != 9000, "{target}");
        }
        assert_eq!(
            from(1).tcp(at(guarded.lb(family), 9000)).pods(40),
            ["a", "b"]
        );

        let pods_of = |host| {
            let ports = INSIDE
                .into_iter()
                .chain([80])
                .map(|port| at(sticky.lb(family), port));
            let probes = ports.flat_map(|target| [from(host).tcp(target), from(host).udp(target)]);
            std::collections::BTreeSet::from_iter(probes.map(|it| it.answer().pod))
        };
        let pods = Vec::from_iter((10..30).map(pods_of));
        assert!(
            pods.iter().all(|it| it.len() == 1) && pods.iter().any(|it| *it != pods[0]),
            "{pods:?}"
        );

        let to_limited = |port| from(2).tcp(at(limited.lb(family), port));
        let _open = [8001, 17000].map(|port| to_limited(port).connect());
        assert!(!is_served(to_limited(20000)));
    }

    let client = lab.client("192.0.2.1");
    let flow = client
        .udp(at(guarded.lb(V4), 17000))
        .connect()
        .with_patience(Duration::from_millis(100));
    let other = if flow.ask().pod() == Some("a") {
        "b"
    } else {
        "a"
    };
    files.apply_all(guarded.slices([lab.pod(other)]));
    eventually("the flow to move", || flow.ask().pod() == Some(other));
    files.apply(guarded.clone().ranges(["198.51.100.0/24"]));
    eventually("the flow to be cut", || flow.ask().pod().is_none());
}
