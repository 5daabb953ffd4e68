//! Runs the programs that `scripts/fetch-tools` has unpacked as if they were installed, but only
//! in a node's namespaces.

use std::process::Command;

use tempfile::TempDir;

use crate::rig::api_server::asset;
use crate::rig::*;

/// Each command has a mount namespace of its own.
const MOUNT_AND_RUN: &str = r#"set -e
    mount -t overlay -o "lowerdir=$UNPACKED/usr:/usr" overlay /usr
    mount -t overlay -o "lowerdir=$UNPACKED/etc:/etc" overlay /etc
    for folder in /etc/ufw /etc/firewalld /run; do mount --bind "$STATE$folder" "$folder"; done
    mount -t tmpfs tmpfs /var/log
    exec "$@""#;

pub struct Programs {
    netns: Netns,
    state: TempDir,
}

impl Programs {
    pub fn on(node: &Node) -> Self {
        let state = TempDir::new().unwrap();
        for folder in ["etc/ufw", "etc/firewalld", "run"] {
            std::fs::create_dir_all(state.path().join(folder)).unwrap();
        }
        let netns = node.netns.clone();
        Self { netns, state }
    }

    /// A line for the shell.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.netns.command("sh");
        command.args(["-c", MOUNT_AND_RUN, "sh", "sh", "-ec", line]);
        command.env("UNPACKED", asset("neighbours"));
        command.env("STATE", self.state.path());
        command.env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/bus");
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}
