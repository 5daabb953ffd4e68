//! What clients get while one of ten backends dies unannounced, and what watching for that costs.

use std::time::{Duration, Instant};

use super::Scenario;
use super::clients::honest_clients;
use crate::Options;
use crate::contestant::{Contestant, Running};
use crate::dataplane::connections::{Route, compare};
use crate::figures::{Figure, Measure, Results};
use crate::rig::api_server::asset;
use crate::rig::{Endpoint, Lab, Protocol, Service, V4};
use crate::stage::{Medium, Stage};
use crate::workload::{PODS, Workload};

/// Less than Kubernetes takes to notice a dead node.
const OUTAGE: Duration = Duration::from_secs(30);
/// A request that takes longer has lost a SYN.
const SLOW: Duration = Duration::from_millis(900);
const BUSY_FOR: Duration = Duration::from_secs(20);

fn service() -> Service {
    (Service::new("mortal", 100_001).only(V4).load_balancer()).ports(&[(Protocol::Tcp, 80)])
}

/// Nine are in the first pod, and one in the second.
fn staged(workload: Workload, medium: Medium) -> Stage {
    let stage = Stage::new(workload, medium);
    let lasting = (1..=9).map(|it| Endpoint::alias(stage.lab.pod(PODS[0]), it));
    stage.apply_all(service().with_slices(lasting.chain([stage.lab.pod(PODS[1]).into()])));
    stage
}

pub fn run(options: &Options, results: &mut Results) {
    let mut record = |workload: String, contestant, figures: Vec<(Measure, f64)>| {
        eprintln!("        {workload}");
        for (measure, value) in figures {
            results.record(Figure {
                scenario: Scenario::Failover,
                workload: workload.clone(),
                contestant,
                measure,
                value,
                cut_short: false,
            });
        }
        results.write(&options.out);
    };
    for (death, rule) in [
        ("silent", "drop"),
        ("refusing", "meta l4proto tcp reject with tcp reset"),
    ] {
        for &contestant in &options.contestants {
            let figures = outage(options, contestant, rule);
            record(
                format!("one of ten backends {death} for 30 s"),
                contestant,
                figures,
            );
        }
    }
    let cost = vec![(Measure::WatchedConnection, connection_cost(options))];
    record(Workload::new(10).to_string(), Contestant::Sluice, cost);
    for services in [100, options.services[options.services.len() - 1]] {
        let workload = Workload::new(services);
        let cpu = vec![(Measure::Cpu, cpu_while_busy(options, workload))];
        record(workload.to_string(), Contestant::Sluice, cpu);
    }
}

fn outage(options: &Options, contestant: Contestant, rule: &str) -> Vec<(Measure, f64)> {
    let stage = staged(Workload::new(10), Medium::Api);
    let (lab, target) = (&stage.lab, service().lb(V4));
    let _proxy = Running::spawn(&stage, contestant, options.limit(contestant)).serving();
    lab.outsider().tcp(target).wait_for_pod(PODS[1]);
    let (runtime, dying) = (lab.outside.runtime(), &lab.pod(PODS[1]).netns);
    let calm = runtime.block_on(runtime.spawn(honest_clients(target, 0, Duration::from_secs(2))));
    assert!(calm.unwrap().iter().all(Option::is_some));

    dying.nft(&format!(
        "table inet death {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
    ));
    let times = runtime
        .block_on(runtime.spawn(honest_clients(target, 1, OUTAGE)))
        .unwrap();
    dying.nft("delete table inet death");
    let failed = times.iter().filter(|it| it.is_none()).count();
    let slow = times.iter().flatten().filter(|&&it| it > SLOW).count();
    let mut figures = vec![
        (Measure::Requests, times.len() as f64),
        (Measure::FailedRequests, failed as f64),
        (Measure::SlowRequests, slow as f64),
    ];
    figures.extend(
        times
            .iter()
            .flatten()
            .max()
            .map(|it| (Measure::SlowestRequest, it.as_secs_f64())),
    );
    if contestant == Contestant::Sluice {
        figures.push((Measure::Return, time_to_return(lab)));
    }
    figures
}

fn time_to_return(lab: &Lab) -> f64 {
    let (began, probe) = (Instant::now(), lab.outsider().tcp(service().lb(V4)));
    while probe.once().pod() != Some(PODS[1]) {
        assert!(began.elapsed() < 2 * OUTAGE, "the backend never came back");
        std::thread::sleep(Duration::from_millis(5));
    }
    began.elapsed().as_secs_f64()
}

/// Against a release that samples no handshakes.
fn connection_cost(options: &Options) -> f64 {
    let stages = [(); 2].map(|()| staged(Workload::new(10), Medium::Files));
    let limit = Duration::from_secs(options.limit);
    let release = stages[0]
        .launch(Contestant::Sluice)
        .program(asset("kube-sluice-d9582a5"));
    let _proxies = [
        Running::spawn_with(&stages[0], Contestant::Sluice, &release, limit).serving(),
        Running::spawn(&stages[1], Contestant::Sluice, limit).serving(),
    ];
    let routes = stages.each_ref().map(|stage| Route {
        client: stage.client(),
        source: None,
        target: service().cluster_ip(V4),
    });
    compare(&routes).1[0]
}

/// The daemon's CPU seconds for each second of the same traffic.
fn cpu_while_busy(options: &Options, workload: Workload) -> f64 {
    let stage = staged(workload, Medium::Files);
    let proxy = Running::spawn(
        &stage,
        Contestant::Sluice,
        Duration::from_secs(options.limit),
    )
    .serving();
    // The start's memory goes back to the system meanwhile.
    std::thread::sleep(Duration::from_secs(3));
    let (runtime, before) = (stage.lab.outside.runtime(), proxy.tree.cpu());
    let times = runtime.block_on(runtime.spawn(honest_clients(service().lb(V4), 0, BUSY_FOR)));
    assert!(times.unwrap().iter().all(Option::is_some));
    (proxy.tree.cpu() - before).div_duration_f64(BUSY_FOR)
}
