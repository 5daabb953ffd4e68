//! The chains that send a connection to a backend of the pool whose route is in the register.

use compact_str::{CompactString, format_compact};

use super::sets::{SLOT_TABLES, WIDTHS, backends, table_slots};
use crate::model::{Family, Pick};
use crate::plan::{HASH_SEED, MOST_BACKENDS, SlotTable};
use crate::table::base::register::{ID, ID_BITS, Register, extra};
use crate::table::base::{Feature, Layout, per_family, source_fields, twice};
use crate::wire::nft::{Field, Rule, Verdict};

/// Over half of a width's slots are filled, so all the draws miss less than once in 2^16.
const DRAWS: usize = 16;
/// Up to this many backends, a pool's width is its size, so the first draw finds one.
pub(super) const WIDEST_EXACT: usize = 16;
/// The rules for this many widths share a chain, so that a packet is tested against few of them.
const WIDTHS_PER_CHAIN: usize = 4;

/// In a value of [`WIDTHS`]: the width's place among [`widths`], and a flag.
pub(super) const WIDTH_BITS: u32 = extra(0x1f);
pub(super) const HAS_TABLE: u32 = extra(0x40);
/// In a value of [`SLOT_TABLES`].
pub(super) const PICK_BITS: u32 = extra(0x60);
const EXPONENT_BITS: u32 = extra(0x1f);

/// The numbers below which a slot can be drawn, in ascending order.
pub(super) fn widths() -> impl Iterator<Item = usize> {
    let powers = (WIDEST_EXACT.ilog2() + 1..=MOST_BACKENDS.ilog2()).map(|it| 1 << it);
    (1..=WIDEST_EXACT).chain(powers)
}

/// A pool's extra bits in [`WIDTHS`].
pub fn width_bits(backends: usize, has_table: bool) -> u32 {
    let place = widths().take_while(|&width| width < backends).count();
    extra(place as u32) | if has_table { HAS_TABLE } else { 0 }
}

/// A pool's extra bits in [`SLOT_TABLES`].
pub fn table_bits(table: &SlotTable) -> u32 {
    pick_bits(table.pick) | extra(table.slots.len().ilog2())
}

pub(super) fn pick_bits(pick: Pick) -> u32 {
    match pick {
        Pick::Random => extra(0),
        Pick::SourceHash => extra(0x20),
        Pick::FlowHash => extra(0x40),
    }
}

pub(super) fn pick_chain(pick: Pick, family: Family) -> CompactString {
    let name = match pick {
        Pick::Random => "by-weight",
        Pick::SourceHash => "by-source",
        Pick::FlowHash => "by-flow",
    };
    per_family(name, family)
}

/// These rules end without a verdict only if the pool has no backend. They leave its bare id.
pub fn balance(family: Family) -> Vec<Rule> {
    draw_in(&per_family("pool", family), family)
}

pub(super) fn draw_in(pool_chain: &str, family: Family) -> Vec<Rule> {
    let mut rules = twice(load(WIDTHS).jump(pool_chain)).to_vec();
    // A packet that meets commits can miss every draw. A bare id has the width 1, and slot 0 is
    // always filled.
    rules.push(Rule::new().mask_priority(ID_BITS));
    rules.extend(twice(Rule::new().jump(&per_family("draw", family))));
    rules
}

/// `nft` 1.0.6 has too few registers for two whole IPv6 addresses.
pub(super) fn flow_fields(family: Family) -> &'static [Field] {
    use Field::{DestinationPort, DestinationTail, Protocol, Source, SourcePort};
    match family {
        Family::V4 => &[
            Source(Family::V4),
            DestinationTail(Family::V4),
            Protocol,
            SourcePort,
            DestinationPort,
        ],
        Family::V6 => &[
            Source(Family::V6),
            DestinationTail(Family::V6),
            Protocol,
            SourcePort,
            DestinationPort,
        ],
    }
}

