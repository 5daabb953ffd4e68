//! A draw that gives all packets of one connection the same backend, though none leaves a trace.
//! SYN cookies need that, and its chains are there only while they do.

use compact_str::CompactString;

use super::rules::{
    HAS_TABLE, PICK_BITS, WIDEST_EXACT, WIDTH_BITS, draw_in, flow_fields, pick_bits, pick_chain,
    unless_leased, width_bits, widths,
};
use super::sets::backends;
use crate::model::{Family, Pick};
use crate::plan::HASH_SEED;
use crate::table::base::register::{ID, Register};
use crate::table::base::{KeyKind, Layout, PoolKind, per_family};
use crate::wire::nft::{Field, Rule};

/// Reads the frontend's route, and sends the packet on by a steady draw.
pub fn steady_chain(kind: KeyKind) -> CompactString {
    kind.name("routed-steadily")
}

/// As [`balance`](super::balance).
pub fn balance_steadily(family: Family) -> Vec<Rule> {
    draw_in(
        &per_family("steady-pool", family),
        PoolKind::with_ports(family),
    )
}

impl Layout<'_> {
    pub fn steady_balancing(&mut self, family: Family) {
        let kind = PoolKind::with_ports(family);
        // Weights are in the table's slots, and hold whatever picks one.
        let hashes_source = Rule::new().flags_are(PICK_BITS, pick_bits(Pick::SourceHash));
        let pick = vec![
            hashes_source.goto(&pick_chain(Pick::SourceHash, kind)),
            Rule::new().goto(&pick_chain(Pick::FlowHash, kind)),
        ];
        let table = self.slot_table("steady-", kind, pick);
        let mut rules = vec![unless_leased(), Rule::new().has(HAS_TABLE).jump(&table)];
        for width in widths() {
            // The lower half of the slots is always filled.
            let moduli = match width <= WIDEST_EXACT {
                true => vec![width],
                false => vec![width, width, width / 2],
            };
            rules.extend((1..).zip(moduli).map(|(draw, modulus)| {
                let slot = Field::Hash {
                    of: flow_fields(family),
                    seed: HASH_SEED.wrapping_add(draw),
                    modulus: modulus as u32,
                    offset: 0,
                };
                Rule::new()
                    .flags_are(WIDTH_BITS, width_bits(width, false))
                    .family(family)
                    .dnat_from(family, &[ID, Field::Protocol, slot], &backends(kind))
            }));
        }
        self.chain(per_family("steady-pool", family), rules);
    }
}
