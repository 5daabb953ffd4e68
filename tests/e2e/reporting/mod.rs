//! What the daemon and the fleet report about Services and sources.

mod audit;
mod connections;
mod fleet;
mod flows;
mod readers;
mod sources;
mod whole_fleet;

use serde_json::Value;

use crate::rig::*;

pub const STATUS_PORT: u16 = 10266;

/// Runs `kube-sluice`, for its exit code and all that it printed.
pub fn run(netns: &Netns, args: &[&str]) -> (Option<i32>, String) {
    let output = netns.command(KUBE_SLUICE).args(args).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code(), printed)
}

/// What `status` prints on the lab's first node.
#[track_caller]
pub fn status_text(lab: &Lab, args: &[&str]) -> String {
    let (code, printed) = run(&lab.node().netns, &[&["status"], args].concat());
    assert_eq!(code, Some(0), "{printed}");
    printed
}

#[track_caller]
pub fn status_json(lab: &Lab, args: &[&str]) -> Value {
    serde_json::from_str(&status_text(lab, &[args, &["-o", "json"]].concat())).unwrap()
}

pub fn has_row(table: &str, cells: &str) -> bool {
    // A row may end in a time such as `1m 5s ago`, which no test can foretell.
    let without_time = |row: &str| {
        let mut words = Vec::from_iter(row.split_whitespace().map(str::to_owned));
        if words.pop_if(|word| word == "ago").is_some() {
            while words
                .pop_if(|word| word.parse::<jiff::SignedDuration>().is_ok())
                .is_some()
            {}
        }
        words
    };
    table
        .lines()
        .any(|row| without_time(row) == without_time(cells))
}

#[track_caller]
pub fn assert_has_row(table: &str, cells: &str) {
    assert!(has_row(table, cells), "no row {cells:?} in:\n{table}");
}

/// For a row that holds counts, which the daemon reads every few seconds.
#[track_caller]
fn wait_for_row(lab: &Lab, args: &[&str], cells: &str) {
    wait::retry(wait::deadline(), cells, || {
        let table = status_text(lab, args);
        if has_row(&table, cells) {
            Ok(())
        } else {
            Err(table)
        }
    });
}
