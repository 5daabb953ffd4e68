//! Asking the running daemon, and clients that are pods or ranges.

use serde_json::{Value, json};

use super::{parsed, stderr, stdout};
use crate::rig::daemon::Launch;
use crate::rig::{ApiServer, Cluster, Lab, Manifests, Netns, Service, V4, V6, list, policy};

fn explain(netns: &Netns, words: &str) -> Launch {
    let launch = Launch::bare(netns).unprivileged().arg("explain");
    launch
        .env("KUBECONFIG", "/nonexistent")
        .args(words.split(' '))
}

#[test]
fn on_a_node_the_daemon_answers_and_names_the_policy_that_decides() {
    let lab = Lab::new();
    let web = Service::new("web", 1).load_balancer();
    let files = Manifests::new();
    files.apply_all(web.with_slices([lab.pod("a")]));
    files.apply(list("feed", &["192.0.2.64/27", "10.0.0.0/8"]));
    files.apply(policy("edge", json!({"deny": ["feed"]})));
    let mut daemon = lab
        .node()
        .sluice(&files)
        .arg("--source-range-mode=audit")
        .start();
    let command = |words: &str| {
        explain(
            &lab.node().netns,
            &format!("--to=web:80 --via=load-balancer {words}"),
        )
        .command()
    };
    let ask = |words: &str| parsed(&mut command(words));

    let answer = ask("--from=192.0.2.66");
    assert_eq!(
        json!([
            answer["askedDaemon"],
            answer["sourceRangeMode"],
            answer["verdict"]
        ]),
        json!([true, "audit", "drop"])
    );
    let text = stdout(&command("--from=192.0.2.66").output().unwrap());
    let ground = "refused: spec.deny of SourceRangePolicy edge names the list feed, which holds 192.0.2.64/27";
    assert!(text.contains(ground), "{text}");

    let divided = ask("--from=192.0.2.0/25")["fromRange"].take();
    assert_eq!(
        divided["admitted"],
        json!(["192.0.2.0/26", "192.0.2.96/27"])
    );
    assert_eq!(divided["refused"], json!(["192.0.2.64/27"]));

    let ground = |words| ask(words)["sourceRanges"]["enforced"]["reason"].take();
    assert_eq!(
        ground("--from=10.244.2.1 --interface=pod-b"),
        "cluster-source"
    );
    assert_eq!(ground("--from=10.244.2.1 --interface=eth0"), "denied");

    let fails = |words, why| {
        let output = command(words).output().unwrap();
        assert!(
            output.status.code() == Some(2) && stderr(&output).contains(why),
            "{}",
            stderr(&output)
        );
    };
    fails("--from=192.0.2.7 -n shop", "no Service shop/web");
    daemon.kill();
    fails(
        "--from=192.0.2.7 --address=127.0.0.1:10249",
        "no daemon listens",
    );
}

#[test]
fn a_pod_is_traced_at_its_own_node_in_the_family_of_the_target() {
    let lab = Lab::two_nodes();
    let api = ApiServer::start_with(&lab, &["--disable-admission-plugins=ServiceAccount"]);
    let web = Service::new("web", 1)
        .only(V6)
        .spec(json!({"internalTrafficPolicy": "Local"}));
    api.apply_all(web.with_slices([lab.pod("a"), lab.pod("d")]));
    let addresses = [V4, V6].map(|family| lab.pod("c").ip(family));
    api.apply(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "shop", "name": "cart-0"},
        "spec": {"nodeName": "node-2", "containers": [{"name": "cart", "image": "cart"}]},
        "status": {"podIP": addresses[0], "podIPs": addresses.map(|ip| json!({"ip": ip}))},
    }));
    let kubeconfig = api.kubeconfig("admin").display().to_string();
    let command = |words| {
        explain(&lab.outside, words)
            .arg(format!("--kubeconfig={kubeconfig}"))
            .command()
    };

    let answer: Value = parsed(&mut command(
        "--from=shop/cart-0 --to=web:80 --via=cluster-ip",
    ));
    assert_eq!(
        json!([answer["node"], answer["from"]]),
        json!(["node-2", addresses[1]])
    );
    assert_eq!(
        answer["backends"][0]["address"],
        format!("[{}]:8080", lab.pod("d").ip(V6))
    );
    let output = command("--from=pod/cart-0 --to=web:80").output().unwrap();
    assert!(stderr(&output).contains("there is no pod default/cart-0"));
}
