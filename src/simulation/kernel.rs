//! nf_tables in memory. It takes the same bytes as the kernel, and refuses what the kernel would:
//! deleting what is absent or in use, a dangling name, and editing a constant set.

use std::collections::BTreeMap;
use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};

use super::packet::Program;
use crate::table::{Found, TABLES, holds_list, is_read_back};
use crate::wire::nft::numbers::*;
use crate::wire::nft::{Batch, ChainDump, Element, Operation, RuleDump, SetDump, TableDump};
use crate::wire::{Attributes, Message, Writer};

/// Each part is a set's name, the rest of a key, and its element.
type PartsById<'t> = BTreeMap<[u8; 4], Vec<(&'t str, Vec<u8>, Element<'t>)>>;

#[derive(Debug, Clone, Default)]
pub struct ModelChain {
    pub dump: ChainDump,
    pub programs: Vec<Program>,
}

#[derive(Debug, Clone, Default)]
pub struct ModelSet {
    declaration: SetDump,
    pub flags: u32,
    /// By key, and whether the element ends an interval.
    pub elements: BTreeMap<(Vec<u8>, bool), Rc<[u8]>>,
    /// When the intervals that have a timeout expire, by their first addresses.
    expiries: BTreeMap<Vec<u8>, Timestamp>,
}

/// A copy is cheap, so that a packet can go on seeing the state before a commit.
#[derive(Debug, Clone, Default)]
pub struct ModelTable {
    pub name: String,
    pub flags: u32,
    pub chains: Rc<BTreeMap<String, Rc<ModelChain>>>,
    pub sets: BTreeMap<Rc<str>, Rc<ModelSet>>,
}

/// The newest table comes first, as its chains run first.
#[derive(Debug, Clone, Default)]
pub struct ModelKernel {
    pub tables: Vec<ModelTable>,
    pub generation: u32,
}

pub fn element(bytes: &[u8]) -> Element<'_> {
    Element(Attributes(bytes))
}

fn require(condition: bool, errno: i32) -> Result<(), i32> {
    if condition { Ok(()) } else { Err(errno) }
}

impl ModelKernel {
    /// Returns the next state, and how many events a listener would have got.
    pub fn after(
        &self,
        batch: Batch,
        time: Timestamp,
        skip: impl Fn(&Message) -> bool,
    ) -> Result<(Self, usize), i32> {
        let (mut next, mut events) = (self.clone(), 0);
        next.generation += 1;
        for message in Message::split(&batch.into_messages()).filter(|it| !skip(it)) {
            let name = message.attributes.text(TABLE).unwrap();
            let position = next.tables.iter().position(|table| table.name == name);
            if message.kind != Operation::AddTable.kind() {
                events += next.tables[position.ok_or(libc::ENOENT)?].apply(message, time)?;
                continue;
            }
            let flags = message.attributes.u32(TABLE_FLAGS).unwrap();
            match position {
                Some(position) => next.tables[position].flags = flags,
                None => next.tables.insert(
                    0,
                    ModelTable {
                        name: name.into(),
                        flags,
                        ..ModelTable::default()
                    },
                ),
            }
            events += 1;
        }
        Ok((next, events))
    }

    /// `None` if nothing has expired by then. As in the kernel, the ends of intervals stay behind.
    pub fn at(&self, time: Timestamp) -> Option<Self> {
        let mut next = self.clone();
        let sets = next.tables.iter_mut().flat_map(|it| it.sets.values_mut());
        let due = sets.filter(|set| set.expiries.values().any(|&it| it <= time));
        let due = Vec::from_iter(due.map(Rc::make_mut));
        let has_changed = !due.is_empty();
        for set in due {
            for (first, _) in set.expiries.extract_if(.., |_, it| *it <= time) {
                set.elements.remove(&(first, false));
            }
        }
        has_changed.then_some(next)
    }

    pub fn with_clock_moved(&self, jump: SignedDuration) -> Self {
        let mut next = self.clone();
        for set in next.tables.iter_mut().flat_map(|it| it.sets.values_mut()) {
            (Rc::make_mut(set).expiries.values_mut()).for_each(|it| *it += jump);
        }
        next
    }

    pub fn has_timed_list(&self) -> bool {
        let mut sets = self.tables.iter().flat_map(|table| table.sets.keys());
        sets.any(|name| name.starts_with("timed"))
    }

    pub fn has_patched_list(&self) -> bool {
        let mut sets = self.tables.iter().flat_map(|table| table.sets.keys());
        sets.any(|name| name.starts_with("added") || name.starts_with("removed"))
    }

    pub fn read(&self, with_lists: bool, time: Timestamp) -> Found {
        let tables = TABLES.map(|table| {
            self.tables
                .iter()
                .find(|it| it.name == table.name)
                .map(|it| it.dump(time))
        });
        let sets = self.tables.iter().flat_map(|table| &table.sets);
        let lists = sets.filter(|(name, _)| with_lists && holds_list(name));
        Found {
            lists: lists
                .map(|(name, set)| (name.to_string(), set.dump(time)))
                .collect(),
            generation: self.generation,
            tables,
            ..Found::default()
        }
    }
}

