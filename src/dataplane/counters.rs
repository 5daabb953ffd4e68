//! Copies the counters out of the kernel, so that a scrape waits for nothing.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use jiff::Timestamp;

use super::sources::{Accounts, Commit, SourceReader};
use crate::flood::CookieCounts;
use crate::model::ObjectId;
use crate::netlink::nft::Nftables;
use crate::observe::census::{Fate, SourceCount};
use crate::observe::{Denials, FloodCounts, LimitCounts, Observer, ServiceCounts, Traffic};
use crate::table::{Counter, Counts, SourceSet, read_counter};
use crate::wire::nft::Table;

const PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Shared {
    /// `None` while a load is under way, when counters may be missing.
    table: Option<Table>,
    latest: Counts,
}

/// Takes the counts of each Service that has cookies, if any has.
pub type CookieReport = Box<dyn Fn(Vec<(ObjectId, CookieCounts)>) + Send>;

pub struct Counters {
    shared: Arc<Mutex<Shared>>,
    thread: std::thread::Thread,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Counters {
    pub fn start(
        observer: Arc<Observer>,
        commit: Commit,
        report_cookies: CookieReport,
    ) -> io::Result<Self> {
        let shared = Arc::<Mutex<Shared>>::default();
        let reader = Reader {
            nft: Nftables::open()?,
            shared: shared.clone(),
            observer,
            forwarded: HashMap::default(),
            sources: SourceSet::all().map(SourceReader::new).collect(),
            commit,
            report_cookies,
            last_reading: None,
        };
        let thread = std::thread::Builder::new()
            .name("counters".into())
            .spawn(move || reader.run())?;
        Ok(Self {
            shared,
            thread: thread.thread().clone(),
        })
    }

    /// Stops reading until [`Self::resume`], and returns the latest counts.
    pub fn pause(&self) -> Counts {
        let mut shared = lock(&self.shared);
        shared.table = None;
        shared.latest.clone()
    }

    pub fn resume(&self, table: Table) {
        lock(&self.shared).table = Some(table);
        self.thread.unpark();
    }
}

/// By [`Counter`], how many accounts there are, and their packets together.
type Totals = [(usize, u64); Counter::ALL.len()];

struct Reader {
    nft: Nftables,
    shared: Arc<Mutex<Shared>>,
    observer: Arc<Observer>,
    forwarded: HashMap<ObjectId, u64>,
    sources: Vec<SourceReader>,
    commit: Commit,
    report_cookies: CookieReport,
    last_reading: Option<(Timestamp, Totals)>,
}

impl Reader {
    fn run(mut self) {
        loop {
            let table = lock(&self.shared).table;
            if let Some(Err(error)) = table.map(|table| self.read(table)) {
                tracing::warn!(%error, "cannot read the counters");
            }
            std::thread::park_timeout(PERIOD);
        }
    }

    fn read(&mut self, table: Table) -> io::Result<()> {
        let now = Timestamp::now();
        let (mut counts, mut accounts) = (Counts::default(), Accounts::default());
        let mut totals = Totals::default();
        for counter in Counter::ALL {
            for (account, service, count) in
                read_counter(&self.nft.dump_elements(table, counter.name())?)
            {
                counts.entry(service.clone()).or_default()[counter as usize] = Some(count);
                accounts.entry(account).or_insert_with(|| service.into());
                let (size, packets) = &mut totals[counter as usize];
                *size += 1;
                *packets = packets.wrapping_add(count.0);
            }
        }
        // A table that another program has just deleted reads as empty, and is about to be repaired.
        if !self.nft.has_table(table)? || lock(&self.shared).table != Some(table) {
            return Ok(());
        }
        let sources = self.read_sources(table, &accounts, (now, totals));
        self.publish(&counts, sources);
        self.publish_floods(&counts);
        lock(&self.shared).latest = counts;
        Ok(())
    }

    /// Reading a set takes long, so it is left alone while its counters stand still.
    fn read_sources(
        &mut self,
        table: Table,
        accounts: &Accounts,
        (now, totals): (Timestamp, Totals),
    ) -> Vec<(Fate, Vec<SourceCount>)> {
        let earlier = self.last_reading.replace((now, totals));
        let mut sources = Vec::new();
        for reader in &mut self.sources {
            let counter = reader.set.counter as usize;
            let is_still = earlier.is_some_and(|(_, it)| it[counter] == totals[counter]);
            if is_still && !reader.has_orphans() {
                continue;
            }
            let since = earlier.map_or(now, |(time, _)| time);
            match reader.read((&mut self.nft, table), accounts, since, &self.commit) {
                Ok(news) => sources.push((reader.fate(), news)),
                Err(error) => {
                    tracing::warn!(%error, "cannot read who was {}", reader.fate().name());
                    self.last_reading = None;
                }
            }
        }
        sources
    }

    fn publish_floods(&self, counts: &Counts) {
        let (mut floods, mut cookies) = (Vec::new(), Vec::new());
        for (service, counts) in counts {
            let packets = |counter: Counter| counts[counter as usize].map(|(packets, _)| packets);
            let flood = FloodCounts {
                limited: packets(Counter::RateLimited).map(|rate| LimitCounts {
                    rate,
                    connections: packets(Counter::ConnectionLimited).unwrap_or(0),
                    audited: packets(Counter::LimitAudited).unwrap_or(0),
                }),
                turned_away: packets(Counter::TurnedAway),
                cookies_sent: packets(Counter::CookiesSent),
                cookies_sent_by_bpf: None,
                cookies_accepted: packets(Counter::CookiesAccepted),
            };
            if let Some((sent, accepted)) = flood.cookies_sent.zip(flood.cookies_accepted) {
                cookies.push((service.clone(), CookieCounts { sent, accepted }));
            }
            if !flood.is_empty() {
                floods.push((service.clone(), flood));
            }
        }
        self.observer.set_flood_counts(floods);
        if !cookies.is_empty() {
            (self.report_cookies)(cookies);
        }
    }

    fn publish(&mut self, counts: &Counts, sources: Vec<(Fate, Vec<SourceCount>)>) {
        let (mut denials, mut connections) = (Vec::new(), Vec::new());
        let earlier = std::mem::take(&mut self.forwarded);
        for (service, counts) in counts {
            let traffic = |counter: Counter| {
                counts[counter as usize].map(|(packets, bytes)| Traffic { packets, bytes })
            };
            let packets = |counter| traffic(counter).map(|it| it.packets);
            if let Some(denied) = traffic(Counter::Denied) {
                denials.push((
                    service.clone(),
                    Denials {
                        denied,
                        audited: traffic(Counter::Audited),
                    },
                ));
            }
            let (no_backend, pins_refused) =
                (packets(Counter::NoBackend), packets(Counter::PinsRefused));
            // The two are read one after the other, so their difference can fall short for a moment.
            let forwarded = packets(Counter::Connections).map(|all| {
                let floor = earlier
                    .get(service)
                    .copied()
                    .filter(|&it| it <= all)
                    .unwrap_or(0);
                all.saturating_sub(no_backend.unwrap_or(0)).max(floor)
            });
            self.forwarded
                .extend(forwarded.map(|count| (service.clone(), count)));
            if forwarded.or(pins_refused).is_some() {
                connections.push((
                    service.clone(),
                    ServiceCounts {
                        forwarded,
                        no_backend,
                        pins_refused: pins_refused.unwrap_or(0),
                    },
                ));
            }
        }
        self.observer.set_denials(denials, sources);
        self.observer.set_service_counts(connections);
    }
}
