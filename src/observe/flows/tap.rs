//! A table that copies the first packets of some connections to us, and changes no verdict.
//!
//! It belongs to its socket, so the kernel removes it however the daemon ends, and packets pay for
//! its hooks only while somebody follows.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use ipnet::IpNet;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Sighting;
use crate::model::{Family, FrontendKey};
use crate::netlink::log::PacketLog;
use crate::netlink::nft::Nftables;
use crate::table::{KeyKind, frontend_key};
use crate::wire::nft::{BaseChain, Batch, Field, Hook, Limit, Rule, SetKind, Table, TableFamily};

/// One for each follower, with an NFLOG group from [`FIRST_GROUP`] on.
pub const TABLE_NAMES: [&str; 4] = [
    "kube-sluice-flows-1",
    "kube-sluice-flows-2",
    "kube-sluice-flows-3",
    "kube-sluice-flows-4",
];
const FIRST_GROUP: u16 = 10253;
/// Ahead of the early drop in nftables, which would hide the SYNs that it denies.
const BEFORE_EARLY_DROP: i32 = -360;
/// Between conntrack and the guard.
const AFTER_CONNTRACK: i32 = -150;
const FILTER_CHAIN: &str = "filter";
const COPY_CHAIN: &str = "copy";
/// Far more than get a line, so that the lines that are left out can be counted.
const COPIES: Limit = Limit {
    rate: 5000,
    unit: Duration::from_secs(1),
    burst: 5000,
    over: false,
};
const LONGEST_WAIT: Duration = Duration::from_millis(100);

pub struct Tap {
    nft: Nftables,
    log: PacketLog,
    table: Table,
    group: u16,
    has_limits: bool,
}

impl Tap {
    /// It copies nothing until it is aimed.
    pub fn open(slot: usize, has_limits: bool) -> io::Result<Self> {
        let group = FIRST_GROUP + slot as u16;
        Ok(Self {
            nft: Nftables::open()?,
            log: PacketLog::open_within(group, Sighting::HEAD, LONGEST_WAIT)?,
            table: Table {
                family: TableFamily::Inet,
                name: TABLE_NAMES[slot],
            },
            group,
            has_limits,
        })
    }

    /// `None` stands for any source, or any destination.
    pub fn aim(&mut self, from: Option<IpNet>, to: Option<&[FrontendKey]>) -> io::Result<()> {
        let table = self.table;
        let mut batch = Batch::default();
        batch.add_table_with(table, Table::OWNED);
        batch.delete_table(table);
        batch.add_table_with(table, Table::OWNED);
        batch.add_chain(table, COPY_CHAIN);
        let copy = match self.has_limits {
            true => Rule::new().limited(COPIES),
            false => Rule::new(),
        };
        batch.add_rule(table, COPY_CHAIN, &copy.log(self.group));

        batch.add_chain(table, FILTER_CHAIN);
        for family in Family::ALL {
            let start = match from {
                None => Rule::new().family(family),
                Some(range) if Family::of(range.addr()) != family => continue,
                Some(range) => (Rule::new().family(family)).within(Field::Source(family), range),
            };
            let Some(frontends) = to else {
                batch.add_rule(table, FILTER_CHAIN, &start.goto(COPY_CHAIN));
                continue;
            };
            for kind in KeyKind::of_family(family) {
                if !frontends.iter().any(|it| KeyKind::of(it) == kind) {
                    continue;
                }
                let set = kind.frontends();
                batch.add_set(table, &set, &kind.fields(), SetKind::Plain);
                for frontend in frontends.iter().filter(|it| KeyKind::of(it) == kind) {
                    batch.additions(table, &set).key(&frontend_key(frontend));
                }
                let rule = start.clone().in_set(&kind.fields(), &set);
                batch.add_rule(table, FILTER_CHAIN, &rule.goto(COPY_CHAIN));
            }
        }
        for (name, base, rules) in hooks() {
            batch.add_base_chain(table, name, base);
            batch.set_rules(table, name, &rules);
        }
        self.nft.commit(batch).map_err(|error| error.cause)
    }

    /// Waits a moment for packets. The flag says that the kernel had no room for some.
    pub fn receive(&mut self) -> io::Result<(Vec<Sighting>, bool)> {
        let (mut sightings, mut has_lost) = (Vec::new(), false);
        let mut patience = PollTimeout::try_from(LONGEST_WAIT).unwrap_or(PollTimeout::ZERO);
        while sightings.len() < COPIES.burst as usize
            && poll(
                &mut [PollFd::new(self.log.as_fd(), PollFlags::POLLIN)],
                patience,
            )? > 0
        {
            patience = PollTimeout::ZERO;
            match self.log.receive() {
                Ok(packets) => sightings.extend(packets.filter_map(Sighting::of_packet)),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => has_lost = true,
                Err(error) => return Err(error),
            }
        }
        Ok((sightings, has_lost))
    }
}

/// Between them, they meet each packet that the guard would judge once.
fn hooks() -> [(&'static str, BaseChain<'static>, Vec<Rule>); 3] {
    const NEW: u32 = 1 << 3;
    const CONFIRMED: u32 = 1 << 3;
    // What the node sends to itself has been met at the output hook.
    let arriving = Rule::new().differs(Field::InputType, &libc::ARPHRD_LOOPBACK.to_ne_bytes());
    let first = |rule: Rule| {
        rule.has_any_bit(Field::ConnectionState, &NEW.to_ne_bytes())
            .masked_is(Field::ConnectionStatus, &CONFIRMED.to_ne_bytes(), &[0; 4])
            .goto(FILTER_CHAIN)
    };
    [
        (
            "syn-prerouting",
            BaseChain::filter(Hook::Prerouting, BEFORE_EARLY_DROP),
            vec![arriving.clone().bare_syn().goto(FILTER_CHAIN)],
        ),
        (
            "other-prerouting",
            BaseChain::filter(Hook::Prerouting, AFTER_CONNTRACK),
            vec![Rule::new().bare_syn().accept(), first(arriving)],
        ),
        (
            "any-output",
            BaseChain::filter(Hook::Output, AFTER_CONNTRACK),
            vec![first(Rule::new())],
        ),
    ]
}
