//! The whole cost of open connections, against a node that has nothing but a DNAT rule.

use std::time::{Duration, Instant};

use super::Scenario;
use crate::Options;
use crate::contestant::{Contestant, Running};
use crate::dataplane::floor::Floor;
use crate::dataplane::lane::{FLOWS, Lane, MANY_FLOWS, Targets, Traffic, unlisted_source};
use crate::dataplane::{over_first, take_turns};
use crate::figures::{Figure, Measure, Results, median};
use crate::rig::Daemon;
use crate::stage::{Medium, Stage};
use crate::workload::Workload;

const SETUPS: [(&str, &str); 2] = [
    ("--proxy-mode=iptables", "iptables mode's behaviour"),
    ("--proxy-mode=nftables", "nftables mode's behaviour"),
];

pub fn run(options: &Options, results: &mut Results) {
    let (targets, limit) = (Targets::new(), Duration::from_secs(options.limit));
    let staged = |medium| {
        let stage = Stage::new(Workload::new(10), medium);
        stage.apply_all(targets.objects(&stage.lab));
        stage
    };
    let Floor(floor) = &Floor::translating(&targets.addresses(), &[]);
    let mut rivals = options.contestants.clone();
    rivals.retain(|it| *it != Contestant::Sluice);
    let stages = Vec::from_iter(rivals.iter().map(|_| staged(Medium::Api)));
    let spawn = |(stage, &rival)| Running::spawn(stage, rival, limit).serving();
    let _proxies = Vec::from_iter(stages.iter().zip(&rivals).map(spawn));

    for (flag, workload) in SETUPS {
        let stage = staged(Medium::Files);
        let launch = stage.launch(Contestant::Sluice).args(["--fast-path", flag]);
        let proxy = Running::spawn_with(&stage, Contestant::Sluice, &launch, limit).serving();
        let labs = [floor, &stage.lab].into_iter();
        let labs = labs.chain(stages.iter().map(|it| &it.lab));
        let mut lanes = Vec::from_iter(labs.map(|lab| Lane::new(lab, &targets, unlisted_source)));
        let mut record = |measure, values: &[f64]| {
            for (&contestant, &value) in [Contestant::Sluice].iter().chain(&rivals).zip(values) {
                results.record(Figure {
                    scenario: Scenario::FastPath,
                    workload: workload.into(),
                    contestant,
                    measure,
                    value,
                    cut_short: false,
                });
            }
        };
        eprintln!("        {workload}");

        let mut transfers = Vec::from_iter(lanes.iter().map(Lane::open_transfer));
        warm_up(&proxy.daemon, 1, || {
            (transfers.iter_mut()).for_each(|it| _ = it.seconds_per_gigabyte())
        });
        let bulk = take_turns(lanes.len(), options.rounds, |it| {
            transfers[it].seconds_per_gigabyte()
        });
        record(Measure::BulkTcp, &over_first(&bulk));
        record(Measure::FloorBulkTcp, &[median(bulk[0].clone())]);
        let exchanges = take_turns(lanes.len(), options.rounds, |it| {
            transfers[it].seconds_per_exchange()
        });
        record(Measure::Exchange, &over_first(&exchanges));

        for (traffic, flows, measure) in [
            (Traffic::NoService, 0, Measure::MissedPacket),
            (Traffic::OpenService, FLOWS, Measure::FlowPacket),
            (Traffic::ManyFlows, MANY_FLOWS, Measure::ManyFlowsPacket),
        ] {
            lanes.iter_mut().for_each(|lane| lane.prepare(traffic));
            warm_up(&proxy.daemon, flows, || {
                lanes.iter_mut().for_each(|lane| _ = lane.send_batch())
            });
            lanes.iter().for_each(Lane::forget_arrivals);
            let samples = take_turns(lanes.len(), options.rounds, |it| lanes[it].send_batch());
            (lanes.iter()).for_each(|lane| lane.assert_arrivals(options.rounds));
            record(measure, &over_first(&samples));
            if traffic == Traffic::OpenService {
                record(Measure::FloorPacket, &[median(samples[0].clone())]);
            }
        }
        results.write(&options.out);
    }
}

/// Sends until so many flows are on the fast path. They are found by sampling, so the last few of
/// thousands can take minutes, and are not waited for.
fn warm_up(daemon: &Daemon, flows: u16, mut send: impl FnMut()) {
    let began = Instant::now();
    loop {
        let turn = Instant::now();
        while turn.elapsed() < Duration::from_secs(3) {
            send();
        }
        let fast = daemon.metric("sluice_fast_path_flows").unwrap();
        if fast >= f64::from(flows - flows / 200) {
            return;
        }
        let is_late = began.elapsed() > Duration::from_secs(120);
        assert!(!is_late, "only {fast} of {flows} flows are fast");
    }
}
