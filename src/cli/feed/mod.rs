//! `kube-sluice feed`: turns a published list of addresses into SourceRangeLists.

mod age;
mod file;
mod filter;
mod input;
mod objects;
mod publish;
mod read;
mod safety;
mod stored;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ipnet::IpNet;
use jiff::Timestamp;
use serde_json::json;

use self::age::MaxAge;
use self::filter::{Condition, Filter};
use self::input::Input;
use self::objects::ListObject;
use self::publish::Publisher;
use self::read::Column;
use self::stored::Stored;
use super::output::{self, BAD, WARNING, counted, tell};
use super::runtime::block_on;
use crate::model::{Family, Ranges, is_dns_subdomain};
use crate::source::api::ClusterArgs;
use crate::source::files::place;

/// The name is also the value of a label.
const LONGEST_NAME: usize = 63;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kube-sluice feed --name spamhaus drop.txt --write spamhaus.yaml
  kube-sluice feed --name cloudfront --filter service=CLOUDFRONT ip-ranges.json --apply
  curl -fsS https://api.github.com/meta | kube-sluice feed --name github --filter hooks

Exits with 0 when it wrote the list, 1 when it refused the feed, and 2 when it could not run.")]
pub struct Args {
    /// Feeds to merge into one list, or - for standard input
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<PathBuf>,
    /// The name by which Services and policies refer to the list
    #[arg(long, value_parser = list_name)]
    name: String,
    /// Of JSON, or CSV with a header, take only the entries whose FIELD has this VALUE, or those
    /// under the top-level KEY; may be repeated
    #[arg(long, value_name = "FIELD=VALUE|KEY")]
    filter: Vec<Condition>,
    /// The column or JSON field that holds the entries, where several could
    #[arg(long, value_name = "NAME|NUMBER")]
    column: Option<Column>,
    /// What becomes of private, loopback and link-local addresses
    #[arg(long, value_enum, default_value_t)]
    private: Private,
    /// Accept a list that holds much of the Internet
    #[arg(long)]
    allow_huge: bool,
    /// Accept a list that has lost most of its ranges
    #[arg(long)]
    allow_shrink: bool,
    /// Leave out the entries that cannot be read, with a warning for each
    #[arg(long)]
    skip_invalid: bool,
    /// Refuse a feed that gives any warning
    #[arg(long)]
    strict: bool,
    /// Put the ranges in parts even if one object would hold them
    #[arg(long)]
    split: bool,
    /// Record the time, so that nodes call the list stale after this long, such as 2d [default:
    /// 48h with --apply, and otherwise no record]
    #[arg(long, value_name = "TIME")]
    max_age: Option<MaxAge>,
    /// Write the list to the cluster, and delete the parts that it no longer uses
    #[arg(long)]
    apply: bool,
    /// Replace the list in this file. Unlike the shell's >, a refusal leaves the file as it was
    #[arg(long, value_name = "FILE", conflicts_with = "apply")]
    write: Option<PathBuf>,
    #[command(flatten)]
    access: ClusterArgs,
    /// The form of the manifests
    #[arg(short, long, value_enum, default_value_t, conflicts_with = "apply")]
    output: Format,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum Private {
    #[default]
    Keep,
    Drop,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Yaml,
    Json,
}

fn list_name(text: &str) -> Result<String, String> {
    if is_dns_subdomain(text) && text.len() <= LONGEST_NAME {
        return Ok(text.into());
    }
    Err(format!(
        "use up to {LONGEST_NAME} lower-case letters, digits, and inner hyphens and dots"
    ))
}

/// Why the feeds are not put in force, as opposed to why the command could not run.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match update_list(&args).map_err(anyhow::Error::downcast) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(Ok(Refusal(why))) => {
            tell(format_args!(
                "{BAD}error:{BAD:#} {why}; no list was written"
            ));
            Ok(ExitCode::FAILURE)
        }
        Err(Err(error)) => Err(error),
    }
}

