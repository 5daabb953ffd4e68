//! The Helm chart, against a real API server.

use std::process::Output;

use serde_json::{Value, json};

use crate::rig::api_server::{URL, asset};
use crate::rig::*;

const CRD: &str =
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/sourcerangelists.kube-sluice.dev";

const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-sluice";

/// Runs a line of helm or kubectl as the cluster's administrator.
fn run(api: &ApiServer, line: &str) -> Output {
    let home = tempfile::tempdir().unwrap();
    let words = Vec::from_iter(line.split_whitespace());
    let mut command = api.netns.command(asset(words[0]));
    command
        .args(&words[1..])
        .current_dir(env!("CARGO_MANIFEST_DIR"));
    command.env("KUBECONFIG", api.kubeconfig("admin"));
    command.env("HOME", home.path()).env("NO_PROXY", "*");
    command.output().unwrap()
}

/// Installs or upgrades the chart, expecting helm to succeed or not. Returns the preflights' logs.
fn deploy(api: &ApiServer, values: &str, succeeds: bool) -> Vec<String> {
    let line = format!(
        "helm upgrade --install kube-sluice charts/kube-sluice -n kube-system --timeout=2m \
         --set apiServer={URL} {values}"
    );
    kubelet::run_preflights(api, || {
        let output = run(api, &line);
        assert_eq!(output.status.success(), succeeds, "{line}: {output:?}");
    })
}

fn installed_mode(api: &ApiServer) -> Option<String> {
    let (_, daemon_set) = api.request("GET", DAEMON_SET, &Value::Null);
    let args = daemon_set["spec"]["template"]["spec"]["containers"][0]["args"].as_array()?;
    let mode = |arg: &Value| Some(arg.as_str()?.strip_prefix("--source-range-mode=")?.into());
    args.iter().find_map(mode)
}

#[test]
fn the_chart_brings_in_strict_only_if_no_verdict_changes_or_that_is_accepted() {
    let lab = Lab::new();
    let api = ApiServer::start_with(&lab, &["--allow-privileged"]);
    let balancer = |name, number| Service::new(name, number).load_balancer();
    let both_families = ["192.0.2.0/24", "2001:db8::/64"];
    api.apply(balancer("half", 1).ranges(["192.0.2.0/24"]));
    api.apply(balancer("whole", 2).ranges(both_families));
    api.apply(balancer("single", 3).only(V4).ranges(["192.0.2.0/24"]));

    let logs = deploy(&api, "", false);
    let named = Vec::from_iter(logs[0].lines().filter(|line| line.contains("default/")));
    let half = "  default/half: its IPv6 load-balancer IP admits everyone, and would admit nobody";
    assert_eq!(named, [half], "{logs:?}");
    assert!(logs[0].contains("--set acceptVerdictChanges=true"));
    assert_eq!(installed_mode(&api), None);
    let left = run(
        &api,
        "kubectl get -A crds,clusterroles,serviceaccounts -o name",
    );
    let left = String::from_utf8(left.stdout).unwrap();
    assert!(
        left.contains("cluster-admin") && !left.contains("sluice"),
        "{left}"
    );

    assert_eq!(deploy(&api, "--set sourceRangeMode=audit", true), [""; 0]);
    // A policy holds in both modes, so it stops nothing.
    api.apply(list("feed", &["198.51.100.0/24"]));
    api.apply(policy("all", json!({"deny": ["feed"]})));
    let logs = deploy(&api, "", false);
    assert!(logs[0].contains("for 1 Service"), "{logs:?}");
    assert_eq!(installed_mode(&api).unwrap(), "audit");

    deploy(&api, "--set acceptVerdictChanges=true", true);
    assert_eq!(installed_mode(&api).unwrap(), "strict");
    assert_eq!(deploy(&api, "", true), [""; 0]);

    deploy(&api, "--set sourceRangeMode=audit", true);
    api.apply(balancer("half", 1).ranges(both_families));
    assert!(deploy(&api, "", true)[0].contains("changes no verdict"));
    assert_eq!(installed_mode(&api).unwrap(), "strict");
}

#[test]
fn a_cluster_with_no_nodes_has_no_preflight_to_wait_for() {
    let lab = Lab::new();
    let api = ApiServer::start_with(&lab, &["--allow-privileged"]);
    api.delete(lab.node().object());
    assert_eq!(deploy(&api, "", true), [""; 0]);
    assert_eq!(installed_mode(&api).unwrap(), "strict");
}

#[test]
fn the_chart_and_the_crds_can_be_applied_in_either_order() {
    let lab = Lab::new();
    let api = ApiServer::start_with(&lab, &["--allow-privileged"]);
    let run = |line: &str| {
        let output = run(&api, line);
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    // The API server has its own say on the capability, too.
    let chart = |verb: &str| {
        run(&format!(
            "helm {verb} kube-sluice charts/kube-sluice -n kube-system \
             --set apiServer=https://192.0.2.1:6443,bpfConntrack=true,acceptVerdictChanges=true"
        ))
    };
    let is_helms =
        || api.get(CRD)["metadata"]["annotations"]["meta.helm.sh/release-name"].is_string();
    let hint = "kubectl apply -k manifests/crds";

    run(hint);
    assert!(chart("install").contains(hint));
    chart("upgrade");
    assert!(!is_helms());
    run("helm uninstall kube-sluice -n kube-system");
    run("kubectl delete -k manifests/crds");

    assert!(!chart("install").contains(hint));
    run(hint);
    assert!(!chart("upgrade").contains(hint));
    assert!(is_helms());
}
