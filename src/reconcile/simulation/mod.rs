//! Drives the real reconciler against a model kernel, from a seed.
//!
//! `SLUICE_SIMULATION_SEEDS=0..5000` runs it for longer, and `7..8` repeats one failure.

mod kernel;
mod objects;
mod oracle;
mod packet;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde_json::json;

use crate::model::{Change, Kind, Protocol};
use crate::policy::FrontendKey;
use crate::policy::fixtures::{self, id};
use crate::ruleset::{Feature, MissingFeatures, Options};
use packet::Fate;
use world::{Outcome, World};

/// A fault that the product could have, planted to show that the simulation would find it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    GracePeriodEndsEarly,
    LookupsAreNotRepeated,
    GarbageIsKept,
    TamperingGoesUnheard,
}

fn seeds() -> Range<u64> {
    let text = std::env::var("SLUICE_SIMULATION_SEEDS").unwrap_or("0..6".into());
    let (first, end) = text.split_once("..").expect("a range such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

fn simulate(seed: u64, fault: Option<Fault>) -> Outcome {
    let mut missing = MissingFeatures::default();
    if seed % 3 == 2 {
        missing.insert(Feature::Fib);
    }
    let options = Options {
        missing,
        iptables_behaviour: seed % 2 == 1,
        drops_stray_segments: seed % 2 == 1,
        ..Options::default()
    };
    let mut world = World::new(seed, options, fault);
    world.come_to_rest()?;
    for spell in 0..24 {
        let is_stormy = spell % 4 == 3;
        world.is_unreliable = is_stormy;
        for _ in 0..world.objects.rng.u8(1..4) {
            let changes = world.objects.edit();
            world.apply(changes);
            run_a_while(&mut world, is_stormy)?;
        }
        (world.is_unreliable, world.poisoned) = (false, None);
        world.come_to_rest()?;
        world.send_packets(20)?;
        if spell % 8 == 7 {
            compare_with_a_fresh_start(&mut world)?;
        }
    }
    Ok(())
}

fn run_a_while(world: &mut World, is_stormy: bool) -> Outcome {
    match world.objects.rng.u8(..if is_stormy { 6 } else { 1 }) {
        1 | 2 if !world.options.owned => world.tamper(),
        3 => {
            (world.poisoned, world.oracle.excuses_losses) = (
                world
                    .objects
                    .rng
                    .choice(["pinnable4", "prefixes4", "list6"]),
                true,
            )
        }
        4 if world.one_in(3) => {
            world.options.owned ^= true;
            world.restart(&[]);
        }
        _ => {}
    }
    for _ in 0..world.objects.rng.u8(..60) {
        world.step()?;
        // Grace periods are slow, so several commits fall within one.
        if world.one_in(10) {
            world.end_grace_period();
        }
        if world.one_in(10) {
            world.pass_time(Duration::from_millis(300));
        }
        if world.one_in(150) {
            world.restart(&[]);
        }
    }
    Ok(())
}

fn compare_with_a_fresh_start(world: &mut World) -> Outcome {
    let twin = world.fresh_twin()?;
    let ([ours], [fresh]) = (&world.kernel().tables[..], &twin.kernel().tables[..]) else {
        return Err("there is not exactly one table".into());
    };
    let (ours, fresh) = (ours.describe(), fresh.describe());
    if let Some(fact) = ours
        .iter()
        .find(|it| !fresh.contains(it))
        .or_else(|| fresh.iter().find(|it| !ours.contains(it)))
    {
        return Err(format!("the table differs from a fresh one in {fact}"));
    }
    let before = world.events;
    world.restart(&[]);
    world.come_to_rest()?;
    match world.events - before {
        0 if ours.len() == fresh.len() => Ok(()),
        events => Err(format!(
            "{} facts for {}, and a restart made {events} events",
            ours.len(),
            fresh.len()
        )),
    }
}

#[test]
fn no_history_admits_a_stranger_or_loses_a_client() {
    let failure = |seed| {
        simulate(seed, None)
            .err()
            .map(|fault| format!("seed {seed}: {fault}"))
    };
    let failures = Vec::from_iter(seeds().filter_map(failure).take(8));
    assert!(
        failures.is_empty(),
        "{}",
        failures.join(
            "
"
        )
    );
}

#[test]
fn planted_faults_are_found() {
    for (fault, symptom) in [
        (Fault::GracePeriodEndsEarly, ", but "),
        (Fault::LookupsAreNotRepeated, ", but "),
        (Fault::GarbageIsKept, "differs from a fresh one"),
        (Fault::TamperingGoesUnheard, ""),
    ] {
        let mut found = (0..40).filter_map(|seed| simulate(seed, Some(fault)).err());
        assert!(found.any(|it| it.contains(symptom)), "{fault:?}");
    }
}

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
    }
}

fn is_served(world: &mut World, source: &str, frontend: FrontendKey) -> bool {
    matches!(
        world.send(source.parse().unwrap(), frontend).unwrap().1,
        Fate::Sent { .. }
    )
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
            match world.send([192, 0, 2, 1].into(), frontend).unwrap().1 {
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
        world.come_to_rest().unwrap();
        assert!(world.reconciler.keeps_policies());
        for frontend in [old, new] {
            assert!(
                !is_served(&mut world, "192.0.2.1", frontend)
                    && is_served(&mut world, "192.0.2.70", frontend)
            );
        }
        world.restart(&BOTH);
    }
    world.come_to_rest().unwrap();

    // They can be read again, and are gone.
    let relisted = BOTH.map(|kind| [Change::ListBegins(kind), Change::ListEnds(kind)]);
    world.apply(relisted.concat());
    world.come_to_rest().unwrap();
    assert!(!world.reconciler.keeps_policies() && is_served(&mut world, "192.0.2.1", old));
}
