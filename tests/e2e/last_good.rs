//! `--manifests`: a broken file lifts no restriction, across a restart or a reboot.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::rig::daemon::{HEALTH_PORT, Launch};
use crate::rig::*;

const POLICY: &str = "\
apiVersion: kube-sluice.dev/v1alpha1
kind: SourceRangePolicy
metadata: {name: inner}
spec:
  namespaceSelector: {matchLabels: {tier: inner}}
  deny: [feed]
";

const LIST: &str = "\
apiVersion: kube-sluice.dev/v1alpha1
kind: SourceRangeList
metadata: {name: feed}
spec:
  ranges: [198.51.100.0/24]
";

const NAMESPACE: &str = "\
apiVersion: v1
kind: Namespace
metadata:
  name: default
  labels: {tier: inner}
";

const FILES: [(&str, &str); 3] = [
    ("policy.yaml", POLICY),
    ("list.yaml", LIST),
    ("namespace.yaml", NAMESPACE),
];

/// A file's name, and a text for it with which the restriction would be lost.
fn slips() -> Vec<(&'static str, String)> {
    let up_to = |text: &str, end: &str| text[..text.find(end).unwrap()].to_owned();
    vec![
        ("policy.yaml", POLICY.replace("[feed]", "[feed")),
        ("policy.yaml", POLICY.replace("spec", "spce")),
        ("policy.yaml", POLICY.replace("deny", "denny")),
        ("policy.yaml", POLICY.replace("Policy", "Polcy")),
        ("policy.yaml", POLICY.replace("v1alpha1", "v1alpha")),
        ("policy.yaml", up_to(POLICY, "  deny")),
        ("policy.yaml", String::new()),
        ("list.yaml", LIST.replace("spec", "spce")),
        ("list.yaml", up_to(LIST, " [198")),
        ("namespace.yaml", NAMESPACE.replace("Namespace", "Namspace")),
        ("namespace.yaml", NAMESPACE.replace("labels", "lables")),
    ]
}

/// A Service that the three [`FILES`] together close to one stranger.
struct Host {
    lab: Lab,
    files: Manifests,
    state: tempfile::TempDir,
    web: Service,
}

impl Host {
    fn new() -> Self {
        let host = Self {
            lab: Lab::new(),
            files: Manifests::new(),
            state: tempfile::tempdir().unwrap(),
            web: Service::new("web", 1).load_balancer(),
        };
        host.files
            .apply_all(host.web.with_slices([host.lab.pod("a")]));
        host.mend_files();
        host
    }

    fn mend_files(&self) {
        for (name, text) in FILES {
            self.files.write(name, text);
        }
    }

    /// As systemd starts it.
    fn launch(&self) -> Launch {
        let state = self.state.path().to_str().unwrap();
        self.lab
            .node()
            .sluice(&self.files)
            .env("STATE_DIRECTORY", state)
    }

    fn lose_state(&self) {
        fs::remove_dir_all(self.state.path().join("last-good")).unwrap();
    }

    /// Removes our tables, as a reboot would.
    fn reboot(&self) {
        let cleanup = self.launch().arg("--cleanup").command().output().unwrap();
        assert!(cleanup.status.success(), "{cleanup:?}");
        assert!(!self.lab.node().netns.nft("list tables").contains("sluice"));
    }

    fn stranger(&self) -> Probe {
        self.lab.client("198.51.100.7").tcp(self.web.lb(V4))
    }

    /// It also shows that an edit to another file applies.
    #[track_caller]
    fn expect_guarded(&self, case: &str) {
        self.lab.settle(&self.files);
        self.lab
            .client("192.0.2.7")
            .tcp(self.web.lb(V4))
            .wait_for_pod("a");
        assert_eq!(self.stranger().once(), Outcome::Dropped, "{case}");
    }
}

#[track_caller]
fn expect_alarm(daemon: &Daemon) {
    daemon.wait_for_log("what it restricts may be open");
    daemon.wait_for_log("serving services=");
    let readiness = daemon.get(HEALTH_PORT, "/readyz");
    assert!(
        readiness.status == 503 && readiness.body.contains("manifest"),
        "{readiness:?}"
    );
    assert_eq!(daemon.metric("sluice_unreadable_files"), Some(1.0));
}

#[test]
fn the_last_good_version_holds_through_a_restart_and_a_reboot() {
    let host = Host::new();
    let mut daemon = host.launch().start();
    for (name, text) in slips() {
        daemon.kill();
        host.mend_files();
        host.files.write(name, &text);
        daemon = host.launch().start();
        host.expect_guarded(&text);

        daemon.kill();
        host.reboot();
        daemon = host.launch().start();
        host.expect_guarded(&text);
        assert!(
            daemon
                .wait_for_log("last good version stays")
                .contains(name)
        );
        assert_eq!(daemon.metric("sluice_unreadable_files"), Some(1.0));
    }

    // Deleting the file lifts the restriction, and for good.
    fs::remove_file(host.files.path().join("namespace.yaml")).unwrap();
    host.stranger().wait_for_pod("a");
    daemon.restart();
    assert_eq!(host.stranger().once().pod(), Some("a"));
}

