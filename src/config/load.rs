//! Applies kube-proxy's precedence to flags and file, and builds the [`Config`].

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::bail;

use super::document::Document;
use super::file::ConfigFile;
use super::flags::{Flags, TableOwnership};
use super::mode::{EXTERNAL_IPS_GATE, Mode};
use super::ports::{HEALTHZ_PORT, METRICS_PORT};
use super::shape::items;
use super::validated::{Config, Input};
use super::{fields, networks};
use crate::dataplane::early::EarlySettings;
use crate::firewall::SourceRangeMode;
use crate::host::ConntrackSysctls;
use crate::model::{Selector, quote};
use crate::observe::logging::{LogFormat, Logging};
use crate::plan::Settings;
use crate::source::api::ApiSettings;

/// The name that we were started by. As `kube-proxy`, an image swap must change no verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Invocation {
    Sluice,
    KubeProxy,
}

#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    pub logging: Logging,
    /// Held back until logging is set up.
    pub warnings: Vec<String>,
}

impl Loaded {
    pub fn log_warnings(&self) {
        for warning in &self.warnings {
            tracing::warn!("{warning}");
        }
    }
}

impl Config {
    /// What the daemon would make of these flags.
    pub fn from_args(
        args: impl IntoIterator<Item = impl Into<std::ffi::OsString> + Clone>,
    ) -> anyhow::Result<Self> {
        Ok(Flags::parse(args)?.load(Invocation::Sluice)?.config)
    }
}

impl Flags {
    /// Fails with every fault at once. Touches nothing but the file.
    pub fn load(&self, invocation: Invocation) -> anyhow::Result<Loaded> {
        let document = &mut Document::default();
        let file = match &self.config {
            Some(path) if !path.as_os_str().is_empty() => Some(ConfigFile::load(path, document)?),
            _ => None,
        };
        let mode = self.mode(document, file.is_some(), invocation);
        self.apply_field_flags(document, file.is_some(), mode);
        if mode == Mode::Nftables && document.list(fields::NODE_PORT_ADDRESSES).is_empty() {
            document.set(fields::NODE_PORT_ADDRESSES, ["primary"]);
        }

        let cluster_cidrs = networks::cluster_cidrs(document);
        let bind_address = networks::bind_address(document);
        let node_port_addresses = networks::node_port_addresses(document);
        let policy = Settings {
            source_range_mode: self.source_range_mode(document, invocation),
            masquerade_all: document.switch(mode.counterpart(fields::IPTABLES_MASQUERADE_ALL)),
            pod_detector: networks::pod_detector(document, cluster_cidrs),
            localhost_node_ports: mode.localhost_node_ports(document, &node_port_addresses),
            node_port_addresses,
            node_address: Some(bind_address).filter(|address| !address.is_unspecified()),
            iptables_behaviour: mode != Mode::Nftables,
            has_api_server: self.manifests.is_none(),
            default_pick: mode.default_pick(document),
            ignores_external_ips: document.value(fields::FEATURE_GATES)[EXTERNAL_IPS_GATE] == false,
            service_metrics: self.service_metrics(),
            cluster_cidrs,
            node_cidrs: networks::node_cidrs(document, &self.node_cidrs),
            // What the kernel can do is found out later.
            ..Settings::default()
        };
        mode.warn_of_losses(document);
        let sync_period = mode.counterpart(fields::IPTABLES_SYNC_PERIOD);
        if document.duration(sync_period).is_zero() {
            document.fault(sync_period, "must be longer than zero");
        }
        let (healthz_address, metrics_address) =
            self.listen_addresses(document, file.is_some(), bind_address);
        let logging = logging(document);

        let early = EarlySettings {
            kind: self.early_drop,
            stateless: self.early_drop_stateless,
            interfaces: networks::ingress_interfaces(document, &self.ingress_interfaces),
            offload: self.hardware_offload,
            offload_budget: self.hardware_offload_budget,
            denial_log_rate: self.denial_log_rate,
        };

        let config = Config {
            node_name: node_name(document),
            input: self.input(document),
            state_dir: self.state_dir.clone().or_else(systemd_state_dir),
            policy,
            cluster_cidrs,
            masquerade_bit: document.integer(mode.counterpart(fields::IPTABLES_MASQUERADE_BIT)),
            own_tables: self.table_ownership == TableOwnership::Auto,
            early,
            fast_path: self.fast_path,
            denial_log_rate: self.denial_log_rate,
            conntrack: conntrack(document),
            sync_period: document.duration(sync_period),
            healthz_address,
            metrics_address,
            status_address: self
                .status_address(document)
                .filter(|&address| ![healthz_address, metrics_address].contains(&Some(address))),
            bind_address_hard_fail: document.switch(fields::BIND_ADDRESS_HARD_FAIL),
            oom_score_adj: Some(document.integer(fields::OOM_SCORE_ADJ)),
            document: document.to_json(),
            flags: self.values.0.clone(),
            file,
        };
        if !document.faults.is_empty() {
            bail!("invalid configuration: {}", document.faults.join("; "));
        }
        Ok(Loaded {
            config,
            logging,
            warnings: std::mem::take(&mut document.warnings),
        })
    }

