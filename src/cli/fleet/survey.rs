//! Finds the daemon's pods, and asks each by port-forward.
//!
//! A forwarded connection to a pod on the host's network arrives on the node's loopback address,
//! which is where the daemon answers. It takes the same path as `kubectl logs`, so it needs no
//! route to the nodes, no open port and no shell in the image.

use anyhow::{anyhow, bail};
use foldhash::HashSet;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::core::params::ListParams;
use kube::core::{ListMeta, Request};
use kube::{Api, Client};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Args, NodeState};
use crate::cli::output::one_line;
use crate::cli::status::{NoDaemon, get};
use crate::client::{fetch, root_cause};
use crate::observe::report::{Query, Report};

/// Our own label, and that of a kube-proxy DaemonSet whose image was swapped.
const SELECTORS: [&str; 2] = ["app.kubernetes.io/name=kube-sluice", "k8s-app=kube-proxy"];
const NODES_AT_ONCE: usize = 32;
const PAGE: u32 = 500;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    namespace: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    host_network: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
}

pub async fn every_node(args: &Args) -> anyhow::Result<Vec<NodeState>> {
    let client = args.cluster.client().await?;
    let pods = daemon_pods(&client, args).await?;

    let linux = ListParams::default().labels("kubernetes.io/os!=windows");
    let request = |page: &ListParams| Request::new("/api/v1/nodes").list_metadata(page);
    let nodes: Vec<Object> = list(&client, "nodes", linux, request)
        .await
        .unwrap_or_else(|error| {
            tracing::warn!("nodes without a daemon are not shown: {error}");
            Vec::new()
        });
    let served: HashSet<_> = pods.iter().map(|pod| &pod.spec.node_name).collect();
    let unserved = nodes
        .into_iter()
        .filter(|node| !served.contains(&node.metadata.name));
    let unserved = unserved
        .map(|node| NodeState::silent(node.metadata.name, None, "it has no daemon pod".into()));

    let answers = stream::iter(&pods).map(|pod| ask(&client, pod, args));
    let mut states: Vec<_> = answers.buffer_unordered(NODES_AT_ONCE).collect().await;
    states.extend(unserved);
    Ok(states)
}

async fn daemon_pods(client: &Client, args: &Args) -> anyhow::Result<Vec<Object>> {
    let path = match &args.namespace {
        Some(namespace) if crate::model::is_dns_label(namespace) => {
            format!("/api/v1/namespaces/{namespace}/pods")
        }
        Some(namespace) => bail!("{namespace:?} is not the name of a namespace"),
        None => "/api/v1/pods".into(),
    };
    let selectors = args
        .selector
        .as_deref()
        .map_or(SELECTORS.into(), |given| vec![given]);
    for selector in &selectors {
        let request = |page: &ListParams| Request::new(&path).list(page);
        let mut pods: Vec<Object> = list(
            client,
            "pods",
            ListParams::default().labels(selector),
            request,
        )
        .await?;
        // Anyone can put the label on a pod, but the daemon is on its node's own network.
        pods.retain(|pod| pod.spec.host_network && !pod.spec.node_name.is_empty());
        if !pods.is_empty() {
            return Ok(pods);
        }
    }
    bail!(
        "no pod on a node's own network has the labels {}; give the daemon's with --selector",
        selectors.join(" or ")
    )
}

async fn list<T: DeserializeOwned>(
    client: &Client,
    resource: &'static str,
    mut parameters: ListParams,
    request: impl Fn(&ListParams) -> Result<http::Request<Vec<u8>>, kube::core::request::Error>,
) -> anyhow::Result<Vec<T>> {
    #[derive(Deserialize)]
    struct Page<T> {
        metadata: ListMeta,
        items: Option<Vec<T>>,
    }
    let mut items = Vec::new();
    parameters.limit = Some(PAGE);
    loop {
        let body = fetch(client, "list", resource, request(&parameters)).await?;
        let page: Page<T> = serde_json::from_slice(&body)?;
        items.extend(page.items.unwrap_or_default());
        parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(items);
        }
    }
}

async fn ask(client: &Client, pod: &Object, args: &Args) -> NodeState {
    let node = pod.spec.node_name.clone();
    let Metadata { namespace, name } = &pod.metadata;
    let answer = async {
        if pod.status.phase != "Running" {
            bail!("its pod is {}", pod.status.phase);
        }
        let pods = Api::namespaced(client.clone(), namespace);
        ask_port(&pods, name, args.port).await
    };
    let answer = tokio::time::timeout(args.timeout, answer).await;
    let pod = format!("{namespace}/{name}");
    match answer.unwrap_or_else(|_| Err(anyhow!("no answer came in {:?}", args.timeout))) {
        Ok(report) => NodeState::new(node, pod, report),
        Err(error) => NodeState::silent(node, Some(pod), one_line(&error)),
    }
}

async fn ask_port(pods: &Api<Pod>, name: &str, port: u16) -> anyhow::Result<Report> {
    let forwarder = pods.portforward(name, &[port]).await;
    let mut forwarder = forwarder.map_err(|error| forwarding_error(&error))?;
    let (Some(stream), Some(refusal)) = (forwarder.take_stream(port), forwarder.take_error(port))
    else {
        bail!("port {port} was not forwarded");
    };
    let query = Query {
        summary: true,
        ..Query::default()
    };
    let answer = tokio::select! {
        biased;
        answer = get(stream, "/status", &query) => answer,
        Some(why) = refusal => Err(anyhow!("{why}")),
    };
    forwarder.abort();
    answer.map_err(|error| {
        if error.is::<NoDaemon>() {
            anyhow!("port {port} {error}")
        } else {
            error.context(format!("port {port} does not answer"))
        }
    })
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
