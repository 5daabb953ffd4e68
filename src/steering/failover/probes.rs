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
    under_way: HashMap<u64, Vec<Purpose>>,
    /// Those of them that go to witnesses.
    to_witnesses: HashMap<ProbeTarget, u64>,
    sent: u64,
}

impl Probes {
    /// When a node dies, the inquiries into all its pods share their probes to witnesses.
    pub fn send(
        &mut self,
        purpose: Purpose,
        target: ProbeTarget,
        patience: Duration,
        upshot: &mut Upshot,
    ) {
        if let Some(number) = self
            .to_witnesses
            .get(&target)
            .filter(|_| purpose.role == Role::Witness)
            && let Some(purposes) = self.under_way.get_mut(number)
        {
            return purposes.push(purpose);
        }
        self.sent += 1;
        if purpose.role == Role::Witness {
            self.to_witnesses.insert(target, self.sent);
        }
        self.under_way.insert(self.sent, vec![purpose]);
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

    pub fn take(&mut self, number: u64) -> Vec<Purpose> {
        self.to_witnesses.retain(|_, probe| *probe != number);
        self.under_way.remove(&number).unwrap_or_default()
    }
}
