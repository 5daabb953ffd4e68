//! Where outsiders can dial a Service.

use std::fmt;
use std::net::IpAddr;

use foldhash::HashSet;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::known::Known;
use crate::cli::repository::balancer_address::AskedAddresses;
use crate::model::{
    Family, FrontendKey, FrontendKind, Object, ObjectId, PortKey, Protocol, ServedRange, Service,
    ServicePort, parse_address,
};
use crate::plan::{Cluster, Frontend, Plan};
use crate::source::files::{Cursor, Tree};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Door {
    LoadBalancer,
    ExternalIp,
    NodePort,
    /// Outsiders can dial it only where the Service network is routed to the nodes.
    ClusterIp,
}

impl Door {
    pub fn name(self) -> &'static str {
        match self {
            Self::LoadBalancer => "load-balancer",
            Self::ExternalIp => "external-ip",
            Self::NodePort => "node-port",
            Self::ClusterIp => "cluster-ip",
        }
    }

    pub fn frontend_kind(self) -> FrontendKind {
        match self {
            Self::LoadBalancer => FrontendKind::LoadBalancerIp,
            Self::ExternalIp => FrontendKind::ExternalIp,
            Self::NodePort => FrontendKind::NodePort,
            Self::ClusterIp => FrontendKind::ClusterIp,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    #[serde(serialize_with = "as_text")]
    pub service: ObjectId,
    pub kind: Door,
    #[serde(serialize_with = "as_text")]
    pub family: Family,
    /// `None` for a NodePort, and for a load balancer that has no address or none yet.
    address: Option<IpAddr>,
    hostname: Option<String>,
    #[serde(serialize_with = "as_text")]
    protocol: Protocol,
    /// `None` for a NodePort that is still to be allocated, and where only a chart knows it.
    port: Option<u16>,
    /// Set for a port range.
    #[serde(skip_serializing_if = "Option::is_none")]
    end_port: Option<u16>,
    /// `None` if only a chart knows it.
    service_port: Option<u16>,
    /// The load balancer opens its own connections to the nodes, which never see its clients.
    #[serde(skip)]
    pub is_proxied: bool,
    /// As the Service has it, so its number may be a stand-in.
    #[serde(skip)]
    pub port_key: PortKey,
}

fn as_text<S: Serializer>(value: &impl fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_v6 = self.family == Family::V6;
        let host = match (self.address, &self.hostname) {
            (Some(address), _) => address.to_string(),
            (None, Some(hostname)) => hostname.escape_debug().to_string(),
            (None, None) if self.kind == Door::NodePort => "*".into(),
            (None, None) => "pending".into(),
        };
        let port = match (self.port, self.service_port) {
            (Some(port), _) => self
                .end_port
                .map_or(port.to_string(), |end| format!("{port}-{end}")),
            (None, Some(port)) => format!("(for {port})"),
            (None, None) => "?".into(),
        };
        let (open, close) = if is_v6 { ("[", "]") } else { ("", "") };
        write!(f, "{open}{host}{close}:{port}/{}", self.protocol)
    }
}

/// One entry of a load balancer's status.
struct Ingress {
    address: Option<IpAddr>,
    hostname: Option<String>,
    is_proxied: bool,
}

/// The load balancers that no node has a frontend for: those that proxy, and one still to come.
fn unserved_ingresses(service: &Service, json: &Value) -> Vec<Ingress> {
    let address = |value: &Value| value.as_str().and_then(parse_address);
    let entries = json["status"]["loadBalancer"]["ingress"].as_array();
    let Some(entries) = entries.filter(|it| !it.is_empty()) else {
        return pending_ingresses(service, json);
    };
    let proxying = |entry: &Value| {
        let (address, hostname) = (address(&entry["ip"]), entry["hostname"].as_str());
        let is_proxied = match address {
            Some(_) => entry["ipMode"] == "Proxy",
            None => hostname.is_some_and(|it| !it.is_empty()),
        };
        is_proxied.then(|| Ingress {
            address,
            hostname: hostname.map(str::to_owned),
            is_proxied,
        })
    };
    entries.iter().filter_map(proxying).collect()
}

/// The addresses that the Service asks for, or else one that is not known yet.
fn pending_ingresses(service: &Service, json: &Value) -> Vec<Ingress> {
    let tree = Tree::from(json.clone());
    let Some(AskedAddresses { mut addresses, .. }) = AskedAddresses::of(&Cursor::root(&tree))
    else {
        return Vec::new();
    };
    addresses.retain(|&it| service.cluster_ips[Family::of(it)].is_some());
    let ingress = |address| Ingress {
        address,
        hostname: None,
        is_proxied: false,
    };
    let mut ingresses = Vec::from_iter(addresses.into_iter().map(Some).map(ingress));
    if ingresses.is_empty() {
        ingresses.push(ingress(None));
    }
    ingresses
}

