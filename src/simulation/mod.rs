//! Drives the real reconciler against a model kernel, from a seed.
//!
//! `SLUICE_SIMULATION_SEEDS=0..5000` runs it for longer, and `7..8` repeats one history. The order of
//! the daemon's hash maps is not seeded, so a rare failure may take several runs to come back.

mod floods;
mod followers;
mod kernel;
mod objects;
mod oracle;
mod packet;
mod scenarios;
mod steering;
mod traffic;
mod world;

use std::ops::Range;
use std::time::Duration;

use rayon::prelude::*;

use crate::model::Kind;
use crate::table::{Feature, MissingFeatures, Options};
use world::{Outcome, World};

/// A fault that the product could have, planted to show that the simulation would find it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    GracePeriodEndsEarly,
    LookupsAreNotRepeated,
    GarbageIsKept,
    TamperingGoesUnheard,
    /// The early drop and the conntrack cleaner hear of no edit.
    ListsAreToldOnce,
    ListEditsCutNothing,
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
            if world.one_in(12) {
                world.flood_with_syns();
            }
            run_a_while(&mut world, is_stormy)?;
        }
        (world.is_unreliable, world.poisoned) = (false, None);
        world.come_to_rest()?;
        world.send_packets(20)?;
        world.compare_with_the_decision()?;
        if spell % 6 == 5 {
            restart_without_reading(&mut world)?;
        }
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

/// Lists, policies or both cannot be read for a while, and the load may move to the other table.
fn restart_without_reading(world: &mut World) -> Outcome {
    const BOTH: [Kind; 2] = [Kind::SourceRangeList, Kind::SourceRangePolicy];
    let unreadable = world
        .objects
        .rng
        .choice([&BOTH[..1], &BOTH[1..], &BOTH])
        .unwrap();
    world.oracle.is_frozen = true;
    for kinds in [unreadable, unreadable, &[]] {
        world.options.owned ^= world.one_in(3);
        world.restart(kinds);
        world.come_to_rest()?;
        world.send_packets(20)?;
        world.compare_with_the_decision()?;
    }
    (world.oracle.is_frozen, world.oracle.lists_are_unreadable) = (false, false);
    Ok(())
}

fn compare_with_a_fresh_start(world: &mut World) -> Outcome {
    const LABELS: [&str; 4] = ["/office/", "/feed/", "/_nodes/", "/_pods/"];
    world.calm_down()?;
    let twin = world.fresh_twin()?;
    let ([ours], [fresh]) = (&world.kernel().tables[..], &twin.kernel().tables[..]) else {
        return Err("there is not exactly one table".into());
    };
    let (mut ours, mut fresh) = (ours.describe(), fresh.describe());
    // Patches depend on history, as does what has been written of the entries that expire.
    let has_timed_list = world.kernel().has_timed_list();
    if world.kernel().has_patched_list() || has_timed_list {
        let names_list = |fact: &String| LABELS.iter().any(|label| fact.contains(label));
        ours.retain(|it| !names_list(it));
        fresh.retain(|it| !names_list(it));
    }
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
        // A load always writes timeouts anew.
        events if ours.len() == fresh.len() && (events == 0 || has_timed_list) => Ok(()),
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
    let with_ranges = seeds()
        .step_by(3)
        .map(|seed| objects::FIRST_SEED_WITH_RANGES + seed);
    let failures = Vec::from_iter(seeds().chain(with_ranges))
        .into_par_iter()
        .filter_map(failure)
        .take_any(8)
        .collect::<Vec<_>>();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn planted_faults_are_found() {
    // The search starts at a seed that is known to show the fault, since each miss takes seconds.
    let faults = [
        (Fault::GracePeriodEndsEarly, ", but ", 1),
        (Fault::LookupsAreNotRepeated, ", but ", 12),
        (Fault::GarbageIsKept, "differs from a fresh one", 0),
        (Fault::TamperingGoesUnheard, "", 16),
        (Fault::ListsAreToldOnce, "every state", 16),
        (Fault::ListEditsCutNothing, "still connected", 4),
    ];
    faults
        .into_par_iter()
        .for_each(|(fault, symptom, first_seed)| {
            let shows =
                |&seed: &_| simulate(seed, Some(fault)).is_err_and(|it| it.contains(symptom));
            let seed = (first_seed..40).find(shows);
            assert!(seed.is_some(), "{fault:?}");
            println!("{fault:?} shows at {seed:?}, and its search began at {first_seed}");
        });
}
