//! Fills the table of a hashed Service.
//!
//! Each backend asks for slots in an order that follows from its address alone, at a pace that
//! follows its weight, and a slot goes to the first that asks. So a backend that leaves frees its
//! own slots and disturbs no others. Chance alone would leave the load uneven, so each backend's
//! count is also held close to its share, and only that moves a few other slots.
//!
//! Nodes of different releases must agree, so nothing here may change the result.

use crate::model::scramble;

/// How far a backend's count of slots may stray from its share: one part in this many.
const SLACK: u64 = 25;
/// Under unequal weights, it may also stray by no more than this part of the whole table.
const WEIGHTED_SLACK: u64 = 160;

struct Bidder {
    index: u32,
    state: u64,
    weight: u64,
    /// Grows by `weight` in each round, and pays for requests.
    credit: u64,
    held: u64,
    least: u64,
    most: u64,
}

/// Gives each slot the index of its backend. `backends` holds a key and a weight above zero for
/// each, and is neither empty nor longer than `length`, which is a power of two.
pub fn fill(backends: &[(u64, u64)], length: usize) -> Vec<u32> {
    let mut bidders = bidders(backends, length as u64);
    let mut slots = vec![u32::MAX; length];
    // The slots that are not owed to a backend below its least count.
    let mut spare = length as u64 - bidders.iter().map(|it| it.least).sum::<u64>();
    let shift = u64::BITS - length.ilog2();
    while !bidders.is_empty() {
        let price = bidders.iter().map(|it| it.weight).sum::<u64>() / bidders.len() as u64;
        let wants_more = |it: &Bidder, spare| it.held < if spare > 0 { it.most } else { it.least };
        bidders.retain_mut(|bidder| {
            bidder.credit += bidder.weight;
            while bidder.credit >= price && wants_more(bidder, spare) {
                bidder.credit -= price;
                bidder.state = bidder.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
                let slot = &mut slots[(scramble(bidder.state) >> shift) as usize];
                if *slot == u32::MAX {
                    *slot = bidder.index;
                    spare -= u64::from(bidder.held >= bidder.least);
                    bidder.held += 1;
                }
            }
            wants_more(bidder, spare)
        });
    }
    slots
}

/// The least counts add up to no more than `length`, and the greatest to no less.
fn bidders(backends: &[(u64, u64)], length: u64) -> Vec<Bidder> {
    let total: u128 = backends.iter().map(|&(_, weight)| u128::from(weight)).sum();
    let share = |weight: u64, of: u64| (u128::from(weight) * u128::from(of) / total) as u64;
    // However light a backend is, it gets a slot. These are set aside before the rest is shared.
    let count = backends.len() as u64;
    let any_starved = backends.iter().any(|it| share(it.1, length) == 0);
    let equal = backends.iter().all(|it| it.1 == backends[0].1);
    let widest = if equal {
        length
    } else {
        length / WEIGHTED_SLACK
    };
    let bidder = |(index, &(key, weight)): (u32, &(u64, u64))| {
        let fair = share(weight, length);
        let slack = (fair / SLACK).min(widest);
        let least = if any_starved {
            (fair - slack).clamp(1, 1 + share(weight, length - count))
        } else {
            fair - slack
        };
        Bidder {
            index,
            state: key,
            weight,
            credit: 0,
            held: 0,
            least,
            most: fair + slack.max(1),
        }
    };
    (0..).zip(backends).map(bidder).collect()
}
