//! `kube-sluice bans` and `grants`: the entries that are in force.

use std::process::ExitCode;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::edit::Entry;
use super::request::BANS;
use super::store::{ListSpec, Store};
use super::uses::Uses;
use crate::cli::output::{Output, table};
use crate::cli::resources::Listing;
use crate::model::Kind;
use crate::source::api::ClusterArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kube-sluice bans
  kube-sluice grants -o json

Both show the spec.entries of SourceRangeLists. Those of a list that is denied are bans.")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy)]
pub enum Shown {
    Bans,
    Grants,
}

#[derive(Deserialize)]
struct List {
    metadata: kube::core::ObjectMeta,
    spec: ListSpec,
}

#[derive(Serialize)]
struct Row {
    list: String,
    #[serde(flatten)]
    entry: Entry,
}

#[derive(Serialize)]
struct Report {
    entries: Vec<Row>,
}

pub async fn run(args: Args, shown: Shown) -> anyhow::Result<ExitCode> {
    let store = Store::open(&args.cluster).await?;
    let (lists, uses) = tokio::join!(
        Listing::of(Kind::SourceRangeList).fetch::<List>(&store.client),
        Uses::read(&store.client),
    );
    let lists = lists?;
    let mut uses = uses.unwrap_or_else(|error| {
        tracing::warn!("only the list {BANS} is taken to hold bans: {error}");
        Uses::default()
    });
    uses.denied.insert(BANS.into());
    let now = store.now();
    let mut entries = Vec::new();
    for List { metadata, spec } in lists {
        let list = spec.part_of.or(metadata.name).unwrap_or_default();
        let is_denied = uses.denied.contains(list.as_str());
        let is_shown = match shown {
            Shown::Bans => is_denied,
            Shown::Grants => !is_denied || uses.allowed.contains(list.as_str()),
        };
        let in_force = spec.entries.into_iter();
        let in_force = in_force.filter(|it| is_shown && it.range().is_some() && !it.has_ended(now));
        entries.extend(in_force.map(|entry| Row {
            list: list.clone(),
            entry,
        }));
    }
    let report = Report { entries };
    let cells = |Row { list, entry }: &Row| {
        let left = entry
            .end()
            .map(|end| SignedDuration::from_secs(end.duration_since(now).as_secs()));
        [
            list.clone(),
            entry.range.escape_debug().to_string(),
            entry.end().map_or("never".into(), |end| end.to_string()),
            left.map_or("-".into(), |left| format!("{left:#}")),
            entry
                .comment
                .as_deref()
                .unwrap_or_default()
                .escape_debug()
                .to_string(),
        ]
    };
    args.output.print(&report, |out| {
        let headers = ["LIST", "RANGE", "EXPIRES", "LEFT", "REASON"];
        table(out, &headers, report.entries.iter().map(cells))
    })?;
    Ok(ExitCode::SUCCESS)
}
