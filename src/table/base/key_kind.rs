//! The four kinds of frontend key, each of which has sets and chains of its own.

use compact_str::CompactString;

use super::per_family;
use crate::model::{Family, FrontendKey, Protocol};
use crate::wire::address;
use crate::wire::nft::{Field, Key, Rule};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyKind {
    pub family: Family,
    /// Its keys have no address.
    pub node_ports: bool,
}

impl KeyKind {
    pub fn of(frontend: &FrontendKey) -> Self {
        Self {
            family: frontend.family(),
            node_ports: frontend.is_node_port(),
        }
    }

    /// Addresses come first, as they take precedence.
    pub fn both(family: Family) -> [Self; 2] {
        [false, true].map(|node_ports| Self { family, node_ports })
    }

    pub fn addressed(self) -> Self {
        Self {
            node_ports: false,
            ..self
        }
    }

    /// The name of this kind's copy of a set or chain.
    pub fn name(self, base: &str) -> CompactString {
        let mut name = per_family(base, self.family);
        if self.node_ports {
            name.insert_str(0, "nodeport-");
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
        self.with_address(Field::Destination(self.family), Field::DestinationPort)
    }

    /// Where conntrack holds the frontend, after DNAT.
    pub fn dialled_fields(self) -> Vec<Field> {
        self.with_address(Field::DialledAddress(self.family), Field::DialledPort)
    }

    /// The inverse of [`frontend_key`].
    pub fn parse(self, key: &[u8]) -> Option<FrontendKey> {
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
            },
        };
        (Self::of(&frontend) == self).then_some(frontend)
    }

    fn with_address(self, address: Field, port: Field) -> Vec<Field> {
        [address, Field::Protocol, port][usize::from(self.node_ports)..].to_vec()
    }
}

pub fn frontend_key(frontend: &FrontendKey) -> Key {
    let head = if frontend.is_node_port() {
        Key::default()
    } else {
        frontend.address.into()
    };
    head.protocol(frontend.protocol).port(frontend.port)
}
