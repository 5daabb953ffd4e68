//! Runs the real binary, or the real kube-proxy, in network namespaces, to be judged by packets.
//!
//! ```ignore
//! let lab = Lab::new();
//! let files = Manifests::new();
//! let web = Service::new("web", 1).load_balancer().ranges(["192.0.2.0/24"]);
//! files.apply(&web);
//! files.apply_all(web.slices([lab.pod("a")]));
//! let daemon = lab.node().sluice(&files).start();
//!
//! lab.client("192.0.2.7").tcp(web.lb(V4)).wait_for_pod("a");
//! assert_eq!(lab.client("198.51.100.7").tcp(web.lb(V4)).once(), Outcome::Dropped);
//! ```
//!
//! Every namespace is anonymous and every child dies with its handle, so tests run in parallel
//! and leave nothing behind. Helpers panic on failure; a process's log is printed if its test
//! fails. [`lab`] draws the topology, and [`objects`] lists the addresses of Services.

pub mod api_server;
pub mod cluster;
pub mod daemon;
pub mod firewall;
pub mod flood;
pub mod http;
pub mod kubelet;
pub mod lab;
pub mod netns;
pub mod objects;
pub mod probe;
pub mod process;
pub mod renaming;
pub mod responder;
pub mod ruleset;
pub mod stream;
pub mod wait;

pub use api_server::ApiServer;
pub use cluster::{Cluster, Manifests};
pub use daemon::{Daemon, KUBE_SLUICE};
pub use firewall::{ALLOW_LISTS, DENY_LISTS, list, policy};
pub use lab::{Family, Family::V4, Family::V6, Lab, Node, Pod};
pub use netns::Netns;
pub use objects::{Endpoint, Service, Slice};
pub use probe::{Outcome, Probe, Protocol};
pub use wait::{eventually, eventually_eq, stretched};
