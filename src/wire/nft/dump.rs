//! What the kernel says that a table holds.

use std::collections::BTreeMap;
use std::time::Duration;

use super::numbers::*;
use super::{BaseChain, Field, Rule, SetKind};
use crate::wire::{Attributes, Writer};

#[derive(Debug, Clone, Default)]
pub struct TableDump {
    pub flags: u32,
    pub owned_by_another: bool,
    pub chains: BTreeMap<String, ChainDump>,
    pub sets: BTreeMap<String, SetDump>,
}

#[derive(Debug, Clone, Default)]
pub struct ChainDump {
    attributes: Vec<u8>,
    pub rules: Vec<RuleDump>,
}

impl ChainDump {
    pub fn new(chain: Attributes) -> Self {
        Self {
            attributes: chain.0.into(),
            rules: Vec::new(),
        }
    }

    /// `None` stands for a chain with no hook.
    pub fn is_hooked_as(&self, base: Option<BaseChain>) -> bool {
        let found = Attributes(&self.attributes);
        let Some(base) = base else {
            return found.bytes(CHAIN_HOOK).is_none();
        };
        let mut sent = Vec::new();
        base.write(&mut Writer::new(&mut sent));
        found.echo(Attributes(&sent))
    }

    /// For a chain of an `inet` table.
    pub fn is_at_ingress(&self) -> bool {
        const INET_INGRESS: u32 = 5;
        let hook = Attributes(&self.attributes).nested(CHAIN_HOOK);
        hook.and_then(|hook| hook.u32(HOOK_NUMBER)) == Some(INET_INGRESS)
    }

    pub fn holds(&self, rules: &[Rule]) -> bool {
        let same = |(found, rule): (&RuleDump, &Rule)| found.is(rule);
        self.rules.len() == rules.len() && self.rules.iter().zip(rules).all(same)
    }
}

#[derive(Debug, Clone)]
pub struct RuleDump {
    expressions: Vec<u8>,
}

impl RuleDump {
    pub fn new(rule: Attributes) -> Self {
        Self {
            expressions: rule.bytes(RULE_EXPRESSIONS).unwrap_or_default().into(),
        }
    }

    pub fn expressions(&self) -> impl Iterator<Item = (&str, Attributes<'_>)> {
        Attributes(&self.expressions).filter_map(|(_, expression)| {
            let expression = Attributes(expression);
            let data = expression.nested(EXPRESSION_DATA).unwrap_or_default();
            Some((expression.text(EXPRESSION_NAME)?, data))
        })
    }

    /// The sets that it looks in, and for each whether the key must be there.
    pub fn lookups(&self) -> impl Iterator<Item = (&str, bool)> {
        const SET: u16 = 1;
        const INVERTED: u16 = 5;
        let lookups = self.expressions().filter(|(name, _)| *name == "lookup");
        lookups.filter_map(|(_, it)| Some((it.text(SET)?, it.u32(INVERTED).unwrap_or(0) == 0)))
    }

    /// The chain that it jumps or goes to.
    pub fn target(&self) -> Option<String> {
        self.immediates().find_map(verdict_target)
    }

    /// The first constant that it loads into a register.
    pub fn constant(&self) -> Option<&[u8]> {
        self.immediates().find_map(|data| data.bytes(DATA_VALUE))
    }

    /// The offset of the first [`Field::Turn`] that it loads.
    pub fn turn_offset(&self) -> Option<u32> {
        const OFFSET: u16 = 4;
        let (_, turn) = self.expressions().find(|(name, _)| *name == "numgen")?;
        turn.u32(OFFSET)
    }

    fn immediates(&self) -> impl Iterator<Item = Attributes<'_>> {
        let immediates = self.expressions().filter(|(name, _)| *name == "immediate");
        immediates.filter_map(|(_, immediate)| immediate.nested(IMMEDIATE_DATA))
    }

    fn is(&self, rule: &Rule) -> bool {
        let found = Attributes(&self.expressions);
        let sent = rule.expressions();
        let same = |((_, found), (_, sent))| Attributes(found).echo(Attributes(sent));
        found.count() == sent.count() && found.zip(sent).all(same)
    }
}

#[derive(Debug, Clone, Default)]
pub struct SetDump {
    /// The flags, the length of a key and the length of a value.
    shape: [u32; 3],
    /// Left encoded, which takes a third of the memory.
    pub elements: Vec<u8>,
    /// The set has more elements than were read.
    pub is_cut_short: bool,
}

impl SetDump {
    pub fn new(set: Attributes) -> Self {
        // The kernel chooses a verdict's length itself.
        let holds_verdicts = set.u32(SET_DATA_TYPE) == Some(libc::NFT_DATA_VERDICT);
        let value_length = if holds_verdicts {
            None
        } else {
            set.u32(SET_DATA_LENGTH)
        };
        let shape = [set.u32(SET_FLAGS), set.u32(SET_KEY_LENGTH), value_length];
        Self {
            shape: shape.map(Option::unwrap_or_default),
            ..Self::default()
        }
    }

    pub fn is_declared_as(&self, key: &[Field], kind: SetKind) -> bool {
        let mut sent = Vec::new();
        kind.write(key, &mut Writer::new(&mut sent));
        self.shape == Self::new(Attributes(&sent)).shape
    }

    pub fn elements(&self) -> impl Iterator<Item = Element<'_>> {
        Attributes(&self.elements).map(|(_, element)| Element(Attributes(element)))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Element<'a>(pub Attributes<'a>);

impl<'a> Element<'a> {
    pub fn key(self) -> &'a [u8] {
        self.data(ELEMENT_KEY)
    }

    /// Empty in a set, and in a map of verdicts.
    pub fn value(self) -> &'a [u8] {
        self.data(ELEMENT_DATA)
    }

    /// The chain that it jumps or goes to.
    pub fn target(self) -> Option<String> {
        verdict_target(self.0.nested(ELEMENT_DATA)?)
    }

    pub fn comment(self) -> Option<String> {
        comment(self.0.bytes(ELEMENT_USERDATA)?)
    }

    /// The packets and bytes that its counter has seen.
    pub fn counted(self) -> Option<(u64, u64)> {
        let expression = self.0.nested(ELEMENT_EXPRESSION)?;
        if expression.text(EXPRESSION_NAME)? != "counter" {
            return None;
        }
        let counter = expression.nested(EXPRESSION_DATA)?;
        counter.u64(COUNTER_PACKETS).zip(counter.u64(COUNTER_BYTES))
    }

    /// In an interval set, its key is the one past an interval's last.
    pub fn ends_interval(self) -> bool {
        const FLAGS: u16 = 3;
        let flags = self.0.u32(FLAGS).unwrap_or(0);
        flags & libc::NFT_SET_ELEM_INTERVAL_END as u32 != 0
    }

    pub fn expires_in(self) -> Option<Duration> {
        self.0.u64(ELEMENT_EXPIRY).map(Duration::from_millis)
    }

    fn data(self, kind: u16) -> &'a [u8] {
        let data = self.0.nested(kind).and_then(|it| it.bytes(DATA_VALUE));
        data.unwrap_or_default()
    }
}

pub fn verdict_target(data: Attributes) -> Option<String> {
    data.nested(DATA_VERDICT)?
        .text(VERDICT_CHAIN)
        .map(String::from)
}

pub fn comment(userdata: &[u8]) -> Option<String> {
    let [0, _length, text @ ..] = userdata else {
        return None;
    };
    std::ffi::CStr::from_bytes_until_nul(text)
        .ok()?
        .to_str()
        .ok()
        .map(String::from)
}
