//! The real reconciler, a model kernel, and all that can go wrong between them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Fault;
use jiff::SignedDuration;

use super::followers::{Connections, Followers};
use super::kernel::ModelKernel;
use super::objects::{NODE_ADDRESSES, Objects, POD_RANGES, UPLINK};
use super::oracle::Oracle;
use super::packet::DynamicElements;
use crate::model::{Change, Kind, ObjectId, PerFamily, Pick, Selector};
use crate::plan::{HostView, OutsideLink, PodDetector, Settings};
use crate::reconcile::{Command, Fact, Reconciler, Refusal};
use crate::table::{BUDGET, Options, TABLES};
use crate::wire::Message;
use crate::wire::nft::numbers::NAME;
use crate::wire::nft::{Batch, Operation, SetDump};

pub type Outcome = Result<(), String>;

pub struct World {
    pub objects: Objects,
    pub oracle: Oracle,
    pub reconciler: Reconciler,
    pub followers: Followers,
    pub connections: Connections,
    pub options: Options,
    seed: u64,
    /// What a restart lists.
    stored: BTreeMap<(Kind, ObjectId), Change>,
    /// The states that a packet in flight may have begun in. The last is the current one.
    pub states: Vec<Rc<ModelKernel>>,
    /// The first state that is left when the grace period under way ends.
    grace: Option<usize>,
    pub dynamic: DynamicElements,
    pub now: Instant,
    /// Commits are refused and replies lost, now and then.
    pub is_unreliable: bool,
    /// The kernel refuses to add elements to the sets whose names hold this.
    pub poisoned: Option<&'static str>,
    pub fault: Option<Fault>,
    pub events: usize,
    pub is_ready: bool,
}

/// Pods are told by their addresses, by their links, or not at all.
fn settings(seed: u64) -> Settings {
    let pod_ranges = PerFamily::from_fn(|family| POD_RANGES[family as usize].parse().ok());
    Settings {
        service_metrics: Some(Selector::default()),
        // A Service that asks for hashing itself gets a table that is too long to simulate.
        default_pick: [Pick::Random, Pick::SourceHash, Pick::Random, Pick::FlowHash]
            [seed as usize / 2 % 4],
        pod_detector: match seed % 5 {
            0 => PodDetector::default(),
            1 => PodDetector::InterfaceNamePrefix("veth".into()),
            _ => PodDetector::ClusterCidr(pod_ranges),
        },
        ..Settings::default()
    }
}

pub fn node_addresses() -> [IpAddr; 2] {
    NODE_ADDRESSES.map(|it| it.parse().unwrap())
}

fn host(seed: u64) -> HostView {
    HostView {
        own_addresses: node_addresses().into(),
        outside_links: vec![OutsideLink {
            name: UPLINK.into(),
            doubtful_networks: None,
            has_guests: seed % 4 == 3,
        }],
        ..HostView::default()
    }
}

fn reconciler(seed: u64, options: Options) -> Reconciler {
    Reconciler::new(options, settings(seed), host(seed), 1)
}

fn refusal(errno: i32) -> Refusal {
    Refusal {
        errno,
        message: format!("errno {errno}"),
    }
}

impl World {
    pub fn new(seed: u64, options: Options, fault: Option<Fault>) -> Self {
        let objects = Objects::new(seed);
        let mut world = Self {
            oracle: Oracle::new(settings(seed), host(seed), objects.time),
            objects,
            reconciler: reconciler(seed, options),
            followers: Followers::new(),
            connections: Connections::default(),
            seed,
            options,
            stored: BTreeMap::new(),
            states: vec![Rc::default()],
            grace: None,
            dynamic: DynamicElements::new(),
            now: Instant::now(),
            is_unreliable: false,
            poisoned: None,
            fault,
            events: 0,
            is_ready: false,
        };
        world.restart(&[]);
        world
    }

    pub fn kernel(&self) -> &ModelKernel {
        self.states.last().unwrap()
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.objects.rng.u32(..odds) == 0
    }

    pub fn apply(&mut self, changes: Vec<Change>) {
        for change in changes {
            match &change {
                Change::Apply(parsed) => self
                    .stored
                    .insert((parsed.kind, parsed.id.clone()), change.clone()),
                Change::Delete(kind, id) => self.stored.remove(&(*kind, id.clone())),
                _ => None,
            };
            self.reconciler.handle_change(change, self.now);
        }
        self.tell_oracle();
    }

    /// A change counts from when the reconciler stops holding it back for a missing list.
    fn tell_oracle(&mut self) {
        self.oracle
            .apply(std::mem::take(&mut self.reconciler.passed));
    }

