//! The pages, in the order in which an operator meets them.

use serde_json::{Value, json};

use super::run;
use crate::rig::*;

const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets";

/// The Service that the pages take as their example.
fn publish_shop(lab: &Lab, api: &ApiServer) {
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.10"}]}}});
    let web = Service::new("web", 1)
        .namespace("shop")
        .only(V4)
        .ports(&[(Protocol::Tcp, 443)])
        .load_balancer()
        .patch(status);
    api.apply_all(web.with_slices([lab.pod("a")]));
}

fn kube_proxy_config() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "kube-proxy", "namespace": "kube-system"},
        "data": {"config.conf": "kind: KubeProxyConfiguration\nmode: ipvs\n"},
    })
}

/// The objects that kubeadm makes, as far as the pages touch them.
fn publish_kube_proxy(api: &ApiServer) {
    let labels = json!({"k8s-app": "kube-proxy"});
    let pod = json!({
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "containers": [{"name": "kube-proxy", "image": "kube-proxy"}],
    });
    api.apply(kube_proxy_config());
    api.apply(json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "kube-proxy", "namespace": "kube-system"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }));
}

#[test]
fn the_task_pages_do_what_they_say() {
    let lab = Lab::new();
    let api = ApiServer::start_with(&lab, &["--allow-privileged"]);
    publish_shop(&lab, &api);
    publish_kube_proxy(&api);
    let variables = [
        ("IMAGE", "localhost/kube-sluice"),
        ("TAG", "next"),
        ("API_SERVER", api_server::URL),
    ];
    let follow = |page: &str| {
        kubelet::run_preflights(&api, || run(&api, &format!("{page}.md"), &variables));
    };
    let pod_of = |name: &str| api.get(&format!("{DAEMON_SETS}/{name}"))["spec"]["template"].take();
    let is_installed = || {
        let path = format!("{DAEMON_SETS}/kube-sluice");
        api.request("GET", &path, &Value::Null).0 == 200
    };
    let kube_proxy = pod_of("kube-proxy");

    follow("install");
    let pod = pod_of("kube-sluice");
    let config = pod["metadata"]["annotations"]["kube-sluice.dev/config"].clone();
    assert!(config.as_str().unwrap().contains("mode: ipvs"), "{config}");
    follow("restrict-a-service");
    follow("find-why-a-client-is-refused");

    // The copy of kube-proxy's configuration outlives the original.
    api.delete(kube_proxy_config());
    follow("upgrade");
    let pod = pod_of("kube-sluice");
    assert_eq!(
        pod["metadata"]["annotations"]["kube-sluice.dev/config"],
        config
    );
    follow("go-back");
    assert!(!is_installed());

    follow("move-from-kube-proxy");
    assert!(is_installed());
    assert_ne!(pod_of("kube-proxy"), kube_proxy);
    follow("go-back");
    assert_eq!(pod_of("kube-proxy"), kube_proxy);
    // Uninstalling has kept the definitions, and so any policies.
    api.get("/apis/kube-sluice.dev/v1alpha1/sourcerangepolicies");
}
