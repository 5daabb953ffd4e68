//! The Node that we run on.

use std::net::IpAddr;

use compact_str::CompactString;
use ipnet::IpNet;

use super::{Family, PerFamily};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Node {
    /// The first InternalIP of each family, or else its first ExternalIP.
    pub primary: PerFamily<Option<IpAddr>>,
    /// Every InternalIP and ExternalIP.
    pub addresses: Vec<IpAddr>,
    /// The first of each family.
    pub pod_cidrs: PerFamily<Option<IpNet>>,
    pub zone: Option<CompactString>,
    /// It is being deleted, or the cluster autoscaler has marked it for that.
    pub leaving: bool,
}

impl Node {
    /// Its primary addresses, each as a range of one.
    pub fn primary_networks(&self) -> impl Iterator<Item = IpNet> {
        (Family::ALL.into_iter()).filter_map(|family| self.primary[family].map(IpNet::from))
    }
}

/// Any Node of the cluster. It holds so little that most changes to the Node leave it equal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PeerNode {
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: PerFamily<Option<IpNet>>,
}
