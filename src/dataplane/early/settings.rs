//! What the flags ask of the early drop.

use crate::host::IngressInterfaces;

#[derive(Debug, Clone, Default)]
pub struct EarlySettings {
    pub kind: EarlyKind,
    /// Drops a denied source's packet without asking whether it could be a reply.
    pub stateless: bool,
    pub interfaces: IngressInterfaces,
    pub offload: HardwareOffload,
    /// The most rules that one card is asked to hold.
    pub offload_budget: usize,
    /// Denied packets logged per second and Service; zero logs none.
    pub denial_log_rate: u32,
}

/// tcx falls back to a classic tc filter, and each kind of BPF to nftables.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, clap::ValueEnum)]
pub enum EarlyKind {
    #[default]
    Auto,
    Tcx,
    Tc,
    Xdp,
    Nftables,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, clap::ValueEnum)]
pub enum HardwareOffload {
    #[default]
    Off,
    Auto,
    Require,
    // Runs the card's rules in software, ahead of the nftables hook, to try them with no card.
    #[value(hide = true)]
    Emulate,
}
