//! A blocking netlink socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::sys::socket::{setsockopt, sockopt};

use crate::wire::{Header, Message, Writer};

/// The kernel fills a dump's datagrams to the reader's buffer, up to 32 KiB. A logged packet
/// can be larger.
const DATAGRAM: usize = 72 << 10;
const SEND_BUFFER: usize = 1 << 20;

pub struct Socket {
    inner: netlink_sys::Socket,
    port: u32,
    send_buffer: usize,
    received: Vec<u8>,
}

impl Socket {
    pub fn open() -> io::Result<Self> {
        Self::open_on(NETLINK_NETFILTER)
    }

    pub fn open_on(protocol: isize) -> io::Result<Self> {
        let mut inner = netlink_sys::Socket::new(protocol)?;
        let port = inner.bind_auto()?.port_number();
        // Otherwise an error carries a copy of the whole refused message.
        inner.set_cap_ack(true)?;
        Ok(Self {
            inner,
            port,
            send_buffer: 0,
            received: Vec::with_capacity(DATAGRAM),
        })
    }

    pub fn port(&self) -> u32 {
        self.port
    }

    /// Has the kernel send it the events of a group.
    pub fn join(&self, group: u32) -> io::Result<()> {
        self.inner.add_membership(group)
    }

    /// A limit on what may queue, not an allocation. In a user namespace the kernel refuses to
    /// force it, and caps it at `net.core.rmem_max`.
    pub fn allow_backlog(&self, bytes: usize) -> io::Result<()> {
        Ok(setsockopt(self, sockopt::RcvBufForce, &bytes)
            .or_else(|_| setsockopt(self, sockopt::RcvBuf, &bytes))?)
    }

    /// Sends one datagram, which the kernel has dealt with by the time this returns. In a user
    /// namespace its size is capped at twice `net.core.wmem_max`.
    pub fn send(&mut self, datagram: &[u8]) -> io::Result<()> {
        if datagram.len() > self.send_buffer {
            let bytes = datagram.len().max(SEND_BUFFER).min(i32::MAX as usize / 2);
            setsockopt(self, sockopt::SndBufForce, &bytes)
                .or_else(|_| setsockopt(self, sockopt::SndBuf, &bytes))?;
            self.send_buffer = bytes;
        }
        self.inner.send(datagram, 0).map(drop)
    }

    /// Waits for a datagram. `ENOBUFS` says that some were lost.
    pub fn receive(&mut self) -> io::Result<impl Iterator<Item = Message<'_>>> {
        self.read(0)?;
        Ok(Message::split(&self.received))
    }

    /// Hands over every reply that is queued, without waiting for more.
    pub fn drain(&mut self, mut each: impl FnMut(Message)) -> io::Result<()> {
        let mut outcome = Ok(());
        loop {
            match self.read(libc::MSG_DONTWAIT) {
                Ok(()) => Message::split(&self.received).for_each(&mut each),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return outcome,
                // What did fit is still queued, and must not be left for the next request.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => outcome = Err(error),
                Err(error) => return Err(error),
            }
        }
    }

    /// Sends one request, and streams its replies until the end of the dump (`NLM_F_DUMP`) or
    /// the acknowledgement (`NLM_F_ACK`). One of those flags must be set.
    pub fn request(
        &mut self,
        header: Header,
        fill: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Message),
    ) -> io::Result<()> {
        self.request_while(header, fill, |message| {
            each(message);
            true
        })
    }

    /// The same, for as long as `each` wants more. After it has declined, the socket is of no use.
    pub fn request_while(
        &mut self,
        header: Header,
        fill: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Message) -> bool,
    ) -> io::Result<()> {
        let mut request = Vec::new();
        header.write(&mut request, fill);
        self.send(&request)?;
        loop {
            for message in self.receive()? {
                match message.outcome() {
                    Some(outcome) => return outcome,
                    None if each(message) => {}
                    None => return Ok(()),
                }
            }
        }
    }

    fn read(&mut self, flags: i32) -> io::Result<()> {
        loop {
            self.received.clear();
            match self.inner.recv(&mut self.received, flags) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(drop),
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}
