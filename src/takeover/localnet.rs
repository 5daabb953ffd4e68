//! Turns on `route_localnet`, without which a connection from 127.0.0.1 cannot leave for a pod.
//!
//! The setting also lets a neighbour's packet reach 127.0.0.0/8 (CVE-2020-8558), which our table
//! prevents. So whatever we turned on is turned off again before that table goes.

use std::collections::BTreeSet;
use std::{fs, io};

use netlink_sys::protocols::NETLINK_ROUTE;
use nix::net::if_::if_nametoindex;

use super::rules::iptables_mode_is_installed;
use crate::netlink::nft::{Batch, Nftables, Table, TableFamily};
use crate::netlink::{Header, Socket, Writer};
use crate::plan::LoopbackRouting;

/// Has one empty chain for each [`Switch`] that we turned on, so that a later process knows them
/// from those that other programs turned on.
const RECORD: Table = Table {
    family: TableFamily::Inet,
    name: "kube-sluice-localnet",
};
const SETTINGS: &str = "/proc/sys/net/ipv4/conf";

/// A packet may use 127.0.0.0/8 on a link if either switch is on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Switch {
    AllLinks,
    /// Netlink can set this one, so it serves where `/proc/sys` is read-only, as in a container.
    Link(u32),
}

impl Switch {
    fn chain(self) -> String {
        match self {
            Self::AllLinks => "all-links".into(),
            Self::Link(index) => format!("link-{index}"),
        }
    }

    fn from_chain(chain: &str) -> Option<Self> {
        match chain.strip_prefix("link-") {
            Some(index) => index.parse().ok().map(Self::Link),
            None => (chain == Self::AllLinks.chain()).then_some(Self::AllLinks),
        }
    }

    fn set(self, on: bool) -> io::Result<()> {
        match self {
            Self::AllLinks => fs::write(path("all"), if on { "1" } else { "0" }),
            Self::Link(index) => match set_on_link(index, on) {
                // The link has gone, or has no IPv4.
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::ENODEV | libc::EAFNOSUPPORT)
                    ) =>
                {
                    Ok(())
                }
                outcome => outcome,
            },
        }
    }
}

pub struct Localnet {
    nftables: Nftables,
    /// It outlasts a flush of the record by another program.
    turned_on: BTreeSet<Switch>,
    /// Nothing is wanted and nothing is left on, so there is no need to look again.
    restored: bool,
}

impl Localnet {
    pub fn new() -> io::Result<Self> {
        let mut nftables = Nftables::open()?;
        let chains = nftables.chains(RECORD)?;
        let switches = chains.iter().filter_map(|it| Switch::from_chain(&it.name));
        Ok(Self {
            turned_on: switches.collect(),
            nftables,
            restored: false,
        })
    }

    pub fn keep(&mut self, wanted: bool) -> anyhow::Result<()> {
        if wanted {
            self.restored = false;
            self.turn_on()?;
        } else if !self.restored {
            self.restore()?;
            self.restored = true;
        }
        Ok(())
    }

    pub fn routing(&self) -> LoopbackRouting {
        let mut links = links().unwrap_or_default();
        links.retain(|(name, link)| !self.turned_on.contains(link) && is_on(name));
        let mut opened_by_host = Vec::from_iter(links.into_iter().map(|(name, _)| name));
        // No host has a reason to set it on loopback itself. We set it on every link, so these are
        // ours, and the record was flushed while no daemon ran.
        if opened_by_host.iter().any(|name| name == "lo") {
            opened_by_host.clear();
        }
        opened_by_host.sort_unstable();
        LoopbackRouting {
            is_opened_by_us: !self.turned_on.is_empty(),
            opened_by_host,
        }
    }

    fn turn_on(&mut self) -> anyhow::Result<()> {
        let writable = || fs::OpenOptions::new().write(true).open(path("all")).is_ok();
        let before = self.turned_on.clone();
        let off = if is_on("all") {
            Vec::new()
        } else if writable() {
            vec![Switch::AllLinks]
        } else {
            let links = links()?;
            let exists = |switch: &Switch| links.iter().any(|(_, link)| link == switch);
            self.turned_on
                .retain(|it| *it == Switch::AllLinks || exists(it));
            let off = links.into_iter().filter(|(name, _)| !is_on(name));
            off.map(|(_, link)| link).collect()
        };
        self.turned_on.extend(&off);
        // The record comes first, so that a crash cannot leave a switch on that nobody knows of.
        let flushed = !self.turned_on.is_empty() && !self.nftables.has_table(RECORD)?;
        if self.turned_on != before || flushed {
            self.write_record()?;
        }
        Ok(off.into_iter().try_for_each(|switch| switch.set(true))?)
    }

    fn restore(&mut self) -> anyhow::Result<()> {
        if self.turned_on.is_empty() {
            return Ok(());
        }
        // A kube-proxy that has come back sets the sysctl only as it starts, and has a shield of
        // its own in `KUBE-FIREWALL`.
        if self.turned_on.contains(&Switch::AllLinks) && iptables_mode_is_installed()? {
            self.turned_on.remove(&Switch::AllLinks);
        }
        self.turned_on.iter().try_for_each(|it| it.set(false))?;
        self.turned_on.clear();
        self.write_record()
    }

    fn write_record(&mut self) -> anyhow::Result<()> {
        let mut batch = Batch::default();
        // Adding it first lets the deletion succeed whether or not it exists.
        batch.add_table(RECORD);
        batch.delete_table(RECORD);
        if !self.turned_on.is_empty() {
            batch.add_table(RECORD);
        }
        for switch in &self.turned_on {
            batch.add_chain(RECORD, &switch.chain());
        }
        Ok(self.nftables.commit(batch)?)
    }
}

pub fn is_on(link: &str) -> bool {
    fs::read_to_string(path(link)).is_ok_and(|value| value.trim() != "0")
}

fn path(link: &str) -> String {
    format!("{SETTINGS}/{link}/route_localnet")
}

/// Each link that has IPv4, by name. The folders `all` and `default` name no link.
fn links() -> io::Result<Vec<(String, Switch)>> {
    let names = fs::read_dir(SETTINGS)?.filter_map(|it| it.ok()?.file_name().into_string().ok());
    let link = |name: String| {
        let index = if_nametoindex(name.as_str()).ok()?;
        Some((name, Switch::Link(index)))
    };
    Ok(names.filter_map(link).collect())
}

/// `netlink-packet-route` can read a link's IPv4 settings, but the kernel takes them in another
/// form than it gives them.
fn set_on_link(index: u32, on: bool) -> io::Result<()> {
    const INET_CONF: u16 = 1;
    const ROUTE_LOCALNET: u16 = 26;
    let header = Header {
        kind: libc::RTM_SETLINK,
        flags: libc::NLM_F_ACK as u16,
        ..Header::default()
    };
    let fill = |request: &mut Writer| {
        // The header stands for the first four bytes of `ifinfomsg`. The index and the flags follow.
        request.encoded([index, 0, 0].map(u32::to_ne_bytes).as_flattened());
        request.nest(libc::IFLA_AF_SPEC, |families| {
            families.nest(libc::AF_INET as u16, |inet| {
                let value = u32::from(on).to_ne_bytes();
                inet.nest(INET_CONF, |it| _ = it.bytes(ROUTE_LOCALNET, &value));
            });
        });
    };
    Socket::open_on(NETLINK_ROUTE)?.request(header, fill, |_| {})
}
