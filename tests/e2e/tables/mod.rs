//! The table itself: its ownership, the size of its transactions, and the way from format 1.

mod affinity;
pub mod bounded;
mod first_packet;
mod migration;
pub mod ownership;
mod unprivileged;
mod windows;
