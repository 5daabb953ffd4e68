//! The little that benchmarks need of the daemon's insides.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use crate::config::Config;
use crate::daemon::{Driver, Outcome, Support};
use crate::dataplane::Kernel;
use crate::host::Host;
pub use crate::model::Kind;
use crate::model::{self, ObjectId, decode};
use crate::observe::Observer;

const NODE: &str = "node";

/// A decoded event.
pub struct Change(model::Change);

impl Change {
    pub fn apply(kind: Kind, json: &[u8]) -> anyhow::Result<Self> {
        Ok(Self(model::Change::Apply(decode(kind, json, NODE)?)))
    }

    pub fn delete(kind: Kind, namespace: &str, name: &str) -> Self {
        Self(model::Change::Delete(kind, ObjectId::new(namespace, name)))
    }
}

/// The sync loop, stepped by hand. It writes to the network namespace that it was made in.
pub struct SyncLoop {
    driver: Driver,
    outcomes: mpsc::Receiver<Outcome>,
    runtime: Runtime,
}

impl SyncLoop {
    pub fn new(flags: &[&str]) -> anyhow::Result<Self> {
        let base = [
            "--hostname-override",
            NODE,
            "--cluster-cidr=10.128.0.0/9",
            "--manifests=.",
        ];
        let config = Config::from_args([&base, flags].concat())?;
        let observer = Arc::new(Observer::new(&config)?);
        let (kernel, host) = (
            Kernel::open(observer.clone())?,
            Host {
                ipv6: true,
                ..Host::default()
            },
        );
        let (driver, outcomes) =
            Driver::new(&config, host, Support::default(), kernel, observer, None)?;
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        Ok(Self {
            driver,
            outcomes,
            runtime,
        })
    }

    /// Takes changes in, and writes nothing yet.
    pub fn submit(&mut self, changes: Vec<Change>) {
        for change in changes
            .into_iter()
            .map(|it| it.0)
            .chain([model::Change::Synced])
        {
            self.driver.reconciler.handle_change(change);
        }
    }

    /// Does one round, or waits for a grace period if there is nothing else to do.
    pub fn step(&mut self) -> anyhow::Result<()> {
        let _context = self.runtime.enter();
        while let Ok(outcome) = self.outcomes.try_recv() {
            self.driver.handle_outcome(outcome);
        }
        self.driver.step()?;
        if self.driver.deadline(Instant::now()).is_none() && !self.driver.reconciler.is_caught_up()
        {
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    pub fn return_free_memory(&self) {
        self.driver.return_free_memory();
    }

    pub fn is_pending(&self, namespace: &str, name: &str) -> bool {
        self.driver
            .reconciler
            .is_pending(&ObjectId::new(namespace, name))
    }

    /// Whether the kernel has acknowledged all that was submitted.
    pub fn is_caught_up(&self) -> bool {
        self.driver.reconciler.is_caught_up()
    }

    /// Whether what is no longer needed has been deleted, too.
    pub fn is_idle(&self) -> bool {
        self.driver.reconciler.is_idle()
    }

    /// Returns when the kernel has acknowledged all of it.
    pub fn commit(&mut self, changes: Vec<Change>) -> anyhow::Result<()> {
        self.submit(changes);
        let deadline = Instant::now() + Duration::from_secs(300);
        while !self.is_caught_up() {
            anyhow::ensure!(Instant::now() < deadline, "the kernel keeps refusing");
            self.step()?;
        }
        Ok(())
    }
}
