//! Finds the daemon's pods in a cluster, and asks each by port-forward.
//!
//! A forwarded connection to a pod on the host's network arrives on the node's loopback address,
//! which is where the daemon answers. It takes the same path as `kubectl logs`, so it needs no
//! route to the nodes, no open port and no shell in the image.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{anyhow, bail};
use foldhash::HashSet;
use futures_util::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::answer::{Answer, NoDaemon};
use super::resources::Listing;
use crate::client::root_cause;
use crate::config::STATUS_PORT;
use crate::model::{Kind, is_dns_label, quote};
use crate::source::api::{ClusterArgs, Resource};

/// Our own label, and that of a kube-proxy DaemonSet whose image was swapped.
const SELECTORS: [&str; 2] = ["app.kubernetes.io/name=kube-sluice", "k8s-app=kube-proxy"];
const NODES_AT_ONCE: usize = 128;

/// Where the daemons are, and how long to wait for each.
#[derive(Debug, Clone, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Search {
    /// The labels of the daemon's pods [default: app.kubernetes.io/name=kube-sluice, or else
    /// k8s-app=kube-proxy]
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<String>,
    /// The port of the daemon's --status-bind-address
    #[arg(long, value_name = "PORT", default_value_t = STATUS_PORT)]
    pub port: u16,
    /// How many seconds to wait for each node
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = seconds)]
    pub timeout: u64,
}

/// The flags of a command that asks this node's daemon, or else all of them.
#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Across the fleet")]
pub struct FleetArgs {
    /// Ask every node's daemon through the API server, from anywhere with a kubeconfig
    #[arg(long)]
    fleet: bool,
    /// Ask only this node; repeat it for more
    #[arg(long = "node", value_name = "NAME", requires = "fleet")]
    nodes: Vec<String>,
    /// The namespace of the daemon's pods [default: all]
    #[arg(long, value_name = "NAME", requires = "fleet")]
    daemon_namespace: Option<String>,
    #[command(flatten)]
    search: Search,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl FleetArgs {
    /// `None` without `--fleet`.
    pub async fn find(&self) -> anyhow::Result<Option<Daemons>> {
        if !self.fleet {
            let ClusterArgs {
                kubeconfig,
                context,
            } = &self.cluster;
            if kubeconfig.is_some() || context.is_some() || self.search.selector.is_some() {
                bail!("to ask a cluster's daemons instead of this node's, add --fleet");
            }
            return Ok(None);
        }
        let client = self.cluster.client().await?;
        let namespace = self.daemon_namespace.as_deref();
        let mut daemons = Daemons::find(client, namespace, &self.search).await?;
        if !self.nodes.is_empty() {
            daemons.is_narrowed = true;
            (daemons.pods).retain(|pod| self.nodes.contains(&pod.spec.node_name));
        }
        let has_pod = |node: &&String| daemons.pods.iter().any(|pod| pod.spec.node_name == **node);
        if let Some(node) = self.nodes.iter().find(|node| !has_pod(node)) {
            bail!("the node {} has no daemon pod", quote(node));
        }
        Ok(Some(daemons))
    }
}

fn seconds(text: &str) -> Result<u64, &'static str> {
    match text.trim_end_matches('s').parse::<u32>() {
        Ok(seconds @ 1..) => Ok(seconds.into()),
        _ => Err("not a whole number of seconds above zero"),
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DaemonPod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    host_network: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
}

pub struct Daemons {
    client: Client,
    /// Never empty.
    pub pods: Vec<DaemonPod>,
    is_narrowed: bool,
    port: u16,
    timeout: Duration,
}

impl Daemons {
    /// Without a namespace, it looks in all.
    pub async fn find(
        client: Client,
        namespace: Option<&str>,
        search: &Search,
    ) -> anyhow::Result<Self> {
        if let Some(namespace) = namespace.filter(|it| !is_dns_label(it)) {
            bail!("{namespace:?} is not the name of a namespace");
        }
        let selectors = (search.selector.as_deref()).map_or(SELECTORS.into(), |given| vec![given]);
        for selector in &selectors {
            let listing = Listing {
                labels: selector,
                namespace,
                ..Listing::of_resource(Resource::PODS)
            };
            let mut pods: Vec<DaemonPod> = listing.fetch(&client).await?;
            // Anyone can put the label on a pod, but the daemon is on its node's own network.
            pods.retain(|pod| pod.spec.host_network && !pod.spec.node_name.is_empty());
            if !pods.is_empty() {
                return Ok(Self {
                    client,
                    pods,
                    is_narrowed: false,
                    port: search.port,
                    timeout: Duration::from_secs(search.timeout),
                });
            }
        }
        bail!(
            "no pod on a node's own network has the labels {}; give the daemon's with --selector",
            selectors.join(" or ")
        )
    }

