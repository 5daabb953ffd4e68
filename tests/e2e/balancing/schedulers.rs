//! Round robin, least connections and slow start.

use super::*;

fn counts(probe: &Probe, connections: u32) -> Vec<(String, u32)> {
    let mut counts = BTreeMap::new();
    for _ in 0..connections {
        *counts.entry(probe.answer().pod).or_default() += 1;
    }
    counts.into_iter().collect()
}

fn exactly(counts: &[(&str, u32)]) -> Vec<(String, u32)> {
    counts
        .iter()
        .map(|&(pod, count)| (pod.into(), count))
        .collect()
}

#[test]
fn round_robin_is_exact_whatever_other_services_do_and_follows_weights() {
    let lab = Lab::with_pods(&[&["a", "b", "c"]]);
    let [a, b, c] = ["a", "b", "c"].map(|name| Endpoint::from(lab.pod(name)));
    let web = Service::new("web", 1).annotation(BALANCING, "round-robin");
    let other = Service::new("other", 2);
    let files = Manifests::new();
    files.apply_all(web.with_slices([a.clone(), b.clone(), c.clone()]));
    files.apply_all(other.with_slices([a.clone(), b.clone(), c.clone()]));
    let ipvs = ["--proxy-mode=ipvs", "--ipvs-scheduler=rr"];
    let mut daemon = lab.node().sluice(&files).args(ipvs).start();
    let noise = lab.outsider().tcp(other.cluster_ip(V4)).stream();
    let even = exactly(&[("a", 20), ("b", 20), ("c", 20)]);
    for family in Family::BOTH {
        assert_eq!(
            counts(&lab.outsider().tcp(web.cluster_ip(family)), 60),
            even
        );
        assert_eq!(
            counts(&lab.node().client().udp(web.cluster_ip(family)), 60),
            even
        );
    }
    let answers = noise.finish().answers;
    assert!(
        answers.values().max().unwrap() - answers.values().min().unwrap() <= 1,
        "{answers:?}"
    );

    files.apply_all(web.slices([a, b]));
    files.apply_all(weighted(&web, "heavy", (WEIGHT, "300"), &[c]));
    let question = format!("explain --from=2001:db8::1 --to={}", web.cluster_ip(V6));
    eventually("the weights", || ask(&lab, &question).contains("60.0%"));
    assert!(ask(&lab, &question).contains("they take turns"));
    daemon.restart();
    let probe = lab.outsider().tcp(web.cluster_ip(V6));
    assert_eq!(
        counts(&probe, 50),
        exactly(&[("a", 10), ("b", 10), ("c", 30)])
    );
    assert_eq!(status(&lab, "web")["balancing"], "round-robin");

    let rounds = || {
        lab.node()
            .netns
            .nft_names("chains")
            .matches("chain round-")
            .count()
    };
    eventually_eq("a round for each port and family", 8, rounds);
    files.delete(&web);
    eventually_eq("its rounds to go", 4, rounds);
    daemon.stop();
    let mut cleanup = daemon::Launch::bare(&lab.node().netns)
        .arg("--cleanup")
        .spawn();
    assert!(cleanup.wait_for_exit().success());
    assert_eq!(rounds(), 0);
}

#[test]
fn under_least_connections_a_new_pod_catches_up_with_one_that_holds_many() {
    let lab = Lab::new();
    let web = Service::new("web", 1)
        .only(V4)
        .annotation(BALANCING, "least-connections");
    let files = Manifests::new();
    files.apply_all(web.with_slices([lab.pod("a")]));
    let _daemon = lab.node().sluice(&files).start();
    let probe = lab.outsider().tcp(web.cluster_ip(V4));
    let _old = Vec::from_iter((0..100).map(|_| probe.connect()));

    files.apply_all(web.slices([lab.pod("a"), lab.pod("b")]));
    let question = format!(
        "explain -o=json --from=192.0.2.1 --to={}",
        web.cluster_ip(V4)
    );
    let share_of_b = || {
        let answer: Value = serde_json::from_str(&ask(&lab, &question)).unwrap();
        answer["backends"][1]["share"].as_f64().unwrap_or(0.0)
    };
    eventually("the new pod to be favoured", || share_of_b() > 0.9);
    let new = Vec::from_iter((0..100).map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        probe.connect()
    }));
    let on_b = new.iter().filter(|it| it.ask().pod() == Some("b")).count();
    assert!(on_b >= 85, "{on_b}");

    let _more = Vec::from_iter((0..20).map(|_| probe.connect()));
    drop(_old);
    eventually("the emptied pod to be favoured", || share_of_b() < 0.1);
}

#[test]
fn slow_start_holds_a_new_pod_back_across_a_restart_unless_all_are_new() {
    let lab = Lab::with_pods(&[&["a", "b", "c"]]);
    let slow = |period| {
        Service::new("web", 1)
            .only(V4)
            .annotation("kube-sluice/slow-start", period)
    };
    let (web, files) = (slow("1h"), Manifests::new());
    files.apply_all(web.with_slices([lab.pod("a")]));
    let mut daemon = lab.node().sluice(&files).start();
    let probe = lab.outsider().tcp(web.cluster_ip(V4));
    let warming = || status(&lab, "web")["warming"].clone();
    let on_b = || (0..300).filter(|_| probe.answer().pod == "b").count();

    files.apply_all(web.slices([lab.pod("a"), lab.pod("b")]));
    eventually("b to be warming", || warming()[0]["percent"] == 1);
    let began = warming()[0]["since"].as_str().unwrap()[..19].to_owned();
    assert!(on_b() < 15);
    daemon.restart();
    assert_eq!(warming().as_array().unwrap().len(), 1);
    assert_eq!(warming()[0]["since"], format!("{began}Z"));
    assert!(on_b() < 15);
    assert_eq!(
        daemon.metric("sluice_service_backends{state=\"warming\"}"),
        Some(1.0)
    );

    files.apply_all(web.slices([lab.pod("b"), lab.pod("c")]));
    eventually("c to be warming", || warming()[1].is_object());
    assert_shares(&probe, 300, &[("b", 0.5), ("c", 0.5)]);

    files.apply(slow("2s"));
    files.apply_all(web.slices([lab.pod("a"), lab.pod("b")]));
    probe.wait_for_pod("a");
    eventually("all to be warm", || warming().is_null());
    assert_shares(&probe, 300, &[("a", 0.5), ("b", 0.5)]);
}
