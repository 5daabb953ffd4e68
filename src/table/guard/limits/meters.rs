//! The sets in which packets note what each source has used, and the keys of those sets.

use std::time::Duration;

use crate::model::{Action, Family, HIGHEST_LIMIT, LimitKind};
use crate::plan::HASH_SEED;
use crate::table::base::register::{ID, REGISTER};
use crate::table::base::{Declaration, MOST_METERS, SetName, per_family, source_field};
use crate::wire::nft::{Field, Limit, Rule, SetKind};

/// A limiter chain's id to that chain.
pub const LIMITERS: &str = "limiters";

const MOST_SOURCES: u32 = 1 << 19;
/// A source for which its set has no room shares a meter with those that hash alike.
const SHARED_METERS: u32 = 1 << 18;
/// A bucket is full again after two seconds, and is then as good as none.
const BUCKET_LIFETIME: Duration = Duration::from_secs(3);
/// The kernel adds even a refused connection to its source's list, and older kernels remove only a
/// few in each tick. So a source that is at its limit is not counted again for this long.
const HELD_FOR: Duration = Duration::from_millis(100);
/// The kernel walks a source's list for each new connection. So a higher limit than twice this is
/// spread over several lists, which take turns.
const CONNECTIONS_PER_LIST: u32 = 250;

/// The bits of a [`Meter`]'s number, from the lowest: the list, the value, and three flags.
const VALUE_SHIFT: u32 = 9;
const VALUE_MASK: u32 = (1 << 17) - 1;
const COUNTS_CONNECTIONS: u32 = 1 << 26;
const AUDITS: u32 = 1 << 27;
const SPARES_MEMBERS: u32 = 1 << 28;
const _: () = assert!(HIGHEST_LIMIT <= VALUE_MASK);
const _: () = assert!(HIGHEST_LIMIT / CONNECTIONS_PER_LIST <= 1 << VALUE_SHIFT);

/// One limit as its rules count it. The fields are in the order of those rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Meter {
    pub action: Action,
    pub kind: LimitKind,
    pub value: u32,
    pub spares_members: bool,
}

impl Meter {
    /// An element keeps the limit that it was made with, so each key holds this.
    fn number(self) -> u32 {
        let flag = |bit, is_set| if is_set { bit } else { 0 };
        self.value << VALUE_SHIFT
            | flag(COUNTS_CONNECTIONS, self.kind == LimitKind::Connections)
            | flag(AUDITS, self.action == Action::Audit)
            | flag(SPARES_MEMBERS, self.spares_members)
    }

    pub fn from_number(number: u32) -> Option<Self> {
        let value = number >> VALUE_SHIFT & VALUE_MASK;
        (1..=HIGHEST_LIMIT).contains(&value).then_some(Self {
            action: match number & AUDITS {
                0 => Action::Enforce,
                _ => Action::Audit,
            },
            kind: match number & COUNTS_CONNECTIONS {
                0 => LimitKind::Rate,
                _ => LimitKind::Connections,
            },
            value,
            spares_members: number & SPARES_MEMBERS != 0,
        })
    }

    fn lists(self) -> u32 {
        match self.kind {
            LimitKind::Connections if self.value > 2 * CONNECTIONS_PER_LIST => {
                self.value.div_ceil(CONNECTIONS_PER_LIST)
            }
            _ => 1,
        }
    }

    /// Connections do not end in turn, so several lists get some slack, of under a tenth together.
    fn list_length(self) -> u32 {
        match self.lists() {
            1 => self.value,
            lists => (self.value + self.value / 10) / lists,
        }
    }

    fn turn(self, modulus: u32) -> Field {
        Field::Turn {
            modulus,
            offset: self.number(),
        }
    }

    fn key(self, family: Family) -> [Field; 3] {
        [ID, source_field(family), self.turn(self.lists())]
    }

    /// Adds to the rule a match that uses some of the source's allowance, if any is left.
    pub fn has_room(self, rule: Rule, family: Family) -> Rule {
        self.use_allowance(rule, &self.key(family), &own_meters(self.kind, family))
    }

    /// The same, for a source that has no meter of its own because the set is full.
    pub fn shares_room(self, rule: Rule, family: Family) -> Rule {
        const OF_V4: &[Field] = &[ID, source_field(Family::V4)];
        const OF_V6: &[Field] = &[ID, source_field(Family::V6)];
        let hash = Field::Hash {
            of: if family == Family::V4 { OF_V4 } else { OF_V6 },
            seed: HASH_SEED,
            modulus: SHARED_METERS,
            offset: 0,
        };
        let unmetered = rule.not_in_set(&self.key(family), &own_meters(self.kind, family));
        let key = [hash, self.turn(self.lists())];
        self.use_allowance(unmetered, &key, &shared_meters(self.kind, family))
    }

    fn use_allowance(self, rule: Rule, key: &[Field], set: &str) -> Rule {
        let bucket = Limit {
            rate: self.value,
            unit: Duration::from_secs(1),
            burst: 2 * self.value,
            over: false,
        };
        match self.kind {
            LimitKind::Rate => rule.metered_while_used(key, set, BUCKET_LIFETIME, bucket),
            LimitKind::Connections => rule.has_at_most_open(key, set, self.list_length()),
        }
    }

    pub fn is_held(self, rule: Rule, family: Family) -> Rule {
        rule.in_set(&self.held_key(family), &held_sources(family))
    }

    pub fn hold(self, rule: Rule, family: Family) -> Rule {
        rule.note_in(&self.held_key(family), &held_sources(family), HELD_FOR)
    }

    fn held_key(self, family: Family) -> [Field; 3] {
        [ID, source_field(family), self.turn(1)]
    }
}

fn own_meters(kind: LimitKind, family: Family) -> SetName {
    per_family(&format!("source-{}", kind.name()), family)
}

fn shared_meters(kind: LimitKind, family: Family) -> SetName {
    per_family(&format!("shared-{}", kind.name()), family)
}

fn held_sources(family: Family) -> SetName {
    per_family("held-sources", family)
}

pub fn declarations() -> Vec<Declaration> {
    const NUMBER: Field = Field::Random { modulus: 1 };
    let mut sets = vec![Declaration::new(LIMITERS, REGISTER, SetKind::VerdictMap)];
    for family in Family::ALL {
        let key = [Field::Priority, Field::Source(family), NUMBER];
        sets.push(Declaration::dynamic(
            held_sources(family),
            &key,
            MOST_METERS,
            &[],
        ));
        for kind in LimitKind::ALL {
            let size = MOST_SOURCES;
            let set_kind = match kind {
                LimitKind::Rate => SetKind::Dynamic { size, value: &[] },
                LimitKind::Connections => SetKind::OpenConnections { size },
            };
            sets.extend([
                Declaration::new(own_meters(kind, family), &key, set_kind),
                Declaration::new(shared_meters(kind, family), &[NUMBER; 2], set_kind),
            ]);
        }
    }
    sets
}
