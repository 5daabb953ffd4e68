//! A Service, its slices, the node and the cluster's policies give frontends, backends and guards.

mod address_set;
mod balance;
mod budget;
mod claims;
mod cluster;
pub mod explain;
mod firewall;
#[cfg(test)]
pub mod fixtures;
mod frontend;
mod guard;
mod limits;
mod lists;
mod node_rules;
mod plan;
mod planner;
mod ports;
mod restriction;
mod rules;
mod selection;
mod settings;
mod slices;
mod store;
#[cfg(test)]
mod tests;
pub mod trace;

pub use address_set::AddressSet;
pub use balance::{HASH_SEED, SlotTable, jhash};
pub use cluster::{Cluster, Touched};
pub use firewall::{ListSummary, PolicySummary};
pub use frontend::{Affinity, Frontend, FrontendKey, FrontendKind};
pub use guard::{Check, Effect, Guard, ListTest, Ranges};
pub use limits::MOST_BACKENDS;
pub use node_rules::{NodeRules, OutsideLink, PodTest};
pub use plan::Plan;
pub use restriction::restrict;
pub use rules::{AppliedRule, Role, SourceRules, covers};
pub use settings::{NodePortAddresses, PodDetector, Settings, SourceRangeMode};

pub use crate::model::{Lapse, ListName};
