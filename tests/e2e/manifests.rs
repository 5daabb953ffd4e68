//! `--manifests`: real packets through edits to files, good and bad.

use std::fs::{self, File};
use std::io::Write;

use serde_json::json;

use crate::rig::*;

const UNREADABLE: &str = "sluice_unreadable_files";

/// A Service with v1 Endpoints, leaving out all that has a default. The ranges come last, so
/// that the first part of it is a Service open to all.
fn by_hand(web: &Service, pod: &Pod, ranges: &str) -> String {
    format!(
        "\u{feff}# The shop.
kind: ConfigMap
---
apiVersion: v1
kind: Endpoints
metadata: {{name: web}}
subsets: [{{addresses: [{{ip: {pod}}}], ports: [{{port: 8080}}]}}]
---
apiVersion: v1
kind: Service
metadata: {{name: web}}
status: {{loadBalancer: {{ingress: [{{ip: {lb}}}]}}}}
spec:
    type: LoadBalancer
    clusterIP: {cluster_ip}
    ports:
    -   port: 80
    loadBalancerSourceRanges: {ranges}
",
        pod = pod.ip(V4),
        lb = web.lb(V4).ip(),
        cluster_ip = web.cluster_ip(V4).ip(),
    )
    .replace('\n', "\r\n")
}

#[test]
fn a_file_written_by_hand_is_served_through_slow_and_broken_edits() {
    let (lab, files, web) = (Lab::new(), Manifests::new(), Service::new("web", 1));
    let path = files.path().join("web.yaml");
    fs::write(
        &path,
        by_hand(&web, lab.pod("a"), "[null, 7, 192.0.2.0/24]"),
    )
    .unwrap();
    files
        .apply(Service::new("unallocated", 2).spec(json!({"clusterIP": null, "clusterIPs": null})));
    let daemon = lab.node().sluice(&files).start();
    let allowed = lab.client("192.0.2.7").tcp(web.lb(V4));
    let denied = lab.client("198.51.100.7").tcp(web.lb(V4));
    let still = |pod| {
        lab.settle(&files);
        assert_eq!(allowed.once().pod(), Some(pod));
        assert_eq!(denied.once(), Outcome::Dropped);
    };
    allowed.wait_for_pod("a");
    assert!(daemon.wait_for_log("not served").contains("unallocated"));

    let edited = by_hand(&web, lab.pod("b"), "[192.0.2.0/24]");
    let (first, rest) = edited.split_at(edited.find("    loadBalancerSource").unwrap());
    let mut file = File::create(&path).unwrap();
    file.write_all(first.as_bytes()).unwrap();
    still("a");
    still("a");
    file.write_all(rest.as_bytes()).unwrap();
    drop(file);
    allowed.wait_for_pod("b");

    fs::write(&path, by_hand(&web, lab.pod("a"), "[192.0.2.0/24")).unwrap();
    daemon.wait_for_log("web.yaml:18");
    eventually("the metric", || daemon.metric(UNREADABLE) == Some(1.0));
    still("b");

    fs::write(&path, by_hand(&web, lab.pod("a"), "192.0.2.0/24")).unwrap();
    allowed.wait_for(Outcome::Dropped);
    assert_eq!(denied.once(), Outcome::Dropped);
    eventually("the metric", || daemon.metric(UNREADABLE) == Some(0.0));
}

#[test]
fn a_broken_file_neither_blocks_a_first_start_nor_loses_its_services_to_a_restart() {
    let (lab, files) = (Lab::new(), Manifests::new());
    let (web, other) = (Service::new("web", 1), Service::new("other", 2));
    files.apply(&other);
    files.apply_all(other.slices([lab.pod("b")]));
    files.write("web.yaml", "kind: [");
    let launch = lab.node().sluice(&files);
    let mut daemon = launch.spawn();
    lab.node()
        .client()
        .tcp(other.cluster_ip(V4))
        .wait_for_pod("b");

    files.write("web.yaml", by_hand(&web, lab.pod("a"), "[192.0.2.0/24]"));
    let allowed = lab.client("192.0.2.7").tcp(web.lb(V4));
    allowed.wait_for_pod("a");
    daemon.kill();
    files.write("web.yaml", "kind: [");
    let mut daemon = launch.spawn();
    daemon.wait_for_log("the rules of the last run stay");
    let readiness = daemon.get(daemon::HEALTH_PORT, "/readyz");
    assert!(
        readiness.status == 503 && readiness.body.contains("manifest"),
        "{readiness:?}"
    );
    assert_eq!(
        lab.client("198.51.100.7").tcp(web.lb(V4)).once(),
        Outcome::Dropped
    );
    assert_eq!(allowed.once().pod(), Some("a"));

    files.write("web.yaml", by_hand(&web, lab.pod("b"), "[192.0.2.0/24]"));
    daemon.wait_until_ready();
    allowed.wait_for_pod("b");
}
