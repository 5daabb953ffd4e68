//! Keeps the nftables hook on the links for which the early drop asks for it.

use std::collections::BTreeMap;

use super::Kernel;
use super::early::EarlyDrop;
use crate::table::{EarlyHook, Found, TABLES};
use crate::wire::nft::Table;

#[derive(Debug, Default)]
pub struct IngressHooks(BTreeMap<Table, EarlyHook>);

impl IngressHooks {
    pub fn found_in(found: &Found) -> Self {
        let tables = TABLES.into_iter().zip(&found.tables);
        let hooks =
            tables.filter_map(|(table, dump)| Some((table, EarlyHook::found_in(dump.as_ref()?))));
        Self(hooks.collect())
    }

    /// A refusal is never remembered here: the early drop asks again when it wants to.
    pub fn settle(
        &mut self,
        table: Table,
        kernel: &mut Kernel,
        early: &mut EarlyDrop,
    ) -> anyhow::Result<()> {
        let wanted = EarlyHook::on(early.settle()?);
        let held = self.0.entry(table).or_default();
        if *held != wanted {
            match kernel.commit(held.change_to(&wanted, table)) {
                Ok(()) => *held = wanted,
                // Another program has deleted it.
                Err(refusal) if refusal.errno == libc::ENOENT => *held = EarlyHook::Absent,
                Err(refusal) => early.hook_refused(&refusal.message),
            }
        }
        early.hooked(held.links());
        Ok(())
    }
}
