//! The pools in the kernel, each with its slot table.

use std::sync::Arc;

use super::rules::{table_bits, width_bits};
use super::sets::{SLOT_TABLES, WIDTHS, backends, table_slots};
use crate::model::{Backend, Family, Protocol};
use crate::plan::{MOST_BACKENDS, SlotTable};
use crate::table::base::register::{self, ID_BITS, Id};
use crate::table::base::{
    BUDGET, Edits, Epoch, FIRST_EPOCH, Ids, Progress, ROOM_FOR_A_STEP, ReadBack, SetName, Store,
    Trash, parse_backend,
};
use crate::wire::nft::Key;

/// A pool that is in use is edited in a single transaction. A larger change makes a new pool.
const LARGEST_EDIT: usize = BUDGET - ROOM_FOR_A_STEP;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PoolContent {
    pub family: Family,
    pub protocol: Protocol,
    /// Sorted, and not empty.
    pub backends: Arc<[Backend]>,
    pub table: Option<Arc<SlotTable>>,
}

impl PoolContent {
    pub fn size(&self) -> usize {
        self.backends.len() + self.table.as_ref().map_or(0, |table| table.slots.len())
    }

    /// Its value in each of [`SHAPE_MAPS`].
    fn shape(&self, id: Id) -> Shape {
        [
            Some(id | width_bits(self.backends.len(), self.table.is_some())),
            self.table.as_ref().map(|table| id | table_bits(table)),
        ]
    }
}

/// The maps that tell the rules how to draw from a pool.
const SHAPE_MAPS: [&str; 2] = [WIDTHS, SLOT_TABLES];
type Shape = [Option<u32>; 2];
type Slots = Vec<Option<Backend>>;

#[derive(Debug)]
struct Pool {
    family: Family,
    protocol: Protocol,
    /// Those of the even draw, and those of the table.
    slots: [Slots; 2],
    shape: Shape,
    /// When a frontend last stopped using it.
    last_left: Epoch,
    /// What it is known to hold, which saves comparing the slots.
    content: Option<PoolContent>,
}

impl Pool {
    fn new(family: Family, protocol: Protocol) -> Self {
        Self {
            family,
            protocol,
            slots: Default::default(),
            shape: Shape::default(),
            last_left: 0,
            content: None,
        }
    }

    /// How many elements must be written for it to hold this, if one transaction can take them.
    fn cost_of_edit(&self, id: Id, content: &PoolContent) -> Option<usize> {
        if self.content.as_ref() == Some(content) {
            return Some(0);
        }
        if (self.family, self.protocol) != (content.family, content.protocol) {
            return None;
        }
        let wanted = self.arrange(content);
        let slots = self
            .slots
            .iter()
            .zip(&wanted)
            .flat_map(|(old, new)| changes(old, new));
        let elements: usize = slots
            .map(|(_, old, new)| old.iter().chain(&new).count())
            .sum();
        let shape = self.shape.into_iter().zip(content.shape(id));
        let changed = shape.filter(|(old, new)| old != new);
        let cost = elements + changed.flat_map(<[_; 2]>::from).flatten().count();
        (cost <= LARGEST_EDIT).then_some(cost)
    }

    fn arrange(&self, content: &PoolContent) -> [Slots; 2] {
        let table = content.table.as_ref().map(|table| table.slots.to_vec());
        [
            rearrange(&self.slots[0], &content.backends),
            table.unwrap_or_default(),
        ]
    }

    fn key(&self, id: Id, slot: usize) -> Key {
        register::key(id)
            .protocol(self.protocol)
            .number(slot as u32)
    }
}

fn slot_maps(family: Family) -> [SetName; 2] {
    [backends(family), table_slots(family)]
}

fn changes<'a>(
    old: &'a Slots,
    new: &'a Slots,
) -> impl Iterator<Item = (usize, Option<Backend>, Option<Backend>)> + 'a {
    let at = |slots: &Slots, slot: usize| slots.get(slot).copied().flatten();
    let all = (0..old.len().max(new.len())).map(move |slot| (slot, at(old, slot), at(new, slot)));
    all.filter(|(_, old, new)| old != new)
}

/// Puts the backends in slots 0 to N-1. One that stays keeps its slot, unless that slot is past
/// the new end. `wanted` is sorted.
fn rearrange(slots: &[Option<Backend>], wanted: &[Backend]) -> Slots {
    let mut placed = vec![false; wanted.len()];
    let kept = Vec::from_iter((0..wanted.len()).map(|slot| {
        let index = wanted.binary_search(slots.get(slot)?.as_ref()?).ok()?;
        (!std::mem::replace(&mut placed[index], true)).then_some(wanted[index])
    }));
    let mut homeless = wanted
        .iter()
        .zip(placed)
        .filter(|(_, placed)| !placed)
        .map(|it| *it.0);
    kept.into_iter()
        .map(|kept| kept.or_else(|| homeless.next()))
        .collect()
}

#[derive(Debug, Default)]
pub struct Pools(Store<Id, Pool>);

