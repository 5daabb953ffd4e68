//! Real nodes: firewalls, VPNs, leftovers and odd packets, as operators have reported them.

mod affinity;
mod firewall;
mod loopback;
mod marks;
mod node_addresses;
mod open_connections;
mod refusals;
mod source_nat;
mod stale_entries;
mod stray_segments;

use std::net::SocketAddr;

use crate::rig::daemon::Launch;
use crate::rig::*;

/// A load balancer that pod `a` serves, and the files that hold it and the Node.
fn web(lab: &Lab) -> (Manifests, Service) {
    let (files, web) = (Manifests::new(), Service::new("web", 1).load_balancer());
    files.apply(lab.node().object());
    files.apply(&web);
    files.apply_all(web.slices([lab.pod("a")]));
    (files, web)
}

fn in_mode(mode: &str, lab: &Lab, cluster: &impl Cluster) -> Launch {
    let sluice = lab.node().sluice(cluster);
    sluice.arg(format!("--proxy-mode={mode}"))
}

fn at(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(lab::ip(address), port)
}

/// The pod's own address and port, which belong to no Service.
pub fn direct(pod: &Pod, family: Family) -> SocketAddr {
    SocketAddr::new(pod.ip(family), lab::POD_PORT)
}

/// Runs a command line on node-1.
#[track_caller]
fn run(lab: &Lab, command: &str) -> String {
    let words: Vec<_> = command.split_whitespace().collect();
    lab.node().netns.exec(words[0], &words[1..], "")
}

#[track_caller]
fn cleanup(launch: Launch) {
    let output = launch.arg("--cleanup").command().output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
