//! Cookies that begin and end by themselves.

use super::*;
use crate::events::events_on;
use crate::rig::flood::FloodKind;

/// Well past the threshold, and far from filling conntrack.
fn rate() -> u32 {
    (4000.0 / stretched(Duration::from_secs(1)).as_secs_f64()) as u32
}

fn flood_entries(site: &Site, family: Family) -> usize {
    let listing = (site.netns()).exec("conntrack", &["-L", "-f", family.pick("ipv4", "ipv6")], "");
    let is_floods = |line: &&str| line.contains("src=100.") || line.contains("src=2001:db8:f");
    listing.lines().filter(is_floods).count()
}

fn ride_out_a_forged_flood(family: Family, args: &[&str]) {
    let (web, other) = (public("web", 1), public("other", 2));
    let mut site = Site::start([&web, &other], args);
    let before = [dial(&site.lab, 1, web.lb(family)).connect()];
    let mut attacker = site.lab.attacker(FloodKind::ForgedSyns, web.lb(family));
    attacker.send(20);
    assert_eq!(flood_entries(&site, family), 20);
    assert!(!defence_is_on(&site, "syn_cookies"));

    let flood = attacker.start(rate());
    eventually("cookies", || defence_is_on(&site, "syn_cookies"));
    eventually_eq("the flood's entries", 0, || flood_entries(&site, family));
    let connect = |number| dial(&site.lab, number, web.lb(family)).connect();
    let honest = Vec::from_iter((1..=200).map(connect));
    assert_still_open(&honest);
    let by = if args.is_empty() { "bpf" } else { "nftables" };
    eventually("the counts", || {
        metric(&site, "syn_cookies_accepted_total", "") == 200.0
            && metric(&site, "syn_cookies_sent_total", &format!(",by=\"{by}\"")) > 400.0
    });
    let others = site
        .daemon
        .metric(r#"sluice_syn_cookies_sent_total{service="other"}"#);
    assert_eq!(others, None);

    site.daemon.kill();
    flood.wait_for_more(500);
    dial(&site.lab, 201, web.lb(family)).answer();
    site.daemon.restart();
    flood.wait_for_more(500);
    assert!(defence_is_on(&site, "syn_cookies"));
    assert_eq!(flood_entries(&site, family), 0);
    assert_still_open(&honest);
    assert_still_open(&before);
}

#[test]
fn all_honest_clients_connect_through_a_forged_flood_that_bpf_answers() {
    ride_out_a_forged_flood(V4, &[]);
}

#[test]
fn and_through_one_in_ipv6_that_nftables_answers() {
    ride_out_a_forged_flood(V6, &[WITHOUT_BPF]);
}

#[test]
fn a_flood_is_an_event_and_its_cookies_end_after_it() {
    let lab = Lab::new();
    let api = ApiServer::start(&lab);
    let (web, exempt) = (
        public("web", 1),
        public("exempt", 2).annotation(COOKIES, "off"),
    );
    for service in [&web, &exempt] {
        api.apply_all(service.with_slices([lab.pod("a")]));
    }
    let daemon = lab.node().sluice(&api).start();
    let node_port = lab.node().port(V4, web.node_port());
    for target in [exempt.lb(V6), node_port] {
        lab.attacker(FloodKind::ForgedSyns, target).send(2000);
    }
    let is_flooded = |name| daemon.metric(&format!("sluice_service_flooded{{service=\"{name}\"}}"));
    eventually_eq("cookies", Some(1.0), || is_flooded("web"));
    assert_eq!(is_flooded("exempt"), None);
    eventually("the Event", || {
        (events_on(&api, "web").iter()).any(|event| event["reason"] == "SynFlood")
    });

    let open = [dial(&lab, 1, web.lb(V4)).connect()];
    let arrivals =
        dial(&lab, 1, node_port).stream_with(Duration::from_millis(10), wait::deadline() * 2);
    wait::retry(wait::deadline() * 2, "cookies to end", || {
        let chains = lab.node().netns.nft_names("chains");
        (!chains.contains("cookies-forward"))
            .then_some(())
            .ok_or(())
    });
    assert_eq!(is_flooded("web"), None);
    arrivals.finish().assert_all_answered();
    assert_still_open(&open);
}
