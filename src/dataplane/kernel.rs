//! The one socket through which our table is written. Where the table is owned, this socket owns it.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::removal;
use super::support::{connect, with_remedy};
use crate::netlink::nft::{CommitError, ForeignCommit, Nftables};
use crate::observe::Observer;
use crate::reconcile::Refusal;
use crate::table::{self, Counts, Found, InheritedPin, PINS, PinLookup, TABLES, format1};
use crate::takeover::{self, ForeignPin, PinAge};
use crate::wire::nft::{Batch, SetDump, Table};

pub struct Kernel {
    nft: Nftables,
    observer: Arc<Observer>,
}

impl From<CommitError> for Refusal {
    fn from(error: CommitError) -> Self {
        Self {
            errno: error.errno(),
            message: error.to_string(),
        }
    }
}

fn refusal_to(action: &str) -> impl FnOnce(io::Error) -> Refusal {
    move |cause| {
        CommitError {
            operation: format!("to {action}"),
            cause,
        }
        .into()
    }
}

impl Kernel {
    pub fn open(observer: Arc<Observer>) -> anyhow::Result<Self> {
        Ok(Self {
            nft: connect()?,
            observer,
        })
    }

    /// Whether an earlier process left rules that may be carrying traffic.
    pub fn has_rules(&mut self) -> anyhow::Result<bool> {
        for table in TABLES.into_iter().chain(format1::SERVICE_TABLES) {
            if self
                .nft
                .has_table(table)
                .map_err(|error| with_remedy(&error, error.raw_os_error()))?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `report` hears of others' commits to these tables, and gets `None` when events were lost.
    pub fn watch(
        &self,
        tables: Vec<Table>,
        report: impl Fn(Option<ForeignCommit>) + Send + 'static,
    ) -> anyhow::Result<()> {
        self.nft
            .watch_others(tables, report)
            .map_err(|error| with_remedy(&error, error.raw_os_error()))
    }

    pub fn commit(&mut self, batch: Batch) -> Result<(), Refusal> {
        let started = Instant::now();
        self.nft.commit(batch)?;
        self.observer.committed(started.elapsed());
        Ok(())
    }

    pub fn accepts(&mut self, batch: Batch) -> bool {
        self.nft.check(batch).is_ok()
    }

    pub fn remove(&mut self, tables: &[Table]) -> Result<(), Refusal> {
        removal::remove(&mut self.nft, tables).map_err(refusal_to("remove an earlier table"))
    }

    /// `counts` are the latest that were read, for counters that another program has deleted.
    pub fn read(&mut self, counts: Counts, with_kube_proxy_pins: bool) -> Result<Found, Refusal> {
        let mut found = Found {
            counts,
            ..Found::default()
        };
        self.read_tables(&mut found)
            .map_err(refusal_to("list our tables"))?;
        if with_kube_proxy_pins {
            match takeover::kube_proxy_pins() {
                Ok(pins) => found.pins.extend(pins.into_iter().map(inherited)),
                Err(error) => tracing::warn!(
                    "cannot read kube-proxy's session affinity, so its clients may move: {error:#}"
                ),
            }
        }
        Ok(found)
    }

    /// Adds the addresses in the named lists of the tables that were found.
    pub fn read_lists(&mut self, mut found: Found) -> Result<Found, Refusal> {
        for (table, dump) in TABLES.into_iter().zip(&found.tables) {
            let sets = dump.iter().flat_map(|dump| dump.sets.keys());
            // A set that no rule uses may be unfinished, unlike its twin in the other table.
            for set in sets.filter(|set| table::holds_list(set)) {
                let read = self
                    .nft
                    .dump_elements(table, set)
                    .map_err(refusal_to("read a list"))?;
                let longest = found.lists.entry(set.clone()).or_default();
                if read.elements.len() > longest.elements.len() {
                    *longest = read;
                }
            }
        }
        Ok(found)
    }

    pub fn read_pins(&self, table: Table) -> io::Result<SetDump> {
        Nftables::dump_elements_briefly(table, PINS)
    }

    fn read_tables(&mut self, found: &mut Found) -> io::Result<()> {
        found.generation = self.nft.generation()?;
        for (dump, table) in found.tables.iter_mut().zip(TABLES) {
            *dump = self.nft.table(table, table::is_read_back)?;
        }
        for table in format1::TABLES {
            found.has_format1 |= self.nft.has_table(table)?;
        }
        for table in format1::SERVICE_TABLES {
            found
                .pins
                .extend(format1::read_pins(&Nftables::dump_elements_briefly(
                    table,
                    format1::PINS,
                )?));
        }
        for entry in self.nft.counters(format1::GUARD_TABLE)? {
            if let Some((counter, service)) = format1::parse_counter(&entry.name) {
                found.counts.entry(service).or_default()[counter as usize] =
                    Some((entry.packets, entry.bytes));
            }
        }
        Ok(())
    }
}

/// Reading a million pins takes the kernel a minute, so it is done on a socket of its own.
pub fn read_pins_in_background(
    table: Table,
    done: impl FnOnce(io::Result<SetDump>) + Send + 'static,
) {
    tokio::task::spawn_blocking(move || {
        done(Nftables::open().and_then(|mut nft| nft.dump_elements(table, PINS)))
    });
}

fn inherited(
    ForeignPin {
        client,
        backend,
        port,
        age,
    }: ForeignPin,
) -> (PinLookup, InheritedPin) {
    (
        PinLookup::Backend(backend, port),
        match age {
            PinAge::Idle(idle) => InheritedPin::Idle { client, idle },
            PinAge::Left(left) => InheritedPin::Expiring { client, left },
        },
    )
}
