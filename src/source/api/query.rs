//! What we ask the API server for.

use std::ops::RangeInclusive;
use std::time::Duration;

use http::header::ACCEPT_ENCODING;
use http::{HeaderValue, StatusCode};
use kube::Client;
use kube::core::Request;
use kube::core::params::{ListParams, VersionMatch, WatchParams};

use super::EndpointsApi;
use crate::client::{Chunks, Fault, Operation, SILENCE, fetch};
use crate::model::Kind;

/// How many seconds a watch lasts when pings show that the server is alive. kube-proxy's last 5 to
/// 10 minutes, and we may have twice as many.
const LONG_WATCH: RangeInclusive<u32> = 900..=1200;
/// HTTP/1.1 has no pings, so the end of a watch is the one sign of life that the server promises.
/// It must come within [`SILENCE`].
const SHORT_WATCH: RangeInclusive<u32> = 42..=50;

#[derive(Debug, Clone, Copy)]
pub struct Resource {
    /// Empty for the core group.
    pub group: &'static str,
    pub version: &'static str,
    pub plural: &'static str,
    /// How `/readyz` speaks of it.
    pub(super) first_list: &'static str,
}

macro_rules! v1 {
    ($group:literal, $plural:literal) => {
        Resource {
            group: $group,
            version: "v1",
            plural: $plural,
            first_list: concat!("the first list of ", $plural),
        }
    };
}

impl Resource {
    /// Only commands read these, to find the daemons.
    pub const PODS: Self = v1!("", "pods");

    /// Of the objects in one namespace, or else of all.
    pub fn path(self, namespace: Option<&str>) -> Request {
        let root = match self.group {
            "" => "/api".to_owned(),
            group => format!("/apis/{group}"),
        };
        let scope = namespace.map_or(String::new(), |name| format!("/namespaces/{name}"));
        Request::new(format!("{root}/{}{scope}/{}", self.version, self.plural))
    }
}

pub fn resource(kind: Kind) -> Resource {
    match kind {
        Kind::Service => v1!("", "services"),
        Kind::EndpointSlice => v1!("discovery.k8s.io", "endpointslices"),
        Kind::Endpoints => v1!("", "endpoints"),
        Kind::Node | Kind::PeerNode => v1!("", "nodes"),
        Kind::ServiceCidr => v1!("networking.k8s.io", "servicecidrs"),
        Kind::Namespace => v1!("", "namespaces"),
        Kind::SourceRangeList => Resource {
            version: "v1alpha1",
            ..v1!("kube-sluice.dev", "sourcerangelists")
        },
        Kind::SourceRangePolicy => Resource {
            version: "v1alpha1",
            ..v1!("kube-sluice.dev", "sourcerangepolicies")
        },
    }
}

/// How recent a list must be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Freshness {
    /// From the server's cache, once that has reached this version.
    NotOlderThan(String),
    /// Checked against storage, so that a server whose cache lags cannot show an older state.
    Latest,
}

#[derive(Debug)]
pub struct Query {
    pub kind: Kind,
    path: Request,
    labels: Option<&'static str>,
    fields: Option<String>,
    /// The last answer came on a connection that is pinged.
    is_pinged: bool,
}

/// How serving depends on a kind's first list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Nothing is served without it.
    Required,
    /// It restricts traffic, so nothing is served until it is read, or known to be unreadable.
    Restricting,
    /// It is waited for only briefly.
    Optional,
}

impl Query {
    /// All that the daemon follows from its start, filtered on the server as for kube-proxy.
    pub fn all(endpoints_api: EndpointsApi, node_name: &str) -> [Self; 6] {
        let endpoints = match endpoints_api {
            EndpointsApi::Endpointslices => Kind::EndpointSlice,
            EndpointsApi::Endpoints => Kind::Endpoints,
        };
        [
            Self {
                fields: Some(format!("metadata.name={node_name}")),
                ..Self::unfiltered(Kind::Node, None)
            },
            Self::unfiltered(Kind::ServiceCidr, None),
            Self {
                labels: Some("!service.kubernetes.io/service-proxy-name"),
                fields: Some("spec.clusterIP!=None".into()),
                ..Self::unfiltered(Kind::Service, None)
            },
            Self {
                labels: Some("!service.kubernetes.io/headless"),
                ..Self::unfiltered(endpoints, None)
            },
            Self::unfiltered(Kind::SourceRangeList, None),
            Self::unfiltered(Kind::SourceRangePolicy, None),
        ]
    }

    /// Namespaces, whose labels policies select by, and the Nodes that policies exempt. They are
    /// read only once a SourceRangePolicy exists, so that other clusters do not pay for them.
    pub fn policy_inputs(has_node_cidrs: bool) -> Vec<Self> {
        let mut queries = vec![Self::unfiltered(Kind::Namespace, None)];
        if !has_node_cidrs {
            queries.push(Self::unfiltered(Kind::PeerNode, None));
        }
        queries
    }

