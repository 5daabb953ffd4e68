//! An ejection holds only while the daemon renews its lease, so a daemon that dies leaves no backend
//! out for long. A lease is an element with a timeout.
//!
//! No load reads them. One that is left over means nothing without its pool, or runs out by itself.

use std::time::Duration;

use super::base::register::{self, Id, REGISTER};
use super::base::{Declaration, Edits, MOST_METERS};
use crate::wire::nft::{Field, Key};

/// The pools that may go on without their ejected backends.
pub const POOL_LEASES: &str = "pool-leases";
/// `dialled port . endpoint id` of the pins that are not to be followed.
pub const PIN_LEASES: &str = "pin-leases";
pub const PIN_LEASE_KEY: &[Field] = &[Field::DestinationPort, Field::Priority];

pub const LEASE: Duration = Duration::from_secs(15);

pub fn declarations() -> Vec<Declaration> {
    [(POOL_LEASES, REGISTER), (PIN_LEASES, PIN_LEASE_KEY)]
        .map(|(name, key)| Declaration::dynamic(name, key, MOST_METERS, &[]))
        .into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lease {
    Pool(Id),
    Pin { dialled_port: u16, endpoint: u32 },
}

impl Lease {
    pub fn renew(self, edits: &mut Edits) {
        self.end(edits);
        self.add(edits);
    }

    /// Adding it first makes its deletion safe, whether or not it has run out.
    pub fn end(self, edits: &mut Edits) {
        let (set, key) = self.element();
        self.add(edits);
        edits.delete(set, &key);
        edits.keep_order();
    }

    fn add(self, edits: &mut Edits) {
        let (set, key) = self.element();
        edits.add(set).expiring_key(&key, LEASE);
        edits.keep_order();
    }

    fn element(self) -> (&'static str, Key) {
        match self {
            Self::Pool(id) => (POOL_LEASES, register::key(id)),
            Self::Pin {
                dialled_port,
                endpoint,
            } => (
                PIN_LEASES,
                Key::default().port(dialled_port).number(endpoint),
            ),
        }
    }
}
