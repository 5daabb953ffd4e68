//! The real reconciler, a model kernel, and all that can go wrong between them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Fault;
use super::kernel::ModelKernel;
use super::objects::{NODE_ADDRESSES, Objects, SOURCES};
use super::oracle::Oracle;
use super::packet::{DynamicElements, Fate, Flight, Packet};
use crate::model::{Change, Family, Kind, ObjectId, Selector};
use crate::policy::{FrontendKey, Settings};
use crate::reconcile::{Command, Fact, Reconciler, Refusal};
use crate::ruleset::{BUDGET, HostView, Options, Set, TABLES};
use crate::wire::Message;
use crate::wire::nft::numbers::NAME;
use crate::wire::nft::{Batch, Operation, SetDump};

pub type Outcome = Result<(), String>;

pub struct World {
    pub objects: Objects,
    pub oracle: Oracle,
    pub reconciler: Reconciler,
    pub options: Options,
    /// What a restart lists.
    stored: BTreeMap<(Kind, ObjectId), Change>,
    /// The states that a packet in flight may have begun in. The last is the current one.
    states: Vec<Rc<ModelKernel>>,
    /// The first state that is left when the grace period under way ends.
    grace: Option<usize>,
    dynamic: DynamicElements,
    now: Instant,
    /// Commits are refused and replies lost, now and then.
    pub is_unreliable: bool,
    /// The kernel refuses to add elements to the sets whose names hold this.
    pub poisoned: Option<&'static str>,
    fault: Option<Fault>,
    pub events: usize,
    pub is_ready: bool,
}

fn settings() -> Settings {
    Settings {
        service_metrics: Some(Selector::default()),
        ..Settings::default()
    }
}

fn node_addresses() -> [IpAddr; 2] {
    NODE_ADDRESSES.map(|it| it.parse().unwrap())
}

fn reconciler(options: Options) -> Reconciler {
    let host = HostView {
        own_addresses: node_addresses().into(),
        outside_links: vec![crate::policy::OutsideLink {
            name: "eth0".into(),
            doubtful_networks: None,
        }],
        ..HostView::default()
    };
    Reconciler::new(options, settings(), host, 1)
}

fn refusal(errno: i32) -> Refusal {
    Refusal {
        errno,
        message: format!("errno {errno}"),
    }
}

impl World {
    pub fn new(seed: u64, options: Options, fault: Option<Fault>) -> Self {
        let mut world = Self {
            objects: Objects::new(seed),
            oracle: Oracle::new(settings()),
            reconciler: reconciler(options),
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
        self.oracle.apply(&changes);
        for change in changes {
            match &change {
                Change::Apply(parsed) => self
                    .stored
                    .insert((parsed.kind, parsed.id.clone()), change.clone()),
                Change::Delete(kind, id) => self.stored.remove(&(*kind, id.clone())),
                _ => None,
            };
            self.reconciler.handle_change(change);
        }
    }

    /// Kills the process, whatever it was doing. The next cannot read the `unreadable` kinds.
    pub fn restart(&mut self, unreadable: &[Kind]) {
        (self.reconciler, self.grace) = (reconciler(self.options), None);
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
            self.reconciler.handle_change(change);
        }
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
        }
        if let Some(command) = self.reconciler.poll_command() {
            return self.carry_out(command).map(|()| true);
        }
        let is_due = self
            .reconciler
            .deadline(self.now)
            .is_some_and(|deadline| deadline <= self.now);
        self.reconciler.handle_time(self.now);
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

    pub fn pass_time(&mut self, time: Duration) {
        self.now += time;
    }

    /// Runs until there is nothing left to do.
    pub fn come_to_rest(&mut self) -> Outcome {
        for _ in 0..100_000 {
            if self.step()? || self.end_grace_period() {
                continue;
            }
            let Some(deadline) = self.reconciler.deadline(self.now) else {
                self.states.drain(..self.states.len() - 1);
                self.oracle.come_to_rest();
                return if self.reconciler.is_idle() {
                    Ok(())
                } else {
                    Err("it is stuck".into())
                };
            };
            self.now = deadline;
        }
        Err("it never comes to rest".into())
    }

    /// A node that starts now, on an empty kernel.
    pub fn fresh_twin(&self) -> Result<Self, String> {
        let mut twin = Self::new(0, self.options, None);
        twin.apply(self.stored.values().cloned().collect());
        twin.come_to_rest().map(|()| twin)
    }

    fn carry_out(&mut self, command: Command) -> Outcome {
        match command {
            Command::Read => self
                .reconciler
                .handle_found(Ok(self.kernel().read()), self.now),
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
            Command::WritePins(_)
            | Command::SetGuards(..)
            | Command::SetList(..)
            | Command::SetNode(_) => {}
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
            Some(Fault::GarbageIsKept) => {
                is(message, Operation::DeleteElements, Set::Defaults.name())
            }
            _ => false,
        };
        let (mut next, events) = self.kernel().after(batch, is_lost)?;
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

    pub fn send_packets(&mut self, count: usize) -> Outcome {
        let frontends = self.oracle.frontends();
        for _ in 0..count.min(count * frontends.len()) {
            let key = *self.objects.rng.choice(&frontends).unwrap();
            let sources = SOURCES
                .map(|it| it.parse().unwrap())
                .into_iter()
                .filter(|&it| Family::of(it) == key.family());
            let source = self.objects.rng.choice(Vec::from_iter(sources)).unwrap();
            let (packet, fate) = self.send(source, key)?;
            self.oracle.judge(key, &packet, fate)?;
        }
        Ok(())
    }

    /// The packet begins in any state that no grace period has put behind us.
    pub fn send(&mut self, source: IpAddr, key: FrontendKey) -> Result<(Packet, Fate), String> {
        let (rng, local_addresses) = (&mut self.objects.rng, node_addresses());
        let address = if key.is_node_port() {
            local_addresses[key.family() as usize]
        } else {
            key.address
        };
        let packet = Packet {
            source: SocketAddr::new(source, rng.u16(1024..)),
            target: SocketAddr::new(address, key.port),
            protocol: key.protocol,
            priority: rng.u32(..2),
        };
        let age = if rng.bool() {
            1
        } else {
            rng.usize(..self.states.len())
        };
        let mut flight = Flight {
            states: &self.states[(self.states.len() - 1).saturating_sub(age)..],
            pace: rng.u32(1..8),
            may_miss: true,
            dynamic: &mut self.dynamic,
            local_addresses: &local_addresses,
            rng,
            packet,
            sent_to: None,
            mark: 0,
            connection_mark: 0,
        };
        let fate = flight.run();
        // While a table is being replaced, one may borrow the priority and the other see the packet out.
        let has_its_priority = flight.packet.priority == packet.priority
            || self.states.iter().any(|it| it.tables.len() > 1);
        let keeps_mark = flight.connection_mark != 0;
        self.dynamic
            .retain(|(_, set, _), _| set != Set::SavedPriorities.name().as_bytes());
        if matches!(fate, Fate::Sent { .. }) && !has_its_priority && !self.oracle.excuses_losses {
            return Err(format!("{packet:?} lost its priority"));
        }
        if matches!(fate, Fate::Sent { .. }) && keeps_mark && !self.oracle.excuses_losses {
            return Err(format!("{packet:?} left its connection marked"));
        }
        Ok((packet, fate))
    }
}
