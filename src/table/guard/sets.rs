//! The guards' maps, and the values in them.

use compact_str::format_compact;

use crate::firewall::PREFIX_LENGTHS;
use crate::model::Family;
use crate::table::base::register::{REGISTER, extra, flag};
use crate::table::base::{Declaration, SetName, per_family};
use crate::wire::nft::{Field, SetKind};

/// A filter's verdict or chain for the sources that none of its prefixes holds.
pub const DEFAULTS: &str = "filter-defaults";
/// A guard chain's id to that chain.
pub const CHAINS: &str = "fences";

/// Beside a filter's verdict or chain: it holds only for a client that comes from outside.
pub const OUTSIDERS_ONLY: u32 = extra(2);

/// `source prefix . filter` to a verdict or a chain, for the prefixes of this length.
pub fn prefixes(family: Family, length: u8) -> SetName {
    format_compact!("{}-{length}", per_family("prefixes", family))
}

/// `address . port` for each TCP backend, if stray segments are dropped.
pub fn tcp_backends(family: Family) -> SetName {
    per_family("tcp-backends", family)
}

pub fn declarations() -> Vec<Declaration> {
    let mut sets = vec![
        Declaration::new(DEFAULTS, REGISTER, SetKind::Map(REGISTER)),
        Declaration::new(CHAINS, REGISTER, SetKind::VerdictMap),
    ];
    for family in Family::ALL {
        let source = Field::Source(family);
        sets.extend(PREFIX_LENGTHS[family as usize].iter().map(|&length| {
            Declaration::new(
                prefixes(family, length),
                &[source, Field::Priority],
                SetKind::Map(REGISTER),
            )
        }));
        sets.push(Declaration::new(
            tcp_backends(family),
            &[source, Field::SourcePort],
            SetKind::Plain,
        ));
    }
    sets
}

/// The extra bits of a filter's id: the flag that tells it from an open route, and one bit for each
/// length of prefix that it has, so that a packet is looked up under no other.
pub fn filter_bits(family: Family, lengths: impl Iterator<Item = u8>) -> u32 {
    lengths.fold(flag::GUARDED, |bits, it| bits | length_bit(family, it))
}

/// There are more lengths than bits, so some share one.
pub fn length_bit(family: Family, length: u8) -> u32 {
    const BITS: usize = 6;
    let lengths = PREFIX_LENGTHS[family as usize];
    let longer = lengths.iter().filter(|&&it| it > length).count();
    flag::GUARDED << (1 + (longer * BITS).div_ceil(lengths.len()).min(BITS - 1))
}
