use std::net::{IpAddr, Ipv4Addr};

use super::*;
use crate::model::{Kind, Protocol};
use crate::plan::Shedding::{HeavySources, NewClients, Nobody};
use crate::plan::fixtures::{self, id};
use crate::plan::{CookieStage, Settings, Shedding};

const LIMIT: u32 = 262_144;
/// Each sampled flow stands for this many entries.
const SCALE: u32 = 64;

/// Some of the entries of the Service `sNUMBER`.
#[derive(Clone, Copy)]
struct Load {
    service: u8,
    entries: u32,
    sources: u32,
    handshake: Handshake,
}

fn scattered(service: u8, entries: u32) -> Load {
    Load {
        service,
        entries,
        sources: u32::MAX,
        handshake: Handshake::Done,
    }
}

fn unanswered(entries: u32, handshake: Handshake) -> Load {
    Load {
        handshake,
        ..scattered(1, entries)
    }
}

struct Node {
    cluster: Cluster,
    watch: FloodWatch,
    now: Instant,
}

impl Node {
    fn new() -> Self {
        let mut cluster = Cluster::new(Settings::default(), true, jiff::Timestamp::UNIX_EPOCH);
        cluster.apply((1..=3).map(|it| {
            let service = fixtures::service(&format!("s{it}"), it, &[&format!("198.18.0.{it}")]);
            fixtures::apply(Kind::Service, &service)
        }));
        let (watch, now) = (FloodWatch::default(), Instant::now());
        Self {
            cluster,
            watch,
            now,
        }
    }

    /// A load of the Service 0 is traffic to no Service.
    fn after(&mut self, seconds: u64, loads: &[Load]) {
        self.now += Duration::from_secs(seconds);
        let flows = loads.iter().flat_map(|load| {
            (0..load.entries / SCALE).map(|id| SampledFlow {
                id,
                client: Ipv4Addr::from_bits(0x6440_0000 + id % load.sources).into(),
                dialled: FrontendKey::new(([198, 18, 0, load.service], 80).into(), Protocol::Tcp),
                handshake: load.handshake,
                window_scale: (load.handshake == Handshake::Done).then_some(9),
            })
        });
        let flows = Vec::from_iter((0..).zip(flows).map(|(id, it)| SampledFlow { id, ..it }));
        let survey = Survey {
            fill: Fill {
                entries: flows.len() as u32 * SCALE,
                limit: LIMIT,
            },
            sampled: flows.len(),
            flows,
            ..Survey::default()
        };
        (self.watch).handle_survey(&survey, (&self.cluster, &NodeView::default()), self.now);
    }

    fn defence(&self) -> Defence {
        self.watch.defence(&id("s1"))
    }

    fn shedding(&self) -> [Shedding; 3] {
        ["s1", "s2", "s3"].map(|it| self.watch.defence(&id(it)).shedding.unwrap_or_default())
    }
}

#[test]
fn one_service_may_hold_four_fifths_of_the_table_and_no_small_one_is_blamed_for_a_full_one() {
    let mut node = Node::new();
    node.after(1, &[scattered(1, LIMIT / 5 * 4)]);
    assert_eq!(node.shedding(), [Nobody; 3]);
    node.after(1, &[scattered(1, LIMIT / 8 * 7), scattered(2, 10_000)]);
    assert_eq!(node.shedding(), [NewClients, Nobody, Nobody]);

    let mut node = Node::new();
    node.after(1, &[scattered(0, LIMIT - 2000), scattered(1, 1500)]);
    assert_eq!(node.shedding(), [Nobody; 3]);
}

#[test]
fn a_flood_of_one_protocol_spares_the_others_until_the_table_is_all_but_full() {
    let mut node = Node::new();
    node.after(1, &[scattered(1, 216_000)]);
    assert_eq!(
        node.defence().spared_protocols,
        [Protocol::Udp, Protocol::Sctp].into()
    );
    node.after(1, &[scattered(1, 235_000)]);
    assert_eq!(node.shedding()[0], NewClients);
    assert_eq!(node.defence().spared_protocols, [].into());
}

#[test]
fn a_flood_is_blamed_and_not_a_larger_service_that_was_busy_all_along() {
    let (mut node, busy) = (Node::new(), scattered(2, 130_000));
    (0..240).for_each(|_| node.after(5, &[busy]));
    node.after(1, &[busy, scattered(1, 105_000)]);
    assert_eq!(node.shedding(), [NewClients, Nobody, Nobody]);
}

