//! Which clients are the cluster's own.

use std::net::IpAddr;

use crate::model::{AddressSet, Family, PerFamily, Ranges};

/// The sender of a connection's first packet.
#[derive(Debug, Clone, Copy)]
pub struct Client<'a> {
    pub address: IpAddr,
    pub arrival: Arrival<'a>,
}

/// The link by which a packet comes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrival<'a> {
    Link(&'a str),
    /// Some link that faces outside.
    Outside,
    /// Whichever link its address suggests: one inside for a pod's, and else one that faces outside.
    ByAddress,
    /// Whichever link would give it the highest standing.
    Innermost,
}

/// In order of trust.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Outsider,
    /// It did not come from outside, so it may be a pod, and no guard keeps it from a cluster IP.
    Insider,
    /// One of the cluster's pods or nodes, which no policy judges.
    Member,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LinkPattern {
    Name(String),
    Prefix(String),
}

impl LinkPattern {
    pub fn matches(&self, link: &str) -> bool {
        match self {
            Self::Name(name) => link == name,
            Self::Prefix(prefix) => link.starts_with(prefix),
        }
    }
}

/// A link that faces outside.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Uplink {
    pub name: String,
    /// Pods send by it too, as by a bridge that holds both them and the network card.
    pub carries_pods: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterSources {
    /// Members on any link.
    pub nodes: Ranges,
    /// Members, except on an uplink. Loopback addresses are among them.
    pub pods: Ranges,
    /// Whether `pods` has any range of pods.
    pub knows_pods: PerFamily<bool>,
    /// Whoever sends by such a link is a member, unless it is an uplink.
    pub pod_links: Option<LinkPattern>,
    pub uplinks: Vec<Uplink>,
}

impl ClusterSources {
    pub fn standing(&self, client: Client) -> Standing {
        if self.nodes.contains(client.address) {
            return Standing::Member;
        }
        let family = Family::of(client.address);
        self.standing_of_stranger(family, self.pods.contains(client.address), client.arrival)
    }

    /// Whether the defences against floods apply. A flood forges its sources, so an address counts
    /// only on a link that pods use too.
    pub fn may_be_flooding(&self, client: Client) -> bool {
        let has_pod_address = self.pods.contains(client.address);
        match client.arrival {
            Arrival::Link(link) => (self.uplinks.iter())
                .any(|uplink| uplink.name == link && !(uplink.carries_pods && has_pod_address)),
            Arrival::Outside => true,
            Arrival::ByAddress => !has_pod_address,
            Arrival::Innermost => false,
        }
    }

    /// Divides addresses by their standing, if they all arrive alike.
    pub fn divide(&self, addresses: &AddressSet, arrival: Arrival) -> [(Standing, AddressSet); 3] {
        let family = addresses.family();
        let nodes = addresses.intersection(&self.nodes[family]);
        let others = addresses.without(&nodes);
        let pods = others.intersection(&self.pods[family]);
        let rest = others.without(&pods);
        [
            (Standing::Member, nodes),
            (self.standing_of_stranger(family, true, arrival), pods),
            (self.standing_of_stranger(family, false, arrival), rest),
        ]
    }

    /// Whether a client's standing on this link can be higher than its address shows.
    pub fn leads_to_pods(&self, link: &str) -> bool {
        self.pod_links.as_ref().is_some_and(|it| it.matches(link))
    }

    /// For a client that has no node's address.
    fn standing_of_stranger(
        &self,
        family: Family,
        has_pod_address: bool,
        arrival: Arrival,
    ) -> Standing {
        let link = match arrival {
            Arrival::Link(link) => link,
            Arrival::ByAddress | Arrival::Innermost if has_pod_address => return Standing::Member,
            Arrival::Innermost if self.pod_links.is_some() => return Standing::Member,
            Arrival::Innermost => return Standing::Insider,
            Arrival::ByAddress | Arrival::Outside => return Standing::Outsider,
        };
        let may_be_pod = has_pod_address || !self.knows_pods[family];
        match self.uplinks.iter().find(|uplink| uplink.name == link) {
            Some(uplink) if uplink.carries_pods && may_be_pod => Standing::Insider,
            Some(_) => Standing::Outsider,
            None if has_pod_address || self.leads_to_pods(link) => Standing::Member,
            None => Standing::Insider,
        }
    }
}
