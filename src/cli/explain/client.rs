//! What `--from` says, and the addresses that it comes to.

use std::str::FromStr;

use anyhow::{Context, ensure};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, ApiResource, DynamicObject};

use crate::model::{ObjectId, is_dns_label, is_dns_subdomain, parse_entry};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Client {
    /// An address is a range of one.
    Range(IpNet),
    Pod {
        namespace: Option<String>,
        name: String,
    },
}

impl FromStr for Client {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(range) = parse_entry(text) {
            return Ok(Self::Range(range));
        }
        let text = text.trim();
        let text = text.strip_prefix("pod/").unwrap_or(text);
        let (namespace, name) = text.split_once('/').unzip();
        let name = name.unwrap_or(text);
        // A mistyped address is a valid name too, but it has no letter.
        let is_name = is_dns_subdomain(name) && name.contains(|c: char| c.is_ascii_lowercase());
        if !is_name || !namespace.is_none_or(is_dns_label) {
            return Err(
                "not one IP address, CIDR range or pod, such as 192.0.2.7, 2001:db8::/64 or shop/web-0",
            );
        }
        Ok(Self::Pod {
            namespace: namespace.map(Into::into),
            name: name.into(),
        })
    }
}

/// Where a client's connections start.
pub struct Whereabouts {
    pub ranges: Vec<IpNet>,
    /// The node that a pod runs on.
    pub node: Option<String>,
}

pub async fn find_pod(api: kube::Client, id: &ObjectId) -> anyhow::Result<Whereabouts> {
    // Decoding a typed `Pod` would be a tenth of all the code in this crate.
    let resource = ApiResource::erase::<Pod>(&());
    let pods = Api::<DynamicObject>::namespaced_with(api, &id.namespace, &resource);
    let pod = pods.get_opt(&id.name).await;
    let pod = pod
        .with_context(|| format!("cannot read pod {id}; give its address instead"))?
        .with_context(|| format!("there is no pod {id}"))?;
    let addresses = pod.data["status"]["podIPs"]
        .as_array()
        .into_iter()
        .flatten();
    let ranges = Vec::from_iter(addresses.filter_map(|it| parse_entry(it["ip"].as_str()?)));
    ensure!(!ranges.is_empty(), "pod {id} has no address yet");
    Ok(Whereabouts {
        ranges,
        node: pod.data["spec"]["nodeName"].as_str().map(String::from),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_an_address_a_range_or_a_pod() {
        let range = |text: &str| Ok(Client::Range(text.parse().unwrap()));
        let pod = |namespace: Option<&str>| {
            Ok(Client::Pod {
                namespace: namespace.map(Into::into),
                name: "web-0".into(),
            })
        };
        assert_eq!("192.0.2.7".parse(), range("192.0.2.7/32"));
        assert_eq!("2001:db8::1/64".parse(), range("2001:db8::/64"));
        assert_eq!("pod/web-0".parse(), pod(None));
        assert_eq!("shop/web-0".parse(), pod(Some("shop")));
        assert_eq!("pod/shop/web-0".parse(), pod(Some("shop")));
        for text in [
            "",
            "192.0.2.256",
            "192.0.2.0/33",
            "192.0.2.7:80",
            "2001:db8::g",
            "a/b/c",
        ] {
            assert!(text.parse::<Client>().is_err(), "{text}");
        }
    }
}
