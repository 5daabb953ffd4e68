//! A proxy on a stage, and what can be measured of it.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::packets::Expectation;
use crate::rig::daemon::{HEALTH_PORT, Launch};
use crate::rig::{Daemon, Netns};
use crate::stage::{Edit, Stage};
use crate::usage::{PeakMeter, Tree};

const FEWEST_UPDATES: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contestant {
    Sluice,
    Nftables,
    /// kube-proxy's nftables mode, with the nft of Debian 13
    NewNft,
    Iptables,
}

impl Contestant {
    pub const ALL: [Self; 4] = [Self::Sluice, Self::Nftables, Self::NewNft, Self::Iptables];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sluice => "kube-sluice",
            Self::Nftables => "kube-proxy nftables",
            Self::NewNft => "kube-proxy, newer nft",
            Self::Iptables => "kube-proxy iptables",
        }
    }
}

pub struct Running<'a> {
    pub stage: &'a Stage,
    pub daemon: Daemon,
    pub tree: Tree,
    contestant: Contestant,
    meter: Option<PeakMeter>,
    began: Instant,
    limit: Duration,
}

/// Times since the process was spawned.
pub struct Startup {
    /// Until one unguarded Service answered.
    pub first_packet: Duration,
    /// Until the last one answered through its guard too, and every other was in the kernel.
    pub all: Duration,
}

/// Times in seconds.
#[derive(Default)]
pub struct Updates {
    /// From the start of each write to the first connection that shows it.
    pub lags: Vec<f64>,
    pub writes: Vec<f64>,
    pub cpu_each: f64,
}

impl Updates {
    pub fn push(&mut self, (lag, write): (f64, f64)) {
        self.lags.push(lag);
        self.writes.push(write);
    }
}

impl<'a> Running<'a> {
    /// Starts it over whatever rules the node has. No wait will be longer than `limit`.
    pub fn spawn(stage: &'a Stage, contestant: Contestant, limit: Duration) -> Self {
        Self::spawn_with(stage, contestant, &stage.launch(contestant), limit)
    }

    pub fn spawn_with(
        stage: &'a Stage,
        contestant: Contestant,
        launch: &Launch,
        limit: Duration,
    ) -> Self {
        let began = Instant::now();
        let daemon = launch.spawn();
        let tree = Tree(daemon.pid());
        let meter = Some(PeakMeter::start(tree));
        Self {
            stage,
            daemon,
            tree,
            contestant,
            meter,
            began,
            limit,
        }
    }

    /// Returns once it serves every Service, and has come to rest.
    pub fn serving(mut self) -> Self {
        self.wait_until_serving().expect("it did not start in time");
        self.wait_until_calm();
        self
    }

    pub fn wait_until_serving(&mut self) -> Option<Startup> {
        let (stage, began) = (self.stage, self.began);
        let first_packet = self.wait_for(stage.client(), stage.first())?;
        let mut all = self.wait_for(&stage.lab.outside, stage.admitted())?;
        // kube-proxy writes every Service at once, but kube-sluice a round at a time.
        while self.contestant == Contestant::Sluice && !self.is_ready() {
            std::thread::sleep(began.elapsed() / 50);
            all = Some(began.elapsed()).filter(|waited| *waited <= self.limit)?;
        }
        Some(Startup { first_packet, all })
    }

    fn wait_for(&mut self, client: &Netns, expected: Expectation) -> Option<Duration> {
        let began = self.began;
        while began.elapsed() <= self.limit {
            assert_eq!(self.daemon.exit_status(), None, "the proxy exited");
            let a_while = began.elapsed() + Duration::from_secs(5);
            if let Some(served) = client.run(|| expected.wait(began, a_while)) {
                return Some(served);
            }
        }
        None
    }

    fn is_ready(&self) -> bool {
        self.daemon.get(HEALTH_PORT, "/readyz").status == 200
    }

    pub fn wait_until_calm(&self) {
        self.tree
            .wait_until_calm(self.limit.min(Duration::from_secs(30)));
    }

    /// The seconds until the edit shows, and the seconds that writing it took.
    pub fn time(&self, edit: &Edit) -> (f64, f64) {
        let (client, outcome, limit) = (edit.client, edit.outcome, self.limit);
        std::thread::scope(|scope| {
            let (ready, go) = mpsc::channel();
            // A change can reach the proxy before its writer has had an answer.
            let probe = scope.spawn(move || {
                client.enter();
                assert!(
                    outcome.attempt().is_none(),
                    "an edit showed before it was made"
                );
                let began = Instant::now();
                ready.send(()).unwrap();
                outcome.wait(began, limit).map(|lag| began + lag)
            });
            go.recv().unwrap();
            let began = Instant::now();
            let write = self.stage.write(edit);
            let lag = probe.join().unwrap().expect("an edit never took effect") - began;
            (lag.as_secs_f64(), write.as_secs_f64())
        })
    }

    /// Times edits one by one, letting the proxy come to rest between them.
    pub fn updates(&self, most: usize, budget: Duration, edit: fn(&Stage) -> Edit<'_>) -> Updates {
        self.wait_until_calm();
        let (began, cpu) = (Instant::now(), self.tree.cpu());
        let mut updates = Updates::default();
        while updates.lags.len() < FEWEST_UPDATES
            || (updates.lags.len() < most && began.elapsed() < budget)
        {
            updates.push(self.time(&edit(self.stage)));
            self.wait_until_calm();
        }
        updates.cpu_each = (self.tree.cpu() - cpu).as_secs_f64() / updates.lags.len() as f64;
        updates
    }

    /// Since it started.
    pub fn peak_memory(&mut self) -> f64 {
        self.meter.take().unwrap().finish() as f64
    }

    pub fn api_requests(&self) -> f64 {
        self.daemon.metric("rest_client_requests_total").unwrap()
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if self.daemon.exit_status().is_none() {
            self.tree.end_children();
        }
    }
}
