//! Lists, finds, makes and deletes conntrack entries. Attribute numbers are those of
//! `linux/netfilter/nfnetlink_conntrack.h`.

mod upkeep;

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::nft::TableFamily;
use super::{Attributes, Header, Socket, Writer, address};
use crate::flood::{Fill, Handshake};
use crate::model::{Family, FrontendKey, Protocol};
use crate::wire::Message;
pub use upkeep::{Entry, Window};

const NEW: u16 = 0;
const GET: u16 = 1;
const DELETE: u16 = 2;
const GET_STATISTICS: u16 = 5;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const TIMEOUT: u16 = 7;
const ID: u16 = 12;
const ZONE: u16 = 18;
const SYN_PROXY: u16 = 24;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_TRANSPORT: u16 = 2;
const TUPLE_ZONE: u16 = 3;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const FILTER_ORIGINAL: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;
const CONFIRMED: u32 = 1 << 3;
const DESTINATION_NAT: u32 = 1 << 5;
const RENUMBERED: u32 = 1 << 6;
const TCP: u16 = 1;
const STATE: u16 = 1;

/// One TCP, UDP or SCTP entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Flow {
    pub protocol: Protocol,
    pub client: SocketAddr,
    /// What the client sent to.
    pub dialled: SocketAddr,
    /// Where its packets go, after any DNAT.
    pub server: SocketAddr,
    /// The client as the server sees it, after any SNAT.
    pub seen_as: SocketAddr,
    pub answered: bool,
    /// The client has replied to the answer, which a forged one cannot.
    pub assured: bool,
    /// The connection has ended, and the entry only waits for stray packets.
    pub closed: bool,
    pub handshake: Handshake,
    /// The server's, if both ends scale their windows.
    pub window_scale: Option<u8>,
    pub began_with_cookie: bool,
    /// That of the client's packets, unless it is the default one.
    pub zone: Option<[u8; 2]>,
    /// Replies alone are in a zone other than the default one.
    pub has_reply_zone: bool,
    /// Tells it from a later entry with the same tuple.
    pub id: u32,
}

impl Flow {
    pub fn is_translated(&self) -> bool {
        self.server != self.dialled
    }

    fn parse(entry: Attributes) -> Option<Self> {
        let original = entry.nested(ORIGINAL)?;
        let (protocol, client, dialled) = parse_tuple(original)?;
        let reply = entry.nested(REPLY)?;
        let (_, server, seen_as) = parse_tuple(reply)?;
        let zone = entry.bytes(ZONE).or(original.bytes(TUPLE_ZONE));
        let answered = entry.u32(STATUS)? & SEEN_REPLY != 0;
        let protocol_info = entry.nested(PROTOCOL_INFO);
        let tcp = protocol_info.and_then(|it| it.nested(TCP));
        Some(Self {
            protocol,
            client,
            dialled,
            server,
            seen_as,
            answered,
            assured: entry.u32(STATUS)? & ASSURED != 0,
            closed: protocol_info.is_some_and(is_closed),
            handshake: tcp.map_or(Handshake::Done, |tcp| handshake(tcp, answered)),
            window_scale: tcp.and_then(window_scale),
            began_with_cookie: entry.bytes(SYN_PROXY).is_some(),
            zone: zone.and_then(|zone| zone.try_into().ok()),
            has_reply_zone: reply.bytes(TUPLE_ZONE).is_some(),
            id: entry.u32(ID)?,
        })
    }

    pub fn dialled_key(&self) -> FrontendKey {
        FrontendKey::new(self.dialled, self.protocol)
    }

    fn write_identity(&self, entry: &mut Writer) {
        write_tuple(entry, ORIGINAL, self.protocol, self.client, self.dialled);
        entry.u32(ID, self.id);
        if let Some(zone) = self.zone {
            entry.bytes(ZONE, &zone);
        }
    }
}

fn write_tuple(
    entry: &mut Writer,
    kind: u16,
    protocol: Protocol,
    from: SocketAddr,
    to: SocketAddr,
) {
    entry.nest(kind, |tuple| {
        tuple.nest(TUPLE_ADDRESSES, |it| {
            for (end, offset) in [(from, 0), (to, 1)] {
                match end.ip() {
                    IpAddr::V4(ip) => it.bytes(1 + offset, &ip.octets()),
                    IpAddr::V6(ip) => it.bytes(3 + offset, &ip.octets()),
                };
            }
        });
        tuple.nest(TUPLE_TRANSPORT, |it| {
            it.bytes(PROTOCOL, &[protocol.number()])
                .bytes(SOURCE_PORT, &from.port().to_be_bytes())
                .bytes(DESTINATION_PORT, &to.port().to_be_bytes());
        });
    });
}

