//! The thread that walks the conntrack table and acts on the ledger's verdicts.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::SharedLedger;
use super::ledger::Disposal;
use super::suspects::{Suspects, Urgency};
use crate::dataplane::fast_path::FastFlows;
use crate::model::{Family, FrontendKey};
use crate::netlink::conntrack::{Conntrack, Flow};
use crate::netlink::route::Routes;
use crate::observe::Observer;

/// Lets a packet that met the old rules finish making its entry, and a burst of changes gather.
const SETTLING: Duration = Duration::from_millis(20);
const RETRY_PAUSE: Duration = Duration::from_secs(10);
const MOST_AUDITED_SOURCES: usize = 4096;
/// Keeps one busy frontend from using up the whole allowance.
const MOST_AUDITED_SOURCES_PER_FRONTEND: usize = 256;

/// How long after a sweep the next may begin. Each walks the kernel's whole table, so the rest
/// grows with a sweep's duration, until it would leave a flow stranded for too long.
fn rest(urgency: Urgency, (last_urgency, last_sweep): (Urgency, Duration)) -> Duration {
    match urgency {
        Urgency::Immediate if last_urgency == Urgency::Immediate => last_sweep,
        Urgency::Immediate => Duration::ZERO,
        Urgency::Prompt => {
            (last_sweep * 4).clamp(Duration::from_millis(500), Duration::from_secs(10))
        }
        Urgency::Leisurely => {
            (last_sweep * 100).clamp(Duration::from_secs(1), Duration::from_secs(30))
        }
    }
}

enum Progress {
    Finished,
    /// A client may be connected who should not be, which cannot wait for this sweep's end.
    GaveWay,
}

pub struct Sweeper {
    pub ledger: SharedLedger,
    pub observer: Arc<Observer>,
    pub fast_flows: FastFlows,
}

impl Sweeper {
    /// Runs until the sending end of `woken` is dropped.
    pub fn run(&self, woken: &Receiver<()>) {
        let mut last_sweep: Option<(Instant, (Urgency, Duration))> = None;
        loop {
            let urgency = self.urgency();
            let wait = match (urgency, last_sweep) {
                (None, _) => Duration::MAX,
                (Some(_), None) => Duration::ZERO,
                (Some(urgency), Some((ended, last))) => {
                    rest(urgency, last).saturating_sub(ended.elapsed())
                }
            };
            if let Some(urgency) = urgency
                && wait.is_zero()
            {
                // Guards and lists are told only once no packet can meet the old ones.
                if urgency != Urgency::Immediate {
                    sleep(SETTLING);
                }
                let took = self.sweep_until_it_works();
                if !took.is_zero() {
                    last_sweep = Some((Instant::now(), (urgency, took)));
                }
            } else if woken.recv_timeout(wait) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
        }
    }

    fn urgency(&self) -> Option<Urgency> {
        let mut ledger = self.ledger.lock();
        ledger.sift_lists();
        ledger.urgency()
    }

    /// Returns the time that was spent on the table.
    fn sweep_until_it_works(&self) -> Duration {
        let mut warned = false;
        loop {
            match Family::ALL.into_iter().map(|it| self.sweep(it)).sum() {
                Ok(took) => return took,
                Err(error) if !std::mem::replace(&mut warned, true) => tracing::warn!(
                    "cannot remove conntrack entries, so UDP flows may stay on pods that are gone, \
                     and open connections outlast a narrowed list (is nf_conntrack_netlink \
                     loaded?): {error}"
                ),
                Err(_) => {}
            }
            sleep(RETRY_PAUSE);
        }
    }

    fn sweep(&self, family: Family) -> io::Result<Duration> {
        let mut suspects = self.ledger.lock().take_suspects(family);
        if suspects.selections().is_empty() {
            return Ok(Duration::ZERO);
        }
        let started = Instant::now();
        let outcome = self.delete_and_report(family, &suspects);
        if !matches!(outcome, Ok(Progress::Finished)) {
            // So it gives way only once.
            suspects.urgency = Some(Urgency::Immediate);
            self.ledger.lock().restore_suspects(family, suspects);
        }
        outcome.map(|_| started.elapsed())
    }

