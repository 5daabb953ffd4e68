//! The demo: a small cluster in namespaces of its own.

mod flood;
mod network;
pub mod objects;
mod proxy;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use ipnet::IpNet;
use serde::Serialize;

use crate::dataplane;
use crate::model::{Problem, Reason};
use crate::observe::report::{Report, ServiceReport};
use crate::observe::status::ServiceStatus;
pub use flood::{Flood, Greed};
use network::Peer;
use proxy::Proxy;

const FRONTEND_IP: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
const FRONTEND: SocketAddr = SocketAddr::new(IpAddr::V4(FRONTEND_IP), 80);
const CLIENTS: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 7), Ipv4Addr::new(198, 51, 100, 7)];
const PODS: [(&str, Ipv4Addr); 3] = [
    ("pod-a", Ipv4Addr::new(10, 244, 1, 2)),
    ("pod-b", Ipv4Addr::new(10, 244, 2, 2)),
    ("pod-c", Ipv4Addr::new(10, 244, 3, 2)),
];
const POD_PORT: u16 = 8080;
/// The first is padded, and the second is an address where a range belongs.
const FIRST_RANGES: &[&str] = &[" 192.0.2.0/24 ", "198.51.100.7"];
const EDITED_RANGES: &[&str] = &["198.51.100.7/32"];

const CONNECTIONS: u32 = 300;
/// How long anything that should happen may take.
const DEADLINE: Duration = Duration::from_secs(15);
/// A handshake over a veth takes microseconds, so this much silence is a drop.
const SILENCE: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(1);

/// What happened.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Story {
    pub frontend: SocketAddr,
    pub before: Scene,
    /// From saving the file to the first answer to the client that it lets in.
    pub edit_seconds: f64,
    pub after: Scene,
    /// Once the Service allows a list that holds the first client, and a policy denies the second.
    pub under_policy: Vec<Visit>,
    /// Once the Service is open to all, and limits each source.
    pub greed: Greed,
    /// Once it has no limit either. `None` if the node cannot answer with SYN cookies.
    pub flood: Option<Flood>,
    /// Each outcome that was not as it should be.
    pub faults: Vec<String>,
}

#[derive(Serialize)]
pub struct Scene {
    /// As written.
    pub ranges: &'static [&'static str],
    /// As the daemon reports them.
    pub problems: Vec<Problem>,
    pub visits: Vec<Visit>,
}

#[derive(Serialize)]
pub struct Visit {
    pub client: Ipv4Addr,
    /// The range that holds it, of those that the Service admits.
    pub range: Option<IpNet>,
    /// Connections, by the pod that answered. Empty if the client was dropped.
    pub answers: BTreeMap<String, u32>,
}

/// Takes the process into namespaces of its own for good, so it must have one thread so far.
/// `status` asks the daemon on loopback for its report.
pub fn run(status: impl Fn() -> anyhow::Result<Report>) -> anyhow::Result<Story> {
    network::become_node()?;
    for (name, address) in PODS {
        Peer::plug_in(name, address, false)?.serve(POD_PORT, name)?;
    }
    let clients = [
        Peer::plug_in("eth0", CLIENTS[0], true)?,
        Peer::plug_in("eth1", CLIENTS[1], true)?,
    ];

    proxy::save(&objects::with_ranges(FIRST_RANGES))?;
    let mut proxy = Proxy::start()?;
    let mut service = || {
        wait_for("the daemon to be ready", || {
            proxy.check()?;
            let ready = status().ok().filter(|it| it.waiting_for.is_empty());
            Ok(ready.and_then(|mut it| it.services.pop()))
        })
        .map(|service| service.status)
    };
    let mut play = |ranges, admitted: usize| Scene::play(ranges, service()?, &clients, admitted);
    let before = play(FIRST_RANGES, 0)?;

    let saved = Instant::now();
    proxy::save(&objects::with_ranges(EDITED_RANGES))?;
    wait_for("the edit to take effect", || {
        clients[1].dial(FRONTEND, POLL)
    })?;
    let edit_seconds = saved.elapsed().as_secs_f64();
    let after = play(EDITED_RANGES, 1)?;

    proxy::save(&objects::with_policy(EDITED_RANGES))?;
    wait_for("the list to take effect", || {
        clients[0].dial(FRONTEND, POLL)
    })?;
    wait_for("the policy to take effect", || {
        let is_dropped = clients[1].dial(FRONTEND, SILENCE)?.is_none();
        Ok(is_dropped.then_some(()))
    })?;
    let under_policy = Visit::by_each(&clients, 0, &[objects::OFFICE.1.parse()?])?;

    let wait_for_limits = |count: usize| {
        wait_for("the Service to change", || {
            let is_current = |it: &ServiceReport| !it.pending && it.status.limits.len() == count;
            Ok(status()?.services.iter().any(is_current).then_some(()))
        })
    };
    proxy::save(&objects::with_rate_limit(flood::RATE_LIMIT))?;
    wait_for_limits(1)?;
    let greed = Greed::play(&clients[0])?;

    proxy::save(&objects::with_ranges(&[]))?;
    wait_for_limits(0)?;
    let has_cookies = || Ok(status()?.services.iter().any(|it| it.status.syn_cookies));
    let flood = match dataplane::why_no_cookies(dataplane::probe(false)?) {
        None => Some(Flood::play(&clients[0], has_cookies)?),
        Some(_) => None,
    };

    let scenes = [(&before.visits, 0), (&after.visits, 1), (&under_policy, 0)];
    let mut faults = scenes
        .map(|(visits, admitted)| faults(visits, admitted))
        .concat();
    let invalid = |it: &Problem| it.reason == Reason::InvalidSourceRange;
    if !before.problems.iter().any(invalid) {
        faults.push("the invalid range was not reported".into());
    }
    faults.extend(greed.fault());
    faults.extend(flood.as_ref().and_then(Flood::fault));
    Ok(Story {
        frontend: FRONTEND,
        before,
        edit_seconds,
        after,
        under_policy,
        greed,
        flood,
        faults,
    })
}

