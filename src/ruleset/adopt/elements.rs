//! Reads frontends, and all that they lead to, from the dump.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::Adoption;
use crate::model::{Backend, Family, Protocol};
use crate::policy::{FrontendKey, MOST_BACKENDS};
use crate::ruleset::counts::service_named;
use crate::ruleset::layout::scratch::{self, ID_BITS, TAG};
use crate::ruleset::layout::{Column, KeyKind, Lane, timeout_chain};
use crate::ruleset::state::frontends::{Entry, Pinnable};
use crate::ruleset::state::pools::{Pool, SHAPE_MAPS};
use crate::ruleset::state::services::SharedAddress;
use crate::ruleset::{Counter, Ruleset, Set};
use crate::wire::address;

fn backend(bytes: &[u8]) -> Option<Backend> {
    let (head, &[high, low, 0, 0]) = bytes.split_last_chunk()? else {
        return None;
    };
    Some(Backend {
        address: address(head)?,
        port: u16::from_be_bytes([high, low]),
    })
}

impl Adoption {
    pub(super) fn accounts(&mut self) {
        for counter in Counter::ALL {
            self.each(Set::Counter(counter), |this, element| {
                let id = this.id(element.key())?;
                let service = Arc::new(element.counted().and(service_named(&element.comment()?))?);
                let known = this.ruleset.services.get(&service).map(|it| it.account);
                let is_its_own =
                    known.map_or_else(|| this.ruleset.accounts.insert(id), |known| known == id);
                let state = is_its_own.then(|| this.ruleset.service(&service))?;
                (state.account, state.counters[counter as usize]) = (id, true);
                Some(())
            });
        }
    }

    pub(super) fn addresses(&mut self) {
        type Parser = fn(&[u8]) -> Option<SharedAddress>;
        let of_family = |family| -> [(Set, Parser); 4] {
            [
                (Set::ClusterIps(family), |key| {
                    address(key).map(SharedAddress::ClusterIp)
                }),
                (Set::Hairpins(family), |key| {
                    address(&key[..key.len() / 2]).map(SharedAddress::Hairpin)
                }),
                (Set::StickyBackends(family), |key| {
                    address(key).map(SharedAddress::StickyBackend)
                }),
                (Set::TcpBackends(family), |key| {
                    backend(key).map(SharedAddress::TcpBackend)
                }),
            ]
        };
        let mut sets = Family::ALL.map(of_family).concat();
        sets.push((Set::HealthCheckPorts, |key| {
            let port = u16::from_be_bytes(*key.get(4..)?.first_chunk()?);
            Some(SharedAddress::HealthCheckPort(port))
        }));
        let nobody = Ruleset::nobody();
        for (set, parse) in sets {
            self.each(set, |this, element| {
                let found =
                    parse(element.key()).filter(|it| it.element().1.bytes() == element.key())?;
                this.ruleset.addresses.insert(found, 1);
                this.ruleset.service(&nobody).addresses.insert(found);
                Some(())
            });
        }
    }

    pub(super) fn pools(&mut self) {
        for (family, index) in Family::ALL.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
            self.each(
                [Set::Backends, Set::TableSlots][index](family),
                |this, element| {
                    let (id, [protocol, 0, 0, 0, slot @ ..]) = element.key().split_at_checked(4)?
                    else {
                        return None;
                    };
                    let (id, protocol) = (this.id(id)?, Protocol::from_number(*protocol)?);
                    let slot = scratch::parse(slot)
                        .map(|it| it as usize)
                        .filter(|&it| it < MOST_BACKENDS)?;
                    let backend = backend(element.value())?;
                    if this.ruleset.pools.get(&id).is_none() {
                        this.ruleset
                            .pools
                            .insert_idle(id, Pool::new(family, protocol), 1);
                    }
                    let pool = this
                        .ruleset
                        .pools
                        .get_mut(&id)
                        .filter(|it| (it.family, it.protocol) == (family, protocol))?;
                    let slots = &mut pool.slots[index];
                    slots.resize(slots.len().max(slot + 1), None);
                    slots[slot] = Some(backend);
                    Some(())
                },
            );
        }
        for (index, map) in SHAPE_MAPS.into_iter().enumerate() {
            self.each(map, |this, element| {
                let id = this.id(element.key())?;
                let value = scratch::parse(element.value()).filter(|it| it & ID_BITS == id)?;
                this.ruleset.pools.get_mut(&id)?.shape[index] = Some(value);
                Some(())
            });
        }
    }

    pub(super) fn timeouts(&mut self) {
        self.each(Set::Timeouts, |this, element| {
            let timeout = scratch::parse(element.key()).filter(|it| it & TAG == TAG)?;
            let chain = timeout_chain(this.ruleset.options, timeout & !TAG);
            let found = this
                .dump
                .chains
                .get(&element.target().filter(|target| *target == chain.name)?)?;
            found.holds(&chain.rules).then(|| {
                this.dump.chains.remove(chain.name.as_str());
                this.ruleset.timeouts.insert_idle(timeout, 1, 1);
            })
        });
    }

    pub(super) fn frontends(&mut self) {
        let mut pinnable: HashMap<(FrontendKey, Lane), Vec<(u32, Backend)>> = HashMap::default();
        for kind in Family::ALL.into_iter().flat_map(KeyKind::both) {
            self.each(Set::Frontends(kind), |this, element| {
                this.entry(kind.parse(element.key())?).served = true;
                Some(())
            });
            for column in Column::ALL {
                self.each(Set::Column(kind, column), |this, element| {
                    let value = scratch::parse(element.value()).filter(|it| it & TAG == TAG)?;
                    let is_dangling = column == Column::StickyTimeout
                        && this.ruleset.timeouts.get(&value).is_none();
                    this.entry(kind.parse(element.key()).filter(|_| !is_dangling)?)
                        .columns[column] = value;
                    if ![Column::StickyPort, Column::StickyTimeout].contains(&column) {
                        this.reserve(value);
                    }
                    Some(())
                });
            }
            for lane in Lane::BOTH {
                self.each(Set::Pinnable(kind, lane), |_, element| {
                    let (frontend, &id) = element.key().split_last_chunk()?;
                    let found = (u32::from_ne_bytes(id), backend(element.value())?);
                    pinnable
                        .entry((kind.parse(frontend)?, lane))
                        .or_default()
                        .push(found);
                    Some(())
                });
            }
        }
        let mut distinct: HashSet<Pinnable> = HashSet::default();
        for ((frontend, lane), mut found) in pinnable {
            found.sort_unstable();
            found.dedup();
            let shared = distinct
                .get(&found[..])
                .cloned()
                .unwrap_or_else(|| found.into());
            distinct.insert(shared.clone());
            self.entry(frontend).pinnable[lane as usize] = Some(shared);
        }
        let nobody = Ruleset::nobody();
        self.ruleset
            .frontends
            .values_mut()
            .for_each(|entry| entry.claim = Some((nobody.clone(), 0)));
        self.ruleset.service(&nobody).frontends = self.ruleset.frontends.keys().copied().collect();
    }

    fn entry(&mut self, frontend: FrontendKey) -> &mut Entry {
        self.ruleset.frontends.entry(frontend).or_default()
    }
}
