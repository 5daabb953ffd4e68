//! What `--to` says, and the frontend that it comes to.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use crate::model::{
    FrontendKey, FrontendKind, Kind, ObjectId, Protocol, Service, ServicePort, Span, is_dns_label,
    parse_address, quote,
};
use crate::plan::Cluster;
use crate::report::trace::{Origin, Tracer};

const FORMS: &str = "write IP:PORT, [IPV6]:PORT or NAMESPACE/NAME:PORT, \
                     and then /udp or /sctp unless it is TCP";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Address(FrontendKey),
    Service(Named),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Named {
    namespace: Option<String>,
    name: String,
    /// A number or a name.
    port: Option<String>,
    protocol: Option<Protocol>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Via {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

impl Via {
    fn kind(self) -> FrontendKind {
        match self {
            Self::ClusterIp => FrontendKind::ClusterIp,
            Self::LoadBalancer => FrontendKind::LoadBalancerIp,
            Self::ExternalIp => FrontendKind::ExternalIp,
            Self::NodePort => FrontendKind::NodePort,
        }
    }
}

impl Target {
    pub fn lacks_namespace(&self) -> bool {
        matches!(
            self,
            Self::Service(Named {
                namespace: None,
                ..
            })
        )
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if parse_address(text).is_some() {
            return Err(format!("it has no port; {FORMS}"));
        }
        let (host, rest) = text.rsplit_once(':').unzip();
        let (port, protocol) = match rest.and_then(|rest| rest.split_once('/')) {
            Some((port, protocol)) => (Some(port), Some(parse_protocol(protocol)?)),
            None => (rest, None),
        };
        let host = host.unwrap_or(text);
        if let Some(address) = parse_host(host) {
            let port = port
                .and_then(|port| port.parse().ok())
                .filter(|&it| it != 0);
            return Ok(Self::Address(FrontendKey {
                address,
                protocol: protocol.unwrap_or(Protocol::Tcp),
                port: port.ok_or("the port must be a number from 1 to 65535")?,
                span: Span::Declared,
            }));
        }
        let (namespace, name) = host.split_once('/').unzip();
        let name = name.unwrap_or(host);
        if ![name]
            .into_iter()
            .chain(namespace)
            .chain(port)
            .all(is_dns_label)
        {
            return Err(FORMS.into());
        }
        Ok(Self::Service(Named {
            namespace: namespace.map(Into::into),
            name: name.into(),
            port: port.map(Into::into),
            protocol,
        }))
    }
}

/// Without brackets, the end of an IPv6 address cannot be told from a port.
fn parse_host(host: &str) -> Option<IpAddr> {
    match host.strip_prefix('[') {
        Some(rest) => parse_address(rest.strip_suffix(']')?),
        None if host.contains(':') => None,
        None => parse_address(host),
    }
}

fn parse_protocol(text: &str) -> Result<Protocol, &'static str> {
    let mut protocols = Protocol::ALL.into_iter();
    protocols
        .find(|protocol| protocol.name().eq_ignore_ascii_case(text))
        .ok_or("the protocol must be tcp, udp or sctp")
}

impl Named {
    pub fn id(&self, default_namespace: &str) -> ObjectId {
        ObjectId::new(
            self.namespace.as_deref().unwrap_or(default_namespace),
            &self.name,
        )
    }

    /// The frontend that such a client would dial, unless `via` names another.
    pub fn resolve(
        &self,
        cluster: &Cluster,
        tracer: &Tracer,
        default_namespace: &str,
        via: Option<Via>,
    ) -> anyhow::Result<FrontendKey> {
        let id = self.id(default_namespace);
        let port = self.port(&id, served(cluster, &id)?)?;
        let frontends = tracer.frontends(&id, &port);
        let family = tracer.family();
        let Some(&cluster_ip) = frontends.first() else {
            bail!("Service {id} has no {family} address, and --from is {family}");
        };
        let (key, _) = match via {
            Some(via) => {
                *(frontends.iter().find(|(_, kind)| *kind == via.kind())).with_context(|| {
                    let kind = via.kind().in_words();
                    format!("that port of Service {id} has no {family} {kind}")
                })?
            }
            None if tracer.origin() == Origin::Outside => *frontends.get(1).unwrap_or(&cluster_ip),
            None => cluster_ip,
        };
        Ok(key)
    }

    fn port(&self, id: &ObjectId, service: &Service) -> anyhow::Result<ServicePort> {
        let fits = |port: &&ServicePort| {
            let named = |text: &str| port.name == text || text.parse() == Ok(port.port);
            self.port.as_deref().is_none_or(named)
                && self.protocol.is_none_or(|it| it == port.protocol)
        };
        let fitting: Vec<_> = service.ports.iter().filter(fits).collect();
        let one_number = fitting.windows(2).all(|two| two[0].port == two[1].port);
        // TCP sorts first.
        let best = fitting.iter().min_by_key(|port| port.protocol);
        let in_range = || {
            let number = self.port.as_deref()?.parse().ok()?;
            let mut ranges = service.port_ranges.iter();
            let range = ranges.find(|it| {
                (it.first..=it.last).contains(&number)
                    && self.protocol.is_none_or(|wanted| wanted == it.protocol)
            })?;
            Some(ServicePort::in_range(range.protocol, number))
        };
        let declared = best.filter(|_| one_number).map(|&port| port.clone());
        declared.or_else(in_range).with_context(|| {
            let describe = |port: &ServicePort| match port.name.as_str() {
                "" => format!("{}/{}", port.port, port.protocol),
                name => format!("{}/{} ({})", port.port, port.protocol, quote(name)),
            };
            let ports: Vec<_> = (service.ports.iter().map(describe))
                .chain(service.port_ranges.iter().map(ToString::to_string))
                .collect();
            if ports.is_empty() {
                format!("Service {id} has no valid port")
            } else {
                format!(
                    "name one of the ports of Service {id}: {}",
                    ports.join(", ")
                )
            }
        })
    }
}

fn served<'a>(cluster: &'a Cluster, id: &ObjectId) -> anyhow::Result<&'a Service> {
    if let Some(service) = cluster.service(id) {
        return Ok(service);
    }
    let stored = cluster.stored(Kind::Service, id).into_iter();
    let problems = stored.flat_map(|it| &it.problems).map(ToString::to_string);
    let problems: Vec<_> = problems.collect();
    if problems.is_empty() {
        bail!(
            "there is no Service {id} to serve: it does not exist, or is headless, an \
             ExternalName or another proxy's"
        );
    }
    bail!("Service {id} is not served: {}", problems.join(". "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<String, String> {
        Ok(match text.parse()? {
            Target::Address(key) => key.to_string(),
            Target::Service(it) => {
                let [namespace, port] = [it.namespace, it.port].map(Option::unwrap_or_default);
                let protocol = it.protocol.map_or("", Protocol::name);
                format!("{namespace}|{}|{port}|{protocol}", it.name)
            }
        })
    }

    #[test]
    fn a_target_is_an_address_or_a_service() {
        for (text, meaning) in [
            ("192.0.2.1:80", "192.0.2.1:80/TCP"),
            (" 192.0.2.1:53/Udp\n", "192.0.2.1:53/UDP"),
            ("[2001:DB8::1]:9/sctp", "[2001:db8::1]:9/SCTP"),
            ("[::ffff:192.0.2.1]:80", "192.0.2.1:80/TCP"),
            ("shop/web:443", "shop|web|443|"),
            ("shop/web:dns/udp", "shop|web|dns|UDP"),
            ("web:https", "|web|https|"),
            ("shop/web", "shop|web||"),
        ] {
            assert_eq!(parse(text).as_deref(), Ok(meaning));
        }
    }

    #[test]
    fn a_bad_target_is_told_what_to_write() {
        for (text, advice) in [
            ("192.0.2.1", "no port"),
            ("2001:db8::1:80", "no port"),
            ("2001:db8::1:80/tcp", "[IPV6]:PORT"),
            ("192.0.2.1:0", "1 to 65535"),
            ("192.0.2.1:65536", "1 to 65535"),
            ("192.0.2.1:http", "1 to 65535"),
            ("192.0.2.1:80/icmp", "tcp, udp or sctp"),
            ("192.0.2.256:80", "IP:PORT"),
            ("web.shop.svc:80", "NAMESPACE/NAME:PORT"),
            ("shop/web:", "NAMESPACE/NAME:PORT"),
            ("", "IP:PORT"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(advice), "{text}: {error}");
        }
    }
}
