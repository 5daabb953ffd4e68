//! The keys and values of the maps, as `bpf/maps.h` declares and explains them.

use std::net::IpAddr;

use crate::dataplane::bpf::{Frontend, address, family_number, plain_data};
use crate::model::Family;

pub const MOST_CONDITIONS: usize = 32;
pub const SET_CLUSTER_SOURCES: u32 = 1;
pub const SET_OWN_ADDRESSES: u32 = 2;
pub const SET_NODE_PORT_ADDRESSES: u32 = 3;
pub const NODE_PAUSE: u16 = 0;
pub const PAUSES: u16 = 1024;
pub const PAGE_BYTES: usize = 256;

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

plain_data!(
    Guard: 12 + 8 * MOST_CONDITIONS, PageKey: 8, Page: 8 + PAGE_BYTES,
    DropCounts: 32, SourceKey: 24, Source: 16, Sample: 48, State: 16
);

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
