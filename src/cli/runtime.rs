//! The runtime that a command does its I/O on.

use tokio::runtime::{Builder, Runtime};

/// For a command that waits more than once, and keeps its tasks between the waits.
pub fn new() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    new()?.block_on(work)
}
