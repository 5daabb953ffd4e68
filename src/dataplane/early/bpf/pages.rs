//! Lays a set of addresses out as a search tree of pages.
//!
//! One system call writes a page of up to 32 ranges, where a longest-prefix map takes a call and
//! two allocations for each prefix. A lookup in 500,000 IPv4 ranges visits four pages.

use std::net::IpAddr;

use super::layout::{PAGE_BYTES, Page};
use crate::model::{AddressSet, Family};

/// Gives `write` each page with its number. The root is 0, and comes last.
pub fn lay_out<E>(
    set: &AddressSet,
    mut write: impl FnMut(u32, &Page) -> Result<(), E>,
) -> Result<(), E> {
    let family = set.family();
    // The first stretch begins at zero, whether it is inside the set or not.
    let mut entries = Vec::with_capacity(1 + 2 * set.len());
    entries.push(0);
    let starts_inside = set
        .bounds()
        .next()
        .is_some_and(|(first, _)| first.is_unspecified());
    for (first, past_last) in set.bounds() {
        entries.extend(Some(number(first)).filter(|&it| it != 0));
        entries.extend(past_last.map(number));
    }
    let (mut next_number, mut next_child) = (1, 0);
    loop {
        let (level_start, mut firsts) = (next_number, Vec::new());
        for chunk in entries.chunks(PAGE_BYTES / width(family)) {
            // A full page has an even number of entries, so every leaf starts as the first does.
            let page = Page {
                first_child: next_child,
                last_entry: chunk.len() as u16 - 1,
                starts_inside: starts_inside.into(),
                entries: encode(family, chunk),
            };
            if chunk.len() == entries.len() {
                return write(0, &page);
            }
            write(next_number, &page)?;
            firsts.push(chunk[0]);
            next_number += 1;
            if next_child != 0 {
                next_child += chunk.len() as u32;
            }
        }
        (entries, next_child) = (firsts, level_start);
    }
}

fn width(family: Family) -> usize {
    match family {
        Family::V4 => 4,
        Family::V6 => 16,
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn encode(family: Family, entries: &[u128]) -> [u8; PAGE_BYTES] {
    let mut bytes = [0; PAGE_BYTES];
    let padded = entries.iter().chain(entries.last().into_iter().cycle());
    for (slot, &entry) in bytes.chunks_exact_mut(width(family)).zip(padded) {
        match family {
            Family::V4 => slot.copy_from_slice(&(entry as u32).to_ne_bytes()),
            Family::V6 => {
                slot[..8].copy_from_slice(&((entry >> 64) as u64).to_ne_bytes());
                slot[8..].copy_from_slice(&(entry as u64).to_ne_bytes());
            }
        }
    }
    bytes
}
