//! Source NAT, and the marks that take our connections through a host's firewall.

mod openings;
mod rules;

pub use openings::{HEALTH_CHECK_PORTS, connection_mark_mask};
pub use rules::{ZONES_LOG_GROUP, hairpins};

use super::base::Declaration;
use crate::model::Family;
use crate::wire::nft::{Field, SetKind};

pub fn declarations() -> Vec<Declaration> {
    let mut sets = Vec::from(Family::ALL.map(|family| {
        let ends = [Field::Source(family), Field::Destination(family)];
        Declaration::new(hairpins(family), &ends, SetKind::Plain)
    }));
    let port = [Field::Protocol, Field::DestinationPort];
    sets.push(Declaration::new(HEALTH_CHECK_PORTS, &port, SetKind::Plain));
    sets
}
