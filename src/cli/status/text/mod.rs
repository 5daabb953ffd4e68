//! The daemon's report, as tables.

pub mod floods;
pub mod refused;
mod sources;
pub mod steering;

use std::fmt::Display;
use std::io::{self, Write};
use std::net::SocketAddr;

use jiff::{SignedDuration, Timestamp};

use crate::cli::output::{BAD, GOOD, STRONG, WARNING, table};
use crate::flood::Fill;
use crate::model::{Backend, Family, ObjectId, Pick, Severity};
use crate::observe::FastPathState;
use crate::observe::report::{Report, ServiceReport};
use crate::observe::status::FrontendStatus;

/// How many items of a list a row shows, unless one Service was asked for.
const SHOWN: usize = 2;

pub fn write(out: &mut dyn Write, report: &Report, in_full: bool) -> io::Result<()> {
    summary(out, report)?;
    interfaces(out, report)?;
    if !in_full {
        sources::lists_and_policies(out, report)?;
        floods::limits_of_policies(out, report)?;
    }
    services(out, &report.services, in_full)
}

pub fn services(out: &mut dyn Write, services: &[ServiceReport], in_full: bool) -> io::Result<()> {
    let shown = if in_full { usize::MAX } else { SHOWN };
    frontends(out, services, shown)?;
    sources::ranges(out, services, shown)?;
    let refusals = Vec::from_iter(services.iter().map(|it| (name(it), &it.refusals)));
    refused::write(out, &refusals, shown)?;
    floods::limits(out, services)?;
    floods::defences(out, services)?;
    steering::backends(out, services)?;
    connections(out, services)?;
    open_connections(out, services)?;
    for service in services {
        let clients = service.top_clients.as_deref().unwrap_or_default();
        floods::top_clients(out, &name(service), clients)?;
    }
    problems(out, services)
}

fn summary(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    write!(
        out,
        "kube-sluice {} on {STRONG}{}{STRONG:#}, source-range mode {}: ",
        report.version,
        report.node.escape_debug(),
        report.source_range_mode
    )?;
    if report.waiting_for.is_empty() {
        writeln!(out, "{GOOD}ready{GOOD:#}")?;
    } else {
        let awaited = report.waiting_for.join(", ");
        writeln!(out, "{WARNING}waiting for {awaited}{WARNING:#}")?;
    }
    if let Some(sync) = report.last_sync {
        let milliseconds = sync.duration_seconds * 1e3;
        writeln!(out, "Last sync {}, in {milliseconds:.2} ms", ago(sync.time))?;
    }
    let lag = report.lag_seconds;
    if lag >= 1.0 {
        writeln!(
            out,
            "{WARNING}The kernel has been behind for {lag:.0} s{WARNING:#}"
        )?;
    }
    if let Some(tables) = report.tables {
        let ownership = if tables.owned {
            "owned: other programs cannot change or flush it"
        } else {
            "not owned: a change by another program is repaired"
        };
        writeln!(out, "Table format {}, {ownership}", tables.format)?;
    }
    if let Fill {
        entries,
        limit: limit @ 1..,
    } = report.conntrack
    {
        writeln!(out, "Conntrack holds {entries} of {limit} entries")?;
    }
    if !report.missing_kernel_features.is_empty() {
        let names = report.missing_kernel_features.join(", ");
        writeln!(out, "The kernel lacks {}", names.escape_debug())?;
    }
    match report.early_drop_asks_conntrack {
        Some(true) => writeln!(out, "BPF asks conntrack, and drops denied TCP and UDP")?,
        Some(false) => writeln!(out, "BPF cannot ask conntrack whether a packet is a reply")?,
        None => {}
    }
    if let Some(state) = &report.fast_path {
        fast_path(out, state)?;
    }
    if let Some(digest) = &report.policy_digest {
        writeln!(out, "Policy digest {digest}")?;
    }
    for problem in &report.problems {
        writeln!(out, "{WARNING}{problem}{WARNING:#}")?;
    }
    if report.policies_kept_unread {
        let warning =
            "Lists and policies cannot be read, so those from before the restart stay in force";
        writeln!(out, "{WARNING}{warning}{WARNING:#}")?;
    }
    Ok(())
}

fn fast_path(out: &mut dyn Write, state: &FastPathState) -> io::Result<()> {
    if let Some(reason) = &state.obstacle {
        return writeln!(
            out,
            "{WARNING}The fast path is not used: {reason}{WARNING:#}"
        );
    }
    writeln!(
        out,
        "The fast path has {} flows on {} interfaces, and has forwarded {} packets",
        state.flows, state.links, state.packets
    )?;
    for link in &state.slow_links {
        let name = link.name.escape_debug();
        writeln!(out, "  {name} is left to the slow path: {}", link.reason)?;
    }
    Ok(())
}

fn ago(time: Timestamp) -> String {
    let seconds = Timestamp::now().duration_since(time).as_secs().max(0);
    format!("{:#} ago", SignedDuration::from_secs(seconds))
}

