//! Resets both ends of a TCP connection, with no capability but `CAP_NET_ADMIN`.
//!
//! A reset needs the connection's sequence number, which conntrack does not tell. So the node sends
//! each end a SYN in the other's name. That end replies with an ACK (RFC 5961, section 4), which
//! holds the number, and the node's own stack answers it with a reset, as for any stray ACK.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::dataplane::fast_path::FastFlows;
use crate::model::Protocol;
use crate::netlink::conntrack::{Conntrack, Flow};

/// How long an end has to reply. Until then, its port cannot be used for a new connection.
const ROUND_TRIP: Duration = Duration::from_millis(500);

pub struct Resets {
    conntrack: Conntrack,
    fast_flows: FastFlows,
    /// The source and destination of each SYN.
    sent: Vec<(SocketAddr, SocketAddr)>,
    last_sent: Instant,
}

impl Resets {
    pub fn open(fast_flows: FastFlows) -> io::Result<Self> {
        Ok(Self {
            conntrack: Conntrack::open()?,
            fast_flows,
            sent: Vec::new(),
            last_sent: Instant::now(),
        })
    }

    /// False if it had ended already. An end that no SYN reaches is reset when it next sends, since
    /// that packet goes to another backend.
    pub fn end(&mut self, flow: &Flow) -> io::Result<bool> {
        let was_open = self.conntrack.delete(flow)?;
        self.fast_flows.forget(flow);
        if was_open && flow.protocol == Protocol::Tcp && flow.assured && flow.zone.is_none() {
            for (end, as_from) in [(flow.client, flow.dialled), (flow.server, flow.seen_as)] {
                if let Err(error) = self.send_syn(end, as_from) {
                    tracing::debug!(%end, %error, "cannot reset one end of a connection");
                }
            }
        }
        Ok(was_open)
    }

    /// Source NAT gives the SYN its name, since a port below 1024 could not be bound.
    fn send_syn(&mut self, to: SocketAddr, as_from: SocketAddr) -> io::Result<()> {
        let domain = Domain::for_address(to);
        let router = Socket::new(domain, Type::DGRAM, None)?;
        router.connect(&to.into())?;
        let own = UdpSocket::from(router).local_addr()?.ip();
        let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
        socket.bind(&SocketAddr::new(own, 0).into())?;
        let from = socket
            .local_addr()?
            .as_socket()
            .ok_or(io::ErrorKind::InvalidData)?;
        self.conntrack.prepare(from, to, as_from)?;
        self.sent.push((from, to));
        self.last_sent = Instant::now();
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(()),
        }
    }

    /// Waits for the replies, and deletes the entries that the SYNs needed.
    pub fn tidy_up(mut self) -> io::Result<()> {
        if !self.sent.is_empty() {
            std::thread::sleep(ROUND_TRIP.saturating_sub(self.last_sent.elapsed()));
        }
        for (from, to) in self.sent {
            if let Some(flow) = self.conntrack.find(from, to)? {
                self.conntrack.delete(&flow)?;
            }
        }
        Ok(())
    }
}
