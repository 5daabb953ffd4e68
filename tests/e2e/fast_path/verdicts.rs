//! What cuts or moves a flow on the slow path does so on the fast one.

use serde_json::json;

use super::*;

const DELETED: &str = "kubeproxy_conntrack_reconciler_deleted_entries_total";

impl Site {
    /// The sweep is counted when it is over, and no packet may get through after that.
    #[track_caller]
    fn wait_for_deletions(&self, count: u32) {
        eventually("conntrack to be swept", || {
            self.daemon.metric(DELETED) >= Some(count.into())
        });
    }
}

#[track_caller]
fn assert_cut(connections: [Connection; 4]) {
    for connection in hasty(connections) {
        assert_eq!(connection.ask().pod(), None, "{}", describe(&connection));
    }
}

#[test]
fn a_ban_a_narrowed_list_a_removed_backend_and_a_drain_take_effect_with_the_sweep() {
    // With an early drop, that would stop the packets first.
    let site = Site::start(Lab::new(), &["--ingress-interfaces=none"]);
    let [banned, unlisted, kept] = [1, 2, 3].map(|host| site.connect_from(host));
    eventually_eq("the flows", Some(12.0), || {
        for connections in [&banned, &unlisted, &kept] {
            site.slow_packets_of(connections);
        }
        site.daemon.metric("sluice_fast_path_flows")
    });
    let hosts = |host| Family::BOTH.map(|it| ipnet::IpNet::from(it.documentation_ip(host)));

    site.wait_until_fast(&banned);
    let bans = hosts(1).map(|it| it.to_string());
    site.files.apply(list("bans", &[&bans[0], &bans[1]]));
    site.files.apply(policy("bans", json!({"deny": ["bans"]})));
    site.wait_for_deletions(4);
    assert_cut(banned);

    site.wait_until_fast(&unlisted);
    let web = site.web.clone().ranges(hosts(3).map(|it| it.to_string()));
    site.files.apply(&web);
    site.wait_for_deletions(8);
    assert_cut(unlisted);

    site.wait_until_fast(&kept);
    let [tcp4, udp4, tcp6, udp6] = kept;
    site.files.apply_all(web.slices([site.lab.pod("b")]));
    site.wait_for_deletions(10);
    for (connection, pod) in [(&udp4, "b"), (&udp6, "b"), (&tcp4, "a"), (&tcp6, "a")] {
        assert_eq!(connection.ask().pod(), Some(pod));
    }

    let web = web.annotation("kube-sluice/drain-timeout", "1s");
    site.files.apply(&web);
    for connection in [tcp4, tcp6] {
        eventually_eq("a reset", Outcome::Refused, || connection.ask());
    }
}

#[test]
fn a_changed_route_or_neighbour_holds_at_once() {
    let site = Site::start(Lab::new(), &[]);
    let [_, udp4, _, udp6] = site.connect_from(7);
    let flows = [udp4, udp6];
    let pod = site.lab.pod("a").netns.link_address("eth0");
    for (index, family) in Family::BOTH.into_iter().enumerate() {
        let address = site.lab.pod("a").ip(family);
        let client = family.documentation_ip(7);
        let neighbour = |link: &str| format!("neigh replace {address} dev pod-a lladdr {link}");
        for (change, repair) in [
            (
                format!("route add blackhole {address} metric 0 table local"),
                format!("route del blackhole {address} table local"),
            ),
            (
                format!("route add blackhole {client}"),
                format!("route del blackhole {client}"),
            ),
            (neighbour("02:00:00:00:00:99"), neighbour(&pod.to_string())),
        ] {
            site.wait_until_fast(&flows);
            site.node().ip(&change);
            let flow = flows[index].socket();
            flow.set_read_timeout(Some(stretched(Duration::from_millis(50))))
                .unwrap();
            // One of the daemon's threads must get to run. Without it, this would take up to 4 s.
            wait::retry(stretched(Duration::from_millis(500)), &change, || {
                flow.send(b"?").unwrap();
                let answer = std::io::Read::read(&mut { flow }, &mut [0; 512]);
                answer.err().ok_or("an answer")
            });
            site.node().ip(&repair);
        }
    }
    site.wait_until_fast(&flows);
}

#[test]
fn a_packet_in_a_flows_name_that_comes_by_another_link_is_left_to_the_kernel() {
    let site = Site::start(Lab::new(), &[]);
    let [_, udp, ..] = site.connect_from(7);
    let client = udp.socket().local_addr().unwrap().as_socket().unwrap();
    let flows = [udp];
    site.wait_until_fast(&flows);

    let forger = probe::Client::new(&site.lab.pod("b").netns, Some(client.ip()));
    let forger = forger.udp(site.web.lb(V4)).source_port(client.port());
    let forged = forger.connect();
    site.take_slow_packets();
    for _ in 0..ROUND_TRIPS {
        forged.socket().send(b"?").unwrap();
    }
    assert!(site.take_slow_packets() >= ROUND_TRIPS);
}

#[test]
fn an_entry_that_another_program_deletes_takes_its_flow_along() {
    let site = Site::start(Lab::new(), &[]);
    let [tcp, ..] = site.connect_from(7);
    let open = [tcp];
    site.wait_until_fast(&open);
    let flows = || site.daemon.metric("sluice_fast_path_flows");
    eventually_eq("the flows", Some(1.0), flows);

    (site.node()).exec("conntrack", &["-D", "-s", "192.0.2.7"], "");
    // An idle flow would leave by itself after 8 s.
    wait::retry(stretched(Duration::from_secs(4)), "no flow", || {
        flows().filter(|it| *it == 0.0).ok_or(())
    });
}
