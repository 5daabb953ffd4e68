//! nfnetlink_log: the packets that rules copy to a group.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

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

    /// Waits for packets, which the kernel gathers for up to a second. Each begins with its IP
    /// header. `ENOBUFS` says that some were lost.
    pub fn receive(&mut self) -> io::Result<impl Iterator<Item = &[u8]>> {
        let messages = self.0.receive()?;
        Ok(messages.filter_map(|message| message.attributes.bytes(libc::NFULA_PAYLOAD as u16)))
    }
}

impl AsFd for PacketLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
