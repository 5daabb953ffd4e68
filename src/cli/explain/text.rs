//! An answer, in words.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};

use crate::cli::output::{BAD, GOOD, STRONG, WARNING};
use crate::cli::status::text::list;
use crate::firewall::Ground;
use crate::model::{Family, FrontendKind, Pick, Protocol, quote};
use crate::plan::MOST_BACKENDS;
use crate::report::explain::{Answer, RangeDivision};
use crate::report::trace::{
    Cause, Choice, Exclusion, Fate, Judgement, Masquerade, Match, Origin, Trace,
};

/// How many addresses a line shows. JSON has them all.
const SHOWN: usize = 8;
const NOT_FROM_OUTSIDE: &str = "a cluster IP is guarded only against those who come from outside";

pub fn write(out: &mut dyn Write, answer: &Answer) -> io::Result<()> {
    let trace = &answer.trace;
    let is_divided = |it: &RangeDivision| !it.admitted.is_empty() && !it.refused.is_empty();
    let why = match &answer.from_range {
        Some(range) if is_divided(range) => "the source ranges refuse a part of this range",
        _ => cause(trace.reason),
    };
    writeln!(out, "{}: {why}\n", verdict(trace.verdict))?;
    let origin = match trace.origin {
        Origin::Pod => "a pod",
        Origin::Node => "the node itself",
        Origin::Outside => "neither a pod nor the node",
    };
    let (node, mode) = (answer.node.escape_debug(), &answer.source_range_mode);
    let whose = if answer.asked_daemon {
        ", as its running daemon says"
    } else {
        ""
    };
    section(
        out,
        "Node",
        [format!("{node}, source-range mode {mode}{whose}")],
    )?;
    let from = match &answer.from_range {
        Some(verdict) => range(verdict, answer.from),
        None => vec![format!("{}, {origin}", answer.from)],
    };
    section(out, "From", from)?;
    let matched = trace.frontend.as_ref().map(frontend).unwrap_or_default();
    section(out, "To", [dialled(answer.to, answer.protocol) + &matched])?;
    sources(out, answer)?;
    let limits = trace.limits.iter().map(|it| format!("on each node, {it}"));
    section(out, "Limits", limits)?;
    let cookie =
        "the node answers the SYN, and only a client that returns its cookie gets a backend";
    section(out, "Cookie", trace.syn_cookie.then(|| cookie.into()))?;
    if let Some(matched) = &trace.frontend {
        section(out, "Backends", backends(trace, matched))?;
        section(out, "Left out", left_out(trace))?;
        section(out, "Masquerade", masquerading(&trace.backends))?;
    }
    let neighbours = answer.other_frontends.iter().map(|it| {
        let (to, kind) = (dialled(it.to, it.protocol), it.kind.in_words());
        format!("{to}, {kind} of {}: {}", it.service, verdict(it.verdict))
    });
    section(out, "Nearby", neighbours)?;
    section(
        out,
        "Problems",
        answer.problems.iter().map(ToString::to_string),
    )?;
    section(out, "Assumed", answer.assumptions.iter().cloned())
}

/// Lines beside one label, or nothing when there are none.
fn section(
    out: &mut dyn Write,
    mut label: &str,
    lines: impl IntoIterator<Item = String>,
) -> io::Result<()> {
    for line in lines {
        let label = std::mem::take(&mut label);
        writeln!(out, "{STRONG}{label:<12}{STRONG:#}{line}")?;
    }
    Ok(())
}

fn range(verdict: &RangeDivision, traced: IpAddr) -> Vec<String> {
    let more = if verdict.truncated {
        " (the lists are cut short)"
    } else {
        ""
    };
    vec![
        format!(
            "{}, of which the rest follows {traced}{more}",
            verdict.range
        ),
        format!("admitted: {}", list(&verdict.admitted, SHOWN, "none")),
        format!("refused: {}", list(&verdict.refused, SHOWN, "none")),
    ]
}

fn verdict(verdict: Fate) -> String {
    let (style, name) = match verdict {
        Fate::Forward => (GOOD, "forward"),
        Fate::Drop => (BAD, "drop"),
        Fate::Reject => (BAD, "reject"),
        Fate::NotAService => (WARNING, "not-a-service"),
    };
    format!("{style}{name}{style:#}")
}

fn cause(cause: Cause) -> &'static str {
    match cause {
        Cause::HasBackends => "the connection goes to a backend",
        Cause::SourceRanges => "the source ranges refuse this client",
        Cause::TurnedAway => "the Service crowds conntrack, so this client is turned away for now",
        Cause::NoEndpoints => "the Service has no usable endpoint for this port",
        Cause::ServiceClosed => "the Service takes no connections, as its problems say",
        Cause::NoLocalEndpoints => {
            "the traffic policy is Local, and only other nodes have a usable endpoint"
        }
        Cause::NoSuchPort => "the address is a cluster IP, but not with this port and protocol",
        Cause::UnallocatedClusterIp => "the address is in a ServiceCIDR, and no Service has it",
        Cause::NotANodePortAddress => {
            "the port is a NodePort, but this address is loopback or outside --nodeport-addresses"
        }
        Cause::NoFrontend => "no Service has this address and port, so the packet is left alone",
    }
}

