//! Floods that cookies cannot stop, each large enough to fill conntrack.

use std::sync::Mutex;

use super::*;
use crate::rig::flood::{ABANDONERS, FloodKind, flooder};

/// All namespaces share conntrack's buckets, so one of them fills its table at a time.
static TURN: Mutex<()> = Mutex::new(());

fn limit(netns: &Netns) -> u32 {
    netns.read_sysctl("netfilter/nf_conntrack_max")
}

/// How many entries the kernel has evicted, or failed to make, for want of room.
fn entries_lost(netns: &Netns) -> u64 {
    let statistics = netns.exec("conntrack", &["-S"], "");
    let losses = statistics.split_whitespace().filter_map(|word| {
        let count = word
            .strip_prefix("early_drop=")
            .or(word.strip_prefix("drop="))?;
        count.parse::<u64>().ok()
    });
    losses.sum()
}

/// Flows a second that would fill the table in four seconds.
fn filling_rate(limit: u32) -> u32 {
    (f64::from(limit) / stretched(Duration::from_secs(4)).as_secs_f64()) as u32
}

/// Floods `web` with more flows than conntrack holds, while everybody else goes on. `check` runs
/// before the flood ends, with the address of `web`, which is also returned.
fn ride_out(
    kind: FloodKind,
    family: Family,
    check: impl FnOnce(&Site, SocketAddr),
) -> (Site, SocketAddr) {
    let (web, other) = (public("web", 1), public("other", 2));
    let site = Site::start([&web, &other], &[LOGGED]);
    let (lab, limit) = (&site.lab, limit(site.netns()));
    let open = [&web, &other].map(|it| dial(lab, 1, it.lb(family)).connect());
    assert_still_open(&open);
    let _turn = TURN.lock();
    let (pod, pause) = (lab.pod("b").client(), stretched(Duration::from_millis(20)));
    let bystanders = [
        dial(lab, 2, other.lb(family)),
        pod.tcp(other.cluster_ip(family)),
        pod.tcp(web.cluster_ip(family)),
        lab.node().client().tcp(web.lb(family)),
    ];
    let bystanders = bystanders.map(|probe| probe.stream_with(pause, wait::deadline() * 4));

    let mut neighbours = lab.attacker(FloodKind::ScatteredUdp, other.lb(family));
    let flood = lab
        .attacker(kind, web.lb(family))
        .start(filling_rate(limit));
    let mut fullest = 0;
    wait::retry(
        wait::deadline() * 3,
        "the flood to outgrow the table",
        || {
            fullest = fullest.max(site.netns().conntrack_entries());
            let has_outgrown = flood.sent() > limit + limit / 16;
            // A defence that began early is no longer lifted above four fifths. It may hold the
            // flood just short of that for good, so clients of the other Service make up the rest.
            let is_crowded = fullest > limit / 5 * 4;
            if has_outgrown && !is_crowded {
                neighbours.send(limit / 1024);
            }
            (has_outgrown && is_crowded)
                .then_some(())
                .ok_or((flood.sent(), fullest))
        },
    );
    check(&site, web.lb(family));
    flood.finish();

    for stream in bystanders {
        stream.finish().assert_all_answered();
    }
    assert_still_open(&open);
    assert!(fullest < limit, "{fullest} of {limit}");
    assert_eq!(entries_lost(site.netns()), 0);
    site.daemon.wait_for_log("ConntrackCrowded");
    eventually("the count", || {
        metric(&site, "flood_turned_away_packets_total", "") > 0.0
    });
    site.daemon.wait_for_log("packet turned away");
    (site, web.lb(family))
}

#[test]
fn udp_from_scattered_sources_never_fills_conntrack() {
    let newcomer = |site: &Site, web| site.lab.client(source(V4, 3)).udp(web);
    let (site, web) = ride_out(FloodKind::ScatteredUdp, V4, |site, web| {
        // The defence is lifted whenever there is room, until the flood has taken that.
        eventually("only its UDP clients to be turned away", || {
            defence_is_on(site, "new_clients")
                && try_to_connect(&dial(&site.lab, 3, web)).is_some()
                && newcomer(site, web).once().pod().is_none()
        });
    });
    site.netns().exec("conntrack", &["-F"], "");
    newcomer(&site, web).wait_for_answer();
}

#[test]
fn nor_do_abandoned_handshakes_and_only_their_sources_are_turned_away() {
    let network = |it| ipnet::IpNet::new_assert(flooder(V6, it), 64).trunc();
    let abandoners = serde_json::json!(Vec::from_iter((0..ABANDONERS).map(network)));
    ride_out(FloodKind::AbandonedHandshakes, V6, |site, web| {
        eventually_eq("the heavy sources", abandoners, || {
            let status = crate::reporting::status_json(&site.lab, &[]);
            let services = status["services"].as_array().unwrap();
            let web = services.iter().find(|it| it["name"] == "web").unwrap();
            web["flood"]["heavySources"].clone()
        });
        eventually("the metric", || defence_is_on(site, "heavy_sources"));
        dial(&site.lab, 3, web).answer();
    });
}

