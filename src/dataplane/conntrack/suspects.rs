//! What has changed since the last sweep, and so which conntrack entries need a look.

use std::net::IpAddr;
use std::ops::BitOrAssign;

use foldhash::HashMap;

use crate::firewall::Guard;
use crate::model::{AddressSet, FrontendKey, Protocol};
use crate::netlink::conntrack::Selection;

/// Which of a frontend's entries may have to go.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Concerns {
    /// A UDP flow may lead to an endpoint that has left, or to none.
    pub udp: bool,
    /// So may an unanswered TCP or SCTP handshake.
    pub handshakes: bool,
    /// The guard may no longer admit a connection's client.
    pub sources: bool,
}

impl Concerns {
    pub const UDP: Self = Self {
        udp: true,
        handshakes: false,
        sources: false,
    };
    pub const SOURCES: Self = Self {
        udp: false,
        handshakes: false,
        sources: true,
    };
    pub const HANDSHAKES: Self = Self {
        udp: false,
        handshakes: true,
        sources: false,
    };
}

impl BitOrAssign for Concerns {
    fn bitor_assign(&mut self, other: Self) {
        self.udp |= other.udp;
        self.handshakes |= other.handshakes;
        self.sources |= other.sources;
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Only unanswered handshakes to a departed TCP or SCTP backend are in doubt. In a large
    /// cluster such a backend departs all the time, and strands a handshake only rarely.
    Leisurely,
    Prompt,
    /// A guard or a list has changed, so a client may be connected who should not be. Or a backend
    /// has been ejected, and its clients are about to try again.
    Immediate,
}

/// The changes in one IP family. They are merged by frontend, so they stay bounded.
#[derive(Debug, Default)]
pub struct Suspects {
    /// `None` while nothing has changed.
    pub urgency: Option<Urgency>,
    /// The concerns of all frontends together.
    pub all_concerns: Concerns,
    frontends: HashMap<FrontendKey, Concerns>,
    /// Where NodePorts answered before they moved. It makes every NodePort a suspect.
    former_node_port_addresses: Option<AddressSet>,
    /// Somebody is no longer one of the cluster's own.
    all_sources: bool,
    everything: bool,
}

impl Suspects {
    pub fn add(&mut self, key: FrontendKey, concerns: Concerns, urgency: Urgency) {
        *self.frontends.entry(key).or_default() |= concerns;
        self.all_concerns |= concerns;
        self.urgency = self.urgency.max(Some(urgency));
    }

    pub fn add_all_sources(&mut self) {
        self.all_sources = true;
        self.urgency = self.urgency.max(Some(Urgency::Prompt));
    }

    pub fn add_former_node_port_addresses(&mut self, addresses: &AddressSet) {
        let former = self.former_node_port_addresses.take();
        let former = former.map_or_else(|| addresses.clone(), |it| it.union(addresses));
        self.former_node_port_addresses = Some(former);
        self.urgency = self.urgency.max(Some(Urgency::Prompt));
    }

    pub fn add_everything(&mut self) {
        self.everything = true;
        self.urgency = self.urgency.max(Some(Urgency::Prompt));
    }

    pub fn merge(&mut self, other: Self) {
        for (key, concerns) in other.frontends {
            self.add(key, concerns, Urgency::Leisurely);
        }
        if let Some(addresses) = &other.former_node_port_addresses {
            self.add_former_node_port_addresses(addresses);
        }
        self.all_sources |= other.all_sources;
        self.everything |= other.everything;
        self.urgency = self.urgency.max(other.urgency);
    }

    /// If so, `all_concerns` is complete only once every frontend has been added to it.
    pub fn reach_beyond_named_frontends(&self) -> bool {
        self.everything || self.all_sources || self.former_node_port_addresses.is_some()
    }

    /// The concerns about a frontend that is no longer served.
    pub fn concerns_of_named(&self, key: &FrontendKey) -> Concerns {
        self.frontends.get(key).copied().unwrap_or_default()
    }

    /// The concerns about a frontend that is served, behind this guard.
    pub fn concerns_of(&self, key: &FrontendKey, guard: Option<&Guard>) -> Concerns {
        let mut concerns = self.concerns_of_named(key);
        if self.everything || (key.is_node_port() && self.former_node_port_addresses.is_some()) {
            concerns |= match key.protocol {
                Protocol::Udp => Concerns::UDP,
                Protocol::Tcp | Protocol::Sctp => Concerns::HANDSHAKES,
            };
        }
        concerns.sources |= guard.is_some() && (self.everything || self.all_sources);
        concerns
    }

    pub fn was_node_port_address(&self, address: IpAddr) -> bool {
        let former = self.former_node_port_addresses.as_ref();
        former.is_some_and(|former| former.contains(address))
    }

    /// The smallest dumps that hold every entry in doubt.
    pub fn selections(&self) -> Vec<Selection> {
        let concerns = self.all_concerns;
        if concerns.sources {
            return vec![Selection::All];
        }
        let udp = concerns.udp.then_some(Selection::Udp);
        let handshakes = concerns.handshakes.then_some(Selection::Unanswered);
        udp.into_iter().chain(handshakes).collect()
    }
}
