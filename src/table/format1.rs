//! What is carried over from the tables of format 1.

use super::accounts::service_named;
use super::{Counter, InheritedPin, PinLookup};
use crate::model::ObjectId;
use crate::wire::address;
use crate::wire::nft::{SetDump, Table, TableFamily};

pub const SERVICE_TABLES: [Table; 2] = [
    Table {
        family: TableFamily::Ip,
        name: "kube-sluice",
    },
    Table {
        family: TableFamily::Ip6,
        name: "kube-sluice",
    },
];
pub const GUARD_TABLE: Table = Table {
    family: TableFamily::Inet,
    name: "kube-sluice-guard",
};
/// In the order of removal: a frontend must not outlive its guard.
pub const TABLES: [Table; 3] = [SERVICE_TABLES[0], SERVICE_TABLES[1], GUARD_TABLE];
pub const PINS: &str = "pins";

/// A named counter is `denied/NAMESPACE/NAME` or `audited/NAMESPACE/NAME`.
pub fn parse_counter(name: &str) -> Option<(Counter, ObjectId)> {
    let (prefix, service) = name.split_once('/')?;
    let counter = Counter::OF_GUARDS
        .into_iter()
        .find(|it| it.name() == prefix)?;
    Some((counter, service_named(service)?))
}

/// A pin's key is `client . endpoint id`.
pub fn read_pins(set: &SetDump) -> impl Iterator<Item = (PinLookup, InheritedPin)> {
    set.elements().filter_map(|element| {
        let (client, &id) = element.key().split_last_chunk()?;
        let pin = InheritedPin::Expiring {
            client: address(client)?,
            left: element.expires_in()?,
        };
        Some((PinLookup::Format1(u32::from_ne_bytes(id)), pin))
    })
}
