//! An API server that is down, restarts, forgets, or goes silent.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::json;

use super::relay::{Relay, Trick};
use super::wire::Wire;
use super::{deploy, probe, wait_until_gone};
use crate::rig::api_server::{ETCD_URL, asset};
use crate::rig::daemon::HEALTH_PORT;
use crate::rig::process::Process;
use crate::rig::wait::{deadline, retry};
use crate::rig::*;

fn lists(daemon: &Daemon, plural: &str) -> usize {
    daemon.log().matches(&format!("listed {plural}")).count()
}

#[test]
fn rules_stay_through_outages_and_a_relist_of_the_same_objects_commits_nothing() {
    let lab = Lab::two_nodes();
    let (one, two) = (&lab.nodes[0], &lab.nodes[1]);
    let mut api = ApiServer::start(&lab);
    let steady = deploy(&lab, &api, "steady", 1, "a");
    let first = one.sluice(&api).start();
    let stream = probe(one, &steady).stream_with(Duration::from_millis(20), 20 * deadline());

    let commits = || {
        first
            .metric("sluice_commit_duration_seconds_count")
            .unwrap()
    };
    let before = commits();
    // A server's history begins at its start, so after any write the daemon's place in it is gone.
    api.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "unrelated"}}));
    api.stop();
    first.wait_for_log("cannot reach the API server");
    // Stopped, so that its pauses do not grow while the server starts.
    first.signal(Signal::SIGSTOP);
    let second = two.sluice(&api).spawn();
    second.wait_for_log("cannot reach the API server at https://10.0.0.2:6443");
    assert_eq!(second.get(HEALTH_PORT, "/readyz").status, 503);
    assert_eq!(two.netns.nft("list tables"), "");
    api.restart();
    first.signal(Signal::SIGCONT);
    eventually("a relist", || {
        lists(&first, "services") > 1 && lists(&first, "endpointslices") > 1
    });
    first.wait_for_log("watching services again");
    first.wait_for_log("watching endpointslices again");
    // The sync loop answers this between rounds.
    first.get(daemon::METRICS_PORT, "/status");
    assert_eq!(
        commits(),
        before,
        "a relist that changed nothing reached the kernel"
    );

    retry(2 * deadline(), "the second daemon", || {
        probe(two, &steady)
            .once()
            .pod()
            .map(drop)
            .ok_or("no answer")
    });
    stream.finish().assert_all_answered();
}

/// The second server has another CA, accepts another token, and is at an earlier revision, as
/// after a restore from a backup.
#[test]
fn a_new_ca_a_new_token_and_a_rewound_history_are_all_followed() {
    let lab = Lab::new();
    let node = lab.node();
    let api = ApiServer::start(&lab);
    let web = deploy(&lab, &api, "web", 1, "a");
    let lost = deploy(&lab, &api, "lost", 2, "a");
    for revision in 0..100 {
        api.apply(
            lost.slice(V4, [lab.pod("a")])
                .patch(json!({"metadata": {"labels": {"revision": revision.to_string()}}})),
        );
    }
    api.apply(lost.clone().annotation("note", "the latest write"));
    let everything = json!([{"apiGroups": ["*"], "verbs": ["list", "watch"], "resources": ["*"]}]);
    api.grant("limited", everything.clone());

    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    let kubeconfig = json!({
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "pod"}}],
        "clusters": [{"name": "lab", "cluster": {"server": api_server::URL, "certificate-authority": "ca.crt"}}],
        "users": [{"name": "pod", "user": {"tokenFile": "token"}}],
    });
    fs::write(file("kubeconfig"), kubeconfig.to_string()).unwrap();
    fs::write(file("token"), "limited\n").unwrap();
    fs::copy(api.folder.join("apiserver.crt"), file("ca.crt")).unwrap();
    let daemon = node
        .sluice(&api)
        .arg(format!("--kubeconfig={}", file("kubeconfig").display()))
        .start();

    daemon.signal(Signal::SIGSTOP);
    // The old host goes only after its sockets have closed, so that the daemon hears of it.
    let old_host = api.netns.clone();
    drop(api);
    old_host.ip("link delete eth0");
    let api = ApiServer::start(&lab);
    node.netns.ip("neighbour flush dev eth0");
    deploy(&lab, &api, "web", 1, "b");
    api.grant("other", everything);
    daemon.signal(Signal::SIGCONT);
    daemon.wait_for_log("certificate");
    assert_eq!(probe(node, &web).answer().pod, "a");

    fs::write(file("token"), "other\n").unwrap();
    fs::copy(api.folder.join("apiserver.crt"), file("ca.crt")).unwrap();
    probe(node, &web).wait_for_pod("b");
    wait_until_gone(node, &lost);
    daemon.wait_for_log("Too large resource version");
}

