//! Forwards the packets of open flows in BPF, past conntrack and netfilter's hooks.
//!
//! The rules still decide every connection, and conntrack stays the record of it. The fast path
//! holds only copies of entries, so losing it at any moment costs nothing but speed.

mod admission;
mod flows;
mod forecast;
mod keeper;
mod layout;
mod links;
mod lookout;
mod program;
mod promoter;
mod survey;

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use super::bpf;
use super::early::EarlyKind;
use crate::host::Link;
use crate::observe::{FastPathState, Observer};
pub use flows::FastFlows;
pub use forecast::{Forecast, forecast};
use keeper::Keeper;
pub use promoter::IsServed;

/// A handle on the thread. Dropping it hands every flow back to conntrack.
pub struct FastPath {
    inventories: Option<mpsc::Sender<Vec<Link>>>,
    thread: Option<JoinHandle<()>>,
}

impl FastPath {
    /// It is a classic tc filter wherever the early drop is, so that it runs behind that.
    pub fn start(
        links: &[Link],
        early_drop: EarlyKind,
        flows: FastFlows,
        is_served: IsServed,
        observer: Arc<Observer>,
    ) -> io::Result<Self> {
        let (inventories, received) = mpsc::channel();
        _ = inventories.send(links.to_vec());
        observer.set_fast_path(FastPathState::default());
        let is_classic = early_drop == EarlyKind::Tc || !bpf::has_tcx();
        let run = move || match Keeper::new(flows, is_served, is_classic) {
            Ok(keeper) => keeper.run(&received, &observer),
            Err(error) => {
                tracing::warn!("the fast path is not used: {error:#}");
                observer.set_fast_path(FastPathState {
                    obstacle: Some(format!("{error:#}")),
                    ..FastPathState::default()
                });
            }
        };
        let thread = std::thread::Builder::new().name("fast-path".into());
        Ok(Self {
            inventories: Some(inventories),
            thread: Some(thread.spawn(run)?),
        })
    }

    pub fn set_links(&self, links: &[Link]) {
        if let Some(inventories) = &self.inventories {
            _ = inventories.send(links.to_vec());
        }
    }
}

impl Drop for FastPath {
    fn drop(&mut self) {
        self.inventories = None;
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}
