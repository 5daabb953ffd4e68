//! What steers a forwarded packet beside its addresses and ports, and news of any change to its way.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_sys::protocols::{NETLINK_ROUTE, NETLINK_XFRM};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Attributes, Header, Message, Socket};

fn dump_of(kind: u16) -> Header {
    Header {
        kind,
        flags: libc::NLM_F_DUMP as u16,
        ..Header::default()
    }
}

/// Whether any message of the dump passes the test. A kernel without the feature has none.
fn has_any(protocol: isize, kind: u16, test: impl Fn(Message) -> bool) -> io::Result<bool> {
    let mut is_found = false;
    let outcome = Socket::open_on(protocol).and_then(|mut socket| {
        socket.request_while(
            dump_of(kind),
            |_| {},
            |message| {
                is_found = test(message);
                !is_found
            },
        )
    });
    match outcome.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP)) => Ok(false),
        _ => outcome.map(|()| is_found),
    }
}

pub fn has_ipsec_policy() -> io::Result<bool> {
    const GET_POLICY: u16 = 0x15;
    has_any(NETLINK_XFRM, GET_POLICY, |_| true)
}

/// Whether an `ip rule` tests a packet's mark or its tunnel's id. Numbers are those of
/// `linux/fib_rules.h`.
pub fn has_rule_by_mark() -> io::Result<bool> {
    const REST_OF_HEADER: usize = 8;
    const MARK: u16 = 10;
    const TUNNEL_ID: u16 = 12;
    const MARK_MASK: u16 = 16;
    has_any(NETLINK_ROUTE, libc::RTM_GETRULE, |rule| {
        let mut attributes = Attributes(rule.attributes.0.get(REST_OF_HEADER..).unwrap_or(&[]));
        attributes.any(|(kind, _)| [MARK, MARK_MASK, TUNNEL_ID].contains(&kind))
    })
}

/// Hears of changes to links, addresses, routes, rules, neighbours, qdiscs and filters.
pub struct RoutingNews(Socket);

impl RoutingNews {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::open_on(NETLINK_ROUTE)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV6_NETCONF,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_NEXTHOP,
        ] {
            socket.join(group)?;
        }
        Ok(Self(socket))
    }

    pub fn comes_within(&self, time: Duration) -> bool {
        let readable = PollFd::new(self.0.as_fd(), PollFlags::POLLIN);
        let timeout = PollTimeout::try_from(time).unwrap_or(PollTimeout::MAX);
        poll(&mut [readable], timeout).is_ok_and(|ready| ready > 0)
    }

    /// Waits for some. Events that were lost may have been of any kind.
    pub fn wait(&mut self) -> News {
        let of_routes = [libc::RTM_NEWROUTE, libc::RTM_DELROUTE];
        let of_neighbours = [libc::RTM_NEWNEIGH, libc::RTM_DELNEIGH];
        let is_of_hops =
            |it: Message| of_routes.contains(&it.kind) || of_neighbours.contains(&it.kind);
        match self.0.receive().is_ok_and(|mut all| all.all(is_of_hops)) {
            true => News::OfRoutesOrNeighbours,
            false => News::Other,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum News {
    OfRoutesOrNeighbours,
    Other,
}
