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

use foldhash::HashMap;

use crate::model::{Backoff, Family};
use crate::netlink::Socket;
use crate::netlink::firewall::legacy::LegacyTable;
use crate::netlink::firewall::{Edit, Extent, Iptables, Listing};
use crate::netlink::nft::Nftables;

/// A table of iptables-legacy can be replaced by another of the same shape.
const LONGEST_REST: Duration = Duration::from_secs(5);

pub struct Openings {
    socket: Socket,
    nftables: Nftables,
    /// How the tables were as the last look began, and when that was.
    last_look: Option<(Option<Shape>, Instant)>,
    /// By table. Each try may have the kernel search for a module, so they are spaced out.
    failures: HashMap<(Iptables, &'static str), Failure>,
    /// The kernel has refused iptables' `connmark` match.
    lacks_connmark: bool,
}

struct Failure {
    message: String,
    backoff: Backoff,
    retry_at: Instant,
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
            lacks_connmark: false,
            failures: HashMap::default(),
        })
    }

    /// Puts our rules in place for packets with this masquerade mark, or without one removes them.
    /// It is always the same. Returns what has failed, which does not hold up the other tables.
    pub fn keep(&mut self, mark: Option<u32>) -> Vec<String> {
        let now = Instant::now();
        let shape = mark.and_then(|_| self.shape().ok());
        let is_due = match &self.last_look {
            None => true,
            // Nobody else writes our rules, so once removed they stay so.
            Some(_) if mark.is_none() => false,
            Some((last, at)) => *last != shape || now >= *at + LONGEST_REST,
        };
        if is_due || self.failures.values().any(|it| it.retry_at <= now) {
            self.last_look = Some((shape, now));
            Iptables::all().for_each(|iptables| self.edit_tables(iptables, mark));
        }
        self.failures
            .values()
            .map(|it| it.message.clone())
            .collect()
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

    fn edit_tables(&mut self, iptables: Iptables, mark: Option<u32>) {
        self.attempt(iptables, "filter", |this| this.edit_filter(iptables, mark));
        // A CNI may write its rules later, and those that it appends must come after ours. So the
        // table is made if need be, in the back end that nearly every node has.
        let is_legacy_node = LegacyTable::is_in_use(iptables.family, "nat");
        let may_create = !iptables.legacy && !is_legacy_node && has_family(iptables.family);
        self.attempt(iptables, "nat", |this| {
            this.edit(iptables, nat::EXTENT, |it| nat::plan(it, mark, may_create))
        });
    }

    fn attempt(
        &mut self,
        iptables: Iptables,
        table: &'static str,
        edit: impl FnOnce(&mut Self) -> io::Result<()>,
    ) {
        let key = (iptables, table);
        if self
            .failures
            .get(&key)
            .is_some_and(|it| it.retry_at > Instant::now())
        {
            return;
        }
        let earlier = self.failures.remove(&key);
        if let Err(error) = edit(self) {
            let mut backoff = earlier.map(|it| it.backoff).unwrap_or_default();
            let failure = Failure {
                message: format!("cannot edit the table {table} of {iptables}: {error}"),
                retry_at: Instant::now() + backoff.advance(&mut fastrand::Rng::new()),
                backoff,
            };
            self.failures.insert(key, failure);
        }
    }

    fn edit_filter(&mut self, iptables: Iptables, mark: Option<u32>) -> io::Result<()> {
        let has_connmark = !self.lacks_connmark;
        let plan = |has_connmark| move |it: &Listing| filter::plan(it, mark, has_connmark);
        match self.edit(iptables, filter::EXTENT, plan(has_connmark)) {
            Err(error) if has_connmark && error.kind() == io::ErrorKind::NotFound => {
                self.edit(iptables, filter::EXTENT, plan(false))?;
                // The first failure could have been a race with another program.
                self.lacks_connmark = self.edit(iptables, filter::EXTENT, plan(true)).is_err();
                if self.lacks_connmark {
                    tracing::warn!(
                        "the kernel lacks xt_connmark, so an iptables firewall is opened neither \
                         for health checks nor for Services under externalTrafficPolicy: Local"
                    );
                }
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn edit(
        &mut self,
        iptables: Iptables,
        extent: Extent,
        plan: impl Fn(&Listing) -> Edit,
    ) -> io::Result<()> {
        const PAUSE: Duration = Duration::from_millis(20);
        let mut tries = 0;
        loop {
            let error = match iptables.edit(&mut self.socket, extent, &plan) {
                Ok(false) => return Ok(()),
                Ok(true) => {
                    tracing::info!(
                        "updated our rules in the table {} of {iptables}",
                        extent.table
                    );
                    return Ok(());
                }
                Err(error) => error,
            };
            let most_tries = match error.kind() {
                // Another program holds iptables-legacy's lock, or has just replaced the table.
                io::ErrorKind::WouldBlock => 250,
                // It has deleted a rule that was just read, or else the kernel lacks a match.
                io::ErrorKind::NotFound => 5,
                _ => 1,
            };
            tries += 1;
            if tries >= most_tries {
                return Err(error);
            }
            sleep(PAUSE);
        }
    }
}

fn has_family(family: Family) -> bool {
    family == Family::V4 || crate::host::kernel_has_ipv6()
}

/// The programs whose FORWARD chain refuses a new connection that no rule is about.
pub fn forward_chains_that_refuse() -> io::Result<Vec<Iptables>> {
    let mut socket = Socket::open()?;
    let mut refusing = Vec::new();
    for iptables in Iptables::all() {
        if filter::refuses_by_default(&iptables.list(&mut socket, filter::EXTENT)?) {
            refusing.push(iptables);
        }
    }
    Ok(refusing)
}
