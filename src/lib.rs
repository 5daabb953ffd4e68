//! A kube-proxy replacement on nftables.
//!
//! The product is the `kube-sluice` binary. This library exists so that benchmarks and fuzz
//! targets can reach its code, and promises no stable interface.

mod cli;
mod client;
mod config;
mod daemon;
mod dataplane;
mod demo;
mod firewall;
mod flood;
mod host;
#[doc(hidden)]
pub mod internals;
mod model;
mod netlink;
mod observe;
mod plan;
mod reconcile;
mod report;
#[cfg(test)]
mod simulation;
mod source;
mod steering;
mod table;
mod takeover;
mod wire;

#[doc(hidden)]
pub use cli::run;