/// The control of the test above: each slip does lose the restriction.
#[test]
fn with_no_good_version_a_reboot_opens_the_service_but_never_in_silence() {
    let host = Host::new();
    for (name, text) in slips() {
        host.files.write(name, &text);
        let mut daemon = host.lab.node().sluice(&host.files).spawn();
        expect_alarm(&daemon);
        host.stranger().wait_for_pod("a");

        host.mend_files();
        daemon.wait_until_ready();
        host.stranger().wait_for(Outcome::Dropped);
        daemon.kill();
        host.reboot();
    }
}

#[test]
fn with_no_good_version_a_restart_keeps_what_the_kernel_holds() {
    let host = Host::new();
    let mut daemon = host.launch().start();
    for (name, text) in slips() {
        daemon.kill();
        host.lose_state();
        host.mend_files();
        host.files.write(name, &text);
        daemon = host.launch().spawn();
        expect_alarm(&daemon);
        host.expect_guarded(&text);
    }

    fs::remove_file(host.files.path().join("namespace.yaml")).unwrap();
    daemon.wait_until_ready();
    host.stranger().wait_for_pod("a");
}

#[test]
fn with_no_state_directory_a_policy_that_loses_its_spec_outlives_a_restart() {
    let host = Host::new();
    let launch = host.lab.node().sluice(&host.files);
    launch.start().kill();
    host.files
        .write("policy.yaml", POLICY.replace("spec", "spce"));
    let mut daemon = launch.spawn();
    expect_alarm(&daemon);
    host.expect_guarded("no spec");

    host.files
        .write("policy.yaml", POLICY.replace("[feed]", "[]"));
    daemon.wait_until_ready();
    host.stranger().wait_for_pod("a");
}

#[test]
fn a_file_that_may_not_be_read_keeps_its_version_and_so_does_a_folder() {
    let host = Host::new();
    let folder = host.files.path().join("guards");
    let policy = folder.join("policy.yaml");
    fs::create_dir(&folder).unwrap();
    fs::rename(host.files.path().join("policy.yaml"), &policy).unwrap();
    let set_mode = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    host.launch().start().kill();

    for path in [&policy, &folder] {
        host.reboot();
        set_mode(path, 0o000).unwrap();
        let daemon = host.launch().spawn();
        let line = daemon.wait_for_log("last good version stays");
        assert!(line.contains("policy.yaml: Permission denied"), "{line}");
        host.expect_guarded(&line);
        set_mode(path, 0o700).unwrap();
    }
}

#[test]
fn a_policy_that_moves_into_a_broken_file_holds_until_that_is_mended() {
    let host = Host::new();
    let mut daemon = host.launch().start();
    host.files
        .write("moved.yaml", POLICY.replace("[feed]", "[feed"));
    expect_alarm(&daemon);
    host.files.write("policy.yaml", "# See moved.yaml.\n");
    host.expect_guarded("moved");

    host.files.write("moved.yaml", "# Retired.\n");
    daemon.wait_until_ready();
    host.stranger().wait_for_pod("a");
}

#[test]
fn one_broken_document_costs_a_file_none_of_its_others() {
    let host = Host::new();
    let other = Service::new("other", 2);
    host.files.apply_all(other.slices([host.lab.pod("b")]));
    let text = format!("{}\n---\nkind: [\n---\n{POLICY}", other.json());
    host.files.write("policy.yaml", text);
    let daemon = host.launch().spawn();
    expect_alarm(&daemon);
    host.expect_guarded("among others");
    host.lab
        .node()
        .client()
        .tcp(other.cluster_ip(V4))
        .wait_for_pod("b");
}

#[test]
fn a_state_directory_that_cannot_be_written_is_reported_and_stops_nothing() {
    let host = Host::new();
    let locked = host.state.path().join("locked");
    fs::create_dir(&locked).unwrap();
    fs::set_permissions(&locked, Permissions::from_mode(0o500)).unwrap();
    let launch = host
        .launch()
        .arg(format!("--state-dir={}", locked.display()));
    let daemon = launch.start();
    let line = daemon.wait_for_log("cannot write the state directory");
    assert!(
        line.contains("locked") && line.contains("Permission denied"),
        "{line}"
    );
    host.expect_guarded("unwritable");
}

#[test]
fn check_fails_on_every_slip_that_the_daemon_would_refuse() {
    let files = Manifests::new();
    let check = || {
        let mut command = Command::new(KUBE_SLUICE);
        command.arg("check").arg(files.path()).output().unwrap()
    };
    // Whether an empty file is a slip depends on what it held before, which only the daemon knows.
    for (name, text) in slips().into_iter().filter(|(_, text)| !text.is_empty()) {
        for (name, text) in FILES {
            files.write(name, text);
        }
        assert_eq!(check().status.code(), Some(0), "{:?}", check());
        files.write(name, &text);
        assert_eq!(check().status.code(), Some(1), "{text}");
    }
}
