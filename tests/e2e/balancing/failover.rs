//! Dead backends are left and come back, and the living are not.

use std::time::Duration;

use super::*;
use crate::rig::flood::FloodKind;
use crate::rig::stream::Stream;

const EJECTIONS: &str = "sluice_ejections_total";
const EJECTED: &str = "sluice_service_backends{service=\"web\",state=\"ejected\"}";

fn filter(netns: &Netns, rule: &str) {
    netns.nft(&format!(
        "table inet fault {{ chain in {{ type filter hook prerouting priority -400; {rule}; }}; }}"
    ));
}

fn mend(netns: &Netns) {
    netns.nft("delete table inet fault");
}

/// Clients that do not wait for a backend that is silent.
fn hasty(probe: Probe) -> Stream {
    let (pause, limit) = (
        Duration::from_millis(10),
        stretched(Duration::from_secs(120)),
    );
    probe
        .patience(Duration::from_millis(10))
        .stream_with(pause, limit)
}

fn serve(lab: &Lab, web: &Service, pods: &[&str]) -> (Manifests, Daemon) {
    let files = Manifests::new();
    files.apply_all(web.with_slices(pods.iter().map(|name| lab.pod(name))));
    let daemon = lab.node().sluice(&files).start();
    (files, daemon)
}

#[test]
fn a_silent_backend_is_left_with_its_stranded_syns_and_comes_back() {
    let lab = Lab::two_nodes();
    let web = Service::new("web", 1).with_node_ports();
    let (_files, daemon) = serve(&lab, &web, &["a", "b", "c"]);
    let probes = [
        lab.outsider().tcp(lab.node().port(V4, web.node_port())),
        lab.pod("a").client().tcp(web.cluster_ip(V6)),
    ];
    let dead = &lab.nodes[1].netns;
    filter(dead, "meta l4proto tcp drop");
    std::thread::scope(|scope| {
        // Each SYN follows its conntrack entry for two minutes, unless that is deleted.
        for probe in probes.iter().cycle().take(60) {
            scope.spawn(|| probe.clone().patience(Duration::from_secs(20)).answer());
        }
    });
    eventually_eq("both ejections", Some(2.0), || daemon.metric(EJECTED));
    assert_eq!(
        daemon.metric("sluice_service_ejections_total{cause=\"silent\"}"),
        Some(2.0)
    );
    let backend = format!("{}:8080", lab.pod("c").ip(V4));
    assert!(
        daemon
            .wait_for_log("ejected a backend")
            .contains("default/web")
    );
    let table = ask(&lab, "status web");
    assert!(
        table.contains(&backend) && table.contains("as it does not answer"),
        "{table}"
    );
    let answer = ask(
        &lab,
        &format!("explain --from=192.0.2.1 --to={}", web.cluster_ip(V4)),
    );
    assert!(
        answer.contains(&format!("{backend}: has stopped accepting")),
        "{answer}"
    );
    let part = daemon.get(daemon::METRICS_PORT, "/status?fleetRows=1").body;
    assert!(
        part.contains(&format!("\"backend\":\"{backend}\"")),
        "{part}"
    );

    mend(dead);
    eventually_eq("both to be back", Some(0.0), || daemon.metric(EJECTED));
    for probe in probes {
        probe.wait_for_pod("c");
    }
}

