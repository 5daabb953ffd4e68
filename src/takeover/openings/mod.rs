//! The few rules that kube-proxy's iptables mode has among other programs' own, and on which
//! those rely. They are the same whatever the Services.
//!
//! A packet must be accepted by every table, so no rule in our own can let Service traffic through
//! a host's firewall. Nor can one take its turn among the rules of a CNI.

mod filter;
mod nat;
mod rules;

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Context;

use crate::model::Family;
use crate::netlink::Socket;
use crate::netlink::firewall::{Edit, Extent, Iptables, Listing};
use crate::netlink::legacy::LegacyTable;
use crate::netlink::nft::Nftables;

/// A table of iptables-legacy can be replaced by another of the same shape.
const LONGEST_REST: Duration = Duration::from_secs(5);

pub struct Openings {
    socket: Socket,
    nftables: Nftables,
    /// How the tables were at the start of the last look that succeeded, and when that was.
    last_look: Option<(Shape, Instant)>,
    /// None is wanted and none is left, so there is no need to look again.
    all_removed: bool,
}

/// It is cheap to read, and nearly every change to iptables changes it.
#[derive(Debug, PartialEq, Eq)]
struct Shape {
    generation: u32,
    legacy: Vec<Option<Vec<u8>>>,
}

impl Openings {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            socket: Socket::open()?,
            nftables: Nftables::open()?,
            last_look: None,
            all_removed: false,
        })
    }

    /// Puts our rules in place, for packets with this masquerade mark. One table's failure does not
    /// hold up the rest.
    pub fn keep(&mut self, mark: u32) -> Vec<anyhow::Result<()>> {
        let shape = self.shape().ok();
        if let Some((last, at)) = &self.last_look
            && Some(last) == shape.as_ref()
            && at.elapsed() < LONGEST_REST
        {
            return Vec::new();
        }
        let outcomes = self.edit_all(Some(mark));
        let has_succeeded = outcomes.iter().all(Result::is_ok);
        self.last_look = shape
            .filter(|_| has_succeeded)
            .map(|it| (it, Instant::now()));
        self.all_removed = false;
        outcomes
    }

    pub fn remove(&mut self) -> Vec<anyhow::Result<()>> {
        if self.all_removed {
            return Vec::new();
        }
        let outcomes = self.edit_all(None);
        (self.last_look, self.all_removed) = (None, outcomes.iter().all(Result::is_ok));
        outcomes
    }

    fn shape(&mut self) -> io::Result<Shape> {
        let tables = Family::ALL.map(|family| ["filter", "nat"].map(|name| (family, name)));
        let legacy = tables.as_flattened().iter();
        let legacy = legacy.map(|(family, name)| LegacyTable::shape(*family, name));
        Ok(Shape {
            generation: self.nftables.generation()?,
            legacy: legacy.collect::<io::Result<_>>()?,
        })
    }

    /// Without a mark, it removes our rules.
    fn edit_all(&mut self, mark: Option<u32>) -> Vec<anyhow::Result<()>> {
        let mut outcomes = Vec::new();
        for iptables in Iptables::all() {
            outcomes.push(self.edit(iptables, filter::EXTENT, |it| filter::plan(it, mark)));
            // A CNI may write its rules later, and those that it appends must come after ours. So
            // the table is made if need be, in the back end that nearly every node has.
            let is_legacy_node = LegacyTable::is_in_use(iptables.family, "nat");
            let may_create = !iptables.legacy && !is_legacy_node && has_family(iptables.family);
            outcomes.push(self.edit(iptables, nat::EXTENT, |it| nat::plan(it, mark, may_create)));
        }
        outcomes
    }

    fn edit(
        &mut self,
        iptables: Iptables,
        extent: Extent,
        plan: impl Fn(&Listing) -> Edit,
    ) -> anyhow::Result<()> {
        const MOST_TRIES: usize = 20;
        const PAUSE: Duration = Duration::from_millis(20);
        let table = extent.table;
        let mut outcome = Ok(false);
        for _ in 0..MOST_TRIES {
            outcome = iptables.edit(&mut self.socket, extent, &plan);
            // Another program holds iptables-legacy's lock, or has changed what was just read.
            let kind = outcome.as_ref().err().map(io::Error::kind);
            if !matches!(
                kind,
                Some(io::ErrorKind::WouldBlock | io::ErrorKind::NotFound)
            ) {
                break;
            }
            sleep(PAUSE);
        }
        if outcome.with_context(|| format!("cannot edit the table {table} of {iptables}"))? {
            tracing::info!("updated our rules in the table {table} of {iptables}");
        }
        Ok(())
    }
}

fn has_family(family: Family) -> bool {
    family == Family::V4 || crate::host::kernel_has_ipv6()
}

/// The programs whose FORWARD chain refuses a new connection that no rule is about.
pub fn forward_chains_that_refuse() -> io::Result<Vec<Iptables>> {
    let (mut socket, mut refusing) = (Socket::open()?, Vec::new());
    for iptables in Iptables::all() {
        if filter::refuses_by_default(&iptables.list(&mut socket, filter::EXTENT)?) {
            refusing.push(iptables);
        }
    }
    Ok(refusing)
}
