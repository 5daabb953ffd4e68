//! A Service that is ours to serve.

use std::net::IpAddr;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Family, FrontendKey, FrontendKind, Labels, Lapse, OwnLimits, PerFamily, PortKey, Protocol,
    Restriction, ServedRange, Span, SynCookies,
};

/// Its namespace and name are DNS labels, so they are safe in the name of a chain.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Service {
    pub created: Option<Timestamp>,
    /// A family without one is not served at all.
    pub cluster_ips: PerFamily<Option<IpAddr>>,
    pub external_ips: Box<[IpAddr]>,
    /// Only those whose `ipMode` is unset or `VIP`.
    pub load_balancer_ips: Box<[IpAddr]>,
    pub ports: Box<[ServicePort]>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    /// The timeout of `ClientIP` affinity in seconds, from 1 to 86,400.
    pub affinity: Option<u32>,
    /// Set only on a LoadBalancer whose external policy is `Local`.
    pub health_check_node_port: Option<u16>,
    pub restriction: Option<Box<Restriction>>,
    pub limits: Option<Box<OwnLimits>>,
    pub syn_cookies: SynCookies,
    pub labels: Labels,
    /// Its type is LoadBalancer, though it may have no address yet.
    pub is_load_balancer: bool,
    /// Why nodes do not see the clients of some load balancer of this Service.
    pub hidden_clients: Option<Lapse>,
    /// The lapses that show in the object alone, whatever the mode and the policies.
    pub lapses: Box<[Lapse]>,
    /// `None` leaves it to the node's configuration.
    pub pick: Option<Pick>,
    /// The Services whose endpoints it uses in place of its own, if any.
    pub split: Box<[Share]>,
    /// `None` turns it on unless the Service is hashed or sticky.
    pub failover: Option<bool>,
    /// In milliseconds, as is the next.
    pub slow_start: Option<u32>,
    pub drain_timeout: Option<u32>,
    /// Sorted, and none touches another.
    pub port_ranges: Box<[ServedRange]>,
}

impl Service {
    pub fn slow_start(&self) -> Option<Duration> {
        self.slow_start.map(|it| Duration::from_millis(it.into()))
    }

    pub fn drain_timeout(&self) -> Option<Duration> {
        self.drain_timeout
            .map(|it| Duration::from_millis(it.into()))
    }

    /// The least wins a frontend or a budget. A Service that has no age comes last.
    pub fn seniority(&self) -> Timestamp {
        self.created.unwrap_or(Timestamp::MAX)
    }

    /// The kinds of frontend that it has in each family.
    pub fn frontend_kinds(&self) -> impl Iterator<Item = (Family, FrontendKind)> {
        let served = (Family::ALL.into_iter()).filter(|&it| self.cluster_ips[it].is_some());
        served.flat_map(|family| {
            let has = |addresses: &[IpAddr]| addresses.iter().any(|&it| Family::of(it) == family);
            let kinds = [
                (FrontendKind::ClusterIp, true),
                (FrontendKind::LoadBalancerIp, has(&self.load_balancer_ips)),
                (FrontendKind::ExternalIp, has(&self.external_ips)),
                (
                    FrontendKind::NodePort,
                    self.ports.iter().any(|it| it.node_port.is_some()),
                ),
            ];
            (kinds.into_iter()).filter_map(move |(kind, has_it)| has_it.then_some((family, kind)))
        })
    }
}

/// One entry of `kube-sluice/split`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    /// A Service in the same namespace.
    pub service: CompactString,
    /// The weight of all its endpoints together.
    pub weight: u16,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServicePort {
    pub name: CompactString,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
    /// A block of a range has no name and no NodePort, and `port` is its first.
    pub span: Span,
}

impl ServicePort {
    /// One port of a range.
    pub fn in_range(protocol: Protocol, port: u16) -> Self {
        Self {
            name: CompactString::default(),
            protocol,
            port,
            node_port: None,
            span: Span::Of1,
        }
    }

    pub fn blocks_of(range: ServedRange) -> impl Iterator<Item = Self> {
        range.blocks().map(move |(port, span)| Self {
            span,
            ..Self::in_range(range.protocol, port)
        })
    }

    pub fn at(&self, address: IpAddr) -> FrontendKey {
        FrontendKey {
            address,
            protocol: self.protocol,
            port: self.port,
            span: self.span,
        }
    }

    pub fn range(&self) -> ServedRange {
        ServedRange::of_block(self.protocol, self.port, self.span)
    }

    pub fn key(&self) -> PortKey {
        (self.protocol, self.port)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

/// What picks the backend of a new connection.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Pick {
    #[default]
    Random,
    /// The client's address.
    SourceHash,
    /// Both addresses, both ports and the protocol.
    #[serde(rename = "maglev")]
    FlowHash,
    RoundRobin,
    LeastConnections,
}

impl Pick {
    pub fn is_hash(self) -> bool {
        matches!(self, Self::SourceHash | Self::FlowHash)
    }

    /// As the annotation spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::SourceHash => "source-hash",
            Self::FlowHash => "maglev",
            Self::RoundRobin => "round-robin",
            Self::LeastConnections => "least-connections",
        }
    }
}
