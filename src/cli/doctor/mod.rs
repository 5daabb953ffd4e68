//! `kube-sluice doctor`: is this node fit to run the daemon?

mod cluster;
mod fast_path;
mod kernel;
mod network;
mod saved;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::output::{BAD, FAINT, GOOD, Output, WARNING};
use crate::config::PolicyFlags;
use crate::host;
use crate::plan::Cluster;

#[derive(clap::Args)]
#[command(after_help = "Example:
  sudo kube-sluice doctor --kubeconfig /etc/kube-sluice/kubeconfig --cluster-cidr 10.244.0.0/16

Give it the daemon's flags and credentials. It exits with 1 if a check fails.")]
pub struct Args {
    #[command(flatten)]
    flags: PolicyFlags,
    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// A saved nftables ruleset to look for our tables in, instead of the usual files
    #[arg(long, value_name = "FILE")]
    saved_ruleset: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Finding {
    Ok {
        message: String,
    },
    Skipped {
        message: String,
    },
    /// The daemon will run, but some traffic may not go where it should.
    Warning {
        message: String,
        remedy: String,
    },
    Failed {
        message: String,
        remedy: String,
    },
}

impl Finding {
    fn ok(message: impl Into<String>) -> Self {
        let message = message.into();
        Self::Ok { message }
    }

    fn skipped(message: impl Into<String>) -> Self {
        let message = message.into();
        Self::Skipped { message }
    }

    fn warning(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        let message = message.into();
        let remedy = remedy.into();
        Self::Warning { message, remedy }
    }

    fn failed(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        let message = message.into();
        let remedy = remedy.into();
        Self::Failed { message, remedy }
    }

    fn is_failure(&self) -> bool {
        matches!(self, Self::Failed { .. })
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = args.flags.load()?;
    let runtime = super::runtime::new()?;
    let host = runtime.block_on(host::watch())?.borrow().clone();
    let api = runtime.block_on(cluster::examine(&config, args.context.clone()));
    let mut cluster = Cluster::new(config.policy.clone(), host.ipv6, jiff::Timestamp::now());
    cluster.apply(api.objects);
    let rules = cluster.node_rules();
    let mut node_addresses = cluster.node().addresses.clone();
    node_addresses.extend(config.policy.node_address);
    let links = host.ingress_links(&config.early.interfaces, &node_addresses);

    let capability = kernel::capability();
    let privileged = !capability.is_failure();
    let if_privileged = |check: &dyn Fn() -> Finding| match privileged {
        true => check(),
        false => Finding::skipped("it takes CAP_NET_ADMIN"),
    };
    let offload = || kernel::offload(&links, config.early.offload);
    let early_drop = || kernel::early_drop(&config.early, &host, &node_addresses);
    let findings = [
        ("kernel", kernel::version()),
        ("capabilities", capability),
        ("nftables", if_privileged(&|| kernel::nftables(host.ipv6))),
        (
            "ownership",
            if_privileged(&|| kernel::ownership(config.own_tables)),
        ),
        (
            "syn-cookies",
            if_privileged(&|| kernel::syn_cookies(host.ipv6)),
        ),
        ("conntrack", if_privileged(&kernel::conntrack)),
        ("ingress-hook", if_privileged(&early_drop)),
        ("offload", if_privileged(&offload)),
        (
            "fast-path",
            if_privileged(&|| fast_path::examine(&host, config.fast_path)),
        ),
        ("forwarding", network::forwarding(&host, &config)),
        ("default-route", network::default_route(&host)),
        ("bridge", network::bridge(&host, &config)),
        ("networks", network::networks(&cluster)),
        (
            "forward-policy",
            if_privileged(&|| network::forward_policy(&rules)),
        ),
        ("saved-ruleset", saved::examine(&args.saved_ruleset)),
        ("other-proxy", if_privileged(&network::other_proxy)),
        (
            "node-ports",
            if_privileged(&|| network::node_ports(&rules, &host)),
        ),
        ("api-server", api.access),
        ("rbac", api.rbac),
        ("policies", api.policies),
        ("node", api.node),
    ];
    let report = Report {
        ok: !findings.iter().any(|(_, finding)| finding.is_failure()),
        checks: findings
            .map(|(name, finding)| Check { name, finding })
            .into(),
    };
    args.output.print(&report, |out| report.write(out))?;
    Ok(ExitCode::from(u8::from(!report.ok)))
}

impl Report {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for Check { name, finding } in &self.checks {
            let (style, status, message, remedy) = match finding {
                Finding::Ok { message } => (GOOD, "ok", message, None),
                Finding::Skipped { message } => (FAINT, "skipped", message, None),
                Finding::Warning { message, remedy } => (WARNING, "warning", message, Some(remedy)),
                Finding::Failed { message, remedy } => (BAD, "failed", message, Some(remedy)),
            };
            writeln!(out, "{style}{status:9}{style:#}{name:16}{message}")?;
            if let Some(remedy) = remedy {
                writeln!(out, "{:25}fix: {remedy}", "")?;
            }
        }
        Ok(())
    }
}
