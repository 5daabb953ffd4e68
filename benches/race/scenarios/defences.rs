//! What the defences against floods cost a forged SYN, and an honest connection.

use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use super::Scenario;
use crate::Options;
use crate::contestant::{Contestant, Running};
use crate::dataplane::connections::{Route, compare};
use crate::dataplane::floor::Floor;
use crate::dataplane::frames::{BATCH, Wire};
use crate::dataplane::{paired, take_turns};
use crate::figures::{Figure, Measure, Results, median};
use crate::rig::api_server::asset;
use crate::rig::daemon::Launch;
use crate::rig::flood::{FloodKind, NETWORKS, flooder};
use crate::rig::{Protocol, Service, V4, eventually};
use crate::stage::{Medium, Stage};
use crate::workload::{ADMITTED, PODS, Workload};

/// The floor keeps an entry for each SYN, and its table must not fill.
const MOST_ROUNDS: usize = 201;
const OPEN: u16 = 10_000;

fn service(number: u32, annotations: &[(&str, &str)]) -> Service {
    let service = Service::new(&format!("defended-{number}"), 100_000 + number).only(V4);
    let annotate = |it: Service, (key, value): &(&str, &str)| {
        it.annotation(&format!("kube-sluice/{key}"), value)
    };
    annotations.iter().fold(service.load_balancer(), annotate)
}

fn staged(services: &[&Service]) -> Stage {
    let stage = Stage::new(Workload::new(10), Medium::Files);
    for service in services {
        stage.apply_all(service.with_slices([stage.lab.pod(PODS[0])]));
    }
    stage
}

fn start<'a>(
    stage: &'a Stage,
    options: &Options,
    adjust: impl Fn(Launch) -> Launch,
) -> Running<'a> {
    let launch = adjust(stage.launch(Contestant::Sluice));
    let limit = Duration::from_secs(options.limit);
    Running::spawn_with(stage, Contestant::Sluice, &launch, limit).serving()
}

pub fn run(options: &Options, results: &mut Results) {
    let figures = [forged_syns(options), connections(options)].concat();
    for (measure, value) in figures {
        results.record(Figure {
            scenario: Scenario::Defences,
            workload: Workload::new(10).to_string(),
            contestant: Contestant::Sluice,
            measure,
            value,
            cut_short: false,
        });
    }
    results.write(&options.out);
}

/// Against plain NAT, which makes an entry for each and forwards it. The sender's share is
/// what a node takes that drops everything at once.
fn forged_syns(options: &Options) -> Vec<(Measure, f64)> {
    let web = service(1, &[("syn-cookies", "on")]);
    let Floor(floor) = &Floor::translating(&[web.lb(V4).ip()], &[]);
    let Floor(dropping) = &Floor::dropping();
    let stages = [staged(&[&web]), staged(&[&web])];
    let proxies = [
        start(&stages[0], options, |it| it),
        start(&stages[1], options, |it| it.arg("--early-drop=nftables")),
    ];
    let wires = [floor, &stages[0].lab, &stages[1].lab, dropping].map(|lab| {
        lab.switch.nft(&format!(
            "table netdev cookies {{
                chain ingress {{ type filter hook ingress device port11 priority 0; ip daddr {} drop; }}
            }}",
            NETWORKS[0]
        ));
        Wire::new(lab)
    });
    let (rounds, mut forged) = (options.rounds.min(MOST_ROUNDS), 0..);
    let samples = take_turns(wires.len(), rounds, |lane| {
        let syn = |number| {
            let IpAddr::V4(host) = flooder(V4, number) else {
                unreachable!();
            };
            wires[lane].frame(
                Protocol::Tcp,
                SocketAddrV4::new(host, number as u16 | 1024),
                web.lb(V4),
            )
        };
        wires[lane].send(&Vec::from_iter(forged.by_ref().take(BATCH).map(syn)))
    });
    let nearly_all = rounds * BATCH / 100 * 99;
    let arrivals = wires.map(|it| it.take_arrivals());
    assert!(
        arrivals[0] >= nearly_all && arrivals[1..] == [0, 0, 0],
        "{arrivals:?}"
    );
    for (proxy, by) in proxies.iter().zip(["bpf", "nftables"]) {
        let sent = format!("sluice_syn_cookies_sent_total{{by=\"{by}\"}}");
        eventually(&sent, || {
            proxy.daemon.metric(&sent) >= Some(nearly_all as f64)
        });
    }
    let net = |lane: usize| {
        Vec::from_iter(
            samples[lane]
                .iter()
                .zip(&samples[3])
                .map(|(all, sender)| all - sender),
        )
    };
    let ratio = |ours: &[f64], floor: &[f64]| paired(ours, floor, |ours, floor| ours / floor);
    vec![
        (Measure::ForgedSynInBpf, ratio(&net(1), &net(0))),
        (Measure::ForgedSynInNftables, ratio(&net(2), &net(0))),
        (Measure::FloorFirstPacket, median(net(0))),
        (
            Measure::ForgedSynWithSender,
            ratio(&samples[1], &samples[0]),
        ),
    ]
}

/// Against a plain Service under a release that has no defences.
fn connections(options: &Options) -> Vec<(Measure, f64)> {
    let plain = service(1, &[]);
    let rated = service(2, &[("source-rate-limit", "100000")]);
    let counted = [3, 4, 5].map(|it| service(it, &[("source-connection-limit", "20000")]));
    let with_cookies = service(6, &[("syn-cookies", "on")]);
    let stages = [
        staged(&[&plain]),
        staged(&[&plain]),
        staged(&[&rated, &counted[0], &counted[1], &counted[2]]),
        staged(&[&with_cookies]),
    ];
    let _proxies = [
        start(&stages[0], options, |it| {
            it.program(asset("kube-sluice-d9582a5"))
        }),
        start(&stages[1], options, |it| it),
        start(&stages[2], options, |it| it),
        start(&stages[3], options, |it| it),
    ];
    let lab = &stages[2].lab;
    lab.node()
        .netns
        .sysctl("netfilter/nf_conntrack_udp_timeout", "600");
    lab.attacker(FloodKind::ScatteredUdp, counted[1].lb(V4))
        .send(OPEN.into());
    let own = lab.attacker(FloodKind::ScatteredUdp, counted[2].lb(V4));
    (1..=OPEN).for_each(|port| own.send_from(SocketAddr::new(ADMITTED[0].into(), port)));
    let entries = lab.node().netns.conntrack_entries();
    assert!(entries >= 2 * u32::from(OPEN) / 100 * 99, "{entries}");

    let route = |stage: usize, service: &Service| Route {
        client: &stages[stage].lab.outside,
        source: Some(ADMITTED[0]),
        target: service.lb(V4),
    };
    let lanes = [
        (Measure::CalmConnection, route(1, &plain)),
        (Measure::RateLimitedConnection, route(2, &rated)),
        (Measure::CountedConnection, route(2, &counted[0])),
        (Measure::CountedAmongOthers, route(2, &counted[1])),
        (Measure::CountedAmongOwn, route(2, &counted[2])),
        (Measure::CookieConnection, route(3, &with_cookies)),
    ];
    let routes = [route(0, &plain)].into_iter().chain(lanes.map(|it| it.1));
    let (_, ratios) = compare(&Vec::from_iter(routes));
    lanes.map(|it| it.0).into_iter().zip(ratios).collect()
}
