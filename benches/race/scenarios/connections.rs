//! The cost of a new connection, with every contestant running at once on a node of its own.

use super::Scenario;
use crate::Options;
use crate::contestant::{Contestant, Running};
use crate::dataplane::connections::{Route, compare};
use crate::dataplane::floor::Floor;
use crate::figures::{Figure, Measure, Results};
use crate::rig::Lab;
use crate::stage::{Medium, Stage};
use crate::workload::Workload;

/// From a pod to a ClusterIP, and from outside through source ranges.
pub fn run(options: &Options, workload: Workload, results: &mut Results) {
    let contestants = options.contestants.iter();
    let stages = Vec::from_iter(contestants.map(|&it| (it, Stage::new(workload, Medium::Api))));
    let (mut labs, mut started) = (Vec::new(), Vec::new());
    for (contestant, stage) in &stages {
        let launch = stage.launch(*contestant);
        let mut proxy =
            Running::spawn_with(stage, *contestant, &launch, options.limit(*contestant));
        if proxy.wait_until_serving().is_some() {
            proxy.wait_until_calm();
            labs.push(&stage.lab);
            started.push((*contestant, proxy));
        }
    }
    let (inside, outside) = (stages[0].1.last(), stages[0].1.admitted());
    let Floor(floor) = &Floor::translating(&[inside.target.ip()], &[outside.target.ip()]);
    labs.insert(0, floor);

    let mut record = |contestant, measure, value| {
        results.record(Figure {
            scenario: Scenario::Connections,
            workload: workload.to_string(),
            contestant,
            measure,
            value,
            cut_short: false,
        })
    };
    for (expected, measure) in [
        (inside, Measure::PodConnection),
        (outside, Measure::GuardedConnection),
    ] {
        let routes = labs.iter().map(|lab: &&Lab| Route {
            client: match expected.source {
                None => &lab.pod("client").netns,
                Some(_) => &lab.outside,
            },
            source: expected.source,
            target: expected.target,
        });
        let (floor_time, ratios) = compare(&Vec::from_iter(routes));
        for ((contestant, _), ratio) in started.iter().zip(ratios) {
            record(*contestant, measure, ratio);
        }
        if measure == Measure::PodConnection {
            record(Contestant::Sluice, Measure::FloorConnection, floor_time);
        }
    }
    results.write(&options.out);
}
