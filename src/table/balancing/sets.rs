//! The maps that hold pools.

use crate::model::Family;
use crate::table::base::register::REGISTER;
use crate::table::base::{Declaration, SetName, backend_fields, per_family};
use crate::wire::nft::{Field, SetKind};

/// A pool to its id, with its width in the extra bits.
pub const WIDTHS: &str = "widths";
/// A pool that has a slot table to its id, with the table's kind in the extra bits.
pub const SLOT_TABLES: &str = "slot-tables";

/// `pool . protocol . slot` to a backend. N backends fill slots 0 to N-1.
pub fn backends(family: Family) -> SetName {
    per_family("backends", family)
}

/// The same, for the slot table that weights and hashing give a pool.
pub fn table_slots(family: Family) -> SetName {
    per_family("table-slots", family)
}

pub fn declarations() -> Vec<Declaration> {
    // `nft` loads a DNAT to a port only if the rule reads the protocol.
    const SLOT: &[Field] = &[
        Field::Priority,
        Field::Protocol,
        Field::Random { modulus: 1 },
    ];
    let by_pool = |name| Declaration::new(name, REGISTER, SetKind::Map(REGISTER));
    let mut sets = vec![by_pool(WIDTHS), by_pool(SLOT_TABLES)];
    for family in Family::ALL {
        let by_slot = |name| Declaration::new(name, SLOT, SetKind::Map(backend_fields(family)));
        sets.extend([by_slot(backends(family)), by_slot(table_slots(family))]);
    }
    sets
}
