use std::io::Write;
use std::time::Duration;

use ipnet::IpNet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::load::Loaded;
use super::*;
use crate::firewall::SourceRangeMode;
use crate::host::ConntrackSysctls;
use crate::model::{Family, PerFamily, Pick, Selector};
use crate::plan::{NodePortAddresses, PodDetector, Settings};

const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn load_as(invocation: Invocation, line: &str) -> Result<Loaded, String> {
    let flags = Flags::parse(line.split_whitespace()).unwrap();
    flags.load(invocation).map_err(|error| format!("{error:#}"))
}

fn with_flags(line: &str) -> Result<Loaded, String> {
    load_as(Invocation::Sluice, line)
}

fn with_bytes(contents: impl AsRef<[u8]>, line: &str) -> Result<Loaded, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    with_flags(&format!("--config={} {line}", file.path().display()))
}

fn with_file(fields: &str, line: &str) -> Result<Loaded, String> {
    with_bytes(format!("{HEADER}{fields}"), line)
}

#[track_caller]
fn assert_mentions(text: &str, expected: &[&str]) {
    for part in expected {
        assert!(text.contains(part), "no {part:?} in: {text}");
    }
}

fn default_settings() -> Settings {
    Settings {
        has_api_server: true,
        ..Settings::default()
    }
}

