//! The thread that removes kube-proxy's Service rules, and notices when kube-proxy comes back.

use std::io;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::leftovers::{Detector, NextStep};
use super::rules::{self, Stamp};
use super::{Unremovable, ipvs, presence};
use crate::model::Family;
use crate::netlink::firewall::legacy::LegacyTable;
use crate::netlink::nft::{Batch, Nftables, Table, TableFamily};
use crate::observe::Observer;

/// An empty table that exists only while a kube-proxy that we cannot see is taken to be running.
/// It tells our next start not to remove that proxy's rules.
pub const MARKER_TABLE: Table = Table {
    family: TableFamily::Inet,
    name: "kube-sluice-rollback",
};

const LOOK_PERIOD: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// Looking at iptables-legacy copies a whole table out of the kernel.
const LEGACY_LOOK_PERIOD: Duration = Duration::from_secs(30);

/// It polls, because listening for nftables events makes every commit on the node cost more.
pub struct Watch {
    nftables: Nftables,
    observer: Arc<Observer>,
    detector: Detector,
    marked: bool,
    running: bool,
    iptables_behaviour: bool,
    legacy_rules: bool,
    legacy_look_due: Instant,
    ipvs: ipvs::Removal,
}

impl Watch {
    pub fn new(observer: Arc<Observer>, iptables_behaviour: bool) -> io::Result<Self> {
        let mut nftables = Nftables::open()?;
        let marked = nftables.has_table(MARKER_TABLE)?;
        Ok(Self {
            nftables,
            observer,
            detector: Detector::new(marked),
            marked,
            running: false,
            iptables_behaviour,
            legacy_rules: false,
            legacy_look_due: Instant::now(),
            ipvs: ipvs::Removal::default(),
        })
    }

    pub fn run(mut self) {
        loop {
            if let Err(error) = self.look(Instant::now()) {
                tracing::warn!("cannot take over from kube-proxy, and will try again: {error:#}");
                sleep(RETRY_PAUSE);
            }
            sleep(LOOK_PERIOD);
        }
    }

    fn look(&mut self, now: Instant) -> anyhow::Result<()> {
        if now >= self.legacy_look_due {
            self.legacy_look_due = now + LEGACY_LOOK_PERIOD;
            self.report_legacy_rules();
        }
        let stamp = Stamp::read(&mut self.nftables)?;
        // Other programs use kube-proxy's ports too, so those count only beside its rules.
        let traces = !stamp.is_empty() || self.legacy_rules;
        let visible = traces && presence::kube_proxy_is_visible();
        let step = self.detector.handle_look(stamp.clone(), visible, now);
        self.mark(step == NextStep::KeepForHidden)?;
        self.report_running(matches!(
            step,
            NextStep::KeepForVisible | NextStep::KeepForHidden
        ));
        if step != NextStep::RemoveRules {
            return Ok(());
        }
        if self
            .ipvs
            .remove_servers_and_device(now)
            .context("removing its IPVS servers")?
        {
            self.remove_rules()?;
            self.ipvs.remove_sets().context("removing its ipsets")?;
            self.detector.handle_removal();
        } else {
            self.detector.handle_postponement(stamp, now);
        }
        Ok(())
    }

    fn remove_rules(&mut self) -> anyhow::Result<()> {
        let outcomes = Family::ALL.map(|family| {
            rules::remove(&mut self.nftables, family, self.iptables_behaviour)
                .inspect_err(|_| self.observer.takeover_failed(family))
                .with_context(|| format!("removing its {family} rules"))
        });
        outcomes.into_iter().collect()
    }

    fn mark(&mut self, wanted: bool) -> anyhow::Result<()> {
        if self.marked != wanted {
            let mut batch = Batch::default();
            // Adding it first makes the deletion succeed after someone's flush.
            batch.add_table(MARKER_TABLE);
            if !wanted {
                batch.delete_table(MARKER_TABLE);
            }
            self.nftables.commit(batch)?;
            self.marked = wanted;
        }
        Ok(())
    }

    fn report_running(&mut self, running: bool) {
        match (std::mem::replace(&mut self.running, running), running) {
            (false, true) => tracing::warn!(
                "kube-proxy is running beside kube-sluice. Its rules are left alone, and ours \
                 come first. To migrate, stop kube-proxy; to roll back, stop kube-sluice and run \
                 `kube-sluice --cleanup`"
            ),
            (true, false) => tracing::info!("kube-proxy has stopped"),
            _ => return,
        }
        self.observer.set_kube_proxy_running(running);
    }

    fn report_legacy_rules(&mut self) {
        let found = has_legacy_rules();
        if found && !self.legacy_rules {
            let what = Unremovable::IptablesLegacy.describe();
            let remedy = Unremovable::REMEDY;
            tracing::warn!("{what} are on this node, and are left alone; {remedy}");
        }
        self.legacy_rules = found;
    }
}

/// `mangle` is small where `nat` can be huge, so it is asked first.
pub fn has_legacy_rules() -> bool {
    Family::ALL.into_iter().any(|family| {
        let has = |table, chain| {
            matches!(LegacyTable::read(family, table), Ok(Some(table)) if table.has_chain(chain))
        };
        has("mangle", rules::CANARY) || has("nat", rules::SERVICES)
    })
}
