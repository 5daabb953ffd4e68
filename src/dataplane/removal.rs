//! Deletes tables in bounded transactions. Deleting one whole would make an event for each of its
//! rules, chains, sets and counters, and the kernel would hold all of those at once.

use std::io;

use super::support::{connect, with_remedy};
use super::{early, wait_for_grace_period};
use crate::netlink::nft::Nftables;
use crate::table::{self, format1};
use crate::wire::nft::{Batch, Table};

/// At about 100 bytes for each, this many deletions fit the default socket buffer.
const DELETIONS: usize = 1024;

/// Removes every table that any release has made for its rules.
pub fn remove_all_tables() -> anyhow::Result<()> {
    let tables = [&table::TABLES[..], &format1::TABLES, &early::TABLES].concat();
    remove(&mut connect()?, &tables).map_err(|error| with_remedy(&error, error.raw_os_error()))
}

/// A table that is absent is no error.
pub(super) fn remove(nft: &mut Nftables, tables: &[Table]) -> io::Result<()> {
    // Were a chain emptied while packets still enter it, they would be refused for want of a
    // backend, or pass for want of a guard. So the base chains go first, a table at a time.
    for &table in tables {
        let chains = nft.chains(table)?.into_iter();
        let hooked = Vec::from_iter(chains.filter(|chain| chain.drops.is_some()));
        // A packet that has just been translated may still need masquerading.
        let (last, first): (Vec<_>, Vec<_>) = hooked
            .iter()
            .partition(|it| it.name.ends_with("postrouting"));
        for chains in [first, last].into_iter().filter(|it| !it.is_empty()) {
            in_steps(nft, chains, |batch, chain| {
                batch.flush_chain(table, &chain.name)
            })?;
            wait_for_grace_period();
        }
    }
    for &table in tables {
        if nft.has_table(table)? {
            take_apart(nft, table)?;
        }
    }
    Ok(())
}

fn take_apart(nft: &mut Nftables, table: Table) -> io::Result<()> {
    let (chains, mut rules) = (nft.chains(table)?, Vec::new());
    // A dump of rules is quadratic in its length, so each chain has its own.
    for chain in &chains {
        rules.extend(nft.rules(table, Some(&chain.name))?);
    }
    in_steps(nft, rules, |batch, rule| {
        batch.delete_rule(table, &rule.chain, rule.handle)
    })?;
    // A set goes with a single event, however many elements it has.
    let sets = nft.sets(table)?;
    in_steps(nft, sets, |batch, set| batch.delete_set(table, &set))?;
    in_steps(nft, chains, |batch, chain| {
        batch.delete_chain(table, &chain.name)
    })?;
    let counters = nft.counters(table)?;
    in_steps(nft, counters, |batch, counter| {
        batch.delete_counter(table, &counter.name)
    })?;
    in_steps(nft, vec![table], Batch::delete_table)
}

fn in_steps<T>(nft: &mut Nftables, items: Vec<T>, edit: impl Fn(&mut Batch, T)) -> io::Result<()> {
    let mut items = items.into_iter();
    while items.len() > 0 {
        let mut batch = Batch::default();
        items
            .by_ref()
            .take(DELETIONS)
            .for_each(|item| edit(&mut batch, item));
        nft.commit(batch).map_err(|error| error.cause)?;
    }
    Ok(())
}
