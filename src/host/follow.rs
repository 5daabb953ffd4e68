//! Keeps a [`Host`] current from rtnetlink's events.

use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use netlink_packet_route::route::RouteMessage;
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::AsyncSocket;
use rtnetlink::packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::{Handle, MulticastGroup};
use socket2::{Domain, SockFilter, SockRef, Socket, Type};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Host;
use super::inventory::Inventory;

const GROUPS: [MulticastGroup; 5] = [
    MulticastGroup::Link,
    MulticastGroup::Ipv4Ifaddr,
    MulticastGroup::Ipv6Ifaddr,
    MulticastGroup::Ipv4Route,
    MulticastGroup::Ipv6Route,
];
const EVENTS_PER_UPDATE: usize = 1024;
const DUMP_TRIES: usize = 8;
const REOPEN_PAUSE: Duration = Duration::from_millis(200);

/// Reads the host, then follows it on the current runtime.
pub async fn watch() -> anyhow::Result<watch::Receiver<Host>> {
    let mut follower = Follower::open()
        .await
        .context("cannot read the node's links and addresses")?;
    let (sender, receiver) = watch::channel(Host {
        ipv6: kernel_has_ipv6(),
        links: follower.inventory.links(),
    });
    tokio::spawn(async move {
        while !sender.is_closed() {
            if let Err(error) = follower.advance().await {
                tracing::info!("reading the node's links again: {error:#}");
                drop(follower);
                follower = Follower::reopen().await;
            }
            let links = follower.inventory.links();
            sender.send_if_modified(|host| {
                let differs = host.links != links;
                host.links = links;
                differs
            });
        }
    });
    Ok(receiver)
}

pub fn kernel_has_ipv6() -> bool {
    !Socket::new(Domain::IPV6, Type::DGRAM, None)
        .is_err_and(|error| error.raw_os_error() == Some(libc::EAFNOSUPPORT))
}

/// Of no use after an error. The events that wait in an overrun socket are older than those it
/// lost, and would undo a fresh dump, so the socket goes too.
struct Follower {
    events: BoxStream<'static, Vec<NetlinkPayload<RouteNetlinkMessage>>>,
    /// On a socket apart from the events, which cannot then crowd out a reply.
    requests: Handle,
    inventory: Inventory,
    _connections: JoinSet<()>,
}

impl Follower {
    /// Subscribes before it dumps, so that no change falls between the two.
    async fn open() -> anyhow::Result<Self> {
        let (mut listener, _, events) = rtnetlink::new_multicast_connection(&GROUPS)?;
        SockRef::from(listener.socket_mut().socket_ref())
            .attach_filter(&DEFAULT_AND_LOCAL_ROUTES_ONLY)?;
        let (mut requester, requests, _) = rtnetlink::new_connection()?;
        requester.set_forward_done(true);
        let mut connections = JoinSet::new();
        connections.spawn(listener);
        connections.spawn(requester);
        let mut follower = Self {
            events: events
                .map(|(event, _)| event.payload)
                .ready_chunks(EVENTS_PER_UPDATE)
                .boxed(),
            requests,
            inventory: Inventory::default(),
            _connections: connections,
        };
        let links = RouteNetlinkMessage::GetLink(Default::default());
        follower.dump(links).await?;
        let addresses = RouteNetlinkMessage::GetAddress(Default::default());
        follower.dump(addresses).await?;
        follower.dump_routes().await?;
        Ok(follower)
    }

    async fn reopen() -> Self {
        let mut pause = REOPEN_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            match Self::open().await {
                Ok(follower) => return follower,
                Err(error) => tracing::warn!("cannot read the node's links: {error:#}"),
            }
            pause = (pause * 2).min(Duration::from_secs(30));
        }
    }

    /// Waits for events, and applies all that have come.
    async fn advance(&mut self) -> anyhow::Result<()> {
        for event in self.events.next().await.context("the socket closed")? {
            match event {
                NetlinkPayload::InnerMessage(event) => self.inventory.handle_event(event),
                NetlinkPayload::Overrun(_) => bail!("events came faster than they were read"),
                _ => {}
            }
        }
        if self.inventory.take_stale_routes() {
            self.dump_routes().await?;
        }
        Ok(())
    }

    async fn dump_routes(&mut self) -> anyhow::Result<()> {
        // Asked for a family that it lacks, the kernel dumps all that it has. That does no harm.
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            self.dump(RouteNetlinkMessage::GetRoute(request)).await?;
        }
        Ok(())
    }

    /// A dump that a change interrupts may skip entries, so it is repeated. The tries add up:
    /// whatever went away meanwhile has an event waiting.
    async fn dump(&mut self, request: RouteNetlinkMessage) -> anyhow::Result<()> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
        for _ in 0..DUMP_TRIES {
            let mut interrupted = false;
            let mut replies = self.requests.request(request.clone())?;
            while let Some(reply) = replies.next().await {
                interrupted |= reply.header.flags & NLM_F_DUMP_INTR != 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(entry) => self.inventory.record(entry),
                    NetlinkPayload::Error(error) => return Err(error.to_io().into()),
                    _ => {}
                }
            }
            if !interrupted {
                break;
            }
        }
        Ok(())
    }
}

/// Drops the events of all other routes in the kernel, because a node that speaks BGP sees them
/// by the thousand. Classic BPF loads in network byte order, and netlink is in the host's.
const DEFAULT_AND_LOCAL_ROUTES_ONLY: [SockFilter; 9] = {
    const LOAD_HALF: u16 = (libc::BPF_LD | libc::BPF_H | libc::BPF_ABS) as u16;
    const LOAD_BYTE: u16 = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16;
    const IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
    const KEEP_BYTES: u16 = (libc::BPF_RET | libc::BPF_K) as u16;
    const MESSAGE_TYPE: u32 = 4;
    const PREFIX_LENGTH: u32 = 17;
    const ROUTE_TYPE: u32 = 23;
    [
        SockFilter::new(LOAD_HALF, 0, 0, MESSAGE_TYPE),
        SockFilter::new(IF_EQUAL, 1, 0, libc::RTM_NEWROUTE.to_be() as u32),
        SockFilter::new(IF_EQUAL, 0, 4, libc::RTM_DELROUTE.to_be() as u32),
        SockFilter::new(LOAD_BYTE, 0, 0, PREFIX_LENGTH),
        SockFilter::new(IF_EQUAL, 2, 0, 0),
        SockFilter::new(LOAD_BYTE, 0, 0, ROUTE_TYPE),
        SockFilter::new(IF_EQUAL, 0, 1, libc::RTN_LOCAL as u32),
        SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
        SockFilter::new(KEEP_BYTES, 0, 0, 0),
    ]
};
