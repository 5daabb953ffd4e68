//! Short lists go to the kernel as prefixes in maps that all Services share. Long ones each need a
//! set, which the node has a budget for.

use ipnet::IpNet;

use crate::model::AddressSet;

/// By family, longest first. Each costs a lookup, so a prefix of another length is split into
/// those of the next longer one.
pub const PREFIX_LENGTHS: [&[u8]; 2] = [
    &[32, 28, 24, 20, 16, 12, 8, 4],
    &[
        128, 124, 120, 112, 64, 60, 56, 52, 48, 44, 40, 36, 32, 28, 24, 16, 8, 4,
    ],
];
const MOST_PREFIXES: usize = 1024;

/// The set as prefixes of the lengths that are looked up, unless there would be too many.
pub fn as_prefixes(set: &AddressSet) -> Option<Vec<IpNet>> {
    let lengths = PREFIX_LENGTHS[set.family() as usize];
    let pieces = set.prefixes().flat_map(|range| {
        let length = lengths.iter().rfind(|&&it| it >= range.prefix_len());
        let subnets = length.and_then(|&length| range.subnets(length).ok());
        subnets.into_iter().flatten()
    });
    let pieces = Vec::from_iter(pieces.take(MOST_PREFIXES + 1));
    (pieces.len() <= MOST_PREFIXES).then_some(pieces)
}
