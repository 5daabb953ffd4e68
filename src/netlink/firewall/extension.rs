//! iptables' matches and targets. Both of its back ends hand the kernel the same C structures,
//! which are those of the `linux/netfilter/xt_*.h` headers.

use std::ffi::CStr;
use std::net::SocketAddr;

use super::{Action, ForeignRule};
use crate::model::Family;
use crate::netlink::{address, half_word};

/// One match or target, with its structure.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Extension {
    pub name: String,
    pub revision: u8,
    pub data: Vec<u8>,
}

/// What `-m conntrack` asks of a packet's connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionTest {
    EstablishedOrRelated,
    Translated,
    /// Its first packet has passed every chain already.
    Confirmed,
    TranslatedAndConfirmed,
}

// The fields of `xt_conntrack_mtinfo3`, and their bits.
const CONNTRACK_LENGTH: usize = 164;
const TESTS_AT: usize = 146;
const INVERTED_TESTS_AT: usize = 148;
const STATES_AT: usize = 150;
const STATUS_AT: usize = 152;
const TEST_STATE: u16 = 1 << 0;
const TEST_STATUS: u16 = 1 << 6;
/// It was written as `-m state`.
const TEST_STATE_ALIAS: u16 = 1 << 13;
const STATE_ESTABLISHED: u16 = 1 << 1;
const STATE_RELATED: u16 = 1 << 2;
const STATE_NEW: u16 = 1 << 3;
const STATE_SNAT: u16 = 1 << 6;
const STATE_DNAT: u16 = 1 << 7;
const STATUS_CONFIRMED: u16 = 1 << 3;
pub(super) const TCP_SYN: u8 = 0x02;

impl Extension {
    /// The kernel keeps 255 bytes of it.
    pub fn comment(text: &str) -> Self {
        let mut data = text.as_bytes().to_vec();
        data.truncate(255);
        data.resize(256, 0);
        Self::new("comment", 0, data)
    }

    /// Matches a packet whose mark has all of these bits.
    pub fn mark(bits: u32) -> Self {
        let value = bits;
        let mask = bits;
        let invert = 0;
        let data = [value, mask, invert].map(u32::to_ne_bytes);
        Self::new("mark", 1, data.concat())
    }

    pub fn connection_mark(value: u32, mask: u32) -> Self {
        let invert = 0;
        Self::new(
            "connmark",
            1,
            [value, mask, invert].map(u32::to_ne_bytes).concat(),
        )
    }

    /// Fills in `xt_addrtype_info_v1`.
    pub fn not_for_this_host() -> Self {
        const LOCAL: u16 = 1 << libc::RTN_LOCAL;
        const INVERT_DESTINATION: u32 = 2;
        let types = [0, LOCAL].map(u16::to_ne_bytes);
        let data = [types.as_flattened(), &INVERT_DESTINATION.to_ne_bytes()];
        Self::new("addrtype", 1, data.concat())
    }

    /// The target that sets these bits in a packet's mark.
    pub fn set_mark(bits: u32) -> Self {
        let value = bits;
        let mask = bits;
        Self::new("MARK", 2, [value, mask].map(u32::to_ne_bytes).concat())
    }

    pub fn connection(test: ConnectionTest) -> Self {
        let (states, status) = match test {
            ConnectionTest::EstablishedOrRelated => (STATE_ESTABLISHED | STATE_RELATED, 0),
            ConnectionTest::Translated => (STATE_DNAT, 0),
            ConnectionTest::Confirmed => (0, STATUS_CONFIRMED),
            ConnectionTest::TranslatedAndConfirmed => (STATE_DNAT, STATUS_CONFIRMED),
        };
        let test_of = |bits, test| if bits == 0 { 0 } else { test };
        let tests = test_of(states, TEST_STATE) | test_of(status, TEST_STATUS);
        let mut data = vec![0; CONNTRACK_LENGTH];
        for (at, number) in [(TESTS_AT, tests), (STATES_AT, states), (STATUS_AT, status)] {
            data[at..][..2].copy_from_slice(&number.to_ne_bytes());
        }
        Self::new("conntrack", 3, data)
    }

