//! Gives out the ids of pools, filters, guard chains and accounts.

use foldhash::HashSet;

use super::register::{ID_BITS, IDS, Id};

#[derive(Debug)]
pub struct Ids {
    last: Id,
    taken: HashSet<Id>,
}

impl Default for Ids {
    fn default() -> Self {
        Self {
            last: *IDS.start(),
            taken: HashSet::default(),
        }
    }
}

impl Ids {
    /// Ids are not used again until all eight million have had their turn.
    pub fn take(&mut self) -> Id {
        loop {
            self.last = match self.last < *IDS.end() {
                true => self.last + 1,
                false => *IDS.start(),
            };
            if self.taken.insert(self.last) {
                return self.last;
            }
        }
    }

    /// Keeps the id in a value that was found in the kernel from being given out.
    pub fn reserve(&mut self, value: u32) {
        self.last = self.last.max(value & ID_BITS);
        self.taken.insert(value & ID_BITS);
    }

    pub fn give_back(&mut self, value: u32) {
        self.taken.remove(&(value & ID_BITS));
    }
}