    /// Kills the process, whatever it was doing. The next cannot read the `unreadable` kinds.
    pub fn restart(&mut self, unreadable: &[Kind]) {
        (self.reconciler, self.grace) = (reconciler(self.seed, self.options), None);
        self.followers = Followers::new();
        self.reconciler.handle_clock(self.objects.time, self.now);
        self.oracle.start_over(self.objects.time);
        self.oracle.lists_are_unreadable |= unreadable.contains(&Kind::SourceRangeList);
        self.is_ready = false;
        let listed = self
            .stored
            .iter()
            .filter(|(key, _)| !unreadable.contains(&key.0))
            .map(|it| it.1.clone());
        for change in listed
            .chain(unreadable.iter().copied().map(Change::Unreadable))
            .chain([Change::Synced])
        {
            self.reconciler.handle_change(change, self.now);
        }
        self.tell_oracle();
    }

    /// Another program deletes something of ours.
    pub fn tamper(&mut self) {
        let (mut next, rng) = (self.kernel().clone(), &mut self.objects.rng);
        let Some(table) = next.tables.first_mut() else {
            return;
        };
        let name = TABLES.into_iter().find(|it| it.name == table.name).unwrap();
        let filled = table
            .sets
            .iter()
            .filter(|(name, set)| !set.elements.is_empty() && !name.contains('/'));
        let set = rng.choice(Vec::from_iter(filled.map(|it| it.0.clone())));
        match (rng.u8(..8), set) {
            (0, _) => next.tables.clear(),
            (1..3, Some(set)) => table.set_mut(&set).unwrap().elements.clear(),
            (3..5, Some(set)) => _ = table.set_mut(&set).unwrap().elements.pop_last(),
            _ => {
                if let Some(chain) = rng.choice(table.chains.keys()).cloned() {
                    let chain = table.chain_mut(&chain).unwrap();
                    (chain.dump.rules, chain.programs) = Default::default();
                }
            }
        }
        next.generation += 1;
        match self.fault {
            Some(Fault::TamperingGoesUnheard) => {}
            _ if rng.bool() => self.reconciler.handle_lost_events(self.now),
            _ => _ = self.reconciler.handle_foreign_commit(name, next.generation),
        }
        self.oracle.excuses_losses = true;
        self.states.push(next.into());
    }

    /// Carries out one command, or else does one round. False if there was nothing to do.
    pub fn step(&mut self) -> Result<bool, String> {
        while let Some(fact) = self.reconciler.poll_fact() {
            self.is_ready |= matches!(
                fact,
                Fact::RoundEnded {
                    caught_up: true,
                    ..
                }
            );
            if self.fault != Some(Fault::ListEditsCutNothing)
                || !matches!(fact, Fact::ListSettled(..))
            {
                self.followers.handle_fact(fact);
            }
        }
        if self.one_in(4) {
            self.followers.sweep(&mut self.connections, &self.oracle)?;
        }
        if let Some(command) = self.reconciler.poll_command() {
            return self.carry_out(command).map(|()| true);
        }
        self.reconciler.handle_clock(self.objects.time, self.now);
        let is_due = self
            .reconciler
            .deadline(self.now)
            .is_some_and(|deadline| deadline <= self.now);
        self.reconciler.handle_time(self.now);
        self.tell_oracle();
        Ok(is_due)
    }

    pub fn end_grace_period(&mut self) -> bool {
        let Some(first) = self.grace.take() else {
            return false;
        };
        if self.fault != Some(Fault::GracePeriodEndsEarly) {
            self.states.drain(..first);
        }
        self.reconciler.handle_grace_period_over();
        true
    }

    /// Entries end on whole seconds, and the kernel and the daemon may differ on one that is about
    /// to. So time never stops near those.
    pub fn pass_time(&mut self, mut time: Duration) {
        while !(100..900).contains(&(self.objects.time + time).subsec_millisecond()) {
            time += Duration::from_millis(100);
        }
        self.now += time;
        self.objects.time += time;
        self.oracle.set_time(self.objects.time);
        let expired = self.kernel().at(self.objects.time);
        self.states.extend(expired.map(Rc::new));
    }

    /// Changes the time of day alone. The kernel's timeouts take no notice.
    pub fn set_clock(&mut self, jump: SignedDuration) {
        self.objects.time += jump;
        self.oracle.set_time(self.objects.time);
        self.states = vec![self.kernel().with_clock_moved(jump).into()];
    }