/// The frontends that the Service wins, and those that it has elsewhere or will be given.
pub fn places(cluster: &Cluster, known: &Known, service: &Service) -> Vec<Place> {
    let Known {
        parsed,
        json,
        values,
        ..
    } = known;
    let id = &parsed.id;
    // The cluster has a Service from values without its claims, and here it wins them all.
    let asked = parsed
        .object
        .as_ref()
        .and_then(Object::as_service)
        .unwrap_or(service);
    let knows_ports = values.as_ref().is_none_or(|it| it.has_ports);
    let plan = cluster.plan(id);
    if plan.frontends.is_empty() {
        return Vec::new();
    }
    let won: HashSet<_> = plan.frontends.iter().map(|it| (it.key, it.kind)).collect();
    let wins = |key, kind| values.is_some() || won.contains(&(key, kind));
    let ingresses = unserved_ingresses(service, json);
    let awaits_node_ports = match json["spec"]["type"].as_str() {
        Some("LoadBalancer") => json["spec"]["allocateLoadBalancerNodePorts"] != false,
        other => other == Some("NodePort"),
    };
    let has_cluster_ips =
        json["spec"]["clusterIP"].is_string() || json["spec"]["clusterIPs"].is_array();
    let mut places = Vec::new();
    let mut add = |family, port: &ServicePort| {
        let service_port = knows_ports.then_some(port.port);
        let at = |kind, address, number| Place {
            service: id.clone(),
            kind,
            family,
            address,
            hostname: None,
            protocol: port.protocol,
            port: number,
            end_port: None,
            service_port,
            is_proxied: false,
            port_key: port.key(),
        };
        let is_of_family = |address: &IpAddr| Family::of(*address) == family;
        for (door, addresses) in [
            (Door::LoadBalancer, &service.load_balancer_ips),
            (Door::ExternalIp, &asked.external_ips),
        ] {
            for address in addresses.iter().copied().filter(is_of_family) {
                if wins(port.at(address), door.frontend_kind()) {
                    places.push(at(door, Some(address), service_port));
                }
            }
        }
        let has_node_port = port.node_port.map_or(awaits_node_ports, |number| {
            let key = FrontendKey::node_port(family, port.protocol, number);
            wins(key, FrontendKind::NodePort)
        });
        places.extend(has_node_port.then(|| at(Door::NodePort, None, port.node_port)));
        if service.is_load_balancer {
            // A manifest's Service has only a stand-in for its address.
            let address = service.cluster_ips[family].filter(|_| has_cluster_ips);
            places.push(at(Door::ClusterIp, address, service_port));
        }
        for ingress in &ingresses {
            if ingress.address.as_ref().is_none_or(is_of_family) {
                places.push(Place {
                    hostname: ingress.hostname.clone(),
                    is_proxied: ingress.is_proxied,
                    ..at(Door::LoadBalancer, ingress.address, service_port)
                });
            }
        }
    };
    for family in Family::ALL {
        if service.cluster_ips[family].is_some() {
            asked.ports.iter().for_each(|port| add(family, port));
        }
    }
    places.extend(of_ranges(cluster, (id, service), &plan, has_cluster_ips));
    if let Some(pending) = ingresses.iter().find(|it| !it.is_proxied) {
        places.extend(of_pending_ranges(cluster, (id, service), pending));
    }
    // Ports whose numbers are not known all look alike.
    places.sort_unstable();
    places.dedup_by_key(|place| Place {
        port_key: (place.protocol, 0),
        ..place.clone()
    });
    places
}

fn in_range(
    id: &ObjectId,
    (kind, family): (Door, Family),
    address: Option<IpAddr>,
    ports: ServedRange,
) -> Place {
    Place {
        service: id.clone(),
        kind,
        family,
        address,
        hostname: None,
        protocol: ports.protocol,
        port: Some(ports.first),
        end_port: Some(ports.last),
        service_port: Some(ports.first),
        is_proxied: false,
        port_key: (ports.protocol, ports.first),
    }
}

fn of_ranges(
    cluster: &Cluster,
    (id, service): (&ObjectId, &Service),
    plan: &Plan,
    has_cluster_ips: bool,
) -> Vec<Place> {
    let place = |(frontend, ports): (&Frontend, ServedRange)| {
        let address = Some(frontend.key.address);
        let (door, address) = match frontend.kind {
            FrontendKind::LoadBalancerIp => (Door::LoadBalancer, address),
            FrontendKind::ExternalIp => (Door::ExternalIp, address),
            FrontendKind::ClusterIp if service.is_load_balancer => {
                (Door::ClusterIp, address.filter(|_| has_cluster_ips))
            }
            FrontendKind::ClusterIp | FrontendKind::NodePort => return None,
        };
        // Another Service's range may have taken the first ports of the block.
        let mut blocks = cluster.firewall().blocks(id).iter();
        let block = blocks.find(|it| it.range().contains(&frontend.key.range()))?;
        Some(Place {
            port_key: block.key(),
            ..in_range(id, (door, frontend.key.family()), address, ports)
        })
    };
    let of_ranges = plan
        .joined_frontends()
        .filter(|it| it.0.key.span.is_block());
    of_ranges.filter_map(place).collect()
}

fn of_pending_ranges(
    cluster: &Cluster,
    (id, service): (&ObjectId, &Service),
    pending: &Ingress,
) -> Vec<Place> {
    let guard = |block: &ServicePort| cluster.guard(id, FrontendKind::LoadBalancerIp, block.key());
    let alike = cluster
        .firewall()
        .blocks(id)
        .chunk_by(|a, b| guard(a) == guard(b));
    let pieces =
        Vec::from_iter(alike.flat_map(|it| ServedRange::merge(it.iter().map(ServicePort::range))));
    let is_served = |family: &Family| {
        service.cluster_ips[*family].is_some()
            && pending.address.is_none_or(|it| Family::of(it) == *family)
    };
    let places = Family::ALL
        .into_iter()
        .filter(is_served)
        .flat_map(|family| {
            (pieces.iter()).map(move |&ports| {
                in_range(id, (Door::LoadBalancer, family), pending.address, ports)
            })
        });
    places.collect()
}
