//! What steering asks of the data plane, and what it is told.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use crate::model::{Family, FrontendKey, ObjectId, Ranges};
use crate::plan::{Cluster, Load, NodeView, Plan};

#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub cluster: &'a Cluster,
    pub node: &'a NodeView,
    /// As the kernel has acknowledged them.
    pub plans: &'a HashMap<Arc<ObjectId>, Arc<Plan>>,
    pub now: Instant,
    pub time: Timestamp,
}

#[derive(Debug, Default)]
pub struct Upshot {
    /// The Services whose steering may differ.
    pub touched: Vec<Arc<ObjectId>>,
    /// Those that must be written again even if it does not, to renew their leases.
    pub renewed: Vec<Arc<ObjectId>>,
    pub orders: Vec<Order>,
}

#[derive(Debug)]
pub enum Order {
    /// Each gets one [`ProbeResult`].
    Probe(Probe),
    /// Each gets one [`Counted`], or word that it failed.
    Count(Count),
    End(Ending),
}

/// A connection's handshake, as conntrack has it.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub client: SocketAddr,
    pub dialled: SocketAddr,
    pub server: IpAddr,
    /// Known unless it was refused.
    pub server_port: Option<u16>,
    pub began: Instant,
    /// How long it was seen to go unanswered.
    pub waited: Duration,
    pub answer: Answer,
}

impl Sample {
    pub fn is_answered(&self) -> bool {
        matches!(self.answer, Answer::Accepted | Answer::Completed)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Awaited,
    Refused,
    /// The client has not replied to that, and so may be forged.
    Accepted,
    Completed,
}

/// A TCP connection from the node, which is closed as soon as it is open.
#[derive(Debug, Clone, Copy)]
pub struct Probe {
    pub number: u64,
    pub target: ProbeTarget,
    pub patience: Duration,
    /// Its Service has its share of probes under way already, so it gives way to those of others.
    pub is_extra: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ProbeTarget {
    Address(SocketAddr),
    /// That of the default route, on this port.
    Gateway(Family, u16),
}

#[derive(Debug, Clone, Copy)]
pub struct ProbeResult {
    pub number: u64,
    pub reply: Reply,
    pub took: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reply {
    Connected,
    Refused,
    Silence,
    /// The node could not send it, which says nothing of the target.
    NotSent,
}

/// Count the connections to these frontends.
#[derive(Debug)]
pub struct Count {
    pub frontends: Arc<HashMap<FrontendKey, Arc<ObjectId>>>,
    pub node_port_addresses: Ranges,
}

/// Lacks the Services that have no connections.
pub type Counted = HashMap<Arc<ObjectId>, Load>;

/// Reset the connections that these frontends have to these endpoints.
#[derive(Debug)]
pub struct Ending {
    pub service: Arc<ObjectId>,
    pub frontends: HashSet<FrontendKey>,
    pub node_port_addresses: Ranges,
    pub endpoints: BTreeSet<IpAddr>,
}
