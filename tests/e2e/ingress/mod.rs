//! The early drop, in BPF and in nftables.

mod classic;
pub mod coexistence;
mod counts;
pub mod frames;
mod interfaces;
mod property;
mod replies;
pub mod verdicts;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};

use aya::util::KernelVersion;

use crate::rig::daemon::METRICS_PORT;
use crate::rig::*;
use crate::source_ranges::{Site, listed, unlisted};
use frames::{Packet, Shape, Wire, Witness};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Tcx,
    Tc,
    Xdp,
    Nftables,
}

impl Kind {
    /// Those that this kernel has, beginning with the one that `auto` picks.
    pub fn all() -> Vec<Self> {
        match KernelVersion::current().unwrap() >= KernelVersion::new(6, 6, 0) {
            true => vec![Self::Tcx, Self::Tc, Self::Nftables, Self::Xdp],
            false => vec![Self::Tc, Self::Nftables, Self::Xdp],
        }
    }

    pub fn automatic() -> Self {
        Self::all()[0]
    }

    pub fn in_bpf() -> impl Iterator<Item = Self> {
        Self::all().into_iter().filter(|it| *it != Self::Nftables)
    }

    pub fn flag(self) -> &'static str {
        match self {
            Self::Tcx => "--early-drop=tcx",
            Self::Tc => "--early-drop=tc",
            Self::Xdp => "--early-drop=xdp",
            Self::Nftables => "--early-drop=nftables",
        }
    }

    /// As the metrics have it, on a veth.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcx => "tcx",
            Self::Tc => "tc",
            Self::Xdp => "xdp-driver",
            Self::Nftables => "nftables",
        }
    }

    /// Whether it drops more than SYNs, which takes a kernel with conntrack built in.
    pub fn asks_conntrack(self) -> bool {
        self != Self::Nftables && conntrack_is_built_in()
    }
}

pub fn conntrack_is_built_in() -> bool {
    let btf = std::fs::read("/sys/kernel/btf/vmlinux").unwrap_or_default();
    memchr::memmem::find(&btf, b"bpf_skb_ct_lookup").is_some()
}

/// The kind of early drop on each interface that has one, by the metrics.
fn hooked(site: &Site) -> BTreeMap<String, String> {
    let metrics = site.daemon.get(METRICS_PORT, "/metrics").body;
    let entry = |line: &str| {
        let labels = line.strip_prefix("sluice_interface_early_drop{interface=\"")?;
        let (name, kind) = labels.strip_suffix("\"} 1")?.split_once("\",kind=\"")?;
        (kind != "none").then(|| (name.to_owned(), kind.to_owned()))
    };
    metrics.lines().filter_map(entry).collect()
}

/// Whether a denied SYN on this wire dies before conntrack. An admitted one must get there.
fn drops_early(site: &Site, wire: &Wire, web: &Service) -> bool {
    static PORT: AtomicU16 = AtomicU16::new(2000);
    let stack = Witness::past_the_early_drop(site.netns());
    let [denied, admitted] = [unlisted(V4), listed(V4)].map(|source| Packet {
        source: SocketAddr::new(source, PORT.fetch_add(1, Ordering::Relaxed)),
        target: web.lb(V4),
        shape: Shape::Syn,
    });
    eventually("the admitted packet", || {
        wire.send(&denied);
        wire.send(&admitted);
        stack.ports().contains(&admitted.source.port())
    });
    !stack.ports().contains(&denied.source.port())
}

/// BPF's maps are filled a moment after a change.
#[track_caller]
pub fn wait_for_early_drop(site: &Site, wire: &Wire, web: &Service) {
    eventually("the early drop", || drops_early(site, wire, web));
}

/// Exactly these interfaces have an early drop, and nftables has no hook beside them.
#[track_caller]
pub fn wait_for_hooks(site: &Site, kind: Kind, names: &[&str]) {
    let expected = names
        .iter()
        .map(|&it| (it.to_owned(), kind.name().to_owned()));
    eventually_eq("the hooked interfaces", expected.collect(), || hooked(site));
    let rules = if kind == Kind::Nftables {
        names.len()
    } else {
        0
    };
    eventually_eq("the links of the nftables hook", rules, || {
        let table = site.netns().nft(&format!("list table {}", ruleset::TABLE));
        table.matches("\tiif ").count()
    });
}
