//! `kube-sluice check`: every fault in some manifests, or in a cluster, at once.

mod advice;
mod finding;
mod github;
mod limits;
pub(super) mod migration;
mod open_doors;
mod overridden;
mod relations;
mod report;
mod rules;
mod sarif;
mod subject;
mod survey;
mod tally;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use ipnet::IpNet;

use self::report::Report;
use self::survey::Survey;
use super::namespace::Presence;
use super::output::{self, Output};
use super::repository::{self, Exclusions, Found};
use super::runtime::block_on;
use crate::client::Fault;
use crate::firewall::SourceRangeMode;
use crate::model::{Kind, Reason, parse_range};
use crate::source::api::{self, ClusterArgs};
use crate::source::files::Document;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kube-sluice check deploy/ extra/service.yaml
  helm template ./chart | kube-sluice check --strict -
  kube-sluice check --exclude vendor --ignore SourceRangesBypassed -o sarif .
  kube-sluice check --cluster -o json

Exits with 0 when there are no errors, 1 when there are, and 2 when it could not run.")]
pub struct Args {
    /// Manifest files or folders, or - for standard input
    #[arg(
        value_name = "PATH",
        required_unless_present = "cluster",
        conflicts_with_all = ["cluster", "kubeconfig", "context"]
    )]
    paths: Vec<PathBuf>,
    /// Check a live cluster, and name the Services that kube-proxy treats differently
    #[arg(long)]
    cluster: bool,
    #[command(flatten)]
    access: ClusterArgs,
    /// With --cluster, the one namespace to check; else that of objects which name none
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Accepted out of habit: --cluster covers every namespace anyway
    #[arg(short = 'A', long, hide = true, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Count warnings as errors
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    exclusions: Exclusions,
    /// Leave out the findings with this reason, such as SourceRangesBypassed; may be repeated
    #[arg(
        long,
        value_name = "REASON",
        value_delimiter = ',',
        ignore_case = true,
        hide_possible_values = true
    )]
    ignore: Vec<Reason>,
    /// The mode that the daemon runs in
    #[arg(long, value_enum, value_name = "MODE", default_value_t)]
    source_range_mode: SourceRangeMode,
    /// The pod network, beside what Nodes in the input say of it
    #[arg(long, value_name = "CIDRS", value_delimiter = ',', value_parser = network)]
    cluster_cidr: Vec<IpNet>,
    /// The Service network, primary family first, beside any ServiceCIDRs in the input
    #[arg(long, value_name = "CIDRS", value_delimiter = ',', value_parser = network)]
    service_cidr: Vec<IpNet>,
    /// The form of the output
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Sarif,
    Github,
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    parse_range(text).ok_or("not a CIDR range such as 10.244.0.0/16")
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut survey = Survey::new(&args);
    if args.cluster {
        block_on(read_cluster(&args, &mut survey))?;
    }
    let omissions = repository::read(&args.paths, &args.exclusions, |origin, found| {
        survey.add(Some(origin), found);
    })?;
    if omissions.templates.is_some() || !omissions.values.is_empty() {
        survey.relations.mark_unread(Kind::Service);
    }
    survey.note(omissions.templates);
    survey.note(omissions.values);
    let report = survey.finish();
    print(&report, args.output)?;
    Ok(ExitCode::from(u8::from(!report.passed)))
}

fn print(report: &Report, format: Format) -> io::Result<()> {
    let [text, json] = [output::Format::Text, output::Format::Json].map(|format| Output { format });
    match format {
        Format::Text => text.print(report, |out| report.write(out)),
        Format::Github => text.print(report, |out| github::write(report, out)),
        Format::Json => json.print(report, |_| Ok(())),
        Format::Sarif => json.print(&sarif::log(report), |_| Ok(())),
    }
}

async fn read_cluster(args: &Args, survey: &mut Survey<'_>) -> anyhow::Result<()> {
    let client = args.access.client().await?;
    let add = |survey: &mut Survey, kind, json: &[u8]| {
        let document = serde_json::from_slice::<serde_json::Value>(json).map(|value| Document {
            kind,
            tree: value.into(),
        });
        let document = document.map_err(|error| io::Error::from(error).into());
        survey.add(None, Found::from(document));
    };
    let namespace = args.namespace.as_deref();
    let presence = match namespace {
        Some(name) => Some(Presence::of(&client, name).await?),
        None => None,
    };
    let services = |json: &[u8]| add(survey, Kind::Service, json);
    api::for_each_item(&client, Kind::Service, namespace, services).await?;
    if let Some((name, presence)) = namespace.zip(presence)
        && !survey.relations.holds(Kind::Service)
    {
        survey.note(presence.vet(name)?);
    }

    // Whoever may read only their own namespace still gets every other finding.
    for kind in [
        Kind::ServiceCidr,
        Kind::Node,
        Kind::SourceRangeList,
        Kind::SourceRangePolicy,
        Kind::Namespace,
    ] {
        if kind == Kind::Namespace && !survey.relations.holds(Kind::SourceRangePolicy) {
            continue;
        }
        let listed = api::for_each_item(&client, kind, None, |json| {
            if kind == Kind::Node && is_in_a_cloud(json) {
                survey.relations.may_be_probed = true;
            }
            if kind.is_custom() && namespace.is_none() {
                add(survey, kind, json);
            } else if let Ok(parsed) = crate::model::decode(kind, json, "") {
                survey.relations.add_context(parsed);
            }
        });
        let Err(error) = listed.await else { continue };
        let code = error.downcast_ref::<Fault>().and_then(Fault::code);
        if !kind.is_custom() || code != Some(http::StatusCode::NOT_FOUND) {
            survey.relations.mark_unread(kind);
            tracing::warn!(
                "Services are not compared with any {}: {error:#}",
                kind.name()
            );
        }
    }
    Ok(())
}

/// A cloud's controller names itself in each Node. So do a few that bring no load balancer.
fn is_in_a_cloud(node: &[u8]) -> bool {
    const SELF_HOSTED: [&str; 5] = ["k3s", "rke2", "kind", "talos", "metal3"];
    let node: serde_json::Value = serde_json::from_slice(node).unwrap_or_default();
    let id = node["spec"]["providerID"].as_str().unwrap_or("");
    let provider = id.split(':').next().unwrap_or(id);
    !provider.is_empty() && !SELF_HOSTED.contains(&provider)
}
