//! Notes a few of each backend's new TCP connections, so that the daemon can ask conntrack what
//! became of them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::base::{
    Declaration, Feature, Layout, MOST_METERS, SetName, backend_fields, parse_backend, per_family,
};
use crate::model::Family;
use crate::wire::address;
use crate::wire::nft::{Field, Limit, Rule, SetDump};

const LIFETIME: Duration = Duration::from_secs(1);
const BUCKET_LIFETIME: Duration = Duration::from_secs(2);
const FOR_A_BACKEND: Limit = per_second(10, 5);
/// A port range gives one pod thousands of backends.
const FOR_AN_ADDRESS: Limit = per_second(100, 50);
/// It bounds the daemon's work, however many Services are busy.
const FOR_A_FAMILY: Limit = per_second(1000, 200);
/// Those that have expired count until the kernel collects them, once a second.
const MOST_NOTED: u32 = 4096;

const fn per_second(rate: u32, burst: u32) -> Limit {
    Limit {
        rate,
        unit: Duration::from_secs(1),
        burst,
        over: false,
    }
}

/// A refused connection leaves no entry in conntrack, so the note itself names the backend. A key
/// has room for five fields, and the plan tells the backend's port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct NotedHandshake {
    pub client: SocketAddr,
    pub dialled: SocketAddr,
    pub server: IpAddr,
}

impl NotedHandshake {
    pub fn set(family: Family) -> SetName {
        per_family("handshakes", family)
    }

    /// Each with its age.
    pub fn all_in(dump: &SetDump) -> impl Iterator<Item = (Self, Duration)> {
        dump.elements().filter_map(|element| {
            let age = LIFETIME.saturating_sub(element.expires_in()?);
            Some((Self::parse(element.key())?, age))
        })
    }

    fn parse(key: &[u8]) -> Option<Self> {
        let end_length = key.len().checked_sub(8)? / 3 + 4;
        let (client, rest) = key.split_at_checked(end_length)?;
        let (dialled, server) = rest.split_at_checked(end_length)?;
        let end = |bytes| parse_backend(bytes).map(SocketAddr::from);
        Some(Self {
            client: end(client)?,
            dialled: end(dialled)?,
            server: address(server)?,
        })
    }
}

fn backend_buckets(family: Family) -> SetName {
    per_family("backend-samples", family)
}

fn address_buckets(family: Family) -> SetName {
    per_family("address-samples", family)
}

pub fn declarations() -> Vec<Declaration> {
    let of_family = |family| {
        let (source, destination) = (Field::Source(family), Field::Destination(family));
        let note = [
            source,
            Field::SourcePort,
            destination,
            Field::DestinationPort,
            destination,
        ];
        [
            Declaration::dynamic(NotedHandshake::set(family), &note, MOST_NOTED, &[]),
            Declaration::dynamic(
                backend_buckets(family),
                backend_fields(family),
                MOST_METERS,
                &[],
            ),
            Declaration::dynamic(address_buckets(family), &[destination], MOST_METERS, &[]),
        ]
    };
    Family::ALL.into_iter().flat_map(of_family).collect()
}

impl Layout<'_> {
    /// For a first packet that has been translated. One that a NetworkPolicy of this node has
    /// dropped does not come so far.
    pub fn note_handshakes(&self) -> Vec<Rule> {
        let families = self.options.families();
        let families = families.filter(|_| self.options.has(Feature::Limit));
        Vec::from_iter(families.map(|family| {
            let server = Field::Destination(family);
            let note = [
                Field::Source(family),
                Field::SourcePort,
                Field::DialledAddress(family),
                Field::DialledPort,
                server,
            ];
            (Rule::new().family(family).bare_syn())
                .metered(
                    backend_fields(family),
                    &backend_buckets(family),
                    BUCKET_LIFETIME,
                    FOR_A_BACKEND,
                )
                .metered(
                    &[server],
                    &address_buckets(family),
                    BUCKET_LIFETIME,
                    FOR_AN_ADDRESS,
                )
                .limited(FOR_A_FAMILY)
                .note_in(&note, &NotedHandshake::set(family), LIFETIME)
        }))
    }
}
