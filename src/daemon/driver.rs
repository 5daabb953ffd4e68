//! Joins the reconciler to the data plane: carries out its commands, and gives it their outcomes.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

use super::followers::Followers;
use crate::config::Config;
use crate::dataplane::bpf::ConntrackModule;
use crate::dataplane::conntrack::Cleaner;
use crate::dataplane::early::{EarlyDrop, HardwareOffload, OFFLOAD_TABLE};
use crate::dataplane::fast_path::{FastFlows, FastPath};
use crate::dataplane::flood::Surveyor;
use crate::dataplane::steering::{Report, Steerer};
use crate::dataplane::{self, Counters, IngressHooks, Kernel};
use crate::firewall::SourceRangeMode;
use crate::flood::{CookieCounts, Survey};
use crate::host::{Host, IngressInterfaces, KernelRelease};
use crate::model::ObjectId;
use crate::netlink::nft::ForeignCommit;
use crate::observe::events::EventSink;
use crate::observe::{Observer, View};
use crate::plan::{Cluster, HostView, LoopbackRouting, NodeView, Plan};
use crate::reconcile::{Command, Fact, PinPurpose, Reconciler};
use crate::table::{MissingFeatures, Options, TABLES};
use crate::takeover::Takeover;
use crate::wire::nft::{Batch, SetDump, Table};

/// What the data plane's threads have to say.
pub enum Outcome {
    GracePeriodOver,
    /// `None` if events were lost.
    ForeignCommit(Option<ForeignCommit>),
    Pins(PinPurpose, SetDump, Duration),
    LoopbackRouting(LoopbackRouting),
    /// Some counted sources are to be deleted, and their reader waits to hear whether they were.
    SurplusSources(Table, Batch, oneshot::Sender<bool>),
    Survey(Survey),
    /// As nftables has counted them.
    CookieCounts(Vec<(ObjectId, CookieCounts)>),
    Steering(Report),
}

impl From<Report> for Outcome {
    fn from(report: Report) -> Self {
        Self::Steering(report)
    }
}

/// What this kernel offers, beyond what every kernel must.
#[derive(Default)]
pub struct Support {
    pub missing: MissingFeatures,
    pub module: Option<ConntrackModule>,
}

pub struct Driver {
    pub reconciler: Reconciler,
    host: Host,
    loopback_routing: LoopbackRouting,
    /// As the kernel is about to have it.
    node: Option<Arc<NodeView>>,
    kernel: Kernel,
    early: EarlyDrop,
    fast_path: Option<FastPath>,
    hooks: IngressHooks,
    counters: Counters,
    surveyor: Surveyor,
    steerer: Steerer<Outcome>,
    pub followers: Followers,
    outcomes: mpsc::Sender<Outcome>,
}

impl Driver {
    pub fn new(
        config: &Config,
        host: Host,
        Support { missing, module }: Support,
        kernel: Kernel,
        observer: Arc<Observer>,
        events: Option<EventSink>,
    ) -> anyhow::Result<(Self, mpsc::Receiver<Outcome>)> {
        let early = EarlyDrop::new(&config.early, module, missing, observer.clone())?;
        let options = Options {
            ipv6: host.ipv6,
            missing,
            iptables_behaviour: config.policy.iptables_behaviour,
            owned: config.own_tables && dataplane::supports_ownership(),
            masquerade_mark: 1 << config.masquerade_bit,
            drops_early: config.early.interfaces != IngressInterfaces::None,
            stateless_ingress: config.early.stateless
                && config.policy.source_range_mode == SourceRangeMode::Strict,
            drops_stray_segments: (config.policy.iptables_behaviour
                || KernelRelease::current().mistakes_late_segments())
                && !config.conntrack.tcp_be_liberal,
            denial_log_rate: config.denial_log_rate,
        };
        let (outcomes, receiver) = mpsc::channel(16);
        // Listening costs every commit on the host memory and time, and an owned table needs none.
        let mut watched = Vec::from_iter(TABLES.into_iter().filter(|_| !options.owned));
        watched.extend((config.early.offload != HardwareOffload::Off).then_some(OFFLOAD_TABLE));
        if !watched.is_empty() {
            // When the channel is full the listener waits, and the socket behind it takes the strain.
            let sender = outcomes.clone();
            kernel.watch(watched, move |commit| {
                _ = sender.blocking_send(Outcome::ForeignCommit(commit))
            })?;
        }
        let sender = outcomes.clone();
        let report = move |routing| _ = sender.blocking_send(Outcome::LoopbackRouting(routing));
        let (takeover, loopback_routing) =
            Takeover::start(observer.clone(), options.masquerade_mark, report)?;
        let sender = outcomes.clone();
        let delete_sources = Box::new(move |table, batch| {
            let (reply, was_deleted) = oneshot::channel();
            _ = sender.blocking_send(Outcome::SurplusSources(table, batch, reply));
            was_deleted.blocking_recv().unwrap_or(false)
        });
        let sender = outcomes.clone();
        let report_cookies =
            Box::new(move |counts| _ = sender.blocking_send(Outcome::CookieCounts(counts)));
        let sender = outcomes.clone();
        let report_survey = move |survey| _ = sender.blocking_send(Outcome::Survey(survey));
        let settings = dataplane::on_this_kernel(config.policy.clone(), missing);
        let fast_flows = FastFlows::default();
        let cleaner = Cleaner::start(observer.clone(), fast_flows.clone())?;
        let fast_path = config.fast_path.then(|| {
            let (flows, is_served) = (fast_flows.clone(), cleaner.is_served());
            FastPath::start(
                &host.links,
                config.early.kind,
                flows,
                is_served,
                observer.clone(),
            )
        });
        let driver = Self {
            reconciler: Reconciler::new(
                options,
                settings,
                view_of(&host, &loopback_routing),
                fastrand::u64(..),
            ),
            host,
            loopback_routing,
            node: None,
            kernel,
            early,
            fast_path: fast_path
                .transpose()
                .context("cannot start the fast path")?,
            hooks: IngressHooks::default(),
            counters: Counters::start(observer.clone(), delete_sources, report_cookies)
                .context("cannot start reading counters")?,
            surveyor: Surveyor::start(observer.clone(), report_survey)
                .context("cannot start watching for floods")?,
            steerer: Steerer::start(observer.clone(), fast_flows, outcomes.clone())
                .context("cannot start watching backends")?,
            followers: Followers::start(options, takeover, cleaner, observer, events)?,
            outcomes,
        };
        Ok((driver, receiver))
    }

