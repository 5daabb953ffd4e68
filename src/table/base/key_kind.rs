//! The kinds of frontend key, each of which has sets and chains of its own.

use compact_str::{CompactString, format_compact};
use smallvec::SmallVec;

use super::{PoolKind, per_family};
use crate::model::{Family, FrontendKey, Protocol, Span};
use crate::wire::address;
use crate::wire::nft::{Field, Key, Rule};

/// In a key, where it fills a register.
const PORT_BYTES: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyKind {
    pub family: Family,
    /// Its keys have no address.
    pub node_ports: bool,
    pub span: Span,
}

impl KeyKind {
    pub fn of(frontend: &FrontendKey) -> Self {
        Self {
            family: frontend.family(),
            node_ports: frontend.is_node_port(),
            span: frontend.span,
        }
    }

    /// Those of declared ports. Addresses come first, as they take precedence.
    pub fn declared(family: Family) -> [Self; 2] {
        [false, true].map(|node_ports| Self {
            family,
            node_ports,
            span: Span::Declared,
        })
    }

    /// The same, and then the blocks of ranges.
    pub fn of_family(family: Family) -> impl Iterator<Item = Self> + Clone {
        let blocks = Span::BLOCKS.map(|span| Self {
            family,
            node_ports: false,
            span,
        });
        Self::declared(family).into_iter().chain(blocks)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Family::ALL.into_iter().flat_map(Self::of_family)
    }

    /// The kind of the pools that its frontends use.
    pub fn pools(self) -> PoolKind {
        PoolKind {
            family: self.family,
            keeps_port: self.span.is_block(),
        }
    }

    /// The name of this kind's copy of a set or chain.
    pub fn name(self, base: &str) -> CompactString {
        let mut name = per_family(base, self.family);
        if self.node_ports {
            name.insert_str(0, "nodeport-");
        } else if self.span.is_block() {
            name.insert_str(0, &format_compact!("block{}-", self.span.ports()));
        }
        name
    }

    /// The set of every frontend that is served. Other traffic leaves after this lookup.
    pub fn frontends(self) -> CompactString {
        self.name("frontends")
    }

    /// The start of a rule that reads this kind of key.
    pub fn rule(self) -> Rule {
        Rule::new().family(self.family)
    }

    /// Where a packet holds its frontend, before DNAT.
    pub fn fields(self) -> Vec<Field> {
        let port = match self.span.ports() {
            1 => Field::DestinationPort,
            _ => Field::DestinationPortBits(self.span.mask()),
        };
        self.with_address(Field::Destination(self.family), port)
    }

    /// Where conntrack holds the frontend, after DNAT.
    pub fn dialled_fields(self) -> Vec<Field> {
        let port = match self.span.ports() {
            1 => Field::DialledPort,
            _ => Field::DialledPortBits(self.span.mask()),
        };
        self.with_address(Field::DialledAddress(self.family), port)
    }

    /// The inverse of [`frontend_key`].
    pub fn parse(self, key: &[u8]) -> Option<FrontendKey> {
        let mut key = SmallVec::<[u8; 24]>::from(key);
        if self.span.is_block() && key.len() > PORT_BYTES {
            key.rotate_left(PORT_BYTES);
        }
        let (head, &[protocol, 0, 0, 0, high, low, 0, 0]) = key.split_last_chunk()? else {
            return None;
        };
        let protocol = Protocol::from_number(protocol)?;
        let port = u16::from_be_bytes([high, low]);
        let frontend = match head {
            [] => FrontendKey::node_port(self.family, protocol, port),
            _ => FrontendKey {
                address: address(head)?,
                protocol,
                port,
                span: self.span,
            },
        };
        (Self::of(&frontend) == self).then_some(frontend)
    }

    /// `nft` can load a masked field only as the first of a key, so a block's port comes first.
    fn with_address(self, address: Field, port: Field) -> Vec<Field> {
        if self.span.is_block() {
            return vec![port, address, Field::Protocol];
        }
        [address, Field::Protocol, port][usize::from(self.node_ports)..].to_vec()
    }
}

pub fn frontend_key(frontend: &FrontendKey) -> Key {
    if frontend.span.is_block() {
        let port = Key::default().port(frontend.port);
        return port.address(frontend.address).protocol(frontend.protocol);
    }
    let head = if frontend.is_node_port() {
        Key::default()
    } else {
        frontend.address.into()
    };
    head.protocol(frontend.protocol).port(frontend.port)
}
