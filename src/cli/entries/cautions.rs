//! The ranges that a command refuses unless it is told to go on: huge ones, and the cluster's own.

use anyhow::bail;
use ipnet::IpNet;
use kube::Client;
use serde::Deserialize;

use crate::cli::resources::Listing;
use crate::client::Fault;
use crate::model::{Family, Kind, parse_entry, quote};

/// By family. A large provider's network fits, and a slip of one digit does not.
const SHORTEST_PREFIX: [u8; 2] = [16, 32];
pub const INSIST: &str = "pass --force if you mean it";

pub fn refuse_huge(ranges: &[IpNet]) -> anyhow::Result<()> {
    for range in ranges {
        let shortest = SHORTEST_PREFIX[Family::of(range.addr()) as usize];
        if range.prefix_len() < shortest {
            let (first, last) = (range.network(), range.broadcast());
            bail!("{range} is wider than a /{shortest}, from {first} to {last}; {INSIST}");
        }
    }
    Ok(())
}

/// A sentence for each of `ranges` that some of `held` overlaps.
pub fn still_held(ranges: &[IpNet], held: &[IpNet], state: &str) -> Vec<String> {
    let sentence = |&range: &IpNet| {
        let holder = held.iter().find(|&&it| overlap(range, it))?;
        Some(format!("{range} {state}: the entry {holder} overlaps it"))
    };
    ranges.iter().filter_map(sentence).collect()
}

fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// Goes on, with a warning, past what it may not list. The daemon exempts pods and nodes anyway.
pub async fn refuse_the_cluster(client: &Client, ranges: &[IpNet]) -> anyhow::Result<()> {
    let (nodes, service_cidrs, api_servers) = tokio::join!(
        Listing::of(Kind::Node).fetch(client),
        Listing::of(Kind::ServiceCidr).fetch(client),
        Listing {
            namespace: Some("default"),
            labels: "kubernetes.io/service-name=kubernetes",
            ..Listing::of(Kind::EndpointSlice)
        }
        .fetch(client),
    );
    let mut own = vec![
        ("127.0.0.0/8".into(), "every node's loopback".into()),
        ("::1".into(), "every node's loopback".into()),
    ];
    for listed in [nodes, service_cidrs, api_servers] {
        let objects: Vec<Object> = match listed {
            Ok(objects) => objects,
            Err(error) => match error.downcast_ref().and_then(Fault::code) {
                // Kubernetes has had ServiceCIDRs only since 1.33.
                Some(http::StatusCode::NOT_FOUND) => continue,
                Some(http::StatusCode::FORBIDDEN) => {
                    tracing::warn!("it may be the cluster's own address: {error}");
                    continue;
                }
                _ => return Err(error),
            },
        };
        own.extend(objects.into_iter().flat_map(Object::networks));
    }
    for (text, what) in own {
        let Some(network) = parse_entry(&text) else {
            continue;
        };
        if let Some(range) = ranges.iter().find(|&&range| overlap(range, network)) {
            bail!("{range} overlaps the cluster itself: {text} is {what}; {INSIST}");
        }
    }
    Ok(())
}

/// The addresses in a Node, a ServiceCIDR or the API server's EndpointSlice.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: kube::core::ObjectMeta,
    spec: Spec,
    status: Status,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
    cidrs: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<NodeAddress>,
}

#[derive(Deserialize)]
struct NodeAddress {
    address: String,
}

#[derive(Deserialize)]
struct Endpoint {
    addresses: Vec<String>,
}

impl Object {
    /// Each with what it is.
    fn networks(self) -> impl Iterator<Item = (String, String)> {
        let name = quote(&self.metadata.name.unwrap_or_default());
        let of_node = self.status.addresses.into_iter().map(|it| it.address);
        let of_api_server = (self.endpoints.into_iter().flatten()).flat_map(|it| it.addresses);
        let groups = [
            (of_node.collect(), format!("an address of the Node {name}")),
            (
                self.spec.pod_cidrs,
                format!("the pod range of the Node {name}"),
            ),
            (self.spec.cidrs, "the Service network".into()),
            (of_api_server.collect(), "an API server's address".into()),
        ];
        (groups.into_iter())
            .flat_map(|(texts, what)| texts.into_iter().map(move |text| (text, what.clone())))
    }
}
