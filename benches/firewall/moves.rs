//! Services move from one list to an equal one, at a size where the kernel takes many transactions.
//! A part fails if any source's verdict changes for a moment.

use std::time::Duration;

use serde_json::json;

use crate::cluster::balancer;
use crate::lists::{CLIENT as ATTACKER, PART, head, part};
use crate::rig::renaming::Renaming;
use crate::rig::*;
use crate::time;
use crate::usage::Tree;

const OFFICE: &str = "192.0.2.7";

/// A policy's deny list and allow list, of 20,000 entries each, get new names. The new lists, the
/// policy's edit and the old lists' deletion reach a real API server in each of their six orders.
pub fn rename() {
    let renaming = Renaming {
        denied: vec![lab::ip(ATTACKER)],
        allowed: vec![lab::ip(OFFICE), lab::ip(ATTACKER)],
        others: 20_000,
    };
    let orders = [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ];
    println!("| Services | Allowed, all answered | Denied, all dropped |\n|---|---|---|");
    for services in [500, 5000] {
        let lab = Lab::new();
        let api = ApiServer::start(&lab);
        api.install_crds();
        // The API server's range holds fewer NodePorts than there are Services.
        let spec = json!({"allocateLoadBalancerNodePorts": false, "ports": [{"name": "tcp-80", "port": 80}]});
        let service = |number| balancer(&lab, number, |it| it.spec(spec.clone()));
        api.apply_all((1..=services).flat_map(service));
        renaming.begin(&api);
        let daemon = lab.node().sluice(&api).arg(api.admin_flag()).start();
        let streams = [1, services / 2, services].map(|number| {
            let probe = |source| lab.client(source).tcp(Service::new("any", number).lb(V4));
            let denied = probe(ATTACKER).patience(Duration::from_millis(2));
            (probe(OFFICE).stream(), denied.stream())
        });
        for (round, order) in (1..).zip(orders) {
            renaming.apply(&api, round, order);
            Tree(daemon.pid()).wait_until_calm(Duration::from_secs(60));
            Renaming::wait_for(&lab, round);
        }
        let (mut answered, mut dropped) = (0, 0);
        for (allowed, denied) in streams {
            let (allowed, denied) = (allowed.finish(), denied.finish());
            allowed.assert_all_answered();
            denied.assert_all_dropped();
            answered += allowed.total();
            dropped += denied.total();
        }
        println!("| {services} | {answered} | {dropped} |");
    }
}

/// A Service with 20 open connections moves while a feed of 300,000 entries is being written.
pub fn beside_a_feed() {
    const PARTS: u32 = 300_000_u32.div_ceil(PART);
    let (lab, files) = (Lab::new(), Manifests::new());
    let web = |list| {
        Service::new("web", 1)
            .load_balancer()
            .annotation(ALLOW_LISTS, list)
    };
    let fed = Service::new("fed", 2)
        .load_balancer()
        .annotation(DENY_LISTS, "feed");
    files.apply_all(web("old").with_slices([lab.pod("a")]));
    files.apply_all(fed.with_slices([lab.pod("a")]));
    files.apply(list("old", &[OFFICE]));
    let _daemon = lab.node().sluice(&files).start();
    let office = lab.client(OFFICE).tcp(web("old").lb(V4));
    let connections = Vec::from_iter((0..20).map(|_| office.connect()));
    let control = lab.client(ATTACKER).tcp(fed.lb(V4)).connect();
    assert!(control.ask().pod().is_some());

    let others = (1..PARTS).map(|number| part(&format!("feed.{number}"), number, &[]));
    let feed = others.chain([part("feed.0", 0, &[ATTACKER]), head("feed.0", PARTS * PART)]);
    let change = || {
        files.write_list("feed.json", feed);
        files.apply(list("new", &[OFFICE]));
        files.apply(web("new"));
        files.delete(list("old", &[]));
    };
    time(change, || control.ask().pod().is_none());
    lab.settle(&files);
    let sets = lab.node().netns.nft_names("sets");
    assert!(!sets.contains("/old/"), "{sets}");
    assert!(connections.iter().all(|it| it.ask().pod().is_some()));
    println!("The feed cut the connection that it denies, and none of the other 20");
}