    pub fn unfiltered(kind: Kind, namespace: Option<&str>) -> Self {
        let namespace = namespace.filter(|_| kind.is_namespaced());
        Self {
            kind,
            path: resource(kind).path(namespace),
            labels: None,
            fields: None,
            is_pinged: false,
        }
    }

    pub fn need(&self) -> Need {
        match self.kind {
            Kind::Service | Kind::EndpointSlice | Kind::Endpoints => Need::Required,
            Kind::Node | Kind::ServiceCidr => Need::Optional,
            Kind::SourceRangeList | Kind::SourceRangePolicy | Kind::Namespace | Kind::PeerNode => {
                Need::Restricting
            }
        }
    }

    /// Whether `fault` says that this server lacks the kind, as a sound cluster may. Ours need
    /// their CRDs, and ServiceCIDRs reached `v1` in Kubernetes 1.33.
    pub fn is_not_served(&self, fault: &Fault) -> bool {
        (self.kind.is_custom() || self.kind == Kind::ServiceCidr)
            && fault.code() == Some(StatusCode::NOT_FOUND)
    }

    pub fn can_do_without(&self, fault: &Fault) -> bool {
        self.is_not_served(fault)
            || (self.need() != Need::Required && fault.code() == Some(StatusCode::FORBIDDEN))
    }

    fn operation(&self, verb: &'static str) -> Operation {
        let resource = resource(self.kind).plural;
        Operation { verb, resource }
    }

    /// Asks for one page that holds everything: the cache serves that in one pass, and the
    /// answer is decoded as it arrives.
    pub async fn list(&mut self, client: &Client, freshness: &Freshness) -> Result<Chunks, Fault> {
        loop {
            let mut params = list_params(freshness);
            params.label_selector = self.labels.map(Into::into);
            params.field_selector.clone_from(&self.fields);
            let request = match self.kind {
                Kind::Namespace => self.path.list_metadata(&params),
                _ => self.path.list(&params),
            };
            match Chunks::request(client, self.operation("list"), request).await {
                // An older server cannot select on `spec.clusterIP`. Decoding skips the same
                // Services.
                Err(fault)
                    if fault.code() == Some(StatusCode::BAD_REQUEST)
                        && self.kind == Kind::Service
                        && self.fields.is_some() =>
                {
                    self.fields = None;
                }
                outcome => return outcome.inspect(|chunks| self.is_pinged = chunks.is_pinged),
            }
        }
    }

    /// Fails if the server has not reached `version`. A watch from there would not: it would wait
    /// in silence, and miss every change until then.
    pub async fn confirm(&self, client: &Client, version: &str) -> Result<(), Fault> {
        // No object has this name, so the answer is empty.
        let nothing =
            list_params(&Freshness::NotOlderThan(version.into())).fields("metadata.name=-");
        let plural = resource(self.kind).plural;
        fetch(client, "list", plural, self.path.list(&nothing)).await?;
        Ok(())
    }

    pub async fn watch(&mut self, client: &Client, version: &str) -> Result<Chunks, Fault> {
        let seconds = fastrand::u32(if self.is_pinged {
            LONG_WATCH
        } else {
            SHORT_WATCH
        });
        let params = WatchParams {
            label_selector: self.labels.map(Into::into),
            field_selector: self.fields.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let request = match self.kind {
            Kind::Namespace => self.path.watch_metadata(&params, version),
            _ => self.path.watch(&params, version),
        };
        let operation = self.operation("watch");
        let mut chunks = Chunks::request(client, operation, request.map(uncompressed)).await?;
        self.is_pinged = chunks.is_pinged;
        if self.is_pinged {
            chunks.timeout = Duration::from_secs(seconds.into()) + SILENCE;
        }
        Ok(chunks)
    }

    /// Watches for this kind's CRD. The result is false if the watch ends first.
    pub async fn definition_appears(&self, client: &Client) -> Result<bool, Fault> {
        let Resource { group, plural, .. } = resource(self.kind);
        let seconds = fastrand::u32(LONG_WATCH);
        let params = WatchParams::default()
            .fields(&format!("metadata.name={plural}.{group}"))
            .timeout(seconds)
            .disable_bookmarks();
        let operation = Operation {
            verb: "watch",
            resource: "customresourcedefinitions",
        };
        // From version 0, a watch begins with an event for each object that already exists.
        let request = Request::new("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
            .watch_metadata(&params, "0");
        let mut chunks = Chunks::request(client, operation, request.map(uncompressed)).await?;
        chunks.timeout = Duration::from_secs(seconds.into()) + SILENCE;
        while let Some(chunk) = chunks.next(0).await? {
            if !chunk.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// A compressor may hold an event back until more follow.
fn uncompressed(mut request: http::Request<Vec<u8>>) -> http::Request<Vec<u8>> {
    let identity = HeaderValue::from_static("identity");
    request.headers_mut().insert(ACCEPT_ENCODING, identity);
    request
}

fn list_params(freshness: &Freshness) -> ListParams {
    let params = ListParams::default();
    match freshness {
        Freshness::NotOlderThan(version) => params.at(version).matching(VersionMatch::NotOlderThan),
        Freshness::Latest => params,
    }
}