    /// The kernel wants each structure padded to the alignment of a `u64`.
    fn new(name: &str, revision: u8, mut data: Vec<u8>) -> Self {
        data.resize(data.len().next_multiple_of(align_of::<u64>()), 0);
        Self {
            name: name.into(),
            revision,
            data,
        }
    }

    /// Notes in `rule` what this match tests.
    pub fn describe_match(&self, rule: &mut ForeignRule) {
        const RECENT_NAME_AT: usize = 10;
        match self.name.as_str() {
            "comment" => return rule.comment = self.text(0),
            "conntrack" | "state" if let Some(matches_new) = self.tests_only_state() => {
                return rule.skips_new_connections |= !matches_new;
            }
            "tcp" | "udp" if self.matches_every_first_packet() => return,
            "tcp" | "udp" => rule.destination_port = self.number(4),
            "sctp" => rule.destination_port = self.number(0),
            "recent" => rule.list = self.text(RECENT_NAME_AT),
            "set" => rule.uses_ipset = true,
            _ => {}
        }
        rule.is_selective = true;
    }

    /// Whether it matches new connections, if it tests nothing but how far a connection has got.
    fn tests_only_state(&self) -> Option<bool> {
        if self.name == "state" {
            return Some(self.number(0)? & STATE_NEW != 0);
        }
        let tests = self.number(TESTS_AT)?;
        let states = self.number(STATES_AT)?;
        let is_inverted = self.number(INVERTED_TESTS_AT)? & TEST_STATE != 0;
        let is_plain =
            tests & !TEST_STATE_ALIAS == TEST_STATE && states & (STATE_SNAT | STATE_DNAT) == 0;
        is_plain.then_some((states & STATE_NEW != 0) != is_inverted)
    }

    /// `xt_tcp` and `xt_udp` begin with the range of each port. The first goes on with an option,
    /// the flags to look at and those to find, and both end with what is inverted.
    fn matches_every_first_packet(&self) -> bool {
        const ALL_PORTS: [u8; 8] = [0, 0, 0xff, 0xff, 0, 0, 0xff, 0xff];
        let rest = self.data.strip_prefix(&ALL_PORTS);
        match (self.name.as_str(), rest) {
            ("tcp", Some([0, looked_at, found, 0, ..])) => *found == looked_at & TCP_SYN,
            ("udp", Some([0, ..])) => true,
            _ => false,
        }
    }

    fn number(&self, at: usize) -> Option<u16> {
        half_word(&self.data, at)
    }

    /// What this target does, in a table whose addresses have this many bytes.
    pub fn action(&self, address_length: usize) -> Action {
        match self.name.as_str() {
            "REJECT" => Action::Refuse,
            "DNAT" => (self.dnat_target(address_length)).map_or(Action::Other, Action::Dnat),
            _ => Action::Other,
        }
    }

    /// Revision 0 is `nf_nat_ipv4_multi_range_compat`, and later ones begin as `nf_nat_range`.
    fn dnat_target(&self, address_length: usize) -> Option<SocketAddr> {
        let (address_at, port_at) = if self.revision == 0 { (8, 16) } else { (4, 36) };
        let address = address(self.data.get(address_at..address_at + address_length)?)?;
        let port = u16::from_be_bytes(*self.data.get(port_at..)?.first_chunk()?);
        Some(SocketAddr::new(address, port))
    }

    pub fn text(&self, at: usize) -> Option<String> {
        let text = CStr::from_bytes_until_nul(self.data.get(at..)?).ok()?;
        Some(text.to_string_lossy().into_owned())
    }
}

pub fn address_length(family: Family) -> usize {
    match family {
        Family::V4 => 4,
        Family::V6 => 16,
    }
}
