//! Things in the kernel that several frontends may use, and that go once the last has left.

use std::collections::VecDeque;
use std::hash::Hash;

use foldhash::HashMap;

use super::{Edits, Epoch};

#[derive(Debug)]
struct Shared<T> {
    item: T,
    users: usize,
    idle_since: Epoch,
}

/// A packet may still hold the id of an item that has just lost its last user, so the item stays
/// for a grace period.
#[derive(Debug)]
pub struct Store<K, T> {
    items: HashMap<K, Shared<T>>,
    idle: VecDeque<(Epoch, K)>,
}

impl<K, T> Default for Store<K, T> {
    fn default() -> Self {
        Self {
            items: HashMap::default(),
            idle: VecDeque::new(),
        }
    }
}

impl<K: Clone + Eq + Hash, T> Store<K, T> {
    /// The caller is its first user.
    pub fn insert(&mut self, key: K, item: T) {
        self.items.insert(
            key,
            Shared {
                item,
                users: 1,
                idle_since: 0,
            },
        );
    }

    /// For an item that was found in the kernel, and has no user yet.
    pub fn insert_idle(&mut self, key: K, item: T, now: Epoch) {
        self.insert(key.clone(), item);
        self.release(&key, now);
    }

    pub fn get(&self, key: &K) -> Option<&T> {
        self.items.get(key).map(|shared| &shared.item)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut T> {
        self.items.get_mut(key).map(|shared| &mut shared.item)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &T)> {
        self.items.iter().map(|(key, shared)| (key, &shared.item))
    }

    pub fn count(&self) -> usize {
        self.items.len()
    }

    pub fn users(&self, key: &K) -> usize {
        self.items.get(key).map_or(0, |shared| shared.users)
    }

    /// False if there is no such item.
    pub fn acquire(&mut self, key: &K) -> bool {
        self.items
            .get_mut(key)
            .map(|shared| shared.users += 1)
            .is_some()
    }

    pub fn release(&mut self, key: &K, now: Epoch) {
        if let Some(shared) = self.items.get_mut(key) {
            shared.users -= 1;
            if shared.users == 0 {
                shared.idle_since = now;
                self.idle.push_back((now, key.clone()));
            }
        }
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Removes an item that no packet can be using any more.
    pub fn take_unused(&mut self, edits: &Edits) -> Option<(K, T)> {
        while let Some((_, key)) = self
            .idle
            .pop_front_if(|(since, _)| edits.is_settled(*since))
        {
            let is_unused = |it: &Shared<T>| it.users == 0 && edits.is_settled(it.idle_since);
            if self.items.get(&key).is_some_and(is_unused) {
                return self
                    .items
                    .remove_entry(&key)
                    .map(|(key, it)| (key, it.item));
            }
        }
        None
    }
}
