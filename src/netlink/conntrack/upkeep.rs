//! Reads and mends the entries whose packets conntrack does not all see.

use std::io;
use std::net::SocketAddr;

use super::{
    Attributes, Conntrack, Flow, GET, NEW, ORIGINAL, PROTOCOL_INFO, RENUMBERED, STATE, STATUS,
    Selection, TCP, TIMEOUT, Writer, header, write_tuple,
};
use crate::model::{Family, Protocol};

/// The attributes that hold each direction's flags, and the flags of `nf_conntrack_tcp.h`.
const TCP_FLAGS: [u16; 2] = [4, 5];
const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
const HIGHEST_ACK_SET: u8 = 0x20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub flow: Flow,
    pub seconds_left: u32,
    /// That of a TCP connection that is open in both directions.
    pub window: Option<Window>,
    /// Conntrack counts its bytes, renumbers it or reads it with a helper, or a flowtable has it.
    pub needs_every_packet: bool,
}

/// What conntrack believes of a connection's sequence numbers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Window {
    /// It translates a segment that is out of the window too.
    pub is_liberal: bool,
    /// It waits for an ACK, and has cut the entry's timeout to a few minutes meanwhile.
    pub awaits_ack: bool,
    /// It refuses a reset that lies before the last ACK that it saw, even if it is liberal.
    pub judges_resets: bool,
}

impl Entry {
    fn parse(entry: Attributes) -> Option<Self> {
        const HELPER: u16 = 5;
        const COUNTERS: u16 = 9;
        const OFFLOADED: u32 = 1 << 14;
        let tcp = entry.nested(PROTOCOL_INFO).and_then(|it| it.nested(TCP));
        Some(Self {
            flow: Flow::parse(entry)?,
            seconds_left: entry.u32(TIMEOUT).unwrap_or(0),
            window: tcp.and_then(Window::parse),
            needs_every_packet: entry.u32(STATUS)? & (RENUMBERED | OFFLOADED) != 0
                || entry.bytes(HELPER).is_some()
                || entry.bytes(COUNTERS).is_some(),
        })
    }
}

impl Window {
    fn parse(tcp: Attributes) -> Option<Self> {
        const ESTABLISHED: u8 = 3;
        let [forth, back] = TCP_FLAGS.map(|it| tcp.bytes(it)?.first().copied());
        let (both, either) = (forth? & back?, forth? | back?);
        (tcp.bytes(STATE)? == [ESTABLISHED]).then_some(Self {
            is_liberal: both & BE_LIBERAL != 0,
            awaits_ack: either & DATA_UNACKNOWLEDGED != 0,
            judges_resets: either & HIGHEST_ACK_SET != 0,
        })
    }
}

impl Conntrack {
    /// The entry of the default zone whose packets, in either direction, go this way.
    pub fn examine(
        &mut self,
        protocol: Protocol,
        from: SocketAddr,
        to: SocketAddr,
    ) -> io::Result<Option<Entry>> {
        let get = header(GET, libc::NLM_F_ACK, Some(Family::of(from.ip())));
        let tuple = |entry: &mut Writer| write_tuple(entry, ORIGINAL, protocol, from, to);
        let mut found = None;
        match (self.socket).request(get, tuple, |entry| found = Entry::parse(entry.attributes)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(found),
        }
    }

    /// The entry that now has the flow's tuple, which may be a later one.
    pub fn examine_again(&mut self, flow: &Flow) -> io::Result<Option<Entry>> {
        self.examine(flow.protocol, flow.client, flow.dialled)
    }

    pub fn for_each_translated(&mut self, mut each: impl FnMut(Entry)) -> io::Result<()> {
        self.dump(None, Selection::Translated, |entry| {
            Entry::parse(entry).map(&mut each);
            true
        })
    }

    /// Makes a TCP entry liberal, and has it forget what it has seen of ACKs.
    pub fn relax_window(&mut self, flow: &Flow) -> io::Result<()> {
        let mask = BE_LIBERAL | DATA_UNACKNOWLEDGED | HIGHEST_ACK_SET;
        self.change(flow, |entry| {
            entry.nest(PROTOCOL_INFO, |info| {
                info.nest(TCP, |tcp| {
                    for direction in TCP_FLAGS {
                        tcp.bytes(direction, &[BE_LIBERAL, mask]);
                    }
                });
            });
        })
    }

    pub fn set_timeout(&mut self, flow: &Flow, seconds: u32) -> io::Result<()> {
        self.change(flow, |entry| _ = entry.u32(TIMEOUT, seconds))
    }

    /// An entry that has gone needs no change. The kernel goes by the tuple, and ignores the id.
    fn change(&mut self, flow: &Flow, fill: impl FnOnce(&mut Writer)) -> io::Result<()> {
        let change = header(NEW, libc::NLM_F_ACK, Some(Family::of(flow.client.ip())));
        let entry = |entry: &mut Writer| {
            flow.write_identity(entry);
            fill(entry);
        };
        match self.socket.request(change, entry, |_| {}) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}