    fn mode(&self, document: &mut Document, has_file: bool, invocation: Invocation) -> Mode {
        if let (false, Some(text)) = (has_file, self.fields.get(fields::MODE)) {
            document.set_from_flag(fields::MODE, "proxy-mode", text);
        }
        let mode = match document.text(fields::MODE).as_str() {
            "" if has_file || invocation == Invocation::KubeProxy => Mode::Iptables,
            "" => Mode::Nftables,
            text => Mode::parse(text).unwrap_or_else(|| {
                let why = format!("{} is not iptables, ipvs or nftables", quote(text));
                document.fault(fields::MODE, why);
                Mode::Nftables
            }),
        };
        document.set(fields::MODE, mode.name());
        mode
    }

    fn apply_field_flags(&self, document: &mut Document, has_file: bool, mode: Mode) {
        for flag in &self.fields.0 {
            let field = mode.flag_target(flag.field);
            if has_file && !field.flag_beats_file() {
                if field.shape.parse(&flag.text) != Ok(document.value(field)) {
                    document.warnings.push(format!(
                        "--{} is ignored beside --config; set {} in the file",
                        flag.name, field.path
                    ));
                }
            } else if field.path != fields::MODE.path && !(has_file && flag.text.is_empty()) {
                document.set_from_flag(field, flag.name, &flag.text);
            }
        }
    }

    fn source_range_mode(
        &self,
        document: &mut Document,
        invocation: Invocation,
    ) -> SourceRangeMode {
        match (self.source_range_mode, invocation) {
            (Some(mode), _) => mode,
            (None, Invocation::Sluice) => SourceRangeMode::Strict,
            (None, Invocation::KubeProxy) => {
                document.warnings.push(
                    "started as kube-proxy, so --source-range-mode defaults to audit: verdicts \
                     are kube-proxy's, and what strict would also drop is only counted"
                        .into(),
                );
                SourceRangeMode::Audit
            }
        }
    }

    /// A selector alone is enough to ask for the metrics.
    fn service_metrics(&self) -> Option<Selector> {
        let selector = self.service_metrics_selector.clone();
        match self.service_metrics {
            Some(true) => Some(selector.unwrap_or_default()),
            Some(false) => None,
            None => selector,
        }
    }

