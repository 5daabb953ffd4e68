//! Whether the namespace that `-n` names exists. The API server lists an unknown one as empty, so
//! a report on it would find nothing wrong.

use anyhow::{bail, ensure};
use http::StatusCode;
use kube::Client;
use kube::core::params::{GetParams, ListParams};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::client::fetch;
use crate::model::{Kind, is_dns_label, quote};
use crate::source::api::resource;

pub enum Presence {
    Exists,
    Missing,
    /// With the cause.
    Unknown(String),
}

impl Presence {
    /// Either `get` or `list` on Namespaces is enough.
    pub async fn of(client: &Client, name: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<IgnoredAny>>,
        }
        ensure!(
            is_dns_label(name),
            "{} is not the name of a namespace",
            quote(name)
        );
        let path = resource(Kind::Namespace).path(None);
        let refusal = match fetch(
            client,
            "get",
            "namespaces",
            path.get(name, &GetParams::default()),
        )
        .await
        {
            Ok(_) => return Ok(Self::Exists),
            Err(fault) if fault.code() == Some(StatusCode::NOT_FOUND) => return Ok(Self::Missing),
            Err(fault) => fault,
        };
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        let Ok(body) = fetch(client, "list", "namespaces", path.list(&named)).await else {
            return Ok(Self::Unknown(refusal.to_string()));
        };
        let list: List = serde_json::from_slice(&body)?;
        let exists = list.items.is_some_and(|items| !items.is_empty());
        Ok(if exists { Self::Exists } else { Self::Missing })
    }

    /// For a namespace in which no Service was found. Fails if it is missing, and gives a note if
    /// it may be.
    pub fn vet(&self, name: &str) -> anyhow::Result<Option<String>> {
        let name = quote(name);
        match self {
            Self::Exists => Ok(None),
            Self::Missing => bail!("the namespace {name} does not exist"),
            Self::Unknown(why) => Ok(Some(format!(
                "the namespace {name} has no Service, and may not exist: {why}"
            ))),
        }
    }
}
