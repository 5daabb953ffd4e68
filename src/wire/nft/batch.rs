//! One transaction, being put together.

use std::collections::BTreeMap;

use compact_str::CompactString;
use libc::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_NONREC};

use super::numbers::{
    CHAIN_NAME, COUNTER_BYTES, COUNTER_PACKETS, ELEMENT_LIST, NAME, OBJECT_COUNTER, OBJECT_DATA,
    OBJECT_TYPE, RULE_HANDLE, TABLE, TABLE_FLAGS,
};
use super::{BaseChain, Elements, Field, Operation, Rule, SetKind, Table};
use crate::wire::{Header, Message, Writer};

type ElementsBySet = BTreeMap<(Table, CompactString), Elements>;

/// The kernel gets it in four stages, so that whatever is referred to exists at the time:
///
/// 1. tables, flushes, rules, and new chains, sets and counters, in the order of the calls;
/// 2. elements to delete;
/// 3. elements to add;
/// 4. chains, sets and counters to delete, in the order of the calls.
///
/// Adding what exists is no error, but deleting what does not exist is.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    opening: Vec<u8>,
    deletions: ElementsBySet,
    additions: ElementsBySet,
    closing: Vec<u8>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Roughly, in bytes.
    pub fn len(&self) -> usize {
        let lists = self
            .deletions
            .values()
            .chain(self.additions.values())
            .flat_map(|set| &set.lists);
        self.opening.len() + lists.map(Vec::len).sum::<usize>() + self.closing.len()
    }

    pub fn add_table(&mut self, table: Table) {
        self.add_table_with(table, 0);
    }

    /// A table that exists gets these flags, as far as the kernel lets them change.
    pub fn add_table_with(&mut self, table: Table, flags: u32) {
        self.open(Operation::AddTable, table, NLM_F_CREATE, |it| {
            _ = it.u32(TABLE_FLAGS, flags)
        });
    }

    pub fn delete_table(&mut self, table: Table) {
        self.open(Operation::DeleteTable, table, 0, |_| {});
    }

    /// A table that exists keeps its flags, as another program's must.
    pub fn add_table_if_missing(&mut self, table: Table) {
        self.open(Operation::AddTable, table, NLM_F_CREATE, |_| {});
    }

    /// The kernel refuses this while the table holds anything.
    pub fn delete_empty_table(&mut self, table: Table) {
        self.open(Operation::DeleteTable, table, NLM_F_NONREC, |_| {});
    }

    pub fn add_chain(&mut self, table: Table, chain: &str) {
        self.open(Operation::AddChain, table, NLM_F_CREATE, |it| {
            _ = it.text(CHAIN_NAME, chain)
        });
    }

    pub fn add_base_chain(&mut self, table: Table, chain: &str, base: BaseChain) {
        self.open(Operation::AddChain, table, NLM_F_CREATE, |it| {
            base.write(it.text(CHAIN_NAME, chain))
        });
    }

    pub fn flush_chain(&mut self, table: Table, chain: &str) {
        self.open(Operation::DeleteRules, table, 0, |it| {
            _ = it.text(NAME, chain)
        });
    }

    /// Its rules go with it.
    pub fn delete_chain(&mut self, table: Table, chain: &str) {
        self.close(Operation::DeleteChain, table, |it| {
            _ = it.text(CHAIN_NAME, chain)
        });
    }

    /// The kernel refuses this while the chain has a rule, or a rule jumps to it.
    pub fn delete_unused_chain(&mut self, table: Table, chain: &str) {
        self.open(Operation::DeleteChain, table, NLM_F_NONREC, |it| {
            it.text(CHAIN_NAME, chain);
        });
    }

    /// Puts the rule ahead of the one that has the handle `before`.
    pub fn insert_rule(&mut self, table: Table, chain: &str, before: u64, rule: &Rule) {
        const POSITION: u16 = 6;
        self.open(Operation::AddRule, table, NLM_F_CREATE, |it| {
            rule.write(it.text(NAME, chain).u64(POSITION, before))
        });
    }

    pub fn add_rule(&mut self, table: Table, chain: &str, rule: &Rule) {
        let flags = NLM_F_CREATE | NLM_F_APPEND;
        self.open(Operation::AddRule, table, flags, |it| {
            rule.write(it.text(NAME, chain))
        });
    }

    /// Replaces a chain's rules. A packet meets all of the old ones, or all of the new.
    pub fn set_rules(&mut self, table: Table, chain: &str, rules: &[Rule]) {
        self.flush_chain(table, chain);
        for rule in rules {
            self.add_rule(table, chain, rule);
        }
    }

    pub fn delete_rule(&mut self, table: Table, chain: &str, handle: u64) {
        self.open(Operation::DeleteRules, table, 0, |it| {
            it.text(NAME, chain).u64(RULE_HANDLE, handle);
        });
    }

    pub fn add_set(&mut self, table: Table, set: &str, key: &[Field], kind: SetKind) {
        self.open(Operation::AddSet, table, NLM_F_CREATE, |it| {
            kind.write(key, it.text(NAME, set))
        });
    }

    pub fn delete_set(&mut self, table: Table, set: &str) {
        self.close(Operation::DeleteSet, table, |it| _ = it.text(NAME, set));
    }

    pub fn additions(&mut self, table: Table, set: &str) -> &mut Elements {
        self.additions.entry((table, set.into())).or_default()
    }

    pub fn deletions(&mut self, table: Table, set: &str) -> &mut Elements {
        self.deletions.entry((table, set.into())).or_default()
    }

    pub fn add_counter(&mut self, table: Table, counter: &str) {
        self.add_counter_from(table, counter, 0, 0);
    }

    /// A counter that exists keeps its own count instead.
    pub fn add_counter_from(&mut self, table: Table, counter: &str, packets: u64, bytes: u64) {
        self.open(Operation::AddCounter, table, NLM_F_CREATE, |it| {
            it.text(NAME, counter)
                .u32(OBJECT_TYPE, OBJECT_COUNTER)
                .nest(OBJECT_DATA, |it| {
                    _ = it.u64(COUNTER_BYTES, bytes).u64(COUNTER_PACKETS, packets)
                });
        });
    }

    pub fn delete_counter(&mut self, table: Table, counter: &str) {
        self.close(Operation::DeleteCounter, table, |it| {
            it.text(NAME, counter).u32(OBJECT_TYPE, OBJECT_COUNTER);
        });
    }

    /// Has the kernel do all of `next` after all that is here so far.
    pub fn append(&mut self, next: Self) {
        let mut messages = std::mem::take(self).into_messages();
        next.write(&mut messages);
        self.opening = messages;
    }

    pub fn into_messages(mut self) -> Vec<u8> {
        let mut messages = std::mem::take(&mut self.opening);
        self.write(&mut messages);
        messages
    }

    /// The same transaction, aimed at tables that nothing else uses.
    pub fn in_scratch_tables(self) -> Self {
        let mut opening = Vec::new();
        for message in Message::split(&self.into_messages()) {
            let header = Header {
                kind: message.kind,
                flags: message.flags,
                family: message.family(),
                resource: 0,
            };
            let mut attributes = message.attributes;
            let table = attributes.text(TABLE).unwrap_or_default();
            attributes.next();
            header.write(&mut opening, |it| {
                _ = it
                    .text(TABLE, &format!("{table}-trial"))
                    .encoded(attributes.0)
            });
        }
        Self {
            opening,
            ..Self::default()
        }
    }

    /// Appends the messages of all four stages.
    fn write(self, buffer: &mut Vec<u8>) {
        buffer.extend(self.opening);
        let stages = [
            (Operation::DeleteElements, self.deletions),
            (Operation::AddElements, self.additions),
        ];
        for (operation, sets) in stages {
            for ((table, set), elements) in sets {
                write_elements(buffer, operation, table, &set, &elements);
            }
        }
        buffer.extend(self.closing);
    }

    fn open(
        &mut self,
        operation: Operation,
        table: Table,
        flags: i32,
        fill: impl FnOnce(&mut Writer),
    ) {
        operation
            .header(table.family, flags)
            .write(&mut self.opening, |it| fill(it.text(TABLE, table.name)));
    }

    fn close(&mut self, operation: Operation, table: Table, fill: impl FnOnce(&mut Writer)) {
        operation
            .header(table.family, 0)
            .write(&mut self.closing, |it| fill(it.text(TABLE, table.name)));
    }
}

fn write_elements(
    buffer: &mut Vec<u8>,
    operation: Operation,
    table: Table,
    set: &str,
    elements: &Elements,
) {
    let flags = if operation == Operation::AddElements {
        NLM_F_CREATE
    } else {
        0
    };
    for list in &elements.lists {
        operation.header(table.family, flags).write(buffer, |it| {
            it.text(TABLE, table.name)
                .text(NAME, set)
                .nest(ELEMENT_LIST, |it| _ = it.encoded(list));
        });
    }
}
