//! What a rule can read from a packet.

use ipnet::IpNet;

use crate::model::Family;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Source(Family),
    /// The source address, with the bits outside this range's mask cleared.
    SourcePrefix(IpNet),
    Destination(Family),
    /// The last four bytes of the destination address.
    DestinationTail(Family),
    Protocol,
    SourcePort,
    DestinationPort,
    /// The destination port, with the bits outside this mask cleared.
    DestinationPortBits(u16),
    /// The address that the client dialled, whatever the packet has been translated to.
    DialledAddress(Family),
    DialledPort,
    DialledPortBits(u16),
    /// A number below `modulus`, in host byte order.
    Random {
        modulus: u32,
    },
    /// `offset` plus each number below `modulus` in turn. With a modulus of 1 it is a constant,
    /// which `nft` allows in a key in no other way.
    Turn {
        modulus: u32,
        offset: u32,
    },
    /// `offset` plus the Jenkins hash of the fields, scaled to below `modulus`.
    Hash {
        of: &'static [Field],
        seed: u32,
        modulus: u32,
        offset: u32,
    },
    /// The byte at this offset of the IP header, whichever its version.
    HeaderByte(u8),
    TcpFlags,
    TcpSequence,
    TcpAcknowledgement,
    /// The sender's own, in that option. A segment without it fails to match.
    TcpTimestamp,
    /// As on the wire: a VLAN tag that the kernel has stripped is put back.
    EtherType,
    DestinationMac,
    /// The protocol in the fixed IP header, which in IPv6 may be an extension header.
    NextHeader(Family),
    Family,
    Mark,
    Priority,
    /// The priority, with the bits outside this mask cleared.
    PriorityBits(u32),
    InputIndex,
    InputName,
    InputType,
    ConnectionState,
    ConnectionStatus,
    ConnectionMark,
    ConnectionZone,
    SourceRouteType,
    DestinationRouteType,
}

impl Field {
    /// How many registers it takes in a key.
    pub(super) fn words(self) -> u32 {
        match self {
            Self::Source(Family::V6)
            | Self::SourcePrefix(IpNet::V6(_))
            | Self::Destination(Family::V6)
            | Self::DialledAddress(Family::V6)
            | Self::InputName => 4,
            _ => 1,
        }
    }
}

/// The number of one of the sixteen 32-bit registers, as the kernel itself spells it in a dump.
pub(super) fn register(word: u32) -> u32 {
    const FIRST_WIDE: u32 = 1;
    const FIRST_NARROW: u32 = 8;
    if word.is_multiple_of(4) {
        FIRST_WIDE + word / 4
    } else {
        FIRST_NARROW + word
    }
}

pub(super) fn words(fields: &[Field]) -> u32 {
    fields.iter().map(|field| field.words()).sum()
}