/// The states are those of `nf_conntrack_tcp.h` and `nf_conntrack_sctp.h`.
fn is_closed(protocol_info: Attributes) -> bool {
    const SCTP: u16 = 3;
    const TCP_TIME_WAIT: u8 = 7;
    const TCP_CLOSE: u8 = 8;
    const SCTP_CLOSED: u8 = 1;
    const SCTP_SHUTDOWN_ACK_SENT: u8 = 7;
    let state = |protocol| protocol_info.nested(protocol)?.bytes(STATE);
    matches!(state(TCP), Some([TCP_TIME_WAIT | TCP_CLOSE]))
        || matches!(state(SCTP), Some([SCTP_CLOSED | SCTP_SHUTDOWN_ACK_SENT]))
}

/// A flow that began with a bare ACK is called established at once, though nobody has answered.
fn handshake(tcp: Attributes, answered: bool) -> Handshake {
    const SYN_RECEIVED: u8 = 2;
    match (answered, tcp.bytes(STATE)) {
        (false, _) => Handshake::AwaitsServer,
        (true, Some([SYN_RECEIVED])) => Handshake::AwaitsClient,
        (true, _) => Handshake::Done,
    }
}

fn window_scale(tcp: Attributes) -> Option<u8> {
    const SERVERS_SCALE: u16 = 3;
    const SERVERS_FLAGS: u16 = 5;
    const SCALES: u8 = 1;
    let scale = *tcp.bytes(SERVERS_SCALE)?.first()?;
    (tcp.bytes(SERVERS_FLAGS)?.first()? & SCALES != 0).then_some(scale)
}

/// The protocol, source and destination.
fn parse_tuple(tuple: Attributes) -> Option<(Protocol, SocketAddr, SocketAddr)> {
    let transport = tuple.nested(TUPLE_TRANSPORT)?;
    let addresses = tuple.nested(TUPLE_ADDRESSES)?;
    // The addresses are numbered: IPv4 source, IPv4 destination, and then the same for IPv6.
    let end = |v4: u16, port: u16| {
        let ip = address(addresses.bytes(v4).or(addresses.bytes(v4 + 2))?)?;
        let port = u16::from_be_bytes(transport.bytes(port)?.try_into().ok()?);
        Some(SocketAddr::new(ip, port))
    };
    let protocol = Protocol::from_number(*transport.bytes(PROTOCOL)?.first()?)?;
    Some((protocol, end(1, SOURCE_PORT)?, end(2, DESTINATION_PORT)?))
}

/// What the kernel is asked to send. It is a saving and no promise: before Linux 5.15 the
/// status is not filtered on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Selection {
    All,
    Udp,
    Unanswered,
    Unassured,
    Translated,
    /// Their sequence numbers are adjusted, as those are that began with a cookie.
    Renumbered,
    /// The walk still removes the entries that have expired.
    Nothing,
}

pub struct Conntrack {
    socket: Socket,
}

impl Conntrack {
    /// Also has the kernel load conntrack's modules, and with them its sysctls.
    pub fn open() -> io::Result<Self> {
        let mut conntrack = Self {
            socket: Socket::open()?,
        };
        conntrack.fill()?;
        Ok(conntrack)
    }

    pub fn fill(&mut self) -> io::Result<Fill> {
        const ENTRIES: u16 = 1;
        const LIMIT: u16 = 2;
        let mut fill = Fill::default();
        let read = |reply: Message| {
            fill.entries = reply.attributes.u32(ENTRIES).unwrap_or(0);
            fill.limit = reply.attributes.u32(LIMIT).unwrap_or(0);
        };
        let statistics = header(GET_STATISTICS, libc::NLM_F_ACK, None);
        self.socket.request(statistics, |_| {}, read)?;
        Ok(fill)
    }

    /// Streams the table, a datagram at a time.
    pub fn for_each(
        &mut self,
        family: Family,
        selection: Selection,
        mut each: impl FnMut(Flow),
    ) -> io::Result<()> {
        self.for_each_while(family, selection, |flow| {
            each(flow);
            true
        })
    }