impl ModelSet {
    fn dump(&self, time: Timestamp) -> SetDump {
        let mut dump = self.declaration.clone();
        for ((key, is_end), element) in &self.elements {
            let mut element = element.to_vec();
            if let (Some(expiry), false) = (self.expiries.get(key), is_end) {
                let left = expiry.duration_since(time).as_millis();
                Writer::new(&mut element).u64(ELEMENT_EXPIRY, left as u64);
            }
            Writer::new(&mut dump.elements).bytes(LIST_MEMBER, &element);
        }
        dump
    }
}

impl ModelTable {
    fn dump(&self, time: Timestamp) -> TableDump {
        let sets = self
            .sets
            .iter()
            .map(|(name, set)| match is_read_back(name) {
                true => (name.to_string(), set.dump(time)),
                false => (name.to_string(), set.declaration.clone()),
            });
        TableDump {
            flags: self.flags,
            owned_by_another: false,
            chains: self
                .chains
                .iter()
                .map(|(name, chain)| (name.clone(), chain.dump.clone()))
                .collect(),
            sets: sets.collect(),
        }
    }

    pub fn chain_mut(&mut self, name: &str) -> Result<&mut ModelChain, i32> {
        Rc::make_mut(&mut self.chains)
            .get_mut(name)
            .map(Rc::make_mut)
            .ok_or(libc::ENOENT)
    }

    pub fn set_mut(&mut self, name: &str) -> Result<&mut ModelSet, i32> {
        self.sets
            .get_mut(name)
            .map(Rc::make_mut)
            .ok_or(libc::ENOENT)
    }

    pub fn is_bound(&self, set: &str) -> bool {
        self.programs()
            .any(|program| program.sets.iter().any(|it| it == set))
    }

    fn programs(&self) -> impl Iterator<Item = &Program> {
        self.chains.values().flat_map(|chain| &chain.programs)
    }

    fn apply(&mut self, message: Message, time: Timestamp) -> Result<usize, i32> {
        let is = |operation: Operation| message.kind == operation.kind();
        let attributes = message.attributes;
        if is(Operation::AddChain) {
            let chain = ModelChain {
                dump: ChainDump::new(attributes),
                programs: Vec::new(),
            };
            let name = attributes.text(CHAIN_NAME).unwrap().into();
            Rc::make_mut(&mut self.chains)
                .entry(name)
                .or_insert(chain.into());
            return Ok(1);
        }
        if is(Operation::DeleteChain) {
            return self.delete_chain(attributes.text(CHAIN_NAME).unwrap());
        }
        let name = attributes.text(NAME).unwrap();
        if is(Operation::AddRule) {
            let rule = RuleDump::new(attributes);
            let program = Program::new(&rule);
            require(
                program
                    .sets
                    .iter()
                    .all(|set| self.sets.contains_key(set.as_str())),
                libc::ENOENT,
            )?;
            require(
                program
                    .target
                    .iter()
                    .all(|chain| self.chains.contains_key(chain)),
                libc::ENOENT,
            )?;
            let chain = self.chain_mut(name)?;
            chain.dump.rules.push(rule);
            chain.programs.push(program);
        } else if is(Operation::DeleteRules) {
            let chain = self.chain_mut(name)?;
            chain.programs.clear();
            return Ok(chain.dump.rules.drain(..).count());
        } else if is(Operation::AddSet) {
            let (declaration, flags) =
                (SetDump::new(attributes), attributes.u32(SET_FLAGS).unwrap());
            self.sets.entry(name.into()).or_insert(
                ModelSet {
                    declaration,
                    flags,
                    ..ModelSet::default()
                }
                .into(),
            );
        } else if is(Operation::DeleteSet) {
            require(!self.is_bound(name), libc::EBUSY)?;
            self.sets.remove(name).ok_or(libc::ENOENT)?;
        } else {
            return self.edit_elements(name, attributes, is(Operation::AddElements), time);
        }
        Ok(1)
    }

    fn delete_chain(&mut self, name: &str) -> Result<usize, i32> {
        let maps = [
            "fences",
            "limiters",
            "pin-timeouts",
            "rounds4",
            "rounds6",
            "range-rounds4",
            "range-rounds6",
        ]
        .map(|map| self.sets.get(map));
        let of_elements = maps
            .into_iter()
            .flatten()
            .flat_map(|set| set.elements.values())
            .map(|it| element(it).target());
        let mut targets = self
            .programs()
            .map(|it| it.target.clone())
            .chain(of_elements);
        require(
            !targets.any(|target| target.as_deref() == Some(name)),
            libc::EBUSY,
        )?;
        drop(targets);
        let chain = Rc::make_mut(&mut self.chains)
            .remove(name)
            .ok_or(libc::ENOENT)?;
        Ok(1 + chain.programs.len())
    }

