//! Edits of a long deny list, through a real API server.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::rig::firewall::{filler, object};
use crate::rig::*;
use crate::{cpu_for, summary, time};

/// About what `feed` puts in one object.
pub const PART: u32 = 8000;
pub const CLIENT: &str = "192.0.2.66";
const SAMPLES: u32 = 20;

struct Stage {
    lab: Lab,
    api: ApiServer,
    web: Service,
}

pub fn part(name: &str, number: u32, extra: &[&str]) -> Value {
    let ranges = filler(number * PART..(number + 1) * PART)
        .map(|it| it.to_string())
        .chain(extra.iter().map(|&it| it.into()));
    object(
        "SourceRangeList",
        name,
        json!({"partOf": "feed", "ranges": Vec::from_iter(ranges)}),
    )
}

pub fn head(first: &str, entries: u32) -> Value {
    let others = (1..entries / PART).map(|number| format!("feed.{number}"));
    let parts = Vec::from_iter([first.to_owned()].into_iter().chain(others));
    object("SourceRangeList", "feed", json!({"parts": parts}))
}

impl Stage {
    fn new(entries: u32) -> Self {
        let lab = Lab::new();
        let api = ApiServer::start(&lab);
        api.install_crds();
        let web = Service::new("web", 1).load_balancer();
        api.apply_all(web.with_slices([lab.pod("a")]));
        api.apply_all((0..entries / PART).map(|it| part(&format!("feed.{it}"), it, &[])));
        api.apply(head("feed.0", entries));
        api.apply(policy("edge", json!({"deny": ["feed"]})));
        Self { lab, api, web }
    }

    fn start(&self) -> Daemon {
        self.lab
            .node()
            .sluice(&self.api)
            .arg(self.api.admin_flag())
            .start()
    }

    fn probe(&self) -> Probe {
        self.lab.client(CLIENT).tcp(self.web.lb(V4))
    }

    /// Runs `work` while `chore` is done every 100 ms.
    fn beside(&self, chore: impl Fn(u32) + Sync, work: impl FnOnce()) {
        let is_done = AtomicBool::new(false);
        scope(|scope| {
            scope.spawn(|| {
                let began = Instant::now();
                for round in (1..3000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    chore(round);
                    sleep((Duration::from_millis(100) * round).saturating_sub(began.elapsed()));
                }
            });
            work();
            is_done.store(true, Ordering::Relaxed);
        });
    }
}

/// As `feed` makes an edit: a new part, the head, and the old part's deletion.
pub fn edit() {
    println!("| Entries | From the head's write until in force | CPU |\n|---|---|---|");
    for entries in [40_000, 400_000] {
        let stage = Stage::new(entries);
        let daemon = stage.start();
        let probe = stage.probe().patience(Duration::from_millis(2));
        let (mut waits, mut costs, mut old) = (Vec::new(), Vec::new(), "feed.0".to_owned());
        for sample in 0..SAMPLES {
            let is_denied = sample % 2 == 0;
            let new = format!("feed.edit-{sample}");
            costs.push(cpu_for(&daemon, || {
                stage
                    .api
                    .apply(part(&new, 0, &[CLIENT][..usize::from(is_denied)]));
                waits.push(time(
                    || stage.api.apply(head(&new, entries)),
                    || probe.once().pod().is_none() == is_denied,
                ));
                stage.api.delete(part(&old, 0, &[]));
            }));
            old = new;
        }
        println!("| {entries} | {} | {} |", summary(waits), summary(costs));
    }
}

pub fn restless() {
    println!("| Entries | Ready | Another Service waits | Highest lag |\n|---|---|---|---|");
    for entries in [40_000, 400_000] {
        let stage = Stage::new(entries);
        let edit = |round| {
            let entry = Ipv4Addr::from((30 << 24) + round).to_string();
            stage.api.apply(part("feed.0", 0, &[&entry]));
        };
        stage.beside(edit, || {
            let began = Instant::now();
            let daemon = stage.start();
            let ready = began.elapsed();
            let mut lag = 0.0;
            let wait = |sample| {
                let other =
                    Service::new("other", 2).ports(&[(Protocol::Tcp, 1000 + sample as u16)]);
                stage.api.apply_all(other.slices([stage.lab.pod("a")]));
                let probe = stage.lab.pod("b").client().tcp(other.cluster_ip(V4));
                let probe = probe.patience(Duration::from_millis(2));
                lag = daemon.metric("sluice_sync_lag_seconds").unwrap().max(lag);
                time(|| stage.api.apply(&other), || probe.once().pod().is_some())
            };
            let waits = summary((0..SAMPLES).map(wait).collect());
            println!("| {entries} | {ready:.1?} | {waits} | {lag:.2} s |");
        });
    }
}

/// The node has 100,000 flows through a Service, and a UDP Service whose endpoint changes all the time.
pub fn cut() {
    let stage = Stage::new(40_000);
    let (lab, api) = (&stage.lab, &stage.api);
    let busy = Service::new("busy", 2);
    api.apply_all(busy.with_slices([lab.pod("a")]));
    let _daemon = stage.start();
    lab.node()
        .netns
        .sysctl("netfilter/nf_conntrack_udp_timeout", "600");
    lab.pod("b").netns.run(|| {
        for source in 1..=2 {
            for port in 10_000..60_000 {
                let socket = UdpSocket::bind((lab.pod("b").alias(V4, source), port)).unwrap();
                socket.send_to(b"?", stage.web.cluster_ip(V4)).unwrap();
            }
        }
    });
    let flows = lab
        .node()
        .netns
        .exec("cat", &["/proc/sys/net/netfilter/nf_conntrack_count"], "");

    let churn = |round| api.apply_all(busy.slices([lab.pod(["a", "b"][round as usize % 2])]));
    stage.beside(churn, || {
        let wait = |_| {
            api.apply(part("feed.0", 0, &[]));
            stage.probe().wait_for_answer();
            sleep(Duration::from_millis(300 + fastrand::u64(..300)));
            let connection = stage.probe().patience(Duration::from_millis(20)).connect();
            api.apply(part("feed.0", 0, &[CLIENT]));
            time(|| (), || connection.ask().pod().is_none())
        };
        let waits = summary((0..SAMPLES).map(wait).collect());
        println!(
            "Among {} flows, a connection is cut after {waits}",
            flows.trim()
        );
    });
}