#[test]
fn a_refusing_backend_is_left_and_a_dead_daemon_lets_it_back() {
    let lab = Lab::new();
    let web = Service::new("web", 1).load_balancer().external_local();
    let sticky = (Service::new("sticky", 2).affinity(600)).annotation("kube-sluice/failover", "on");
    let web = web.spec(json!({"healthCheckNodePort": 31999}));
    let (files, mut daemon) = serve(&lab, &web, &["a", "b"]);
    files.apply_all(sticky.with_slices([lab.pod("a"), lab.pod("b")]));
    lab.settle(&files);
    let from = |host| {
        lab.client(V4.documentation_ip(host))
            .tcp(sticky.cluster_ip(V4))
    };
    let pinned = (1..60)
        .map(from)
        .find(|it| it.wait_for_answer().pod == "b")
        .unwrap();

    filter(&lab.pod("b").netns, "tcp dport 8080 reject with tcp reset");
    let probe = lab.outsider().tcp(web.lb(V4));
    let (client, pinned_client) = (hasty(probe.clone()), hasty(pinned.clone()));
    let refusing = format!("{EJECTIONS}{{cause=\"refusing\"}}");
    eventually_eq("both ejections", Some(2.0), || daemon.metric(&refusing));
    drop(pinned_client);
    assert_eq!(pinned.wait_for_answer().pod, "a");
    assert_eq!(lab.outsider().udp(web.lb(V4)).pods(40), ["a", "b"]);
    let health = daemon.get(31999, "/").body.replace(char::is_whitespace, "");
    assert!(health.contains("\"localEndpoints\":2"), "{health}");

    eventually("no trial to be under way", || {
        status(&lab, "web")["ejected"][0]["onTrial"] == false
    });
    daemon.kill();
    drop(client);
    mend(&lab.pod("b").netns);
    assert_eq!(probe.pods(40), ["a"]);
    wait::retry(
        stretched(Duration::from_secs(30)),
        "the lease to run out",
        || (probe.answer().pod == "b").then_some(()).ok_or(()),
    );
}

#[test]
fn a_policy_a_slow_backend_a_flood_and_a_lost_uplink_take_nobody_out() {
    let lab = Lab::two_nodes();
    let web = Service::new("web", 1).only(V4).load_balancer();
    let (_files, daemon) = serve(&lab, &web, &["a", "b", "c", "d"]);
    let (node, c) = (&lab.node().netns, &lab.pod("c").netns);
    node.nft(
        "table inet probes {
            counter sent {}
            chain out { type filter hook output priority 0; tcp dport 8080 tcp flags syn counter name sent; }
        }",
    );
    let probes_sent = || node.nft_packets("list counter inet probes sent");
    let probe = lab.pod("a").client().tcp(web.cluster_ip(V4));
    let well = hasty(probe.clone());
    well.wait_for_more(100);
    drop(well);
    assert_eq!(probes_sent(), 0);

    // Each SYN-ACK comes a quarter of a second after the one before, at the earliest.
    let shaping = "qdisc add dev eth0 root handle 1: htb
                   class add dev eth0 parent 1: classid 1:1 htb rate 2400bit burst 1 cburst 1 quantum 1500";
    c.exec("tc", &["-batch", "-"], shaping);
    c.nft("table inet slow { chain out { type filter hook output priority 0; tcp flags & syn == syn meta priority set 0x10001; }; }");
    let patient = probe.clone().patience(Duration::from_secs(5));
    let time = |_| {
        let began = std::time::Instant::now();
        patient.connect();
        began.elapsed()
    };
    assert!(
        (0..40).map(time).max() > Some(Duration::from_millis(150)),
        "it was never slow"
    );
    assert_eq!(daemon.metric(EJECTIONS), Some(0.0), "a slow backend");
    c.nft("delete table inet slow");

    let client = hasty(probe.clone());
    let endure = |trouble: &str| {
        let before = probes_sent();
        eventually(trouble, || probes_sent() > before);
        std::thread::sleep(Duration::from_millis(1500));
        assert_eq!(daemon.metric(EJECTIONS), Some(0.0), "{trouble}");
    };
    client.wait_for_more(100);
    filter(c, &format!("ip saddr {} drop", lab.pod("a").ip(V4)));
    endure("a policy that refuses the client");
    mend(c);

    let flood = lab.attacker(FloodKind::ForgedSyns, web.lb(V4)).start(500);
    flood.wait_for_more(1000);
    drop(flood);
    assert_eq!(daemon.metric(EJECTIONS), Some(0.0), "a forged flood");

    lab.switch.ip("link set port11 nomaster");
    endure("a lost uplink");
    lab.switch.ip("link set port11 master br0");
    for pod in ["c", "d"] {
        lab.pod("a")
            .client()
            .tcp(web.cluster_ip(V4))
            .wait_for_pod(pod);
    }

    assert_eq!(
        daemon.metric(EJECTIONS),
        Some(0.0),
        "an uplink that is back"
    );

    // The control.
    filter(&lab.pod("d").netns, "drop");
    eventually("a death to be noticed", || {
        daemon.metric(EJECTIONS) >= Some(1.0)
    });
}
