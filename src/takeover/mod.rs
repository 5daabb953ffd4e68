//! Takes kube-proxy's place on a node: removes what it left, carries its clients' affinity over,
//! and does what its iptables mode did outside its own chains.

mod ipvs;
mod localnet;
mod node_ports;
mod openings;
mod pins;
mod presence;
mod rules;
#[cfg(test)]
mod tests;
mod verdict;
mod watch;

use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::time::{ClockId, clock_gettime};

use crate::host::Host;
use crate::netlink::nft::{Batch, Nftables};
use crate::observe::Observer;
use crate::policy::NodeRules;
use crate::ruleset::LoopbackRouting;
use localnet::Localnet;
pub use node_ports::LostNodePorts;
use openings::Openings;
pub use openings::forward_chains_that_refuse;
pub use pins::{ForeignPin, kube_proxy_pins};
use rules::Stamp;
use watch::{MARKER_TABLE, Watch};

/// Other programs change iptables without telling us, so in iptables mode we look this often.
const FIREWALL_PERIOD: Duration = Duration::from_millis(100);
/// The same for sysctls.
const UPKEEP_PERIOD: Duration = Duration::from_secs(1);
/// With large iptables tables or many links, a period is stretched to this multiple of the CPU time
/// for one look.
const REST_PER_LOOK: u32 = 50;

/// The daemon's handle on the takeover. Each change is told after the kernel has acknowledged it,
/// and no method waits for I/O.
pub struct Takeover {
    shared: SharedFacts,
    wake: SyncSender<()>,
}

/// What the daemon has told so far.
#[derive(Default)]
struct Facts {
    node: Option<Arc<(NodeRules, Host)>>,
    /// Every Service is in the kernel.
    serving: bool,
}

/// The lock is never held across a system call.
#[derive(Clone, Default)]
struct SharedFacts(Arc<Mutex<Facts>>);

impl SharedFacts {
    fn lock(&self) -> MutexGuard<'_, Facts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Takeover {
    /// `masquerade_mark` is the bit that our rules set on a packet that they will masquerade.
    /// `report` hears who has turned `route_localnet` on, whenever that differs from what this
    /// returns.
    pub fn start(
        observer: Arc<Observer>,
        masquerade_mark: u32,
        report: impl Fn(LoopbackRouting) + Send + 'static,
    ) -> anyhow::Result<(Self, LoopbackRouting)> {
        let shared = SharedFacts::default();
        let (wake, woken) = sync_channel(1);
        let cannot_open = "cannot open a netfilter socket";
        let localnet = Localnet::new().context(cannot_open)?;
        let routing = localnet.routing();
        let upkeep = Upkeep {
            shared: shared.clone(),
            observer,
            masquerade_mark,
            openings: Openings::new().context(cannot_open)?,
            localnet,
            localnet_look_due: Instant::now(),
            localnet_outcome: Ok(()),
            routing: routing.clone(),
            report: Box::new(report),
            watching: false,
            failures: Vec::new(),
        };
        thread::Builder::new()
            .name("upkeep".into())
            .spawn(move || upkeep.run(&woken))
            .context("cannot start the upkeep thread")?;
        Ok((Self { shared, wake }, routing))
    }

    pub fn set_node(&self, rules: &NodeRules, host: &Host) {
        self.shared.lock().node = Some(Arc::new((rules.clone(), host.clone())));
        self.wake();
    }

    /// Says that all of our rules are in. Only from then on are kube-proxy's removed.
    pub fn resume(&self) {
        self.shared.lock().serving = true;
        self.wake();
    }

    fn wake(&self) {
        // If the channel is full, the thread is about to wake anyway.
        _ = self.wake.try_send(());
    }
}

/// The thread that keeps what we need outside our own table in place.
struct Upkeep {
    shared: SharedFacts,
    observer: Arc<Observer>,
    masquerade_mark: u32,
    openings: Openings,
    localnet: Localnet,
    localnet_look_due: Instant,
    localnet_outcome: Result<(), String>,
    /// As last reported.
    routing: LoopbackRouting,
    report: Box<dyn Fn(LoopbackRouting) + Send>,
    watching: bool,
    /// Those of the last look, so that a lasting failure is logged once.
    failures: Vec<String>,
}

