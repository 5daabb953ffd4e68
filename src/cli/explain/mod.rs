//! `kube-sluice explain`: what a node does with one new connection, and why.

mod client;
mod flags;
mod openness;
mod text;

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};

use self::client::{Client, Whereabouts};
use self::flags::DaemonFlags;
use super::enforcement::{DaemonSearch, Enforcement, Proxy};
use super::output::Output;
use super::runtime::block_on;
use super::status::{Daemon, NoDaemon};
use crate::config::{Config, Input};
use crate::host::{self, Host};
use crate::model::{Change, Family, ObjectId, parse_address, quote};
use crate::plan::{Cluster, HostView, NodeView, Settings};
use crate::report::explain::{Answer, Request, Target, Via, explain};
use crate::source::api::{self, ClusterArgs};
use crate::source::files;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kube-sluice explain --from 198.51.100.7 --to shop/web:443
  kube-sluice explain --from shop/cart-0 --to 10.96.0.10:53/udp --config config.conf
  kube-sluice explain --from 192.0.2.0/24 --to 10.0.0.11:30080 --manifests services/ --on-node

On a node it asks the running daemon. Elsewhere, or with any of the daemon's options, it reads the
objects itself, so give it the daemon's own flags or --config. It learns the source-range mode from
the cluster's daemons. It sends no packet to the target.
Exits with 0 whatever the verdict, and 2 when it has none.")]
pub struct Args {
    /// The client: its address as the node sees it, a CIDR range, or a pod as [NAMESPACE/]NAME
    #[arg(long, value_name = "CLIENT")]
    from: Client,
    /// IP:PORT[/PROTOCOL], or [NAMESPACE/]NAME[:PORT[/PROTOCOL]]
    #[arg(long, value_name = "TARGET")]
    to: Target,
    /// Which frontend of a named Service [default: the cluster IP from a pod or the node, and
    /// otherwise the first that it has of the other three]
    #[arg(long, value_name = "KIND")]
    via: Option<Via>,
    /// The client's port, which a Service that hashes whole flows goes by
    #[arg(long, value_name = "PORT")]
    source_port: Option<u16>,
    /// The interface that the packet arrives by
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// The packet arrives by an interface that faces outside, where policies exempt no pod address
    #[arg(long)]
    from_outside: bool,
    /// Ask the daemon at this address [default: the one on this host, if there is one]
    #[arg(long, value_name = "IP:PORT", conflicts_with = "local_address")]
    address: Option<SocketAddr>,
    /// Addresses that the node holds, beside the primary ones in its Node object
    #[arg(long, value_name = "IPS", value_delimiter = ',', value_parser = address)]
    local_address: Vec<IpAddr>,
    /// This host is the node: read its addresses
    #[arg(long)]
    on_node: bool,
    /// The namespace of a Service or pod named without one [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The context of the kubeconfig to use [default: its current context]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["manifests", "master"])]
    context: Option<String>,
    #[command(flatten)]
    daemons: DaemonSearch,
    #[command(flatten)]
    output: Output,
    #[command(flatten, next_help_heading = "The daemon's options")]
    daemon: DaemonFlags,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    parse_address(text).ok_or("not one IP address, such as 192.0.2.7 or 2001:db8::7")
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.refuse_contradictions()?;
    let config = args.daemon.flags.load()?;
    let answer = block_on(args.answer(config))?;
    args.output
        .print(&answer, |out| text::write(out, &answer))?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn refuse_contradictions(&self) -> anyhow::Result<()> {
        // A kubeconfig still serves to find a pod.
        let mut given = self.daemon.given.iter();
        if let Some(flag) = given.find(|it| self.address.is_some() && *it != "kubeconfig") {
            bail!("--address asks a daemon, which has its own options, so leave out --{flag}");
        }
        let Target::Address(to) = &self.to else {
            return Ok(());
        };
        if let Client::Range(from) = &self.from {
            let (from, to) = (Family::of(from.addr()), to.family());
            ensure!(
                from == to,
                "--from is {from} and --to is {to}, but a connection has one family"
            );
        }
        ensure!(
            self.via.is_none(),
            "--via picks among a Service's frontends, so --to must name a Service"
        );
        Ok(())
    }

    async fn answer(&self, mut config: Config) -> anyhow::Result<Answer> {
        let client = self.whereabouts(&config).await?;
        let describes_a_node = !self.daemon.given.is_empty()
            || self.context.is_some()
            || !self.local_address.is_empty();
        let asked = if self.address.is_some() || !describes_a_node {
            self.ask_daemon(&config, &client).await?
        } else {
            None
        };
        let is_node_named =
            self.on_node || self.daemon.given.iter().any(|it| it == "hostname-override");
        if let Some(node) = client.node.clone().filter(|_| !is_node_named) {
            config.node_name = node;
        }
        let mut answer = match asked {
            Some(answer) => answer,
            None => self.work_out(&config, &client).await?,
        };
        if let Some(node) = client.node.filter(|node| *node != answer.node) {
            let node = quote(&node);
            let text = format!(
                "the packet gets here untranslated, though the pod's own node, {node}, sees it first"
            );
            answer.assumptions.push(text);
        }
        Ok(answer)
    }

    async fn whereabouts(&self, config: &Config) -> anyhow::Result<Whereabouts> {
        let (namespace, name) = match &self.from {
            Client::Range(range) => {
                return Ok(Whereabouts {
                    ranges: vec![*range],
                    node: None,
                });
            }
            Client::Pod { namespace, name } => {
                (namespace.as_ref().or(self.namespace.as_ref()), name)
            }
        };
        let api = self.connect(config).await;
        let api = api
            .with_context(|| format!("cannot look for the pod {name}; give its address instead"))?;
        let id = ObjectId::new(namespace.map_or(api.default_namespace(), |it| it), name);
        client::find_pod(api, &id).await
    }

