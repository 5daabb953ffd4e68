//! Adds the nodes' reports up as they come, in memory that does not grow with their sources.

use std::num::NonZeroU64;

use anyhow::bail;
use serde::Serialize;

use crate::cli::fleet::concerns;
use crate::model::ObjectId;
use crate::observe::census::{MOST_AUDITED_ROWS, Sources};
use crate::observe::clients::{ClientTally, MOST_TOP_CLIENTS, TopClient};
use crate::observe::report::{MOST_DENIED_SOURCES, Refusals, Report};
use crate::observe::{FloodCounts, Traffic};
use crate::plan::{Ejection, Flood};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetReport {
    pub service: String,
    #[serde(flatten)]
    pub refusals: Refusals,
    pub top_clients: Vec<TopClient>,
    pub nodes: Vec<NodePart>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodePart {
    pub node: String,
    pub answered: bool,
    pub denied_packets: u64,
    pub audited_packets: u64,
    #[serde(skip_serializing_if = "FloodCounts::is_empty")]
    pub flood_counts: FloodCounts,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flood: Option<Box<Flood>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ejected: Vec<Ejection>,
    /// How it disagrees with the others, or why it did not answer.
    pub concerns: Vec<String>,
    #[serde(skip)]
    mode: Option<String>,
    #[serde(skip)]
    policy_digest: Option<String>,
    #[serde(skip)]
    restriction_digest: Option<String>,
}

#[derive(Default)]
pub struct Merger {
    service: Option<ObjectId>,
    totals: Refusals,
    denied: Sources,
    audited: Sources,
    clients: ClientTally,
    nodes: Vec<NodePart>,
}

impl Merger {
    pub fn add_silent(&mut self, node: String, why: String) {
        self.nodes.push(NodePart {
            node,
            concerns: vec![why],
            ..NodePart::default()
        });
    }

    /// Fails if several Services have the name that was asked for.
    pub fn add(&mut self, node: String, report: Report) -> anyhow::Result<()> {
        let mut part = NodePart {
            node,
            answered: true,
            concerns: concerns::of_report(&report),
            mode: Some(report.source_range_mode),
            policy_digest: report.policy_digest,
            ..NodePart::default()
        };
        if report.services.is_empty() && report.waiting_for.is_empty() {
            part.concerns.push("it does not know the Service".into());
        }
        for service in report.services {
            let id = ObjectId::new(&service.status.namespace, &service.status.name);
            let first = self.service.get_or_insert_with(|| id.clone());
            if *first != id {
                bail!("both {first} and {id} have that name; give the namespace");
            }
            part.denied_packets = service.refusals.denied.unwrap_or_default().packets;
            part.audited_packets = service.refusals.audited.unwrap_or_default().packets;
            part.restriction_digest = service.restriction_digest;
            (part.flood_counts, part.flood) = (service.flood_counts, service.status.flood);
            part.ejected = service.status.steering.ejected;
            for client in service.top_clients.into_iter().flatten() {
                self.clients.add(client);
            }
            self.add_refusals(service.refusals);
        }
        self.nodes.push(part);
        Ok(())
    }

    fn add_refusals(&mut self, node: Refusals) {
        add_traffic(&mut self.totals.denied, node.denied);
        add_traffic(&mut self.totals.audited, node.audited);
        let both = [self.totals.unattributed_packets, node.unattributed_packets];
        let both = both.into_iter().flatten().map(NonZeroU64::get);
        self.totals.unattributed_packets = NonZeroU64::new(both.fold(0, u64::saturating_add));
        for it in node.denied_sources {
            self.denied.add(it.address, it.tally);
        }
        for it in node.audited_sources {
            self.audited.add(it.address, it.tally);
        }
        for it in node.audited_prefixes {
            self.audited.add_prefix(it.prefix, it.tally);
        }
        for sources in [&mut self.denied, &mut self.audited] {
            if sources.rows() > 2 * MOST_AUDITED_ROWS {
                sources.fold_to(MOST_AUDITED_ROWS);
            }
        }
    }

    /// Fails if no node has told of the Service.
    pub fn finish(mut self) -> anyhow::Result<FleetReport> {
        let nodes = &mut self.nodes;
        nodes.sort_unstable_by(|a, b| a.node.cmp(&b.node));
        let Some(service) = self.service else {
            match nodes.first() {
                Some(first) if nodes.iter().all(|node| !node.answered) => {
                    bail!(
                        "no node answers; on {}, {}",
                        first.node,
                        first.concerns.join("; ")
                    )
                }
                _ => bail!("no node that answers knows it"),
            }
        };
        for node in concerns::dissenters(nodes, |it| it.mode.clone()) {
            let mode = node.mode.as_deref().unwrap_or_default();
            (node.concerns).push(format!(
                "its source-range mode is {mode}, unlike other nodes'"
            ));
        }
        for node in concerns::dissenters(nodes, |it| it.policy_digest.clone()) {
            node.concerns.push(concerns::OTHER_POLICIES.into());
        }
        for node in concerns::dissenters(nodes, |it| it.restriction_digest.clone()) {
            (node.concerns).push("it restricts the Service otherwise than other nodes do".into());
        }
        let mut denied_sources = self.denied.addresses();
        denied_sources.truncate(MOST_DENIED_SOURCES);
        Ok(FleetReport {
            service: service.to_string(),
            refusals: Refusals {
                denied_sources,
                audited_sources: self.audited.addresses(),
                audited_prefixes: self.audited.prefixes(),
                ..self.totals
            },
            top_clients: self.clients.take_top(MOST_TOP_CLIENTS),
            nodes: self.nodes,
        })
    }
}

fn add_traffic(total: &mut Option<Traffic>, more: Option<Traffic>) {
    if let Some(more) = more {
        *total.get_or_insert_default() += more;
    }
}