    /// Deletes on a second socket while the first still streams, so the table is never in memory.
    fn delete_and_report(&self, family: Family, suspects: &Suspects) -> io::Result<Progress> {
        let started = Instant::now();
        let mut reader = Conntrack::open()?;
        let mut deleter = Conntrack::open()?;
        let mut routes = Routes::open()?;
        // The ledger is asked anew for each entry, since a backend may come during a long sweep. A
        // route is looked up between two such questions, so that the sync loop never waits for it.
        let mut judge = |flow: &Flow| {
            let mut needs_link = false;
            let ask = |_| {
                needs_link = true;
                None
            };
            let disposal = self.ledger.lock().judge(flow, suspects, ask);
            if !needs_link {
                return io::Result::Ok(disposal);
            }
            let link = routes.link_to(flow.client.ip())?;
            Ok(self.ledger.lock().judge(flow, suspects, |_| link))
        };
        let mut delete = |flow: &Flow| {
            let was_there = deleter.delete(flow)?;
            self.fast_flows.forget(flow);
            io::Result::Ok(u64::from(was_there))
        };
        let mut stale = 0;
        let mut excluded = 0;
        let mut audited = AuditedSources::default();
        let mut act = |flow: Flow| {
            match judge(&flow)? {
                Disposal::Keep => {}
                Disposal::Stale => stale += delete(&flow)?,
                Disposal::Excluded => excluded += delete(&flow)?,
                Disposal::Audited(frontend) => audited.add(frontend, flow.client.ip()),
            }
            io::Result::Ok(())
        };
        let must_give_way = || {
            suspects.urgency != Some(Urgency::Immediate)
                && self.urgency() == Some(Urgency::Immediate)
        };
        let mut outcome = Ok(Progress::Finished);
        for selection in suspects.selections() {
            reader.for_each_while(family, selection, |flow| {
                outcome = act(flow).map(|()| match must_give_way() {
                    true => Progress::GaveWay,
                    false => Progress::Finished,
                });
                matches!(outcome, Ok(Progress::Finished))
            })?;
            if !matches!(outcome, Ok(Progress::Finished)) {
                break;
            }
        }
        let duration = started.elapsed();

        if excluded > 0 {
            tracing::info!(
                %family,
                connections = excluded,
                "cut open connections whose sources are no longer admitted"
            );
        }
        audited.report(&self.observer);
        tracing::debug!(%family, stale, excluded, ?duration, "swept the conntrack table");
        self.observer
            .conntrack_pass(family, duration, stale + excluded);
        outcome
    }
}

/// The open connections that fail an audited check, counted by frontend and source.
#[derive(Default)]
struct AuditedSources {
    counts: BTreeMap<FrontendKey, BTreeMap<IpAddr, u64>>,
    named: usize,
    unnamed_connections: u64,
}

impl AuditedSources {
    fn add(&mut self, frontend: FrontendKey, source: IpAddr) {
        let sources = self.counts.entry(frontend).or_default();
        if let Some(count) = sources.get_mut(&source) {
            *count += 1;
        } else if self.named < MOST_AUDITED_SOURCES
            && sources.len() < MOST_AUDITED_SOURCES_PER_FRONTEND
        {
            sources.insert(source, 1);
            self.named += 1;
        } else {
            self.unnamed_connections += 1;
        }
    }

    fn report(self, observer: &Observer) {
        let mut found = Vec::with_capacity(self.named);
        for (frontend, sources) in self.counts {
            found.extend((sources.into_iter()).map(|(source, count)| (frontend, source, count)));
        }
        observer.audited_connections(&found);
        if self.unnamed_connections > 0 {
            tracing::warn!(
                "{} more open connections fail an audit, from too many sources to name",
                self.unnamed_connections
            );
        }
    }
}
