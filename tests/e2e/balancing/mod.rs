//! How connections are spread over a Service's backends.

mod draining;
mod failover;
mod hashing;
mod port_ranges;
mod schedulers;
mod split;
mod weights;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::rig::*;

const BALANCING: &str = "kube-sluice/load-balancing";
const WEIGHT: &str = "kube-sluice/weight";

/// A slice in each family, named after `name`, with this weight.
fn weighted(
    service: &Service,
    name: &str,
    weight: (&str, &str),
    endpoints: &[Endpoint],
) -> [Slice; 2] {
    Family::BOTH.map(|family| {
        let slice = service.slice(family, endpoints.to_vec());
        let annotations = json!({"metadata": {"annotations": {weight.0: weight.1}}});
        slice
            .named(&format!("{name}-{}", family.pick(4, 6)))
            .patch(annotations)
    })
}

/// Asserts each pod's share of `count` connections to within five standard deviations and half a
/// point. Pods that are not named must get none.
#[track_caller]
fn assert_shares(probe: &Probe, count: u32, expected: &[(&str, f64)]) {
    let mut answers = BTreeMap::<String, u32>::new();
    for _ in 0..count {
        *answers.entry(probe.answer().pod).or_default() += 1;
    }
    let mut named = 0;
    for &(pod, share) in expected {
        let got = answers.get(pod).copied().unwrap_or(0);
        let margin = 0.005 + 5.0 * (share * (1.0 - share) / f64::from(count)).sqrt();
        let error = f64::from(got) / f64::from(count) - share;
        assert!(
            got > 0 && error.abs() < margin,
            "{probe}: {answers:?}, not {expected:?}"
        );
        named += got;
    }
    assert_eq!(named, count, "{probe}: {answers:?}");
}

/// What a command prints on node-1.
fn ask(lab: &Lab, words: &str) -> String {
    let words = Vec::from_iter(words.split(' '));
    let output = lab.node().netns.command(KUBE_SLUICE).args(words).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

fn status(lab: &Lab, service: &str) -> Value {
    let report: Value =
        serde_json::from_str(&ask(lab, &format!("status -o=json {service}"))).unwrap();
    report["services"][0].clone()
}
