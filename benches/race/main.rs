//! Races kube-sluice against the real kube-proxy, judged by packets.
//! `docs/internals/performance.md` gives the method.

mod chart;
mod contestant;
mod dataplane;
mod figures;
#[path = "../kernel_log.rs"]
mod kernel_log;
mod packets;
mod scenarios;
mod stage;
mod store;
mod table;
mod usage;
mod workload;

#[allow(dead_code, unused_imports, reason = "the tests use more of the rig")]
#[path = "../../tests/e2e/rig/mod.rs"]
mod rig;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use contestant::Contestant;
use figures::Results;
use scenarios::{Bench, Scenario, Setup};

/// Races kube-sluice against kube-proxy.
#[derive(Parser, Clone)]
#[command(bin_name = "scripts/race")]
pub struct Options {
    /// What to run [default: all]
    scenarios: Vec<Scenario>,
    /// The numbers of Services to race at. Other scenarios take their size from the last
    #[arg(long, value_delimiter = ',', default_value = "1000,10000")]
    #[arg(value_parser = clap::value_parser!(u32).range(10..=100_000))]
    services: Vec<u32>,
    /// Who runs in the scenarios that compare
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "sluice,nftables,new-nft,iptables"
    )]
    contestants: Vec<Contestant>,
    /// How kube-sluice is set up in `packets`
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "iptables-mode,default,tc,syns-only,nftables,xdp,no-early-drop,policy,metrics"
    )]
    setups: Vec<Setup>,
    /// How many turns each node gets for one figure of `packets`
    #[arg(long, default_value_t = 801)]
    rounds: usize,
    /// The most updates to time in one measurement
    #[arg(long, default_value_t = 200)]
    updates: usize,
    /// Time no more updates after this long, once there are three
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    update_budget: u64,
    /// Give up on a start, or an update, after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 480)]
    limit: u64,
    /// The same for kube-proxy's iptables mode
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    iptables_limit: u64,
    /// How long `churn` and `idle` last
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    duration: u64,
    /// Changes a second in `churn`
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// The kinds that `floods` sends
    #[arg(long, value_delimiter = ',', value_enum, default_values_t = rig::flood::FloodKind::ALL)]
    flood_kinds: Vec<rig::flood::FloodKind>,
    /// The flows a second that `floods` begins, one rate after the other
    #[arg(long, value_delimiter = ',', default_value = "2000,10000,40000,160000")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    flood_rates: Vec<u32>,
    /// How long each of those lasts
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=100))]
    flood_step: u64,
    /// Where to write results.json, results.md and race.svg
    #[arg(long, value_name = "FOLDER", default_value = "target/race")]
    out: PathBuf,
    /// Measure nothing, and draw these earlier results. A later file's figures win
    #[arg(long, value_name = "JSON", num_args = 1..)]
    draw: Vec<PathBuf>,
    /// Passed by `cargo bench`, and not by `cargo test --all-targets`
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn limit(&self, contestant: Contestant) -> Duration {
        Duration::from_secs(match contestant {
            Contestant::Iptables => self.iptables_limit,
            _ => self.limit,
        })
    }
}

fn main() -> ExitCode {
    if std::env::args().all(|arg| arg != "--bench") {
        eprintln!("the race runs only under `cargo bench`");
        return ExitCode::SUCCESS;
    }
    let options = Options::parse();
    let mut failed = Vec::new();
    let results = match Results::read(&options.draw) {
        Some(results) => results,
        None => {
            let mut bench = Bench::new(options.clone());
            let wanted =
                |s: &&Scenario| options.scenarios.is_empty() || options.scenarios.contains(s);
            for &scenario in Scenario::value_variants().iter().filter(wanted) {
                // The rig fails by panicking, and one failure should not cost the whole run.
                let run = || {
                    let log = kernel_log::KernelLog::begin();
                    bench.run(scenario);
                    log.assert_nothing_new();
                };
                if catch_unwind(AssertUnwindSafe(run)).is_err() {
                    bench.clear_stage();
                    failed.push(scenario);
                }
            }
            bench.into_results()
        }
    };
    results.write(&options.out);
    println!("{}", table::markdown(&results));
    eprintln!("the results are in {}", options.out.display());
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("these scenarios failed: {failed:?}");
    ExitCode::FAILURE
}