impl Pools {
    pub fn read_back(found: &mut ReadBack) -> Self {
        let mut pools = Store::<Id, Pool>::default();
        for family in Family::ALL {
            for (index, map) in slot_maps(family).iter().enumerate() {
                found.each(map, |found, element| {
                    let (id, [protocol, 0, 0, 0, slot @ ..]) = element.key().split_at_checked(4)?
                    else {
                        return None;
                    };
                    let id = found.id(id)?;
                    let protocol = Protocol::from_number(*protocol)?;
                    let slot = register::parse(slot)? as usize;
                    let backend = parse_backend(element.value())?;
                    if pools.get(&id).is_none() {
                        pools.insert_idle(id, Pool::new(family, protocol), FIRST_EPOCH);
                    }
                    let pool = pools.get_mut(&id)?;
                    if slot >= MOST_BACKENDS || pool.family != family || pool.protocol != protocol {
                        return None;
                    }
                    let slots = &mut pool.slots[index];
                    slots.resize(slots.len().max(slot + 1), None);
                    slots[slot] = Some(backend);
                    Some(())
                });
            }
        }
        for (index, map) in SHAPE_MAPS.into_iter().enumerate() {
            found.each(map, |found, element| {
                let id = found.id(element.key())?;
                let value = register::parse(element.value()).filter(|it| it & ID_BITS == id)?;
                pools.get_mut(&id)?.shape[index] = Some(value);
                Some(())
            });
        }
        Self(pools)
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
        let cost = pool.cost_of_edit(candidate, content)?;
        let is_free = edits.is_settled(pool.last_left) && users == self.0.users(&candidate);
        (cost == 0 || is_free).then(|| {
            self.0.acquire(&candidate);
            cost
        })
    }

    /// The caller is its first user.
    pub fn acquire_new(&mut self, content: &PoolContent, ids: &mut Ids) -> Id {
        let id = ids.take();
        self.0
            .insert(id, Pool::new(content.family, content.protocol));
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
    pub fn write(&mut self, id: Id, content: &PoolContent, edits: &mut Edits) -> Progress {
        let Some(pool) = self.0.get_mut(&id) else {
            return Progress::Done;
        };
        // Keeping the newest copy lets the older plan's lists be freed.
        if pool.content.take().as_ref() == Some(content) {
            pool.content = Some(content.clone());
            return Progress::Done;
        }
        edits.visit(content.size() / 4);
        for (index, wanted) in pool.arrange(content).into_iter().enumerate() {
            let map = &slot_maps(pool.family)[index];
            let mut stopped_at = None;
            for (slot, old, new) in changes(&pool.slots[index], &wanted) {
                if edits.room() == 0 {
                    stopped_at = Some(slot);
                    break;
                }
                let value = new.map(|it| Key::from(it.address).port(it.port));
                edits.replace(map, &pool.key(id, slot), old.is_some(), value);
            }
            if let Some(slot) = stopped_at {
                pool.slots[index] = wanted.into_iter().take(slot).collect();
                return Progress::OutOfRoom;
            }
            pool.slots[index] = wanted;
        }
        let old = std::mem::replace(&mut pool.shape, content.shape(id));
        for (map, (old, new)) in SHAPE_MAPS.into_iter().zip(old.into_iter().zip(pool.shape)) {
            if old != new {
                edits.replace(
                    map,
                    &register::key(id),
                    old.is_some(),
                    new.map(register::key),
                );
            }
        }
        pool.content = Some(content.clone());
        Progress::Done
    }

    pub fn has_garbage(&self) -> bool {
        self.0.has_idle()
    }

    pub fn collect_garbage(&mut self, ids: &mut Ids, trash: &mut Trash, edits: &Edits) -> bool {
        let Some((id, pool)) = self.0.take_unused(edits) else {
            return false;
        };
        let shape = SHAPE_MAPS.into_iter().zip(pool.shape);
        trash.extend(
            shape.filter_map(|(map, value)| value.map(|_| (map.into(), register::key(id)))),
        );
        for (map, slots) in slot_maps(pool.family).into_iter().zip(&pool.slots) {
            let filled = slots
                .iter()
                .enumerate()
                .filter(|(_, backend)| backend.is_some());
            trash.extend(filled.map(|(slot, _)| (map.clone(), pool.key(id, slot))));
        }
        ids.give_back(id);
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn backends() -> impl Strategy<Value = Vec<Backend>> {
        let backend = |port| Backend {
            address: [10, 0, 0, 1].into(),
            port,
        };
        prop::collection::btree_set((1..20_u16).prop_map(backend), 0..15).prop_map(Vec::from_iter)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_more_slots_are_written_than_backends_came_or_went(
            old in backends().prop_shuffle(),
            wanted in backends(),
        ) {
            let slots: Slots = old.iter().copied().map(Some).collect();
            let new = rearrange(&slots, &wanted);
            let mut sorted: Vec<Backend> = new.iter().flatten().copied().collect();
            sorted.sort();
            prop_assert_eq!(&sorted, &wanted);

            let came = wanted.iter().filter(|backend| !old.contains(backend)).count();
            let went = old.iter().filter(|backend| !wanted.contains(backend)).count();
            let written = changes(&slots, &new).filter(|(_, _, new)| new.is_some()).count();
            prop_assert!(written <= came.max(went));
        }
    }
}
