//! The pools in the kernel, and who uses each.

use super::pool::{Pool, PoolContent, SHAPE_MAPS, TURNS, slot_maps};
use super::rules::round_chain;
use super::sets::{WHOLE_POOLS, rounds};
use crate::model::Protocol;
use crate::plan::MOST_BACKENDS;
use crate::table::base::register::{self, ID_BITS, Id};
use crate::table::base::{
    BUDGET, Edits, Epoch, FIRST_EPOCH, Ids, PoolKind, Progress, ROOM_FOR_A_STEP, ReadBack, Store,
    Trash, finish,
};

/// A pool that is in use is edited in a single transaction. A larger change makes a new pool.
const LARGEST_EDIT: usize = BUDGET - ROOM_FOR_A_STEP;

#[derive(Debug, Default)]
pub struct Pools(Store<Id, Pool>);

impl Pools {
    pub fn read_back(found: &mut ReadBack) -> Self {
        let mut pools = Self::default();
        for kind in PoolKind::all() {
            pools.read_slots(kind, found);
            pools.read_rounds(kind, found);
        }
        for (index, map) in SHAPE_MAPS.into_iter().enumerate() {
            found.each(map, |found, element| {
                let id = found.id(element.key())?;
                let value = register::parse(element.value())?;
                match map {
                    WHOLE_POOLS => pools.adopt_whole(id, value)?,
                    _ => (value & ID_BITS == id).then_some(())?,
                }
                pools.0.get_mut(&id)?.shape[index] = Some(value);
                Some(())
            });
        }
        pools
    }

    fn read_slots(&mut self, kind: PoolKind, found: &mut ReadBack) {
        for (index, map) in slot_maps(kind).iter().enumerate() {
            found.each(map, |found, element| {
                let (id, [protocol, 0, 0, 0, slot @ ..]) = element.key().split_at_checked(4)?
                else {
                    return None;
                };
                let id = found.id(id)?;
                let protocol = Protocol::from_number(*protocol)?;
                let slot = register::parse(slot)? as usize;
                let backend = kind.parse(element.value())?;
                if !self.has(id) {
                    (self.0).insert_idle(id, Pool::new(kind, protocol), FIRST_EPOCH);
                }
                let pool = self.0.get_mut(&id)?;
                // Rounding can make a round longer than any table.
                if slot >= 2 * MOST_BACKENDS || pool.kind != kind || pool.protocol != protocol {
                    return None;
                }
                let slots = &mut pool.slots[index];
                slots.resize(slots.len().max(slot + 1), None);
                slots[slot] = Some(backend);
                Some(())
            });
        }
    }

    fn read_rounds(&mut self, kind: PoolKind, found: &mut ReadBack) {
        found.each(&rounds(kind), |found, element| {
            let id = found.id(element.key())?;
            let pool = self.0.get_mut(&id).filter(|it| it.kind == kind)?;
            let length = pool.slots[TURNS].len();
            let chain = round_chain(id, kind, length);
            let name = element.target().filter(|target| *target == chain.name)?;
            (found.dump.chains.get(&name)).filter(|dump| dump.holds(&chain.rules))?;
            found.dump.chains.remove(&name);
            pool.round = length as u32;
            Some(())
        });
    }

    fn adopt_whole(&mut self, id: Id, whole: Id) -> Option<()> {
        let is_plain = |it: &Pool| it.whole.is_none() && it.round == 0;
        let (part, other) = (self.0.get(&id)?, self.0.get(&whole)?);
        let is_alike = (part.kind, part.protocol) == (other.kind, other.protocol);
        let is_free = id != whole && self.0.users(&id) + self.0.users(&whole) == 0;
        (is_alike && is_free && is_plain(other)).then(|| self.0.acquire(&whole))?;
        self.0.get_mut(&id)?.whole = Some(whole);
        Some(())
    }