    /// The Linux nodes that none of the pods is on.
    pub async fn nodes_without_a_pod(&self) -> anyhow::Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Node {
            metadata: Metadata,
        }
        let listing = Listing {
            labels: "kubernetes.io/os!=windows",
            only_metadata: true,
            ..Listing::of(Kind::Node)
        };
        let nodes: Vec<Node> = listing.fetch(&self.client).await?;
        let served = HashSet::from_iter(self.pods.iter().map(|pod| &pod.spec.node_name));
        let names = nodes.into_iter().map(|node| node.metadata.name);
        Ok(names.filter(|name| !served.contains(name)).collect())
    }

    /// As [`Self::nodes_without_a_pod`], for a report that can do without them. There are none if
    /// only some nodes were asked for.
    pub async fn nodes_that_lack_one(&self) -> Vec<String> {
        if self.is_narrowed {
            return Vec::new();
        }
        self.nodes_without_a_pod().await.unwrap_or_else(|error| {
            tracing::warn!("nodes without a daemon are not shown: {error}");
            Vec::new()
        })
    }

    /// The answers come as they are ready, so that the caller need not hold them all.
    pub fn ask_all<'a, T: DeserializeOwned>(
        &'a self,
        path: &'a str,
        query: &'a impl Serialize,
    ) -> impl Stream<Item = (&'a DaemonPod, anyhow::Result<T>)> {
        let ask = move |pod| async move { (pod, self.ask(pod, path, query).await) };
        stream::iter(&self.pods)
            .map(ask)
            .buffer_unordered(NODES_AT_ONCE)
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        pod: &DaemonPod,
        path: &str,
        query: impl Serialize,
    ) -> anyhow::Result<T> {
        let answer = async { self.begin(pod, path, query).await?.json().await };
        self.in_time(answer).await
    }

    /// For an answer that has no end. Only its beginning must come in time.
    pub async fn open(
        &self,
        pod: &DaemonPod,
        path: &str,
        query: impl Serialize,
    ) -> anyhow::Result<Answer> {
        self.in_time(self.begin(pod, path, query)).await
    }

    async fn in_time<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let done = tokio::time::timeout(self.timeout, work).await;
        done.unwrap_or_else(|_| Err(anyhow!("no answer came in {:?}", self.timeout)))
    }

    async fn begin(
        &self,
        pod: &DaemonPod,
        path: &str,
        query: impl Serialize,
    ) -> anyhow::Result<Answer> {
        if pod.status.phase != "Running" {
            bail!("its pod is {}", pod.status.phase);
        }
        let port = self.port;
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.metadata.namespace);
        let forwarder = pods.portforward(&pod.metadata.name, &[port]).await;
        let mut forwarder = forwarder.map_err(|error| forwarding_error(&error))?;
        let (Some(stream), Some(refusal)) =
            (forwarder.take_stream(port), forwarder.take_error(port))
        else {
            bail!("port {port} was not forwarded");
        };
        let forwarding = Forwarding(forwarder);
        let answer = tokio::select! {
            biased;
            answer = Answer::to(stream, path, query) => answer,
            Some(why) = refusal => Err(anyhow!("{why}")),
        };
        match answer {
            Ok(answer) => Ok(answer.carried_by(forwarding)),
            Err(error) if error.is::<NoDaemon>() => Err(anyhow!("port {port} {error}")),
            Err(error) => Err(error.context(format!("port {port} does not answer"))),
        }
    }
}

/// Ends the forwarder's task when it is dropped, which kube's own type does not.
struct Forwarding(kube::api::Portforwarder);

impl Drop for Forwarding {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn forwarding_error(error: &kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 403 => anyhow!(
            "the API server forbids forwarding; grant the verbs `get` and `create` on \
             `pods/portforward` through RBAC"
        ),
        error => anyhow!("cannot forward a port: {}", root_cause(error)),
    }
}
