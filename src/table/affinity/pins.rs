//! Pins that userspace writes: those taken over from elsewhere, and those whose timeout changed.
//!
//! Packets write the same map, so any such transaction may be refused. It then costs only stickiness.

use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;

use super::rules::{BY_ADDRESS, client_hash, endpoint_id};
use super::sets::PINS;
use crate::model::{Backend, FrontendKey};
use crate::plan::{Affinity, Frontend};
use crate::table::base::BUDGET;
use crate::table::base::register::{self, TAG};
use crate::wire::nft::{Batch, Key, SetDump, Table};

/// How an earlier proxy named the backend that a client was pinned to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum PinLookup {
    Format1(u32),
    /// With one of the Service port's frontends, if that is known.
    Backend(Backend, Option<FrontendKey>),
}

#[derive(Debug, Clone, Copy)]
pub enum InheritedPin {
    Expiring { client: IpAddr, left: Duration },
    Idle { client: IpAddr, idle: Duration },
}

struct Pin {
    key: Key,
    endpoint: u32,
    timeout: Duration,
    left: Duration,
}

pub type InheritedPins = HashMap<PinLookup, Vec<InheritedPin>>;

/// What a Service port is known by in its pins.
pub fn sticky_port(affinity: &Affinity) -> u32 {
    TAG | affinity.port_id()
}

/// What its timeout is known by in the register.
pub fn sticky_timeout(affinity: &Affinity) -> u32 {
    TAG | affinity.timeout_seconds | if affinity.by_address { BY_ADDRESS } else { 0 }
}

/// The pins that these frontends inherit. Of a client's several pins, the freshest counts.
pub fn inherit<'a>(
    table: Table,
    found: &InheritedPins,
    frontends: impl Iterator<Item = &'a Frontend>,
) -> Vec<Batch> {
    let mut pins: HashMap<(u32, u32), Pin> = HashMap::default();
    for (frontend, affinity) in frontends.filter_map(|it| Some((it, it.affinity?))) {
        let port = sticky_port(&affinity);
        let timeout = Duration::from_secs(affinity.timeout_seconds.into());
        for &backend in frontend
            .backends
            .iter()
            .chain(frontend.local_backends.as_deref().unwrap_or_default())
        {
            let lookups = [
                PinLookup::Format1(affinity.endpoint_id(backend)),
                PinLookup::Backend(backend, Some(frontend.key)),
                PinLookup::Backend(backend, None),
            ];
            for pin in lookups.iter().filter_map(|it| found.get(it)).flatten() {
                let (client, left) = match *pin {
                    InheritedPin::Expiring { client, left } => {
                        (client_hash(client), left.min(timeout))
                    }
                    InheritedPin::Idle { client, idle } => {
                        (client_hash(client), timeout.saturating_sub(idle))
                    }
                };
                if pins
                    .get(&(port, client))
                    .is_none_or(|known| known.left < left)
                {
                    let key = register::key(port).number(client);
                    let endpoint = endpoint_id(backend, affinity.by_address);
                    pins.insert(
                        (port, client),
                        Pin {
                            key,
                            endpoint,
                            timeout,
                            left,
                        },
                    );
                }
            }
        }
    }
    let pins = Vec::from_iter(pins.into_values());
    pins.chunks(BUDGET)
        .map(|pins| additions(table, pins))
        .collect()
}

/// Writes the pins of the table's predecessor into it.
pub fn copy_pins(table: Table, found: &SetDump) -> Vec<Batch> {
    let pins = Vec::from_iter(read(found));
    pins.chunks(BUDGET)
        .map(|pins| additions(table, pins))
        .collect()
}

/// A Service port's timeout has changed. Packets renew a pin with the new one, but a client that
/// is idle would keep the old.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retiming {
    pub(super) port: u32,
    pub(super) old: Duration,
    pub(super) new: Duration,
}

impl Retiming {
    /// `found` was read at most `since` after the new timeout took effect.
    pub fn rewrite(self, table: Table, found: &SetDump, since: Duration) -> Vec<Batch> {
        let was_renewed = |pin: &Pin| pin.left <= self.new && pin.left + since >= self.new;
        let of_port = |pin: &Pin| pin.key.bytes().starts_with(&self.port.to_ne_bytes());
        let mut pins = Vec::from_iter(read(found).filter(|pin| of_port(pin) && !was_renewed(pin)));
        let rewrite = |pins: &mut [Pin]| {
            // Adding a pin first makes its deletion safe, should it have expired since.
            let (mut batch, mut deletions) = (additions(table, pins), Batch::default());
            for pin in pins.iter_mut() {
                deletions.deletions(table, PINS).key(&pin.key);
                let idle = self.old.saturating_sub(pin.left);
                (pin.timeout, pin.left) = (self.new, self.new.saturating_sub(idle));
            }
            batch.append(deletions);
            batch.append(additions(table, pins));
            batch
        };
        pins.chunks_mut(BUDGET / 4).map(rewrite).collect()
    }
}

/// The kernel takes an expiry of zero for a whole timeout, and counts in ticks of up to 10 ms.
const SHORTEST: Duration = Duration::from_millis(20);

fn read(found: &SetDump) -> impl Iterator<Item = Pin> {
    found.elements().filter_map(|element| {
        let left = element.expires_in()?.max(SHORTEST);
        Some(Pin {
            key: element.key().into(),
            endpoint: register::parse(element.value())?,
            timeout: left,
            left,
        })
    })
}

fn additions(table: Table, pins: &[Pin]) -> Batch {
    let mut batch = Batch::default();
    for pin in pins.iter().filter(|pin| pin.left >= SHORTEST) {
        let elements = batch.additions(table, PINS);
        elements.expiring(
            &pin.key,
            &register::key(pin.endpoint),
            pin.timeout,
            pin.left,
        );
    }
    batch
}
