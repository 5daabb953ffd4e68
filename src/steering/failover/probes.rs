//! The probes that are on their way, and what each is for.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::inquiry::Role;
use crate::model::{Backend, ObjectId};
use crate::steering::orders::{Order, Probe, ProbeTarget, Upshot};

#[derive(Debug, Clone)]
pub struct Purpose {
    pub service: Arc<ObjectId>,
    /// The one that is suspected or ejected.
    pub backend: Backend,
    pub role: Role,
    /// The probes of one inquiry have the same.
    pub sent: Instant,
}

#[derive(Debug, Default)]
pub struct Probes {
    under_way: HashMap<u64, Purpose>,
    sent: u64,
}

impl Probes {
    pub fn send(
        &mut self,
        purpose: Purpose,
        target: ProbeTarget,
        patience: Duration,
        upshot: &mut Upshot,
    ) {
        self.sent += 1;
        self.under_way.insert(self.sent, purpose);
        upshot.orders.push(Order::Probe(Probe {
            number: self.sent,
            target,
            patience,
        }));
    }

    pub fn send_to_backend(
        &mut self,
        (service, backend): (&Arc<ObjectId>, Backend),
        (now, patience): (Instant, Duration),
        upshot: &mut Upshot,
    ) {
        let purpose = Purpose {
            service: service.clone(),
            backend,
            role: Role::Suspect,
            sent: now,
        };
        let target = ProbeTarget::Address(SocketAddr::new(backend.address, backend.port));
        self.send(purpose, target, patience, upshot);
    }

    pub fn take(&mut self, number: u64) -> Option<Purpose> {
        self.under_way.remove(&number)
    }
}
