//! The maps that hold pools.

use crate::table::base::register::REGISTER;
use crate::table::base::{Declaration, PoolKind, SetName};
use crate::wire::nft::{Field, SetKind};

/// A pool to its id, with its width in the extra bits.
pub const WIDTHS: &str = "widths";
/// A pool that has a slot table to its id, with the table's kind in the extra bits.
pub const SLOT_TABLES: &str = "slot-tables";
/// A pool that lacks some ejected backends to the one that has them all.
pub const WHOLE_POOLS: &str = "whole-pools";

/// `pool . protocol . slot` to a backend. N backends fill slots 0 to N-1.
pub fn backends(kind: PoolKind) -> SetName {
    kind.name("backends")
}

/// The same, for the slot table that weights and hashing give a pool.
pub fn table_slots(kind: PoolKind) -> SetName {
    kind.name("table-slots")
}

/// The same, for the turns of a round. The kernel walks the map for each rule that is added, so
/// this one is kept apart from the large ones.
pub fn turns(kind: PoolKind) -> SetName {
    kind.name("turns")
}

/// A round-robin pool to the chain that counts its turns.
pub fn rounds(kind: PoolKind) -> SetName {
    kind.name("rounds")
}

pub fn declarations() -> Vec<Declaration> {
    // `nft` loads a DNAT to a port only if the rule reads the protocol.
    const SLOT: &[Field] = &[
        Field::Priority,
        Field::Protocol,
        Field::Random { modulus: 1 },
    ];
    let by_pool = |name| Declaration::new(name, REGISTER, SetKind::Map(REGISTER));
    let mut sets = Vec::from([WIDTHS, SLOT_TABLES, WHOLE_POOLS].map(by_pool));
    for kind in PoolKind::all() {
        let by_slot = |name| Declaration::new(name, SLOT, SetKind::Map(kind.fields()));
        sets.extend([backends(kind), table_slots(kind), turns(kind)].map(by_slot));
        sets.push(Declaration::new(
            rounds(kind),
            REGISTER,
            SetKind::VerdictMap,
        ));
    }
    sets
}
