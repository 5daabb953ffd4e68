//! The probes that are on their way, and what each is for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::inquiry::Role;
use crate::model::{Backend, ObjectId};
use crate::steering::orders::{Order, Probe, ProbeTarget, Upshot};

/// Enough for two inquiries at once.
const SERVICE_SHARE: usize = 8;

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
    /// How many of the others each Service has.
    to_backends: HashMap<Arc<ObjectId>, usize>,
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
        let is_extra = if purpose.role == Role::Witness {
            self.to_witnesses.insert(target, self.sent);
            false
        } else {
            let count = self.to_backends.entry(purpose.service.clone()).or_default();
            *count += 1;
            *count > SERVICE_SHARE
        };
        self.under_way.insert(self.sent, vec![purpose]);
        upshot.orders.push(Order::Probe(Probe {
            number: self.sent,
            target,
            patience,
            is_extra,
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
        let target = ProbeTarget::Address(backend.into());
        self.send(purpose, target, patience, upshot);
    }

    pub fn take(&mut self, number: u64) -> Vec<Purpose> {
        self.to_witnesses.retain(|_, probe| *probe != number);
        let purposes = self.under_way.remove(&number).unwrap_or_default();
        for purpose in purposes.iter().filter(|it| it.role != Role::Witness) {
            match self.to_backends.get_mut(&purpose.service) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.to_backends.remove(&purpose.service),
            }
        }
        purposes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::id;

    fn is_next_extra(probes: &mut Probes, service: &str) -> bool {
        let backend = Backend {
            address: [10, 244, 0, 1].into(),
            port: 80,
        };
        let (mut upshot, timing) = (Upshot::default(), (Instant::now(), Duration::ZERO));
        probes.send_to_backend((&id(service).into(), backend), timing, &mut upshot);
        matches!(upshot.orders[..], [Order::Probe(probe)] if probe.is_extra)
    }

    #[test]
    fn a_service_goes_past_only_its_own_share_and_gets_it_back() {
        let mut probes = Probes::default();
        let extra = (0..20).filter(|_| is_next_extra(&mut probes, "sick"));
        assert_eq!(extra.count(), 20 - SERVICE_SHARE);
        assert!(!is_next_extra(&mut probes, "other"));

        (1..=21).for_each(|number| _ = probes.take(number));
        assert!(probes.to_backends.is_empty());
        assert!(!is_next_extra(&mut probes, "sick"));
    }
}