    fn edit_elements(
        &mut self,
        name: &str,
        message: Attributes,
        adding: bool,
        time: Timestamp,
    ) -> Result<usize, i32> {
        const FLAGS: u16 = 3;
        let is_constant = self
            .sets
            .get(name)
            .is_some_and(|set| set.flags & libc::NFT_SET_CONSTANT as u32 != 0);
        require(!is_constant || !self.is_bound(name), libc::EBUSY)?;
        for new in message.list(ELEMENT_LIST).map(Element) {
            require(
                new.target()
                    .is_none_or(|chain| self.chains.contains_key(&chain)),
                libc::ENOENT,
            )?;
            if let Some(timeout) = new.0.u64(ELEMENT_TIMEOUT) {
                let expiry = time + std::time::Duration::from_millis(timeout);
                (self.set_mut(name)?.expiries).insert(new.key().to_vec(), expiry);
            }
            let (key, elements) = (
                (new.key().to_vec(), new.0.u32(FLAGS).is_some()),
                &mut self.set_mut(name)?.elements,
            );
            if adding {
                let old = elements.entry(key).or_insert_with(|| new.0.0.into());
                require(element(old).value() == new.value(), libc::EBUSY)?;
            } else {
                elements.remove(&key).ok_or(libc::ENOENT)?;
            }
        }
        Ok(message.list(ELEMENT_LIST).count())
    }
}

impl ModelTable {
    /// What decides a packet's fate, without the ids and the order of slots, which depend on history.
    pub fn describe(&self) -> Vec<String> {
        let mut facts = Vec::new();
        let parts = self.parts_by_id();
        for (name, chain) in self.chains.iter() {
            let numbered = ["fence-", "limiter-", "round-"]
                .into_iter()
                .find(|it| name.starts_with(it));
            let name = numbered.unwrap_or(name);
            facts.push(format!("chain {name}: {:?}", chain.programs));
        }
        for (name, set) in &self.sets {
            facts.push(format!("set {name}: {} elements", set.elements.len()));
            let is_by_frontend = [
                "shortcuts",
                "routes",
                "filters",
                "accounts",
                "extras",
                "limits",
                "frontends",
                "pinnable",
                "sticky",
                "hairpins",
                "cluster-ips",
                "tcp-",
            ]
            .iter()
            .any(|it| name.contains(it));
            for found in set
                .elements
                .values()
                .filter(|_| is_by_frontend)
                .map(|it| element(it))
            {
                let is_id = ["shortcuts", "routes", "filters", "accounts", "limits"]
                    .iter()
                    .any(|it| name.contains(it));
                let value = if is_id {
                    self.meaning(found.value(), &parts)
                } else {
                    format!("{:?}", found.value())
                };
                facts.push(format!("{name} {:?}: {value}", found.key()));
            }
        }
        facts.sort_unstable();
        facts
    }

    /// Every element under the four bytes of its key that may be an id, with the rest of the key.
    fn parts_by_id(&self) -> PartsById<'_> {
        let mut parts = PartsById::new();
        let may_have_ids = |name: &str| !name.contains("pin") && !name.contains('/');
        for (name, set) in self.sets.iter().filter(|(name, _)| may_have_ids(name)) {
            for found in set.elements.values().map(|it| element(it)) {
                let split = match name.starts_with("prefixes") {
                    true => (found.key().split_last_chunk()).map(|(rest, id)| (id, rest)),
                    false => found.key().split_first_chunk(),
                };
                if let Some((id, rest)) = split {
                    let part = (&**name, rest.to_vec(), found);
                    parts.entry(*id).or_default().push(part);
                }
            }
        }
        parts
    }

    fn meaning(&self, value: &[u8], by_id: &PartsById) -> String {
        const ID_BITS: u32 = 0xc07f_ffff;
        let Some(value) = value
            .try_into()
            .ok()
            .map(u32::from_ne_bytes)
            .filter(|it| it & ID_BITS >= 0xc000_0010)
        else {
            return format!("{value:?}");
        };
        // A filter's elements are keyed by its extra bits too.
        let [id, whole] = [value & ID_BITS, value].map(u32::to_ne_bytes);
        let under = |key| by_id.get(&key).into_iter().flatten();
        let under_id = under(id).filter(|(name, ..)| id != whole && !name.starts_with("prefixes"));
        let mut parts = Vec::new();
        for &(name, ref rest, ref found) in under(whole).chain(under_id) {
            match found.target() {
                Some(fence) => parts.push(format!("{:?}", self.chains[&fence].programs)),
                None if name.contains("backends") => {
                    parts.extend([format!("{rest:?}"), format!("{:?}", found.value())])
                }
                None if matches!(name, "widths" | "slot-tables") => {
                    let value = u32::from_ne_bytes(found.value().try_into().unwrap());
                    parts.push(format!("{name} {:x}", value ^ u32::from_ne_bytes(id)))
                }
                None if name.contains("table-slots") || name.contains("turns") => {
                    parts.push(format!("{rest:?} {:?}", found.value()))
                }
                None => parts.push(format!(
                    "{name} {rest:?} {:?} {}",
                    found.comment(),
                    self.meaning(found.value(), by_id)
                )),
            }
        }
        parts.sort_unstable();
        format!("{:x} {parts:?}", value & !ID_BITS)
    }
}
