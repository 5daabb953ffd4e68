//! The README's first command.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Output;

use serde_json::{Value, json};

use crate::rig::*;

const NOBODY: &str = "65534";

fn stdout_of_success(output: Output) -> String {
    let stdout = String::from_utf8(output.stdout).unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout
}

#[test]
fn it_needs_no_other_program_and_leaves_nothing_behind() {
    let machine = Netns::new();
    let state = || machine.ip("address show") + &machine.nft("list ruleset");
    let before = state();

    let mut command = machine.command(KUBE_SLUICE);
    command.arg("demo").env_clear().env("PATH", "/nonexistent");
    let piped = std::process::Stdio::piped;
    let demo = command.process_group(0).stdout(piped()).stderr(piped());
    let demo = demo.spawn().unwrap();
    let group = nix::unistd::Pid::from_raw(demo.id().cast_signed());
    let story = stdout_of_success(demo.wait_with_output().unwrap());

    let verdicts: Vec<Vec<_>> = story
        .lines()
        .filter_map(|line| line.strip_prefix("  now ").or(line.strip_prefix("  ")))
        .filter(|line| line.starts_with("19"))
        .map(|line| line.split_whitespace().take(2).collect())
        .collect();
    let expected = [
        ["192.0.2.7", "admitted"],
        ["198.51.100.7", "dropped"],
        ["192.0.2.7", "dropped"],
        ["198.51.100.7", "admitted"],
        ["192.0.2.7", "admitted"],
        ["198.51.100.7", "dropped"],
    ];
    assert_eq!(verdicts, expected, "{story}");
    for part in [
        "inside 192.0.2.0/24",
        "pod-c ",
        "get in; another client is answered",
        "20000 more SYNs leave 0 conntrack entries",
        "200 of 200 honest connections",
        " ms ",
        "\"198.51.100.7\": ",
    ] {
        assert!(story.contains(part), "no {part:?} in {story}");
    }
    assert_eq!(state(), before);
    let survivors = nix::sys::signal::killpg(group, None);
    assert_eq!(survivors, Err(nix::errno::Errno::ESRCH));
    assert!(!std::path::Path::new("/dev/shm/manifests").exists());
}

/// Where the kernel allows that user no namespace, the demo must say so instead.
#[test]
fn an_ordinary_user_can_run_it_where_user_namespaces_are_allowed() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    let copy = folder.path().join("kube-sluice").display().to_string();
    let machine = Netns::new();
    // By another process, since a child of ours could inherit the file while it is open to write.
    machine.exec("install", &[KUBE_SLUICE, &copy], "");
    let as_nobody = |words: &[&str]| {
        let mut command = machine.command("setpriv");
        command.args(["--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"]);
        command.args(words).output().unwrap()
    };

    let output = as_nobody(&[&copy, "demo", "-o", "json"]);
    if as_nobody(&["unshare", "-Urnm", "true"]).status.success() {
        let story: Value = serde_json::from_str(&stdout_of_success(output)).unwrap();
        assert_eq!(story["faults"], json!([]));
        assert_eq!(story["before"]["visits"][1]["answers"], json!({}));
        assert_eq!(story["after"]["visits"][1]["range"], "198.51.100.7/32");
        assert_eq!(story["greed"]["otherIsAnswered"], true);
        assert_eq!(story["underPolicy"][1]["answers"], json!({}));
    } else {
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains("run it as root"));
    }
}
