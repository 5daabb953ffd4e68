//! `kube-sluice exposure`: what outsiders can dial, who gets in, and why.

pub mod audience;
mod compare;
mod frontends;
mod grounds;
mod known;
mod objects;
mod place;
mod text;
mod widest;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use serde::Serialize;

use self::compare::Difference;
use self::frontends::Exposed;
use self::objects::{Objects, Purpose};
use self::widest::Widest;
use super::enforcement::{DaemonSearch, Enforcement};
use super::namespace::Presence;
use super::output::Output;
use super::repository::Exclusions;
use super::runtime::block_on;
use super::selectors::Selectable;
use crate::firewall::SourceRangeMode;
use crate::model::{Family, Kind, Reason, parse_address, quote};
use crate::plan::Cluster;
use crate::source::api::ClusterArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kube-sluice exposure
  kube-sluice exposure deploy/ -o json
  kube-sluice exposure --from 198.51.100.7
  kustomize build prod | kube-sluice exposure --proposed - --strict

Exits with 0 whatever it finds, unless --strict is given, and with 2 when it could not run.")]
pub struct Args {
    /// Manifest files or folders to read in place of a cluster, or - for standard input
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The same as PATH, spelt as for the daemon
    #[arg(long, value_name = "PATH", hide = true)]
    manifests: Vec<PathBuf>,
    #[command(flatten)]
    access: ClusterArgs,
    /// Show what this one outside address can reach
    #[arg(long, value_name = "IP", value_parser = address)]
    from: Option<IpAddr>,
    /// Show what applying these manifests would open and close; may be repeated
    #[arg(long, value_name = "PATH")]
    proposed: Vec<PathBuf>,
    /// The one namespace to show, and that of objects which name none
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Accepted out of habit: every namespace is covered anyway
    #[arg(short = 'A', long, hide = true, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Exit with 1 if there is a side door or, with --proposed, if anything would open; and if a
    /// fault in the files leaves the report incomplete
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    exclusions: Exclusions,
    /// Report as if every node ran in this mode [default: what the daemons say; for files, strict]
    #[arg(long, value_enum, value_name = "MODE")]
    source_range_mode: Option<SourceRangeMode>,
    #[command(flatten)]
    daemons: DaemonSearch,
    #[command(flatten)]
    output: Output,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    parse_address(text).ok_or("not one IP address, such as 192.0.2.7 or 2001:db8::7")
}

#[derive(Serialize)]
struct Report {
    from: Option<IpAddr>,
    /// Worst first. With `from`, only those that it reaches.
    frontends: Vec<Exposed>,
    /// The frontends of `from`'s family that it does not reach.
    refused: Vec<Exposed>,
    /// `None` unless a change is proposed.
    changes: Option<Vec<Difference>>,
    /// False if a fault in the input may have kept a frontend out.
    complete: bool,
    enforcement: Enforcement,
    notes: Vec<String>,
}

/// What holds before any proposal.
struct Present {
    objects: Objects,
    enforcement: Enforcement,
    /// Of the namespace that `-n` names, if a cluster was asked for it.
    namespace: Option<Presence>,
}

pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    args.paths.append(&mut args.manifests);
    let mut present = read_present(&args)?;
    let (mut exposed, mut notes) = survey(&args, &present);
    let mut changes = None;
    if !args.proposed.is_empty() {
        (present.objects).read_files(&args.proposed, &args.exclusions, Purpose::Proposed)?;
        let before = exposed;
        (exposed, notes) = survey(&args, &present);
        changes = Some(compare::differences(&before, &exposed, args.from));
    }
    exposed.retain(Exposed::is_shown);
    notes.extend(vet_namespace(&args, &present)?);
    let gaps = present.objects.gaps();
    let complete = gaps.is_empty();
    notes.extend(gaps);
    notes.extend(present.objects.notes());
    let (frontends, refused) =
        (exposed.into_iter()).partition(|it| args.from.is_none_or(|from| it.audience.admits(from)));
    let report = Report {
        from: args.from,
        frontends,
        refused,
        changes,
        complete,
        enforcement: present.enforcement,
        notes,
    };
    args.output
        .print(&report, |out| text::write(out, &report))?;
    let is_alarming = match &report.changes {
        Some(changes) => changes.iter().any(|it| it.opens.is_some()),
        None => report.frontends.iter().any(|it| it.side_door.is_some()),
    };
    Ok(ExitCode::from(u8::from(
        args.strict && (is_alarming || !complete),
    )))
}

