//! The key that every program has for what a client dials, as `bpf/frontend.h` declares it.

use std::net::{IpAddr, Ipv4Addr};

use crate::model::{Family, FrontendKey, Protocol, Span};

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Frontend {
    address: [u8; 16],
    port: [u8; 2],
    protocol: u8,
    family: u8,
    padding: u32,
}

/// Lets a map hold each of these types, whose size must be the sum of its fields'.
macro_rules! plain_data {
    ($($name:ident: $size:expr),*) => {$(
        const _: () = assert!(size_of::<$name>() == $size);
        // SAFETY: it is `repr(C)` and made of integers, so any bytes are a valid value. Its size
        // is the sum of its fields', so it has no padding.
        unsafe impl aya::Pod for $name {}
    )*};
}
pub(crate) use plain_data;

plain_data!(Frontend: 24);

impl Frontend {
    pub fn key(self) -> Option<FrontendKey> {
        Some(FrontendKey {
            address: address(self.address, self.family.into()),
            protocol: Protocol::from_number(self.protocol)?,
            port: u16::from_be_bytes(self.port),
            span: Span::Declared,
        })
    }
}

impl From<FrontendKey> for Frontend {
    fn from(key: FrontendKey) -> Self {
        Self {
            address: address_bytes(key.address),
            port: key.port.to_be_bytes(),
            protocol: key.protocol.number(),
            family: family_number(key.family()),
            padding: 0,
        }
    }
}

pub fn family_number(family: Family) -> u8 {
    match family {
        Family::V4 => 0,
        Family::V6 => 1,
    }
}

/// `union address`.
pub fn address_bytes(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

pub fn address(bytes: [u8; 16], family: u32) -> IpAddr {
    match family == u32::from(family_number(Family::V4)) {
        true => Ipv4Addr::new(bytes[0], bytes[1], bytes[2], bytes[3]).into(),
        false => bytes.into(),
    }
}
