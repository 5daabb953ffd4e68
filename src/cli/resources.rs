//! Requests that several commands make of the API server.

use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::core::ListMeta;
use kube::{Api, Client};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::client::fetch;
use crate::model::Kind;
use crate::source::api::{Resource, resource};

const API_TIMEOUT: Duration = Duration::from_secs(60);
const PAGE: u32 = 500;
pub const NO_CRDS: &str = "the cluster has no SourceRangeLists; install the CRDs in manifests/crds";

pub fn api_of(kind: Kind, client: &Client) -> Api<DynamicObject> {
    let resource = resource(kind);
    let resource = ApiResource {
        group: resource.group.into(),
        version: resource.version.into(),
        api_version: kind.api_version().into(),
        kind: kind.name().into(),
        plural: resource.plural.into(),
    };
    Api::all_with(client.clone(), &resource)
}

/// Another writer came first.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Conflict(String);

/// `None` if the server has no such thing.
pub async fn answer<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> anyhow::Result<Option<T>> {
    match tokio::time::timeout(API_TIMEOUT, request).await {
        Ok(Ok(value)) => Ok(Some(value)),
        Ok(Err(kube::Error::Api(status))) => match status.code {
            404 => Ok(None),
            409 => Err(Conflict(status.message).into()),
            _ => Err(anyhow!("{}", status.message)),
        },
        Ok(Err(error)) => Err(error).context("cannot reach the API server"),
        Err(_) => Err(anyhow!(
            "the API server gave no answer in {} s",
            API_TIMEOUT.as_secs()
        )),
    }
}

/// Which objects to list.
pub struct Listing<'a> {
    pub resource: Resource,
    pub namespace: Option<&'a str>,
    pub labels: &'a str,
    pub only_metadata: bool,
}

impl Listing<'_> {
    pub fn of(kind: Kind) -> Self {
        Self::of_resource(resource(kind))
    }

    pub fn of_resource(resource: Resource) -> Self {
        Self {
            resource,
            namespace: None,
            labels: "",
            only_metadata: false,
        }
    }

    /// Reads a page at a time, and keeps only the fields that `T` has.
    pub async fn fetch<T: DeserializeOwned>(self, client: &Client) -> anyhow::Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: ListMeta,
            items: Option<Vec<T>>,
        }
        let mut parameters = ListParams::default().labels(self.labels).limit(PAGE);
        let path = self.resource.path(self.namespace);
        let mut items = Vec::new();
        loop {
            let request = match self.only_metadata {
                true => path.list_metadata(&parameters),
                false => path.list(&parameters),
            };
            let body = fetch(client, "list", self.resource.plural, request).await?;
            let page: Page<T> = serde_json::from_slice(&body)?;
            items.extend(page.items.unwrap_or_default());
            parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                return Ok(items);
            }
        }
    }
}
