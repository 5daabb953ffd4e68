//! Who may connect. Does no I/O.
//!
//! Lists, policies and a Service's own ranges become a [`Guard`] for each kind of frontend.
//! [`Guard::decide`] is the one decision. Whatever cannot call it, because it runs in the kernel or
//! speaks of whole ranges, is compiled from the same guard's [`Clause`]s. A [`Limiter`]
//! then says how much a client that is admitted may use.

mod blocks;
mod catalogue;
mod clause;
mod cluster_sources;
mod composer;
mod decision;
#[cfg(test)]
pub mod fixtures;
mod guard;
mod index;
mod kept;
mod limits;
mod lists;
mod memo;
mod mode;
mod policies;
mod prefixes;
mod problems;
mod restriction;
mod source_rules;
mod summary;

pub use clause::{Clause, Sources};
pub use cluster_sources::{Arrival, Client, ClusterSources, LinkPattern, Standing, Uplink};
#[cfg(test)]
pub use decision::Outcome;
pub use decision::{Finding, Ground};
pub use guard::{Guard, Origin, Role, Test};
pub use index::Firewall;
pub use kept::{KeptLimit, KeptRestrictions, KeptTest};
pub use limits::{AppliedLimit, Limiter, SourceLimit};
pub use lists::{ListState, Lists, label};
pub use memo::PolicyMemo;
pub use mode::SourceRangeMode;
pub use policies::NAME_LABEL;
pub use prefixes::{PREFIX_LENGTHS, as_prefixes};
pub use restriction::{Restricted, restrict};
pub use source_rules::SourceRules;
pub use summary::{AppliedRule, ListSummary, PolicySummary};