    fn listen_addresses(
        &self,
        document: &mut Document,
        has_file: bool,
        bind_address: IpAddr,
    ) -> (Option<SocketAddr>, Option<SocketAddr>) {
        // Only a file's defaults follow the family of bindAddress, as in kube-proxy.
        let (any, loopback): (IpAddr, IpAddr) = if has_file && bind_address.is_ipv6() {
            (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into())
        } else {
            (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into())
        };
        let mut address = |field, default: (IpAddr, u16), port_flag: Option<u16>| {
            let port_flag = port_flag.filter(|_| !has_file);
            networks::listen_address(document, field, default.into(), port_flag)
        };
        let healthz = address(
            fields::HEALTHZ_ADDRESS,
            (any, HEALTHZ_PORT),
            self.healthz_port,
        );
        let metrics = address(
            fields::METRICS_ADDRESS,
            (loopback, METRICS_PORT),
            self.metrics_port,
        );
        if healthz == metrics && healthz.is_some_and(|address| address.port() != 0) {
            document.fault(fields::METRICS_ADDRESS, "is healthzBindAddress too");
        }
        (healthz, metrics)
    }

    fn status_address(&self, document: &mut Document) -> Option<SocketAddr> {
        let text = self.status_bind_address.trim();
        let address = text.parse().ok();
        if address.is_none() && !text.is_empty() {
            let why = "is not an IP address and port, as 127.0.0.1:10266 is";
            let fault = format!("--status-bind-address: {} {why}", quote(text));
            document.faults.push(fault);
        }
        address
    }

    fn input(&self, document: &mut Document) -> Input {
        let master = self.master.clone().filter(|url| !url.is_empty());
        if let Some(path) = &self.manifests {
            if master.is_some() || self.fields.get(fields::KUBECONFIG).is_some() {
                let why = "--manifests: cannot be used with --kubeconfig or --master";
                document.faults.push(why.into());
            }
            return Input::Manifests(path.clone());
        }
        let kubeconfig = document.text(fields::KUBECONFIG);
        Input::Api(ApiSettings {
            kubeconfig: (!kubeconfig.is_empty()).then(|| PathBuf::from(kubeconfig)),
            master,
            endpoints_api: self.endpoints_api,
            has_node_cidrs: self.node_cidrs.iter().any(|list| items(list).count() > 0),
        })
    }
}

/// systemd joins a unit's state directories with colons, and the first is ours.
fn systemd_state_dir() -> Option<PathBuf> {
    let folders = std::env::var_os("STATE_DIRECTORY")?;
    std::env::split_paths(&folders).find(|folder| !folder.as_os_str().is_empty())
}

fn node_name(document: &mut Document) -> String {
    let given = document.text(fields::HOSTNAME);
    let name = given.to_lowercase();
    document.set(fields::HOSTNAME, name.as_str());
    if given.contains("$(") {
        let why = "holds a variable that was not expanded, so it names no Node";
        document.warn(fields::HOSTNAME, format!("{} {why}", quote(&given)));
    }
    if !name.is_empty() {
        return name;
    }
    let host = nix::unistd::gethostname().unwrap_or_default();
    let host = host.to_string_lossy().trim().to_lowercase();
    if host.is_empty() {
        document.fault(fields::HOSTNAME, "is required, as this host has no name");
    }
    host
}

fn conntrack(document: &Document) -> ConntrackSysctls {
    ConntrackSysctls {
        max_per_core: document.integer(fields::CONNTRACK_MAX_PER_CORE),
        min: document.integer(fields::CONNTRACK_MIN),
        tcp_established_timeout: document.duration(fields::TCP_ESTABLISHED_TIMEOUT),
        tcp_close_wait_timeout: document.duration(fields::TCP_CLOSE_WAIT_TIMEOUT),
        tcp_be_liberal: document.switch(fields::TCP_BE_LIBERAL),
        udp_timeout: document.duration(fields::UDP_TIMEOUT),
        udp_stream_timeout: document.duration(fields::UDP_STREAM_TIMEOUT),
    }
}

fn logging(document: &mut Document) -> Logging {
    let format = match document.text(fields::LOG_FORMAT).as_str() {
        "" | "text" => LogFormat::Text,
        "json" => LogFormat::Json,
        other => {
            let why = format!("{} is not text or json", quote(other));
            document.fault(fields::LOG_FORMAT, why);
            LogFormat::Text
        }
    };
    Logging {
        format,
        verbosity: document.integer(fields::VERBOSITY),
    }
}
