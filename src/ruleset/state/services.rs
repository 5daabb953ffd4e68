//! What a Service holds in the table apart from its frontends: counters, and addresses.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::Ruleset;
use crate::model::{Backend, Family, ObjectId, Protocol};
use crate::policy::FrontendKey;
use crate::ruleset::counts::account_name;
use crate::ruleset::layout::scratch::{self, Id};
use crate::ruleset::target::CompiledGuard;
use crate::ruleset::{Counter, Edits, Set};
use crate::wire::nft::Key;

#[derive(Debug, Default)]
pub struct ServiceState {
    /// Some may have passed to another Service since.
    pub frontends: Vec<FrontendKey>,
    pub addresses: BTreeSet<SharedAddress>,
    /// The id under which it is counted, or zero.
    pub account: Id,
    pub counters: [bool; Counter::ALL.len()],
    /// Compiling a long list is slow, so it is not done again when only endpoints change.
    pub guards: Vec<CompiledGuard>,
}

/// An element that several Services may need.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SharedAddress {
    Hairpin(IpAddr),
    StickyBackend(IpAddr),
    TcpBackend(Backend),
    HealthCheckPort(u16),
    /// Sorts last, since it has the address's other ports refused, and so must follow the frontends.
    ClusterIp(IpAddr),
}

impl SharedAddress {
    pub fn element(self) -> (Set, Key) {
        match self {
            Self::ClusterIp(it) => (Set::ClusterIps(Family::of(it)), it.into()),
            Self::Hairpin(it) => (Set::Hairpins(Family::of(it)), Key::from(it).address(it)),
            Self::StickyBackend(it) => (Set::StickyBackends(Family::of(it)), it.into()),
            Self::HealthCheckPort(it) => (
                Set::HealthCheckPorts,
                Key::default().protocol(Protocol::Tcp).port(it),
            ),
            Self::TcpBackend(it) => (
                Set::TcpBackends(Family::of(it.address)),
                Key::from(it.address).port(it.port),
            ),
        }
    }
}

/// How many Services need each address that is in the kernel.
pub type AddressRefCounts = HashMap<SharedAddress, u32>;

impl Ruleset {
    /// How many frontends and addresses the Service has in the table.
    pub fn size_of(&self, service: &ObjectId) -> usize {
        self.services
            .get(service)
            .map_or(0, |it| it.frontends.len() + it.addresses.len())
    }

    pub(in crate::ruleset) fn service(&mut self, service: &Arc<ObjectId>) -> &mut ServiceState {
        self.services.entry(service.clone()).or_default()
    }

    pub(in crate::ruleset) fn hold_address(
        &mut self,
        service: &Arc<ObjectId>,
        address: SharedAddress,
        edits: &mut Edits,
    ) {
        if !self.service(service).addresses.insert(address) {
            return;
        }
        let users = self.addresses.entry(address).or_default();
        *users += 1;
        if *users == 1 {
            let (set, key) = address.element();
            edits.add(set).key(&key);
        }
    }

    pub(in crate::ruleset) fn release_address(
        &mut self,
        service: &Arc<ObjectId>,
        address: SharedAddress,
        edits: &mut Edits,
    ) {
        if !self.service(service).addresses.remove(&address) {
            return;
        }
        let users = self.addresses.entry(address).or_insert(1);
        *users -= 1;
        if *users == 0 {
            self.addresses.remove(&address);
            let (set, key) = address.element();
            edits.delete(set, &key);
        }
    }

    /// Gives the Service a counter or takes it away. Its account lasts as long as any counter.
    pub(in crate::ruleset) fn set_counter(
        &mut self,
        service: &Arc<ObjectId>,
        counter: Counter,
        wanted: bool,
        edits: &mut Edits,
    ) {
        let state = self.service(service);
        if std::mem::replace(&mut state.counters[counter as usize], wanted) == wanted {
            return;
        }
        let mut account = state.account;
        if !wanted {
            edits.delete(Set::Counter(counter), &scratch::key(account));
            if !state.counters.contains(&true) {
                state.account = 0;
                self.accounts.remove(&account);
            }
            return;
        }
        if account == 0 {
            account = self.new_id(0);
            self.accounts.insert(account);
            self.service(service).account = account;
        }
        let inherited = self
            .inherited_counts
            .get_mut(&**service)
            .and_then(|it| it[counter as usize].take());
        let (packets, bytes) = inherited.unwrap_or_default();
        edits.add(Set::Counter(counter)).counter(
            &scratch::key(account),
            &account_name(service),
            packets,
            bytes,
        );
    }
}
