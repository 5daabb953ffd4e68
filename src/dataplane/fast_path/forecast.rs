//! What `--fast-path` would do on this node.

use std::fs;
use std::path::PathBuf;

use super::program::Program;
use super::survey::{Survey, Surveyor};
use crate::host::{self, Host};
use crate::netlink::Socket;
use crate::netlink::firewall::{HookedChain, hooked_chains};
use crate::table::TABLES;

pub struct Forecast<'a> {
    pub survey: Survey<'a>,
    /// Other programs' nftables chains that its packets would not pass through.
    pub skipped_chains: Vec<String>,
}

/// Loads the program with the capabilities that the daemon is shipped with, but attaches nothing.
pub fn forecast(host: &Host) -> anyhow::Result<Forecast<'_>> {
    host::with_shipped_capabilities(|| Program::load().map(drop))??;
    let mut chains = hooked_chains(&mut Socket::open()?, libc::NFPROTO_UNSPEC)?;
    chains
        .retain(|it| it.sees_forwarded_packets() && TABLES.iter().all(|own| own.name != it.table));
    Ok(Forecast {
        survey: Surveyor::open(running_daemons())?.survey(&host.links)?,
        skipped_chains: chains.iter().map(HookedChain::describe).collect(),
    })
}

/// The daemon also runs under kube-proxy's name, and kube-proxy itself loads no program.
fn running_daemons() -> Vec<PathBuf> {
    let is_daemon = |process: &PathBuf| {
        let name = fs::read_to_string(process.join("comm")).unwrap_or_default();
        ["kube-sluice", "kube-proxy"].contains(&name.trim_end())
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.map(|it| it.path()).filter(is_daemon).collect()
}
