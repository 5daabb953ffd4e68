//! nfnetlink_log: the packets that rules copy to a group.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::{Header, Socket, Writer};

/// Room for thousands of packets. The kernel logs a rare source only once, so a burst must fit.
const BACKLOG: usize = 4 << 20;

/// A group belongs to a network namespace, and to one socket until that closes. If another has
/// it, the error is `EPERM`.
pub fn bind(socket: &mut Socket, group: u16) -> io::Result<()> {
    let command = [libc::NFULNL_CFG_CMD_BIND as u8];
    configure(socket, group, |it| {
        it.bytes(libc::NFULA_CFG_CMD as u16, &command);
    })
}

fn configure(socket: &mut Socket, group: u16, fill: impl FnOnce(&mut Writer)) -> io::Result<()> {
    let header = Header {
        kind: (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16,
        flags: libc::NLM_F_ACK as u16,
        resource: group,
        ..Header::default()
    };
    socket.request(header, fill, |_| {})
}

pub struct PacketLog(Socket);

pub struct LoggedPacket<'a> {
    /// It begins with the IP header.
    pub head: &'a [u8],
    /// `None` for a packet that the node itself sends.
    pub input_link: Option<u32>,
    /// What its rule says of it, if anything.
    pub prefix: &'a str,
}

impl PacketLog {
    /// Asks for the first `length` bytes of each packet.
    pub fn open(group: u16, length: u32) -> io::Result<Self> {
        let mut socket = Socket::open()?;
        socket.allow_backlog(BACKLOG)?;
        bind(&mut socket, group)?;
        // `nfulnl_msg_config_mode`.
        let mode = [
            &length.to_be_bytes()[..],
            &[libc::NFULNL_COPY_PACKET as u8, 0],
        ]
        .concat();
        configure(&mut socket, group, |it| {
            it.bytes(libc::NFULA_CFG_MODE as u16, &mode);
        })?;
        Ok(Self(socket))
    }

    /// The kernel hands each packet to this socket before that packet goes on its way.
    pub fn open_unbatched(group: u16) -> io::Result<Self> {
        let mut log = Self::open(group, 1)?;
        configure(&mut log.0, group, |it| {
            it.u32(libc::NFULA_CFG_QTHRESH as u16, 1);
        })?;
        Ok(log)
    }

    /// The kernel gathers packets for this long at most, in place of a second.
    pub fn open_within(group: u16, length: u32, longest_wait: Duration) -> io::Result<Self> {
        let mut log = Self::open(group, length)?;
        let hundredths = longest_wait.as_millis() / 10;
        configure(&mut log.0, group, |it| {
            it.u32(libc::NFULA_CFG_TIMEOUT as u16, hundredths as u32);
        })?;
        Ok(log)
    }

    /// Waits for packets, which the kernel gathers for up to a second. `ENOBUFS` says that some
    /// were lost.
    pub fn receive(&mut self) -> io::Result<impl Iterator<Item = LoggedPacket<'_>>> {
        Ok(self.0.receive()?.filter_map(|message| {
            Some(LoggedPacket {
                head: message.attributes.bytes(libc::NFULA_PAYLOAD as u16)?,
                input_link: message.attributes.u32(libc::NFULA_IFINDEX_INDEV as u16),
                prefix: (message.attributes.text(libc::NFULA_PREFIX as u16)).unwrap_or_default(),
            })
        }))
    }
}

impl AsFd for PacketLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
