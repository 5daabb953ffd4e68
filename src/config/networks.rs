//! The settings that name addresses, ranges and interfaces.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::document::Document;
use super::fields::{self, Field};
use super::shape::items;
use crate::host::IngressInterfaces;
use crate::model::{Family, PerFamily, parse_address, parse_range, quote};
use crate::plan::{NodePortAddresses, PodDetector};

/// The kernel's `IFNAMSIZ`, less the final zero.
const LONGEST_INTERFACE_NAME: usize = 15;

pub(super) fn cluster_cidrs(document: &mut Document) -> PerFamily<Option<IpNet>> {
    let field = fields::CLUSTER_CIDR;
    let mut cidrs = PerFamily::default();
    for text in items(&document.text(field)) {
        let Some(net) = parse_range(text) else {
            let why = format!("{} is not a range such as 10.244.0.0/16", quote(text));
            document.fault(field, why);
            continue;
        };
        let family = Family::of(net.addr());
        if Option::replace(&mut cidrs[family], net).is_some() {
            let why = format!("{net} is a second {family} range, and only one is allowed");
            document.fault(field, why);
        }
    }
    cidrs
}

/// Each of `lists` is one use of `--node-cidrs`.
pub(super) fn node_cidrs(document: &mut Document, lists: &[String]) -> Vec<IpNet> {
    let mut ranges = Vec::new();
    for text in lists.iter().flat_map(|list| items(list)) {
        let why = match parse_range(text) {
            None => "is not a range such as 192.168.0.0/24",
            Some(net) if net.prefix_len() == 0 => "would exempt everyone from every policy",
            Some(net) => {
                ranges.push(net);
                continue;
            }
        };
        let fault = format!("--node-cidrs: {} {why}", quote(text));
        document.faults.push(fault);
    }
    ranges
}

pub(super) fn pod_detector(
    document: &mut Document,
    cluster_cidrs: PerFamily<Option<IpNet>>,
) -> PodDetector {
    match document.text(fields::DETECT_LOCAL_MODE).as_str() {
        "" | "ClusterCIDR" => PodDetector::ClusterCidr(cluster_cidrs),
        "NodeCIDR" => PodDetector::NodeCidr,
        "BridgeInterface" => {
            PodDetector::BridgeInterface(pod_interface(document, fields::BRIDGE_INTERFACE))
        }
        "InterfaceNamePrefix" => {
            PodDetector::InterfaceNamePrefix(pod_interface(document, fields::INTERFACE_NAME_PREFIX))
        }
        other => {
            let known = "ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix";
            let why = format!("{} is not {known}", quote(other));
            document.fault(fields::DETECT_LOCAL_MODE, why);
            PodDetector::default()
        }
    }
}

fn pod_interface(document: &mut Document, field: &Field) -> String {
    let name = document.text(field);
    if name.is_empty() {
        document.fault(field, "is required by this detectLocalMode");
    } else if name.len() > LONGEST_INTERFACE_NAME || name.contains('*') || !is_plain(&name) {
        let why = "is not an interface name of at most 15 characters, without wildcards";
        document.fault(field, format!("{} {why}", quote(&name)));
    }
    name
}

/// The kernel refuses slashes, colons and spaces; `nft` could not print the rest.
fn is_plain(name: &str) -> bool {
    !name.contains(|c: char| c.is_whitespace() || c.is_control() || "/:\"'\\".contains(c))
}

pub(super) fn ingress_interfaces(document: &mut Document, text: &str) -> IngressInterfaces {
    let names: Vec<&str> = items(text).collect();
    let mut fault = |why: String| document.faults.push(format!("--ingress-interfaces: {why}"));
    match names.as_slice() {
        ["auto"] => return IngressInterfaces::Auto,
        ["none"] => return IngressInterfaces::None,
        [] => fault("must be auto, none, or a list of names".into()),
        _ => {}
    }
    for &name in &names {
        if name == "auto" || name == "none" {
            fault(format!("{name} cannot be listed with names"));
        } else if !is_plain(name) || name.replace('*', "").len() > LONGEST_INTERFACE_NAME {
            fault(format!("{} can match no interface name", quote(name)));
        }
    }
    IngressInterfaces::Named(names.into_iter().map(str::to_owned).collect())
}

/// An empty list is every address.
pub(super) fn node_port_addresses(document: &mut Document) -> NodePortAddresses {
    let field = fields::NODE_PORT_ADDRESSES;
    let mut primary = false;
    let mut ranges = Vec::new();
    for (index, text) in document.list(field).iter().enumerate() {
        match (text.trim(), parse_range(text)) {
            (_, Some(net)) => ranges.push(net),
            ("primary", _) => primary = true,
            ("all", _) => ranges.extend([Ipv4Net::default().into(), IpNet::V6(Ipv6Net::default())]),
            ("localhost", _) => ranges.extend([
                IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8)),
                IpAddr::from(Ipv6Addr::LOCALHOST).into(),
            ]),
            _ => {
                let why = "is not primary, localhost, all, or a range such as 192.168.0.0/16";
                document.fault_in_list(field, index, format!("{} {why}", quote(text)));
            }
        }
    }
    NodePortAddresses { primary, ranges }
}

pub(super) fn bind_address(document: &mut Document) -> IpAddr {
    let text = document.text(fields::BIND_ADDRESS);
    parse_address(&text).unwrap_or_else(|| {
        let why = format!("{} is not an IP address", quote(&text));
        document.fault(fields::BIND_ADDRESS, why);
        Ipv4Addr::UNSPECIFIED.into()
    })
}

/// Where a server listens, if anywhere. `port_flag` is the deprecated `--healthz-port` or
/// `--metrics-port`: zero turns the server off, and a port in the address wins over any other.
pub(super) fn listen_address(
    document: &mut Document,
    field: &Field,
    default: SocketAddr,
    port_flag: Option<u16>,
) -> Option<SocketAddr> {
    let text = document.text(field);
    let port = port_flag.unwrap_or(default.port());
    let address = if port == 0 || text.is_empty() {
        None
    } else if !document.is_given(field) {
        Some(SocketAddr::new(default.ip(), port))
    } else if let Some(address) = parse_address(&text) {
        Some(SocketAddr::new(address, port))
    } else if let Ok(address) = text.parse() {
        Some(address)
    } else {
        let why = format!(
            "{} is not an IP address and port, as {default} is",
            quote(&text)
        );
        document.fault(field, why);
        None
    };
    document.set(field, address.map(|a| a.to_string()).unwrap_or_default());
    address
}
