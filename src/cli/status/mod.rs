//! `kube-sluice status`: asks the running daemon what it serves, or all of them of one Service.

mod daemon;
mod fleet;
pub(super) mod text;

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{bail, ensure};

pub(super) use super::answer::NoDaemon;
use super::daemons::FleetArgs;
use super::output::{Format, Output};
use crate::model::quote;
use crate::observe::report::{Query, Report};
pub(super) use daemon::Daemon;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kube-sluice status
  kubectl -n kube-system exec ds/kube-sluice -- kube-sluice status shop/web
  kubectl sluice status --fleet shop/web

For one Service it names the clients with the most connections. With --fleet it adds those up over
all nodes, with what they have denied, audited and limited. It then exits with 1 if some node
disagrees with the others or does not answer.")]
pub struct Args {
    #[command(flatten)]
    service: ServiceArg,
    /// The daemon's --status-bind-address or --metrics-bind-address [default: port 10266 on
    /// loopback]
    #[arg(long, aliases = ["status-bind-address", "metrics-bind-address"], value_name = "IP:PORT", conflicts_with = "fleet")]
    address: Option<SocketAddr>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    fleet: FleetArgs,
}

#[derive(clap::Args)]
pub struct ServiceArg {
    /// Show only this Service, and all of it
    #[arg(value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    /// Look only in this namespace
    #[arg(short, long)]
    namespace: Option<String>,
}

impl ServiceArg {
    /// The namespace and the name.
    pub fn parts(&self) -> (Option<String>, Option<String>) {
        match self.service.as_ref().and_then(|it| it.split_once('/')) {
            Some((namespace, name)) => (Some(namespace.into()), Some(name.into())),
            None => (self.namespace.clone(), self.service.clone()),
        }
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let wanted = args.service.service.as_deref();
    let (namespace, name) = args.service.parts();
    let mut query = Query {
        namespace,
        name,
        open_connections: wanted.is_some(),
        ..Query::default()
    };
    if let Some(daemons) = args.fleet.find().await? {
        ensure!(
            wanted.is_some(),
            "name a Service; `kube-sluice fleet` shows the nodes themselves"
        );
        return fleet::run(&daemons, query, args.output).await;
    }
    query.as_written = args.output.format == Format::Text;
    let report = Daemon::new(args.address).status(&query).await?;
    if let (Some(wanted), []) = (wanted, report.services.as_slice()) {
        bail!("the daemon knows no Service {}", quote(wanted));
    }

    let in_full = wanted.is_some();
    args.output
        .print(&report, |out| text::write(out, &report, in_full))?;
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn ask(address: Option<SocketAddr>) -> anyhow::Result<Report> {
    Daemon::new(address).status(&Query::default()).await
}
