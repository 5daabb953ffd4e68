//! Carries the reconciler's commands out.

pub mod bpf;
pub mod conntrack;
mod counters;
pub mod early;
pub mod fast_path;
pub mod flood;
mod grace;
mod hooks;
mod kernel;
mod removal;
mod sources;
pub mod steering;
mod support;

pub use counters::Counters;
pub use grace::wait_for_grace_period;
pub use hooks::IngressHooks;
pub use kernel::{Kernel, read_pins_in_background};
pub use removal::remove_all_tables;
pub use support::{on_this_kernel, probe, supports_ownership, why_no_cookies};