    /// `None` if no daemon runs here, and none was asked for.
    async fn ask_daemon(
        &self,
        config: &Config,
        client: &Whereabouts,
    ) -> anyhow::Result<Option<Answer>> {
        // A node often has no kubeconfig.
        let needs_namespace = self.namespace.is_none() && self.to.lacks_namespace();
        let api = if needs_namespace {
            self.connect(config).await.ok()
        } else {
            None
        };
        let namespace = api
            .as_ref()
            .map_or("default", |api| api.default_namespace());
        let request = Request {
            on_node: true,
            ..self.request(client, namespace)
        };
        match Daemon::new(self.address).explain::<Answer>(&request).await {
            Ok(answer) => Ok(Some(Answer {
                asked_daemon: true,
                ..answer
            })),
            Err(error) if error.is::<NoDaemon>() && self.address.is_none() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Reads every object that the daemon would have, and plans as it would.
    async fn work_out(&self, config: &Config, client: &Whereabouts) -> anyhow::Result<Answer> {
        let host = if self.on_node {
            Some(this_host().await?)
        } else {
            None
        };
        let (objects, namespace, enforcement) = self.read(config).await?;
        let request = self.request(client, &namespace);
        let mut answers = Vec::new();
        for &proxy in &enforcement.proxies {
            let cluster = cluster_under(proxy, &objects, &config.policy, host.as_ref());
            answers.push((
                proxy,
                self.trace(&cluster, config, host.as_ref(), &request)?,
            ));
        }
        let mut answer = openness::most_open(answers).context("no node is known")?;
        answer.assumptions.push(enforcement.note);
        Ok(answer)
    }

    fn trace(
        &self,
        cluster: &Cluster,
        config: &Config,
        host: Option<&Host>,
        request: &Request,
    ) -> anyhow::Result<Answer> {
        let mut host = match host {
            Some(host) => host.view(),
            // A cloud translates a Node's ExternalIP before the packet arrives, so the node holds
            // only its primary addresses for certain.
            None => HostView {
                own_addresses: (Family::ALL.into_iter())
                    .filter_map(|family| cluster.node().primary[family])
                    .chain(config.policy.node_address)
                    .collect(),
                ..HostView::default()
            },
        };
        host.own_addresses.extend(&self.local_address);
        let node = NodeView::new(cluster.node_rules(), host);
        let plan_of = |id: &_| Some(Arc::new(cluster.plan(id)));
        explain(cluster, &config.node_name, &node, &plan_of, request).map_err(anyhow::Error::msg)
    }

    fn request(&self, client: &Whereabouts, context_namespace: &str) -> Request {
        Request {
            from: client.ranges.clone(),
            source_port: self.source_port,
            interface: self.interface.clone(),
            from_outside: self.from_outside,
            to: self.to.clone(),
            via: self.via,
            namespace: self
                .namespace
                .as_deref()
                .unwrap_or(context_namespace)
                .into(),
            on_node: self.on_node,
        }
    }

    /// The objects, the namespace that kubectl would assume, and what serves the node.
    async fn read(&self, config: &Config) -> anyhow::Result<(Vec<Change>, String, Enforcement)> {
        let is_mode_given = self.daemon.given.iter().any(|it| it == "source-range-mode");
        let given = is_mode_given.then(|| Enforcement::given(config.policy.source_range_mode));
        match &config.input {
            Input::Manifests(path) => {
                let objects = files::snapshot(path, &config.node_name)?;
                Ok((
                    objects,
                    "default".into(),
                    given.unwrap_or_else(Enforcement::for_files),
                ))
            }
            Input::Api(settings) => {
                let api = self.connect(config).await?;
                let objects =
                    api::snapshot(&api, settings.endpoints_api, &config.node_name).await?;
                let enforcement = match given {
                    Some(given) => given,
                    None => Enforcement::learn(&api, &self.daemons, Some(&config.node_name)).await,
                };
                Ok((objects, api.default_namespace().into(), enforcement))
            }
        }
    }

    async fn connect(&self, config: &Config) -> anyhow::Result<kube::Client> {
        let Input::Api(settings) = &config.input else {
            bail!("--manifests reads no pods");
        };
        if settings.master.is_some() {
            return api::connect(settings).await;
        }
        // The one that --config names is a path in the daemon's pod.
        let in_pod = config.document["clientConnection"]["kubeconfig"].as_str();
        let kubeconfig =
            (settings.kubeconfig.clone()).filter(|it| it.to_str() != in_pod || it.exists());
        let context = self.context.clone();
        ClusterArgs {
            kubeconfig,
            context,
        }
        .client()
        .await
    }
}

fn cluster_under(
    proxy: Proxy,
    objects: &[Change],
    settings: &Settings,
    host: Option<&Host>,
) -> Cluster {
    let settings = Settings {
        source_range_mode: proxy.mode(),
        ..settings.clone()
    };
    let mut cluster = Cluster::new(
        settings,
        host.is_none_or(|host| host.ipv6),
        jiff::Timestamp::now(),
    );
    if let Some(host) = host {
        cluster.set_local_addresses(host.view().local());
    }
    cluster.apply(objects.iter().cloned().filter_map(|change| match change {
        Change::Apply(parsed) => proxy.reading_of(parsed).map(Change::Apply),
        other => Some(other),
    }));
    cluster
}

async fn this_host() -> anyhow::Result<Host> {
    Ok(host::watch().await?.borrow().clone())
}