impl Scene {
    fn play(
        ranges: &'static [&'static str],
        service: ServiceStatus,
        clients: &[Peer; 2],
        admitted: usize,
    ) -> anyhow::Result<Self> {
        let enforced = service.admitted_ranges.unwrap_or_default();
        let enforced = Vec::from_iter(enforced.iter().map(|range| range.trunc()));
        Ok(Self {
            ranges,
            problems: service.problems,
            visits: Visit::by_each(clients, admitted, &enforced)?,
        })
    }
}

impl Visit {
    /// `admitted` is the client that should get in, for which it is worth waiting longer.
    fn by_each(
        clients: &[Peer; 2],
        admitted: usize,
        ranges: &[IpNet],
    ) -> anyhow::Result<Vec<Self>> {
        let visit = |index: usize| {
            let timeout = if index == admitted { DEADLINE } else { SILENCE };
            let mut answers = BTreeMap::new();
            for _ in 0..CONNECTIONS {
                match clients[index].dial(FRONTEND, timeout)? {
                    Some(pod) => *answers.entry(pod).or_default() += 1,
                    None => break,
                }
            }
            let client = CLIENTS[index];
            let range = ranges.iter().find(|it| it.contains(&IpAddr::V4(client)));
            Ok(Self {
                client,
                range: range.copied(),
                answers,
            })
        };
        (0..clients.len()).map(visit).collect()
    }
}

fn faults(visits: &[Visit], admitted: usize) -> Vec<String> {
    let fault = |(index, visit): (usize, &Visit)| {
        let client = visit.client;
        let answered = visit.answers.values().sum::<u32>();
        let expected = if index == admitted { CONNECTIONS } else { 0 };
        if answered != expected {
            Some(format!(
                "{client} got {answered} answers, and not {expected}"
            ))
        } else if answered > 0 && visit.answers.len() != PODS.len() {
            Some(format!("{client} did not reach every pod"))
        } else if (answered > 0) != visit.range.is_some() {
            Some(format!("the daemon's report is wrong about {client}"))
        } else {
            None
        }
    };
    visits.iter().enumerate().filter_map(fault).collect()
}

fn wait_for<T>(
    what: &str,
    mut attempt: impl FnMut() -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    let started = Instant::now();
    while started.elapsed() < DEADLINE {
        match attempt().with_context(|| format!("waiting for {what}"))? {
            Some(outcome) => return Ok(outcome),
            None => sleep(POLL),
        }
    }
    bail!("waited {} s for {what}", DEADLINE.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wrong_outcome_is_a_fault() {
        let visit = |index: usize, counts: &[u32]| Visit {
            client: CLIENTS[index],
            range: (index == 0).then(|| IpAddr::V4(CLIENTS[0]).into()),
            answers: (PODS.iter().map(|pod| pod.0.to_owned()).zip(counts.to_vec())).collect(),
        };
        let faults = |allowed: &[u32], denied: &[u32]| {
            faults(&[visit(0, allowed), visit(1, denied)], 0).len()
        };
        assert_eq!(faults(&[90, 100, 110], &[]), 0);
        assert_eq!(faults(&[90, 100, 110], &[1]), 1);
        assert_eq!(faults(&[90, 100, 109], &[]), 1);
        assert_eq!(faults(&[300], &[]), 1);
        assert_eq!(faults(&[], &[100, 100, 100]), 2);
    }
}
