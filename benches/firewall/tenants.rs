//! The worst that a tenant can write.

use std::time::Duration;

use crate::cluster::balancer;
use crate::rig::*;
use crate::usage::{PeakMeter, Tree};
use crate::{summary, time};

/// Services that each name 64 missing lists, and then each another choice of 32 real ones.
/// A bystander changes meanwhile.
pub fn list_names() {
    println!("| Tenant | Sets | Chains | A bystander waits |\n|---|---|---|---|");
    for (name, services, are_real) in [
        ("400 Services name missing lists", 400, false),
        ("400 Services combine 100 lists", 400, true),
        ("5,000 Services combine 100 lists", 5000, true),
    ] {
        let (lab, files) = (Lab::new(), Manifests::new());
        let real = |number| list(&format!("l{number}"), &[&format!("20.0.{number}.0/24")]);
        files.write_list("lists.json", (0..100).map(real));
        let _daemon = lab.node().sluice(&files).start();
        let service = |number: u32| {
            let chosen = fastrand::Rng::with_seed(number.into()).choose_multiple(0..100, 32);
            let names = |suffix: &str| {
                Vec::from_iter(chosen.iter().map(|it| format!("l{it}{suffix}"))).join(",")
            };
            balancer(&lab, number, |it| {
                let service = it.namespace("tenant");
                if are_real {
                    return service.annotation(DENY_LISTS, &names(""));
                }
                service
                    .annotation(DENY_LISTS, &names(&format!("-deny-{number}")))
                    .annotation(ALLOW_LISTS, &names(&format!("-allow-{number}")))
            })
        };
        files.write_list("tenant.json", (1..=services).flat_map(service));
        let wait = |_| {
            std::thread::sleep(Duration::from_millis(100));
            time(|| lab.settle(&files), || true)
        };
        let waits = summary((0..60).map(wait).collect());
        let [sets, chains] = ["set", "chain"].map(|what| lab.node().netns.nft_count(what));
        println!("| {name} | {sets} | {chains} | {waits} |");
    }
}

/// 300 edits of the affinity timeout of a Service that has 20,000 pins.
pub fn timeouts() {
    let sticky = |seconds| Service::new("sticky", 1).affinity(seconds);
    let (lab, files) = (Lab::new(), Manifests::new());
    files.apply_all(sticky(1000).with_slices([lab.pod("a"), lab.pod("b")]));
    let daemon = lab.node().sluice(&files).start();
    for client in 0..20_000 {
        let source = std::net::Ipv4Addr::from((20 << 24) + client);
        lab.client(source)
            .tcp(sticky(1000).cluster_ip(V4))
            .connect();
    }
    let threads = || {
        std::fs::read_dir(format!("/proc/{}/task", daemon.pid()))
            .unwrap()
            .count()
    };
    let (before, memory) = (threads(), PeakMeter::start(Tree(daemon.pid())));
    let edit = |seconds| {
        files.apply(sticky(seconds));
        lab.settle(&files);
        threads()
    };
    let most = (1001..=1300).map(edit).max().unwrap();
    println!(
        "{before} threads before, {most} at most, and {} MB",
        memory.finish() / 1_000_000
    );
}
