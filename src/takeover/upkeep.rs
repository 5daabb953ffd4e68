//! The thread that keeps in place what we need outside our own table, and the handle on it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::time::{ClockId, clock_gettime};
use parking_lot::Mutex;

use super::LostNodePorts;
use super::localnet::Localnet;
use super::openings::Openings;
use super::watch::Watch;
use crate::host::Host;
use crate::observe::Observer;
use crate::plan::{LoopbackRouting, NodeRules};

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
    shared: Arc<Mutex<Facts>>,
    wake: SyncSender<()>,
}

/// What the daemon has told so far. Its lock is never held across a system call.
#[derive(Default)]
struct Facts {
    node: Option<Arc<(NodeRules, Host)>>,
    /// Every Service is in the kernel.
    serving: bool,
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
        let shared = Arc::new(Mutex::new(Facts::default()));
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

struct Upkeep {
    shared: Arc<Mutex<Facts>>,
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
            let failures = if serving {
                self.look_at_iptables(rules, host)
            } else {
                Vec::new()
            };
            self.log_new_failures(failures);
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

    /// Returns what has failed.
    fn look_at_iptables(&mut self, rules: &NodeRules, host: &Host) -> Vec<String> {
        let mark = rules.iptables_behaviour.then_some(self.masquerade_mark);
        let mut failures = self.openings.keep(mark);
        if !self.watching
            && let Err(error) = self.start_watch(rules, host)
        {
            failures.push(format!("{error:#}"));
        }
        failures
    }

    fn log_new_failures(&mut self, mut failures: Vec<String>) {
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