/// A table after a blank line, or nothing when it has no rows.
pub fn section<const N: usize>(
    out: &mut dyn Write,
    headers: &[&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    writeln!(out)?;
    table(out, headers, rows)
}

fn interfaces(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let rows = report.interfaces.iter().map(|interface| {
        let offload = match interface.offload_rules {
            0 => interface.offload.clone(),
            rules => format!("{}, {rules} rules", interface.offload),
        };
        let name = interface.name.escape_debug().to_string();
        [name, interface.early_drop.clone(), offload]
    });
    section(out, &["INTERFACE", "EARLY DROP", "OFFLOAD"], rows)
}

fn frontends(out: &mut dyn Write, services: &[ServiceReport], shown: usize) -> io::Result<()> {
    let rows = services.iter().flat_map(|service| {
        let frontends = &service.status.frontends;
        let unserved = frontends.is_empty().then(|| {
            let none = || "-".to_owned();
            [name(service), none(), none(), none(), none()]
        });
        let served = frontends.iter().map(move |frontend| {
            let mut backends = joined(frontend.backends.iter().map(backend), shown, "none");
            if let Some(local) = &frontend.local_backends {
                backends += &format!(
                    "; from outside: {}",
                    joined(local.iter().map(backend), shown, "none")
                );
            }
            if service.status.balancing != Pick::Random {
                backends += &format!("; {}", service.status.balancing.name());
            }
            let kind = serde_json::json!(frontend.kind);
            let kind = kind.as_str().unwrap_or_default().to_owned();
            let guarded = yes_or_no(frontend.guarded);
            [name(service), dialled(&frontend), kind, guarded, backends]
        });
        served.chain(unserved)
    });
    let headers = ["SERVICE", "FRONTEND", "KIND", "GUARDED", "BACKENDS"];
    section(out, &headers, rows)
}

fn connections(out: &mut dyn Write, services: &[ServiceReport]) -> io::Result<()> {
    let rows = services.iter().filter_map(|service| {
        let counts = service
            .connections
            .filter(|counts| *counts != Default::default())?;
        Some([
            name(service),
            floods::cell(counts.forwarded),
            floods::cell(counts.no_backend),
            counts.pins_refused.to_string(),
        ])
    });
    section(
        out,
        &["SERVICE", "FORWARDED", "NO BACKEND", "PINS REFUSED"],
        rows,
    )
}

fn open_connections(out: &mut dyn Write, services: &[ServiceReport]) -> io::Result<()> {
    let rows = services.iter().flat_map(|service| {
        service.open_connections.iter().flatten().map(move |it| {
            let backend = format!("{}/{}", backend(it.backend), it.protocol);
            let state = if it.current { "current" } else { "draining" };
            [name(service), backend, it.open.to_string(), state.into()]
        })
    });
    section(out, &["SERVICE", "BACKEND", "OPEN", "STATE"], rows)
}

fn problems(out: &mut dyn Write, services: &[ServiceReport]) -> io::Result<()> {
    let mut separator = "\n";
    for service in services {
        if service.pending {
            let gap = std::mem::take(&mut separator);
            let name = name(service);
            let note = "it has changed, and the kernel still holds what is shown here";
            writeln!(out, "{gap}{WARNING}pending{WARNING:#}: {name}: {note}")?;
        }
        for problem in &service.status.problems {
            let (style, label) = match problem.reason.severity() {
                Severity::Error => (BAD, "error"),
                Severity::Warning => (WARNING, "warning"),
            };
            let gap = std::mem::take(&mut separator);
            let name = name(service);
            writeln!(out, "{gap}{style}{label}{style:#}: {name}: {problem}")?;
        }
    }
    Ok(())
}

fn name(service: &ServiceReport) -> String {
    ObjectId::new(&service.status.namespace, &service.status.name).to_string()
}

fn dialled(frontend: &FrontendStatus) -> String {
    let port = frontend.port;
    let protocol = frontend.protocol;
    let end = frontend
        .end_port
        .map(|it| format!("-{it}"))
        .unwrap_or_default();
    match (frontend.address, frontend.family) {
        (Some(address), _) => format!("{}{end}/{protocol}", SocketAddr::new(address, port)),
        (None, Family::V4) => format!("*:{port}/{protocol}"),
        (None, Family::V6) => format!("[*]:{port}/{protocol}"),
    }
}

fn backend(address: SocketAddr) -> String {
    match Backend::from(address).keeps_port() {
        true => address.ip().to_string(),
        false => address.to_string(),
    }
}

fn yes_or_no(yes: bool) -> String {
    if yes { "yes" } else { "no" }.into()
}

pub fn list(items: &[impl Display], shown: usize, if_empty: &str) -> String {
    joined(items.iter(), shown, if_empty)
}

fn joined(mut items: impl Iterator<Item: Display>, shown: usize, if_empty: &str) -> String {
    let first = Vec::from_iter(items.by_ref().take(shown).map(|item| item.to_string()));
    match (first.join(", "), items.count()) {
        (_, 0) if first.is_empty() => if_empty.into(),
        (all, 0) => all,
        (first, rest) => format!("{first} and {rest} more"),
    }
}
