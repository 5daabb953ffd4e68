//! More sources than the sets of the limits hold.

use super::*;
use crate::rig::flood::FloodKind;

/// Filling sets of the real size takes a minute, so the daemon is given these to adopt.
const SMALL: u32 = 64;

#[test]
fn full_sets_neither_switch_the_limits_off_nor_shut_anyone_out() {
    let rated = public("web", 1).annotation(RATE_LIMIT, "5");
    let counted = public("counted", 2).annotation(CONNECTION_LIMIT, "5");
    let mut site = Site::start([&rated, &counted], &[ruleset::UNOWNED]);
    site.daemon.stop();
    let listing = site.netns().nft("list ruleset");
    let shrunk = listing
        .split("\tset ")
        .map(|set| match set.starts_with("source-") {
            true => set.replacen("size 524288", &format!("size {SMALL}"), 1),
            false => set.to_owned(),
        });
    let shrunk = Vec::from_iter(shrunk).join("\tset ");
    site.netns().nft(&format!("flush ruleset\n{shrunk}"));
    site.daemon.restart();

    for (service, set, allowed) in [
        (&rated, "source-rate4", 10),
        (&counted, "source-connections4", 5),
    ] {
        let forged = site
            .lab
            .attacker(FloodKind::ScatteredUdp, service.lb(V4))
            .start(200);
        forged.wait_for_more(2 * SMALL);
        let began = std::time::Instant::now();
        let greedy = dial(&site.lab, 1, service.lb(V4));
        let open = Vec::from_iter((0..100).map_while(|_| try_to_connect(&greedy)));
        let refill = if allowed == 10 {
            began.elapsed().as_secs_f64() * 5.0
        } else {
            0.0
        };
        assert!(
            (allowed..=allowed + refill.ceil() as usize).contains(&open.len()),
            "{}",
            open.len()
        );
        for honest in 2..50 {
            dial(&site.lab, honest, service.lb(V4)).answer();
        }
        let elements = site
            .netns()
            .nft(&format!("list set {} {set}", ruleset::TABLE));
        assert!(elements.contains(&format!("size {SMALL}")), "{elements}");
        assert!(
            elements.matches("192.0.2.").count() < 48,
            "the set had room: {elements}"
        );
    }
}

#[test]
#[ignore = "takes a minute"]
fn nor_do_a_million_forged_sources_against_sets_of_the_real_size() {
    let web = public("web", 1)
        .annotation(RATE_LIMIT, "100")
        .annotation(CONNECTION_LIMIT, "5");
    let site = Site::start([&web.clone().annotation(COOKIES, "off")], &[]);
    // Or the Service would soon turn all new clients away, for conntrack's sake.
    site.netns()
        .sysctl("netfilter/nf_conntrack_tcp_timeout_syn_recv", "1");
    let flood = site
        .lab
        .attacker(FloodKind::ForgedSyns, web.lb(V4))
        .start(20_000);
    for client in 1..=50 {
        flood.wait_for_more(20_000);
        let probe = dial(&site.lab, client, web.lb(V4));
        let open = Vec::from_iter((0..10).map_while(|_| try_to_connect(&probe)));
        assert_eq!(open.len(), 5, "after {} sources", flood.sent());
    }
}
