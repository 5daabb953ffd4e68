//! The expressions that hand a TCP packet to the kernel's SYN proxy.

use super::Rule;
use crate::model::Family;
use crate::wire::nft::Field;
use crate::wire::nft::field::register;

impl Rule {
    /// Answers a SYN with a cookie, and takes an ACK that returns one. Either packet ends here.
    pub fn syn_proxy(self, largest_segment: u16, window_scale: u8) -> Self {
        const MSS: u16 = 1;
        const WINDOW_SCALE: u16 = 2;
        const OPTIONS: u16 = 3;
        const MSS_SCALE_SACK_AND_TIMESTAMPS: u32 = 0b1111;
        self.expression("synproxy", |proxy| {
            proxy
                .bytes(MSS, &largest_segment.to_be_bytes())
                .bytes(WINDOW_SCALE, &[window_scale])
                .u32(OPTIONS, MSS_SCALE_SACK_AND_TIMESTAMPS);
        })
    }

    /// Writes the address and port that were dialled back into the packet.
    pub fn undo_tcp_dnat(self, family: Family) -> Self {
        const NETWORK: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
        const TRANSPORT: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
        let (address, header_checksum) = match family {
            Family::V4 => ([NETWORK, 16, 4], Some(10)),
            Family::V6 => ([NETWORK, 24, 16], None),
        };
        self.load(Field::DialledAddress(family), 0)
            .overwrite(address, header_checksum, true)
            .load(Field::DialledPort, 0)
            .overwrite([TRANSPORT, 2, 2], Some(16), false)
    }

    pub fn echo_timestamp_from(self, key: &[Field], map: &str) -> Self {
        const SOURCE_REGISTER: u16 = 7;
        const ECHO: u32 = 6;
        self.lookup(key, map, false, Some(register(0)))
            .timestamp_option((SOURCE_REGISTER, 0), ECHO)
    }

    pub(super) fn load_timestamp(self, word: u32) -> Self {
        const DESTINATION_REGISTER: u16 = 1;
        const VALUE: u32 = 2;
        self.timestamp_option((DESTINATION_REGISTER, word), VALUE)
    }

    /// The register's attribute decides whether the four bytes at `offset` are read or written.
    fn timestamp_option(self, (attribute, word): (u16, u32), offset: u32) -> Self {
        const KIND: u16 = 2;
        const OFFSET: u16 = 3;
        const LENGTH: u16 = 4;
        const HEADER: u16 = 6;
        const TIMESTAMPS: u8 = 8;
        const TCP_OPTIONS: u32 = 1;
        self.expression("exthdr", |option| {
            option
                .u32(attribute, register(word))
                .bytes(KIND, &[TIMESTAMPS])
                .u32(OFFSET, offset)
                .u32(LENGTH, 4)
                .u32(HEADER, TCP_OPTIONS);
        })
    }

    /// `checksum` is the offset of the one in the same header.
    fn overwrite(
        self,
        [header, offset, length]: [u32; 3],
        checksum: Option<u32>,
        is_in_pseudo_header: bool,
    ) -> Self {
        const HEADER: u16 = 2;
        const OFFSET: u16 = 3;
        const LENGTH: u16 = 4;
        const SOURCE_REGISTER: u16 = 5;
        const CHECKSUM_TYPE: u16 = 6;
        const CHECKSUM_OFFSET: u16 = 7;
        const CHECKSUM_FLAGS: u16 = 8;
        self.expression("payload", |payload| {
            payload
                .u32(SOURCE_REGISTER, register(0))
                .u32(HEADER, header)
                .u32(OFFSET, offset)
                .u32(LENGTH, length)
                .u32(CHECKSUM_TYPE, checksum.is_some().into())
                .u32(CHECKSUM_OFFSET, checksum.unwrap_or(0))
                .u32(CHECKSUM_FLAGS, is_in_pseudo_header.into());
        })
    }
}