fn dialled(to: SocketAddr, protocol: Protocol) -> String {
    if to.ip().is_unspecified() {
        format!("*:{}/{protocol}", to.port())
    } else {
        format!("{to}/{protocol}")
    }
}

fn frontend(matched: &Match) -> String {
    let port = match matched.port_name.as_str() {
        "" => (matched
            .port_range
            .iter()
            .map(|it| format!(", in its range {}", it.escape_debug())))
        .collect(),
        name => format!(", port {}", quote(name)),
    };
    format!(", {} of {}{port}", matched.kind.in_words(), matched.service)
}

fn sources(out: &mut dyn Write, answer: &Answer) -> io::Result<()> {
    let matched = answer.trace.frontend.as_ref().map(|it| &it.service);
    let Some(check) = &answer.trace.source_ranges else {
        let open = matched.map(|_| "admitted: the Service has none".into());
        return section(out, "Ranges", open);
    };
    let outcome = if check.drops() { "refused" } else { "admitted" };
    let why = ground(&check.enforced, answer.from);
    section(out, "Ranges", [format!("{outcome}: {why}")])?;
    let audit = check.audit.as_ref().map(|audit| {
        let outcome = if audit.admitted {
            "not counted"
        } else {
            "counted, as enforcing would drop it"
        };
        format!("{outcome}: {}", ground(audit, answer.from))
    });
    section(out, "Audit", audit)
}

fn ground(judgement: &Judgement, source: IpAddr) -> String {
    let field = judgement.field.as_deref().unwrap_or_default();
    if judgement.policy.is_some() || !judgement.lists.is_empty() {
        return named_ground(judgement, source);
    }
    let entry = match judgement.written.as_ref().zip(judgement.range) {
        Some((written, range)) if *written == range.to_string() => format!("{field} is {range}"),
        Some((written, range)) => format!("{field} is {}, read as {range}", quote(written)),
        None => String::new(),
    };
    match judgement.reason {
        Ground::Listed if judgement.range.is_some_and(|it| !it.contains(&source)) => {
            format!("{entry}, which means no restriction in either family")
        }
        Ground::Listed => entry,
        Ground::NotListed => format!("no valid entry of {field} covers {source}"),
        Ground::Denied => format!("{entry}, and its list denies"),
        Ground::NotDenied => format!("no denied range covers {source}"),
        Ground::LoadBalancerAddress => {
            format!("it is the load balancer's own address, and {field} covers the node")
        }
        Ground::NoRangeOfFamily => format!("{field} has no {} range", Family::of(source)),
        Ground::NoValidEntry => format!("{field} has no valid entry"),
        Ground::UnreadableList => format!("{field} cannot be read"),
        Ground::UnknownPolicy => "service.cilium.io/src-ranges-policy has an unknown value".into(),
        Ground::LegacyAnnotation => format!("only strict mode enforces {field}"),
        Ground::AuditOnly => {
            "the action is audit, in kube-sluice/source-ranges-action or in the policy".into()
        }
        Ground::ClusterSource => "policies exempt the cluster's pods and nodes".into(),
        Ground::NotFromOutside => NOT_FROM_OUTSIDE.into(),
        Ground::Excepted => format!("the policy does not judge {source}"),
        Ground::ServiceClosed => "a closed Service admits nobody".into(),
        Ground::OutOfScope => "the Service has ranges, but they do not guard this frontend".into(),
    }
}

/// The ground of a judgement that named lists decide.
fn named_ground(judgement: &Judgement, source: IpAddr) -> String {
    let field = judgement.field.as_deref().unwrap_or_default();
    let rule = match &judgement.policy {
        Some(policy) => format!("{field} of SourceRangePolicy {}", policy.escape_debug()),
        None if judgement.kept => "a policy that is kept from before the restart".into(),
        None => field.into(),
    };
    let lists = list(&judgement.lists, SHOWN, "no valid list");
    let found = match judgement.range {
        Some(range) => {
            let mut found = format!("{rule} names the list {lists}, which holds {range}");
            if let Some(end) = judgement.expires {
                found += &format!(" until {end}");
            }
            if !judgement.comment.is_empty() {
                found += &format!(" ({:?})", judgement.comment);
            }
            found
        }
        // What is kept from the kernel has no entries.
        None if matches!(
            judgement.reason,
            Ground::Denied | Ground::Listed | Ground::Excepted
        ) =>
        {
            format!("{rule} names the list {lists}, which holds {source}")
        }
        None => format!("{source} is in no list that {rule} names ({lists})"),
    };
    match judgement.reason {
        Ground::ClusterSource => {
            format!("policies exempt the cluster's pods and nodes, though {found}")
        }
        Ground::NotFromOutside => format!("{NOT_FROM_OUTSIDE}, though {found}"),
        _ => found,
    }
}

