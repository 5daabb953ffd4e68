//! Which kinds of early drop this kernel and this process can have.

use std::net::IpAddr;

use super::bpf::{Hook, KERNEL_FUNCTIONS, Program, has_connection_in_another_zone};
use super::{EarlyKind, EarlySettings};
use crate::dataplane::bpf::{ConntrackModule, LoadError};
use crate::host::{self, Host, Link};
use crate::observe::EarlyDropKind;

/// Where BPF is tried on the link. Without BPF, a link gets the nftables hook.
///
/// The program reads Ethernet frames only. And `br_netfilter`, which can be turned on at any
/// moment, translates a frame before the bridge itself receives it.
pub fn bpf_hook(kind: EarlyKind, link: &Link) -> Option<Hook> {
    if link.hardware_address.is_none() || link.on_bridge {
        return None;
    }
    match kind {
        EarlyKind::Auto | EarlyKind::Tcx => Some(Hook::Tcx),
        EarlyKind::Tc => Some(Hook::Tc),
        EarlyKind::Xdp => Some(Hook::Xdp),
        EarlyKind::Nftables => None,
    }
}

pub fn explain(error: &LoadError) -> String {
    format!("no early drop in BPF: {error}; nftables does that job, at a higher cost")
}

/// Why BPF drops SYNs alone: it cannot tell any other packet from a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum SynsOnly {
    #[error(
        "conntrack is a module, which BPF can ask only if the daemon starts with CAP_SYS_ADMIN \
         (the chart's bpfConntrack)"
    )]
    Module,
    #[error("this kernel does not let BPF ask conntrack")]
    Kernel,
    #[error("the node uses conntrack zones")]
    Zones,
}

impl SynsOnly {
    /// For a program that cannot ask conntrack.
    pub fn of_this_kernel() -> Self {
        match ConntrackModule::has_function(KERNEL_FUNCTIONS[0]) {
            true => Self::Module,
            false => Self::Kernel,
        }
    }
}

/// What the daemon would do once a Service is guarded.
#[derive(Debug)]
pub struct Forecast {
    pub links: Vec<(Link, EarlyDropKind)>,
    /// Why links that should have BPF get nftables, with the remedy.
    pub failure: Option<String>,
    pub syns_only: Option<SynsOnly>,
}

/// Loads the program with the capabilities that the daemon is shipped with, but attaches nothing.
/// So it cannot tell whether a driver has XDP of its own, and forecasts the generic kind.
pub fn forecast(settings: &EarlySettings, host: &Host, node_addresses: &[IpAddr]) -> Forecast {
    let links = host.ingress_links(&settings.interfaces, node_addresses);
    let wanted = links.iter().find_map(|it| bpf_hook(settings.kind, it));
    let load = |hook| {
        let loaded = host::with_shipped_capabilities(|| Program::load(hook, None));
        loaded.map_err(anyhow::Error::from)?
    };
    let (program, failure) = match wanted.map(load).transpose() {
        Ok(program) => (program, None),
        Err(error) => (None, Some(explain(&error))),
    };
    let kind = |link: &Link| match bpf_hook(settings.kind, link).and(program.as_ref()) {
        Some(program) => match program.hook() {
            Hook::Tcx => EarlyDropKind::Tcx,
            Hook::Tc => EarlyDropKind::Tc,
            Hook::Xdp => EarlyDropKind::XdpGeneric,
        },
        None => EarlyDropKind::Nftables,
    };
    let syns_only = |program: &Program| match program.can_ask_conntrack() {
        true => (has_connection_in_another_zone().ok()?).then_some(SynsOnly::Zones),
        false => Some(SynsOnly::of_this_kernel()),
    };
    Forecast {
        links: Vec::from_iter(links.into_iter().map(|link| (link.clone(), kind(link)))),
        failure,
        syns_only: program.as_ref().and_then(syns_only),
    }
}
