//! Elements that several Services may need at once. Each is there until the last of them lets go.

use std::collections::BTreeSet;
use std::net::IpAddr;

use foldhash::HashMap;

use super::base::{Edits, KeyKind, ReadBack, SetName, frontend_key, parse_backend};
use super::warming::WarmingNote;
use super::{affinity, defence, frontends, guard, masquerade};
use crate::model::{Backend, Family, FrontendKey, Protocol};
use crate::wire::address;
use crate::wire::nft::Key;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SharedAddress {
    Hairpin(IpAddr),
    StickyBackend(IpAddr),
    TcpBackend(Backend),
    HealthCheckPort(u16),
    /// The first address of the source.
    HeavySource(IpAddr),
    Relay(IpAddr),
    CrowdedBackend(FrontendKey),
    Warming(WarmingNote),
    /// Sorts last, since it has the address's other ports refused, and so must follow the frontends.
    ClusterIp(IpAddr),
}

impl SharedAddress {
    fn element(self) -> (SetName, Key) {
        match self {
            Self::ClusterIp(it) => (frontends::cluster_ips(Family::of(it)), it.into()),
            Self::Hairpin(it) => (
                masquerade::hairpins(Family::of(it)),
                Key::from(it).address(it),
            ),
            Self::StickyBackend(it) => (affinity::sticky_backends(Family::of(it)), it.into()),
            Self::HeavySource(it) => (defence::heavy_sources(Family::of(it)), it.into()),
            Self::Warming(it) => (WarmingNote::set(Family::of(it.address)), it.key()),
            Self::Relay(it) => (defence::relays(Family::of(it)), it.into()),
            Self::CrowdedBackend(it) => (defence::crowded_backends(it.family()), frontend_key(&it)),
            Self::HealthCheckPort(it) => (
                masquerade::HEALTH_CHECK_PORTS.into(),
                Key::default().protocol(Protocol::Tcp).port(it),
            ),
            Self::TcpBackend(it) => (
                guard::tcp_backends(Family::of(it.address)),
                Key::from(it.address).port(it.port),
            ),
        }
    }
}

/// How many Services need each.
#[derive(Debug, Default)]
pub struct SharedAddresses(HashMap<SharedAddress, u32>);

impl SharedAddresses {
    /// The caller becomes the one user of all that it returns.
    pub fn read_back(found: &mut ReadBack) -> (Self, BTreeSet<SharedAddress>) {
        let mut held = BTreeSet::new();
        let mut read = |set: &str, parse: fn(&[u8]) -> Option<SharedAddress>| {
            found.each(set, |_, element| {
                let key = element.key();
                held.insert(parse(key).filter(|it| it.element().1.bytes() == key)?);
                Some(())
            });
        };
        for family in Family::ALL {
            read(&frontends::cluster_ips(family), |key| {
                address(key).map(SharedAddress::ClusterIp)
            });
            read(&masquerade::hairpins(family), |key| {
                address(&key[..key.len() / 2]).map(SharedAddress::Hairpin)
            });
            read(&affinity::sticky_backends(family), |key| {
                address(key).map(SharedAddress::StickyBackend)
            });
            read(&defence::heavy_sources(family), |key| {
                address(key).map(SharedAddress::HeavySource)
            });
            read(&WarmingNote::set(family), |key| {
                WarmingNote::parse(key).map(SharedAddress::Warming)
            });
            read(&defence::relays(family), |key| {
                address(key).map(SharedAddress::Relay)
            });
            read(&defence::crowded_backends(family), |key| {
                let mut kinds = Family::ALL.into_iter().flat_map(KeyKind::declared);
                kinds
                    .find_map(|kind| kind.parse(key))
                    .map(SharedAddress::CrowdedBackend)
            });
            read(&guard::tcp_backends(family), |key| {
                parse_backend(key).map(SharedAddress::TcpBackend)
            });
        }
        read(masquerade::HEALTH_CHECK_PORTS, |key| {
            let port = u16::from_be_bytes(*key.get(4..)?.first_chunk()?);
            Some(SharedAddress::HealthCheckPort(port))
        });
        (Self(held.iter().map(|&it| (it, 1)).collect()), held)
    }

    pub fn acquire(&mut self, address: SharedAddress, edits: &mut Edits) {
        let users = self.0.entry(address).or_default();
        *users += 1;
        if *users == 1 {
            let (set, key) = address.element();
            edits.add(&set).key(&key);
        }
    }

    pub fn release(&mut self, address: SharedAddress, edits: &mut Edits) {
        let users = self.0.entry(address).or_insert(1);
        *users -= 1;
        if *users == 0 {
            self.0.remove(&address);
            let (set, key) = address.element();
            edits.delete(&set, &key);
        }
    }
}