    /// How many elements must be written for a pool to hold this, if one transaction can take them.
    fn cost_of_edit(&self, id: Id, content: &PoolContent) -> Option<usize> {
        let pool = self.0.get(&id)?;
        let of_whole = match (&content.whole, pool.whole) {
            (None, _) => 0,
            (Some(wanted), Some(whole)) => self.cost_of_edit(whole, wanted)?,
            (Some(wanted), None) => wanted.size() + SHAPE_MAPS.len(),
        };
        Some(pool.cost_of_edit(id, content)? + of_whole).filter(|&it| it <= LARGEST_EDIT)
    }

    pub fn has(&self, id: Id) -> bool {
        self.0.get(&id).is_some()
    }

    /// Makes the caller a user of the pool `candidate` if that can be edited to hold the content,
    /// and returns how many elements the edit takes. `users` of its frontends want the content.
    ///
    /// A pool is edited in place if all who use it want the same of it, and no packet can still be
    /// on its way there from a frontend that has left it.
    pub fn acquire_for_edit(
        &mut self,
        candidate: Id,
        users: usize,
        content: &PoolContent,
        edits: &Edits,
    ) -> Option<usize> {
        let pool = self.0.get(&candidate)?;
        let cost = self.cost_of_edit(candidate, content)?;
        let is_free = edits.is_settled(pool.last_left) && users == self.0.users(&candidate);
        (cost == 0 || is_free).then(|| {
            self.0.acquire(&candidate);
            cost
        })
    }

    /// The caller is its first user.
    pub fn acquire_new(&mut self, content: &PoolContent, ids: &mut Ids) -> Id {
        let id = ids.take();
        self.0.insert(id, Pool::new(content.kind, content.protocol));
        id
    }

    /// A frontend's route changes. Zero stands for none.
    pub fn reroute(&mut self, old: u32, new: u32, now: Epoch) {
        self.0.acquire(&(new & ID_BITS));
        if let Some(pool) = self.0.get_mut(&(old & ID_BITS))
            && (old ^ new) & ID_BITS != 0
        {
            pool.last_left = now;
        }
        self.release(old & ID_BITS, now);
    }

    pub fn release(&mut self, id: Id, now: Epoch) {
        self.0.release(&id, now);
    }

    /// Stops where the transaction is full, so a pool that is in use needs room for its whole edit.
    pub fn write(
        &mut self,
        id: Id,
        content: &PoolContent,
        ids: &mut Ids,
        edits: &mut Edits,
    ) -> Progress {
        let Some(pool) = self.0.get_mut(&id) else {
            return Progress::Done;
        };
        // Keeping the newest copy lets the older plan's lists be freed.
        if pool.content.take().as_ref() == Some(content) {
            pool.content = Some(content.clone());
            return Progress::Done;
        }
        let held = pool.whole;
        let wanted = (content.whole.as_deref()).map(|wanted| {
            (
                held.unwrap_or_else(|| self.acquire_new(wanted, ids)),
                wanted,
            )
        });
        if let (Some(whole), None) = (held, wanted) {
            self.release(whole, edits.now);
        }
        if let Some(pool) = self.0.get_mut(&id) {
            pool.whole = wanted.map(|(whole, _)| whole);
        }
        if let Some((whole, wanted)) = wanted {
            finish!(self.write(whole, wanted, ids, edits));
        }
        (self.0.get_mut(&id)).map_or(Progress::Done, |pool| pool.write(id, content, edits))
    }

    pub fn has_garbage(&self) -> bool {
        self.0.has_idle()
    }

    pub fn collect_garbage(&mut self, ids: &mut Ids, trash: &mut Trash, edits: &mut Edits) -> bool {
        let Some((id, pool)) = self.0.take_unused(edits) else {
            return false;
        };
        if let Some(whole) = pool.whole {
            self.release(whole, edits.now);
        }
        pool.delete(id, trash, edits);
        ids.give_back(id);
        true
    }
}
