//! Splitting traffic between two Deployments, with the real controller manager.

use serde_json::Value;

use super::*;
use crate::rig::process::Process;

const PODS: &str = "/api/v1/namespaces/default/pods";

fn deployment(track: &str, replicas: u32) -> Value {
    let labels = json!({"app": "web", "track": track});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": "default", "name": format!("web-{track}")},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": "web"}]}},
        },
    })
}

/// Does a kubelet's part: gives each pod of a track an address of one of the lab's pods.
fn run_pods(api: &ApiServer, track: &str, replicas: usize, behind: &Pod) {
    let pods = || api.get(&format!("{PODS}?labelSelector=track%3D{track}"))["items"].take();
    eventually_eq("the Deployment's pods", replicas, || {
        pods().as_array().unwrap().len()
    });
    for (number, pod) in (1..).zip(pods().as_array().unwrap()) {
        let path = format!(
            "{PODS}/{}/status",
            pod["metadata"]["name"].as_str().unwrap()
        );
        let address = behind.alias(V4, number);
        let status = json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": [{"type": "Ready", "status": "True"}]});
        assert_eq!(
            api.request("PATCH", &path, &json!({"status": status})).0,
            200
        );
    }
}

#[test]
fn a_canary_gets_its_share_whatever_its_number_of_pods() {
    let lab = Lab::new();
    let api = ApiServer::start(&lab);
    let mut manager = lab
        .outside
        .command(api_server::asset("kube-controller-manager"));
    manager.arg(api.admin_flag());
    manager.args([
        "--leader-elect=false",
        "--secure-port=0",
        "--controllers=deployment,replicaset,endpointslice,serviceaccount",
    ]);
    let _manager = Process::spawn(manager).quiet();

    // The controller leaves out a pod whose Node it does not know.
    for (track, replicas) in [("stable", 2), ("canary", 3)] {
        let mut deployment = deployment(track, replicas);
        deployment["spec"]["template"]["spec"]["nodeName"] = json!(lab.node().name);
        api.apply(deployment);
    }
    let selecting = |name, number, selector| {
        Service::new(name, number)
            .only(V4)
            .spec(json!({"selector": selector}))
    };
    let web = selecting("web", 1, json!({"app": "web"}));
    api.apply(&web);
    api.apply(selecting(
        "web-stable",
        2,
        json!({"app": "web", "track": "stable"}),
    ));
    api.apply(selecting(
        "web-canary",
        3,
        json!({"app": "web", "track": "canary"}),
    ));
    run_pods(&api, "stable", 2, lab.pod("a"));
    run_pods(&api, "canary", 3, lab.pod("b"));
    let endpoints = |service: &str| -> Vec<usize> {
        let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        let slices = api.get(&format!(
            "{slices}?labelSelector=kubernetes.io/service-name%3D{service}"
        ));
        let count = |slice: &Value| slice["endpoints"].as_array().map_or(0, Vec::len);
        slices["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(count)
            .filter(|&it| it > 0)
            .collect()
    };
    // Both Deployments land in one slice, so a weight on a slice could not tell them apart.
    eventually_eq("one slice with all pods", vec![5], || endpoints("web"));
    eventually_eq("the tracks' slices", [2, 3], || {
        ["web-stable", "web-canary"].map(|it| endpoints(it).iter().sum::<usize>())
    });

    let split = |shares: &str| api.apply(web.clone().annotation("kube-sluice/split", shares));
    split("web-stable=90,web-canary=10");
    let _daemon = lab.node().sluice(&api).start();
    let probe = lab.outsider().tcp(web.cluster_ip(V4));
    assert_shares(&probe, 1500, &[("a", 0.9), ("b", 0.1)]);
    split("web-stable=0,web-canary=100");
    eventually("the canary to take over", || probe.pods(30) == ["b"]);
}
