//! How sets and maps are named and declared.

use compact_str::CompactString;

use crate::model::Family;
use crate::wire::nft::{Batch, Field, Key, Rule, SetDump, SetKind, Table};

pub const MOST_METERS: u32 = 1 << 18;

pub type SetName = CompactString;

/// Elements that nothing refers to, which are yet to be deleted.
pub type Trash = Vec<(SetName, Key)>;

/// A set or map that the table always has.
#[derive(Debug, Clone)]
pub struct Declaration {
    pub name: SetName,
    key: Vec<Field>,
    kind: SetKind<'static>,
    /// Packets fill it, under keys that begin with an account's id.
    pub is_by_account: bool,
}

impl Declaration {
    pub fn new(name: impl Into<SetName>, key: &[Field], kind: SetKind<'static>) -> Self {
        Self {
            name: name.into(),
            key: key.into(),
            kind,
            is_by_account: false,
        }
    }

    /// For a set that packets fill.
    pub fn dynamic(
        name: impl Into<SetName>,
        key: &[Field],
        size: u32,
        value: &'static [Field],
    ) -> Self {
        Self::new(name, key, SetKind::Dynamic { size, value })
    }

    pub fn by_account(self) -> Self {
        Self {
            is_by_account: true,
            ..self
        }
    }

    pub fn is_filled_by_packets(&self) -> bool {
        matches!(
            self.kind,
            SetKind::Dynamic { .. } | SetKind::OpenConnections { .. }
        )
    }

    pub fn write(&self, batch: &mut Batch, table: Table) {
        batch.add_set(table, &self.name, &self.key, self.kind);
    }

    pub fn matches(&self, found: &SetDump) -> bool {
        found.is_declared_as(&self.key, self.kind)
    }
}

/// The interval sets that hold some addresses at one moment: `base` without `removed`, `added`,
/// and what has not expired in `timed`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Version {
    pub base: SetName,
    pub added: Option<SetName>,
    pub removed: Option<SetName>,
    pub timed: Option<SetName>,
}

impl Version {
    pub fn unpatched(base: SetName) -> Self {
        Self {
            base,
            added: None,
            removed: None,
            timed: None,
        }
    }

    pub fn has_several_sets(&self) -> bool {
        self.sets().nth(1).is_some()
    }

    pub fn sets(&self) -> impl Iterator<Item = &SetName> {
        [&self.base]
            .into_iter()
            .chain(&self.added)
            .chain(&self.removed)
            .chain(&self.timed)
    }

    /// Copies of the rule, of which one matches if the packet's source is among the addresses.
    pub fn holding_source(&self, rule: Rule, family: Family) -> Vec<Rule> {
        let source = [Field::Source(family)];
        let mut in_base = rule.clone().in_set(&source, &self.base);
        if let Some(removed) = &self.removed {
            in_base = in_base.not_in_set(&source, removed);
        }
        let others = self.added.iter().chain(&self.timed);
        let in_others = others.map(|set| rule.clone().in_set(&source, set));
        [in_base].into_iter().chain(in_others).collect()
    }
}

/// The name of one family's copy of a set or chain.
pub fn per_family(base: &str, family: Family) -> CompactString {
    let mut name = CompactString::from(base);
    name.push(if family == Family::V4 { '4' } else { '6' });
    name
}

/// The value of a map that leads to backends.
pub const fn backend_fields(family: Family) -> &'static [Field] {
    match family {
        Family::V4 => &[Field::Destination(Family::V4), Field::DestinationPort],
        Family::V6 => &[Field::Destination(Family::V6), Field::DestinationPort],
    }
}
