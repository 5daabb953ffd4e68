//! `kube-sluice demo`: source ranges and the defences against floods at work, with no cluster.

use std::io::{self, Write};
use std::process::ExitCode;

use super::output::{BAD, GOOD, Output, STRONG, WARNING};
use super::status;
use crate::demo::objects::{FEED, OFFICE, POLICY};
use crate::demo::{self, Flood, Greed, Scene, Story, Visit};
use crate::model::annotation::RATE_LIMIT;

#[derive(clap::Args)]
#[command(after_help = "Example:
  kube-sluice demo

It needs root or unprivileged user namespaces, and leaves the machine's own network alone.
It exits with 1 if any outcome is wrong.")]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let runtime = super::runtime::new()?;
    let story = demo::run(|| runtime.block_on(status::ask(None)))?;
    args.output.print(&story, |out| tell(out, &story))?;
    Ok(ExitCode::from(u8::from(!story.faults.is_empty())))
}

fn tell(out: &mut dyn Write, story: &Story) -> io::Result<()> {
    writeln!(
        out,
        "A node, three pods and two clients, in private namespaces. The Service is at {}.\n",
        story.frontend
    )?;
    let ranges = story.before.ranges;
    writeln!(
        out,
        "{STRONG}loadBalancerSourceRanges: {ranges:?}{STRONG:#}"
    )?;
    describe(out, &story.before)?;

    let (ranges, milliseconds) = (story.after.ranges, story.edit_seconds * 1e3);
    writeln!(
        out,
        "\n{STRONG}Edited to {ranges:?}{STRONG:#}, in force {milliseconds:.0} ms after saving"
    )?;
    describe(out, &story.after)?;

    let [(office, allowed), (feed, denied)] = [OFFICE, FEED];
    writeln!(
        out,
        "\n{STRONG}The Service also allows the SourceRangeList {office} ({allowed}),\n\
         and the SourceRangePolicy {POLICY} denies the list {feed} ({denied}){STRONG:#}"
    )?;
    for visit in &story.under_policy {
        let why = match visit.range {
            Some(_) => format!("in the list {office}"),
            None => "by the policy, whatever the Service says".to_owned(),
        };
        write!(out, "  now {:14}", visit.client)?;
        write_outcome(out, visit, &why)?;
    }

    describe_greed(out, &story.greed)?;
    describe_flood(out, story.flood.as_ref())?;

    if story.faults.is_empty() {
        return writeln!(
            out,
            "\nEvery outcome was right, and nothing is left behind."
        );
    }
    writeln!(out)?;
    let mut faults = story.faults.iter();
    faults.try_for_each(|fault| writeln!(out, "{BAD}wrong:{BAD:#} {fault}"))
}

fn describe(out: &mut dyn Write, scene: &Scene) -> io::Result<()> {
    for problem in &scene.problems {
        let value = problem.value.as_deref().unwrap_or(&problem.field);
        write!(out, "  {WARNING}{value}{WARNING:#}: {}", problem.message)?;
        match &problem.fix {
            Some(fix) => writeln!(out, "; {fix}")?,
            None => writeln!(out)?,
        }
    }
    for visit in &scene.visits {
        let why = match visit.range {
            Some(range) => format!("inside {range}"),
            None => "outside every valid range".to_owned(),
        };
        write!(out, "  {:14}", visit.client)?;
        write_outcome(out, visit, &why)?;
    }
    Ok(())
}

fn describe_greed(out: &mut dyn Write, greed: &Greed) -> io::Result<()> {
    let other = if greed.other_is_answered {
        "is"
    } else {
        "is not"
    };
    writeln!(
        out,
        "\n{STRONG}Opened to all, with {RATE_LIMIT}: \"{}\"{STRONG:#}\n  \
         one source sends {} SYNs at once, and {} get in; another client {other} answered",
        greed.rate_limit, greed.syns, greed.let_in
    )
}

fn describe_flood(out: &mut dyn Write, flood: Option<&Flood>) -> io::Result<()> {
    let Some(flood) = flood else {
        return writeln!(
            out,
            "\nForged SYNs are not shown: this node cannot answer with cookies. As root, it may."
        );
    };
    writeln!(
        out,
        "\n{STRONG}With no setting at all, flooded with forged SYNs{STRONG:#}: the node turns to SYN cookies\n  \
         {} more SYNs leave {} conntrack entries\n  \
         {} of {} honest connections among them are answered",
        flood.forged_syns, flood.entries_left, flood.answered, flood.honest_clients
    )
}

fn write_outcome(out: &mut dyn Write, visit: &Visit, why: &str) -> io::Result<()> {
    if visit.answers.is_empty() {
        return writeln!(out, "{BAD}dropped{BAD:#}   {why}");
    }
    let spread = (visit.answers.iter()).map(|(pod, count)| format!("{pod} {count}"));
    let spread = Vec::from_iter(spread).join(", ");
    writeln!(out, "{GOOD}admitted{GOOD:#}  {why:24}connections: {spread}")
}
