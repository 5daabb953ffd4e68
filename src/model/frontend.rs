//! What a client dials.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Family, Protocol, Ranges, ServedRange, Span};

/// An address, protocol and port. A NodePort has its family's unspecified address, which the
/// model lets no Service hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FrontendKey {
    pub address: IpAddr,
    pub protocol: Protocol,
    /// Of a block, the first.
    pub port: u16,
    #[serde(skip)]
    pub span: Span,
}

impl FrontendKey {
    pub fn new(dialled: SocketAddr, protocol: Protocol) -> Self {
        Self {
            address: dialled.ip(),
            protocol,
            port: dialled.port(),
            span: Span::Declared,
        }
    }

    pub fn node_port(family: Family, protocol: Protocol, port: u16) -> Self {
        let address: IpAddr = match family {
            Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
        };
        Self::new((address, port).into(), protocol)
    }

    /// What a packet to this address and port has dialled: the frontend of that very address, or
    /// else a NodePort, if the address is one that answers on NodePorts, or else a block of a range.
    /// The rules and the BPF program look in the same order.
    pub fn resolve<T>(
        self,
        node_port_addresses: &Ranges,
        served: impl Fn(FrontendKey) -> Option<T>,
    ) -> Option<T> {
        if let Some(addressed) = served(self) {
            return Some(addressed);
        }
        match node_port_addresses.contains(self.address) {
            true => served(self.as_node_port()),
            false => self.blocks().into_iter().find_map(served),
        }
    }

    /// The blocks that would hold this port, the smallest first.
    pub fn blocks(self) -> [Self; Span::BLOCKS.len()] {
        Span::BLOCKS.map(|span| Self {
            port: self.port & span.mask(),
            span,
            ..self
        })
    }

    pub fn range(&self) -> ServedRange {
        ServedRange::of_block(self.protocol, self.port, self.span)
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
        write!(f, "{}", SocketAddr::new(self.address, self.port))?;
        if self.span.ports() > 1 {
            write!(f, "-{}", self.range().last)?;
        }
        write!(f, "/{}", self.protocol)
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
