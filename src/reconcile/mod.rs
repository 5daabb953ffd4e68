//! Decides what to write to the kernel, and when. Does no I/O, and reads no clock.
//!
//! Pass each input to its `handle_*` method. Call [`Reconciler::handle_time`] whenever
//! [`Reconciler::deadline`] has come, which does one bounded round of work. After any of these,
//! take all that [`Reconciler::poll_command`] and [`Reconciler::poll_fact`] give.

mod clock;
mod floods;
mod inbox;
mod list_moves;
mod outcomes;
mod protocol;
mod quarantine;
mod queue;
mod repair;
mod round;
mod steering;
mod writer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};

pub use protocol::{Command, Fact, PinPurpose, Refusal, RepairCause, Transition};

use crate::flood::{FloodWatch, Survey, Vigilance};
use crate::model::{Backoff, Change, Kind, ListName, ObjectId};
use crate::plan::{Cluster, HostView, NodeView, Plan, Settings, Touched};
use crate::steering::Helm;
use crate::table::{Epoch, Options};
use crate::wire::nft::{Batch, Table};
use clock::Clock;
use inbox::Inbox;
use list_moves::ListMoves;
use quarantine::{Bisection, Quarantine};
use queue::Urgency;
use repair::Repairs;
use writer::{Transaction, Writer};

/// What is known of the kernel.
#[derive(Debug)]
enum Kernel {
    /// The first lists are not in, so nothing may be written.
    Untouched,
    /// It is read when a repair is due.
    Unknown,
    /// The outcome of a `Read` or a `Remove` is awaited.
    Reading,
    Bisecting(Bisection),
    Known(Box<Known>),
}

#[derive(Debug)]
struct Known {
    writer: Writer,
    load: Load,
    /// Tables that go on serving until the load ends.
    predecessors: Vec<Table>,
    in_flight: Option<Transaction>,
    /// The Services that a load writes after all the others.
    last: Vec<Arc<ObjectId>>,
    /// What the grace period under way will settle.
    settling: Option<Epoch>,
    /// Rewritten pins, of which each round writes one batch.
    pins: Vec<Batch>,
    /// Since when some changed timeouts have waited for a reading of the pins.
    retimed_at: Option<Instant>,
}

impl Known {
    fn load_services(&mut self, services: Vec<Arc<ObjectId>>, cluster: &Cluster) {
        for service in &services {
            self.writer.mark(service, Urgency::Backlog, cluster);
        }
        self.load = Load::Services(services.into_iter().collect());
    }
}

/// After the table is read, everything is compared with it once.
#[derive(Debug)]
enum Load {
    Structure,
    /// With the Services that are still to come.
    Services(HashSet<Arc<ObjectId>>),
    Leftovers,
    /// Until each list is as new as it was when the table was read.
    Lists,
    Done,
}

/// What has changed since the last round.
#[derive(Debug, Default)]
struct News {
    any: bool,
    node: bool,
    /// The digest of the lists and policies may differ.
    firewall: bool,
    lists: BTreeSet<ListName>,
    /// Those whose own objects differ.
    services: Vec<Arc<ObjectId>>,
    /// Those that have or had a slow start, and whose endpoints may differ.
    warming: Vec<Arc<ObjectId>>,
}

/// What the ruleset has been told, and the kernel has not acknowledged yet.
#[derive(Debug, Default)]
struct Unacknowledged {
    node: Option<Arc<NodeView>>,
    /// For each list, the first transaction that came after its oldest such edit.
    lists: BTreeMap<ListName, Epoch>,
}

/// The facts that wait for a grace period to end.
#[derive(Debug, Default)]
struct Grace {
    running: Option<Vec<Fact>>,
    next: Vec<Fact>,
}

#[derive(Debug)]
pub struct Reconciler {
    options: Options,
    cluster: Cluster,
    host: HostView,
    /// As the ruleset was last told. `None` before the first round.
    node: Option<Arc<NodeView>>,
    floods: FloodWatch,
    helm: Helm,
    early_survey: Option<Survey>,
    /// As the latest [`Command::SetVigilance`] had it.
    vigilance: Vigilance,
    clock: Clock,
    list_moves: ListMoves,
    inbox: Inbox,
    news: News,
    unacknowledged: Unacknowledged,

    kernel: Kernel,
    acknowledged: HashMap<Arc<ObjectId>, Arc<Plan>>,
    /// The digest of the lists and policies that the kernel last held in full.
    policy_digest: u32,
    has_caught_up: bool,
    /// As the latest [`Fact::RoundEnded`] had it.
    is_reported_caught_up: bool,
    is_reading_pins: bool,
    grace: Grace,

