//! `kube-sluice feed`: turns a published list of addresses into SourceRangeLists.

mod filter;
mod objects;
mod publish;
mod read;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ipnet::IpNet;
use serde_json::json;

use self::filter::{Condition, Filter};
use self::objects::ListObject;
use super::output::{self, BAD, WARNING, counted};
use crate::model::{AddressSet, Family, is_dns_subdomain};
use crate::source::api::ClusterArgs;
use crate::source::files::place;

const MOST_BYTES: u64 = 64 << 20;
/// The name is also the value of a label.
const LONGEST_NAME: usize = 63;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  kube-sluice feed --name spamhaus drop.txt > spamhaus.yaml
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
    /// Of a JSON feed, take only the entries whose FIELD has this VALUE, or those under the
    /// top-level KEY; may be repeated
    #[arg(long, value_name = "FIELD=VALUE|KEY")]
    filter: Vec<Condition>,
    /// Refuse a feed that gives any warning
    #[arg(long)]
    strict: bool,
    /// Put the ranges in parts even if one object would hold them
    #[arg(long)]
    split: bool,
    /// Write the list to the cluster, and delete the parts that it no longer uses
    #[arg(long)]
    apply: bool,
    #[command(flatten)]
    access: ClusterArgs,
    /// The form of the manifests
    #[arg(short, long, value_enum, default_value_t, conflicts_with = "apply")]
    output: Format,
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

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let names_cluster = args.access.kubeconfig.is_some() || args.access.context.is_some();
    ensure!(
        args.apply || !names_cluster,
        "--kubeconfig and --context have no effect without --apply"
    );
    let mut inputs = Vec::new();
    for file in &args.files {
        let name = if file == Path::new("-") {
            "<stdin>".to_owned()
        } else {
            place(file, None)
        };
        let bytes = read_input(file).with_context(|| format!("cannot read {name}"))?;
        inputs.push((name, bytes));
    }
    let ranges = match merged_ranges(&args, &inputs) {
        Ok(ranges) => ranges,
        Err(why) => {
            tell(format_args!(
                "{BAD}error:{BAD:#} {why}; no list was written"
            ));
            return Ok(ExitCode::FAILURE);
        }
    };
    let objects = objects::split(&args.name, &ranges, args.split);
    if args.apply {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(publish::publish(&args.access, &args.name, &objects))?;
    } else {
        print(&objects, args.output)?;
    }
    tell(format_args!(
        "{}: {} in {}",
        args.name,
        counted(ranges.len(), "range"),
        counted(objects.len(), "object"),
    ));
    Ok(ExitCode::SUCCESS)
}

fn read_input(file: &Path) -> anyhow::Result<Vec<u8>> {
    let stream: Box<dyn Read> = if file == Path::new("-") {
        Box::new(io::stdin().lock())
    } else {
        Box::new(File::open(file)?)
    };
    let mut bytes = Vec::new();
    stream.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MOST_BYTES,
        "it is larger than the limit of {} MiB",
        MOST_BYTES >> 20
    );
    Ok(bytes)
}

/// The fewest ranges that cover all the feeds, or why the feeds are refused. One bad download
/// refuses them all, since a list without it would be silently short.
fn merged_ranges(args: &Args, inputs: &[(String, Vec<u8>)]) -> Result<Vec<IpNet>, String> {
    let mut filter = Filter::new(&args.filter);
    let mut ranges = Vec::new();
    let mut warnings = 0;
    let mut warn = |message: &str| {
        warnings += 1;
        tell(format_args!("{WARNING}warning:{WARNING:#} {message}"));
    };
    for (name, bytes) in inputs {
        let feed = read::feed(bytes, &mut filter).map_err(|why| format!("{name} {why}"))?;
        for bad in &feed.bad {
            warn(&format!("{name}:{bad}"));
        }
        feed.vet().map_err(|why| format!("{name} {why}"))?;
        ranges.extend(feed.ranges);
    }
    filter.vet()?;
    if ranges.is_empty() {
        return Err("no entry passes all the filters".into());
    }
    let mut merged = Vec::new();
    for family in Family::ALL {
        let set = AddressSet::new(family, ranges.iter().copied());
        if set.is_full() {
            warn(&format!("the list holds every {family} address"));
        }
        merged.extend(set.prefixes());
    }
    if args.strict && warnings > 0 {
        return Err(format!(
            "--strict allows no warning, and there were {warnings}"
        ));
    }
    Ok(merged)
}

fn print(objects: &[ListObject], format: Format) -> anyhow::Result<()> {
    let text = match format {
        Format::Yaml => serde_saphyr::to_string_multiple(objects)?,
        Format::Json => {
            let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
            format!("{list:#}\n")
        }
    };
    Ok(output::unless_closed(
        io::stdout().write_all(text.as_bytes()),
    )?)
}

/// Standard output is for the manifests alone.
fn tell(line: std::fmt::Arguments) {
    // There is nowhere left to report that this failed.
    let _ = writeln!(anstream::stderr(), "{line}");
}
