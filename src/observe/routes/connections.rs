//! Counts a Service's open connections per backend, from the conntrack table.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;

use foldhash::HashSet;

use crate::model::{Family, FrontendKey, Protocol, Ranges};
use crate::netlink::conntrack::{Conntrack, Flow, Selection};
use crate::observe::lock;
use crate::observe::report::BackendConnections;
use crate::plan::Plan;

/// A dump walks the whole table, so requests take turns.
static DUMPING: Mutex<()> = Mutex::new(());

/// Lists every current backend, and every former one that still has a connection.
pub fn count(plan: &Plan, node_port_addresses: &Ranges) -> io::Result<Vec<BackendConnections>> {
    let _turn = lock(&DUMPING);
    let frontends: HashSet<FrontendKey> = plan.frontends.iter().map(|it| it.key).collect();
    let is_to_service = |flow: &Flow| {
        let dialled = FrontendKey::new(flow.dialled, flow.protocol);
        dialled
            .resolve(node_port_addresses, |key| frontends.get(&key))
            .is_some()
    };

    let mut backends = current_backends(plan);
    let mut conntrack = Conntrack::open()?;
    for family in Family::ALL {
        conntrack.for_each(family, Selection::Translated, |flow| {
            if flow.is_translated() && !flow.closed && is_to_service(&flow) {
                let former = BackendConnections::idle(flow.server, flow.protocol, false);
                backends
                    .entry((flow.server, flow.protocol))
                    .or_insert(former)
                    .open += 1;
            }
        })?;
    }
    Ok(backends.into_values().collect())
}

fn current_backends(plan: &Plan) -> BTreeMap<(SocketAddr, Protocol), BackendConnections> {
    let mut backends = BTreeMap::new();
    // A port's frontends share their lists, and each is read once.
    let mut read = HashSet::default();
    for frontend in &plan.frontends {
        let lists = [&frontend.backends]
            .into_iter()
            .chain(&frontend.local_backends);
        let protocol = frontend.key.protocol;
        for backend in lists
            .filter(|list| read.insert((list.as_ptr(), protocol)))
            .flat_map(|list| list.iter())
        {
            let address = SocketAddr::new(backend.address, backend.port);
            backends.insert(
                (address, protocol),
                BackendConnections::idle(address, protocol, true),
            );
        }
    }
    backends
}