impl Upkeep {
    /// Runs until the sending end of `woken` is dropped.
    fn run(mut self, woken: &Receiver<()>) {
        let mut rest = UPKEEP_PERIOD;
        loop {
            match woken.recv_timeout(rest) {
                Ok(()) => self.localnet_look_due = Instant::now(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let (node, serving) = {
                let facts = self.shared.lock();
                (facts.node.clone(), facts.serving)
            };
            let Some((rules, host)) = node.as_deref() else {
                continue;
            };
            self.look_at_localnet(rules);
            let started = thread_time();
            // Our rules in iptables rely on the marks that our table sets.
            let outcomes = if serving {
                self.look_at_iptables(rules, host)
            } else {
                Vec::new()
            };
            self.log_new_failures(outcomes);
            let period = match rules.iptables_behaviour {
                true => FIREWALL_PERIOD,
                false => UPKEEP_PERIOD,
            };
            rest = rest_after(started, period);
        }
    }

    fn look_at_localnet(&mut self, rules: &NodeRules) {
        if Instant::now() < self.localnet_look_due {
            return;
        }
        let started = thread_time();
        let outcome = self.localnet.keep(rules.loopback_node_ports);
        self.localnet_outcome =
            outcome.map_err(|error| format!("cannot set route_localnet: {error:#}"));
        if rules.loopback_node_ports || self.routing.is_opened_by_us {
            let routing = self.localnet.routing();
            if routing != self.routing {
                self.routing = routing.clone();
                (self.report)(routing);
            }
        }
        self.localnet_look_due = Instant::now() + rest_after(started, UPKEEP_PERIOD);
    }

    fn look_at_iptables(&mut self, rules: &NodeRules, host: &Host) -> Vec<anyhow::Result<()>> {
        let mut outcomes = match rules.iptables_behaviour {
            true => self.openings.keep(self.masquerade_mark),
            false => self.openings.remove(),
        };
        if !self.watching {
            outcomes.push(self.start_watch(rules, host));
        }
        outcomes
    }

    fn log_new_failures(&mut self, outcomes: Vec<anyhow::Result<()>>) {
        let errors = outcomes.into_iter().filter_map(Result::err);
        let mut failures = Vec::from_iter(errors.map(|error| format!("{error:#}")));
        failures.extend(self.localnet_outcome.clone().err());
        for failure in failures.iter().filter(|it| !self.failures.contains(it)) {
            tracing::warn!("{failure}; will try again");
        }
        self.failures = failures;
    }

    fn start_watch(&mut self, rules: &NodeRules, host: &Host) -> anyhow::Result<()> {
        match LostNodePorts::find(rules, host) {
            Ok(Some(lost)) => tracing::warn!("{lost}; {}", lost.remedy()),
            Ok(None) => {}
            Err(error) => tracing::warn!("cannot tell where kube-proxy served NodePorts: {error}"),
        }
        let cannot_start = "cannot start taking over from kube-proxy";
        let watch = Watch::new(self.observer.clone(), rules.iptables_behaviour);
        let watch = watch.context(cannot_start)?;
        let thread = thread::Builder::new().name("takeover".into());
        thread.spawn(move || watch.run()).context(cannot_start)?;
        self.watching = true;
        Ok(())
    }
}

/// The CPU time that this thread has used. A wait for another program's lock costs none.
fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

fn rest_after(started: Duration, period: Duration) -> Duration {
    (thread_time().saturating_sub(started) * REST_PER_LOOK).clamp(period, UPKEEP_PERIOD * 10)
}

/// Undoes all that the daemon did outside its own tables. It comes before those are deleted,
/// because they shield the node's loopback addresses while `route_localnet` is on.
pub fn cleanup() -> anyhow::Result<()> {
    let localnet = Localnet::new()?.keep(false);
    localnet.context("cannot restore route_localnet")?;
    Openings::new()?
        .remove()
        .into_iter()
        .collect::<anyhow::Result<()>>()?;
    let mut batch = Batch::default();
    // Adding it first lets the deletion succeed whether or not it exists.
    batch.add_table(MARKER_TABLE);
    batch.delete_table(MARKER_TABLE);
    Ok(Nftables::open()?.commit(batch)?)
}

/// What kube-proxy left that a takeover does not remove.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unremovable {
    IptablesLegacy,
}

impl Unremovable {
    pub const REMEDY: &str = "once kube-proxy has stopped, remove them with the real \
        `kube-proxy --cleanup`, or reboot the node";

    pub fn describe(self) -> &'static str {
        match self {
            Self::IptablesLegacy => "kube-proxy's iptables-legacy rules",
        }
    }
}

/// kube-proxy's traces on the node, read without changing any.
#[derive(Debug)]
pub struct Survey {
    /// It has Service rules that a takeover removes.
    pub removable: bool,
    pub ipvs: bool,
    pub unremovable: Vec<Unremovable>,
    pub running: bool,
}

pub fn survey(nftables: &mut Nftables) -> io::Result<Survey> {
    let removable = !Stamp::read(nftables)?.is_empty();
    let legacy_rules = watch::has_legacy_rules();
    Ok(Survey {
        running: (removable || legacy_rules) && presence::kube_proxy_is_visible(),
        ipvs: ipvs::has_device(),
        removable,
        unremovable: Vec::from_iter(legacy_rules.then_some(Unremovable::IptablesLegacy)),
    })
}
