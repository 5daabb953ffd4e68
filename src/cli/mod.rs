//! The command line: a file per command.

mod answer;
mod check;
mod completions;
mod daemons;
mod demo;
mod doctor;
mod dry_run;
mod enforcement;
mod entries;
mod explain;
mod exposure;
mod feed;
mod fleet;
mod flows;
mod namespace;
mod output;
mod preflight;
mod repository;
mod resources;
mod run;
mod runtime;
mod selectors;
mod status;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::observe::logging;
use entries::show::Shown;
use runtime::block_on;

/// A kube-proxy replacement on nftables. With no command, it serves this node's Services.
#[derive(Parser)]
#[command(
    name = "kube-sluice",
    args_conflicts_with_subcommands = true,
    args_override_self = true,
    max_term_width = 100,
    after_help = "Examples:
  kube-sluice --kubeconfig /etc/kubernetes/kubeconfig --cluster-cidr 10.244.0.0/16
  kube-sluice --config /var/lib/kube-proxy/config.conf --source-range-mode strict
  kube-sluice --manifests /etc/kube-sluice/services

kube-proxy's other flags are accepted, and have no effect."
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    daemon: run::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Find every fault in Service manifests, or in a live cluster
    Check(check::Args),
    /// Tell what a node does with one connection, and why
    Explain(Box<explain::Args>),
    /// Show what outsiders can reach, and why
    Exposure(Box<exposure::Args>),
    /// Turn a feed of addresses into a SourceRangeList
    Feed(feed::Args),
    /// Shut an address out of every Service, for a time
    Ban(entries::ban::BanArgs),
    /// End a ban now
    Unban(entries::ban::UnbanArgs),
    /// Put an address in an allow list, for a time
    Allow(entries::allow::Args),
    /// List the bans that are in force
    Bans(entries::show::Args),
    /// List the grants that are in force
    Grants(entries::show::Args),
    /// Show what the running daemon serves, guards and has found wrong
    Status(status::Args),
    /// Follow the new connections to one Service or from one source, with their verdicts
    Flows(flows::Args),
    /// Show every node's daemon at a glance, from anywhere with a kubeconfig
    Fleet(fleet::Args),
    /// Check that this node is fit to run kube-sluice, changing nothing
    Doctor(Box<doctor::Args>),
    /// Watch source ranges at work, in namespaces of its own and with no cluster
    Demo(demo::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

/// The exit code of a command that could not run, as of one that was misspelt. It leaves 1 to
/// mean that the command ran and found a fault.
const COULD_NOT_RUN: u8 = 2;

pub fn run() -> ExitCode {
    let cli = Cli::parse_from(fleet::arguments(std::env::args_os()));
    let Some(command) = cli.command else {
        return run::run(&cli.daemon);
    };
    logging::start_for_command();
    let outcome = match command {
        Command::Check(args) => check::run(args),
        Command::Explain(args) => explain::run(*args),
        Command::Exposure(args) => exposure::run(*args),
        Command::Feed(args) => feed::run(args),
        Command::Ban(args) => block_on(entries::ban::ban(args)),
        Command::Unban(args) => block_on(entries::ban::unban(args)),
        Command::Allow(args) => block_on(entries::allow::run(args)),
        Command::Bans(args) => block_on(entries::show::run(args, Shown::Bans)),
        Command::Grants(args) => block_on(entries::show::run(args, Shown::Grants)),
        Command::Status(args) => block_on(status::run(args)),
        Command::Flows(args) => block_on(flows::run(args)),
        Command::Fleet(args) => block_on(fleet::run(&args)),
        Command::Doctor(args) => doctor::run(&args),
        Command::Demo(args) => demo::run(&args),
        Command::Completions(args) => completions::run(args),
    };
    outcome.unwrap_or_else(|error| {
        output::report_fatal(&error);
        ExitCode::from(COULD_NOT_RUN)
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::Cli;

    #[test]
    fn every_command_is_well_formed_and_has_an_example() {
        Cli::command().debug_assert();
        let root = Cli::command();
        let commands = root.get_subcommands().chain([&root]);
        for command in commands.filter(|command| !command.is_hide_set()) {
            let help = command.clone().render_long_help().to_string();
            assert!(help.contains("Example"), "{help}");
        }
    }
}
