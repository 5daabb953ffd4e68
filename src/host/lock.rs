//! Keeps two daemons from writing one node's tables.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use crate::netlink::{Header, Socket, log};

const LOG_GROUP: u16 = 10249;
/// Long enough for a predecessor that is on its way out.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Held for as long as this process is the node's only kube-sluice.
///
/// The lock is an NFLOG group to which nothing logs. A group belongs to a network namespace, as
/// the tables do, and to one socket until that closes. Unlike a port or an abstract socket's
/// name it takes CAP_NET_ADMIN to hold, and unlike a file it needs no mount that pods share.
pub struct InstanceLock {
    _holder: Socket,
}

impl InstanceLock {
    pub fn acquire() -> anyhow::Result<Self> {
        let deadline = Instant::now() + ACQUIRE_TIMEOUT;
        loop {
            if let Some(lock) = Self::try_acquire()? {
                return Ok(lock);
            }
            if Instant::now() >= deadline {
                bail!(
                    "another kube-sluice is already running on this node (it holds NFLOG group \
                     {LOG_GROUP} as its lock); stop it first"
                );
            }
            sleep(RETRY_PAUSE);
        }
    }

    /// `None` while another holds it.
    pub(super) fn try_acquire() -> anyhow::Result<Option<Self>> {
        let mut socket = Socket::open().context(
            "cannot open a netfilter socket; the kernel needs CONFIG_NETFILTER_NETLINK (modprobe \
             nfnetlink)",
        )?;
        // A group that is taken and a missing capability both read EPERM, so ask apart.
        let nothing = Header {
            kind: libc::NLMSG_NOOP as u16,
            flags: libc::NLM_F_ACK as u16,
            ..Header::default()
        };
        socket.request(nothing, |_| {}, |_| {}).context(
            "CAP_NET_ADMIN is missing: run as root, or add NET_ADMIN to the container's \
             capabilities",
        )?;
        match log::bind(&mut socket, LOG_GROUP) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
            Err(error) => tracing::warn!(
                "nothing will stop a second kube-sluice on this node, since the lock needs \
                 NFLOG (modprobe nfnetlink_log): {error}"
            ),
        }
        Ok(Some(Self { _holder: socket }))
    }
}
