//! The thread that walks conntrack to count a Service's connections, or to end them.

use std::io;
use std::net::IpAddr;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::reset::Resets;
use crate::dataplane::fast_path::FastFlows;
use crate::netlink::conntrack::{Conntrack, Flow, Selection};
use crate::observe::Observer;
use crate::steering::{Count, Counted, Ending};

pub enum Chore {
    Count(Count),
    End(Ending),
}

/// Runs until the sending end of `chores` is dropped.
pub fn run(
    chores: &Receiver<Chore>,
    observer: &Observer,
    fast_flows: &FastFlows,
    report: impl Fn(Option<Counted>, Duration),
) {
    let mut known = HashSet::default();
    while let Ok(first) = chores.recv() {
        let mut endings = Vec::new();
        for chore in [first].into_iter().chain(chores.try_iter()) {
            match chore {
                Chore::End(ending) => endings.push(ending),
                Chore::Count(order) => {
                    let began = Instant::now();
                    let counted = count(order, &mut known).inspect_err(|error| {
                        tracing::warn!(%error, "cannot count connections, so least connections has no effect");
                    });
                    report(counted.ok(), began.elapsed());
                }
            }
        }
        if !endings.is_empty()
            && let Err(error) = end(&endings, observer, fast_flows)
        {
            tracing::warn!(%error, "cannot end the connections of endpoints that have drained");
        }
    }
}

/// `known` has the ids of the entries that the last count saw. It drops the order before it returns,
/// so that the frontends can be edited without a copy.
fn count(order: Count, known: &mut HashSet<u32>) -> io::Result<Counted> {
    let (mut counted, mut seen) = (Counted::default(), HashSet::default());
    Conntrack::open()?.walk(None, Selection::Translated, |flow| {
        let service = |it: Flow| {
            it.dialled_key()
                .resolve(&order.node_port_addresses, |key| order.frontends.get(&key))
        };
        if let Some(flow) = flow.filter(Flow::is_translated)
            && let Some(service) = service(flow)
        {
            let load = counted.entry(service.clone()).or_default();
            load.arrivals += u32::from(!known.contains(&flow.id));
            seen.insert(flow.id);
            if !flow.closed {
                *load.open.entry(flow.server.ip()).or_default() += 1;
            }
        }
        true
    })?;
    counted.retain(|_, load| !load.open.is_empty());
    *known = seen;
    Ok(counted)
}

fn end(endings: &[Ending], observer: &Observer, fast_flows: &FastFlows) -> io::Result<()> {
    let mut by_endpoint = HashMap::<IpAddr, Vec<usize>>::default();
    for (index, ending) in endings.iter().enumerate() {
        for &endpoint in &ending.endpoints {
            by_endpoint.entry(endpoint).or_default().push(index);
        }
    }
    let mut doomed = Vec::new();
    Conntrack::open()?.walk(None, Selection::Translated, |flow| {
        let flow = flow.filter(|it| it.is_translated() && !it.closed);
        doomed.extend(flow.and_then(|flow| {
            let mut indexes = by_endpoint.get(&flow.server.ip())?.iter().copied();
            let index = indexes.find(|&index| {
                let Ending {
                    frontends,
                    node_port_addresses,
                    ..
                } = &endings[index];
                flow.dialled_key()
                    .resolve(node_port_addresses, |key| frontends.get(&key))
                    .is_some()
            });
            Some((index?, flow))
        }));
        true
    })?;
    let (mut resets, mut ended) = (Resets::open(fast_flows.clone())?, vec![0; endings.len()]);
    for (index, flow) in doomed {
        ended[index] += u64::from(resets.end(&flow)?);
    }
    for (ending, connections) in endings.iter().zip(ended).filter(|it| it.1 > 0) {
        let service = &ending.service;
        tracing::info!(%service, connections, "reset the connections of endpoints that have drained");
        observer.connections_drained(service, connections);
    }
    resets.tidy_up()
}
