//! Copies the counters out of the kernel, so that a scrape waits for nothing.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::HashMap;

use crate::model::ObjectId;
use crate::netlink::nft::Nftables;
use crate::observe::{Denials, Observer, ServiceCounts, SourceCount, Traffic};
use crate::table::{Counter, Counts, SourceSet, read_counter, read_sources};
use crate::wire::nft::Table;

const PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Shared {
    /// `None` while a load is under way, when counters may be missing.
    table: Option<Table>,
    latest: Counts,
}

pub struct Counters {
    shared: Arc<Mutex<Shared>>,
    thread: std::thread::Thread,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Counters {
    pub fn start(observer: Arc<Observer>) -> io::Result<Self> {
        let shared = Arc::<Mutex<Shared>>::default();
        let reader = Reader {
            nft: Nftables::open()?,
            shared: shared.clone(),
            observer,
            forwarded: HashMap::default(),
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

struct Reader {
    nft: Nftables,
    shared: Arc<Mutex<Shared>>,
    observer: Arc<Observer>,
    forwarded: HashMap<ObjectId, u64>,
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
        let (mut counts, mut services) = (Counts::default(), HashMap::default());
        for counter in Counter::ALL {
            for (account, service, count) in
                read_counter(&self.nft.dump_elements(table, counter.name())?)
            {
                counts.entry(service.clone()).or_default()[counter as usize] = Some(count);
                services.insert(account, service);
            }
        }
        let mut sources = Vec::new();
        for set in SourceSet::all() {
            let (dump, audited) = (
                self.nft.dump_elements(table, &set.name())?,
                set.counter == Counter::Audited,
            );
            sources.extend(
                read_sources(&dump).filter_map(|(account, source, packets)| {
                    Some(SourceCount {
                        service: services.get(&account)?.clone(),
                        source,
                        audited,
                        packets,
                    })
                }),
            );
        }
        // A table that another program has just deleted reads as empty, and is about to be repaired.
        if self.nft.has_table(table)? && lock(&self.shared).table == Some(table) {
            self.observer.set_sources(sources);
            self.publish(&counts);
            lock(&self.shared).latest = counts;
        }
        Ok(())
    }

    fn publish(&mut self, counts: &Counts) {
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
        self.observer.set_denials(denials);
        self.observer.set_service_counts(connections);
    }
}
