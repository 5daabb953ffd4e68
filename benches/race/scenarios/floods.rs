//! What honest clients get through a node that is flooded at rising rates.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::task::JoinSet;

use super::Scenario;
use crate::Options;
use crate::contestant::{Contestant, Running};
use crate::figures::{Figure, Measure, Results, quantile};
use crate::packets::tcp_socket;
use crate::rig::flood::FloodKind;
use crate::rig::{Endpoint, Lab, Service, V4};
use crate::stage::{Medium, Stage};
use crate::workload::{PODS, Workload};

/// To each of the two Services. Each is a connection of its own, from an address of its own.
const REQUESTS_PER_SECOND: u32 = 200;
/// Enough for one lost SYN.
const PATIENCE: Duration = Duration::from_secs(2);
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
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

/// How long each request took, if it was answered. None waits for another.
async fn honest_clients(
    target: SocketAddr,
    round: u32,
    duration: Duration,
) -> Vec<Option<Duration>> {
    let count = REQUESTS_PER_SECOND * duration.as_secs() as u32;
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / REQUESTS_PER_SECOND);
    let mut requests = JoinSet::new();
    for number in 0..count {
        ticks.tick().await;
        let source = Ipv4Addr::from_bits(FIRST_CLIENT.to_bits() + round * count + number);
        requests.spawn(async move {
            let began = Instant::now();
            let answer = tokio::time::timeout(PATIENCE, request(source, target)).await;
            matches!(answer, Ok(Ok(1..))).then(|| began.elapsed())
        });
    }
    requests.join_all().await
}

async fn request(source: Ipv4Addr, target: SocketAddr) -> std::io::Result<usize> {
    let socket = tcp_socket(Some(source));
    socket.set_nonblocking(true)?;
    let mut stream = TcpSocket::from_std_stream(socket.into())
        .connect(target)
        .await?;
    stream.write_all(b"?").await?;
    stream.read(&mut [0; 128]).await
}