fn backends(trace: &Trace, matched: &Match) -> Vec<String> {
    let mut lines = vec![addresses(&Vec::from_iter(&trace.backends))];
    if matches!(trace.reason, Cause::SourceRanges | Cause::TurnedAway) && !trace.backends.is_empty()
    {
        lines[0] += ", were it admitted";
    }
    if matched.local_only {
        let policy = match matched.kind {
            FrontendKind::ClusterIp => "internalTrafficPolicy",
            _ => "externalTrafficPolicy",
        };
        lines.push(format!("only those on this node, as {policy} is Local"));
    }
    let shares = || trace.backends.iter().map(|it| it.share);
    let is_even = shares().all(|share| Some(share) == shares().next());
    let pick = match (matched.hashed_to, matched.balancing) {
        (Some(backend), Pick::SourceHash) => {
            format!("this client's address is hashed to {backend}")
        }
        (Some(backend), _) => format!("this connection is hashed to {backend}"),
        (None, Pick::Random) => "one is picked at random".into(),
        (None, Pick::RoundRobin) => "they take turns".into(),
        (None, Pick::LeastConnections) => {
            "one that has the fewest connections from this node".into()
        }
        (None, _) => {
            "one is picked by a hash of the flow; --source-port and an address in --to tell which"
                .into()
        }
    };
    if trace.backends.len() > 1 {
        lines.push(match matched.affinity_seconds {
            Some(seconds) if matched.balancing == Pick::Random => {
                format!("the one it had within the last {seconds} s, or else any")
            }
            Some(seconds) => format!("the one it had within the last {seconds} s, or else {pick}"),
            None => pick,
        });
    }
    if matched.failover && trace.backends.len() > 1 {
        lines.push("one that stops answering is left within a second".into());
    }
    let slow_start = matched.slow_start_seconds;
    lines.extend(slow_start.map(|it| format!("a new one takes {it} s to reach its full share")));
    let drain = matched.drain_timeout_seconds;
    lines.extend(drain.map(|it| format!("connections are reset {it} s after theirs has left")));
    if !is_even {
        let shares = trace
            .backends
            .iter()
            .map(|it| format!("{} {:.1}%", it.address, it.share * 100.0));
        lines.push(format!(
            "shares: {}",
            list(&Vec::from_iter(shares), SHOWN, "")
        ));
    }
    lines
}

fn addresses(choices: &[&Choice]) -> String {
    let addresses: Vec<_> = choices.iter().map(|choice| choice.address).collect();
    list(&addresses, SHOWN, "none")
}

fn left_out(trace: &Trace) -> impl Iterator<Item = String> {
    let mut groups = BTreeMap::<Exclusion, Vec<String>>::new();
    for endpoint in &trace.excluded {
        groups
            .entry(endpoint.reason)
            .or_default()
            .push(match endpoint.port {
                Some(port) => SocketAddr::new(endpoint.address, port).to_string(),
                None => endpoint.address.to_string(),
            });
    }
    groups.into_iter().map(|(reason, endpoints)| {
        let why = match reason {
            Exclusion::OtherNode => "on another node",
            Exclusion::NoNodeName => "has no nodeName, so is local nowhere",
            Exclusion::NotReady => "not ready",
            Exclusion::Draining => "terminating, and used only when none is ready",
            Exclusion::Terminating => "terminating, and no longer serving",
            Exclusion::NodeHint => "hinted for other nodes",
            Exclusion::ZoneHint => "hinted for other zones",
            Exclusion::OverLimit => &format!("past the first {MOST_BACKENDS}"),
            Exclusion::Ejected => "has stopped accepting connections from this node",
            Exclusion::ZeroWeight => "has a weight of 0",
            Exclusion::ServiceClosed => "the Service is closed",
            Exclusion::PortMissing => "its slice has no port of this name and protocol",
            Exclusion::OtherFamily => "of the other IP family",
        };
        format!("{}: {why}", list(&endpoints, SHOWN, ""))
    })
}

fn masquerading(backends: &[Choice]) -> impl Iterator<Item = String> {
    let mut groups = BTreeMap::<Option<Masquerade>, Vec<&Choice>>::new();
    for choice in backends {
        groups.entry(choice.masquerade).or_default().push(choice);
    }
    let uniform = groups.len() == 1;
    groups.into_iter().map(move |(masquerade, choices)| {
        let why = match masquerade {
            None => "the backend sees the client's address",
            Some(Masquerade::Always) => "--masquerade-all is set",
            Some(Masquerade::ExternalPolicyCluster) => "externalTrafficPolicy is Cluster",
            Some(Masquerade::NotFromAPod) => "a client that is no pod dials a cluster IP",
            Some(Masquerade::FromTheNode) => "the node itself dials an external frontend",
            Some(Masquerade::Hairpin) => "a hairpin, since the client is that backend",
        };
        let outcome = if masquerade.is_some() { "yes" } else { "no" };
        if uniform {
            format!("{outcome}: {why}")
        } else {
            format!("{outcome} to {}: {why}", addresses(&choices))
        }
    })
}
