//! The demo's last scenes: floods against a Service that is open to all.

use std::net::{IpAddr, Ipv4Addr};

use etherparse::PacketBuilder;
use serde::Serialize;
use socket2::Socket;

use super::network::Peer;
use super::{DEADLINE, FRONTEND, FRONTEND_IP, wait_for};
use crate::netlink::conntrack::{Conntrack, Selection};

pub const RATE_LIMIT: u32 = 20;
const GREEDY: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);
const HONEST_CLIENTS: u32 = 200;
const SYNS_PER_CLIENT: u32 = 100;
/// The forged sources follow this address, and none is used twice.
const FIRST_FORGED: Ipv4Addr = Ipv4Addr::new(100, 65, 0, 0);
/// Well past the threshold for cookies, and a small part of any conntrack table.
const OPENING_BURST: u32 = 2000;

/// What one source achieved against a rate limit.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Greed {
    pub rate_limit: u32,
    pub syns: u32,
    pub let_in: u32,
    /// Another client connected right after.
    pub other_is_answered: bool,
}

impl Greed {
    pub fn play(outside: &Peer) -> anyhow::Result<Self> {
        const SYNS: u16 = 500;
        let socket = outside.raw_socket()?;
        for port in 1..=SYNS {
            send_syn(&socket, GREEDY, port)?;
        }
        Ok(Self {
            rate_limit: RATE_LIMIT,
            syns: SYNS.into(),
            let_in: entries_from(GREEDY)?,
            other_is_answered: outside.dial(FRONTEND, DEADLINE)?.is_some(),
        })
    }

    pub fn fault(&self) -> Option<String> {
        (!(2 * RATE_LIMIT..self.syns / 2).contains(&self.let_in) || !self.other_is_answered)
            .then(|| "the rate limit did not hold, or kept another client out".into())
    }
}

/// What forged SYNs achieved once the daemon had noticed it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Flood {
    pub forged_syns: u32,
    pub entries_left: u32,
    pub honest_clients: u32,
    pub answered: u32,
}

impl Flood {
    /// `has_cookies` asks the daemon whether it answers with them.
    pub fn play(
        outside: &Peer,
        mut has_cookies: impl FnMut() -> anyhow::Result<bool>,
    ) -> anyhow::Result<Self> {
        let mut forger = Forger {
            socket: outside.raw_socket()?,
            next: FIRST_FORGED,
        };
        forger.send(OPENING_BURST)?;
        wait_for("SYN cookies", || {
            if !has_cookies()? {
                return Ok(None);
            }
            let first = forger.send(1)?;
            Ok((entries_from(first)? == 0).then_some(()))
        })?;

        let (first, mut answered) = (forger.next, 0);
        for _ in 0..HONEST_CLIENTS {
            forger.send(SYNS_PER_CLIENT)?;
            answered += u32::from(outside.dial(FRONTEND, DEADLINE)?.is_some());
        }
        Ok(Self {
            forged_syns: HONEST_CLIENTS * SYNS_PER_CLIENT,
            entries_left: entries_from(first)?,
            honest_clients: HONEST_CLIENTS,
            answered,
        })
    }

    pub fn fault(&self) -> Option<String> {
        (self.entries_left > 0 || self.answered < self.honest_clients)
            .then(|| "the flood left conntrack entries, or kept honest clients out".into())
    }
}

struct Forger {
    socket: Socket,
    next: Ipv4Addr,
}

impl Forger {
    /// Gives the source of the first.
    fn send(&mut self, syns: u32) -> anyhow::Result<Ipv4Addr> {
        let first = self.next;
        for _ in 0..syns {
            send_syn(&self.socket, self.next, 40_000)?;
            self.next = Ipv4Addr::from_bits(self.next.to_bits() + 1);
        }
        Ok(first)
    }
}

fn send_syn(socket: &Socket, source: Ipv4Addr, port: u16) -> anyhow::Result<()> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(source.octets(), FRONTEND_IP.octets(), 64)
        .tcp(port, FRONTEND.port(), 1, u16::MAX)
        .syn()
        .write(&mut packet, &[])?;
    socket.send_to(&packet, &FRONTEND.into())?;
    Ok(())
}

/// The node's entries for this forged source and those after it.
fn entries_from(first: Ipv4Addr) -> anyhow::Result<u32> {
    let forged = IpAddr::V4(first)..IpAddr::V4(Ipv4Addr::new(100, 128, 0, 0));
    let mut entries = 0;
    Conntrack::open()?.walk(None, Selection::All, |flow| {
        entries += u32::from(flow.is_some_and(|it| forged.contains(&it.client.ip())));
        true
    })?;
    Ok(entries)
}