    pub fn handle_host(&mut self, host: Host) {
        self.reconciler
            .handle_host(view_of(&host, &self.loopback_routing));
        if let Some(fast_path) = &self.fast_path {
            fast_path.set_links(&host.links);
        }
        self.host = host;
        self.followers
            .handle_host(&self.host, self.reconciler.cluster());
        self.tell_early_drop_of_links();
    }

    pub fn handle_outcome(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::GracePeriodOver => self.reconciler.handle_grace_period_over(),
            Outcome::Pins(purpose, pins, took) => self.reconciler.handle_pins(purpose, &pins, took),
            Outcome::LoopbackRouting(routing) => {
                self.reconciler.handle_host(view_of(&self.host, &routing));
                self.loopback_routing = routing;
            }
            Outcome::SurplusSources(table, batch, reply) => {
                let is_in_use = self.reconciler.table() == Some(table);
                _ = reply.send(is_in_use && self.kernel.commit(batch).is_ok());
            }
            Outcome::Survey(survey) => self.reconciler.handle_survey(survey, Instant::now()),
            Outcome::Steering(Report::Samples(samples)) => {
                self.reconciler.handle_samples(&samples, Instant::now())
            }
            Outcome::Steering(Report::Probe(result)) => {
                self.reconciler.handle_probe(result, Instant::now())
            }
            Outcome::Steering(Report::Count(counted, took)) => {
                self.reconciler.handle_count(counted, took, Instant::now())
            }
            Outcome::CookieCounts(mut counts) => {
                self.followers.add_cookies_of_bpf(&mut counts);
                (self.reconciler).handle_cookie_counts(&counts, Instant::now());
            }
            Outcome::ForeignCommit(None) => {
                tracing::info!(
                    "some nftables events went unheard; reading our table back to be sure"
                );
                self.reconciler.handle_lost_events(Instant::now());
            }
            Outcome::ForeignCommit(Some(commit)) if commit.port == self.early.netlink_port() => {}
            Outcome::ForeignCommit(Some(commit)) if commit.table == OFFLOAD_TABLE => {
                tracing::warn!(program = ?commit.program, "another program changed the cards' rules; repairing them");
                self.early.start_over();
                self.followers.offload_repaired();
            }
            Outcome::ForeignCommit(Some(ForeignCommit {
                table,
                generation,
                program,
                ..
            })) => {
                if self.reconciler.handle_foreign_commit(table, generation) {
                    tracing::warn!(
                        ?program,
                        "another program changed our tables; repairing them"
                    );
                }
            }
        }
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let early = self
            .early
            .next_settle()
            .filter(|_| self.reconciler.is_loaded());
        let deadlines = [
            self.reconciler.deadline(now),
            self.reconciler.clock_deadline(),
            early,
        ];
        deadlines.into_iter().flatten().min()
    }

    /// One round, if one is due. An error is one that no retry can mend.
    pub fn step(&mut self) -> anyhow::Result<()> {
        self.followers.round_begins();
        self.reconciler
            .handle_clock(Timestamp::now(), Instant::now());
        self.reconciler.handle_time(Instant::now());
        while let Some(command) = self.reconciler.poll_command() {
            self.carry_out(command);
        }
        // Before that, the early drop knows only some of the guards.
        if let Some(table) = self
            .reconciler
            .table()
            .filter(|_| self.reconciler.is_loaded())
        {
            self.hooks
                .settle(table, &mut self.kernel, &mut self.early)?;
        }
        while let Some(fact) = self.reconciler.poll_fact() {
            if let Fact::Loaded { table, .. } = fact {
                self.steerer.set_table(table);
            }
            self.followers
                .handle_fact(fact, &self.reconciler, &self.host, &self.counters);
        }
        (self.followers.cookies).settle(self.reconciler.cluster(), || self.early.bpf_links());
        self.followers.round_ends(self.early.is_loading());
        Ok(())
    }

    fn carry_out(&mut self, command: Command) {
        match command {
            Command::Read { with_lists } => {
                self.followers.load_begins();
                let mut found = self
                    .kernel
                    .read(self.counters.pause(), !self.followers.is_serving());
                if with_lists {
                    found = found.and_then(|found| self.kernel.read_lists(found));
                }
                self.hooks = found
                    .as_ref()
                    .map(IngressHooks::found_in)
                    .unwrap_or_default();
                self.early.start_over();
                self.reconciler.handle_found(found, Instant::now());
            }
            Command::Commit(batch) => self
                .reconciler
                .handle_committed(self.kernel.commit(batch), Instant::now()),
            Command::Check(batch) => self
                .reconciler
                .handle_checked(self.kernel.accepts(batch), Instant::now()),
            Command::Remove(tables) => self
                .reconciler
                .handle_removed(self.kernel.remove(&tables), Instant::now()),
            Command::WritePins(batch) => {
                if let Err(refusal) = self.kernel.commit(batch) {
                    tracing::warn!(
                        error = refusal.message,
                        "cannot write session affinity, so some clients may move"
                    );
                }
            }
            Command::ReadPins(table, PinPurpose::Inherit) => {
                let pins = pins_or_none(self.kernel.read_pins(table));
                self.reconciler
                    .handle_pins(PinPurpose::Inherit, &pins, Duration::ZERO);
            }
            Command::ReadPins(table, purpose) => {
                let (outcomes, asked) = (self.outcomes.clone(), Instant::now());
                dataplane::read_pins_in_background(table, move |pins| {
                    _ = outcomes.blocking_send(Outcome::Pins(
                        purpose,
                        pins_or_none(pins),
                        asked.elapsed(),
                    ));
                });
            }
            Command::StartGracePeriod => {
                let outcomes = self.outcomes.clone();
                tokio::task::spawn_blocking(move || {
                    dataplane::wait_for_grace_period();
                    _ = outcomes.blocking_send(Outcome::GracePeriodOver);
                });
            }
            Command::SetPlan(service, plan) => {
                self.early.set_plan(&service, &plan);
                self.followers.cleaner.expect_guards(&plan.frontends);
            }
            Command::SetList(name, state) => {
                self.early.set_list(&name, state.addresses().cloned());
                self.followers.cleaner.expect_list(name, state);
            }
            Command::SetVigilance(vigilance) => self.surveyor.set_vigilance(vigilance),
            Command::Steer(order) => self.steerer.carry_out(order),
            Command::SetNode(node) => {
                self.early.set_node(&node);
                self.followers.cleaner.expect_node(node.clone());
                self.node = Some(node);
                self.tell_early_drop_of_links();
            }
        }
    }

    fn tell_early_drop_of_links(&mut self) {
        if let Some(node) = &self.node {
            let addresses = node_addresses(self.reconciler.cluster());
            self.early.set_links(&self.host, node, &addresses);
        }
    }
}

impl View for Driver {
    fn cluster(&self) -> &Cluster {
        self.reconciler.cluster()
    }

    fn acknowledged(&self, service: &ObjectId) -> Option<Arc<Plan>> {
        self.reconciler.acknowledged(service).cloned()
    }

    fn is_pending(&self, service: &ObjectId) -> bool {
        self.reconciler.is_pending(service)
    }

    fn node(&self) -> Arc<NodeView> {
        self.node.clone().unwrap_or_default()
    }
}

/// The addresses that the cluster knows this node by.
pub fn node_addresses(cluster: &Cluster) -> Vec<IpAddr> {
    let of_node = cluster.node().addresses.iter().copied();
    of_node.chain(cluster.settings().node_address).collect()
}

fn view_of(host: &Host, loopback_routing: &LoopbackRouting) -> HostView {
    HostView {
        loopback_routing: loopback_routing.clone(),
        ..host.view()
    }
}

fn pins_or_none(pins: std::io::Result<SetDump>) -> SetDump {
    pins.inspect_err(|error| tracing::warn!(%error, "cannot read session affinity"))
        .unwrap_or_default()
}
