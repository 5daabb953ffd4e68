//! Cuts a Service's port ranges into blocks, each of which is restricted alike throughout.

use std::collections::BTreeSet;

use crate::model::{PortRange, Protocol, ServedRange, ServicePort};

/// `apart` are the ports that some restriction treats otherwise than the rest.
pub fn cut(ranges: &[ServedRange], apart: impl Iterator<Item = PortRange>) -> Box<[ServicePort]> {
    if ranges.is_empty() {
        return Box::default();
    }
    let mut last_ports = BTreeSet::new();
    for range in apart {
        let protocols = Protocol::ALL.into_iter();
        for protocol in protocols.filter(|&it| range.protocol.is_none_or(|only| only == it)) {
            let ends = [range.first.saturating_sub(1), range.last];
            last_ports.extend(ends.map(|port| (protocol, port)));
        }
    }
    let mut blocks = Vec::new();
    for &(mut rest) in ranges {
        let within = (rest.protocol, rest.first)..(rest.protocol, rest.last);
        for &(_, last) in last_ports.range(within) {
            blocks.extend(ServicePort::blocks_of(ServedRange { last, ..rest }));
            rest.first = last + 1;
        }
        blocks.extend(ServicePort::blocks_of(rest));
    }
    blocks.into()
}
