//! The objects that we read.

use std::fmt;
use std::sync::Arc;

use compact_str::CompactString;
use ipnet::IpNet;

use super::{
    EndpointSlice, Labels, Node, PeerNode, Problem, Service, SourceRangeList, SourceRangePolicy,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Service,
    EndpointSlice,
    Endpoints,
    Node,
    ServiceCidr,
    SourceRangeList,
    SourceRangePolicy,
    Namespace,
    /// Any Node of the cluster, read only for the addresses that policies exempt.
    PeerNode,
}

impl Kind {
    pub const COUNT: usize = Self::PeerNode as usize + 1;

    /// The kinds that a manifest can name.
    pub const ALL: [Self; 8] = [
        Self::Service,
        Self::EndpointSlice,
        Self::Endpoints,
        Self::Node,
        Self::ServiceCidr,
        Self::SourceRangeList,
        Self::SourceRangePolicy,
        Self::Namespace,
    ];

    /// Kubernetes' spelling.
    pub fn name(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
            Self::Endpoints => "Endpoints",
            Self::Node | Self::PeerNode => "Node",
            Self::ServiceCidr => "ServiceCIDR",
            Self::SourceRangeList => "SourceRangeList",
            Self::SourceRangePolicy => "SourceRangePolicy",
            Self::Namespace => "Namespace",
        }
    }

    pub fn is_namespaced(self) -> bool {
        matches!(self, Self::Service | Self::EndpointSlice | Self::Endpoints)
    }

    /// Whether one of our CRDs defines it.
    pub fn is_custom(self) -> bool {
        matches!(self, Self::SourceRangeList | Self::SourceRangePolicy)
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::Service | Self::Endpoints | Self::Node | Self::PeerNode | Self::Namespace => "v1",
            Self::SourceRangeList | Self::SourceRangePolicy => "kube-sluice.dev/v1alpha1",
            Self::EndpointSlice => "discovery.k8s.io/v1",
            Self::ServiceCidr => "networking.k8s.io/v1",
        }
    }
}

/// The namespace is empty for an object that has none.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId {
    pub namespace: CompactString,
    pub name: CompactString,
}

impl ObjectId {
    /// The kernel holds it across restarts, so no release may change it.
    pub fn stable_hash(&self) -> u64 {
        let mut hash = fnv::FnvHasher::default();
        std::hash::Hasher::write(&mut hash, self.to_string().as_bytes());
        std::hash::Hasher::finish(&hash)
    }

    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// Another object in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        Self::new(&self.namespace, name)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", self.namespace.escape_debug())?;
        }
        write!(f, "{}", self.name.escape_debug())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Object {
    Service(Box<Service>),
    /// One for an EndpointSlice, and one per subset for v1 Endpoints.
    Slices(Box<[EndpointSlice]>),
    Node(Box<Node>),
    ServiceCidr(Box<[IpNet]>),
    List(Arc<SourceRangeList>),
    Policy(Arc<SourceRangePolicy>),
    Namespace(Labels),
    Peer(Box<PeerNode>),
}

impl Object {
    pub fn as_service(&self) -> Option<&Service> {
        match self {
            Self::Service(service) => Some(service),
            _ => None,
        }
    }

    pub fn as_list(&self) -> Option<&Arc<SourceRangeList>> {
        match self {
            Self::List(list) => Some(list),
            _ => None,
        }
    }

    pub fn as_peer(&self) -> Option<&PeerNode> {
        match self {
            Self::Peer(peer) => Some(peer),
            _ => None,
        }
    }
}

/// One object as read, with all that was wrong with it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parsed {
    pub kind: Kind,
    pub id: ObjectId,
    /// Kept only for the kinds that get Events, which must carry it.
    pub uid: Option<CompactString>,
    /// `None` when it is not ours to serve, or is past repair.
    pub object: Option<Object>,
    pub problems: Vec<Problem>,
}
