//! The transactions that reach a card.

use std::io;

use foldhash::HashSet;

use super::OFFLOAD_TABLE;
use super::denial::Denial;
use crate::host::Link;
use crate::model::FrontendKey;
use crate::netlink::nft::{BaseChain, Batch, CommitError, Hook, Nftables};

/// The lowest that the kernel offloads.
const PRIORITY: i32 = 1;
/// Ahead of the nftables hook, as a card is.
const EMULATED_PRIORITY: i32 = -500;

/// All of a link that its chain and rules depend on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    mac: Option<[u8; 6]>,
    emulated: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("the interface is gone")]
    Gone,
    #[error("it is not an Ethernet interface")]
    NotEthernet,
    #[error("its driver or this kernel has no nftables offload ({0})")]
    Unsupported(CommitError),
    #[error("the kernel translated the rules, but the card refused them: {0}")]
    Refused(io::Error),
}

/// Each call takes effect whole or not at all. Only a real card fills up, or refuses to give a
/// rule back, so tests stand in for this.
pub trait Driver {
    /// Makes the device's chain, empty, if its card takes every shape of rule.
    fn attach(&mut self, device: &Device) -> Result<(), AttachError>;

    fn add(&mut self, device: &Device, denials: &[&Denial]) -> io::Result<()>;

    fn remove(&mut self, device: &Device, frontends: &[FrontendKey]) -> io::Result<()>;

    fn detach(&mut self, device: &Device) -> io::Result<()>;

    /// Detaches every device, known to this process or not.
    fn clear(&mut self) -> io::Result<()>;
}

impl Device {
    pub fn new(link: &Link, emulated: bool) -> Self {
        Self {
            index: link.index,
            name: link.name.clone(),
            mac: link.hardware_address,
            emulated,
        }
    }

    /// Makes its chain, and puts the samples in and takes them out again.
    pub fn audition(&self) -> Result<Batch, AttachError> {
        self.mac.ok_or(AttachError::NotEthernet)?;
        let hook = Hook::NetdevIngress(&self.name);
        let base = if self.emulated {
            BaseChain::filter(hook, EMULATED_PRIORITY)
        } else {
            BaseChain::filter(hook, PRIORITY).offloaded()
        };
        let mut batch = Batch::default();
        batch.add_table(OFFLOAD_TABLE);
        batch.add_base_chain(OFFLOAD_TABLE, &self.chain(), base);
        self.append(&mut batch, &Denial::samples());
        batch.flush_chain(OFFLOAD_TABLE, &self.chain());
        Ok(batch)
    }

    fn append<'a>(&self, batch: &mut Batch, denials: impl IntoIterator<Item = &'a Denial>) {
        let (Some(mac), chain) = (self.mac, self.chain()) else {
            return;
        };
        for rule in denials.into_iter().flat_map(|denial| denial.rules(mac)) {
            batch.add_rule(OFFLOAD_TABLE, &chain, &rule);
        }
    }

    fn chain(&self) -> String {
        format!("card-{}", self.index)
    }
}

impl Driver for Nftables {
    fn attach(&mut self, device: &Device) -> Result<(), AttachError> {
        let Err(refusal) = self.commit(device.audition()?) else {
            return Ok(());
        };
        // The kernel translates a rule as it reads it, and asks the card only when it commits.
        Err(match self.check(device.audition()?) {
            Ok(()) => AttachError::Refused(refusal.cause),
            Err(error) if is_missing(&error) => AttachError::Gone,
            Err(error) => AttachError::Unsupported(error),
        })
    }

    fn add(&mut self, device: &Device, denials: &[&Denial]) -> io::Result<()> {
        let mut batch = Batch::default();
        device.append(&mut batch, denials.iter().copied());
        self.commit(batch).map_err(|error| error.cause)
    }

    fn remove(&mut self, device: &Device, frontends: &[FrontendKey]) -> io::Result<()> {
        let labels: HashSet<String> = frontends.iter().map(FrontendKey::to_string).collect();
        let (mut batch, chain) = (Batch::default(), device.chain());
        for rule in self.rules(OFFLOAD_TABLE, Some(&chain))? {
            if rule.comment.is_some_and(|label| labels.contains(&label)) {
                batch.delete_rule(OFFLOAD_TABLE, &chain, rule.handle);
            }
        }
        self.commit(batch).map_err(|error| error.cause)
    }

    fn detach(&mut self, device: &Device) -> io::Result<()> {
        // Older kernels delete the chain along with its device.
        let (mut batch, chain) = (Batch::default(), device.chain());
        if self
            .chains(OFFLOAD_TABLE)?
            .iter()
            .any(|it| it.name == chain)
        {
            batch.delete_chain(OFFLOAD_TABLE, &chain);
        }
        self.commit(batch).map_err(|error| error.cause)
    }

    fn clear(&mut self) -> io::Result<()> {
        let mut batch = Batch::default();
        if self.has_table(OFFLOAD_TABLE)? {
            batch.delete_table(OFFLOAD_TABLE);
        }
        self.commit(batch).map_err(|error| error.cause)
    }
}

fn is_missing(error: &CommitError) -> bool {
    matches!(error.errno(), libc::ENOENT | libc::ENODEV)
}
