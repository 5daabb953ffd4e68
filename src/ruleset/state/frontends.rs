//! The elements that are keyed by a frontend.

use std::sync::Arc;

use super::Ruleset;
use crate::model::{Backend, ObjectId};
use crate::policy::FrontendKey;
use crate::ruleset::layout::scratch::{self, ID_BITS, TAG, flag};
use crate::ruleset::layout::{Column, KeyKind, Lane, endpoint_id, frontend_key, timeout_chain};
use crate::ruleset::{Edits, Progress, Set};
use crate::wire::nft::{Key, Verdict};

/// A frontend's value in each [`Column`]. Zero stands for none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Columns([u32; Column::ALL.len()]);

impl std::ops::Index<Column> for Columns {
    type Output = u32;

    fn index(&self, column: Column) -> &u32 {
        &self.0[column as usize]
    }
}

impl std::ops::IndexMut<Column> for Columns {
    fn index_mut(&mut self, column: Column) -> &mut u32 {
        &mut self.0[column as usize]
    }
}

/// The backends that a pinned client may go to, in order of endpoint id.
pub type Pinnable = Arc<[(u32, Backend)]>;

/// If two backends have one id, only the first is pinned to.
pub fn pinnable(backends: &[Backend]) -> Pinnable {
    let mut pinnable = Vec::from_iter(backends.iter().map(|&it| (endpoint_id(it), it)));
    pinnable.sort_unstable();
    pinnable.dedup_by_key(|it| it.0);
    pinnable.into()
}

#[derive(Debug, Clone, Default)]
pub struct Entry {
    /// The Service that has it, and which of that Service's jobs last wanted it.
    pub claim: Option<(Arc<ObjectId>, u64)>,
    pub served: bool,
    pub columns: Columns,
    /// By [`Lane`]. Never empty.
    pub pinnable: [Option<Pinnable>; 2],
}

impl Ruleset {
    pub(in crate::ruleset) fn columns(&self, frontend: &FrontendKey) -> Columns {
        self.frontends
            .get(frontend)
            .map(|entry| entry.columns)
            .unwrap_or_default()
    }

    /// A frontend is served if it has a route.
    pub(in crate::ruleset) fn write_frontend(
        &mut self,
        frontend: &FrontendKey,
        mut new: Columns,
        edits: &mut Edits,
    ) {
        new[Column::Shortcut] = match new[Column::Route] & flag::GUARDED {
            0 => new[Column::Route],
            _ => new[Column::Filter],
        };
        let entry = self.frontends.entry(*frontend).or_default();
        let serves = new[Column::Route] != 0;
        let (served, old) = (
            std::mem::replace(&mut entry.served, serves),
            std::mem::replace(&mut entry.columns, new),
        );
        if (served, old) == (serves, new) {
            return;
        }
        let (kind, key) = (KeyKind::of(frontend), frontend_key(frontend));
        edits.set_membership(Set::Frontends(kind), &key, served, serves);
        for column in Column::ALL.into_iter().filter(|&it| old[it] != new[it]) {
            let value = Some(new[column]).filter(|&it| it != 0).map(scratch::key);
            edits.replace(Set::Column(kind, column), &key, old[column] != 0, value);
        }
        if served && (!serves || old[Column::Filter] != new[Column::Filter]) {
            self.unsettled.insert(*frontend, self.now);
        }
        self.acquire_columns(new);
        for lane in Lane::BOTH {
            let [was, is] = [old, new].map(|columns| columns[lane.route()] & ID_BITS);
            if let Some(pool) = self.pools.get_mut(&was).filter(|_| was != is) {
                pool.last_left = self.now;
            }
            self.pools.release(&was, self.now);
        }
        self.filters.release(&old[Column::Filter], self.now);
        self.timeouts.release(&old[Column::StickyTimeout], self.now);
    }

    pub(in crate::ruleset) fn acquire_columns(&mut self, columns: Columns) {
        for lane in Lane::BOTH {
            self.pools.acquire(&(columns[lane.route()] & ID_BITS));
        }
        self.filters.acquire(&columns[Column::Filter]);
        self.timeouts.acquire(&columns[Column::StickyTimeout]);
    }

    /// Walks both sorted lists side by side, and stops where the transaction is full.
    pub(in crate::ruleset) fn write_pinnable(
        &mut self,
        frontend: &FrontendKey,
        lane: Lane,
        wanted: Option<&Pinnable>,
        edits: &mut Edits,
    ) -> Progress {
        let Some(held) = self
            .frontends
            .get_mut(frontend)
            .map(|it| &mut it.pinnable[lane as usize])
        else {
            return Progress::Done;
        };
        let (set, key) = (
            Set::Pinnable(KeyKind::of(frontend), lane),
            frontend_key(frontend),
        );
        let (mut old, all_new) = (
            held.as_deref().unwrap_or_default(),
            wanted.map_or(&[][..], |it| it),
        );
        edits.visit(old.len() / 16);
        let mut new = all_new;
        while !(old.is_empty() && new.is_empty()) {
            if old.first() == new.first() {
                (old, new) = (&old[1..], &new[1..]);
            } else if edits.room() == 0 {
                let reached = [&all_new[..all_new.len() - new.len()], old].concat();
                *held = (!reached.is_empty()).then(|| reached.into());
                return Progress::OutOfRoom;
            } else if let [(id, _), rest @ ..] = old
                && new.first().is_none_or(|next| *id <= next.0)
            {
                edits.delete(set, &key.clone().number(*id));
                old = rest;
            } else if let [(id, backend), rest @ ..] = new {
                edits.add(set).value(
                    &key.clone().number(*id),
                    &Key::from(backend.address).port(backend.port),
                );
                new = rest;
            }
        }
        *held = wanted.cloned();
        Progress::Done
    }

    /// Makes the caller a user of the timeout's chain.
    pub(in crate::ruleset) fn acquire_timeout(&mut self, timeout: u32, edits: &mut Edits) {
        if self.timeouts.acquire(&timeout) {
            return;
        }
        let chain = timeout_chain(self.options, timeout & !TAG);
        edits.add_chain(&chain.name, None);
        edits.set_rules(&chain.name, &chain.rules);
        edits
            .add(Set::Timeouts)
            .verdict(&scratch::key(timeout), Verdict::Goto(&chain.name));
        self.timeouts.insert(timeout, self.now);
    }

    pub(super) fn collect_timeout(&mut self, edits: &mut Edits) -> bool {
        let Some((timeout, _)) = self.timeouts.take_unused(edits) else {
            return false;
        };
        edits.delete(Set::Timeouts, &scratch::key(timeout));
        edits.structure(|batch, table| {
            batch.delete_chain(table, &timeout_chain(self.options, timeout & !TAG).name)
        });
        true
    }
}
