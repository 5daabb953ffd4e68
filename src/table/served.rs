//! What a table forwards, read without the Services that it was written for.

use std::collections::BTreeSet;

use super::balancing::backends;
use super::base::register::{self, ID_BITS, IDS};
use super::base::{Column, KeyKind, PoolKind, parse_backend};
use crate::model::{Backend, Family, FrontendKey};
use crate::wire::nft::SetDump;

/// In one IP family, the frontends that have a backend, and all their backends.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Served {
    pub frontends: BTreeSet<FrontendKey>,
    pub backends: BTreeSet<Backend>,
}

impl Served {
    /// Adds what one table holds. `dump` reads one of its maps.
    pub fn add_table<E>(
        &mut self,
        family: Family,
        mut dump: impl FnMut(&str) -> Result<SetDump, E>,
    ) -> Result<(), E> {
        for kind in KeyKind::declared(family) {
            for route in dump(&Column::Route.map(kind))?.elements() {
                let pool = register::parse(route.value()).map(|route| route & ID_BITS);
                if pool.is_some_and(|pool| IDS.contains(&pool)) {
                    self.frontends.extend(kind.parse(route.key()));
                }
            }
        }
        for slot in dump(&backends(PoolKind::with_ports(family)))?.elements() {
            self.backends.extend(parse_backend(slot.value()));
        }
        Ok(())
    }
}