/// A second API server is cut off from etcd, so its cache keeps a Service as it was.
#[test]
fn a_restart_against_a_lagging_server_does_not_reopen_a_narrowed_list() {
    const LAGGING: &str = "https://10.0.0.2:6444";
    let lab = Lab::new();
    let api = ApiServer::start(&lab);
    let web = Service::new("web", 1).only(V4).load_balancer();
    api.apply(web.clone().ranges(["192.0.2.0/24", "198.51.100.0/24"]));
    api.apply_all(web.slices([lab.pod("a")]));
    let to_etcd = Wire::start(&api.netns, "127.0.0.1:2479", "127.0.0.1:2379");
    let flags = api.flags.iter();
    let mut second = api.netns.command(asset("kube-apiserver"));
    second
        .args(flags.map(|flag| flag.replace(ETCD_URL, "http://127.0.0.1:2479")))
        .arg("--secure-port=6444")
        .current_dir(&api.folder);
    let _second = Process::spawn(second).quiet();
    let cached = || {
        let mut kubectl = api.netns.command(asset("kubectl"));
        kubectl.arg("--kubeconfig").arg(api.kubeconfig("proxy"));
        kubectl.args([
            "--server",
            LAGGING,
            "get",
            "--raw=/api/v1/services?resourceVersion=0",
        ]);
        String::from_utf8(kubectl.output().unwrap().stdout).unwrap()
    };
    let launch = lab.node().sluice(&api);
    let lagging = launch.clone().arg(format!("--master={LAGGING}"));
    retry(2 * deadline(), "the second server", || {
        cached().contains("198.51.100.0/24").then_some(()).ok_or(())
    });
    // It serves every kind that a start needs.
    drop(lagging.start());

    let allowed = lab.client("192.0.2.7").tcp(web.lb(V4));
    let removed = lab.client("198.51.100.7").tcp(web.lb(V4));
    let mut daemon = launch.start();
    removed.wait_for_pod("a");
    to_etcd.stall(true);
    api.apply(web.clone().ranges(["192.0.2.0/24"]));
    removed.wait_for(Outcome::Dropped);
    daemon.kill();

    let mut daemon = lagging.spawn();
    let began = Instant::now();
    while began.elapsed() < stretched(Duration::from_secs(3)) {
        assert_eq!(removed.once(), Outcome::Dropped);
        assert_eq!(allowed.once().pod(), Some("a"));
    }
    assert!(cached().contains("198.51.100.0/24"), "it does not lag");
    assert_eq!(daemon.get(HEALTH_PORT, "/readyz").status, 503);
    to_etcd.stall(false);
    daemon.wait_until_ready();
    assert_eq!(removed.once(), Outcome::Dropped);
}

/// The relay speaks HTTP/1.1, and the wires carry HTTP/2. One wait serves all four daemons.
#[test]
fn silence_is_noticed_within_a_minute_and_a_quiet_server_is_asked_nothing() {
    let lab = Lab::with_pods(&[&["a", "b"], &[], &[], &[]]);
    let [one, two, three, four] = &lab.nodes[..] else {
        unreachable!()
    };
    let api = ApiServer::start(&lab);
    let web = deploy(&lab, &api, "web", 1, "a");
    let wired = |node: &Node, address: &str| {
        let wire = Wire::start(&api.netns, address, "10.0.0.2:6443");
        let kubeconfig = api.admin_flag();
        let flags = [kubeconfig, format!("--master={address}")];
        (node.sluice(&api).args(flags).start(), wire)
    };
    let (cut_off, cut_wire) = wired(three, "10.0.0.2:7001");
    let (at_rest, sound_wire) = wired(four, "10.0.0.2:7002");
    let relay = Relay::start(&api);
    relay.once(&["/endpointslices?", "watch=true"], Trick::Mute);
    let watching = relay.sluice(one, &api).start();
    relay.once(&["/services?", "!watch=true"], Trick::Stall);
    let mut listing = relay.sluice(two, &api).spawn();
    listing.wait_for_log("listed endpointslices");
    let requests = || at_rest.metric("rest_client_requests_total").unwrap();
    // Six lists, six watches of which two are for the CRDs, and the count of the nodes.
    eventually_eq("the requests of a start", 13.0, requests);
    cut_wire.stall(true);
    let began = Instant::now();
    api.apply_all(web.slices([lab.pod("b")]));
    assert_eq!(probe(one, &web).answer().pod, "a");

    for (daemon, notice) in [
        (
            &cut_off,
            "cannot watch endpointslices: the API server went away or silent",
        ),
        (
            &watching,
            "cannot watch endpointslices: the API server was silent",
        ),
        (&listing, "cannot list services: the API server was silent"),
    ] {
        let left = stretched(Duration::from_secs(60)).saturating_sub(began.elapsed());
        retry(left, notice, || {
            daemon
                .log()
                .contains(notice)
                .then_some(())
                .ok_or("no such line")
        });
    }
    let age = |daemon: &Daemon| {
        daemon
            .metric("sluice_api_last_contact_age_seconds")
            .unwrap()
    };
    assert!(age(&at_rest) < 40.0 && age(&cut_off) > 40.0);
    assert_eq!((requests(), sound_wire.open()), (13.0, 1));
    cut_wire.stall(false);
    probe(three, &web).wait_for_pod("b");
    probe(one, &web).wait_for_pod("b");
    listing.wait_until_ready();
    assert_eq!(probe(two, &web).answer().pod, "b");

    // The healthy watches were quiet all that time, and were renewed without fuss.
    assert_eq!(watching.log().matches("silent").count(), 1);
    assert_eq!(
        (
            lists(&watching, "services"),
            lists(&watching, "endpointslices")
        ),
        (1, 1)
    );
}
