//! Flags and the configuration file, on a running daemon and against the real kube-proxy.

mod parity;

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Output;

use serde_json::Value;
use tempfile::TempDir;

use crate::rig::daemon::{Launch, METRICS_PORT};
use crate::rig::*;

const KUBEADM: &str = include_str!("kubeadm.yaml");

fn finish(launch: &Launch) -> (Option<i32>, String) {
    let Output { status, stderr, .. } = launch.command().output().unwrap();
    (status.code(), String::from_utf8(stderr).unwrap())
}

fn open_web(lab: &Lab) -> (Manifests, Service) {
    let (files, web) = (Manifests::new(), Service::new("web", 1).load_balancer());
    files.apply(&web);
    files.apply_all(web.slices([lab.pod("a")]));
    (files, web)
}

#[test]
fn an_image_swap_keeps_the_meaning_of_kubeadms_configuration() {
    let lab = Lab::new();
    let (files, web) = open_web(&lab);
    let web = web.ranges(["fd00::/64"]);
    files.apply(&web);
    lab.node().netns.ip("address add 10.0.0.99/24 dev eth0");
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("config.conf");
    fs::write(&path, KUBEADM).unwrap();

    let daemon = Launch::bare(&lab.node().netns)
        .argv0("/usr/local/bin/kube-proxy")
        .arg(format!("--config={}", path.display()))
        .args(["--hostname-override=node-1", "--v=2", "--proxy-mode=ipvs"])
        .arg(files.flag())
        .start();

    let from_pod = lab.pod("b").client().tcp(web.cluster_ip(V4));
    assert_eq!(from_pod.wait_for_pod("a").source, lab.node().ip(V4));
    let secondary = ([10, 0, 0, 99], web.node_port()).into();
    lab.outsider().tcp(secondary).wait_for_pod("a");
    // With no IPv4 range, kube-proxy leaves IPv4 open.
    lab.outsider().tcp(web.lb(V4)).wait_for_pod("a");
    for warning in ["defaults to audit", "--proxy-mode is ignored"] {
        daemon.wait_for_log(warning);
    }
    assert!(!daemon.log().contains('\x1b'), "colour in a file");

    assert_eq!(daemon.get(METRICS_PORT, "/proxyMode").body, "nftables");
    let configz = &daemon.get(METRICS_PORT, "/configz").json()["kubeproxy.config.k8s.io"];
    assert_eq!(configz["iptables"]["syncPeriod"], "30s");
    assert_eq!(configz["conntrack"]["maxPerCore"], 0);
}

#[test]
fn a_swapped_config_map_ends_the_process_and_leaves_the_rules() {
    let lab = Lab::new();
    let (files, web) = open_web(&lab);
    let volume = TempDir::new().unwrap();
    let at = |name: &str| volume.path().join(name);
    let publish = |version: &str, contents: &str| {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("config.conf"), contents).unwrap();
        symlink(version, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    publish("..1", KUBEADM);
    symlink("..data/config.conf", at("config.conf")).unwrap();
    let launch = lab.node().sluice(&files);
    let launch = launch.arg(format!("--config={}", at("config.conf").display()));
    let mut daemon = launch.start();

    publish("..2", &KUBEADM.replace("qps: 0", "qps: 7"));
    assert_eq!(daemon.wait_for_exit().code(), Some(1));
    daemon.wait_for_log("config.conf");
    lab.outsider().tcp(web.lb(V4)).wait_for_pod("a");

    fs::remove_file(at("config.conf")).unwrap();
    assert_eq!(finish(&launch.arg("--cleanup")).0, Some(0));
    assert_eq!(lab.node().netns.nft("list tables"), "");
}

#[test]
fn a_node_inside_the_pod_network_gets_a_warning() {
    let (lab, files) = (Lab::new(), Manifests::new());
    files.apply(lab.node().object());
    let launch = lab.node().sluice(&files);
    let daemon = launch.arg("--cluster-cidr=10.0.0.0/8").start();
    daemon.wait_for_log("the node address 10.0.0.11 is in the pod range 10.0.0.0/8");
}

#[test]
fn an_invalid_configuration_is_one_line_and_touches_nothing() {
    let (netns, files) = (Netns::new(), Manifests::new());
    let launch = Launch::bare(&netns).arg(files.flag()).args([
        "--cluster-cidr=10.244.0.0",
        "--iptables-sync-period=0",
        "--masquerade-all=perhaps\nso",
    ]);
    let (code, log) = finish(&launch);
    assert_eq!((code, log.lines().count()), (Some(1), 1), "{log}");
    for path in ["clusterCIDR", "nftables.syncPeriod", "masqueradeAll"] {
        assert!(log.contains(path), "{log}");
    }
    assert_eq!(netns.nft("list tables"), "");
}

#[test]
fn init_only_sets_the_sysctls_and_no_rule() {
    let netns = Netns::new();
    let launch = Launch::bare(&netns).args([
        "--init-only=true",
        "--conntrack-max-per-core=0",
        "--conntrack-udp-timeout=1m17s",
    ]);
    assert_eq!(finish(&launch).0, Some(0));
    let path = "/proc/sys/net/netfilter/nf_conntrack_udp_timeout";
    assert_eq!(netns.run(|| fs::read_to_string(path)).unwrap(), "77\n");
    assert_eq!(netns.nft("list tables"), "");
}

#[test]
fn a_json_log_is_json_to_its_last_line() {
    let launch = Launch::bare(&Netns::new()).args([
        "--logging-format=json",
        "--proxy-mode=ipvs",
        "--ipvs-scheduler=sed",
        "--write-config-to=/proc/nowhere/config",
    ]);
    let (code, log) = finish(&launch);
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    let lines: Vec<Value> = log.lines().map(parse).collect();
    assert_eq!(code, Some(1));
    assert_eq!(lines[0]["level"], "WARN");
    let last = lines.last().unwrap()["message"].as_str().unwrap();
    assert!(last.starts_with("cannot write /proc/nowhere"), "{log}");
}

#[test]
fn completions_name_commands_and_flags() {
    let script = Netns::new().exec(KUBE_SLUICE, &["completions", "bash"], "");
    assert!(script.contains("status") && script.contains("--source-range-mode"));
    Netns::new().exec("bash", &["-n"], &script);
}
