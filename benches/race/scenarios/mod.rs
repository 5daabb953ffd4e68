//! Which measurements are made on which workloads.

mod clients;
mod connections;
mod defences;
mod failover;
mod fast_path;
mod floods;
mod packets;
mod trials;

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::Options;
use crate::contestant::Contestant;
use crate::figures::Results;
use crate::stage::{Medium, Stage};
use crate::workload::Workload;
pub use packets::Setup;
use trials::Trial;

/// In the order of running, which lets neighbours share a loaded cluster. N is the last size in
/// `--services`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// Every contestant, at each size
    Race,
    /// A restart over the rules of N Services, and what a start costs the API server
    Restart,
    /// The cost of doing nothing, with N Services
    Idle,
    /// The lag of an update while N Services change at --rate
    Churn,
    /// Every contestant's cost of a packet, admitted or denied, with a list of 1,000 ranges
    Packets,
    /// Every contestant's open connections against one DNAT rule, with --fast-path on
    FastPath,
    /// Every contestant's cost of a new connection, at each size
    Connections,
    /// Every contestant's honest clients, under each kind of flood
    Floods,
    /// The cost of SYN cookies and of limits
    Defences,
    /// Every contestant's clients while one of ten backends dies, and the cost of watching for that
    Failover,
    /// A new connection under each scheduler and to a port range, among N/10 others
    Balancing,
    /// Editing a list of 5 N ranges
    LongList,
    /// N Services, three in ten of them guarded
    Guarded,
    /// N Services, one in ten with affinity
    Affinity,
    /// N/2 Services of 50 endpoints
    Wide,
    /// One Service of N/2 endpoints
    BigService,
    /// N and 10 N Services, from files
    Files,
}

pub struct Bench {
    options: Options,
    results: Results,
    began: Instant,
    stage: Option<Stage>,
}

impl Bench {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            results: Results::new(),
            began: Instant::now(),
            stage: None,
        }
    }

    pub fn into_results(self) -> Results {
        self.results
    }

    pub fn clear_stage(&mut self) {
        self.stage = None;
    }

    pub fn run(&mut self, scenario: Scenario) {
        let with_own_stages: Option<fn(&Options, &mut Results)> = match scenario {
            Scenario::Packets => Some(packets::run),
            Scenario::FastPath => Some(fast_path::run),
            Scenario::Floods => Some(floods::run),
            Scenario::Defences => Some(defences::run),
            Scenario::Failover => Some(failover::run),
            _ => None,
        };
        if let Some(run) = with_own_stages {
            self.clear_stage();
            progress(self.began, &format!("{scenario:?}"));
            return run(&self.options, &mut self.results);
        }
        let contestants = match scenario {
            Scenario::Race => self.options.contestants.clone(),
            _ => vec![Contestant::Sluice],
        };
        let medium = if scenario == Scenario::Files {
            Medium::Files
        } else {
            Medium::Api
        };
        for workload in workloads(scenario, &self.options.services) {
            if scenario == Scenario::Connections {
                self.clear_stage();
                progress(self.began, &format!("{scenario:?}, {workload}"));
                connections::run(&self.options, workload, &mut self.results);
                continue;
            }
            self.load(workload, medium);
            for &contestant in &contestants {
                progress(
                    self.began,
                    &format!("{scenario:?}, {workload}: {}", contestant.name()),
                );
                let trial = Trial {
                    options: &self.options,
                    results: &mut self.results,
                    stage: self.stage.as_ref().unwrap(),
                    scenario,
                    contestant,
                    limit: self.options.limit(contestant),
                };
                trial.run();
            }
        }
    }

    fn load(&mut self, workload: Workload, medium: Medium) {
        let loaded = self
            .stage
            .as_ref()
            .map(|stage| (stage.workload, stage.medium));
        if loaded != Some((workload, medium)) {
            progress(self.began, &format!("loading {workload}"));
            self.clear_stage();
            self.stage = Some(Stage::new(workload, medium));
        }
    }
}

fn workloads(scenario: Scenario, sizes: &[u32]) -> Vec<Workload> {
    let n = *sizes.last().unwrap();
    let (large, small) = (Workload::new(n), Workload::new(10));
    match scenario {
        Scenario::Race | Scenario::Connections => {
            sizes.iter().copied().map(Workload::new).collect()
        }
        Scenario::Restart | Scenario::Idle | Scenario::Churn => vec![large],
        Scenario::Packets
        | Scenario::FastPath
        | Scenario::Floods
        | Scenario::Defences
        | Scenario::Failover => Vec::new(),
        Scenario::Balancing => vec![Workload::new((n / 10).max(10))],
        Scenario::LongList => vec![Workload {
            last_ranges: 5 * n,
            ..small
        }],
        Scenario::Guarded => vec![Workload {
            guarded_tenths: 3,
            ..large
        }],
        Scenario::Affinity => vec![Workload {
            affinity: true,
            ..large
        }],
        Scenario::Wide => vec![Workload {
            endpoints: 50,
            first_endpoints: 50,
            ..Workload::new(n / 2)
        }],
        Scenario::BigService => vec![Workload {
            first_endpoints: n / 2,
            ..small
        }],
        Scenario::Files => vec![large, Workload::new(10 * n)],
    }
}

fn progress(began: Instant, what: &str) {
    let seconds = began.elapsed().as_secs();
    eprintln!("[{:2}:{:02}] {what}", seconds / 60, seconds % 60);
}
