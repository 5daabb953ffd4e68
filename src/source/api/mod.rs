//! Lists and watches objects on the API server.
//!
//! `kube` supplies configuration, TLS and authentication. Its watcher is not used: that holds a
//! whole page in memory, fails a whole list for one bad item, and waits minutes on a silent
//! server.

mod absence;
mod access;
mod client;
mod contact;
mod follower;
mod list;
mod p521;
mod proxy;
mod query;
mod splitter;
mod tls;
mod transport;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use kube::Client;

use super::{Change, ChangeSender};
pub use crate::client::Fault;
pub use crate::client::fetch;
use crate::model::Kind;
use crate::observe::Observer;
use access::Access;
pub use access::ClusterArgs;
use follower::Shared;
use list::List;
use query::{Freshness, Need, Query};
pub use query::{Resource, resource};

/// How long the Node and the ServiceCIDRs may hold up serving, once the other lists are in.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default)]
pub struct ApiSettings {
    /// Without one, the pod's service account is used.
    pub kubeconfig: Option<PathBuf>,
    /// Overrides the server's address.
    pub master: Option<String>,
    pub endpoints_api: EndpointsApi,
    /// The configuration says where the nodes are, so the other Nodes need not be watched.
    pub has_node_cidrs: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum EndpointsApi {
    #[default]
    Endpointslices,
    Endpoints,
}

impl ClusterArgs {
    /// A client that reaches the API server as kubectl would.
    pub async fn client(&self) -> anyhow::Result<Client> {
        client::connect(Access::from(self), None).await
    }
}

/// A client that reaches the API server as the daemon would.
pub async fn connect(settings: &ApiSettings) -> anyhow::Result<Client> {
    client::connect(Access::from(settings), None).await
}

/// Starts the watches on the current runtime. Fails only on a configuration that can never
/// work; an API server that is down is retried for ever.
pub async fn start(
    settings: &ApiSettings,
    node_name: &str,
    changes: ChangeSender,
    observer: Arc<Observer>,
) -> anyhow::Result<Client> {
    let client = client::connect(Access::from(settings), Some(observer.clone())).await?;
    let shared = Arc::new(Shared {
        client: client.clone(),
        node_name: node_name.to_owned(),
        has_node_cidrs: settings.has_node_cidrs,
        changes: changes.clone(),
        observer: observer.clone(),
        recovery: Default::default(),
        is_admitted: Default::default(),
        lists_read: Default::default(),
    });
    let mut required = Vec::new();
    let mut optional = Vec::new();
    for query in Query::all(settings.endpoints_api, node_name) {
        let need = query.need();
        let what = resource(query.kind).first_list;
        let answer = shared.follow(query);
        if need == Need::Optional {
            optional.push(answer);
            continue;
        }
        let observer = observer.clone();
        observer.set_waiting(what, true);
        required.push(async move {
            let listed = answer.await.is_ok();
            observer.set_waiting(what, !listed);
            listed
        });
    }
    tokio::spawn(async move {
        if join_all(required).await.contains(&false) {
            return;
        }
        let answers = tokio::time::timeout(GRACE, join_all(optional));
        if answers.await.is_err() {
            tracing::warn!("serving before the Node and the ServiceCIDRs have both been read");
        }
        // The receiver is gone only when the daemon is stopping.
        let _ = changes.send(vec![Change::Synced]).await;
    });
    Ok(client)
}

/// One consistent list of all that the daemon would watch. A kind that it could do without, and
/// that cannot be read, gives `Change::Unreadable`.
pub async fn snapshot(
    client: &Client,
    endpoints_api: EndpointsApi,
    node_name: &str,
) -> anyhow::Result<Vec<Change>> {
    let mut changes = Vec::new();
    for query in Query::all(endpoints_api, node_name) {
        list_once(client, query, node_name, &mut changes).await?;
    }
    let is_policy = |change: &Change| matches!(change, Change::Apply(parsed) if parsed.kind == Kind::SourceRangePolicy);
    if changes.iter().any(is_policy) {
        for query in Query::policy_inputs(false) {
            list_once(client, query, node_name, &mut changes).await?;
        }
    }
    changes.push(Change::Synced);
    Ok(changes)
}

async fn list_once(
    client: &Client,
    mut query: Query,
    node_name: &str,
    changes: &mut Vec<Change>,
) -> Result<(), Fault> {
    let kind = query.kind;
    match List::open(client, &mut query, &Freshness::Latest).await {
        Ok(list) => {
            changes.push(Change::ListBegins(kind));
            let decode = |json: &[u8]| {
                changes.extend(list::decode(kind, json, node_name).map(Change::Apply));
            };
            list.read_all(decode).await?;
            changes.push(Change::ListEnds(kind));
        }
        Err(fault) if query.can_do_without(&fault) => {
            if !query.is_not_served(&fault) {
                tracing::warn!("{fault}");
            }
            changes.push(Change::Unreadable(kind));
        }
        Err(fault) => return Err(fault),
    }
    Ok(())
}

/// Streams the JSON of every object of one kind, ours to serve or not. An item of a list names
/// neither its kind nor its API version.
pub async fn for_each_item(
    client: &Client,
    kind: Kind,
    namespace: Option<&str>,
    each: impl FnMut(&[u8]),
) -> anyhow::Result<()> {
    let mut query = Query::unfiltered(kind, namespace);
    let list = List::open(client, &mut query, &Freshness::Latest).await?;
    list.read_all(each).await?;
    Ok(())
}
