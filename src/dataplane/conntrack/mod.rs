//! Removes the conntrack entries that no longer agree with the rules.
//!
//! Only a connection's first packet meets the rules, and the rest follow its conntrack entry. So
//! an entry can keep a flow on a pod that is gone, or keep a client in that a guard now excludes.

mod ledger;
mod list_changes;
mod suspects;
mod sweeper;
#[cfg(test)]
mod tests;

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::Context;

use super::fast_path::{FastFlows, IsServed};
use crate::firewall::ListState;
use crate::model::{FrontendKey, ListName};
use crate::observe::Observer;
use crate::plan::{Frontend, NodeView};
#[cfg(test)]
pub use ledger::Disposal;
pub use ledger::Ledger;
use sweeper::Sweeper;

/// A handle on the cleaning thread, which ends when this is dropped.
///
/// Guards and lists are told before the kernel has them, so that no connection is cut which they
/// admit. The rest is told afterwards, and starts the sweeps. No method waits for one.
pub struct Cleaner {
    ledger: SharedLedger,
    wake: SyncSender<()>,
}

impl Cleaner {
    pub fn start(observer: Arc<Observer>, fast_flows: FastFlows) -> anyhow::Result<Self> {
        let ledger = SharedLedger::default();
        let (wake, woken) = sync_channel(1);
        let sweeper = Sweeper {
            ledger: ledger.clone(),
            observer,
            fast_flows,
        };
        thread::Builder::new()
            .name("conntrack".into())
            .spawn(move || sweeper.run(&woken))
            .context("cannot start the conntrack thread")?;
        Ok(Self { ledger, wake })
    }

    pub fn is_served(&self) -> IsServed {
        let ledger = self.ledger.clone();
        Box::new(move |flow| ledger.lock().serves(flow))
    }

    /// When a frontend passes from one Service to another, the one that loses it is told first.
    pub fn service_changed(&self, old: &[Frontend], new: &[Frontend]) {
        self.tell(|ledger| ledger.service_changed(old, new));
    }

    /// Names the frontends whose Services were deleted while the daemon was down.
    pub fn frontends_removed(&self, keys: impl IntoIterator<Item = FrontendKey>) {
        self.tell(|ledger| keys.into_iter().for_each(|key| ledger.remove_frontend(key)));
    }

    pub fn expect_guards(&self, frontends: &[Frontend]) {
        self.tell(|ledger| ledger.expect_guards(frontends));
    }

    pub fn expect_list(&self, name: ListName, state: ListState) {
        self.tell(|ledger| ledger.expect_list(name, state));
    }

    pub fn list_changed(&self, name: &ListName, in_force: Option<&ListState>) {
        self.tell(|ledger| ledger.list_changed(name, in_force));
    }

    pub fn expect_node(&self, node: Arc<NodeView>) {
        self.tell(|ledger| ledger.expect_node(node));
    }

    pub fn node_changed(&self, node: Arc<NodeView>) {
        self.tell(|ledger| ledger.node_changed(node));
    }

    /// Has every frontend's entries judged. No sweep runs before the first call, which must come
    /// after everything has been told once. A repair calls it again, because flows that began
    /// while the rules were missing met no guard and no translation.
    pub fn resume(&self) {
        self.tell(Ledger::resume);
    }

    fn tell(&self, change: impl FnOnce(&mut Ledger)) {
        let mut ledger = self.ledger.lock();
        let before = ledger.urgency();
        change(&mut ledger);
        if ledger.urgency() > before || ledger.has_unsifted_lists() {
            // If the channel is full, the thread is about to wake anyway.
            _ = self.wake.try_send(());
        }
    }
}

/// The lock is never held across a system call.
#[derive(Clone, Default)]
struct SharedLedger(Arc<Mutex<Ledger>>);

impl SharedLedger {
    fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
