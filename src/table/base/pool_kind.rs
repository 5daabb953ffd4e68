//! The four kinds of pool, each of which has maps and chains of its own.

use compact_str::{CompactString, format_compact};

use super::read_back::parse_backend;
use super::sets::{backend_fields, per_family};
use crate::model::{Backend, Family};
use crate::wire::address;
use crate::wire::nft::{Field, Key, Rule};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PoolKind {
    pub family: Family,
    /// It serves port ranges, so its backends are bare addresses.
    pub keeps_port: bool,
}

impl PoolKind {
    pub fn both(family: Family) -> [Self; 2] {
        [false, true].map(|keeps_port| Self { family, keeps_port })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Family::ALL.into_iter().flat_map(Self::both)
    }

    pub fn with_ports(family: Family) -> Self {
        Self {
            family,
            keeps_port: false,
        }
    }

    /// The name of this kind's copy of a map or chain.
    pub fn name(self, base: &str) -> CompactString {
        match self.keeps_port {
            true => per_family(&format_compact!("range-{base}"), self.family),
            false => per_family(base, self.family),
        }
    }

    /// The value of a map that leads to its backends.
    pub fn fields(self) -> &'static [Field] {
        &backend_fields(self.family)[..if self.keeps_port { 1 } else { 2 }]
    }

    pub fn value(self, backend: Backend) -> Key {
        match self.keeps_port {
            true => backend.address.into(),
            false => Key::from(backend.address).port(backend.port),
        }
    }

    /// The inverse of [`Self::value`].
    pub fn parse(self, value: &[u8]) -> Option<Backend> {
        match self.keeps_port {
            true => Some(Backend {
                address: address(value)?,
                port: Backend::SAME_PORT,
            }),
            false => parse_backend(value),
        }
    }

    /// Makes the rule send its packet to the backend that the map has for the key.
    pub fn dnat(self, rule: Rule, key: &[Field], map: &str) -> Rule {
        match self.keeps_port {
            true => rule.dnat_address_from(self.family, key, map),
            false => rule.dnat_from(self.family, key, map),
        }
    }
}
