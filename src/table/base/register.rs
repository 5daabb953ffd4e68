//! The packet's priority, borrowed as a register that carries one lookup's result into the next.
//!
//! `nft` can print no other way to chain lookups. Only a connection's first packet is touched,
//! and it gets its own priority back before it leaves.

use std::time::Duration;

use super::{Declaration, MOST_METERS};
use crate::wire::nft::{Field, Key, Rule};

pub const REGISTER: &[Field] = &[Field::Priority];
/// The id in the register, whatever its extra bits say.
pub const ID: Field = Field::PriorityBits(ID_BITS);
pub const RESTORE: &str = "restore-priority";

/// Every value of ours has these two bits, which no qdisc's automatic handle has.
pub const TAG: u32 = 0xc000_0000;

/// What a guard says of a source.
pub const ADMIT: u32 = TAG | 1;
pub const AUDIT: u32 = TAG | 2;
pub const DENY: u32 = TAG | 3;
/// Stand in a route for the pool of a frontend that has no backend.
pub const REJECT: u32 = TAG | 4;
pub const DROP: u32 = TAG | 5;

/// Pools, filters, guard chains and accounts are numbered from one range, so that an id which a
/// damaged rule leaves in the register can never be taken for another kind.
pub type Id = u32;
pub const IDS: std::ops::RangeInclusive<Id> = (TAG | 16)..=ID_BITS;
pub const ID_BITS: u32 = TAG | 0x007f_ffff;

/// Seven bits lie between the tag and an id. Routes, filters, widths and slot tables each have
/// their own use for them.
pub const fn extra(bits: u32) -> u32 {
    bits << 23
}

/// A *route* is a pool's id with some of these flags.
pub mod flag {
    /// The frontend is served only after its guard has admitted the packet.
    pub const GUARDED: u32 = 1 << 23;
    /// Clients from outside take the frontend's local route.
    pub const HAS_LOCAL_ROUTE: u32 = 1 << 24;
    pub const IS_LOCAL_ROUTE: u32 = 1 << 25;
    pub const MASQUERADE: u32 = 1 << 26;
    pub const CLUSTER_IP: u32 = 1 << 27;
    pub const STICKY: u32 = 1 << 28;
    /// The frontend has some of the flags of [`extras`](super::extras).
    pub const HAS_EXTRAS: u32 = 1 << 29;
}

/// The flags in a frontend's extras, which have room for 30. They cost one more lookup, and only
/// the frontends that have any of them.
pub mod extras {
    /// Its connections are counted.
    pub const COUNTED: u32 = 1;
    pub const LIMITED: u32 = 1 << 1;
    pub const TURNS_AWAY_ALL: u32 = 1 << 2;
    pub const TURNS_AWAY_HEAVY: u32 = 1 << 3;
    pub const GIVES_COOKIES: u32 = 1 << 4;
    pub const TAKES_COOKIES: u32 = 1 << 5;
    /// A frontend that gives cookies also takes them.
    pub const DEFENCES: u32 = TURNS_AWAY_ALL | TURNS_AWAY_HEAVY | TAKES_COOKIES;
    /// The one that its cookies announce.
    pub const WINDOW_SCALE: u32 = 0xf << 8;
}

pub fn key(value: u32) -> Key {
    Key::default().number(value)
}

pub fn parse(bytes: &[u8]) -> Option<u32> {
    bytes.try_into().ok().map(u32::from_ne_bytes)
}

/// Tests of the register.
pub trait Register {
    fn holds(self, value: u32) -> Self;
    fn holds_other_than(self, value: u32) -> Self;
    fn flags_are(self, mask: u32, value: u32) -> Self;
    fn has(self, flag: u32) -> Self;
    fn has_any(self, flags: u32) -> Self;
}

impl Register for Rule {
    fn holds(self, value: u32) -> Self {
        self.is(Field::Priority, &value.to_ne_bytes())
    }

    fn holds_other_than(self, value: u32) -> Self {
        self.differs(Field::Priority, &value.to_ne_bytes())
    }

    fn flags_are(self, mask: u32, value: u32) -> Self {
        self.masked_is(Field::Priority, &mask.to_ne_bytes(), &value.to_ne_bytes())
    }

    fn has(self, flag: u32) -> Self {
        self.flags_are(flag, flag)
    }

    fn has_any(self, flags: u32) -> Self {
        self.has_any_bit(Field::Priority, &flags.to_ne_bytes())
    }
}

const SAVED: &str = "saved-priorities";
const SAVED_KEY: &[Field] = &[Field::Protocol, Field::SourcePort];

pub fn declaration() -> Declaration {
    Declaration::dynamic(SAVED, SAVED_KEY, MOST_METERS, REGISTER)
}

/// Nearly every packet has priority zero, which needs no saving. One that the kernel gives a new
/// priority leaves its entry behind, so entries last only a moment.
pub fn save() -> Rule {
    Rule::new().holds_other_than(0).remember(
        SAVED_KEY,
        Field::Priority,
        SAVED,
        Duration::from_millis(100),
    )
}

pub fn restore() -> [Rule; 2] {
    [
        Rule::new().set_priority(0),
        Rule::new()
            .priority_from(SAVED_KEY, SAVED)
            .forget(SAVED_KEY, Field::Priority, SAVED),
    ]
}
