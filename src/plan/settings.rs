//! The part of the configuration that decides a packet's fate.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::firewall::SourceRangeMode;
use crate::model::{LimitKind, PerFamily, Pick, Protocol, Selector, Service};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    pub source_range_mode: SourceRangeMode,
    pub masquerade_all: bool,
    pub pod_detector: PodDetector,
    pub node_port_addresses: NodePortAddresses,
    /// A `bindAddress` that is no wildcard. It overrides the Node's address in its family.
    pub node_address: Option<IpAddr>,
    /// The configuration names iptables or ipvs mode.
    pub iptables_behaviour: bool,
    /// iptables mode with `localhostNodePorts`.
    pub localhost_node_ports: bool,
    /// Objects come from an API server, so this host should have a Node.
    pub has_api_server: bool,
    /// For Services that do not say how they are balanced.
    pub default_pick: Pick,
    /// The kernel cannot hash, so there is neither affinity nor a hashed pick.
    pub kernel_lacks_hashing: bool,
    /// The kernel cannot limit a rate, so it cannot sample handshakes.
    pub kernel_lacks_sampling: bool,
    /// The kinds of limit that the kernel cannot enforce, each with the build option that it lacks.
    pub unenforceable_limits: Vec<(LimitKind, &'static str)>,
    /// Set on a node that cannot answer with SYN cookies.
    pub why_no_cookies: Option<&'static str>,
    /// The TCP window scale of a server that leaves its buffers to this node's kernel.
    pub window_scale: u8,
    /// The feature gate `AllowServiceExternalIPs` is off.
    pub ignores_external_ips: bool,
    /// Which Services have their connections counted.
    pub service_metrics: Option<Selector>,
    /// `clusterCIDR`, whatever the pod detector. Policies exempt these as pods.
    pub cluster_cidrs: PerFamily<Option<IpNet>>,
    /// Policies exempt these as nodes, beside the addresses of the Nodes that are known.
    pub node_cidrs: Vec<IpNet>,
}

impl Settings {
    pub fn pick_of(&self, service: &Service) -> Pick {
        service.pick.unwrap_or(self.default_pick)
    }

    /// Hashing and affinity promise a client its backend, which an ejection would break.
    pub fn fails_over(&self, service: &Service) -> bool {
        let by_default = !self.pick_of(service).is_hash() && service.affinity.is_none();
        service.failover.unwrap_or(by_default)
            && !self.kernel_lacks_sampling
            && service.ports.iter().any(|it| it.protocol == Protocol::Tcp)
    }
}

/// How a pod's packets are told from others.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PodDetector {
    ClusterCidr(PerFamily<Option<IpNet>>),
    NodeCidr,
    /// At most 15 bytes, without a quote, a backslash or a `*`.
    BridgeInterface(String),
    /// As for `BridgeInterface`.
    InterfaceNamePrefix(String),
}

impl Default for PodDetector {
    fn default() -> Self {
        Self::ClusterCidr(PerFamily::default())
    }
}

/// Which local addresses answer on NodePorts. A family that this leaves without an entry
/// answers on all but loopback.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodePortAddresses {
    /// The Node's own addresses.
    pub primary: bool,
    pub ranges: Vec<IpNet>,
}

impl Default for NodePortAddresses {
    fn default() -> Self {
        Self {
            primary: true,
            ranges: Vec::new(),
        }
    }
}
