//! Answers about a cluster, made by asking `firewall` and `plan`. Does no I/O.

pub mod explain;
#[cfg(test)]
mod tests;
pub mod trace;