#[test]
fn floods_against_several_services_leave_room_too() {
    let (mut node, mut loads) = (Node::new(), [1, 2, 3].map(|it| scattered(it, 0)));
    for _ in 0..200 {
        for (load, shedding) in loads.iter_mut().zip(node.shedding()) {
            load.entries += if shedding == Nobody { 1000 } else { 0 };
        }
        node.after(1, &loads);
    }
    let entries: u32 = loads.iter().map(|it| it.entries).sum();
    assert!(
        (LIMIT / 2..LIMIT - LIMIT / 20).contains(&entries),
        "{entries}"
    );
}

#[test]
fn heavy_sources_go_first_and_the_flood_is_reported_for_a_minute_after_its_end() {
    let (mut node, honest) = (Node::new(), scattered(1, 20_000));
    let attack = |entries| Load {
        sources: 8,
        ..scattered(1, entries)
    };
    node.after(1, &[honest, attack(197_000)]);
    assert_eq!(node.shedding()[0], HeavySources);
    let heavy = node.defence().heavy_sources;
    assert_eq!(heavy.len(), 8);
    assert_eq!(heavy[0].addr(), IpAddr::from([100, 64, 0, 0]));
    node.after(1, &[honest, attack(215_000)]);
    assert_eq!(node.shedding()[0], NewClients);

    node.after(1, &[honest]);
    assert_eq!(node.defence().shedding, Some(Nobody));
    node.after(60, &[honest]);
    assert_eq!(node.defence(), Defence::default());
    assert_eq!(node.watch.vigilance(), Vigilance::default());
}

#[test]
fn cookies_begin_for_handshakes_that_stay_unanswered_and_not_for_a_rush_or_a_dead_backend() {
    let cookies_after = |loads: &[Load]| {
        let mut node = Node::new();
        [(); 2].map(|()| {
            node.after(1, loads);
            node.defence().cookies == CookieStage::Answering
        })
    };
    let awaiting = |entries| unanswered(entries, Handshake::AwaitsClient);
    assert_eq!(cookies_after(&[awaiting(900)]), [false, false]);
    assert_eq!(cookies_after(&[awaiting(2000)]), [false, true]);
    assert_eq!(cookies_after(&[awaiting(9000)]), [true, true]);
    assert_eq!(
        cookies_after(&[awaiting(9000), scattered(1, 150_000)]),
        [false, false]
    );
    assert_eq!(
        cookies_after(&[unanswered(5000, Handshake::AwaitsServer)]),
        [false, false]
    );
}

#[test]
fn cookies_last_while_they_go_unreturned_and_announce_the_backends_window_scale() {
    let mut node = Node::new();
    node.after(
        1,
        &[unanswered(9000, Handshake::AwaitsClient), scattered(1, 640)],
    );
    assert_eq!(node.defence().window_scales, [(80, 9)].into());
    let mut counts = CookieCounts::default();
    let mut go_on = |seconds, sent, accepted| {
        for _ in 0..seconds {
            counts.sent += sent;
            counts.accepted += accepted;
            node.after(1, &[]);
            node.watch
                .handle_cookie_counts(&[(id("s1"), counts)], node.now);
        }
        (node.defence().cookies, node.watch.cookie_rules())
    };
    assert_eq!(
        go_on(100, 1000, 500),
        (CookieStage::Answering, CookieRules::All)
    );
    assert_eq!(
        go_on(21, 1000, 990),
        (CookieStage::Ending, CookieRules::All)
    );
    assert_eq!(
        go_on(100, 0, 0),
        (CookieStage::Off, CookieRules::ForOpenConnections)
    );
}

#[test]
fn an_idle_table_is_surveyed_once_and_one_that_fills_ever_more_often() {
    let (mut pace, mut now) = (Pace::default(), Instant::now());
    let mut is_due = |entries| {
        now += Duration::from_millis(25);
        pace.is_due(
            Fill {
                entries,
                limit: LIMIT,
            },
            Vigilance::default(),
            now,
        )
    };
    assert_eq!((0..1000).filter(|_| is_due(100)).count(), 1);
    let surveyed = Vec::from_iter((0..LIMIT).step_by(500).filter(|&it| is_due(it)));
    assert!(surveyed.len() < 100, "{}", surveyed.len());
    for pair in surveyed.windows(2) {
        assert!(pair[1] - pair[0] <= (LIMIT - pair[0]) / 4 + 500, "{pair:?}");
    }
}
