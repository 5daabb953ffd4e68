//! kube-proxy's modes. Each runs on nftables here. The mode decides which fields count, and whose
//! behaviour is kept where the modes differ.

use super::document::Document;
use super::fields::{self, Field};
use crate::model::{Pick, quote};
use crate::plan::NodePortAddresses;

/// The two feature gates of kube-proxy's that have an effect here. They are new in 1.36 and 1.37.
pub const EXTERNAL_IPS_GATE: &str = "AllowServiceExternalIPs";
const LOCALHOST_GATE: &str = "KubeProxyNFTablesLocalhostNodePorts";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
}

/// The fields of `iptables` that `nftables` has its own copy of.
const TWINS: [(&Field, &Field); 4] = [
    (
        fields::IPTABLES_MASQUERADE_ALL,
        fields::NFTABLES_MASQUERADE_ALL,
    ),
    (
        fields::IPTABLES_MASQUERADE_BIT,
        fields::NFTABLES_MASQUERADE_BIT,
    ),
    (fields::IPTABLES_SYNC_PERIOD, fields::NFTABLES_SYNC_PERIOD),
    (
        fields::IPTABLES_MIN_SYNC_PERIOD,
        fields::NFTABLES_MIN_SYNC_PERIOD,
    ),
];

impl Mode {
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Iptables, Self::Ipvs, Self::Nftables]
            .into_iter()
            .find(|mode| mode.name() == text)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Ipvs => "ipvs",
            Self::Nftables => "nftables",
        }
    }

    /// The field that does, in this mode, what `field` does in iptables mode.
    pub fn counterpart(self, field: &'static Field) -> &'static Field {
        let twin = TWINS.iter().find(|twin| twin.0.path == field.path);
        match (self, twin) {
            (Self::Nftables, Some(twin)) => twin.1,
            (Self::Ipvs, _) if field.path == fields::IPTABLES_SYNC_PERIOD.path => {
                fields::IPVS_SYNC_PERIOD
            }
            _ => field,
        }
    }

    /// The field that the flag of `field` sets. The masquerade bit of nftables mode has no flag.
    pub fn flag_target(self, field: &'static Field) -> &'static Field {
        if self == Self::Nftables && field.path != fields::IPTABLES_MASQUERADE_BIT.path {
            self.counterpart(field)
        } else {
            field
        }
    }

    /// Whether NodePorts answer on IPv4 loopback, if `addresses` covers it. Warns when loopback is
    /// asked for by name and will not be served.
    pub fn localhost_node_ports(
        self,
        document: &mut Document,
        addresses: &NodePortAddresses,
    ) -> bool {
        let loopback = || (addresses.ranges.iter()).filter(|net| net.network().is_loopback());
        let is_named = loopback().any(|net| net.network().is_ipv4());
        let (is_served, lack) = match self {
            Self::Iptables | Self::Ipvs => (
                document.switch(fields::LOCALHOST_NODE_PORTS),
                "while iptables.localhostNodePorts is false".to_owned(),
            ),
            Self::Nftables => (
                is_named && document.value(fields::FEATURE_GATES)[LOCALHOST_GATE] == true,
                format!("in nftables mode without the feature gate {LOCALHOST_GATE}"),
            ),
        };
        let field = fields::NODE_PORT_ADDRESSES;
        if is_named && !is_served {
            document.warn(
                field,
                format!("NodePorts do not answer on localhost {lack}"),
            );
        } else if loopback().any(|net| net.network().is_ipv6()) {
            document.warn(field, "NodePorts do not answer on ::1");
        }
        is_served
    }

    /// The nearest thing to ipvs mode's scheduler.
    pub fn default_pick(self, document: &mut Document) -> Pick {
        let scheduler = document.text(fields::IPVS_SCHEDULER);
        match (self, scheduler.as_str()) {
            (Self::Iptables | Self::Nftables, _) => Pick::Random,
            (Self::Ipvs, "sh") => Pick::SourceHash,
            // kube-proxy sets the flag `mh-port`, which hashes the source port too.
            (Self::Ipvs, "mh") => Pick::FlowHash,
            // Round robin is kube-proxy's default.
            (Self::Ipvs, "" | "rr" | "wrr") => Pick::RoundRobin,
            (Self::Ipvs, "lc" | "wlc") => Pick::LeastConnections,
            (Self::Ipvs, other) => {
                let why = format!(
                    "{} cannot be kept, as only rr, wrr, lc, wlc, sh and mh can; each connection \
                     goes to a backend chosen at random",
                    quote(other)
                );
                document.warn(fields::IPVS_SCHEDULER, why);
                Pick::Random
            }
        }
    }

    /// Warns of each other thing that the configuration asks for and does not get.
    pub fn warn_of_losses(self, document: &mut Document) {
        let name = self.name();
        for &(iptables, nftables) in &TWINS[..2] {
            let used = self.counterpart(iptables);
            for field in [iptables, nftables] {
                if !document.is_default(field) && document.value(field) != document.value(used) {
                    let why = format!("has no effect in {name} mode, which reads {}", used.path);
                    document.warn(field, why);
                }
            }
        }
        if document.switch(fields::PROFILING) {
            document.warn(fields::PROFILING, "has no effect");
        }
        let gates = document.value(fields::FEATURE_GATES);
        for gate in gates.as_object().into_iter().flat_map(|gates| gates.keys()) {
            if ![EXTERNAL_IPS_GATE, LOCALHOST_GATE].contains(&gate.as_str()) {
                let why = format!("{} has no effect", quote(gate));
                document.warn(fields::FEATURE_GATES, why);
            }
        }
        if self == Self::Ipvs {
            warn_of_ipvs(document);
        }
    }
}

fn warn_of_ipvs(document: &mut Document) {
    for field in [
        fields::IPVS_EXCLUDE_CIDRS,
        fields::IPVS_STRICT_ARP,
        fields::IPVS_TCP_TIMEOUT,
        fields::IPVS_TCP_FIN_TIMEOUT,
        fields::IPVS_UDP_TIMEOUT,
    ] {
        if !document.is_default(field) {
            let why = "has no effect: there are no virtual servers, and no kube-ipvs0";
            document.warn(field, why);
        }
    }
}
