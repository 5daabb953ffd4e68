//! Whether the API server answers these credentials, and lets them do what the daemon does.

use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use kube::Client;
use kube::api::{ListParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::Finding;
use crate::cli::output::one_line;
use crate::config::{Config, Input};
use crate::model::{Change, Kind, Object, Parsed, decode, quote};
use crate::source::api::{self, ApiSettings, ClusterArgs, EndpointsApi, fetch, resource};
use crate::source::files;

const API_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Findings {
    pub access: Finding,
    pub rbac: Finding,
    pub policies: Finding,
    pub node: Finding,
    /// Among them is this node's Node, if it could be read.
    pub objects: Vec<Change>,
}

impl Findings {
    fn only(access: Finding, why: &str) -> Self {
        Self {
            access,
            rbac: Finding::skipped(why),
            policies: Finding::skipped(why),
            node: Finding::skipped(why),
            objects: Vec::new(),
        }
    }
}

pub async fn examine(config: &Config, context: Option<String>) -> Findings {
    let settings = match &config.input {
        Input::Api(settings) => settings,
        Input::Manifests(path) => {
            let why = "--manifests needs no cluster";
            return Findings {
                // Faults in the files are for `check` to report.
                objects: files::snapshot(path, &config.node_name).unwrap_or_default(),
                ..Findings::only(Finding::skipped(why), why)
            };
        }
    };
    let reviewed = tokio::time::timeout(API_TIMEOUT, async {
        let client = connect(settings, context).await?;
        let lacking = lacking_permissions(&client, permissions(settings.endpoints_api)).await?;
        let policies = examine_policies(&client).await?;
        let node = find_node(&client, &config.node_name).await;
        anyhow::Ok(Findings {
            access: Finding::ok("it answers, and accepts the credentials"),
            rbac: judge_permissions(&lacking),
            policies,
            node: judge_node(&config.node_name, &node),
            objects: Vec::from_iter(node.ok().flatten().map(Change::Apply)),
        })
    });
    let silence = format!("no answer within {} s", API_TIMEOUT.as_secs());
    match reviewed.await.context(silence).flatten() {
        Ok(findings) => findings,
        Err(error) => {
            let remedy = "pass a --kubeconfig with valid credentials and the API server's own \
                          address, since no ClusterIP works before a proxy runs";
            let access = Finding::failed(one_line(&error), remedy);
            Findings::only(access, "it takes the API server")
        }
    }
}

async fn connect(settings: &ApiSettings, context: Option<String>) -> anyhow::Result<Client> {
    if settings.master.is_some() {
        return api::connect(settings).await;
    }
    let kubeconfig = settings.kubeconfig.clone();
    let access = ClusterArgs {
        kubeconfig,
        context,
    };
    access.client().await
}

struct Permission {
    verb: &'static str,
    group: &'static str,
    resource: &'static str,
    /// Nothing is served without it.
    essential: bool,
}

fn to_watch(kind: Kind, essential: bool) -> [Permission; 2] {
    ["list", "watch"].map(|verb| Permission {
        verb,
        group: resource(kind).group,
        resource: resource(kind).plural,
        essential,
    })
}

fn permissions(endpoints_api: EndpointsApi) -> impl Iterator<Item = Permission> {
    let endpoints = match endpoints_api {
        EndpointsApi::Endpointslices => Kind::EndpointSlice,
        EndpointsApi::Endpoints => Kind::Endpoints,
    };
    let watched = [Kind::Service, endpoints, Kind::Node, Kind::ServiceCidr]
        .map(|kind| to_watch(kind, kind == Kind::Service || kind == endpoints));
    let events = ["create", "patch"].map(|verb| Permission {
        verb,
        group: "",
        resource: "events",
        essential: false,
    });
    watched.into_iter().flatten().chain(events)
}

/// A review is answered and not stored, and every user may ask for one.
async fn lacking_permissions(
    client: &Client,
    needed: impl Iterator<Item = Permission>,
) -> anyhow::Result<Vec<Permission>> {
    let reviews = Request::new("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews");
    let review = async |it: Permission| {
        let attributes = json!({"verb": it.verb, "group": it.group, "resource": it.resource});
        let body = json!({"spec": {"resourceAttributes": attributes}});
        let request = reviews.create(&PostParams::default(), body.to_string().into_bytes());
        let answer = fetch(client, "create", "selfsubjectaccessreviews", request).await?;
        let answer: Value = serde_json::from_slice(&answer)?;
        anyhow::Ok((answer["status"]["allowed"] != true).then_some(it))
    };
    let lacking = try_join_all(needed.map(review)).await?;
    Ok(lacking.into_iter().flatten().collect())
}

fn may_not(lacking: &[Permission]) -> String {
    let named = lacking
        .iter()
        .map(|it| format!("{} {}", it.verb, it.resource));
    format!("may not {}", Vec::from_iter(named).join(", "))
}

/// Whether the CRDs of lists and policies are installed, and these credentials may read them.
async fn examine_policies(client: &Client) -> anyhow::Result<Finding> {
    const CUSTOM: [Kind; 2] = [Kind::SourceRangeList, Kind::SourceRangePolicy];
    let api = resource(Kind::SourceRangeList);
    let request = http::Request::get(format!("/apis/{}/{}", api.group, api.version));
    let request = request.body(Vec::new());
    let request = request.map_err(kube::core::request::Error::BuildRequest);
    let discovery: Value = match fetch(client, "get", api.group, request).await {
        Ok(answer) => serde_json::from_slice(&answer)?,
        Err(fault) if fault.code() == Some(http::StatusCode::NOT_FOUND) => Value::Null,
        Err(fault) => return Ok(Finding::skipped(one_line(&fault.into()))),
    };
    let served = discovery["resources"].as_array().into_iter().flatten();
    let served: Vec<_> = served.filter_map(|it| it["name"].as_str()).collect();
    let plurals = CUSTOM.map(|kind| resource(kind).plural);
    match Vec::from_iter(plurals.iter().filter(|it| !served.contains(it)))[..] {
        [] => {}
        [missing] => {
            let message = format!("only one of the two CRDs is installed: {missing} is missing");
            return Ok(Finding::warning(message, "kubectl apply -k manifests/crds"));
        }
        _ => {
            let why = "their CRDs are not installed, so no list or policy can exist";
            return Ok(Finding::skipped(why));
        }
    }
    let needed = CUSTOM.into_iter().chain([Kind::Namespace]);
    let lacking = lacking_permissions(client, needed.flat_map(|it| to_watch(it, false))).await?;
    if lacking.is_empty() {
        return Ok(Finding::ok(
            "the CRDs are installed, and these credentials may read them",
        ));
    }
    Ok(Finding::warning(
        format!(
            "{}, so lists and policies would not hold as written",
            may_not(&lacking)
        ),
        "grant those verbs as manifests/rbac.yaml does; system:node-proxier lacks them",
    ))
}

fn judge_permissions(lacking: &[Permission]) -> Finding {
    if lacking.is_empty() {
        return Finding::ok("these credentials may do all that the daemon does");
    }
    let message = may_not(lacking);
    let remedy = "bind these credentials to the ClusterRole system:node-proxier, or to one that \
                  grants those verbs";
    if lacking.iter().any(|it| it.essential) {
        Finding::failed(message, remedy)
    } else {
        Finding::warning(message, remedy)
    }
}

async fn find_node(client: &Client, name: &str) -> anyhow::Result<Option<Parsed>> {
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    let request = Request::new("/api/v1/nodes").list(&by_name);
    let list: Value = serde_json::from_slice(&fetch(client, "list", "nodes", request).await?)?;
    let Some(node) = list["items"].get(0) else {
        return Ok(None);
    };
    Ok(Some(decode(Kind::Node, node.to_string().as_bytes(), name)?))
}

fn judge_node(name: &str, node: &anyhow::Result<Option<Parsed>>) -> Finding {
    let name = quote(name);
    match node
        .as_ref()
        .map(|found| found.as_ref().map(|it| &it.object))
    {
        Err(error) => Finding::skipped(one_line(error)),
        Ok(None) => Finding::failed(
            format!("there is no Node {name}, so no endpoint would count as local"),
            "pass the Node's name as --hostname-override",
        ),
        Ok(Some(Some(Object::Node(node)))) if node.addresses.is_empty() => Finding::warning(
            format!("the Node {name} has no address yet, and NodePorts wait for one"),
            "check the kubelet's --node-ip, or the cloud controller",
        ),
        Ok(Some(Some(_))) => Finding::ok(format!("the Node {name} exists")),
        Ok(Some(None)) => Finding::skipped(format!("the Node {name} cannot be read")),
    }
}
