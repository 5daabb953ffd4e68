//! The blocks of a Service's port ranges that this node serves, at each of its addresses.

use std::net::IpAddr;

use super::Cluster;
use super::claims::addresses;
use super::limits::{MOST_FRONTENDS, block_count};
use crate::model::{
    Family, FrontendKey, FrontendKind, ObjectId, PortKey, Problem, Reason, ServedRange, Service,
    ServicePort, annotation,
};

/// Policies' ports and other Services' ranges cut a range into more blocks than the Service's
/// footprint has counted. It may grow by this many at an address.
const MOST_FURTHER_BLOCKS: usize = 1024;
const MOST_LOSSES_NAMED: usize = 16;

pub struct WonBlock {
    pub key: FrontendKey,
    pub kind: FrontendKind,
    /// The port whose guard and limits it has.
    pub restricted_as: PortKey,
}

impl Cluster {
    pub(super) fn won_blocks(
        &self,
        (id, service): (&ObjectId, &Service),
        family: Family,
        problems: &mut Vec<Problem>,
    ) -> Vec<WonBlock> {
        let mut won = Vec::new();
        if service.port_ranges.is_empty() {
            return won;
        }
        let most_at_an_address = block_count(service) + MOST_FURTHER_BLOCKS;
        let mut losses = 0;
        let mut report = |reason, message: String, fix: &str| {
            losses += 1;
            if losses <= MOST_LOSSES_NAMED {
                let path = annotation::path(annotation::PORT_RANGES);
                problems.push(Problem::new(reason, path, message).with_fix(fix));
            }
        };
        for (address, kind) in addresses(service, family) {
            if self.is_a_nodes(address) {
                let message =
                    format!("{address} is a node's own address, so no range is served on it");
                let fix = "use an address that no node holds, or declare the ports in spec.ports";
                report(Reason::PortRangeNotServed, message, fix);
                continue;
            }
            let is_wanted =
                |range: &ServedRange| service.port_ranges.iter().any(|it| it.overlaps(range));
            let mut taken = Vec::new();
            for (winner, range) in self.range_claims.ahead_of(id, address) {
                if is_wanted(&range) {
                    let message = format!(
                        "{range} on {address} goes to Service {winner}, whose claim to it comes first"
                    );
                    report(
                        Reason::FrontendConflict,
                        message,
                        "give one of the two other ports",
                    );
                    taken.push(range);
                }
            }
            let room = most_at_an_address.min(MOST_FRONTENDS - won.len());
            let taken = ServedRange::merge(taken);
            let blocks = self.blocks_at(id, (address, kind), &taken).take(room + 1);
            let blocks = Vec::from_iter(blocks);
            if blocks.len() <= room {
                won.extend(blocks);
                continue;
            }
            let message = format!(
                "the ports of policies and of other Services cut its ranges on {address} into too \
                 many pieces, so none is served there"
            );
            report(Reason::PortRangeNotServed, message, "narrow the ranges");
        }
        won
    }

    /// `taken` is sorted, and none of it overlaps.
    fn blocks_at<'a>(
        &'a self,
        id: &ObjectId,
        (address, kind): (IpAddr, FrontendKind),
        taken: &'a [ServedRange],
    ) -> impl Iterator<Item = WonBlock> + use<'a> {
        self.firewall().blocks(id).iter().flat_map(move |block| {
            let ports = block.range();
            let start =
                taken.partition_point(|it| (it.protocol, it.last) < (ports.protocol, ports.first));
            let mut left = vec![ports];
            for other in taken[start..].iter().take_while(|it| it.overlaps(&ports)) {
                let rest = left.pop();
                left.extend(rest.into_iter().flat_map(|it| it.without(other)));
            }
            (left.into_iter().flat_map(ServicePort::blocks_of)).map(move |piece| WonBlock {
                key: piece.at(address),
                kind,
                restricted_as: block.key(),
            })
        })
    }
}
