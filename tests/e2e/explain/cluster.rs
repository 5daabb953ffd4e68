//! Both commands against a real API server.

use serde_json::{Value, json};

use super::{column, parsed, stderr};
use crate::rig::daemon::Launch;
use crate::rig::{ApiServer, Cluster, Lab, Manifests, Service, V4};

#[test]
fn a_cluster_is_read_with_kubectls_habits() {
    let lab = Lab::new();
    let api = ApiServer::start(&lab);
    let web = Service::new("web", 1).namespace("shop").load_balancer();
    let web = web.ranges(["192.0.2.0/24"]);
    api.apply(&web);
    api.apply_all(web.slices([lab.pod("a")]));

    // The current context is no good, and the other has a namespace.
    let folder = Manifests::new();
    let text = std::fs::read_to_string(api.kubeconfig("proxy")).unwrap();
    let mut kubeconfig: Value = serde_saphyr::from_str(&text).unwrap();
    kubeconfig["contexts"][0]["name"] = json!("shop");
    kubeconfig["contexts"][0]["context"]["namespace"] = json!("shop");
    kubeconfig["current-context"] = json!("elsewhere");
    folder.write("kubeconfig", kubeconfig.to_string());
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": "/in/the/pod/kubeconfig"},
        "clusterCIDR": "10.244.0.0/16",
        "mode": "nftables",
    });
    folder.write("config", config.to_string());
    let path = |name| folder.path().join(name).display().to_string();

    let explain = Launch::bare(&lab.outside)
        .unprivileged()
        .env("KUBECONFIG", &path("kubeconfig"))
        .args(["explain", "--node=node-1", "--context=shop", "--to=web:80"])
        .arg(format!("--config={}", path("config")));
    let ask = |args: &[&str]| parsed(&mut explain.clone().args(args.to_vec()).command());

    let answer = ask(&["--from=198.51.100.7"]);
    assert_eq!(
        [&answer["verdict"], &answer["reason"]],
        ["drop", "source-ranges"]
    );
    let node_port = format!("--to={}", lab.node().port(V4, web.node_port()));
    let answer = ask(&["--from=10.244.2.1", &node_port]);
    assert_eq!(answer["origin"], "pod");
    assert_eq!(column(&answer["backends"], "address"), ["10.244.1.1:8080"]);
    let answer = ask(&["--from=192.0.2.7", "--to=10.96.9.9:80"]);
    assert_eq!(answer["reason"], "unallocated-cluster-ip");

    let limited = format!("--kubeconfig={}", api.kubeconfig("limited").display());
    let refused = explain
        .without("--context")
        .args(["--from=192.0.2.7", &limited]);
    let output = refused.command().output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(stderr(&output).contains("services"), "{}", stderr(&output));

    let dry_run = lab.node().sluice(&api).arg("--dry-run");
    let preview = parsed(&mut dry_run.unprivileged().command());
    assert_eq!(column(&preview["services"], "name"), ["kubernetes", "web"]);
    assert_eq!(
        preview["services"][1]["admittedRanges"],
        json!(["192.0.2.0/24"])
    );
}
