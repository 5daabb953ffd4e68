//! A benchmark that makes the kernel complain has failed, however good its figures.

use std::process::Command;

const COMPLAINTS: [&str; 6] = [
    "soft lockup",
    "detected stall",
    "blocked for more than",
    "page allocation failure",
    "WARNING: CPU",
    "BUG:",
];

/// The complaints that were there before the work began.
pub struct KernelLog(Vec<String>);

impl KernelLog {
    pub fn begin() -> Self {
        Self(complaints())
    }

    pub fn assert_nothing_new(self) {
        let mut new = complaints();
        new.retain(|line| !self.0.contains(line));
        assert!(new.is_empty(), "the kernel says:\n{}", new.join("\n"));
    }
}

fn complaints() -> Vec<String> {
    let output = Command::new("dmesg").output().expect("cannot run dmesg");
    assert!(
        output.status.success(),
        "cannot read the kernel's log: run as root"
    );
    let log = String::from_utf8_lossy(&output.stdout);
    let is_complaint = |line: &&str| COMPLAINTS.iter().any(|it| line.contains(it));
    log.lines().filter(is_complaint).map(String::from).collect()
}