fn slot(pick: Pick, family: Family, modulus: u32) -> [Field; 3] {
    let hash = |of| Field::Hash {
        of,
        seed: HASH_SEED,
        modulus,
        offset: 0,
    };
    let slot = match pick {
        Pick::Random => Field::Random { modulus },
        Pick::SourceHash => hash(source_fields(family)),
        Pick::FlowHash => hash(flow_fields(family)),
    };
    [ID, Field::Protocol, slot]
}

fn load(map: &str) -> Rule {
    Rule::new().priority_from(&[ID], map)
}

impl Layout<'_> {
    pub fn balancing(&mut self) {
        for family in self.options.families() {
            let picks = self.picks(family);
            let table = self.slot_table("", family, picks);
            let draw = self.draw(family);
            let mut rules = vec![Rule::new().has(HAS_TABLE).jump(&table)];
            rules.extend(vec![Rule::new().jump(&draw); DRAWS]);
            self.chain(per_family("pool", family), rules);
        }
    }

    /// One even draw, which returns if it finds an empty slot.
    fn draw(&mut self, family: Family) -> CompactString {
        const CHAIN_BITS: u32 = WIDTH_BITS & !extra(WIDTHS_PER_CHAIN as u32 - 1);
        let chain = per_family("draw", family);
        let mut dispatch = Vec::new();
        // The kernel checks each element of a map against each rule that uses the map, when
        // either is added. So there is one such rule for a width, and it is run many times.
        let rule = |&width: &usize| {
            let key = slot(Pick::Random, family, width as u32);
            Rule::new()
                .flags_are(WIDTH_BITS, width_bits(width, false))
                .dnat_from(family, &key, &backends(family))
        };
        for widths in Vec::from_iter(widths()).chunks(WIDTHS_PER_CHAIN) {
            let name = format_compact!("{chain}-from-{}", widths[0]);
            let is_among = Rule::new().flags_are(CHAIN_BITS, width_bits(widths[0], false));
            dispatch.push(is_among.goto(&name));
            self.chain(name, widths.iter().map(rule));
        }
        self.chain(chain.clone(), dispatch);
        chain
    }

    /// The rules that lead to the chain for a slot table's kind.
    fn picks(&mut self, family: Family) -> Vec<Rule> {
        let picks = [Pick::Random, Pick::SourceHash, Pick::FlowHash];
        let hashes = self.options.has(Feature::Hash);
        let picks = picks.into_iter().filter(|&it| hashes || it == Pick::Random);
        Vec::from_iter(picks.map(|pick| {
            let lookup = |exponent: u32| {
                let key = slot(pick, family, 1 << exponent);
                Rule::new()
                    .flags_are(EXPONENT_BITS, extra(exponent))
                    .family(family)
                    .dnat_from(family, &key, &table_slots(family))
            };
            let chain = pick_chain(pick, family);
            let exponents = 1..=MOST_BACKENDS.ilog2();
            // Hashing has large tables, and weights have small ones.
            match pick {
                Pick::Random => self.chain(chain.clone(), exponents.map(lookup)),
                _ => self.chain(chain.clone(), exponents.rev().map(lookup)),
            }
            Rule::new()
                .flags_are(PICK_BITS, pick_bits(pick))
                .goto(&chain)
        }))
    }

    /// One pick from the slot table. If that slot is empty, it returns with the width as it was.
    pub(super) fn slot_table(
        &mut self,
        prefix: &str,
        family: Family,
        dispatch: Vec<Rule>,
    ) -> CompactString {
        let named = |name| per_family(&format!("{prefix}{name}"), family);
        let pick = named("pick");
        let find = named("find-slot-table");
        let chain = named("slot-table");
        self.chain(pick.clone(), dispatch);
        self.chain(find.clone(), twice(load(SLOT_TABLES).goto(&pick)));
        let width_again = twice(load(WIDTHS).then(Verdict::Return));
        self.chain(
            chain.clone(),
            [Rule::new().jump(&find)].into_iter().chain(width_again),
        );
        chain
    }
}
