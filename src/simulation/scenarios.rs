//! Histories that are written out, because chance would seldom find them.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::objects::filler_entries;
use super::packet::Fate;
use super::world::World;
use crate::flood::Handshake;
use crate::model::{Change, FrontendKey, Kind, ObjectId, Protocol, Span};
use crate::plan::fixtures::{self, id};
use crate::table::Options;

fn serve(world: &mut World, name: &str, number: u8, endpoints: u16) -> FrontendKey {
    let address = format!("198.18.0.{number}");
    let pods = (0..endpoints)
        .map(|pod| json!({"addresses": [format!("10.{number}.{}.{}", pod / 200, 1 + pod % 200)]}));
    world.apply(vec![
        fixtures::apply(Kind::Service, &fixtures::service(name, number, &[&address])),
        fixtures::apply(
            Kind::EndpointSlice,
            &fixtures::slice(name, name, "TCP", &Vec::from_iter(pods)),
        ),
    ]);
    FrontendKey {
        address: address.parse().unwrap(),
        protocol: Protocol::Tcp,
        port: 80,
        span: Span::Declared,
    }
}

fn is_served(world: &mut World, source: &str, frontend: FrontendKey) -> bool {
    matches!(
        world.send(source.parse().unwrap(), frontend).unwrap(),
        Fate::Sent { .. }
    )
}

fn is_served_now(world: &mut World, source: &str, frontend: FrontendKey) -> bool {
    world.states.drain(..world.states.len() - 1);
    is_served(world, source, frontend)
}

#[test]
fn a_small_change_overtakes_a_large_one() {
    let mut world = World::new(1, Options::default(), None);
    world.come_to_rest().unwrap();
    serve(&mut world, "s1", 1, 3000);
    (0..6).for_each(|_| _ = world.step().unwrap());
    serve(&mut world, "s2", 2, 1);
    assert_eq!(world.reconciler.acknowledged(&id("s2")), None);
    (0..6).for_each(|_| _ = world.step().unwrap());
    assert!(world.reconciler.acknowledged(&id("s2")).is_some());
    assert!(
        world.reconciler.is_pending(&id("s1"))
            && world.reconciler.acknowledged(&id("s1")).is_none()
    );
}

#[test]
fn a_service_that_changes_without_pause_holds_up_neither_a_load_nor_readiness() {
    let mut world = World::new(1, Options::default(), None);
    let (calm, gone) = (serve(&mut world, "s1", 1, 2), serve(&mut world, "s2", 2, 2));
    serve(&mut world, "s3", 3, 1000);
    world.come_to_rest().unwrap();
    world.apply(vec![Change::Delete(Kind::Service, id("s2"))]);
    world.restart(&[]);
    for edit in 0..400 {
        let mut restless = fixtures::service("s3", 3, &["198.18.0.3"]);
        let port = |number| json!({"name": format!("p{number}"), "port": 1000 + edit + number});
        restless["spec"]["ports"] = (0..200).map(port).collect();
        world.apply(vec![fixtures::apply(Kind::Service, &restless)]);
        (0..3).for_each(|_| _ = world.step().unwrap());
        world.end_grace_period();
    }
    assert_eq!(world.reconciler.acknowledged(&id("s3")), None);
    assert!(world.is_ready);
    assert!(is_served(&mut world, "192.0.2.1", calm));
    assert!(!is_served(&mut world, "192.0.2.1", gone));

    world.come_to_rest().unwrap();
    assert!(world.reconciler.acknowledged(&id("s3")).is_some());
}

#[test]
fn every_backend_gets_connections_as_a_pool_grows_and_shrinks_through_the_widths() {
    let mut world = World::new(1, Options::default(), None);
    for endpoints in (1..=18).chain([33, 16, 5, 1]) {
        let frontend = serve(&mut world, "s1", 1, endpoints);
        world.come_to_rest().unwrap();
        let mut counts = BTreeMap::<_, u32>::new();
        for _ in 0..100 * endpoints {
            match world.send([192, 0, 2, 1].into(), frontend).unwrap() {
                Fate::Sent { to, .. } => *counts.entry(to).or_default() += 1,
                fate => panic!("{fate:?} with {endpoints} endpoints"),
            }
        }
        assert_eq!(counts.len(), usize::from(endpoints));
        assert!(
            counts.values().all(|it| (60..140).contains(it)),
            "{counts:?}"
        );
    }
}