fn update_list(args: &Args) -> anyhow::Result<()> {
    let names_cluster = args.access.kubeconfig.is_some() || args.access.context.is_some();
    ensure!(
        args.apply || !names_cluster,
        "--kubeconfig and --context have no effect without --apply"
    );
    let inputs = args.files.iter().map(|file| Input::read(file));
    let inputs = inputs.collect::<anyhow::Result<Vec<_>>>()?;
    let list = merged_list(args, &inputs).map_err(Refusal)?;
    let ranges = Vec::from_iter(Family::ALL.into_iter().flat_map(|it| list[it].prefixes()));
    let mut objects = objects::split(&args.name, &ranges, args.split);
    let max_age = args.max_age.clone().or(args.apply.then(MaxAge::default));
    if let (Some(max_age), Some(head)) = (max_age, objects.last_mut()) {
        head.metadata.annotations = max_age.annotations(Timestamp::now());
    }

    if args.apply {
        block_on(async {
            let publisher = Publisher::connect(&args.access, &args.name).await?;
            let old = publisher.read().await?;
            refuse_collapse(args, &old, &list)?;
            publisher.replace(&old, &objects).await
        })?;
    } else if let Some(path) = &args.write {
        let cannot_replace = || format!("cannot replace {}", place(path, None));
        let old = file::read(path, &args.name).with_context(cannot_replace)?;
        refuse_collapse(args, &old, &list)?;
        if let Some(head) = objects.last_mut() {
            head.spec.entries = old.entries(&args.name);
        }
        file::replace(path, &manifests(&objects, args.output)?).with_context(cannot_replace)?;
    } else {
        print(&manifests(&objects, args.output)?)?;
    }
    tell(format_args!(
        "{}: {} in {}",
        args.name,
        counted(ranges.len(), "range"),
        counted(objects.len(), "object"),
    ));
    Ok(())
}

/// All that the feeds hold, or why they are refused.
fn merged_list(args: &Args, inputs: &[Input]) -> Result<Ranges, String> {
    let entries = entries_of_all(args, inputs)?;
    let mut list = Ranges::new(entries.iter().copied());
    let private = counted(safety::count_private(&entries), "private range");
    if args.private == Private::Drop {
        list = safety::without_private(&list);
        tell(format_args!("{}: {private} dropped", args.name));
    } else {
        tell(format_args!("{}: {private} kept", args.name));
    }
    if Family::ALL.into_iter().all(|it| list[it].is_empty()) {
        return Err("every entry is private, and --private is drop".into());
    }
    if !args.allow_huge
        && let Some(why) = safety::hugeness(&entries, &list)
    {
        return Err(format!("{why} (pass --allow-huge if you mean it)"));
    }
    Ok(list)
}

/// One bad download refuses them all, since a list without it would be silently short.
fn entries_of_all(args: &Args, inputs: &[Input]) -> Result<Vec<IpNet>, String> {
    let skips_invalid = args.skip_invalid && !args.strict;
    let mut filter = Filter::new(&args.filter);
    let mut entries = Vec::new();
    for Input { name, bytes } in inputs {
        let found = read::feed(bytes, &mut filter, args.column.as_ref());
        let mut found = found.map_err(|why| format!("{name} {why}"))?;
        found.listed.sort();
        for (line, fault) in &found.listed {
            if skips_invalid {
                tell(format_args!(
                    "{WARNING}warning:{WARNING:#} {name}:{line}: {fault}"
                ));
            } else {
                tell(format_args!("{BAD}error:{BAD:#} {name}:{line}: {fault}"));
            }
        }
        found.vet().map_err(|why| format!("{name} {why}"))?;
        match found.bad {
            0 => {}
            bad if skips_invalid => tell(format_args!("{name}: {bad} of its entries left out")),
            bad => {
                return Err(format!(
                    "{bad} of the entries of {name} cannot be read (--skip-invalid, without \
                     --strict, leaves them out)"
                ));
            }
        }
        entries.extend(found.ranges);
    }
    filter.vet()?;
    if entries.is_empty() {
        return Err("no entry passes all the filters".into());
    }
    Ok(entries)
}

fn refuse_collapse(args: &Args, old: &Stored, new: &Ranges) -> anyhow::Result<()> {
    if args.allow_shrink {
        return Ok(());
    }
    let mut old = old.ranges(&args.name)?;
    if args.private == Private::Drop {
        old = safety::without_private(&old);
    }
    match safety::collapse(&old, new) {
        Some(why) => Err(Refusal(format!("{why} (pass --allow-shrink if you mean it)")).into()),
        None => Ok(()),
    }
}

fn manifests(objects: &[ListObject], format: Format) -> anyhow::Result<String> {
    Ok(match format {
        Format::Yaml => serde_saphyr::to_string_multiple(objects)?,
        Format::Json => {
            let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
            format!("{list:#}\n")
        }
    })
}

fn print(manifests: &str) -> io::Result<()> {
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if stdout.metadata()?.is_file() {
        tell(format_args!(
            "note: > empties a file first, so a collapsed feed goes unseen and a refusal loses the \
             list; use --write FILE"
        ));
    }
    output::unless_closed(io::stdout().write_all(manifests.as_bytes()))
}
