//! One pool in the kernel: its slots, its slot table and its round of turns.

use std::sync::Arc;

use super::rules::{IS_SPECIAL, round_chain, table_bits, width_bits};
use super::sets::{SLOT_TABLES, WHOLE_POOLS, WIDTHS, backends, rounds, table_slots, turns};
use super::slots::{Slots, changes, rearrange};
use crate::model::{Backend, Protocol};
use crate::plan::SlotTable;
use crate::table::base::register::{self, Id};
use crate::table::base::{Edits, Epoch, PoolKind, Progress, ROOM_FOR_A_STEP, SetName, Trash};
use crate::wire::nft::{Key, Verdict};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PoolContent {
    pub kind: PoolKind,
    pub protocol: Protocol,
    /// Sorted, and not empty.
    pub backends: Arc<[Backend]>,
    pub table: Option<Arc<SlotTable>>,
    /// The pool with its ejected backends, which has no turns and no whole of its own.
    pub whole: Option<Arc<PoolContent>>,
}

impl PoolContent {
    pub fn size(&self) -> usize {
        let table = self.table.as_ref();
        self.backends.len() + table.map_or(0, |it| it.slots.len() + it.turns.len())
    }

    pub fn whole_backends(&self) -> &[Backend] {
        self.whole
            .as_ref()
            .map_or(&self.backends, |it| &it.backends)
    }

    fn turns(&self) -> &[Backend] {
        self.table.as_ref().map_or(&[], |table| &table.turns)
    }

    /// Its value in each of [`SHAPE_MAPS`].
    fn shape(&self, id: Id, whole: Option<Id>) -> Shape {
        let table = self.table.as_ref().filter(|it| !it.slots.is_empty());
        let is_special = self.whole.is_some() || !self.turns().is_empty();
        let special = if is_special { IS_SPECIAL } else { 0 };
        [
            Some(id | special | width_bits(self.backends.len(), table.is_some())),
            table.map(|table| id | table_bits(table)),
            whole.filter(|_| self.whole.is_some()),
        ]
    }
}

/// The maps that tell the rules how to draw from a pool.
pub const SHAPE_MAPS: [&str; 3] = [WIDTHS, SLOT_TABLES, WHOLE_POOLS];
type Shape = [Option<u32>; 3];
/// The place of the turns among [`slot_maps`].
pub const TURNS: usize = 2;

pub fn slot_maps(kind: PoolKind) -> [SetName; 3] {
    [backends(kind), table_slots(kind), turns(kind)]
}

#[derive(Debug)]
pub struct Pool {
    pub kind: PoolKind,
    pub protocol: Protocol,
    /// By [`slot_maps`].
    pub slots: [Slots; 3],
    pub shape: Shape,
    /// The number of turns that its chain counts, or zero if it has no chain.
    pub round: u32,
    /// The whole pool that it is a user of.
    pub whole: Option<Id>,
    /// When a frontend last stopped using it.
    pub last_left: Epoch,
    /// What it is known to hold, which saves comparing the slots.
    pub content: Option<PoolContent>,
}

impl Pool {
    pub fn new(kind: PoolKind, protocol: Protocol) -> Self {
        Self {
            kind,
            protocol,
            slots: Default::default(),
            shape: Shape::default(),
            round: 0,
            whole: None,
            last_left: 0,
            content: None,
        }
    }

    /// How many elements must be written for it to hold this, apart from its whole pool's. `None` if
    /// no edit can do that.
    pub fn cost_of_edit(&self, id: Id, content: &PoolContent) -> Option<usize> {
        if self.content.as_ref() == Some(content) {
            return Some(0);
        }
        let round = content.turns().len() as u32;
        // A chain goes only with its pool, once no packet can be on its way there.
        if (self.kind, self.protocol) != (content.kind, content.protocol)
            || (self.round > 0 && round == 0)
        {
            return None;
        }
        let wanted = self.arrange(content);
        let slots = (self.slots.iter().zip(&wanted)).flat_map(|(old, new)| changes(old, new));
        let elements: usize = slots
            .map(|(_, old, new)| old.iter().chain(&new).count())
            .sum();
        let shape = content.shape(id, self.whole.or(Some(id)));
        let changed = (self.shape.into_iter().zip(shape)).filter(|(old, new)| old != new);
        let chain = if self.round == round {
            0
        } else {
            ROOM_FOR_A_STEP / 2
        };
        Some(elements + changed.flat_map(<[_; 2]>::from).flatten().count() + chain)
    }

    /// Stops where the transaction is full, so a pool that is in use needs room for its whole edit.
    pub fn write(&mut self, id: Id, content: &PoolContent, edits: &mut Edits) -> Progress {
        self.content = None;
        edits.visit(content.size() / 4);
        let maps = slot_maps(self.kind);
        for (index, wanted) in self.arrange(content).into_iter().enumerate() {
            let mut stopped_at = None;
            for (slot, old, new) in changes(&self.slots[index], &wanted) {
                if edits.room() == 0 {
                    stopped_at = Some(slot);
                    break;
                }
                let value = new.map(|it| self.kind.value(it));
                edits.replace(&maps[index], &self.key(id, slot), old.is_some(), value);
            }
            if let Some(slot) = stopped_at {
                self.slots[index] = wanted.into_iter().take(slot).collect();
                return Progress::OutOfRoom;
            }
            self.slots[index] = wanted;
        }
        self.write_round(id, edits);
        let old = std::mem::replace(&mut self.shape, content.shape(id, self.whole));
        for (map, (old, new)) in SHAPE_MAPS.into_iter().zip(old.into_iter().zip(self.shape)) {
            if old != new {
                edits.replace(
                    map,
                    &register::key(id),
                    old.is_some(),
                    new.map(register::key),
                );
            }
        }
        self.content = Some(content.clone());
        Progress::Done
    }

    /// A packet that finds the chain empty, or its turn missing, draws a backend at random.
    fn write_round(&mut self, id: Id, edits: &mut Edits) {
        let length = self.slots[TURNS].len();
        let old = std::mem::replace(&mut self.round, length as u32);
        if old == self.round {
            return;
        }
        let chain = round_chain(id, self.kind, length);
        if old == 0 {
            edits.add_chain(&chain.name, None);
            (edits.add(&rounds(self.kind))).verdict(&register::key(id), Verdict::Goto(&chain.name));
        }
        edits.set_rules(&chain.name, &chain.rules);
    }

    pub fn delete(self, id: Id, trash: &mut Trash, edits: &mut Edits) {
        if self.round > 0 {
            edits.delete(&rounds(self.kind), &register::key(id));
            edits.delete_chain(&round_chain(id, self.kind, 1).name);
        }
        let shape = SHAPE_MAPS.into_iter().zip(self.shape);
        trash.extend(
            shape.filter_map(|(map, value)| value.map(|_| (map.into(), register::key(id)))),
        );
        for (map, slots) in slot_maps(self.kind).into_iter().zip(&self.slots) {
            let filled = (slots.iter().enumerate()).filter(|(_, backend)| backend.is_some());
            trash.extend(filled.map(|(slot, _)| (map.clone(), self.key(id, slot))));
        }
    }

    fn arrange(&self, content: &PoolContent) -> [Slots; 3] {
        let table = content.table.as_ref().map(|table| table.slots.to_vec());
        [
            rearrange(&self.slots[0], &content.backends),
            table.unwrap_or_default(),
            content.turns().iter().copied().map(Some).collect(),
        ]
    }

    fn key(&self, id: Id, slot: usize) -> Key {
        register::key(id)
            .protocol(self.protocol)
            .number(slot as u32)
    }
}
