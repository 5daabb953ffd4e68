//! One Service across the fleet, in about as many lines for thousands of nodes as for ten.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::merge::FleetReport;
use crate::cli::output::{GOOD, STRONG, WARNING, abridged};
use crate::cli::status::text::{floods, refused, section, steering};
use crate::observe::FloodCounts;

const NODES_SHOWN: usize = 10;
const CONCERNS_SHOWN: usize = 20;

pub fn write(out: &mut dyn Write, report: &FleetReport) -> io::Result<()> {
    let FleetReport {
        service,
        refusals,
        top_clients,
        nodes,
    } = report;
    writeln!(
        out,
        "{STRONG}{service}{STRONG:#} on {} of {} nodes: {} packets denied, {} audited",
        nodes.iter().filter(|node| node.answered).count(),
        nodes.len(),
        refusals.denied.unwrap_or_default().packets,
        refusals.audited.unwrap_or_default().packets,
    )?;
    limits_and_floods(out, report)?;
    ejections(out, report)?;
    refused::write(out, &[(service.clone(), refusals)], usize::MAX)?;
    floods::top_clients(out, service, top_clients)?;

    let mut busiest = Vec::from_iter(
        nodes
            .iter()
            .filter(|it| it.denied_packets > 0 || it.audited_packets > 0),
    );
    busiest.sort_by_key(|it| Reverse(it.denied_packets.saturating_add(it.audited_packets)));
    let rows = busiest.iter().take(NODES_SHOWN).map(|it| {
        [
            it.node.escape_debug().to_string(),
            it.denied_packets.to_string(),
            it.audited_packets.to_string(),
        ]
    });
    section(out, &["BUSIEST NODES", "DENIED", "AUDITED"], rows)?;
    writeln!(out)?;
    concerns(out, report)
}

fn limits_and_floods(out: &mut dyn Write, report: &FleetReport) -> io::Result<()> {
    let total = |count: fn(FloodCounts) -> Option<u64>| {
        let counts = report.nodes.iter().filter_map(|it| count(it.flood_counts));
        counts.reduce(u64::saturating_add)
    };
    let totals = [
        (total(|it| Some(it.limited?.dropped())), "packets limited"),
        (
            total(|it| Some(it.limited?.audited)),
            "over an audited limit",
        ),
        (total(|it| it.turned_away), "packets turned away"),
        (total(FloodCounts::all_cookies_sent), "SYN cookies sent"),
        (total(|it| it.cookies_accepted), "returned"),
    ];
    let totals = totals
        .iter()
        .filter_map(|(count, what)| Some(format!("{} {what}", (*count)?)));
    let totals = Vec::from_iter(totals);
    if !totals.is_empty() {
        writeln!(out, "{}", totals.join(", "))?;
    }
    let flooded = report.nodes.iter().filter(|it| it.flood.is_some());
    let flooded = Vec::from_iter(flooded.map(|it| it.node.escape_debug()));
    if !flooded.is_empty() {
        let nodes = abridged(&flooded, flooded.len());
        writeln!(out, "{WARNING}It is flooded{WARNING:#} on {nodes}")?;
    }
    Ok(())
}

fn ejections(out: &mut dyn Write, report: &FleetReport) -> io::Result<()> {
    let mut by_backend = BTreeMap::<_, Vec<_>>::new();
    for node in &report.nodes {
        for ejection in &node.ejected {
            let key = (ejection.backend, steering::symptom(ejection.cause));
            by_backend
                .entry(key)
                .or_default()
                .push(node.node.escape_debug());
        }
    }
    let mut backends = Vec::from_iter(by_backend);
    backends.sort_by_key(|(_, nodes)| Reverse(nodes.len()));
    let rows = backends
        .iter()
        .take(CONCERNS_SHOWN)
        .map(|((backend, symptom), nodes)| {
            [
                backend.to_string(),
                (*symptom).into(),
                abridged(nodes, nodes.len()),
            ]
        });
    section(out, &["EJECTED", "WHY", "ON NODES"], rows)
}

fn concerns(out: &mut dyn Write, report: &FleetReport) -> io::Result<()> {
    let mut by_concern = BTreeMap::<_, Vec<_>>::new();
    for node in &report.nodes {
        for concern in &node.concerns {
            by_concern
                .entry(concern)
                .or_default()
                .push(node.node.escape_debug());
        }
    }
    let mut concerns = Vec::from_iter(by_concern);
    concerns.sort_by_key(|(_, nodes)| Reverse(nodes.len()));
    for (concern, nodes) in concerns.iter().take(CONCERNS_SHOWN) {
        let concern = concern.replace(char::is_control, " ");
        writeln!(
            out,
            "{WARNING}{}{WARNING:#}: {concern}",
            abridged(nodes, nodes.len())
        )?;
    }
    match report
        .nodes
        .iter()
        .filter(|node| !node.concerns.is_empty())
        .count()
    {
        0 => writeln!(out, "{GOOD}Every node answers, and all agree.{GOOD:#}"),
        count => writeln!(
            out,
            "Nodes that need a look: {count}. `-o json` names them all."
        ),
    }
}
