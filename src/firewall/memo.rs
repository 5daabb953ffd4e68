//! Thousands of Services may share the same policies, so what follows from those is worked out once.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Guard, Test};
use crate::model::Family;

/// Remembering more would only hold on to policies that are long gone.
const MOST_REMEMBERED: usize = 8192;

#[derive(Debug)]
pub struct PolicyMemo<T>(HashMap<(usize, Family), Remembered<T>>);

#[derive(Debug)]
struct Remembered<T> {
    /// Its key is the address of these, which no others can have while they are held.
    _tests: Arc<Vec<Test>>,
    value: T,
}

impl<T> Default for PolicyMemo<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> PolicyMemo<T> {
    /// `work_out` is given the tests of the guard's policies, unless they have been seen before.
    pub fn get(
        &mut self,
        guard: &Guard,
        family: Family,
        work_out: impl FnOnce(&[Test]) -> T,
    ) -> &mut T {
        if self.0.len() > MOST_REMEMBERED {
            self.0.clear();
        }
        let tests = guard.tests_of_policies();
        let entry = self.0.entry((Arc::as_ptr(tests).addr(), family));
        let remembered = entry.or_insert_with(|| Remembered {
            _tests: tests.clone(),
            value: work_out(tests),
        });
        &mut remembered.value
    }
}