#[test]
fn policies_that_cannot_be_read_after_a_restart_stay_in_force() {
    const BOTH: [Kind; 2] = [Kind::SourceRangeList, Kind::SourceRangePolicy];
    let mut world = World::new(1, Options::default(), None);
    let old = serve(&mut world, "s1", 1, 2);
    world.apply(vec![
        fixtures::list("feed", json!({"ranges": ["192.0.2.0/26"]})),
        fixtures::policy("policy", json!({"deny": ["feed"]})),
    ]);
    world.come_to_rest().unwrap();

    world.restart(&BOTH);
    let new = serve(&mut world, "s2", 2, 2);
    for _ in 0..2 {
        // The oracle knows nothing of kept policies.
        world.oracle.excuses_losses = true;
        world.come_to_rest().unwrap();
        assert!(world.reconciler.keeps_policies());
        for frontend in [old, new] {
            let served = ["192.0.2.1", "192.0.2.70"].map(|it| is_served(&mut world, it, frontend));
            assert_eq!(served, [false, true], "{frontend}");
        }
        world.restart(&BOTH);
    }
    world.oracle.excuses_losses = true;
    world.come_to_rest().unwrap();

    // They can be read again, and are gone.
    world.oracle.excuses_losses = true;
    let relisted = BOTH.map(|kind| [Change::ListBegins(kind), Change::ListEnds(kind)]);
    world.apply(relisted.concat());
    world.come_to_rest().unwrap();
    assert!(!world.reconciler.keeps_policies() && is_served(&mut world, "192.0.2.1", old));
}

#[test]
fn renaming_a_list_changes_no_verdict_in_whatever_order_its_pieces_arrive() {
    const ORDERS: [[usize; 3]; 6] = [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ];
    let mut ranges = filler_entries(300);
    ranges.push("192.0.2.0/26".into());
    let list = |name| fixtures::list(name, json!({"ranges": ranges}));
    for user in ["deny", "allow", "deny-lists", "allow-lists"] {
        let naming = |list: &str| match user {
            "deny" | "allow" => vec![fixtures::policy("policy", json!({user: [list]}))],
            _ => Vec::from_iter((1..=2).map(|number| {
                let address = format!("198.18.0.{number}");
                let mut service = fixtures::service(&format!("s{number}"), number, &[&address]);
                service["metadata"]["annotations"] = json!({format!("kube-sluice/{user}"): list});
                fixtures::apply(Kind::Service, &service)
            })),
        };
        for (seed, order) in (0..).zip(ORDERS) {
            let mut world = World::new(seed, Options::default(), None);
            serve(&mut world, "s1", 1, 2);
            serve(&mut world, "s2", 2, 2);
            world.apply([vec![list("old")], naming("old")].concat());
            world.come_to_rest().unwrap();

            world.oracle.is_frozen = true;
            let deletion = Change::Delete(Kind::SourceRangeList, ObjectId::new("", "old"));
            let pieces = [vec![list("new")], naming("new"), vec![deletion]];
            for change in order.into_iter().flat_map(|it| pieces[it].clone()) {
                world.apply(vec![change]);
                for _ in 0..world.objects.rng.u8(..30) {
                    let outcome = world.step().and_then(|_| world.send_packets(10));
                    assert_eq!(outcome, Ok(()), "{user} {order:?}");
                    world.pass_time(Duration::from_millis(10));
                    world.end_grace_period();
                }
            }
            let outcome = world.come_to_rest().and_then(|()| world.send_packets(100));
            assert_eq!(outcome, Ok(()), "{user} {order:?}");
            let mut sets = world.kernel().tables[0].sets.keys();
            assert!(!sets.any(|name| name.contains("/old/")), "{user} {order:?}");
        }
    }
}

#[test]
fn a_list_that_is_edited_without_pause_holds_up_neither_readiness_nor_a_service() {
    let mut world = World::new(1, Options::default(), None);
    let edit = |world: &mut World, round: u32| {
        let mut ranges = filler_entries(2000);
        ranges.extend(["192.0.2.1".into(), format!("203.0.114.{}", round % 256)]);
        world.apply(vec![fixtures::list("feed", json!({"ranges": ranges}))]);
        (0..4).for_each(|_| _ = world.step().unwrap());
        world.end_grace_period();
    };
    let first = serve(&mut world, "s1", 1, 2);
    world.apply(vec![fixtures::policy("policy", json!({"deny": ["feed"]}))]);
    edit(&mut world, 0);
    world.restart(&[]);
    assert!((1..200).any(|round| {
        edit(&mut world, round);
        world.is_ready
    }));
    assert!(
        is_served(&mut world, "192.0.2.2", first) && !is_served(&mut world, "192.0.2.1", first)
    );

    let events = world.events;
    serve(&mut world, "s2", 2, 2);
    (200..206).for_each(|round| edit(&mut world, round));
    assert!(world.reconciler.acknowledged(&id("s2")).is_some());
    assert!(world.events - events < 500, "an edit rewrote the list");
}

