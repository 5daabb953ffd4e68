//! The chains that send a connection to a backend of the pool whose route is in the register.

use compact_str::{CompactString, format_compact};

use super::sets::{SLOT_TABLES, WHOLE_POOLS, WIDTHS, backends, rounds, table_slots, turns};
use crate::model::{Family, Pick};
use crate::plan::{HASH_SEED, MOST_BACKENDS, SlotTable};
use crate::table::base::register::{ID, ID_BITS, Id, Register, extra};
use crate::table::base::{Chain, Feature, Layout, PoolKind, source_fields, twice};
use crate::table::leases::POOL_LEASES;
use crate::wire::nft::{Field, Rule, Verdict};

/// Over half of a width's slots are filled, so all the draws miss less than once in 2^16.
const DRAWS: usize = 16;
/// Up to this many backends, a pool's width is its size, so the first draw finds one.
pub(super) const WIDEST_EXACT: usize = 16;
/// The rules for this many widths share a chain, so that a packet is tested against few of them.
const WIDTHS_PER_CHAIN: usize = 4;

/// In a value of [`WIDTHS`]: the width's place among [`widths`], and two flags.
pub(super) const WIDTH_BITS: u32 = extra(0x1f);
/// It has a round of turns, or lacks ejected backends.
pub(super) const IS_SPECIAL: u32 = extra(0x20);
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
        Pick::Random | Pick::RoundRobin | Pick::LeastConnections => extra(0),
        Pick::SourceHash => extra(0x20),
        Pick::FlowHash => extra(0x40),
    }
}

pub(super) fn pick_chain(pick: Pick, kind: PoolKind) -> CompactString {
    let name = match pick {
        Pick::Random | Pick::RoundRobin | Pick::LeastConnections => "by-weight",
        Pick::SourceHash => "by-source",
        Pick::FlowHash => "by-flow",
    };
    kind.name(name)
}

/// These rules end without a verdict only if the pool has no backend. They leave its bare id.
pub fn balance(kind: PoolKind) -> Vec<Rule> {
    draw_in(&kind.name("pool"), kind)
}

pub(super) fn draw_in(pool_chain: &str, kind: PoolKind) -> Vec<Rule> {
    let mut rules = twice(load(WIDTHS).jump(pool_chain)).to_vec();
    // A packet that meets commits can miss every draw. A bare id has the width 1, and slot 0 is
    // always filled.
    rules.push(Rule::new().mask_priority(ID_BITS));
    rules.extend(twice(Rule::new().jump(&kind.name("draw"))));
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
        Pick::Random | Pick::RoundRobin | Pick::LeastConnections => Field::Random { modulus },
        Pick::SourceHash => hash(source_fields(family)),
        Pick::FlowHash => hash(flow_fields(family)),
    };
    [ID, Field::Protocol, slot]
}

fn load(map: &str) -> Rule {
    Rule::new().priority_from(&[ID], map)
}

/// Moves on to the whole pool, if the daemon has stopped renewing this one's ejections.
pub(super) fn unless_leased() -> Rule {
    (Rule::new().has(IS_SPECIAL))
        .not_in_set(&[ID], POOL_LEASES)
        .priority_from(&[ID], WHOLE_POOLS)
        .priority_from(&[ID], WIDTHS)
}

/// The count is state of the rule, and is atomic across CPUs. So each round has a chain.
pub(super) fn round_chain(pool: Id, kind: PoolKind, length: usize) -> Chain {
    let turn = Field::Turn {
        modulus: length as u32,
        offset: 0,
    };
    Chain {
        name: format_compact!("round-{pool:x}"),
        base: None,
        rules: vec![kind.dnat(Rule::new(), &[ID, Field::Protocol, turn], &turns(kind))],
    }
}

impl Layout<'_> {
    pub fn balancing(&mut self) {
        for kind in self.pool_kinds() {
            let picks = self.picks(kind);
            let table = self.slot_table("", kind, picks);
            let (round, uneven) = (kind.name("find-round"), kind.name("uneven"));
            self.chain(
                round.clone(),
                [Rule::new().verdict_from(&[ID], &rounds(kind))],
            );
            self.chain(
                uneven.clone(),
                [
                    unless_leased(),
                    Rule::new().has(IS_SPECIAL).jump(&round),
                    Rule::new().has(HAS_TABLE).goto(&table),
                ],
            );
            let draw = self.draw(kind);
            let mut rules = vec![Rule::new().has_any(HAS_TABLE | IS_SPECIAL).jump(&uneven)];
            rules.extend(vec![Rule::new().jump(&draw); DRAWS]);
            self.chain(kind.name("pool"), rules);
        }
    }

    /// One even draw, which returns if it finds an empty slot.
    fn draw(&mut self, kind: PoolKind) -> CompactString {
        const CHAIN_BITS: u32 = WIDTH_BITS & !extra(WIDTHS_PER_CHAIN as u32 - 1);
        let chain = kind.name("draw");
        let mut dispatch = Vec::new();
        // The kernel checks each element of a map against each rule that uses the map, when
        // either is added. So there is one such rule for a width, and it is run many times.
        let rule = |&width: &usize| {
            let key = slot(Pick::Random, kind.family, width as u32);
            let has_width = Rule::new().flags_are(WIDTH_BITS, width_bits(width, false));
            kind.dnat(has_width, &key, &backends(kind))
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
    fn picks(&mut self, kind: PoolKind) -> Vec<Rule> {
        let picks = [Pick::Random, Pick::SourceHash, Pick::FlowHash];
        let hashes = self.options.has(Feature::Hash);
        let picks = picks.into_iter().filter(|&it| hashes || it == Pick::Random);
        Vec::from_iter(picks.map(|pick| {
            let lookup = |exponent: u32| {
                let key = slot(pick, kind.family, 1 << exponent);
                let has_length = Rule::new().flags_are(EXPONENT_BITS, extra(exponent));
                kind.dnat(has_length.family(kind.family), &key, &table_slots(kind))
            };
            let chain = pick_chain(pick, kind);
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
        kind: PoolKind,
        dispatch: Vec<Rule>,
    ) -> CompactString {
        let named = |name| kind.name(&format!("{prefix}{name}"));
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
