//! The sockets that write to nf_tables, read it back, and hear of others' commits.

mod commit;
mod monitor;
mod read;

pub use crate::wire::nft::*;
pub use commit::{CommitError, Nftables, commit};
pub use monitor::ForeignCommit;
pub use read::{ChainEntry, RuleEntry};
