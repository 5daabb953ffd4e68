//! Takes kube-proxy's place on a node: removes what it left, carries its clients' affinity over,
//! and does what its iptables mode did outside its own chains. It also hands the node back.

mod handback;
mod ipvs;
mod leftovers;
mod localnet;
mod node_ports;
mod openings;
mod pins;
mod presence;
mod rules;
#[cfg(test)]
mod tests;
mod upkeep;
mod watch;

use std::io;

use anyhow::Context;

use crate::netlink::nft::{Batch, Nftables};
pub use handback::KubeProxyWait;
use localnet::Localnet;
pub use node_ports::LostNodePorts;
use openings::Openings;
pub use openings::forward_chains_that_refuse;
pub use pins::{ForeignPin, PinAge, kube_proxy_pins};
use rules::Stamp;
pub use upkeep::Takeover;
use watch::MARKER_TABLE;

/// Undoes all that the daemon did outside its own tables. It comes before those are deleted,
/// because they shield the node's loopback addresses while `route_localnet` is on.
pub fn cleanup() -> anyhow::Result<()> {
    let localnet = Localnet::new()?.keep(false);
    localnet.context("cannot restore route_localnet")?;
    let failures = Openings::new()?.keep(None);
    anyhow::ensure!(failures.is_empty(), "{}", failures.join("; "));
    let mut batch = Batch::default();
    // Adding it first lets the deletion succeed whether or not it exists.
    batch.add_table(MARKER_TABLE);
    batch.delete_table(MARKER_TABLE);
    Ok(Nftables::open()?.commit(batch)?)
}

/// What kube-proxy left that a takeover does not remove.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unremovable {
    IptablesLegacy,
}

impl Unremovable {
    pub const REMEDY: &str = "once kube-proxy has stopped, remove them with the real \
        `kube-proxy --cleanup`, or reboot the node";

    pub fn describe(self) -> &'static str {
        match self {
            Self::IptablesLegacy => "kube-proxy's iptables-legacy rules",
        }
    }
}

/// kube-proxy's traces on the node, read without changing any.
#[derive(Debug)]
pub struct Survey {
    /// It has Service rules that a takeover removes.
    pub removable: bool,
    pub ipvs: bool,
    pub unremovable: Vec<Unremovable>,
    pub running: bool,
}

pub fn survey(nftables: &mut Nftables) -> io::Result<Survey> {
    let removable = !Stamp::read(nftables)?.is_empty();
    let legacy_rules = watch::has_legacy_rules();
    Ok(Survey {
        running: (removable || legacy_rules) && presence::kube_proxy_is_visible(),
        ipvs: ipvs::has_device(),
        removable,
        unremovable: Vec::from_iter(legacy_rules.then_some(Unremovable::IptablesLegacy)),
    })
}
