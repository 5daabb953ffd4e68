//! Reads a Service.

use std::fmt::Display;
use std::net::IpAddr;

use compact_str::CompactString;
use foldhash::{HashSet, HashSetExt};
use serde::Deserialize;

use super::field::{Field, List, Shape, Text};
use super::metadata::{Labels, Metadata};
use super::reader::{Reader, Reported};
use super::{Wire, balancing, flood, port_ranges, port_sets, ranges};
use crate::model::annotation;
use crate::model::{
    Family, Kind, Lapse, Object, ObjectId, OwnLimits, PerFamily, Problem, Reason, Restriction,
    Service, ServicePort, Span, TrafficPolicy, is_dns_label,
};

const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;
const LONGEST_AFFINITY_SECONDS: u32 = 86_400;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Document {
    metadata: Metadata,
    spec: Field<Spec>,
    status: Field<Status>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    r#type: Text,
    #[serde(rename = "clusterIP")]
    cluster_ip: Text,
    #[serde(rename = "clusterIPs")]
    cluster_ips: List<CompactString>,
    #[serde(rename = "externalIPs")]
    external_ips: List<CompactString>,
    ports: List<Port>,
    internal_traffic_policy: Text,
    external_traffic_policy: Text,
    session_affinity: Text,
    session_affinity_config: Field<AffinityConfig>,
    health_check_node_port: Field<i64>,
    load_balancer_source_ranges: List<CompactString>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    name: Text,
    protocol: Text,
    port: Field<i64>,
    node_port: Field<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Field<ClientIp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClientIp {
    timeout_seconds: Field<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    load_balancer: Field<LoadBalancer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    ingress: List<Ingress>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ingress {
    ip: Text,
    hostname: Text,
    ip_mode: Text,
}

impl Shape for Spec {}
impl Shape for Port {}
impl Shape for AffinityConfig {}
impl Shape for ClientIp {}
impl Shape for Status {}
impl Shape for LoadBalancer {}
impl Shape for Ingress {}

impl Wire for Document {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn object(&self, id: &ObjectId, _: &str, reader: &mut Reader) -> Option<Object> {
        let labels = reader.tolerate(&self.metadata.labels, "metadata.labels");
        let foreign = labels.is_some_and(|labels| labels.has(PROXY_NAME_LABEL));
        if foreign && !reader.thorough {
            return None;
        }
        let spec = reader.required(&self.spec, "spec").ok()?;
        let ours = !foreign && spec.r#type.filled() != Some("ExternalName") && !spec.is_headless();
        if !ours && !reader.thorough {
            return None;
        }
        let service = self.service(spec, id, reader).ok()?;
        if service.cluster_ips == PerFamily::default() && !reader.thorough {
            let message = "holds no address, so the Service is not served";
            reader.report(
                Problem::new(Reason::NoClusterIp, "spec.clusterIP", message)
                    .with_fix("set one: nothing allocates it for a Service in a file"),
            );
            return None;
        }
        ours.then(|| Object::Service(Box::new(service)))
    }
}

impl Document {
    fn service(
        &self,
        spec: &Spec,
        id: &ObjectId,
        reader: &mut Reader,
    ) -> Result<Service, Reported> {
        let namespace = dns_label(&id.namespace, "metadata.namespace", reader);
        let name = dns_label(&id.name, "metadata.name", reader);
        // Annotations that cannot be read may hold a restriction.
        let annotations = reader.optional(&self.metadata.annotations, "metadata.annotations");
        let restriction =
            ranges::restriction(&spec.load_balancer_source_ranges, &self.metadata, reader);
        let limits = OwnLimits {
            values: flood::limits_of_service(&self.metadata, reader),
            scope: restriction.deny_scope(),
            action: restriction.action,
        };
        let restriction = restriction.has_lists().then(|| Box::new(restriction));
        self.metadata
            .report_unread_annotations(Kind::Service, reader);
        let types = [
            ("ClusterIP", false),
            ("NodePort", false),
            ("LoadBalancer", true),
            ("ExternalName", false),
        ];
        let balanced = matches!(reader.choice(&spec.r#type, "spec.type", &types), Ok(true));
        let restricting = restriction.as_deref().filter(|r| r.excludes_anyone());
        let (load_balancer_ips, hidden_clients) =
            self.load_balancers(restricting.is_some(), reader);
        if !balanced
            && load_balancer_ips.is_empty()
            && restricting.is_some_and(Restriction::leaves_side_doors)
        {
            reader.note_lapse(Lapse::NotLoadBalancer);
            let message = "is not LoadBalancer, so the source ranges guard nothing";
            reader.report(
                Problem::new(Reason::SourceRangesNotEnforced, "spec.type", message).with_fix(
                    "use LoadBalancer, or annotate it with kube-sluice/source-ranges-scope: all",
                ),
            );
        }
        let mut policy = |field, path| {
            let policies = [
                ("Cluster", TrafficPolicy::Cluster),
                ("Local", TrafficPolicy::Local),
            ];
            reader.choice(field, path, &policies).unwrap_or_default()
        };
        let internal_policy = policy(&spec.internal_traffic_policy, "spec.internalTrafficPolicy");
        let external_policy = policy(&spec.external_traffic_policy, "spec.externalTrafficPolicy");
        let health_check_node_port = reader
            .optional_port(&spec.health_check_node_port, "spec.healthCheckNodePort")
            .unwrap_or_default()
            .filter(|_| balanced && external_policy == TrafficPolicy::Local);
        let external_ips = reader.each(&spec.external_ips, "spec.externalIPs", |r, text, path| {
            r.address(text, path)
        });
        let mut service = Service {
            created: self.metadata.created(),
            cluster_ips: spec.cluster_ips(reader),
            external_ips: distinct(external_ips),
            load_balancer_ips,
            ports: spec.ports(reader),
            internal_policy,
            external_policy,
            affinity: spec.affinity(reader),
            health_check_node_port,
            restriction,
            limits: (!limits.values.is_empty()).then(|| limits.into()),
            syn_cookies: flood::syn_cookies(
                self.metadata.annotation(annotation::SYN_COOKIES),
                reader,
            ),
            labels: self
                .metadata
                .labels
                .get()
                .map(Labels::to_model)
                .unwrap_or_default(),
            is_load_balancer: balanced,
            hidden_clients,
            pick: balancing::pick(&self.metadata, reader),
            split: balancing::split(&self.metadata, reader),
            failover: balancing::failover(&self.metadata, reader),
            slow_start: balancing::period(&self.metadata, annotation::SLOW_START, reader),
            drain_timeout: balancing::period(&self.metadata, annotation::DRAIN_TIMEOUT, reader),
            port_ranges: port_ranges::of_annotation(&self.metadata, reader),
            lapses: reader.lapses.as_slice().into(),
        };
        let annotated = self.metadata.annotation(annotation::PORTS);
        let guarded_ports = port_sets::of_annotation(annotated, &service, reader);
        if let Some(restriction) = &mut service.restriction {
            restriction.ports = guarded_ports;
        }
        match namespace.and(name).and(annotations) {
            Err(reported) if !reader.thorough => Err(reported),
            _ => Ok(service),
        }
    }

    /// The addresses that packets reach a node with, and why some load balancer has none such.
    fn load_balancers(
        &self,
        restricted: bool,
        reader: &mut Reader,
    ) -> (Box<[IpAddr]>, Option<Lapse>) {
        let Some(balancer) = reader
            .tolerate(&self.status, "status")
            .and_then(|status| reader.tolerate(&status.load_balancer, "status.loadBalancer"))
        else {
            return Default::default();
        };
        let path = "status.loadBalancer.ingress";
        let mut hidden_clients = None;
        let addresses = reader.each(&balancer.ingress, path, |reader, ingress, path| {
            ingress.address(restricted, &mut hidden_clients, path, reader)
        });
        (
            distinct(addresses.into_iter().flatten().collect()),
            hidden_clients,
        )
    }
}

impl Ingress {
    fn address(
        &self,
        restricted: bool,
        hidden_clients: &mut Option<Lapse>,
        path: &dyn Display,
        reader: &mut Reader,
    ) -> Result<Option<IpAddr>, Reported> {
        let modes = [("VIP", false), ("Proxy", true)];
        let proxied = reader.choice(&self.ip_mode, format_args!("{path}.ipMode"), &modes);
        reader.optional(&self.ip, format_args!("{path}.ip"))?;
        let (field, value, lapse) = match (self.ip.filled(), self.hostname.filled()) {
            (Some(text), _) => {
                let address = reader.address(text, format_args!("{path}.ip"))?;
                if !proxied? {
                    return Ok(Some(address));
                }
                ("ipMode", "Proxy", Lapse::IpModeProxy)
            }
            (None, Some(hostname)) => ("hostname", hostname, Lapse::HostnameOnly),
            (None, None) => return Ok(None),
        };
        *hidden_clients = Some(lapse);
        if restricted {
            reader.note_lapse(lapse);
            let message = "no packet reaches a node with this load balancer's address, \
                           so the source ranges cannot be enforced on it here";
            reader.report(
                Problem::new(
                    Reason::SourceRangesNotEnforced,
                    format!("{path}.{field}"),
                    message,
                )
                .with_value(value)
                .with_fix("make sure that the load balancer enforces them"),
            );
        }
        Ok(None)
    }
}

impl Spec {
    fn first_of_cluster_ips(&self) -> Option<&str> {
        self.cluster_ips.get()?.first()?.filled()
    }

    fn is_headless(&self) -> bool {
        self.cluster_ip.filled().or(self.first_of_cluster_ips()) == Some("None")
    }

    /// `clusterIP` repeats the first of `clusterIPs`, and a file may give either.
    fn cluster_ips(&self, reader: &mut Reader) -> PerFamily<Option<IpAddr>> {
        let mut addresses = PerFamily::<Option<IpAddr>>::default();
        if self.is_headless() {
            return addresses;
        }
        let mut add = |reader: &mut Reader, text: &str, path: &dyn Display| {
            let address = reader.address(text, path)?;
            if *addresses[Family::of(address)].get_or_insert(address) != address {
                let what = "is a second cluster IP of its family";
                return Err(reader.invalid(path, text, what, "keep one of each family"));
            }
            Ok(())
        };
        reader.tolerate(&self.cluster_ip, "spec.clusterIP");
        if let Some(text) = self.cluster_ip.filled()
            && Some(text) != self.first_of_cluster_ips()
        {
            add(reader, text, &"spec.clusterIP").ok();
        }
        reader.each(
            &self.cluster_ips,
            "spec.clusterIPs",
            |reader, text, path| add(reader, text, path),
        );
        addresses
    }

    fn ports(&self, reader: &mut Reader) -> Box<[ServicePort]> {
        let (mut ports, mut node_ports) = (HashSet::new(), HashSet::new());
        let read = |reader: &mut Reader, entry: &Port, path: &dyn Display| {
            let (port_path, node_path) =
                (format_args!("{path}.port"), format_args!("{path}.nodePort"));
            let name = reader.optional(&entry.name, format_args!("{path}.name"));
            let protocol = reader.protocol(&entry.protocol, path);
            let port = reader
                .required(&entry.port, port_path)
                .and_then(|&number| reader.port(number, port_path));
            let mut node_port = reader
                .optional_port(&entry.node_port, node_path)
                .unwrap_or_default();
            let (name, protocol, port) = (name?, protocol?, port?);
            let mut repeated = |path, number: u16| {
                let what = format!("is already taken by an earlier {protocol} port");
                reader.invalid(path, &number.to_string(), &what, "use another number")
            };
            if !ports.insert((protocol, port)) {
                return Err(repeated(port_path, port));
            }
            if let Some(number) = node_port.take_if(|n| !node_ports.insert((protocol, *n))) {
                repeated(node_path, number);
            }
            Ok(ServicePort {
                name: name.cloned().unwrap_or_default(),
                protocol,
                port,
                node_port,
                span: Span::Declared,
            })
        };
        reader.each(&self.ports, "spec.ports", read).into()
    }

    fn affinity(&self, reader: &mut Reader) -> Option<u32> {
        let kinds = [("None", false), ("ClientIP", true)];
        if !reader
            .choice(&self.session_affinity, "spec.sessionAffinity", &kinds)
            .ok()?
        {
            return None;
        }
        Some(
            self.affinity_timeout(reader)
                .unwrap_or(DEFAULT_AFFINITY_SECONDS),
        )
    }

    fn affinity_timeout(&self, reader: &mut Reader) -> Option<u32> {
        let config =
            reader.tolerate(&self.session_affinity_config, "spec.sessionAffinityConfig")?;
        let client = reader.tolerate(&config.client_ip, "spec.sessionAffinityConfig.clientIP")?;
        let path = "spec.sessionAffinityConfig.clientIP.timeoutSeconds";
        let written = *reader.tolerate(&client.timeout_seconds, path)?;
        let seconds = u32::try_from(written)
            .ok()
            .filter(|seconds| (1..=LONGEST_AFFINITY_SECONDS).contains(seconds));
        if seconds.is_none() {
            let fix = format!("use a number from 1 to {LONGEST_AFFINITY_SECONDS}");
            reader.invalid(path, &written.to_string(), "is out of range", &fix);
        }
        seconds
    }
}

fn dns_label(text: &str, path: &str, reader: &mut Reader) -> Result<(), Reported> {
    if is_dns_label(text) {
        return Ok(());
    }
    let fix = "use up to 63 lower-case letters, digits and inner hyphens";
    Err(reader.invalid(path, text, "is not a DNS label", fix))
}

fn distinct(mut addresses: Vec<IpAddr>) -> Box<[IpAddr]> {
    let mut seen = HashSet::new();
    addresses.retain(|address| seen.insert(*address));
    addresses.into()
}
