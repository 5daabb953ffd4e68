//! The expressions that load a field into registers.

use super::Rule;
use crate::model::Family;
use crate::wire::nft::field::{register, words};
use crate::wire::nft::numbers::DATA_VALUE;
use crate::wire::nft::{Field, Key};

impl Rule {
    /// Loads the fields side by side, from register `word` on.
    pub(super) fn load_all(mut self, fields: &[Field], mut word: u32) -> Self {
        for field in fields {
            self = self.load(*field, word);
            word += field.words();
        }
        self
    }

    pub(super) fn load(self, field: Field, word: u32) -> Self {
        const LINK: u32 = libc::NFT_PAYLOAD_LL_HEADER as u32;
        const NETWORK: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
        const TRANSPORT: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
        const ADDRESS_TYPE: u32 = 3;
        const OF_SOURCE: u32 = 1;
        const OF_DESTINATION: u32 = 2;
        const CT_DESTINATION_IP: u32 = 20;
        const CT_DESTINATION_IP6: u32 = 22;

        // Each of these numbers its attributes from 1: the register, then these arguments.
        let (name, arguments): (_, &[u32]) = match field {
            Field::Source(Family::V4) => ("payload", &[NETWORK, 12, 4]),
            Field::Source(Family::V6) => ("payload", &[NETWORK, 8, 16]),
            Field::Destination(Family::V4) | Field::DestinationTail(Family::V4) => {
                ("payload", &[NETWORK, 16, 4])
            }
            Field::Destination(Family::V6) => ("payload", &[NETWORK, 24, 16]),
            Field::DestinationTail(Family::V6) => ("payload", &[NETWORK, 36, 4]),
            Field::SourcePort => ("payload", &[TRANSPORT, 0, 2]),
            Field::DestinationPort => ("payload", &[TRANSPORT, 2, 2]),
            Field::HeaderByte(offset) => ("payload", &[NETWORK, offset.into(), 1]),
            Field::TcpFlags => ("payload", &[TRANSPORT, 13, 1]),
            Field::TcpTimestamp => return self.load_timestamp(word),
            Field::TcpSequence => ("payload", &[TRANSPORT, 4, 4]),
            Field::TcpAcknowledgement => ("payload", &[TRANSPORT, 8, 4]),
            Field::Turn { modulus, offset } => (
                "numgen",
                &[modulus, libc::NFT_NG_INCREMENTAL as u32, offset],
            ),
            Field::EtherType => ("payload", &[LINK, 12, 2]),
            Field::DestinationMac => ("payload", &[LINK, 0, 6]),
            Field::NextHeader(Family::V4) => ("payload", &[NETWORK, 9, 1]),
            Field::NextHeader(Family::V6) => ("payload", &[NETWORK, 6, 1]),
            Field::Random { modulus } => ("numgen", &[modulus, libc::NFT_NG_RANDOM as u32]),
            Field::Protocol => ("meta", &[libc::NFT_META_L4PROTO as u32]),
            Field::Family => ("meta", &[libc::NFT_META_NFPROTO as u32]),
            Field::Mark => ("meta", &[libc::NFT_META_MARK as u32]),
            Field::Priority => ("meta", &[libc::NFT_META_PRIORITY as u32]),
            Field::InputIndex => ("meta", &[libc::NFT_META_IIF as u32]),
            Field::InputName => ("meta", &[libc::NFT_META_IIFNAME as u32]),
            Field::InputType => ("meta", &[libc::NFT_META_IIFTYPE as u32]),
            Field::ConnectionState => ("ct", &[libc::NFT_CT_STATE as u32]),
            Field::ConnectionStatus => ("ct", &[libc::NFT_CT_STATUS as u32]),
            Field::ConnectionMark => ("ct", &[libc::NFT_CT_MARK as u32]),
            Field::ConnectionZone => ("ct", &[libc::NFT_CT_ZONE as u32]),
            Field::SourceRouteType => ("fib", &[ADDRESS_TYPE, OF_SOURCE]),
            Field::DestinationRouteType => ("fib", &[ADDRESS_TYPE, OF_DESTINATION]),
            Field::DialledAddress(Family::V4) => return self.load_dialled(CT_DESTINATION_IP, word),
            Field::DialledAddress(Family::V6) => {
                return self.load_dialled(CT_DESTINATION_IP6, word);
            }
            Field::DialledPort => return self.load_dialled(libc::NFT_CT_PROTO_DST as u32, word),
            Field::SourcePrefix(range) => {
                let source = Field::Source(Family::of(range.addr()));
                let mask = range.netmask();
                return self.load_masked(source, Key::from(mask).bytes(), word);
            }
            Field::DestinationPortBits(mask) => {
                return self.load_masked(Field::DestinationPort, &mask.to_be_bytes(), word);
            }
            Field::DialledPortBits(mask) => {
                return self.load_masked(Field::DialledPort, &mask.to_be_bytes(), word);
            }
            Field::PriorityBits(mask) => {
                return self.load_masked(Field::Priority, &mask.to_ne_bytes(), word);
            }
            Field::Hash {
                of,
                seed,
                modulus,
                offset,
            } => {
                let at = register(word);
                return self
                    .load_all(of, word)
                    .numbered("hash", &[at, at, 4 * words(of), modulus, seed, offset]);
            }
        };
        self.numbered(name, &[&[register(word)], arguments].concat())
    }

    pub(super) fn load_masked(self, field: Field, mask: &[u8], word: u32) -> Self {
        self.load(field, word)
            .bitwise(mask, &vec![0; mask.len()], word)
    }

    /// Sets a register to `register & mask ^ xor`.
    pub(super) fn bitwise(self, mask: &[u8], xor: &[u8], word: u32) -> Self {
        const SOURCE_REGISTER: u16 = 1;
        const DESTINATION_REGISTER: u16 = 2;
        const LENGTH: u16 = 3;
        const MASK: u16 = 4;
        const XOR: u16 = 5;
        self.expression("bitwise", |bitwise| {
            bitwise
                .u32(SOURCE_REGISTER, register(word))
                .u32(DESTINATION_REGISTER, register(word))
                .u32(LENGTH, mask.len() as u32)
                .nest(MASK, |data| _ = data.bytes(DATA_VALUE, mask))
                .nest(XOR, |data| _ = data.bytes(DATA_VALUE, xor));
        })
    }

    fn numbered(self, name: &str, arguments: &[u32]) -> Self {
        self.expression(name, |expression| {
            for (kind, argument) in (1..).zip(arguments) {
                expression.u32(kind, *argument);
            }
        })
    }

    fn load_dialled(self, key: u32, word: u32) -> Self {
        const DESTINATION_REGISTER: u16 = 1;
        const KEY: u16 = 2;
        const DIRECTION: u16 = 3;
        const ORIGINAL: u8 = 0;
        self.expression("ct", |ct| {
            ct.u32(DESTINATION_REGISTER, register(word))
                .u32(KEY, key)
                .bytes(DIRECTION, &[ORIGINAL]);
        })
    }
}
