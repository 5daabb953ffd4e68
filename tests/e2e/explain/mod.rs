//! `explain` and `--dry-run`.

mod agreement;
mod answers;
mod cluster;
mod daemon;
mod dry_run;
mod world;

use std::process::{Command, Output};

use serde_json::Value;

use crate::rig::KUBE_SLUICE;

/// Runs a program with no capability at all, although its user is root.
fn unprivileged_explain() -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--bounding-set=-all", "--inh-caps=-all"]);
    command.args([KUBE_SLUICE, "explain"]);
    command
}

#[track_caller]
fn stdout(output: &Output) -> String {
    assert!(output.status.success(), "{}", stderr(output));
    String::from_utf8(output.stdout.clone()).unwrap()
}

fn stderr(output: &Output) -> String {
    String::from_utf8(output.stderr.clone()).unwrap()
}

#[track_caller]
fn parsed(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(&command.arg("-o=json").output().unwrap())).unwrap()
}

/// The text of one field of each item of a list.
fn column<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    let items = list.as_array().unwrap().iter();
    items.map(|it| it[field].as_str().unwrap_or("-")).collect()
}
