//! What the table holds of each frontend.

use std::sync::Arc;

use foldhash::HashMap;

use crate::model::{FrontendKey, ObjectId};
use crate::table::affinity::Timeouts;
use crate::table::base::register::{self, TAG, flag};
use crate::table::base::{Column, Columns, Edits, Epoch, KeyKind, ReadBack, frontend_key};

#[derive(Debug, Clone, Default)]
pub struct Entry {
    /// The Service that has it, and which of that Service's jobs last wanted it.
    pub claim: Option<(Arc<ObjectId>, u64)>,
    pub is_served: bool,
    pub columns: Columns,
}

#[derive(Debug, Default)]
pub struct Frontends {
    pub entries: HashMap<FrontendKey, Entry>,
    /// Those whose guard has changed or gone, until that is settled.
    unsettled: HashMap<FrontendKey, Epoch>,
}

impl Frontends {
    pub fn read_back(found: &mut ReadBack, timeouts: &Timeouts) -> Self {
        let mut entries = HashMap::<FrontendKey, Entry>::default();
        for kind in KeyKind::all() {
            found.each(&kind.frontends(), |_, element| {
                entries
                    .entry(kind.parse(element.key())?)
                    .or_default()
                    .is_served = true;
                Some(())
            });
            for column in Column::ALL {
                found.each(&column.map(kind), |found, element| {
                    let value = register::parse(element.value()).filter(|it| it & TAG == TAG)?;
                    if column == Column::StickyTimeout && !timeouts.has(value) {
                        return None;
                    }
                    entries
                        .entry(kind.parse(element.key())?)
                        .or_default()
                        .columns[column] = value;
                    if column.holds_id() {
                        found.ids.reserve(value);
                    }
                    Some(())
                });
            }
        }
        Self {
            entries,
            unsettled: HashMap::default(),
        }
    }

    pub fn columns(&self, frontend: &FrontendKey) -> Columns {
        let entry = self.entries.get(frontend);
        entry.map(|entry| entry.columns).unwrap_or_default()
    }

    /// Whether a packet that met its former guard may still be on its way.
    pub fn has_unsettled_guard(&self, frontend: &FrontendKey) -> bool {
        self.unsettled.contains_key(frontend)
    }

    pub fn handle_settled(&mut self, epoch: Epoch) {
        self.unsettled.retain(|_, since| *since > epoch);
    }

    /// No further packet finds it, but those that have keep its columns.
    pub fn retire(&mut self, frontend: &FrontendKey, edits: &mut Edits) {
        let entry = self.entries.get_mut(frontend);
        if entry.is_some_and(|it| std::mem::take(&mut it.is_served)) {
            edits.delete(&KeyKind::of(frontend).frontends(), &frontend_key(frontend));
            self.unsettled.insert(*frontend, edits.now);
        }
    }

    /// A frontend is served if it has a route. Returns its old columns, if they or that differ.
    pub fn write(
        &mut self,
        frontend: &FrontendKey,
        mut new: Columns,
        edits: &mut Edits,
    ) -> Option<Columns> {
        new[Column::Shortcut] = match new[Column::Route] & flag::GUARDED {
            _ if frontend.span.is_block() => 0,
            0 => new[Column::Route],
            _ => new[Column::Filter],
        };
        let entry = self.entries.entry(*frontend).or_default();
        let is_served = new[Column::Route] != 0;
        let was_served = std::mem::replace(&mut entry.is_served, is_served);
        let old = std::mem::replace(&mut entry.columns, new);
        if was_served == is_served && old == new {
            return None;
        }
        let kind = KeyKind::of(frontend);
        let key = frontend_key(frontend);
        edits.set_membership(&kind.frontends(), &key, was_served, is_served);
        for column in Column::ALL.into_iter().filter(|&it| old[it] != new[it]) {
            let value = (new[column] != 0).then(|| register::key(new[column]));
            edits.replace(&column.map(kind), &key, old[column] != 0, value);
        }
        if was_served && (!is_served || old[Column::Filter] != new[Column::Filter]) {
            self.unsettled.insert(*frontend, edits.now);
        }
        Some(old)
    }
}