fn nets(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

#[test]
fn every_default_is_valid_for_its_field() {
    for field in fields::ALL {
        assert!(field.shape.parse(field.default).is_ok(), "{field:?}");
    }
}

#[test]
fn with_no_flags_there_is_nothing_to_warn_of() {
    let Loaded {
        config, warnings, ..
    } = with_flags("").unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!(config.policy, default_settings());
    assert_eq!(config.masquerade_bit, 14);
    assert_eq!(config.oom_score_adj, Some(-999));
    assert_eq!(config.healthz_address, "0.0.0.0:10256".parse().ok());
    assert_eq!(config.metrics_address, "127.0.0.1:10249".parse().ok());
}

#[test]
fn flags_are_read_in_gos_spellings() {
    let loaded = with_flags(
        "--masquerade-all --masquerade-all=F --conntrack-tcp-be-liberal=1 -v=4 \
         --oom-score-adj -998 --cluster_cidr 10.244.1.1/16 --iptables-sync-period=1m30s \
         --conntrack-min=0x10 --conntrack-max-per-core=010 --conntrack-udp-timeout=1.5h \
         --conntrack-tcp-timeout-established=0 --hostname-override=Node-A \
         --nodeport-addresses=10.0.0.0/8 --nodeport-addresses=fd00::/8,192.168.0.0/16",
    )
    .unwrap();
    let config = loaded.config;
    assert_eq!(loaded.logging.verbosity, 4);
    assert!(!config.policy.masquerade_all && config.conntrack.tcp_be_liberal);
    assert_eq!(config.oom_score_adj, Some(-998));
    assert_eq!(config.node_name, "node-a");
    assert_eq!(
        config.cluster_cidrs[Family::V4],
        "10.244.0.0/16".parse().ok()
    );
    assert_eq!(config.sync_period.as_secs(), 90);
    assert_eq!(
        (config.conntrack.min, config.conntrack.max_per_core),
        (16, 8)
    );
    assert_eq!(config.conntrack.udp_timeout.as_secs(), 5400);
    assert!(config.conntrack.tcp_established_timeout.is_zero());
    assert_eq!(
        config.policy.node_port_addresses.ranges,
        nets(&["10.0.0.0/8", "fd00::/8", "192.168.0.0/16"])
    );
}

#[test]
fn the_name_kube_proxy_changes_the_defaults_and_says_so() {
    let loaded = load_as(Invocation::KubeProxy, "").unwrap();
    assert_eq!(
        loaded.config.policy.source_range_mode,
        SourceRangeMode::Audit
    );
    assert!(!loaded.config.policy.node_port_addresses.primary);
    assert!(loaded.config.policy.iptables_behaviour);
    assert_eq!(loaded.warnings.len(), 1);
    assert_mentions(&loaded.warnings[0], &["audit"]);

    let explicit = "--source-range-mode=strict --proxy-mode=nftables";
    let loaded = load_as(Invocation::KubeProxy, explicit).unwrap();
    assert_eq!(loaded.config.policy, default_settings());
    assert_eq!(loaded.warnings, [""; 0]);
}

#[test]
fn each_mode_reads_its_own_section() {
    let sections = "iptables: {masqueradeAll: true, masqueradeBit: 0, syncPeriod: 1s}
ipvs: {syncPeriod: 2s}
nftables: {masqueradeBit: 3, syncPeriod: 3s}";
    for (mode, expected, ignored) in [
        ("''", (true, 0, 1, false), "nftables.masqueradeBit"),
        ("ipvs", (true, 0, 2, false), "nftables.masqueradeBit"),
        ("nftables", (false, 3, 3, true), "iptables.masqueradeAll"),
    ] {
        let loaded = with_file(&format!("mode: {mode}\n{sections}"), "").unwrap();
        let config = loaded.config;
        let seen = (
            config.policy.masquerade_all,
            config.masquerade_bit,
            config.sync_period.as_secs(),
            config.policy.node_port_addresses.primary,
        );
        assert_eq!(seen, expected, "{mode}");
        assert_mentions(&loaded.warnings.join("\n"), &[ignored]);
    }
}

#[test]
fn the_file_overrides_kube_proxys_flags_but_for_the_name_and_logging() {
    let loaded = with_file(
        "hostnameOverride: filed\nlogging: {verbosity: 1}\nclientConnection: {kubeconfig: /a}",
        "--hostname-override=flagged -v5 --cluster-cidr=10.0.0.0/8 --kubeconfig=/b \
         --master=https://api.example --source-range-mode=kube-proxy --healthz-port=0",
    )
    .unwrap();
    let config = loaded.config;
    assert_eq!(
        (config.node_name.as_str(), loaded.logging.verbosity),
        ("flagged", 5)
    );
    assert_eq!(config.cluster_cidrs, PerFamily::default());
    assert_eq!(config.policy.source_range_mode, SourceRangeMode::KubeProxy);
    assert!(config.healthz_address.is_some());
    let Input::Api(api) = config.input else {
        panic!("no API server");
    };
    assert_eq!(api.kubeconfig, Some("/a".into()));
    assert_eq!(api.master.as_deref(), Some("https://api.example"));
    let ignored = ["--cluster-cidr is ignored", "--kubeconfig is ignored"];
    assert_mentions(&loaded.warnings.join("\n"), &ignored);
}

#[test]
fn an_empty_value_in_a_file_is_the_default_and_a_conntrack_zero_is_not() {
    let blank = "bindAddress: ''\nmetricsBindAddress: \"\"\nconfigSyncPeriod: 0s\noomScoreAdj: ~
clientConnection: {qps: 0, burst: 0}\niptables: {syncPeriod: 0s, masqueradeBit: null}\nipvs:
conntrack: {maxPerCore: null, tcpEstablishedTimeout: null}\nlogging: {flushFrequency: 0}";
    let document = |fields| with_file(fields, "").unwrap().config.document;
    assert_eq!(document(blank), document(""));

    let zeros = "conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, \
                 tcpCloseWaitTimeout: 0}";
    let conntrack = with_file(zeros, "").unwrap().config.conntrack;
    assert_eq!(conntrack, ConntrackSysctls::default());
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = format!("{HEADER}mode: nftables\nnodePortAddresses:\n- 10.0.0.0/8\n");
    let expected = with_bytes(&clean, "").unwrap().config.document;
    let utf16 = format!("\u{feff}{clean}");
    let utf16: Vec<u8> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let indented = clean.replace('\n', "\n    ");
    let saved = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        format!("---\n# é\n---\n{clean}---\n"),
        format!("kind: ClusterConfiguration\n---\n{clean}"),
        format!("kind: ConfigMap\ndata:\n  other: '{{'\n  config.conf: |-\n    {indented}"),
        clean.replace(":\n- ", ": "),
        expected.to_string(),
    ];
    for contents in saved.map(String::into_bytes).into_iter().chain([utf16]) {
        let loaded = with_bytes(&contents, "").unwrap();
        assert_eq!(loaded.config.document, expected);
        assert_eq!(loaded.warnings, [""; 0]);
    }
}

#[test]
fn a_whole_number_may_be_written_as_helm_writes_it() {
    let loaded = with_file("conntrack: {min: 1.048576e+06, maxPerCore: 8.0}", "").unwrap();
    let conntrack = loaded.config.conntrack;
    assert_eq!((conntrack.min, conntrack.max_per_core), (1 << 20, 8));
    assert!(with_file("conntrack: {min: 1.5}", "").is_err());
}

#[test]
fn unknown_and_repeated_fields_only_warn() {
    let fields = "clusterCidr: 10.0.0.0/8\nmode: ipvs\nmode: nftables\nmasqueradeAll: true
conntrack: {novel: 1}";
    let loaded = with_file(fields, "").unwrap();
    assert_eq!(loaded.config.policy, default_settings());
    let expected = [
        "did you mean clusterCIDR?",
        "line 5",
        "did you mean iptables.masqueradeAll?",
        "\"conntrack.novel\"",
    ];
    assert_mentions(&loaded.warnings.join("\n"), &expected);
}