    repairs: Repairs,
    quarantine: Quarantine,
    /// The kernel has refused a list, so the one before stays in force for now.
    lists_paused: Option<(Instant, Backoff)>,
    shunned: Option<Table>,
    rng: fastrand::Rng,

    commands: VecDeque<Command>,
    facts: VecDeque<Fact>,
    /// What has passed `list_moves`, for the simulation to judge packets by.
    #[cfg(test)]
    pub passed: Vec<Change>,
}

impl Reconciler {
    /// `seed` spreads the retries of many nodes over time.
    pub fn new(options: Options, settings: Settings, host: HostView, seed: u64) -> Self {
        let clock = Clock::default();
        let mut cluster = Cluster::new(settings, options.ipv6, clock.time());
        cluster.set_local_addresses(host.local());
        Self {
            options,
            cluster,
            host,
            node: None,
            floods: FloodWatch::default(),
            helm: Helm::default(),
            early_survey: None,
            vigilance: Vigilance::default(),
            clock,
            list_moves: ListMoves::default(),
            inbox: Inbox::default(),
            news: News::default(),
            unacknowledged: Unacknowledged::default(),
            kernel: Kernel::Untouched,
            acknowledged: HashMap::default(),
            policy_digest: 0,
            has_caught_up: false,
            is_reported_caught_up: false,
            is_reading_pins: false,
            grace: Grace::default(),
            repairs: Repairs::default(),
            quarantine: Quarantine::default(),
            lists_paused: None,
            shunned: None,
            rng: fastrand::Rng::with_seed(seed),
            commands: VecDeque::new(),
            facts: VecDeque::new(),
            #[cfg(test)]
            passed: Vec::new(),
        }
    }

    pub fn handle_change(&mut self, change: Change, now: Instant) {
        if matches!(self.kernel, Kernel::Untouched) {
            return self.pass_on(change);
        }
        for change in self.list_moves.offer(change, self.cluster.objects(), now) {
            self.pass_on(change);
        }
        self.news.any |= self.is_reported_caught_up && !self.list_moves.is_empty();
    }

    fn pass_on(&mut self, change: Change) {
        #[cfg(test)]
        self.passed.push(change.clone());
        if !self.is_loaded() && self.inbox.is_empty() {
            return self.take_in(change);
        }
        for change in self.inbox.offer(change, &self.cluster) {
            self.take_in(change);
        }
    }

    fn take_in(&mut self, change: Change) {
        if change == Change::Synced && matches!(self.kernel, Kernel::Untouched) {
            self.read();
        }
        let mut touched = Touched::default();
        self.cluster.take_in(change, &mut touched);
        self.follow(touched);
    }

    /// Must come between taking changes in and planning any Service.
    fn revise(&mut self) {
        let mut touched = Touched::default();
        self.cluster.revise(&mut touched);
        self.follow(touched);
    }

    fn follow(&mut self, touched: Touched) {
        let is_endpoints = |kind: Kind| matches!(kind, Kind::EndpointSlice | Kind::Endpoints);
        let only_endpoints =
            !touched.objects.is_empty() && touched.objects.iter().all(|it| is_endpoints(it.0));
        for service in &touched.services {
            self.note_for_steering(service);
            if only_endpoints {
                self.mark(service, Urgency::Ordinary);
            } else {
                self.replan(service);
            }
        }
        self.news.any |= !touched.objects.is_empty() || self.cluster.needs_revision();
        self.news.firewall |= !touched.lists.is_empty();
        self.news.lists.extend(touched.lists);
        for (kind, id) in touched.objects {
            self.news.node |= matches!(kind, Kind::Node | Kind::PeerNode | Kind::ServiceCidr);
            self.news.firewall |= kind == Kind::SourceRangePolicy;
            self.news
                .services
                .extend((kind == Kind::Service).then(|| id.clone()));
            self.facts.push_back(Fact::ObjectChanged(kind, id));
        }
    }

    pub fn handle_host(&mut self, host: HostView) {
        if self.host != host {
            for service in self.cluster.set_local_addresses(host.local()) {
                self.replan(&service);
            }
            self.host = host;
            self.news.node = true;
            self.news.any = true;
        }
    }

    /// Another program's commit touched a table of ours. False if that needs no repair.
    pub fn handle_foreign_commit(&mut self, table: Table, generation: u32) -> bool {
        self.table().is_none_or(|ours| ours == table) && self.repairs.handle_drift(generation)
    }

    pub fn handle_lost_events(&mut self, now: Instant) {
        self.repairs.handle_doubt(now, &mut self.rng);
    }

