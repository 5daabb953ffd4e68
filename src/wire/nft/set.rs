//! Sets, maps and their elements.

use std::net::IpAddr;
use std::time::Duration;

use super::numbers::*;
use super::{Field, Key, Verdict};
use crate::model::Family;
use crate::wire::Writer;

/// Encoded elements, in lists that each fit an attribute's 16-bit length.
#[derive(Debug, Clone, Default)]
pub struct Elements {
    pub(super) lists: Vec<Vec<u8>>,
}

impl Elements {
    pub fn key(&mut self, key: &Key) {
        self.push(key, |_| {});
    }

    pub fn value(&mut self, key: &Key, value: &Key) {
        self.push(key, |element| {
            element.nest(ELEMENT_DATA, |data| {
                _ = data.bytes(DATA_VALUE, value.bytes())
            });
        });
    }

    pub fn verdict(&mut self, key: &Key, verdict: Verdict) {
        self.push(key, |element| {
            _ = element.nest(ELEMENT_DATA, |data| verdict.write(data))
        });
    }

    /// A value that is forgotten after `left`, which must not be longer than `timeout`.
    pub fn expiring(&mut self, key: &Key, value: &Key, timeout: Duration, left: Duration) {
        self.push(key, |element| {
            element
                .nest(ELEMENT_DATA, |it| _ = it.bytes(DATA_VALUE, value.bytes()))
                .u64(ELEMENT_TIMEOUT, timeout.as_millis() as u64)
                .u64(ELEMENT_EXPIRY, left.as_millis() as u64);
        });
    }

    /// A key that is forgotten after `timeout`.
    pub fn expiring_key(&mut self, key: &Key, timeout: Duration) {
        self.push(key, |element| {
            element.u64(ELEMENT_TIMEOUT, timeout.as_millis() as u64);
        });
    }

    /// A key that counts the packets which look it up. The comment holds at most 127 bytes.
    pub fn counter(&mut self, key: &Key, comment: &str, packets: u64, bytes: u64) {
        const COMMENT: u8 = 0;
        let comment = note(COMMENT, &[comment.as_bytes(), &[0]].concat());
        self.push(key, |element| {
            element.bytes(ELEMENT_USERDATA, &comment);
            element.nest(ELEMENT_EXPRESSION, |it| {
                it.text(EXPRESSION_NAME, "counter")
                    .nest(EXPRESSION_DATA, |it| {
                        it.u64(COUNTER_BYTES, bytes).u64(COUNTER_PACKETS, packets);
                    });
            });
        });
    }

    /// The kernel holds an interval as its first address and the one past its last. One that
    /// runs to the top address has no such end.
    pub fn interval(&mut self, first: IpAddr, past_last: Option<IpAddr>) {
        self.key(&first.into());
        self.end_interval(past_last);
    }

    /// The timeout must be a millisecond at least, since zero stands for none.
    pub fn expiring_interval(
        &mut self,
        first: IpAddr,
        past_last: Option<IpAddr>,
        timeout: Duration,
    ) {
        self.expiring_key(&first.into(), timeout);
        self.end_interval(past_last);
    }

    fn end_interval(&mut self, past_last: Option<IpAddr>) {
        const FLAGS: u16 = 3;
        const INTERVAL_END: u32 = 1;
        if let Some(end) = past_last {
            self.push(&end.into(), |element| _ = element.u32(FLAGS, INTERVAL_END));
        }
    }

    fn push(&mut self, key: &Key, rest: impl FnOnce(&mut Writer)) {
        // Leaves room for the largest element, a jump to a chain with a 255-byte name.
        const FULL: usize = u16::MAX as usize - 512;
        let list = match self.lists.last_mut() {
            Some(list) if list.len() < FULL => list,
            _ => self.lists.push_mut(Vec::new()),
        };
        Writer::new(list).nest(LIST_MEMBER, |element| {
            rest(element.nest(ELEMENT_KEY, |data| _ = data.bytes(DATA_VALUE, key.bytes())));
        });
    }
}

#[derive(Debug, Clone, Copy)]
pub enum SetKind<'a> {
    Plain,
    /// The kernel refuses to change its elements once a rule uses it.
    ConstantIntervals,
    /// Each interval has a timeout. The kernel allows none in a constant set.
    ExpiringIntervals,
    /// Its elements may each have a counter.
    Counters,
    /// Filled by rules, with elements that expire. It is a map if it has a `value`.
    Dynamic {
        size: u32,
        value: &'a [Field],
    },
    /// Filled by rules, with a list of open connections for each key. The kernel removes an
    /// element once its list is empty, and allows no timeouts here.
    OpenConnections {
        size: u32,
    },
    Map(&'a [Field]),
    VerdictMap,
}

