//! Opens a TCP connection from the node, to see whether it is answered.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::model::Family;
use crate::netlink::route::Routes;
use crate::steering::{Probe, ProbeResult, ProbeTarget, Reply};

/// A quarter of them are kept from extra probes, so that one Service cannot take them all.
pub struct Sockets {
    free: Semaphore,
    kept: usize,
}

impl Sockets {
    pub fn new(count: usize) -> Self {
        Self {
            free: Semaphore::new(count),
            kept: count / 4,
        }
    }

    fn take(&self, is_extra: bool) -> Option<SemaphorePermit<'_>> {
        let permit = self.free.try_acquire().ok()?;
        (!is_extra || self.free.available_permits() >= self.kept).then_some(permit)
    }
}

pub async fn send(probe: Probe, sockets: &Sockets) -> ProbeResult {
    let began = Instant::now();
    let reply = match (sockets.take(probe.is_extra), address_of(probe.target)) {
        (Some(_permit), Some(address)) => {
            match tokio::time::timeout(probe.patience, TcpStream::connect(address)).await {
                Ok(Ok(_)) => Reply::Connected,
                Ok(Err(error)) => reply_of(error.kind()),
                Err(_) => Reply::Silence,
            }
        }
        _ => Reply::NotSent,
    };
    ProbeResult {
        number: probe.number,
        reply,
        took: began.elapsed(),
    }
}

fn reply_of(error: ErrorKind) -> Reply {
    match error {
        ErrorKind::ConnectionRefused => Reply::Refused,
        // The backend accepted it, and hung up at once.
        ErrorKind::ConnectionReset => Reply::Connected,
        ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable | ErrorKind::TimedOut => {
            Reply::Silence
        }
        _ => Reply::NotSent,
    }
}

fn address_of(target: ProbeTarget) -> Option<SocketAddr> {
    match target {
        ProbeTarget::Address(address) => Some(address),
        ProbeTarget::Gateway(family, port) => {
            // No network routes these, so they take the default route. Nothing is sent to them.
            let nowhere: IpAddr = match family {
                Family::V4 => Ipv4Addr::new(203, 0, 113, 0).into(),
                Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0).into(),
            };
            Routes::open().ok()?.gateway_to(nowhere, port).ok()?
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extra_probes_leave_sockets_for_other_services() {
        let sockets = Sockets::new(256);
        let take_all = |is_extra| Vec::from_iter((0..1000).filter_map(|_| sockets.take(is_extra)));
        let extra = take_all(true);
        assert_eq!((extra.len(), take_all(false).len()), (192, 64));
    }
}
