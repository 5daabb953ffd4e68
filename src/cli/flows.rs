//! `kube-sluice flows`: follows the flow log of one node, or of the fleet.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::future::{join_all, try_join_all};
use ipnet::IpNet;

use super::answer::Answer;
use super::daemons::FleetArgs;
use super::fleet::concerns::NO_POD;
use super::output::{one_line, tell, unless_closed};
use super::status::{Daemon, ServiceArg};
use crate::model::parse_duration;
use crate::observe::flows::line::{Line, Query, Verdict};

/// Each takes a connection to the API server for as long as it is followed.
const MOST_NODES: usize = 500;
/// The daemon sends a line every second.
const SILENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(
    after_help = "Examples:
  kube-sluice flows shop/web --verdict denied
  kubectl sluice flows --fleet --from 198.51.100.7 --for 5m

It prints a line of JSON for each new connection, with its verdict and the policy and entry behind
that. Standard error tells when it has begun, and when lines are left out.",
    group = clap::ArgGroup::new("followed").required(true).multiple(true).args(["service", "from"]),
)]
pub struct Args {
    #[command(flatten)]
    service: ServiceArg,
    /// Follow this source address, or this range
    #[arg(long, value_name = "ADDRESS", value_parser = super::entries::range)]
    from: Option<IpNet>,
    /// Show only the connections that have this verdict
    #[arg(long, value_enum)]
    verdict: Option<Verdict>,
    /// Stop after this long, such as 30s or 5m [default: when interrupted]
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
    /// The daemon's --status-bind-address [default: port 10266 on loopback]
    #[arg(long, value_name = "IP:PORT", conflicts_with = "fleet")]
    address: Option<SocketAddr>,
    #[command(flatten)]
    fleet: FleetArgs,
    /// The form of the output
    #[arg(short, long, value_parser = ["json"], default_value = "json")]
    output: String,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = parse_duration(text).map(|it| it.unsigned_abs());
    duration.ok_or("write a number and a unit, such as 30s or 5m")
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (namespace, name) = args.service.parts();
    let query = &Query {
        namespace,
        name,
        from: args.from,
        verdict: args.verdict,
    };
    let followed = match args.fleet.find().await? {
        None => {
            let daemon = Daemon::new(args.address);
            let open = async |_: &str| daemon.begin("/flows", query).await;
            follow_all(&["this node"], open, args.duration).await?
        }
        Some(daemons) => {
            let nodes = Vec::from_iter(daemons.pods.iter().map(|it| it.spec.node_name.as_str()));
            ensure!(
                nodes.len() <= MOST_NODES,
                "{} nodes are too many to follow at once; name up to {MOST_NODES} with --node, such \
                 as the busiest that `status --fleet` shows",
                nodes.len()
            );
            let open = async |node: &str| {
                let pod = daemons.pods.iter().find(|it| it.spec.node_name == node);
                daemons.open(pod.context(NO_POD)?, "/flows", query).await
            };
            follow_all(&nodes, open, args.duration).await?
        }
    };
    unless_closed(followed)?;
    Ok(ExitCode::SUCCESS)
}

/// Fails if no node can be followed at first. The inner error is one of standard output.
async fn follow_all(
    nodes: &[&str],
    open: impl AsyncFn(&str) -> anyhow::Result<Answer>,
    duration: Option<Duration>,
) -> anyhow::Result<io::Result<()>> {
    let answers = join_all(nodes.iter().map(|node| open(node))).await;
    let followed = answers.iter().filter(|it| it.is_ok()).count();
    if let (0, Some(Err(error))) = (followed, answers.first()) {
        bail!("{}", one_line(error));
    }
    tell(format_args!(
        "following flows on {followed} of {} nodes",
        nodes.len()
    ));
    let followers = nodes
        .iter()
        .zip(answers)
        .map(|(node, answer)| follow(node, answer, &open));
    let followers = try_join_all(followers);
    Ok(match duration {
        Some(duration) => tokio::time::timeout(duration, followers)
            .await
            .map_or(Ok(()), |it| it.map(drop)),
        None => followers.await.map(drop),
    })
}

/// Goes on through restarts of the daemon, and says when it cannot see the node's flows.
async fn follow(
    node: &str,
    mut answer: anyhow::Result<Answer>,
    open: &impl AsyncFn(&str) -> anyhow::Result<Answer>,
) -> io::Result<()> {
    let name = node.escape_debug();
    loop {
        let fault = match answer {
            Ok(answer) => print_lines(node, answer).await?,
            Err(fault) => fault,
        };
        tell(format_args!(
            "{name} is not followed for now: {}",
            one_line(&fault)
        ));
        answer = loop {
            tokio::time::sleep(RETRY_PAUSE).await;
            if let Ok(answer) = open(node).await {
                break Ok(answer);
            }
        };
        tell(format_args!("{name} is followed again"));
    }
}

/// Returns why the node's lines have ended.
async fn print_lines(node: &str, mut answer: Answer) -> io::Result<anyhow::Error> {
    loop {
        match tokio::time::timeout(SILENCE, answer.json_line()).await {
            Ok(Ok(Line::Flow(flow))) => {
                writeln!(io::stdout(), "{}", serde_json::to_string(&flow)?)?
            }
            Ok(Ok(Line::LeftOut(count))) => tell(format_args!(
                "{} left out {count} or more flows in a second; narrow it with --from or --verdict",
                node.escape_debug()
            )),
            Ok(Ok(Line::Idle)) => {}
            Ok(Err(fault)) => return Ok(fault),
            Err(_) => return Ok(anyhow::anyhow!("it has been silent for {SILENCE:?}")),
        }
    }
}
