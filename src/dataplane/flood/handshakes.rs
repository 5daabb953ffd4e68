//! Removes the handshakes that a flood left unanswered before cookies began.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use foldhash::HashSet;

use crate::flood::Handshake;
use crate::model::{FrontendKey, Ranges};
use crate::netlink::conntrack::{Conntrack, Flow, Selection};

/// An honest handshake is over by then, or its client has sent a new SYN.
const TIME_TO_FINISH: Duration = Duration::from_secs(2);

/// A handle on the thread, which ends when this is dropped.
pub struct HandshakeSweeper(mpsc::Sender<(Vec<FrontendKey>, Ranges)>);

impl HandshakeSweeper {
    pub fn start() -> io::Result<Self> {
        let (sender, orders) = mpsc::channel::<(Vec<FrontendKey>, Ranges)>();
        let run = move || {
            while let Ok((frontends, node_port_addresses)) = orders.recv() {
                let more = orders.try_iter().flat_map(|(frontends, _)| frontends);
                let frontends = HashSet::from_iter(frontends.into_iter().chain(more));
                if let Err(error) = sweep(&frontends, &node_port_addresses) {
                    tracing::warn!(%error, "cannot remove a flood's handshakes; they will expire");
                }
            }
        };
        let thread = std::thread::Builder::new().name("handshakes".into());
        thread.spawn(run)?;
        Ok(Self(sender))
    }

    pub fn cookies_began(&self, frontends: Vec<FrontendKey>, node_port_addresses: Ranges) {
        _ = self.0.send((frontends, node_port_addresses));
    }
}

fn sweep(frontends: &HashSet<FrontendKey>, node_port_addresses: &Ranges) -> io::Result<()> {
    let is_unanswered = |flow: &Flow| {
        let dialled = flow.dialled_key();
        flow.handshake != Handshake::Done
            && !flow.began_with_cookie
            && (dialled.resolve(node_port_addresses, |key| frontends.get(&key))).is_some()
    };
    let (mut reader, mut deleter) = (Conntrack::open()?, Conntrack::open()?);
    // The rules that take cookies may come a round after the frontends' flags.
    std::thread::sleep(TIME_TO_FINISH / 4);
    let mut suspects = HashSet::default();
    reader.walk(None, Selection::Unassured, |flow| {
        suspects.extend(flow.filter(is_unanswered).map(|flow| flow.id));
        true
    })?;
    std::thread::sleep(TIME_TO_FINISH);
    let mut outcome = Ok(false);
    reader.walk(None, Selection::Unassured, |flow| {
        if let Some(flow) = flow.filter(|it| is_unanswered(it) && suspects.contains(&it.id)) {
            outcome = deleter.delete(&flow);
        }
        outcome.is_ok()
    })?;
    outcome.map(drop)
}
