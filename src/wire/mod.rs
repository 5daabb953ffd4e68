//! Netlink messages as bytes. Opens no socket, and knows nothing of Services.

mod attribute;
mod message;
pub mod nft;

pub use attribute::{Attributes, Writer, address};
pub use message::{Header, Message};

/// A field of one of the kernel's structs, which is in the host's byte order.
pub fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// As [`word`], for 16 bits.
pub fn half_word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
