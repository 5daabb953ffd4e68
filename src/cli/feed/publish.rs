//! Writes a list to the API server, for a container that has no shell and no kubectl.

use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams,
};
use serde_json::json;

use super::objects::{LIST_LABEL, ListObject};
use crate::model::{Kind, quote};
use crate::source::api::ClusterArgs;

const FIELD_MANAGER: &str = "kube-sluice-feed";
const API_TIMEOUT: Duration = Duration::from_secs(60);

/// Writes `objects` in order, and only then deletes the list's other parts. A run that fails
/// before it writes the head leaves the old list in force.
pub async fn publish(
    access: &ClusterArgs,
    list: &str,
    objects: &[ListObject],
) -> anyhow::Result<()> {
    let api = Api::all_with(access.client().await?, &resource());
    let selection = ListParams::default().labels(&format!("{LIST_LABEL}={list}"));
    let existing = answer(api.list_metadata(&selection))
        .await?
        .context("the cluster has no SourceRangeLists; install the CRDs in manifests/crds")?;
    for object in objects {
        let name = &object.metadata.name;
        let written = write(&api, object).await;
        written.with_context(|| format!("cannot write the SourceRangeList {name}"))?;
    }
    let part_prefix = format!("{list}.");
    for name in existing.into_iter().filter_map(|it| it.metadata.name) {
        if name.starts_with(&part_prefix) && objects.iter().all(|it| it.metadata.name != name) {
            let deleted = answer(api.delete(&name, &DeleteParams::default())).await;
            deleted.with_context(|| format!("cannot delete the unused part {}", quote(&name)))?;
        }
    }
    Ok(())
}

fn resource() -> ApiResource {
    let kind = Kind::SourceRangeList;
    let (group, version) = kind.api_version().split_once('/').unwrap_or_default();
    ApiResource {
        group: group.into(),
        version: version.into(),
        api_version: kind.api_version().into(),
        kind: kind.name().into(),
        plural: "sourcerangelists".into(),
    }
}

/// A merge patch clears the fields that it sets to null, whoever wrote them. Server-side apply
/// would leave ranges that kubectl had put in the head.
async fn write(api: &Api<DynamicObject>, object: &ListObject) -> anyhow::Result<()> {
    let ListObject { metadata, spec, .. } = object;
    let patch = Patch::Merge(json!({
        "metadata": {"labels": metadata.labels},
        "spec": {"ranges": spec.ranges, "parts": spec.parts, "partOf": spec.part_of},
    }));
    let patching = PatchParams {
        field_manager: Some(FIELD_MANAGER.into()),
        ..PatchParams::default()
    };
    if (answer(api.patch(&metadata.name, &patching, &patch)).await?).is_some() {
        return Ok(());
    }
    let creating = PostParams {
        field_manager: Some(FIELD_MANAGER.into()),
        ..PostParams::default()
    };
    let object = serde_json::from_value(serde_json::to_value(object)?)?;
    let created = answer(api.create(&creating, &object)).await?;
    created.map(drop).context("the CRD is gone")
}

/// `None` if the server has no such thing.
async fn answer<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<Option<T>> {
    match tokio::time::timeout(API_TIMEOUT, request).await {
        Ok(Ok(value)) => Ok(Some(value)),
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(None),
        Ok(Err(kube::Error::Api(status))) => Err(anyhow!("{}", status.message)),
        Ok(Err(error)) => Err(error).context("cannot reach the API server"),
        Err(_) => Err(anyhow!(
            "the API server gave no answer in {} s",
            API_TIMEOUT.as_secs()
        )),
    }
}
