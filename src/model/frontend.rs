//! What a client dials.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Family, Protocol, Ranges};

/// An address, protocol and port. A NodePort has its family's unspecified address, which the
/// model lets no Service hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FrontendKey {
    pub address: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

impl FrontendKey {
    pub fn new(dialled: SocketAddr, protocol: Protocol) -> Self {
        Self {
            address: dialled.ip(),
            protocol,
            port: dialled.port(),
        }
    }

    pub fn node_port(family: Family, protocol: Protocol, port: u16) -> Self {
        let address = match family {
            Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
        };
        Self {
            address,
            protocol,
            port,
        }
    }

    /// What a packet to this address and port has dialled: the frontend of that very address, or
    /// else a NodePort, if the address is one that answers on NodePorts. The rules and the BPF
    /// program look in the same order.
    pub fn resolve<T>(
        self,
        node_port_addresses: &Ranges,
        served: impl Fn(FrontendKey) -> Option<T>,
    ) -> Option<T> {
        if let Some(addressed) = served(self) {
            return Some(addressed);
        }
        if !node_port_addresses.contains(self.address) {
            return None;
        }
        served(self.as_node_port())
    }

    /// The NodePort of the same family, protocol and port.
    pub fn as_node_port(self) -> Self {
        Self::node_port(self.family(), self.protocol, self.port)
    }

    pub fn is_node_port(&self) -> bool {
        self.address.is_unspecified()
    }

    pub fn family(&self) -> Family {
        Family::of(self.address)
    }
}

impl fmt::Display for FrontendKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{}",
            SocketAddr::new(self.address, self.port),
            self.protocol
        )
    }
}

/// In order of precedence, when two Services claim one frontend.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FrontendKind {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    #[serde(rename = "LoadBalancerIP")]
    LoadBalancerIp,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    NodePort,
}

impl FrontendKind {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::ClusterIp => "cluster IP",
            Self::LoadBalancerIp => "load-balancer IP",
            Self::ExternalIp => "external IP",
            Self::NodePort => "NodePort",
        }
    }
}
