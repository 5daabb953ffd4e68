//! The tables of limits, of defences against floods, and of the busiest clients.

use std::io::{self, Write};

use super::{name, section};
use crate::observe::FloodCounts;
use crate::observe::clients::TopClient;
use crate::observe::report::{Report, ServiceReport};
use crate::observe::status::ServiceStatus;
use crate::plan::Shedding;

pub fn limits_of_policies(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let rows = report.policies.iter().filter_map(|policy| {
        let limits = [policy.source_rate_limit, policy.source_connection_limit];
        let [rate, connections] = limits.map(|limit| cell(limit.map(u64::from)));
        let name = policy.name.escape_debug().to_string();
        (limits != [None; 2]).then_some([name, rate, connections])
    });
    section(out, &["POLICY", "RATE LIMIT", "CONNECTION LIMIT"], rows)
}

pub fn limits(out: &mut dyn Write, services: &[ServiceReport]) -> io::Result<()> {
    let limited = services.iter().filter(|it| !it.status.limits.is_empty());
    let rows = limited.map(|service| {
        let counts = service.flood_counts.limited;
        let limits = Vec::from_iter(service.status.limits.iter().map(ToString::to_string));
        [
            name(service),
            cell(counts.map(|it| it.dropped())),
            cell(counts.map(|it| it.audited)),
            limits.join("; "),
        ]
    });
    let headers = ["SERVICE", "LIMITED", "AUDITED", "EACH SOURCE, ON EACH NODE"];
    section(out, &headers, rows)
}

pub fn defences(out: &mut dyn Write, services: &[ServiceReport]) -> io::Result<()> {
    let rows = services.iter().filter_map(|service| {
        let counts: FloodCounts = service.flood_counts;
        Some([
            name(service),
            cell(counts.all_cookies_sent()),
            cell(counts.cookies_accepted),
            cell(counts.turned_away),
            defence(&service.status)?,
        ])
    });
    let headers = [
        "SERVICE",
        "COOKIES SENT",
        "RETURNED",
        "TURNED AWAY",
        "DEFENCE",
    ];
    section(out, &headers, rows)
}

fn defence(status: &ServiceStatus) -> Option<String> {
    let flood = status.flood.as_deref();
    let cookies = match flood.is_some_and(|it| it.syn_cookies) {
        true => "SYN cookies, against a flood",
        false => "SYN cookies, by its annotation",
    };
    let shedding = flood.and_then(|flood| {
        Some(match flood.shedding? {
            Shedding::Nobody => "has lately turned clients away".into(),
            Shedding::HeavySources => {
                let count = flood.heavy_sources.len() + flood.relays.sources.len();
                format!("turns away its {count} heaviest sources")
            }
            Shedding::NewClients => {
                let spared = flood
                    .spared_protocols
                    .iter()
                    .map(|it| format!(", but not over {it}"));
                format!("turns away all new clients{}", String::from_iter(spared))
            }
        })
    });
    let both = Vec::from_iter(
        status
            .syn_cookies
            .then(|| cookies.into())
            .into_iter()
            .chain(shedding),
    );
    (!both.is_empty()).then(|| both.join("; "))
}

/// Each source is written as `ban` takes it.
pub fn top_clients(out: &mut dyn Write, service: &str, clients: &[TopClient]) -> io::Result<()> {
    let rows = clients.iter().map(|client| {
        let source = match client.source.prefix_len() == client.source.max_prefix_len() {
            true => client.source.addr().to_string(),
            false => client.source.to_string(),
        };
        let whose = if client.in_cluster {
            " (in the cluster)"
        } else {
            ""
        };
        [
            service.into(),
            client.connections.to_string(),
            client.unconfirmed.to_string(),
            source + whose,
        ]
    });
    section(
        out,
        &["SERVICE", "CONNECTIONS", "UNCONFIRMED", "TOP CLIENT"],
        rows,
    )
}

pub(super) fn cell(count: Option<u64>) -> String {
    count.map_or("-".into(), |count| count.to_string())
}