impl SetKind<'_> {
    pub(super) fn write(self, key: &[Field], set: &mut Writer) {
        const KEY_TYPE: u16 = 4;
        const DESCRIPTION: u16 = 9;
        const ID: u16 = 10;
        const COLLECTION_PERIOD: u16 = 12;
        const USERDATA: u16 = 13;
        const TWENTY_DAYS_IN_MS: u32 = 20 * 24 * 3600 * 1000;
        const SIZE: u16 = 1;

        let length = |fields: &[Field]| fields.iter().map(|field| 4 * field.words()).sum();
        let (flags, value): (_, &[Field]) = match self {
            Self::Plain => (0, &[]),
            Self::ConstantIntervals => (libc::NFT_SET_CONSTANT | libc::NFT_SET_INTERVAL, &[]),
            Self::ExpiringIntervals => (libc::NFT_SET_TIMEOUT | libc::NFT_SET_INTERVAL, &[]),
            Self::Counters | Self::OpenConnections { .. } => (libc::NFT_SET_EVAL, &[]),
            Self::Dynamic { value, .. } => (libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT, value),
            Self::Map(value) => (0, value),
            Self::VerdictMap => (libc::NFT_SET_MAP, &[]),
        };
        let is_map = if value.is_empty() {
            0
        } else {
            libc::NFT_SET_MAP
        };
        // The kernel insists on an id, but we refer to sets by name.
        set.u32(ID, 0).u32(SET_FLAGS, (flags | is_map) as u32);
        set.u32(KEY_TYPE, data_type(key))
            .u32(SET_KEY_LENGTH, length(key));
        if !value.is_empty() {
            set.u32(SET_DATA_TYPE, data_type(value))
                .u32(SET_DATA_LENGTH, length(value));
        }
        match self {
            Self::Dynamic { size, .. } | Self::OpenConnections { size } => {
                _ = set.nest(DESCRIPTION, |it| _ = it.u32(SIZE, size))
            }
            Self::VerdictMap => _ = set.u32(SET_DATA_TYPE, libc::NFT_DATA_VERDICT),
            // An expired interval matches nothing, whether or not it has been collected. But while
            // Linux 6.1 collects one, a lookup can miss the first address of the next.
            Self::ExpiringIntervals => _ = set.u32(COLLECTION_PERIOD, TWENTY_DAYS_IN_MS),
            _ => {}
        }
        let notes = notes(key, value);
        if !notes.is_empty() {
            set.bytes(USERDATA, &notes);
        }
    }
}

/// `nft`'s number for the type, which the kernel only stores.
fn data_type(fields: &[Field]) -> u32 {
    const MARK: u32 = 19;
    fields.iter().fold(0, |types, field| {
        let next = match field {
            Field::Source(Family::V4) | Field::Destination(Family::V4) => 7,
            Field::Source(Family::V6) | Field::Destination(Family::V6) => 8,
            Field::Protocol => 12,
            Field::SourcePort | Field::DestinationPort | Field::DestinationPortBits(_) => 13,
            Field::Priority => 23,
            // `nft` 0.9.8 aborts on a bare integer in a key, and can list a mark. Version 1.0.6
            // takes the type from the notes instead.
            _ => MARK,
        };
        types << 6 | next
    })
}

/// What `nft` must be told to list the set, and to load that listing again.
fn notes(key: &[Field], value: &[Field]) -> Vec<u8> {
    const BYTE_ORDER: [u8; 2] = [0, 1];
    const TYPEOF: [u8; 2] = [3, 4];
    const HOST_ORDER: u32 = 1;
    // A random number's type has no name, so the set is declared by its expressions.
    let needs_typeof = key.iter().any(|it| matches!(it, Field::Random { .. }));
    let mut notes = Vec::new();
    for (index, fields) in [key, value].into_iter().enumerate() {
        if fields == [Field::Priority] {
            notes.extend(note(BYTE_ORDER[index], &HOST_ORDER.to_ne_bytes()));
        }
        if needs_typeof && !fields.is_empty() {
            notes.extend(note(TYPEOF[index], &expression_of(fields)));
        }
    }
    notes
}

/// One item of `nft`'s user data: a type, a length and a value, with no padding.
fn note(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}

/// The numbers below are those of `nft`'s own enums of expressions, headers and header fields.
fn expression_of(fields: &[Field]) -> Vec<u8> {
    const PAYLOAD: u32 = 7;
    const META: u32 = 9;
    const CONCATENATION: u32 = 13;
    const NUMGEN: u32 = 23;
    const TRANSPORT: u32 = 11;
    const IP: u32 = 12;
    const IP6: u32 = 13;

    fn expression(kind: u32, parts: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
        let parts: Vec<u8> = (0..)
            .zip(parts)
            .flat_map(|(index, part)| note(index, &part))
            .collect();
        [note(0, &kind.to_ne_bytes()), note(1, &parts)].concat()
    }

    let mut members = fields.iter().map(|field| {
        let (kind, arguments): (_, &[u32]) = match field {
            Field::Source(Family::V4) => (PAYLOAD, &[IP, 11]),
            Field::Destination(Family::V4) => (PAYLOAD, &[IP, 12]),
            Field::Source(Family::V6) => (PAYLOAD, &[IP6, 8]),
            Field::Destination(Family::V6) => (PAYLOAD, &[IP6, 9]),
            Field::DestinationPort => (PAYLOAD, &[TRANSPORT, 2]),
            Field::Protocol => (META, &[libc::NFT_META_L4PROTO as u32]),
            Field::Priority => (META, &[libc::NFT_META_PRIORITY as u32]),
            _ => (NUMGEN, &[libc::NFT_NG_RANDOM as u32, 1, 0]),
        };
        expression(
            kind,
            arguments
                .iter()
                .map(|argument| argument.to_ne_bytes().to_vec()),
        )
    });
    match fields {
        [_] => members.next().unwrap_or_default(),
        _ => expression(CONCATENATION, members),
    }
}