    pub fn handle_grace_period_over(&mut self) {
        self.facts
            .extend(self.grace.running.take().unwrap_or_default());
        if let Kernel::Known(known) = &mut self.kernel
            && let Some(epoch) = known.settling.take()
        {
            known.writer.ruleset.handle_settled(epoch);
            known.writer.unpark(&self.cluster);
        }
        self.start_grace_period();
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub fn poll_fact(&mut self) -> Option<Fact> {
        self.facts.pop_front()
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The Service's plan as the kernel last acknowledged it.
    pub fn acknowledged(&self, service: &ObjectId) -> Option<&Arc<Plan>> {
        self.acknowledged.get(service)
    }

    pub fn is_pending(&self, service: &ObjectId) -> bool {
        match self.known() {
            Some(known) if !matches!(known.load, Load::Structure) => {
                known.writer.is_pending(service) || self.inbox.holds(service)
            }
            _ => true,
        }
    }

    /// The table that is in use, if what it holds is known.
    pub fn table(&self) -> Option<Table> {
        self.known().map(|known| known.writer.ruleset.table())
    }

    pub fn is_loaded(&self) -> bool {
        self.known()
            .is_some_and(|known| matches!(known.load, Load::Done))
    }

    /// The kernel has acknowledged every change so far.
    pub fn is_caught_up(&self) -> bool {
        let is_written = |known: &Known| known.in_flight.is_none() && !known.writer.has_pending();
        self.is_loaded()
            && !self.news.any
            && self.inbox.is_empty()
            && self.list_moves.is_empty()
            && self.unacknowledged.lists.is_empty()
            && self.known().is_some_and(is_written)
    }

    /// Nothing is left to do, not even deleting what is no longer used.
    pub fn is_idle(&self) -> bool {
        let is_tidy = |known: &Known| {
            let ruleset = &known.writer.ruleset;
            !ruleset.has_garbage() && !ruleset.has_stale_lists() && known.pins.is_empty()
        };
        self.is_caught_up() && self.grace.running.is_none() && self.known().is_some_and(is_tidy)
    }

    /// How many objects are left out through a fault, their own or the kernel's.
    pub fn skipped(&self) -> usize {
        self.cluster.objects().skipped() + self.quarantine.count()
    }

    pub fn policy_digest(&self) -> u32 {
        self.policy_digest
    }

    pub fn keeps_policies(&self) -> bool {
        (self.cluster.firewall()).keeps_anything(self.cluster.objects())
    }

    fn known(&self) -> Option<&Known> {
        match &self.kernel {
            Kernel::Known(known) => Some(known),
            _ => None,
        }
    }

    /// Until the structure is in, nothing is marked, since every Service will be then.
    fn mark(&mut self, service: &Arc<ObjectId>, urgency: Urgency) {
        if let Kernel::Known(known) = &mut self.kernel
            && !matches!(known.load, Load::Structure)
        {
            known.writer.mark(service, urgency, &self.cluster);
        }
    }

    /// For a change that may bear on the Service's guard, or on which frontends it has.
    fn replan(&mut self, service: &Arc<ObjectId>) {
        self.quarantine.retry(service);
        if let Kernel::Known(known) = &mut self.kernel {
            known.writer.abandon(service);
            if let Load::Services(remaining) = &mut known.load
                && known.writer.is_restless(service)
            {
                remaining.remove(service);
            }
        }
        let is_served = self.acknowledged.contains_key(service);
        self.mark(
            service,
            if is_served {
                Urgency::Urgent
            } else {
                Urgency::Ordinary
            },
        );
    }

    fn read(&mut self) {
        self.kernel = Kernel::Reading;
        let with_lists = self.cluster.wants_kept_restrictions();
        self.commands.push_back(Command::Read { with_lists });
    }

    /// A grace period settles only what was committed before it began.
    fn start_grace_period(&mut self) {
        let known = match &mut self.kernel {
            Kernel::Known(known) => Some(known),
            _ => None,
        };
        let is_wanted = !self.grace.next.is_empty()
            || known
                .as_ref()
                .is_some_and(|it| it.writer.awaits_grace_period());
        let must_wait =
            self.grace.running.is_some() || known.as_ref().is_some_and(|it| it.in_flight.is_some());
        if is_wanted && !must_wait {
            if let Some(known) = known {
                known.settling = Some(known.writer.ruleset.epoch());
            }
            self.grace.running = Some(std::mem::take(&mut self.grace.next));
            self.commands.push_back(Command::StartGracePeriod);
        }
    }
}
