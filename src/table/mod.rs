//! The table's layout, what the table holds, and the edits that bring it to a plan. Does no I/O.
//!
//! Each feature is one module, with its sets, its rules, what it has written and how it reads that
//! back: [`guard`], [`balancing`], [`affinity`], [`masquerade`], [`defence`] and [`accounts`].
//! They meet in [`frontends`], and are built from what [`base`] offers.

mod accounts;
mod addresses;
mod affinity;
mod balancing;
mod base;
mod defence;
pub mod format1;
mod frontends;
mod guard;
mod handshakes;
mod interval_sets;
mod job;
mod leases;
mod load;
mod masquerade;
mod probe;
mod ruleset;
mod served;
mod sources;
mod structure;
mod target;
mod warming;

pub use accounts::{Counter, Counts, LIMITED_LOG_GROUP, read_counter};
pub use affinity::{InheritedPin, PINS, PinLookup, Retiming, copy_pins};
pub use base::{
    BUDGET, Edits, Epoch, FIRST_EPOCH, FORMAT, Feature, KeyKind, MissingFeatures, Options,
    Progress, TABLE, TABLES, frontend_key,
};
pub use defence::largest_segment;
#[cfg(test)]
pub use guard::Meter;
pub use guard::{AUDITED_LOG_GROUP, DENIED_LOG_GROUP, EarlyHook};
pub use handshakes::NotedHandshake;
pub use interval_sets::holds_list;
pub use job::Job;
pub use leases::LEASE;
pub use load::{Choice, Found, choose_table, is_read_back};
pub use masquerade::{ZONES_LOG_GROUP, connection_mark_mask};
pub use probe::{feature_probe, harmless_edit};
pub use ruleset::Ruleset;
pub use served::Served;
pub use sources::{CountedSource, SourceSet};
pub use warming::FoundEndpoints;
