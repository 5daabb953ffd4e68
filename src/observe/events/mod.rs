//! Warning Events on Services, lists and policies.
//!
//! Every node finds the same fault at the same moment. Two things keep that from flooding the
//! API server. An Event's name follows from the object and the fault, so it is stored once. And
//! each node paces itself by the size of the cluster, so that all of them together make about
//! fifty requests a second, however many nodes and faults there are.

mod outbox;
mod writer;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::{Kind, ObjectId, Problem};
use outbox::Outbox;

/// A handle on the task that writes Events.
pub struct EventSink(Arc<Shared>);

struct Shared {
    /// Never held across I/O.
    outbox: Mutex<Outbox>,
    filled: Notify,
}

impl EventSink {
    /// Starts the task on the current runtime.
    pub fn start(client: kube::Client, node_name: &str) -> Self {
        let shared = Arc::new(Shared {
            outbox: Mutex::new(Outbox::new(fastrand::u64(..))),
            filled: Notify::new(),
        });
        tokio::spawn(writer::run(client, node_name.to_owned(), shared.clone()));
        Self(shared)
    }

    /// Replaces an object's problems. One that is left out is not raised, or renewed, again.
    /// Never waits.
    pub fn report(&self, kind: Kind, object: &ObjectId, uid: Option<&str>, problems: &[Problem]) {
        if self.0.outbox.lock().replace(kind, object, uid, problems) {
            self.0.filled.notify_one();
        }
    }
}
