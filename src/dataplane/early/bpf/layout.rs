//! The keys and values of the maps, as `bpf/maps.h` declares and explains them.

use std::net::{IpAddr, Ipv4Addr};

use crate::model::{Family, FrontendKey, Protocol};

pub const MOST_CONDITIONS: usize = 32;
pub const SET_CLUSTER_SOURCES: u32 = 1;
pub const SET_OWN_ADDRESSES: u32 = 2;
pub const SET_NODE_PORT_ADDRESSES: u32 = 3;
pub const NODE_PAUSE: u16 = 0;
pub const PAUSES: u16 = 1024;
pub const PAGE_BYTES: usize = 256;

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Frontend {
    address: [u8; 16],
    port: [u8; 2],
    protocol: u8,
    family: u8,
    padding: u32,
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Condition {
    pub set: u32,
    pub pause: u16,
    pub wants_inside: u8,
    pub ends_refusal: u8,
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Guard {
    pub service: u32,
    pub number: u32,
    pub pause: u16,
    pub is_stateless: u16,
    pub conditions: [Condition; MOST_CONDITIONS],
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct PageKey {
    set: u32,
    page: u32,
}

#[derive(Debug, Clone, Copy, Hash)]
#[repr(C)]
pub struct Page {
    pub first_child: u32,
    pub last_entry: u16,
    pub starts_inside: u16,
    pub entries: [u8; PAGE_BYTES],
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct DropCounts {
    pub packets: u64,
    pub bytes: u64,
    allowances: [u32; 4],
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct SourceKey {
    address: [u8; 16],
    pub service: u32,
    family: u32,
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Source {
    pub packets: u64,
    refused_by: u64,
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Sample {
    pub source: SourceKey,
    pub dialled: Frontend,
}

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct State {
    pub generation: u64,
    pub second: u32,
    pub samples_per_second: u16,
    pub asks_conntrack: u16,
}

macro_rules! plain_data {
    ($($name:ident: $size:expr),*) => {$(
        const _: () = assert!(size_of::<$name>() == $size);
        // SAFETY: it is `repr(C)` and made of integers, so any bytes are a valid value. Its size
        // is the sum of its fields', so it has no padding.
        unsafe impl aya::Pod for $name {}
    )*};
}

plain_data!(
    Frontend: 24, Guard: 12 + 8 * MOST_CONDITIONS, PageKey: 8, Page: 8 + PAGE_BYTES,
    DropCounts: 32, SourceKey: 24, Source: 16, Sample: 48, State: 16
);

impl Frontend {
    pub fn key(self) -> Option<FrontendKey> {
        Some(FrontendKey {
            address: address(self.address, self.family.into()),
            protocol: Protocol::from_number(self.protocol)?,
            port: u16::from_be_bytes(self.port),
        })
    }
}

impl From<FrontendKey> for Frontend {
    fn from(key: FrontendKey) -> Self {
        Self {
            address: match key.address {
                IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
                IpAddr::V6(address) => address.octets(),
            },
            port: key.port.to_be_bytes(),
            protocol: key.protocol.number(),
            family: family_number(key.family()),
            padding: 0,
        }
    }
}

impl PageKey {
    pub fn new(set: u32, family: Family, number: u32) -> Self {
        let page = number * 2 + u32::from(family_number(family));
        Self { set, page }
    }
}

impl SourceKey {
    pub fn address(self) -> IpAddr {
        address(self.address, self.family)
    }
}

fn family_number(family: Family) -> u8 {
    match family {
        Family::V4 => 0,
        Family::V6 => 1,
    }
}

fn address(bytes: [u8; 16], family: u32) -> IpAddr {
    match family == u32::from(family_number(Family::V4)) {
        true => Ipv4Addr::new(bytes[0], bytes[1], bytes[2], bytes[3]).into(),
        false => bytes.into(),
    }
}
