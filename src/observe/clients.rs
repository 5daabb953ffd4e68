//! Who holds a Service's connections, on one node or on many.

use std::cmp::Reverse;

use foldhash::HashMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// How many a report shows.
pub const MOST_TOP_CLIENTS: usize = 20;
/// A flood can have a source for each of its flows.
const MOST_TALLIED: usize = 1 << 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopClient {
    pub source: IpNet,
    pub connections: u64,
    /// Those of them whose source may be forged: the handshake is not over, or nothing has replied.
    pub unconfirmed: u64,
    /// It has the address of a pod or a node.
    pub in_cluster: bool,
}

/// Past [`MOST_TALLIED`] sources it forgets the smaller half, so a count may then be a little low.
#[derive(Default)]
pub struct ClientTally(HashMap<IpNet, TopClient>);

impl ClientTally {
    pub fn add(&mut self, more: TopClient) {
        if self.0.len() >= MOST_TALLIED {
            let kept = self.take_top(MOST_TALLIED / 2);
            self.0.extend(kept.into_iter().map(|it| (it.source, it)));
        }
        let add_to = |known: &mut TopClient| {
            known.connections = known.connections.saturating_add(more.connections);
            known.unconfirmed = known.unconfirmed.saturating_add(more.unconfirmed);
        };
        self.0.entry(more.source).and_modify(add_to).or_insert(more);
    }

    /// The busiest first.
    pub fn take_top(&mut self, count: usize) -> Vec<TopClient> {
        let mut clients = Vec::from_iter(self.0.drain().map(|(_, client)| client));
        clients.sort_unstable_by_key(|it| (Reverse(it.connections), it.source));
        clients.truncate(count);
        clients
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use super::*;

    #[test]
    fn a_heavy_client_is_named_among_more_sources_than_are_tallied() {
        let client = |number| TopClient {
            source: IpAddr::from(Ipv4Addr::from_bits(number)).into(),
            connections: 1,
            unconfirmed: 0,
            in_cluster: false,
        };
        let mut tally = ClientTally::default();
        for number in 0..200_000 {
            tally.add(client(if number % 1000 == 0 { u32::MAX } else { number }));
            assert!(tally.0.len() <= MOST_TALLIED);
        }
        let top = tally.take_top(2);
        assert_eq!(
            (top[0].source, top[0].connections),
            (client(u32::MAX).source, 200)
        );
        assert_eq!(top[1].connections, 1);
    }
}
