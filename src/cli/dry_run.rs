//! `kube-sluice --dry-run`: what the daemon would serve, and warn of, with the kernel left alone.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::Context;
use foldhash::HashSet;
use serde::Serialize;
use tokio::sync::mpsc;

use super::output::{Format, Output, STRONG};
use super::status::text;
use crate::config::{Config, Input};
use crate::daemon::node_addresses;
use crate::host::{self, Host};
use crate::model::Kind;
use crate::netlink::nft::Nftables;
use crate::observe::Observer;
use crate::observe::log_problem;
use crate::observe::report::ServiceReport;
use crate::observe::status::ServiceStatus;
use crate::plan::Cluster;
use crate::source::{Change, api, files};
use crate::takeover::{self, Unremovable};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Preview {
    node: String,
    source_range_mode: String,
    /// Those where denied packets would be dropped on arrival.
    ingress_interfaces: Vec<String>,
    services: Vec<ServiceReport>,
}

pub fn run(config: &Config, format: Format) -> anyhow::Result<()> {
    let runtime = super::runtime::new()?;
    let objects = runtime.block_on(read(config))?;
    let host = runtime.block_on(host::watch())?.borrow().clone();
    let mut cluster = Cluster::new(config.policy.clone(), host.ipv6, jiff::Timestamp::now());
    cluster.set_local_addresses(host.view().local());
    let mut logged = HashSet::default();
    // A Service's problems wait for its plan, which may add to them.
    for (kind, id) in cluster.apply(objects).objects {
        if kind != Kind::Service && logged.insert((kind, id.clone())) {
            for problem in cluster.problems(kind, &id) {
                log_problem(kind, &id, &problem);
            }
        }
    }
    for warning in host::node_warnings(&cluster, &cluster.node_rules()) {
        tracing::warn!("{warning}");
    }
    let preview = Preview::new(config, &cluster, &host);
    warn_of_kube_proxy();
    Ok(Output { format }.print(&preview, |out| preview.write(out))?)
}

async fn read(config: &Config) -> anyhow::Result<Vec<Change>> {
    let node = &config.node_name;
    let path = match &config.input {
        Input::Manifests(path) => path,
        // Where the daemon would wait for a server that is down, this fails.
        Input::Api(settings) => {
            let client = api::connect(settings).await?;
            return api::snapshot(&client, settings.endpoints_api, node).await;
        }
    };
    // The daemon's own reader, which logs each broken file and goes on to the rest.
    let (sender, mut receiver) = mpsc::channel(1);
    files::start(
        path,
        None,
        node,
        false,
        sender,
        Arc::new(Observer::new(config)?),
    )?;
    let mut changes = Vec::new();
    while changes.last() != Some(&Change::Synced) {
        changes.extend(
            receiver
                .recv()
                .await
                .context("the manifests' reader stopped")?,
        );
    }
    Ok(changes)
}

fn warn_of_kube_proxy() {
    match Nftables::open().and_then(|mut nftables| takeover::survey(&mut nftables)) {
        Ok(survey) => {
            if survey.running {
                tracing::warn!(
                    "kube-proxy is running here. Its rules would be left alone, and ours would come first"
                );
            } else if survey.removable {
                tracing::info!("the Service rules that kube-proxy left would be removed");
            }
            for leftovers in survey.unremovable {
                let (what, remedy) = (leftovers.describe(), Unremovable::REMEDY);
                tracing::warn!("{what} are on this node, and would be left alone; {remedy}");
            }
        }
        Err(error) => {
            tracing::info!("not looking for kube-proxy's rules, which takes CAP_NET_ADMIN: {error}")
        }
    }
}

impl Preview {
    /// Logs each Service's problems, as a commit would.
    fn new(config: &Config, cluster: &Cluster, host: &Host) -> Self {
        let mut ids: Vec<_> = cluster.service_ids().collect();
        ids.sort_unstable();
        let statuses = ids.into_iter().map(|id| {
            let plan = cluster.plan(id);
            for problem in &plan.problems {
                log_problem(Kind::Service, id, problem);
            }
            ServiceStatus::new(cluster, id, plan)
        });
        let services = statuses
            .filter(|it| !it.frontends.is_empty() || !it.problems.is_empty())
            .map(ServiceReport::from);
        let links = host.ingress_links(&config.early.interfaces, &node_addresses(cluster));
        Self {
            node: config.node_name.clone(),
            source_range_mode: config.policy.source_range_mode.name(),
            ingress_interfaces: links.iter().map(|link| link.name.clone()).collect(),
            services: services.collect(),
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let (node, mode) = (self.node.escape_debug(), &self.source_range_mode);
        writeln!(
            out,
            "Dry run for {STRONG}{node}{STRONG:#}, source-range mode {mode}"
        )?;
        let names = self.ingress_interfaces.iter().map(|it| it.escape_debug());
        let names = text::list(&Vec::from_iter(names), usize::MAX, "no interface");
        writeln!(out, "Early drop on {names}")?;
        if self.services.is_empty() {
            writeln!(out, "No Service to serve")?;
        }
        text::services(out, &self.services, true)
    }
}
