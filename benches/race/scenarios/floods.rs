//! What honest clients get through a node that is flooded at rising rates.

use std::time::{Duration, Instant};

use super::Scenario;
use super::clients::{PATIENCE, honest_clients};
use crate::Options;
use crate::contestant::{Contestant, Running};
use crate::figures::{Figure, Measure, Results, quantile};
use crate::rig::flood::FloodKind;
use crate::rig::{Endpoint, Lab, Service, V4};
use crate::stage::{Medium, Stage};
use crate::workload::{PODS, Workload};

/// With fewer, masquerading would run out of ports before conntrack did of entries.
const ENDPOINTS: u8 = 10;

pub fn run(options: &Options, results: &mut Results) {
    for &kind in &options.flood_kinds {
        for &contestant in &options.contestants {
            heat(options, kind, contestant, results);
            results.write(&options.out);
        }
    }
}

fn heat(options: &Options, kind: FloodKind, contestant: Contestant, results: &mut Results) {
    let stage = Stage::new(Workload::new(10), Medium::Api);
    let lab = &stage.lab;
    let services = [("flooded", 100_001), ("bystander", 100_002)];
    let services =
        services.map(|(name, number)| Service::new(name, number).only(V4).load_balancer());
    for (service, pod) in services.iter().zip(PODS) {
        let endpoints = (1..=ENDPOINTS).map(|it| Endpoint::alias(lab.pod(pod), it));
        stage.apply_all(service.with_slices(endpoints));
    }
    let _proxy = Running::spawn(&stage, contestant, options.limit(contestant)).serving();
    let targets = services.map(|it| it.lb(V4));
    for target in targets {
        lab.outsider().tcp(target).wait_for_answer();
    }
    give_uplink_a_queue(lab);

    let (runtime, step) = (
        lab.outside.runtime(),
        Duration::from_secs(options.flood_step),
    );
    let mut attacker = lab.attacker(kind, targets[0]);
    for (round, &rate) in (0..).zip(&options.flood_rates) {
        let (flood, began) = (attacker.start(rate), Instant::now());
        let clients = targets.map(|it| runtime.spawn(honest_clients(it, round, step)));
        let mut fullest = 0;
        while began.elapsed() < step {
            fullest = fullest.max(lab.node().netns.conntrack_entries());
            std::thread::sleep(Duration::from_millis(50));
        }
        let achieved = f64::from(flood.sent()) / began.elapsed().as_secs_f64();
        let [own, bystanders] = clients.map(|it| runtime.block_on(it).unwrap());
        attacker = flood.finish();

        let workload = format!("{}, {rate} a second", kind.in_words());
        eprintln!("        {workload}");
        let mut record = |measure, value, cut_short| {
            results.record(Figure {
                scenario: Scenario::Floods,
                workload: workload.clone(),
                contestant,
                measure,
                value,
                cut_short,
            });
        };
        record(Measure::FloodRate, achieved, false);
        record(Measure::FullestConntrack, fullest.into(), false);
        for (times, [rate, share, tail]) in [
            (own, [Measure::OwnRate, Measure::OwnShare, Measure::OwnP99]),
            (
                bystanders,
                [
                    Measure::BystanderRate,
                    Measure::BystanderShare,
                    Measure::BystanderP99,
                ],
            ),
        ] {
            let served = times.iter().flatten().count() as f64;
            record(rate, served / step.as_secs_f64(), false);
            record(share, served / times.len() as f64, false);
            let times = times.iter().map(|it| it.unwrap_or(PATIENCE).as_secs_f64());
            let p99 = quantile(times.collect(), 0.99);
            record(tail, p99, p99 >= PATIENCE.as_secs_f64());
        }
    }
}

/// As a card has: a ring that overflows, and a thread that reads it. Otherwise the node would handle
/// each frame inside the call that sends it, and no flood could be too fast for it.
fn give_uplink_a_queue(lab: &Lab) {
    lab.switch
        .exec("ethtool", &["-K", "port11", "tso", "off"], "");
    let script = "ethtool -K eth0 gro on && mount -o remount,rw /sys && echo 1 >/sys/class/net/eth0/threaded";
    lab.node().netns.exec("sh", &["-c", script], "");
}
