//! The early drop in BPF. Its source is in `bpf/`, at the repository's root.

pub(super) mod conditions;
mod drops;
mod layout;
mod pages;
mod pauses;
mod program;
mod sets;
#[cfg(test)]
mod tests;
mod writer;
mod zones;

pub use drops::Drops;
pub use program::{Attachment, Hook, KERNEL_FUNCTIONS, Program};
pub use writer::Writer;
pub use zones::{Zones, has_connection_in_another_zone};
