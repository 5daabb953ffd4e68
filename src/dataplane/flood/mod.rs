//! Reads conntrack for the decisions about floods, and does the part of their work that is not in
//! the table.

mod census;
mod cookies;
mod handshakes;
mod program;
mod surveyor;

pub use cookies::BpfCookies;
pub use handshakes::HandshakeSweeper;
pub use surveyor::Surveyor;
