//! The expressions by which packets fill a set. One that is full counts as a failed match.

use std::time::Duration;

use super::{Limit, Rule};
use crate::wire::Writer;
use crate::wire::nft::Field;
use crate::wire::nft::field::{register, words};
use crate::wire::nft::numbers::{EXPRESSION_DATA, EXPRESSION_NAME};

const DYNSET_NAME: u16 = 1;
const DYNSET_OPERATION: u16 = 3;
const DYNSET_KEY_REGISTER: u16 = 4;
const DYNSET_VALUE_REGISTER: u16 = 5;
const DYNSET_TIMEOUT: u16 = 6;
const DYNSET_EXPRESSION: u16 = 7;
const DYNSET_ADD: u32 = 0;
const DYNSET_UPDATE: u32 = 1;

impl Rule {
    /// Matches by a bucket that the set keeps for the key, and makes afresh after `lifetime`.
    pub fn metered(self, key: &[Field], set: &str, lifetime: Duration, limit: Limit) -> Self {
        self.add_with(DYNSET_ADD, (key, set), lifetime, "limit", |it| {
            limit.write(it)
        })
    }

    /// The same, and the bucket lasts until it has gone unused for `lifetime`.
    pub fn metered_while_used(
        self,
        key: &[Field],
        set: &str,
        lifetime: Duration,
        limit: Limit,
    ) -> Self {
        self.add_with(DYNSET_UPDATE, (key, set), lifetime, "limit", |it| {
            limit.write(it)
        })
    }

    /// Adds the packet's connection to the key's list, and matches unless that makes it too long.
    pub fn has_at_most_open(self, key: &[Field], set: &str, most: u32) -> Self {
        const COUNT: u16 = 1;
        self.add_with(DYNSET_ADD, (key, set), Duration::ZERO, "connlimit", |it| {
            it.u32(COUNT, most);
        })
    }

    /// Adds the key, unless it is there.
    pub fn note_in(self, key: &[Field], set: &str, lifetime: Duration) -> Self {
        self.load_all(key, 0)
            .edit_set(DYNSET_ADD, set, lifetime, |_| {})
    }

    /// Adds the key with its value. A key that is there keeps its value, and gets the timeout anew.
    pub fn remember(self, key: &[Field], value: Field, map: &str, timeout: Duration) -> Self {
        self.edit_map(DYNSET_UPDATE, key, value, map, timeout)
    }

    /// The kernel demands a value of the map's type even here, and ignores it.
    pub fn forget(self, key: &[Field], value: Field, map: &str) -> Self {
        const DELETE: u32 = 2;
        self.edit_map(DELETE, key, value, map, Duration::ZERO)
    }

    /// Adds the key with a counter, which counts this packet.
    pub fn count_in(self, key: &[Field], set: &str, lifetime: Duration) -> Self {
        self.add_with(DYNSET_ADD, (key, set), lifetime, "counter", |_| {})
    }

    /// The same, and a key that is there gets its whole lifetime anew.
    pub fn count_again(self, key: &[Field], set: &str, lifetime: Duration) -> Self {
        self.add_with(DYNSET_UPDATE, (key, set), lifetime, "counter", |_| {})
    }

    /// Adds the key with a stateful expression, unless it is there, and runs that expression.
    fn add_with(
        self,
        operation: u32,
        (key, set): (&[Field], &str),
        timeout: Duration,
        name: &str,
        fill: impl FnOnce(&mut Writer),
    ) -> Self {
        self.load_all(key, 0)
            .edit_set(operation, set, timeout, |dynset| {
                dynset.nest(DYNSET_EXPRESSION, |it| {
                    it.text(EXPRESSION_NAME, name).nest(EXPRESSION_DATA, fill);
                });
            })
    }

    fn edit_map(
        self,
        operation: u32,
        key: &[Field],
        value: Field,
        map: &str,
        timeout: Duration,
    ) -> Self {
        let value_word = words(key).next_multiple_of(4);
        self.load_all(key, 0)
            .load(value, value_word)
            .edit_set(operation, map, timeout, |dynset| {
                dynset.u32(DYNSET_VALUE_REGISTER, register(value_word));
            })
    }

    /// The key is in the first registers. A timeout of zero stands for none.
    fn edit_set(
        self,
        operation: u32,
        set: &str,
        timeout: Duration,
        more: impl FnOnce(&mut Writer),
    ) -> Self {
        self.expression("dynset", |dynset| {
            dynset
                .text(DYNSET_NAME, set)
                .u32(DYNSET_OPERATION, operation)
                .u32(DYNSET_KEY_REGISTER, register(0));
            if !timeout.is_zero() {
                dynset.u64(DYNSET_TIMEOUT, timeout.as_millis() as u64);
            }
            more(dynset);
        })
    }
}