/// The frontends, worst first, and the notes on policies.
fn survey(args: &Args, present: &Present) -> (Vec<Exposed>, Vec<String>) {
    let mut widest = Widest::new(args.from);
    let mut notes = BTreeSet::new();
    for &proxy in &present.enforcement.proxies {
        let cluster = frontends::cluster_of(&present.objects, proxy);
        let mut exposed = frontends::survey(&present.objects, &cluster, args.from);
        exposed.retain(|it| {
            (args.namespace.as_deref()).is_none_or(|name| it.place.service.namespace == name)
                && args
                    .from
                    .is_none_or(|from| Family::of(from) == it.place.family)
        });
        widest.add(proxy, exposed);
        notes.extend(notes_on_policies(args, &cluster));
    }
    (
        widest.into_frontends(present.enforcement.basis),
        Vec::from_iter(notes),
    )
}

fn notes_on_policies(args: &Args, cluster: &Cluster) -> Vec<String> {
    let selectable = Selectable::new(cluster);
    let mut notes = Vec::new();
    for (id, _) in cluster.objects()[Kind::SourceRangePolicy].iter() {
        let mut problems = cluster.problems(Kind::SourceRangePolicy, id);
        problems.retain(|problem| problem.reason == Reason::RefusesNodeNetwork);
        let policy = cluster.objects().policy(&id.name);
        for idle in policy.iter().flat_map(|it| selectable.idle_selectors(it)) {
            if !args.paths.is_empty() {
                notes.push(idle.as_doubt(&id.name));
            } else if args.namespace.is_none() || !idle.depends_on.contains(&Kind::Service) {
                problems.push(idle.problem);
            }
        }
        notes.extend(
            problems
                .iter()
                .map(|it| format!("SourceRangePolicy {id}: {it}")),
        );
    }
    notes
}

/// Fails if `-n` names a namespace that is not there. A proposal may be what makes it.
fn vet_namespace(args: &Args, present: &Present) -> anyhow::Result<Option<String>> {
    match (args.namespace.as_deref(), &present.namespace) {
        (None, _) => Ok(None),
        (Some(name), _) if present.objects.has_namespace(name) => Ok(None),
        (Some(name), Some(presence)) => presence.vet(name),
        (Some(name), None) => {
            let has_services = present
                .objects
                .iter()
                .any(|it| it.parsed.kind == Kind::Service);
            ensure!(
                !has_services,
                "the namespace {} does not exist in these files",
                quote(name)
            );
            Ok(None)
        }
    }
}

fn read_present(args: &Args) -> anyhow::Result<Present> {
    if args.paths.is_empty() {
        return block_on(read_cluster(args));
    }
    ensure!(
        args.access.kubeconfig.is_none() && args.access.context.is_none(),
        "give either files or a cluster; to compare the cluster with files, use --proposed"
    );
    let mut objects = Objects::new(args.namespace.as_deref().unwrap_or("default"));
    objects.read_files(&args.paths, &args.exclusions, Purpose::Present)?;
    Ok(Present {
        objects,
        enforcement: (args.source_range_mode)
            .map_or_else(Enforcement::for_files, Enforcement::given),
        namespace: None,
    })
}

async fn read_cluster(args: &Args) -> anyhow::Result<Present> {
    let client = args.access.client().await?;
    let namespace = match &args.namespace {
        Some(name) => Some(Presence::of(&client, name).await?),
        None => None,
    };
    let objects = Objects::from_cluster(&client, args.namespace.as_deref()).await?;
    let enforcement = match args.source_range_mode {
        Some(mode) => Enforcement::given(mode),
        None => Enforcement::learn(&client, &args.daemons, None).await,
    };
    Ok(Present {
        objects,
        enforcement,
        namespace,
    })
}
