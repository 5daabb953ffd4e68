//! Sends a transaction, and says which part of it was refused.

use std::io;

use super::numbers::{CHAIN_NAME, NAME, TABLE};
use super::{Batch, Operation};
use crate::netlink::{Header, Message, Socket};

#[derive(Debug, thiserror::Error)]
#[error("the kernel refused {operation}: {cause}")]
pub struct CommitError {
    pub operation: String,
    pub cause: io::Error,
}

impl CommitError {
    pub fn errno(&self) -> i32 {
        self.cause.raw_os_error().unwrap_or(libc::EIO)
    }
}

/// A connection to nf_tables. Keep it open: closing one after a commit can wait for an RCU
/// grace period.
pub struct Nftables {
    pub(super) socket: Socket,
}

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Socket::open().map(|socket| Self { socket })
    }

    /// Events name the socket that caused them by this number.
    pub fn port(&self) -> u32 {
        self.socket.port()
    }

    /// All of it takes effect, or none.
    pub fn commit(&mut self, batch: Batch) -> Result<(), CommitError> {
        commit(&mut self.socket, batch)
    }

    /// Has the kernel validate the batch, and then discard it.
    pub fn check(&mut self, batch: Batch) -> Result<(), CommitError> {
        transact(&mut self.socket, batch, false)
    }
}

/// As [`Nftables::commit`], for a socket that also carries other requests.
pub fn commit(socket: &mut Socket, batch: Batch) -> Result<(), CommitError> {
    transact(socket, batch, true)
}

fn transact(socket: &mut Socket, batch: Batch, commit: bool) -> Result<(), CommitError> {
    if batch.is_empty() {
        return Ok(());
    }
    let datagram = frame(batch, commit);
    let whole = |cause| CommitError {
        operation: format!("a transaction of {} bytes", datagram.len()),
        cause,
    };
    socket.send(&datagram).map_err(whole)?;

    let mut refusal = None;
    let mut acknowledged = false;
    let drained = socket.drain(|reply| match reply.outcome() {
        Some(Ok(())) => acknowledged = true,
        Some(Err(cause)) if refusal.is_none() => refusal = Some((reply.sequence, cause)),
        _ => {}
    });
    if let Some((offset, cause)) = refusal {
        let refused = datagram
            .get(offset as usize..)
            .and_then(|rest| Message::split(rest).next());
        return Err(match refused.and_then(describe) {
            Some(operation) => CommitError { operation, cause },
            None => whole(cause),
        });
    }
    drained.map_err(whole)?;
    if acknowledged {
        Ok(())
    } else {
        Err(whole(io::Error::other("no reply came")))
    }
}

/// The kernel discards a batch that has no end marker.
fn frame(batch: Batch, commit: bool) -> Vec<u8> {
    const FLAGS_AT: usize = 6;
    const SEQUENCE_AT: usize = 8;
    let marker = |kind: i32| Header {
        kind: kind as u16,
        resource: libc::NFNL_SUBSYS_NFTABLES as u16,
        ..Header::default()
    };
    let mut datagram = Vec::with_capacity(batch.len() + batch.len() / 64 + 1024);
    marker(libc::NFNL_MSG_BATCH_BEGIN).write(&mut datagram, |_| {});
    datagram.extend(batch.into_messages());

    // The stages were numbered apart, so each message gets its final offset here.
    let mut offset = 0;
    let mut last = 0;
    while let Some(length) = datagram[offset..]
        .first_chunk()
        .copied()
        .map(u32::from_ne_bytes)
    {
        datagram[offset + SEQUENCE_AT..][..4].copy_from_slice(&(offset as u32).to_ne_bytes());
        last = offset;
        offset += length as usize;
    }
    // An error is reported whatever the flags, so one acknowledgement serves the whole batch.
    let flags = &mut datagram[last + FLAGS_AT..][..2];
    let acknowledged = u16::from_ne_bytes([flags[0], flags[1]]) | libc::NLM_F_ACK as u16;
    flags.copy_from_slice(&acknowledged.to_ne_bytes());

    if commit {
        marker(libc::NFNL_MSG_BATCH_END).write(&mut datagram, |_| {});
    }
    datagram
}

fn describe(message: Message) -> Option<String> {
    const PHRASES: [(Operation, &str, u16); 12] = [
        (Operation::AddTable, "add table", TABLE),
        (Operation::DeleteTable, "delete table", TABLE),
        (Operation::AddChain, "add chain", CHAIN_NAME),
        (Operation::DeleteChain, "delete chain", CHAIN_NAME),
        (Operation::AddRule, "add a rule to", NAME),
        (Operation::DeleteRules, "delete rules of", NAME),
        (Operation::AddSet, "add set", NAME),
        (Operation::DeleteSet, "delete set", NAME),
        (Operation::AddElements, "add elements to", NAME),
        (Operation::DeleteElements, "delete elements of", NAME),
        (Operation::AddCounter, "add counter", NAME),
        (Operation::DeleteCounter, "delete counter", NAME),
    ];
    let (_, phrase, name) = PHRASES
        .iter()
        .find(|(operation, ..)| operation.kind() == message.kind)?;
    let table = message.attributes.text(TABLE)?;
    Some(match message.attributes.text(*name) {
        Some(object) if *name != TABLE => format!("to {phrase} {object} in {table}"),
        _ => format!("to {phrase} {table}"),
    })
}
