//! A policy never refuses the cluster's own pods and nodes.

use super::*;

#[test]
fn a_bogon_feed_spares_pods_and_nodes_but_no_forged_pod_address() {
    let web = balancer("web", 1);
    let own_list = balancer("own-list", 2).annotation(DENY_LISTS, "bogons");
    let lab = Lab::two_nodes();
    let files = manifests(&lab, [&web, &own_list]);
    files.apply(list("bogons", &["10.0.0.0/8", "fc00::/7"]));
    let daemon = lab.node().sluice(&files).start();
    // `outside` takes replies for any address, once the node routes them there.
    let forged = |family: Family| lab.client(family.pick("10.244.200.1", "fd00:10:244::200:1"));
    for family in Family::BOTH {
        assert!(
            is_admitted(forged(family).tcp(web.lb(family))),
            "the control"
        );
    }

    files.apply(policy(
        "bogons",
        json!({"deny": ["bogons"], "allow": ["office"], "scope": "all"}),
    ));
    for family in Family::BOTH {
        let node_port = lab.node().port(family, web.node_port());
        for target in [web.lb(family), node_port] {
            // The early drop spares pod addresses, so this waits for the rules that decide.
            eventually("the policy", || !is_admitted(forged(family).tcp(target)));
            assert!(!is_admitted(lab.outsider().tcp(target)), "{target}");
            for client in [lab.pod("b").client(), lab.node().client()] {
                assert_eq!(client.tcp(target).answer().pod, "a");
            }
        }
        assert_eq!(lab.nodes[1].client().tcp(node_port).answer().pod, "a");
        // A Service's own lists hold for pods too, as its own ranges do.
        assert!(!is_admitted(lab.pod("b").client().tcp(own_list.lb(family))));
    }

    files.delete(lab.nodes[1].object());
    let node_port = lab.node().port(V4, web.node_port());
    eventually("a former node to be refused", || {
        !is_admitted(lab.nodes[1].client().tcp(node_port))
    });

    drop(daemon);
    let _daemon = lab
        .node()
        .sluice(&files)
        .arg("--node-cidrs=10.0.0.8/29")
        .start();
    lab.nodes[1].client().tcp(node_port).wait_for_pod("a");
    assert!(!is_admitted(lab.outsider().tcp(node_port)));
}

/// Only the office is allowed, and no pod CIDR is known.
fn start_with_pods_known_by_interface(lab: &Lab, files: &Manifests) -> Daemon {
    files.delete(lab.node().object());
    files.apply(policy("office", json!({"allow": ["office"]})));
    let launch = lab.node().sluice(files).without("--cluster-cidr");
    let flags = [
        "--detect-local-mode=InterfaceNamePrefix",
        "--pod-interface-name-prefix=pod-",
    ];
    launch.args(flags).start()
}

#[test]
fn pods_that_are_known_only_by_their_interface_are_exempt() {
    let web = balancer("web", 1);
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    let _daemon = start_with_pods_known_by_interface(&lab, &files);
    for family in Family::BOTH {
        assert_eq!(lab.pod("b").client().tcp(web.lb(family)).answer().pod, "a");
        assert!(!is_admitted(lab.outsider().tcp(web.lb(family))));
    }
}

/// Antrea steers its pods' egress by a default route through their own gateway link.
#[test]
fn a_default_route_in_a_side_table_makes_a_second_uplink_face_outside_but_no_pods_link() {
    let web = balancer("web", 1);
    let lab = Lab::new();
    let (node, files) = (lab.node(), manifests(&lab, [&web]));
    files.apply(list("bogons", &["10.0.0.0/8"]));
    files.apply(policy("bogons", json!({"deny": ["bogons"]})));
    let uplink = Netns::new();
    node.netns.link("eth1", &uplink, "eth0");
    node.netns.ip("address add 172.31.0.1/24 dev eth1
         route add default dev pod-b table 100
         route add default via 172.31.0.2 table 101
         rule add to 10.244.200.1 lookup 101");
    uplink.ip("address add 172.31.0.2/24 dev eth0
         address add 10.244.200.1 dev lo
         route add default via 172.31.0.1");
    let forged = probe::Client::new(&uplink, Some(lab::ip("10.244.200.1"))).tcp(web.lb(V4));
    let _daemon = node.sluice(&files).start();

    assert_eq!(lab.pod("b").client().tcp(web.lb(V4)).answer().pod, "a");
    assert!(!is_admitted(forged.clone()));
    for (link, verdict) in [("pod-b", "\"forward\""), ("eth1", "\"drop\"")] {
        let to = format!("--to={}", web.lb(V4));
        let explain =
            daemon::Launch::bare(&node.netns).args(["explain", "--from=10.244.2.1", &to, "-ojson"]);
        let output = explain
            .arg(format!("--interface={link}"))
            .command()
            .output()
            .unwrap();
        let answer = String::from_utf8(output.stdout).unwrap();
        assert_eq!(
            answer
                .split("\"verdict\": ")
                .nth(1)
                .map(|it| it.starts_with(verdict)),
            Some(true),
            "{answer}"
        );
    }
    files.delete(policy("bogons", json!({})));
    forged.wait_for_pod("a");
}

#[test]
fn a_list_edit_cuts_no_pod_that_is_known_only_by_its_interface() {
    let web = balancer("web", 1);
    let lab = Lab::new();
    let files = manifests(&lab, [&web]);
    let _daemon = start_with_pods_known_by_interface(&lab, &files);
    let clients = [
        lab.pod("b").client(),
        lab.client(V4.documentation_ip(OFFICE)),
    ];
    let [kept, cut] = clients.map(|client| client.tcp(web.lb(V4)).connect());
    assert_eq!(cut.ask().pod(), Some("a"));
    files.apply(long_list("office", &[STRANGER], 0));
    eventually("the connection to stop", || cut.ask().pod().is_none());
    assert_eq!(kept.ask().pod(), Some("a"));
}