    /// Runs until there is nothing left to do.
    pub fn come_to_rest(&mut self) -> Outcome {
        for _ in 0..100_000 {
            if self.step()? || self.end_grace_period() {
                continue;
            }
            // A timeout that was written late runs out late, and the daemon waits for that.
            let next_expiry = self.reconciler.cluster().firewall().next_expiry();
            if next_expiry.is_some_and(|it| it <= self.objects.time) {
                self.pass_time(Duration::from_millis(100));
                continue;
            }
            let Some(deadline) = self.reconciler.deadline(self.now) else {
                if !self.reconciler.is_idle() {
                    return Err("it is stuck".into());
                }
                self.followers.sweep(&mut self.connections, &self.oracle)?;
                self.states.drain(..self.states.len() - 1);
                self.oracle.come_to_rest();
                return self.connections.check_that_none_is_refused(&self.oracle);
            };
            self.pass_time(deadline - self.now);
        }
        Err("it never comes to rest".into())
    }

    /// A node that starts now, on an empty kernel.
    pub fn fresh_twin(&self) -> Result<Self, String> {
        let mut twin = Self::new(self.seed, self.options, None);
        twin.objects.time = self.objects.time;
        twin.stored = self.stored.clone();
        twin.restart(&[]);
        twin.come_to_rest().map(|()| twin)
    }

    fn carry_out(&mut self, command: Command) -> Outcome {
        match command {
            Command::Read { with_lists } => self.reconciler.handle_found(
                Ok(self.kernel().read(with_lists, self.objects.time)),
                self.now,
            ),
            Command::Commit(batch) => return self.commit(batch),
            Command::Check(batch) => self
                .reconciler
                .handle_checked(self.after(batch).is_ok(), self.now),
            Command::ReadPins(_, purpose) => {
                self.reconciler
                    .handle_pins(purpose, &SetDump::default(), Duration::ZERO)
            }
            Command::Remove(tables) => {
                let mut next = self.kernel().clone();
                next.tables
                    .retain(|table| !tables.iter().any(|it| it.name == table.name));
                // Removal waits for the packets in the table to leave it.
                (self.states, self.grace) = (vec![next.into()], self.grace.map(|_| 0));
                self.reconciler.handle_removed(Ok(()), self.now);
            }
            Command::StartGracePeriod => self.grace = Some(self.states.len() - 1),
            Command::SetList(..)
                if self.fault == Some(Fault::ListsAreToldOnce) && self.is_ready => {}
            other => self.followers.handle_command(other),
        }
        Ok(())
    }

    fn after(&self, batch: Batch) -> Result<(ModelKernel, usize), i32> {
        let is = |message: &Message, operation: Operation, set: &str| {
            message.kind == operation.kind()
                && message
                    .attributes
                    .text(NAME)
                    .is_some_and(|it| it.contains(set))
        };
        let messages = batch.clone().into_messages();
        if self.poisoned.is_some_and(|set| {
            Message::split(&messages).any(|it| is(&it, Operation::AddElements, set))
        }) {
            return Err(libc::ENFILE);
        }
        let is_lost = |message: &Message| match self.fault {
            Some(Fault::GarbageIsKept) => is(message, Operation::DeleteElements, "filter-defaults"),
            _ => false,
        };
        let (mut next, events) = self.kernel().after(batch, self.objects.time, is_lost)?;
        if self.fault == Some(Fault::LookupsAreNotRepeated) {
            for name in ["nat-prerouting", "frontend4", "route4"] {
                let Ok(chain) = next.tables[0].chain_mut(name) else {
                    continue;
                };
                // Only the last of each lookup stays, and the shortcut counts as a first attempt.
                let mut later = vec![vec!["shortcuts4".to_owned()]];
                chain.programs.reverse();
                chain.programs.retain(|rule| {
                    let is_repeated = !rule.sets.is_empty() && later.contains(&rule.sets);
                    later.push(rule.sets.clone());
                    !is_repeated
                });
                chain.programs.reverse();
            }
        }
        Ok((next, events))
    }

    fn commit(&mut self, batch: Batch) -> Outcome {
        let mishap = if self.is_unreliable {
            self.objects.rng.u8(..60)
        } else {
            u8::MAX
        };
        let outcome = match self.after(batch) {
            _ if mishap == 0 => Err(libc::ENOMEM),
            Err(errno) if !self.oracle.excuses_losses => {
                return Err(format!("the kernel refused a commit with errno {errno}"));
            }
            Err(errno) => Err(errno),
            Ok((_, events)) if events > BUDGET + BUDGET / 4 => {
                return Err(format!("a transaction made {events} events"));
            }
            Ok((next, events)) => {
                self.events += events;
                self.states.push(next.into());
                self.send_packets(6)?;
                if mishap == 1 { Err(libc::EIO) } else { Ok(()) }
            }
        };
        self.reconciler
            .handle_committed(outcome.map_err(refusal), self.now);
        Ok(())
    }
}