#[test]
fn every_fault_is_reported_at_once_with_its_path() {
    let fields = "mode: userspace\nclusterCIDR: 10.0.0.0/8,11.0.0.0/8,x\nbindAddress: host
metricsBindAddress: ':1'\noomScoreAdj: 1001\nnodePortAddresses: [primary, 10.0.0.1]
detectLocalMode: BridgeInterface\nconntrack: {min: -1, udpTimeout: 30}\nnftables: 3
iptables: {masqueradeAll: maybe, syncPeriod: -1s}\nhostnameOverride: 7
logging: {format: \"x\\e[31m\"}";
    let error = with_file(fields, "--ingress-interfaces=auto,a/b").unwrap_err();
    let expected = [
        "mode: \"userspace\"",
        "clusterCIDR: 11.0.0.0/8 is a second",
        "clusterCIDR: \"x\"",
        "bindAddress: \"host\"",
        "metricsBindAddress: \":1\"",
        "oomScoreAdj: \"1001\"",
        "nodePortAddresses[1]: \"10.0.0.1\"",
        "detectLocal.bridgeInterface: is required",
        "conntrack.min: \"-1\"",
        "conntrack.udpTimeout: \"30\"",
        "nftables: must be a mapping",
        "iptables.masqueradeAll: \"maybe\"",
        "iptables.syncPeriod: \"-1s\"",
        "hostnameOverride: YAML reads this as 7",
        "logging.format: \"x\\u{1b}[31m\"",
        "--ingress-interfaces: auto cannot",
        "--ingress-interfaces: \"a/b\"",
    ];
    assert_mentions(&error, &expected);
}

#[test]
fn a_file_that_is_no_configuration_is_refused_with_the_reason() {
    let mut bomb = format!("{HEADER}a0: &a0 [x, x, x, x, x, x, x, x, x]\n");
    for level in 1..12 {
        let aliases = format!("*a{}, ", level - 1).repeat(9);
        bomb += &format!("a{level}: &a{level} [{aliases}]\n");
    }
    for (contents, reason) in [
        (
            String::new(),
            "no document with `kind: KubeProxyConfiguration`",
        ),
        (format!("{HEADER}---\n{HEADER}"), "holds 2"),
        (HEADER.replace("v1alpha1", "v9"), "apiVersion"),
        (format!("{HEADER}mode: [\n"), "line"),
        (format!("{HEADER}#{}", " ".repeat(1 << 20)), "1 MiB"),
        (format!("{HEADER}a: {}", "[".repeat(100_000)), "line 3"),
        (bomb, "line"),
    ] {
        assert_mentions(&with_bytes(contents, "").unwrap_err(), &[reason]);
    }
}

#[test]
fn servers_listen_where_kube_proxys_would() {
    let addresses = |loaded: Result<Loaded, String>| {
        let config = loaded.unwrap().config;
        [config.healthz_address, config.metrics_address]
            .map(|address| address.map(|a| a.to_string()).unwrap_or_default())
    };
    assert_eq!(
        addresses(with_file("bindAddress: '::'", "")),
        ["[::]:10256", "[::1]:10249"]
    );
    assert_eq!(
        addresses(with_file("metricsBindAddress: 0.0.0.0", "")),
        ["0.0.0.0:10256", "0.0.0.0:10249"]
    );
    assert_eq!(
        addresses(with_flags("--healthz-port=0 --metrics-bind-address=")),
        ["", ""]
    );
    let ports = "--healthz-port=1 --metrics-port=2 --metrics-bind-address=[::1]:3";
    assert_eq!(addresses(with_flags(ports)), ["0.0.0.0:1", "[::1]:3"]);
}

#[test]
fn the_cluster_ranges_are_kept_whatever_the_detector() {
    let line = "--cluster-cidr=fd00::/48,10.0.0.0/8 --detect-local-mode=InterfaceNamePrefix \
                --pod-interface-name-prefix=cali";
    let config = with_flags(line).unwrap().config;
    let detector = PodDetector::InterfaceNamePrefix("cali".into());
    assert_eq!(config.policy.pod_detector, detector);
    assert_eq!(config.cluster_cidrs[Family::V6], "fd00::/48".parse().ok());
}

#[test]
fn node_ports_on_localhost_alone_do_not_open_every_address() {
    let config = with_flags("--nodeport-addresses=localhost").unwrap().config;
    let expected = NodePortAddresses {
        primary: false,
        ranges: nets(&["127.0.0.0/8", "::1/128"]),
    };
    assert_eq!(config.policy.node_port_addresses, expected);
}

#[test]
fn node_ports_answer_on_localhost_where_kube_proxys_would() {
    let gate = "--feature-gates=KubeProxyNFTablesLocalhostNodePorts=true";
    for (line, is_served, warning) in [
        ("--proxy-mode=iptables", true, ""),
        (
            "--proxy-mode=iptables --iptables-localhost-nodeports=false",
            false,
            "",
        ),
        ("--proxy-mode=ipvs --ipvs-scheduler=sh", true, ""),
        (
            "--nodeport-addresses=primary,localhost",
            false,
            "feature gate",
        ),
        (&format!("{gate} --nodeport-addresses=all"), false, ""),
        (
            &format!("{gate} --nodeport-addresses=primary,127.0.0.1/32"),
            true,
            "",
        ),
        (
            &format!("{gate} --nodeport-addresses=primary,localhost"),
            true,
            "::1",
        ),
    ] {
        let loaded = with_flags(line).unwrap();
        assert_eq!(
            loaded.config.policy.localhost_node_ports, is_served,
            "{line}"
        );
        assert_eq!(
            loaded.warnings.len(),
            usize::from(!warning.is_empty()),
            "{line}"
        );
        assert_mentions(&loaded.warnings.concat(), &[warning]);
    }
}

#[test]
fn an_ipvs_scheduler_is_kept_or_its_stand_in_is_named() {
    for (fields, pick, warning) in [
        ("mode: ipvs\nipvs: {scheduler: sh}", Pick::SourceHash, ""),
        ("mode: ipvs\nipvs: {scheduler: mh}", Pick::FlowHash, ""),
        ("mode: ipvs\nipvs: {scheduler: rr}", Pick::RoundRobin, ""),
        ("mode: ipvs\nipvs: {scheduler: wrr}", Pick::RoundRobin, ""),
        ("mode: ipvs", Pick::RoundRobin, ""),
        (
            "mode: ipvs\nipvs: {scheduler: lc}",
            Pick::LeastConnections,
            "",
        ),
        (
            "mode: ipvs\nipvs: {scheduler: wlc}",
            Pick::LeastConnections,
            "",
        ),
        (
            "mode: ipvs\nipvs: {scheduler: sed}",
            Pick::Random,
            "\"sed\"",
        ),
        ("mode: iptables\nipvs: {scheduler: sh}", Pick::Random, ""),
    ] {
        let loaded = with_file(fields, "").unwrap();
        assert_eq!(loaded.config.policy.default_pick, pick, "{fields}");
        assert_eq!(loaded.warnings.is_empty(), warning.is_empty(), "{fields}");
        assert_mentions(&loaded.warnings.concat(), &[warning]);
    }
}

#[test]
fn a_selector_alone_turns_service_metrics_on() {
    let edge: Option<Selector> = "tier=edge".parse().ok();
    for (line, expected) in [
        ("--service-metrics", Some(Selector::default())),
        ("--service-metrics-selector=tier=edge", edge.clone()),
        (
            "--service-metrics --service-metrics-selector=tier=edge",
            edge,
        ),
        (
            "--service-metrics=false --service-metrics-selector=tier=edge",
            None,
        ),
    ] {
        let config = with_flags(line).unwrap().config;
        assert_eq!(config.policy.service_metrics, expected, "{line}");
    }
}

#[test]
fn node_ranges_add_up_and_cannot_hold_everyone() {
    let line = "--node-cidrs=10.0.0.0/24,fd00::/64 --node-cidrs 10.1.0.0/24";
    let config = with_flags(line).unwrap().config;
    let expected = ["10.0.0.0/24", "fd00::/64", "10.1.0.0/24"];
    assert_eq!(config.policy.node_cidrs, nets(&expected));
    assert!(
        config
            .flags
            .contains(&("node-cidrs".into(), expected.join(",")))
    );
    let error = with_flags("--node-cidrs=::/0,nodes").unwrap_err();
    assert_mentions(&error, &["\"::/0\" would exempt", "\"nodes\" is not"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_duration_survives_being_written(nanoseconds in 0..=i64::MAX, shift in 0..63_u32) {
        let nanoseconds = nanoseconds.unsigned_abs() >> shift;
        let written = shape::Shape::Timeout.parse(&format!("{nanoseconds}ns")).unwrap();
        let read = shape::duration(written.as_str().unwrap());
        prop_assert_eq!(read, Some(Duration::from_nanos(nanoseconds)));
    }
}
