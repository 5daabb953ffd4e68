//! Services move from one list to an equal one, at a size where the kernel takes many transactions.
//! A part fails if any source's verdict changes for a moment.

use std::net::Ipv4Addr;
use std::time::Duration;

use serde_json::{Value, json};

use crate::cluster::balancer;
use crate::rig::firewall::object;
use crate::rig::*;
use crate::usage::Tree;
use crate::{ALLOW_LISTS, DENY_LISTS, time};

const OFFICE: &str = "192.0.2.7";
const ATTACKER: &str = "192.0.2.66";

fn long_list(name: &str, others: u32, hosts: &[&str]) -> Value {
    let others = (0..others).map(|it| Ipv4Addr::from((20 << 24) + 4 * it).to_string());
    let ranges = Vec::from_iter(others.chain(hosts.iter().map(|&it| it.into())));
    object("SourceRangeList", name, json!({"ranges": ranges}))
}

fn sets(lab: &Lab) -> String {
    lab.node()
        .netns
        .exec("nft", &["--terse", "list", "sets"], "")
}

/// A policy's deny list and allow list, of 20,000 entries each, get new names. The new lists, the
/// policy's edit and the old lists' deletion reach a real API server in each of their six orders.
pub fn rename() {
    let lists = |round: usize| {
        [("deny", &[ATTACKER][..]), ("allow", &[OFFICE, ATTACKER])]
            .map(|(role, hosts)| long_list(&format!("{role}-{round}"), 20_000, hosts))
    };
    let edge = |round: usize| {
        let spec = json!({"deny": [format!("deny-{round}")], "allow": [format!("allow-{round}")]});
        policy("edge", spec)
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
        api.apply_all(lists(0));
        api.apply(edge(0));
        let admin = format!("--kubeconfig={}", api.kubeconfig("admin").display());
        let daemon = lab.node().sluice(&api).arg(admin).start();
        let streams = [1, services / 2, services].map(|number| {
            let probe = |source| lab.client(source).tcp(Service::new("any", number).lb(V4));
            let denied = probe(ATTACKER).patience(Duration::from_millis(2));
            (probe(OFFICE).stream(), denied.stream())
        });
        for (round, order) in (1..).zip(orders) {
            for step in order {
                match step {
                    0 => api.apply_all(lists(round)),
                    1 => api.apply(edge(round)),
                    _ => lists(round - 1).iter().for_each(|list| api.delete(list)),
                }
            }
            Tree(daemon.pid()).wait_until_calm(Duration::from_secs(60));
            let (new, old) = (format!("/deny-{round}/"), format!("-{}/", round - 1));
            eventually("the old lists to go", || {
                let sets = sets(&lab);
                sets.contains(&new) && !sets.contains(&old)
            });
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
    const ENTRIES: u32 = 300_000;
    const PART: u32 = 10_000;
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

    let names = Vec::from_iter((0..ENTRIES / PART).map(|number| format!("feed.{number}")));
    let part = |(number, name): (u32, &String)| {
        let entries = number * PART..(number + 1) * PART;
        let ranges = Vec::from_iter(entries.map(|it| Ipv4Addr::from((20 << 24) + 4 * it)));
        object(
            "SourceRangeList",
            name,
            json!({"partOf": "feed", "ranges": ranges}),
        )
    };
    let head = object(
        "SourceRangeList",
        "feed",
        json!({"ranges": [ATTACKER], "parts": names}),
    );
    let change = || {
        files.write_list("feed.json", (0..).zip(&names).map(part).chain([head]));
        files.apply(list("new", &[OFFICE]));
        files.apply(web("new"));
        files.delete(list("old", &[]));
    };
    time(change, || control.ask().pod().is_none());
    lab.settle(&files);
    let sets = sets(&lab);
    assert!(!sets.contains("/old/"), "{sets}");
    assert!(connections.iter().all(|it| it.ask().pod().is_some()));
    println!("The feed cut the connection that it denies, and none of the other 20");
}
