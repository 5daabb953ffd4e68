//! On generated Services and policies, the report agrees with real connections.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::{SCOPE, report};
use crate::rig::*;

const SOURCES: [&str; 6] = [
    "192.0.2.7",
    "192.0.2.66",
    "192.0.2.200",
    "198.51.100.7",
    "2001:db8::7",
    "2001:db8::c8",
];

fn lists_and_policies() -> Vec<Value> {
    let selecting = |name: &str, mut spec: Value| {
        spec["serviceSelector"] = json!({"matchLabels": {name: "yes"}});
        policy(name, spec)
    };
    vec![
        list("office", &["192.0.2.0/25", "2001:db8::/121"]),
        list("corporate", &["192.0.2.0/24"]),
        list("feed", &["192.0.2.66", "2001:db8::c8"]),
        selecting("deny", json!({"deny": ["feed"], "scope": "all"})),
        selecting("ceiling", json!({"allow": ["corporate"]})),
        selecting(
            "default",
            json!({"defaultAllow": ["office"], "scope": "all"}),
        ),
        selecting("trial", json!({"deny": ["corporate"], "action": "audit"})),
    ]
}

fn generated(number: u32, random: &mut Rng) -> Service {
    let service = Service::new(&format!("s{number}"), number).load_balancer();
    let mut service = service.with_external_ips().ports(&[(Protocol::Tcp, 80)]);
    let ranges = [
        ["198.51.100.0/24", "192.0.2.128/25"],
        ["192.0.2.0/24", "::/0"],
    ];
    if let Some(ranges) = ranges.get(random.usize(..4)) {
        service = service.ranges(ranges);
    }
    for (key, values) in [
        (ALLOW_LISTS, &["office", "missing"][..]),
        ("kube-sluice/deny-lists", &["feed"]),
        ("kube-sluice/deny-source-ranges", &["192.0.2.7/32"]),
        (SCOPE, &["all", "all"]),
        ("kube-sluice/source-ranges-action", &["audit"]),
    ] {
        if let Some(value) = values.get(random.usize(..5)) {
            service = service.annotation(key, value);
        }
    }
    for name in ["deny", "ceiling", "default", "trial"] {
        if random.u8(..4) == 0 {
            service = service.patch(json!({"metadata": {"labels": {name: "yes"}}}));
        }
    }
    service
}

fn target(lab: &Lab, row: &Value, family: Family) -> SocketAddr {
    let address = row["address"].as_str().map(|it| it.parse().unwrap());
    let port = row["port"].as_u64().unwrap().try_into().unwrap();
    SocketAddr::new(address.unwrap_or(lab.node().ip(family)), port)
}

/// What a row's `reach` and `ranges` say of one source.
fn admits(row: &Value, source: IpAddr) -> bool {
    let ranges: Vec<IpNet> = serde_json::from_value(row["ranges"].clone()).unwrap();
    ranges.iter().any(|it| it.contains(&source)) != (row["reach"] == "all-but-listed")
}

#[test]
fn whoever_the_report_admits_gets_an_answer_and_nobody_else_does() {
    let mut random = Rng::with_seed(wait::setting("SLUICE_TEST_SEED", 3));
    for mode in [
        "--source-range-mode=strict",
        "--source-range-mode=kube-proxy",
    ] {
        let (lab, files) = (Lab::new(), Manifests::new());
        let mut objects = lists_and_policies();
        for number in 1..=16 {
            let service = generated(number, &mut random);
            objects.push(service.json());
            objects.extend(service.slices([lab.pod("a")]).into_iter().map(|it| it.0));
        }
        files.write_list("all.json", &objects);
        let _daemon = lab.node().sluice(&files).arg(mode).start();
        lab.settle(&files);

        let mut counts = [0; 2];
        for source in SOURCES {
            let report = report(&[mode, "--from", source], &objects);
            let (client, source) = (lab.client(source), lab::ip(source));
            let before: usize = counts.iter().sum();
            for (field, is_reached) in [("frontends", true), ("refused", false)] {
                for row in report[field].as_array().unwrap() {
                    assert_eq!(admits(row, source), is_reached, "{source}: {row}");
                    let mut probe = client.tcp(target(&lab, row, Family::of(source)));
                    if !is_reached {
                        probe = probe.patience(Duration::from_millis(10));
                    }
                    let outcome = probe.once();
                    let verdict = (outcome.pod().is_some(), outcome == Outcome::Dropped);
                    assert_eq!(verdict, (is_reached, !is_reached), "{mode} {source}: {row}");
                    counts[usize::from(is_reached)] += 1;
                }
            }
            assert_eq!(
                counts.iter().sum::<usize>() - before,
                16 * 3,
                "a frontend is missing"
            );
        }
        assert!(counts.iter().all(|&count| count > 40), "{counts:?}");
    }
}
