//! From a decoded event to the kernel's acknowledgement.
//!
//! `scripts/bench sync [PART…]` runs these parts, or all. Each has a process of its own,
//! so that its memory can be measured, and makes its own network namespaces.

mod edits;
mod fairness;
mod features;
#[path = "../kernel_log.rs"]
mod kernel_log;
mod measure;
mod objects;
mod scale;

use std::process::Command;

use anyhow::{Context, Result, ensure};

type Part = (&'static str, fn() -> Result<()>);

const PARTS: [Part; 12] = [
    ("edits", edits::run),
    ("guards", scale::guards),
    ("affinity", scale::affinity),
    ("repair", scale::repair),
    ("kernel-memory", scale::kernel_memory),
    ("wide-tenant", fairness::wide),
    ("unready-tenant", fairness::unready),
    ("rival-tenants", fairness::rivals),
    ("sticky-tenant", fairness::sticky),
    ("lists", features::lists),
    ("hashing", features::hashing),
    ("service-metrics", features::service_metrics),
];

fn main() -> Result<()> {
    let mut names = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with("--")));
    if let [name] = &names[..] {
        let (_, run) = PARTS
            .iter()
            .find(|part| part.0 == name)
            .context("no such part")?;
        println!("\n## {name}\n");
        let log = kernel_log::KernelLog::begin();
        run()?;
        log.assert_nothing_new();
        return Ok(());
    }
    if names.is_empty() {
        names.extend(PARTS.map(|part| part.0.to_owned()));
    }
    for name in names {
        ensure!(
            Command::new(std::env::current_exe()?)
                .arg(&name)
                .status()?
                .success(),
            "{name} failed"
        );
    }
    Ok(())
}
