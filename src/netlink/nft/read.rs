//! Reads back what the kernel holds. A table that does not exist reads as empty.

use std::collections::BTreeMap;
use std::io;

use parking_lot::Mutex;

use super::numbers::{
    CHAIN_NAME, CHAIN_POLICY, COUNTER_BYTES, COUNTER_PACKETS, ELEMENT_LIST, EXPRESSION_DATA,
    EXPRESSION_NAME, IMMEDIATE_DATA, NAME, OBJECT_COUNTER, OBJECT_DATA, OBJECT_TYPE,
    RULE_EXPRESSIONS, RULE_HANDLE, RULE_USERDATA, SET_FLAGS, TABLE, TABLE_FLAGS, TABLE_OWNER,
};
use super::{
    ChainDump, Element, Nftables, Operation, RuleDump, SetDump, Table, TableDump, TableFamily,
    comment, verdict_target,
};
use crate::netlink::{Attributes, Socket, Writer};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChainEntry {
    pub name: String,
    /// For a base chain, whether its policy is to drop.
    pub drops: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RuleEntry {
    pub chain: String,
    pub handle: u64,
    /// The chain that it jumps or goes to.
    pub target: Option<String>,
    /// As `nft` stores it. iptables' `-m comment` is an expression instead.
    pub comment: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ElementEntry {
    pub key: Vec<u8>,
    /// In a verdict map, the chain that it jumps or goes to.
    pub target: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CounterEntry {
    pub name: String,
    pub packets: u64,
    pub bytes: u64,
}

impl Nftables {
    /// Rises by one with each commit that changes anything, whoever makes it.
    pub fn generation(&mut self) -> io::Result<u32> {
        const ID: u16 = 1;
        let mut generation = None;
        let header = Operation::GetGeneration.header(TableFamily::Inet, libc::NLM_F_ACK);
        self.socket.request(
            header,
            |_| {},
            |reply| generation = reply.attributes.u32(ID),
        )?;
        generation.ok_or_else(|| io::Error::other("the kernel named no generation"))
    }

    pub fn has_table(&mut self, table: Table) -> io::Result<bool> {
        Ok(!self
            .dump(Operation::GetTables, table, |_| {}, |_| Some(()))?
            .is_empty())
    }

    pub fn chains(&mut self, table: Table) -> io::Result<Vec<ChainEntry>> {
        self.dump(
            Operation::GetChains,
            table,
            |_| {},
            |chain| {
                Some(ChainEntry {
                    name: chain.text(CHAIN_NAME)?.into(),
                    drops: chain
                        .u32(CHAIN_POLICY)
                        .map(|policy| policy == libc::NF_DROP as u32),
                })
            },
        )
    }

    /// Of one chain, or of all, in the order that they run.
    pub fn rules(&mut self, table: Table, chain: Option<&str>) -> io::Result<Vec<RuleEntry>> {
        let narrow = |request: &mut Writer| _ = chain.map(|chain| request.text(NAME, chain));
        self.dump(Operation::GetRules, table, narrow, |rule| {
            let target = rule
                .list(RULE_EXPRESSIONS)
                .filter(|expression| expression.text(EXPRESSION_NAME) == Some("immediate"))
                .find_map(|it| verdict_target(it.nested(EXPRESSION_DATA)?.nested(IMMEDIATE_DATA)?));
            Some(RuleEntry {
                chain: rule.text(NAME)?.into(),
                handle: rule.u64(RULE_HANDLE)?,
                target,
                comment: rule.bytes(RULE_USERDATA).and_then(comment),
            })
        })
    }

    /// The names of its sets and maps, without those that are part of a rule.
    pub fn sets(&mut self, table: Table) -> io::Result<Vec<String>> {
        Ok(self
            .declared_sets(table)?
            .into_iter()
            .map(|it| it.0)
            .collect())
    }

    pub fn elements(&mut self, table: Table, set: &str) -> io::Result<Vec<ElementEntry>> {
        let entry = |it: Element| ElementEntry {
            key: it.key().into(),
            target: it.target(),
        };
        Ok(self
            .dump_elements(table, set)?
            .elements()
            .map(entry)
            .collect())
    }

    fn declared_sets(&mut self, table: Table) -> io::Result<Vec<(String, SetDump)>> {
        let parse = |set: Attributes| {
            let flags = set.u32(SET_FLAGS).unwrap_or(0);
            let name = set.text(NAME)?.into();
            (flags & libc::NFT_SET_ANONYMOUS as u32 == 0).then(|| (name, SetDump::new(set)))
        };
        self.dump(Operation::GetSets, table, |_| {}, parse)
    }

    /// The kernel walks the set from its start for each datagram, so this is quadratic.
    pub fn dump_elements(&mut self, table: Table, set: &str) -> io::Result<SetDump> {
        let mut dump = SetDump::default();
        let outcome = self.socket.request(
            Operation::GetElements.header(table.family, libc::NLM_F_DUMP),
            |request| _ = request.text(TABLE, table.name).text(NAME, set),
            |reply| {
                let list = reply.attributes.bytes(ELEMENT_LIST);
                dump.elements.extend(list.unwrap_or_default());
            },
        );
        match outcome {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(dump),
        }
    }

    /// The same, but it stops after some 300,000 elements, which take the kernel a few seconds.
    pub fn dump_elements_briefly(table: Table, set: &str) -> io::Result<SetDump> {
        const MOST_BYTES: usize = 16 << 20;
        // Only closing its socket ends a dump early.
        let mut socket = Socket::open()?;
        let mut request = Vec::new();
        let mut dump = SetDump::default();
        let header = Operation::GetElements.header(table.family, libc::NLM_F_DUMP);
        header.write(&mut request, |it| {
            _ = it.text(TABLE, table.name).text(NAME, set)
        });
        socket.send(&request)?;
        while dump.elements.len() < MOST_BYTES {
            for reply in socket.receive()? {
                match reply.outcome() {
                    Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                        return Err(error);
                    }
                    Some(_) => return Ok(dump),
                    None => dump
                        .elements
                        .extend(reply.attributes.bytes(ELEMENT_LIST).unwrap_or_default()),
                }
            }
        }
        dump.is_cut_short = true;
        Ok(dump)
    }

    /// A whole table, with the elements of those sets whose names are `wanted`.
    pub fn table(
        &mut self,
        table: Table,
        wanted: impl Fn(&str) -> bool + Sync,
    ) -> io::Result<Option<TableDump>> {
        let port = self.port();
        let head = |it: Attributes| Some((it.u32(TABLE_FLAGS)?, it.u32(TABLE_OWNER)));
        let Some((flags, owner)) = self.dump(Operation::GetTables, table, |_| {}, head)?.pop()
        else {
            return Ok(None);
        };
        let chain = |it: Attributes| Some((it.text(CHAIN_NAME)?.into(), ChainDump::new(it)));
        let chains = self.dump(Operation::GetChains, table, |_| {}, chain)?;
        let mut chains: BTreeMap<String, ChainDump> = chains.into_iter().collect();
        let rule = |it: Attributes| Some((it.text(NAME)?.to_owned(), RuleDump::new(it)));
        for (chain, rule) in self.dump(Operation::GetRules, table, |_| {}, rule)? {
            chains.entry(chain).or_default().rules.push(rule);
        }
        let mut sets = BTreeMap::from_iter(self.declared_sets(table)?);
        let unread = Mutex::new(sets.iter_mut().filter(|(name, _)| wanted(name)));
        let read_some = || {
            let next = || unread.lock().next();
            while let Some((name, set)) = next() {
                let read = Self::dump_elements_briefly(table, name)?;
                (set.elements, set.is_cut_short) = (read.elements, read.is_cut_short);
            }
            io::Result::Ok(())
        };
        // A large set takes the kernel most of a second, so two are read at once.
        std::thread::scope(|scope| {
            let other = scope.spawn(read_some);
            read_some()?;
            other
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        Ok(Some(TableDump {
            flags,
            owned_by_another: owner.is_some_and(|owner| owner != port),
            chains,
            sets,
        }))
    }

    pub fn counters(&mut self, table: Table) -> io::Result<Vec<CounterEntry>> {
        let narrow = |request: &mut Writer| _ = request.u32(OBJECT_TYPE, OBJECT_COUNTER);
        self.dump(Operation::GetCounters, table, narrow, |counter| {
            let counts = counter.nested(OBJECT_DATA)?;
            Some(CounterEntry {
                name: counter.text(NAME)?.into(),
                packets: counts.u64(COUNTER_PACKETS)?,
                bytes: counts.u64(COUNTER_BYTES)?,
            })
        })
    }

    /// Any commit, to any table, marks a dump under way as interrupted, though few disturb it.
    /// On a busy node a clean one may never come, so the last attempt stands.
    fn dump<T>(
        &mut self,
        operation: Operation,
        table: Table,
        narrow: impl Fn(&mut Writer),
        parse: impl Fn(Attributes) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        const ATTEMPTS: usize = 3;
        let mut entries = Vec::new();
        for _ in 0..ATTEMPTS {
            entries.clear();
            let mut interrupted = false;
            let outcome = self.socket.request(
                operation.header(table.family, libc::NLM_F_DUMP),
                |request| narrow(request.text(TABLE, table.name)),
                |reply| {
                    interrupted |= reply.flags & libc::NLM_F_DUMP_INTR as u16 != 0;
                    // Dumps of tables and chains ignore the filter.
                    if reply.attributes.text(TABLE) == Some(table.name) {
                        entries.extend(parse(reply.attributes));
                    }
                },
            );
            match outcome {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
                Err(error) => return Err(error),
                Ok(()) if !interrupted => break,
                Ok(()) => {}
            }
        }
        Ok(entries)
    }
}