/// node-1 runs no daemon by then, and so stands for many nodes that each have room.
#[test]
fn nor_does_a_flood_fill_the_table_of_the_node_that_it_is_relayed_to() {
    let (lab, files) = (Lab::two_nodes(), Manifests::new());
    let [web, other] =
        [("web", 1), ("other", 2)].map(|(name, it)| Service::new(name, it).load_balancer());
    files.apply_all(web.with_slices((1..=10).map(|it| Endpoint::alias(lab.pod("c"), it))));
    files.apply_all(other.with_slices([lab.pod("d")]));
    let [mut relay, daemon] = [0, 1].map(|it| lab.nodes[it].sluice(&files).start());
    relay.kill();
    let (behind, _turn) = (&lab.nodes[1].netns, TURN.lock());
    let limit = limit(behind);
    let open = [dial(&lab, 1, web.lb(V4)).connect()];
    let mut attacker = lab.attacker(FloodKind::ScatteredUdp, web.lb(V4));
    behind.sysctl("netfilter/nf_conntrack_udp_timeout", "600");
    lab.node()
        .netns
        .sysctl("netfilter/nf_conntrack_udp_timeout", "600");
    // It stops short of filling node-1's own table.
    attacker.send(limit / 4 * 3);
    let flood = attacker.start(filling_rate(limit) / 4);
    flood.wait_for_more(limit / 5);
    flood.finish();

    let entries = behind.conntrack_entries();
    assert!(
        (limit / 4 * 3..limit / 10 * 9).contains(&entries),
        "{entries} of {limit}"
    );
    // Either stage turns the relay away. Which one is on depends on how full the table got.
    let flooded = r#"sluice_service_flooded{service="web"}"#;
    assert_eq!(daemon.metric(flooded), Some(1.0));
    assert_still_open(&open);
    dial(&lab, 2, other.lb(V4)).answer();
    for pod in ["a", "d"] {
        lab.pod(pod).client().tcp(web.cluster_ip(V4)).answer();
    }
}

#[test]
fn bare_acks_set_off_cookies_and_then_leave_no_entry() {
    let web = public("web", 1);
    let site = Site::start([&web], &[]);
    let enough = (limit(site.netns()) / 8).min(10_000);
    let mut attacker = site.lab.attacker(FloodKind::BareAcks, web.lb(V4));
    attacker.send(100);
    assert!(site.netns().conntrack_entries() >= 100);
    attacker.send(enough);
    eventually("cookies", || defence_is_on(&site, "syn_cookies"));
    eventually("the entries to go", || {
        site.netns().conntrack_entries() < 50
    });
    attacker.send(1000);
    assert!(site.netns().conntrack_entries() < 50);
    dial(&site.lab, 1, web.lb(V4)).answer();
}

#[test]
fn a_busy_service_may_use_most_of_the_table() {
    let web = public("web", 1);
    let site = Site::start([&web], &[]);
    let _turn = TURN.lock();
    let most = limit(site.netns()) / 10 * 6;
    let clients = site.lab.attacker(FloodKind::ScatteredUdp, web.lb(V4));
    site.netns()
        .sysctl("netfilter/nf_conntrack_udp_timeout", "600");
    let arrivals = clients.start(filling_rate(limit(site.netns())));
    arrivals.wait_for_more(most);
    arrivals.finish();
    assert!(site.netns().conntrack_entries() >= most);
    eventually("the daemon to have seen them", || {
        site.daemon.metric("sluice_conntrack_entries") >= Some(most.into())
    });
    site.lab.settle(&site.files);
    dial(&site.lab, 1, web.lb(V4)).answer();
    assert_eq!(site.daemon.metric("sluice_service_flooded"), None);
}

/// It shows that these tests can see a full table.
#[test]
#[ignore = "fills conntrack, which the kernel logs"]
fn without_the_daemon_the_same_flood_evicts_entries() {
    let web = public("web", 1);
    let mut site = Site::start([&web], &[]);
    site.daemon.kill();
    let (_turn, limit) = (TURN.lock(), limit(site.netns()));
    site.netns()
        .sysctl("netfilter/nf_conntrack_udp_timeout", "600");
    (site.lab.attacker(FloodKind::ScatteredUdp, web.lb(V4))).send(limit + 100);
    assert!(entries_lost(site.netns()) > 0);
}
