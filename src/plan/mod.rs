//! A Service, its slices, the node and the firewall give a plan: frontends, each with its guard and
//! its backends. Does no I/O.

mod balance;
mod budget;
pub mod claims;
mod cluster;
mod defence;
#[cfg(test)]
pub mod fixtures;
mod frontend;
mod kernel_room;
mod limiters;
mod limits;
mod node;
mod node_view;
mod peers;
mod planner;
mod pool;
mod port_ranges;
mod ports;
mod range_claims;
pub mod selection;
mod service_plan;
mod settings;
mod shared_budget;
mod slices;
mod steering;
#[cfg(test)]
pub mod tests;

pub use balance::{HASH_SEED, SlotTable, jhash};
pub use cluster::{Cluster, Touched};
pub use defence::{CookieStage, Defence, Flood, Relays, Shedding};
pub use frontend::{Affinity, Cookies, Frontend};
pub use limits::MOST_BACKENDS;
pub use node::{NodeRules, PodTest, RareRules};
pub use node_view::{CookieRules, HostView, LoopbackRouting, NodeView, OutsideLink, loopback};
pub use pool::Pool;
pub use service_plan::Plan;
pub use settings::{NodePortAddresses, PodDetector, Settings};
pub use steering::{Ailment, Draining, Ejection, Load, Steering, Warming};
