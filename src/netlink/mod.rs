//! The sockets that reach nf_tables, conntrack and tc. Knows nothing of Services.

pub mod conntrack;
pub mod firewall;
pub mod log;
pub mod nft;
pub mod route;
pub mod routing_policy;
mod socket;
pub mod tc;

pub use crate::wire::{Attributes, Header, Message, Writer, address, half_word, word};
pub use socket::Socket;
