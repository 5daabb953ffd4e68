//! Carries out the orders of [`crate::steering`], and tells it of handshakes.

mod connections;
mod probe;
mod reset;
mod sampler;

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::fast_path::FastFlows;
use crate::observe::Observer;
use crate::observe::descriptors::Budget;
use crate::steering::{Counted, Order, ProbeResult, Sample};
use crate::wire::nft::Table;
use connections::Chore;

pub enum Report {
    Samples(Vec<Sample>),
    Probe(ProbeResult),
    /// With the time that it took. `None` if it failed.
    Count(Option<Counted>, Duration),
}

/// A handle on the threads, which end when this is dropped.
pub struct Steerer<T> {
    reports: tokio::sync::mpsc::Sender<T>,
    tables: mpsc::Sender<Table>,
    chores: mpsc::Sender<Chore>,
    sockets: Arc<probe::Sockets>,
}

impl<T: From<Report> + Send + 'static> Steerer<T> {
    pub fn start(
        observer: Arc<Observer>,
        fast_flows: FastFlows,
        reports: tokio::sync::mpsc::Sender<T>,
    ) -> io::Result<Self> {
        let reporter = || {
            let reports = reports.clone();
            move |report: Report| _ = reports.blocking_send(report.into())
        };
        let (tables, in_use) = mpsc::channel();
        let report = reporter();
        let sample = move || sampler::run(&in_use, |samples| report(Report::Samples(samples)));
        (std::thread::Builder::new().name("handshakes".into())).spawn(sample)?;

        let (chores, asked) = mpsc::channel();
        let report = reporter();
        let work = move || {
            connections::run(&asked, &observer, &fast_flows, |it, took| {
                report(Report::Count(it, took))
            })
        };
        (std::thread::Builder::new().name("connections".into())).spawn(work)?;
        Ok(Self {
            reports,
            tables,
            chores,
            sockets: Arc::new(probe::Sockets::new(Budget::claim()?.probes)),
        })
    }

    pub fn set_table(&self, table: Table) {
        _ = self.tables.send(table);
    }

    pub fn carry_out(&self, order: Order) {
        match order {
            Order::Count(count) => _ = self.chores.send(Chore::Count(count)),
            Order::End(ending) => _ = self.chores.send(Chore::End(ending)),
            Order::Probe(probe) => {
                let (reports, sockets) = (self.reports.clone(), self.sockets.clone());
                tokio::spawn(async move {
                    let result = probe::send(probe, &sockets).await;
                    _ = reports.send(Report::Probe(result).into()).await;
                });
            }
        }
    }
}