    /// The same, for as long as `each` wants more. After it has declined, this is of no use.
    pub fn for_each_while(
        &mut self,
        family: Family,
        selection: Selection,
        mut each: impl FnMut(Flow) -> bool,
    ) -> io::Result<()> {
        self.walk(Some(family), selection, |flow| flow.is_none_or(&mut each))
    }

    /// The same in one family or in both, with `None` for each entry that has no ports.
    pub fn walk(
        &mut self,
        family: Option<Family>,
        selection: Selection,
        mut each: impl FnMut(Option<Flow>) -> bool,
    ) -> io::Result<()> {
        self.dump(family, selection, |entry| each(Flow::parse(entry)))
    }

    fn dump(
        &mut self,
        family: Option<Family>,
        selection: Selection,
        mut each: impl FnMut(Attributes) -> bool,
    ) -> io::Result<()> {
        let by_status = |request: &mut Writer, mask, status| {
            request.u32(STATUS, status).u32(STATUS_MASK, mask);
        };
        let narrow = |request: &mut Writer| match selection {
            Selection::All => {}
            Selection::Udp => {
                request.nest(ORIGINAL, |tuple| {
                    tuple.nest(TUPLE_TRANSPORT, |it| {
                        it.bytes(PROTOCOL, &[Protocol::Udp.number()]);
                    });
                });
                // Unlike the rest of netfilter's integers, this one is in the host's order.
                request.nest(FILTER, |it| {
                    it.bytes(FILTER_ORIGINAL, &FILTER_BY_PROTOCOL.to_ne_bytes());
                });
            }
            Selection::Unanswered => by_status(request, SEEN_REPLY, 0),
            Selection::Unassured => by_status(request, ASSURED, 0),
            Selection::Translated => by_status(request, DESTINATION_NAT, DESTINATION_NAT),
            Selection::Renumbered => by_status(request, RENUMBERED, RENUMBERED),
            Selection::Nothing => by_status(request, CONFIRMED, 0),
        };
        let dump = header(GET, libc::NLM_F_DUMP, family);
        (self.socket).request_while(dump, narrow, |entry| each(entry.attributes))
    }

    /// The TCP entry of the default zone whose packets, in either direction, go this way.
    pub fn find(&mut self, from: SocketAddr, to: SocketAddr) -> io::Result<Option<Flow>> {
        Ok(self.examine(Protocol::Tcp, from, to)?.map(|it| it.flow))
    }

    /// Makes the entry of a TCP connection that is yet to be opened, and whose source is to be
    /// translated to `seen_as`. No NAT rule is then asked about it.
    pub fn prepare(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
        seen_as: SocketAddr,
    ) -> io::Result<()> {
        const SOURCE_NAT: u16 = 6;
        const NAT_PORTS: u16 = 3;
        const SECONDS: u32 = 5;
        let flags = libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_EXCL;
        let entry = |entry: &mut Writer| {
            write_tuple(entry, ORIGINAL, Protocol::Tcp, from, to);
            write_tuple(entry, REPLY, Protocol::Tcp, to, from);
            entry.u32(TIMEOUT, SECONDS).nest(SOURCE_NAT, |nat| {
                // Each range is given by its lowest value alone.
                match seen_as.ip() {
                    IpAddr::V4(ip) => nat.bytes(1, &ip.octets()),
                    IpAddr::V6(ip) => nat.bytes(4, &ip.octets()),
                };
                nat.nest(NAT_PORTS, |it| {
                    _ = it.bytes(1, &seen_as.port().to_be_bytes())
                });
            });
        };
        (self.socket).request(header(NEW, flags, Some(Family::of(to.ip()))), entry, |_| {})
    }

    /// False when the entry had gone already. A request without a tuple would empty the whole
    /// table, so this is the only way to delete.
    pub fn delete(&mut self, flow: &Flow) -> io::Result<bool> {
        let delete = header(DELETE, libc::NLM_F_ACK, Some(Family::of(flow.client.ip())));
        let identity = |entry: &mut Writer| flow.write_identity(entry);
        match self.socket.request(delete, identity, |_| {}) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

fn header(operation: u16, flags: i32, family: Option<Family>) -> Header {
    Header {
        kind: (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | operation,
        flags: flags as u16,
        family: family.map_or(0, |family| TableFamily::from(family) as u8),
        resource: 0,
    }
}
