//! Counts a Service's open connections by backend and by client, from the conntrack table.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;

use foldhash::HashSet;

use crate::flood::Handshake;
use crate::model::{Backend, Family, FrontendKey, Protocol, source_of};
use crate::netlink::conntrack::{Conntrack, Flow, Selection};
use crate::observe::clients::{ClientTally, TopClient};
use crate::observe::lock;
use crate::observe::report::BackendConnections;
use crate::plan::{NodeView, Plan};

/// A dump walks the whole table, so requests take turns.
static DUMPING: Mutex<()> = Mutex::new(());

/// Lists every current backend, and every former one that still has a connection.
pub fn count(plan: &Plan, node: &NodeView) -> io::Result<(Vec<BackendConnections>, ClientTally)> {
    let _turn = lock(&DUMPING);
    let frontends: HashSet<FrontendKey> = plan.frontends.iter().map(|it| it.key).collect();
    let frontend_of = |flow: &Flow| {
        let dialled = flow.dialled_key();
        dialled.resolve(&node.node_port_addresses, |key| frontends.get(&key))
    };

    let mut backends = current_backends(plan);
    let mut clients = ClientTally::default();
    let mut conntrack = Conntrack::open()?;
    for family in Family::ALL {
        conntrack.for_each(family, Selection::Translated, |flow| {
            if let Some(frontend) =
                frontend_of(&flow).filter(|_| flow.is_translated() && !flow.closed)
            {
                let mut server = flow.server;
                if frontend.span.is_block() {
                    server.set_port(Backend::SAME_PORT);
                }
                let former = BackendConnections::idle(server, flow.protocol, false);
                backends
                    .entry((server, flow.protocol))
                    .or_insert(former)
                    .open += 1;
                clients.add(client_of(&flow, node));
            }
        })?;
    }
    Ok((backends.into_values().collect(), clients))
}

/// A node's pods share a /64, so the cluster's own clients are told apart by address.
fn client_of(flow: &Flow, node: &NodeView) -> TopClient {
    let address = flow.client.ip();
    let in_cluster = node.sources.pods.contains(address) || node.sources.nodes.contains(address);
    TopClient {
        source: if in_cluster {
            address.into()
        } else {
            source_of(address)
        },
        connections: 1,
        unconfirmed: (!flow.answered || flow.handshake != Handshake::Done).into(),
        in_cluster,
    }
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
            let address = SocketAddr::from(*backend);
            backends.insert(
                (address, protocol),
                BackendConnections::idle(address, protocol, true),
            );
        }
    }
    backends
}
