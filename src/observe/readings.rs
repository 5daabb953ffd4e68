//! The kernel's counters, as they were last read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::{Denials, FloodCounts, ServiceCounts, Traffic, lock};
use crate::model::ObjectId;

/// A value that one thread replaces whole and others read at leisure.
#[derive(Default)]
pub struct Latest<T>(Mutex<Arc<T>>);

impl<T> Latest<T> {
    pub fn set(&self, value: T) {
        // The old value is freed after the lock is released.
        let _old = std::mem::replace(&mut *lock(&self.0), Arc::new(value));
    }

    pub fn get(&self) -> Arc<T> {
        lock(&self.0).clone()
    }
}

type ByService<T> = BTreeMap<ObjectId, T>;

#[derive(Default)]
pub struct Readings {
    pub denials: Latest<ByService<Denials>>,
    /// What BPF dropped, which the nftables counters therefore never saw.
    pub early_denials: Latest<ByService<Traffic>>,
    /// `None` until they have been read once.
    pub service_counts: Latest<Option<ByService<ServiceCounts>>>,
    /// The connections that were already open when a Service began to audit their sources.
    pub open_audits: Latest<ByService<u64>>,
    pub floods: Latest<ByService<FloodCounts>>,
    pub cookies_of_bpf: Latest<ByService<u64>>,
}

impl Readings {
    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            denials: self.denials.get(),
            early_denials: self.early_denials.get(),
            service_counts: self.service_counts.get(),
            open_audits: self.open_audits.get(),
            floods: self.floods.get(),
            cookies_of_bpf: self.cookies_of_bpf.get(),
        }
    }
}

/// Shares the readings, so it costs nothing to take or to hold.
pub struct Snapshot {
    denials: Arc<ByService<Denials>>,
    early_denials: Arc<ByService<Traffic>>,
    pub service_counts: Arc<Option<ByService<ServiceCounts>>>,
    open_audits: Arc<ByService<u64>>,
    floods: Arc<ByService<FloodCounts>>,
    cookies_of_bpf: Arc<ByService<u64>>,
}

impl Snapshot {
    pub fn counts_of(&self, service: &ObjectId) -> Option<ServiceCounts> {
        Option::as_ref(&self.service_counts)?.get(service).copied()
    }

    pub fn flood_counts_of(&self, service: &ObjectId) -> FloodCounts {
        let mut counts = self.floods.get(service).copied().unwrap_or_default();
        if counts.cookies_sent.is_some() {
            counts.cookies_sent_by_bpf = self.cookies_of_bpf.get(service).copied();
        }
        counts
    }

    /// Of every Service that has limits or a defence, in order of name.
    pub fn flood_counts(&self) -> impl Iterator<Item = (&ObjectId, FloodCounts)> {
        (self.floods.keys()).map(|service| (service, self.flood_counts_of(service)))
    }

    pub fn denials_of(&self, service: &ObjectId) -> Option<Denials> {
        Some(self.completed(service, *self.denials.get(service)?))
    }

    /// Every guarded Service's, in order of name.
    pub fn denials(&self) -> impl Iterator<Item = (&ObjectId, Denials)> {
        let denials = self.denials.iter();
        denials.map(|(service, denials)| (service, self.completed(service, *denials)))
    }

    /// Adds what the nftables counters cannot see.
    fn completed(&self, service: &ObjectId, mut denials: Denials) -> Denials {
        if let Some(early) = self.early_denials.get(service) {
            denials.denied += *early;
        }
        if let Some(open) = self.open_audits.get(service) {
            let audited = denials.audited.get_or_insert_default();
            audited.packets = audited.packets.saturating_add(*open);
        }
        denials
    }

    /// What the kernel itself has counted.
    pub fn audited_by_kernel(&self, service: &ObjectId) -> u64 {
        let audited = self.denials.get(service).and_then(|it| it.audited);
        audited.map_or(0, |it| it.packets)
    }
}