#[test]
fn a_ban_ends_by_the_time_of_day_though_the_clock_is_set() {
    let hour = SignedDuration::from_hours(1);
    for (jump, is_over_after) in [(hour / 2, 1800), (-hour, 7200)] {
        let mut world = World::new(1, Options::default(), None);
        let frontend = serve(&mut world, "s1", 1, 2);
        let ends = Timestamp::constant((world.objects.time + hour).as_second(), 0);
        let entries = json!([{"range": "192.0.2.1", "expires": ends}]);
        world.apply(vec![
            fixtures::list("feed", json!({"entries": entries})),
            fixtures::policy("policy", json!({"deny": ["feed"]})),
        ]);
        world.come_to_rest().unwrap();
        world.set_clock(jump);
        world.come_to_rest().unwrap();

        // The daemon takes no step from here on.
        world.pass_time(Duration::from_secs(is_over_after - 10));
        assert!(!is_served_now(&mut world, "192.0.2.1", frontend));
        world.pass_time(Duration::from_secs(20));
        assert!(is_served_now(&mut world, "192.0.2.1", frontend));
    }
}

#[test]
fn a_service_that_crowds_conntrack_turns_away_only_its_own_outsiders_and_only_meanwhile() {
    let mut world = World::new(2, Options::default(), None);
    let (flooded, other) = (serve(&mut world, "s1", 1, 2), serve(&mut world, "s2", 2, 2));
    world.come_to_rest().unwrap();
    let served = |world: &mut World| {
        world.come_to_rest().unwrap();
        world.compare_with_the_decision().unwrap();
        let visits = [
            ("192.0.2.1", flooded),
            ("192.0.2.70", flooded),
            ("192.0.2.1", other),
        ];
        visits.map(|(source, frontend)| is_served(world, source, frontend))
    };
    let attacker = ["192.0.2.1".parse().unwrap()];
    for (entries, expected) in [
        (200_000, [true, true, true]),
        (220_000, [false, true, true]),
        (240_000, [false, false, true]),
    ] {
        world.oracle.excuses_losses = true;
        world.survey((flooded, &attacker), entries, Handshake::Done);
        assert_eq!(served(&mut world), expected, "{entries}");
    }

    // The first survey of a new process comes before its first write.
    let events = world.events;
    world.restart(&[]);
    world.survey((flooded, &attacker), 240_000, Handshake::Done);
    assert_eq!(served(&mut world), [false, false, true]);
    assert_eq!(world.events, events);

    world.oracle.excuses_losses = true;
    world.calm_down().unwrap();
    assert_eq!(served(&mut world), [true; 3]);
    assert_eq!(
        world.reconciler.acknowledged(&id("s1")).unwrap().flood,
        None
    );
}

#[test]
fn cookies_outlast_a_restart_that_sees_no_flood_and_end_by_themselves() {
    let mut world = World::new(2, Options::default(), None);
    let frontend = serve(&mut world, "s1", 1, 20);
    world.come_to_rest().unwrap();
    let has_cookies = |world: &mut World| {
        world.come_to_rest().unwrap();
        world.compare_with_the_decision().unwrap();
        let plan = world.reconciler.acknowledged(&id("s1")).unwrap();
        assert_eq!(
            plan.has_cookies(),
            world.kernel().tables[0]
                .chains
                .contains_key("cookies-forward")
        );
        plan.has_cookies()
    };
    let forged = ["100.64.0.1".parse().unwrap()];
    world.survey((frontend, &forged), 10_000, Handshake::Done);
    assert!(!has_cookies(&mut world));
    world.survey((frontend, &forged), 10_000, Handshake::AwaitsClient);
    assert!(has_cookies(&mut world));

    let events = world.events;
    world.restart(&[]);
    assert!(has_cookies(&mut world));
    assert_eq!(world.events, events);
    world.calm_down().unwrap();
    assert!(!has_cookies(&mut world));
}
