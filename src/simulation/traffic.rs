//! Sends packets at the model kernel, and has the oracle judge what becomes of them.

use std::net::{IpAddr, SocketAddr};

use super::objects::{CLIENTS, UPLINK};
use super::oracle;
use super::packet::{Fate, Flight, Packet};
use super::world::{Outcome, World, node_addresses};
use crate::model::{Family, FrontendKey, Protocol};

/// The way that a packet takes through the node.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    Plain,
    ThroughBpf,
    ThroughEarlyChain,
    /// Conntrack calls it invalid, so it meets the screen and no NAT chain.
    Invalid,
}

impl World {
    pub fn send_packets(&mut self, count: usize) -> Outcome {
        let frontends = self.oracle.frontends();
        for _ in 0..count.min(count * frontends.len()) {
            let key = *self.objects.rng.choice(&frontends).unwrap();
            let clients =
                &CLIENTS[CLIENTS.len() / 2 * key.family() as usize..][..CLIENTS.len() / 2];
            let (source, link) = *self.objects.rng.choice(clients).unwrap();
            let packet = self.packet(source.parse().unwrap(), link, key);
            let paths = [
                Path::Plain,
                Path::Plain,
                Path::ThroughBpf,
                Path::ThroughEarlyChain,
                Path::Invalid,
            ];
            match self.objects.rng.choice(paths).unwrap() {
                Path::Invalid => self.send_invalid(key, packet)?,
                path => self.connect(key, packet, path)?,
            }
        }
        Ok(())
    }

    /// For a node that is at rest: the kernel drops just what `explain` would say it does.
    pub fn compare_with_the_decision(&mut self) -> Outcome {
        for key in self.oracle.frontends() {
            for (source, link) in CLIENTS {
                let source: IpAddr = source.parse().unwrap();
                if Family::of(source) != key.family() {
                    continue;
                }
                let packet = self.packet(source, link, key);
                let is_dropped = self
                    .fly(packet, |flight| flight.is_dropped_by("untracked"))
                    .0;
                let cluster = self.reconciler.cluster();
                let plan = self
                    .reconciler
                    .acknowledged(cluster.winner(&key).unwrap())
                    .unwrap()
                    .clone();
                let frontend = plan.frontends.iter().find(|it| it.key == key).unwrap();
                let guard = frontend.guard.clone().unwrap_or_default();
                if oracle::admits(
                    &guard,
                    &packet,
                    &self.followers.node.sources,
                    cluster.lists(),
                ) == is_dropped
                {
                    return Err(format!("the kernel and the decision differ on {packet:?}"));
                }
                if !is_dropped
                    && (frontend.limiter.is_some()
                        || frontend.cookies.is_some()
                        || plan.flood.is_some())
                {
                    self.compare_defences(packet, &plan, frontend)?;
                }
            }
        }
        Ok(())
    }

    pub fn send(&mut self, source: IpAddr, key: FrontendKey) -> Result<Fate, String> {
        let packet = self.packet(source, UPLINK, key);
        self.send_through(packet, Path::Plain)
    }

    fn packet(&mut self, source: IpAddr, link: &'static str, key: FrontendKey) -> Packet {
        let address = match key.is_node_port() {
            true => node_addresses()[key.family() as usize],
            false => key.address,
        };
        Packet {
            source: SocketAddr::new(source, self.objects.rng.u16(1024..)),
            target: SocketAddr::new(
                address,
                match key.span.is_block() {
                    true => self.objects.rng.u16(key.port..=key.range().last),
                    false => key.port,
                },
            ),
            protocol: key.protocol,
            priority: self.objects.rng.u32(..2),
            link,
        }
    }

    fn connect(&mut self, key: FrontendKey, packet: Packet, path: Path) -> Outcome {
        let fate = self.send_through(packet, path)?;
        self.oracle.judge(key, &packet, fate)?;
        if let (Fate::Sent { to, .. }, Protocol::Tcp) = (fate, key.protocol) {
            self.connections.open(key, packet, to);
        }
        Ok(())
    }

    fn send_invalid(&mut self, key: FrontendKey, packet: Packet) -> Outcome {
        let (is_dropped, _) = self.fly(packet, |flight| flight.is_dropped_by("untracked"));
        if !is_dropped && self.oracle.always_refuses(key, &packet) && !self.oracle.excuses_losses {
            return Err(format!(
                "the invalid {packet:?} passed, but every state refuses it"
            ));
        }
        Ok(())
    }

    fn send_through(&mut self, packet: Packet, path: Path) -> Result<Fate, String> {
        let path = if packet.link == UPLINK {
            path
        } else {
            Path::Plain
        };
        let dialled = FrontendKey::new(packet.target, packet.protocol);
        // The program is attached only once the first load has ended.
        if path == Path::ThroughBpf
            && self.is_ready
            && self.followers.program.drops(packet.source.ip(), dialled)
        {
            return Ok(Fate::Dropped);
        }
        let ((fate, keeps_mark), priority) = self.fly(packet, |flight| {
            if path == Path::ThroughEarlyChain && flight.is_dropped_by("early") {
                return (Fate::Dropped, false);
            }
            (flight.run(), flight.connection_mark != 0)
        });
        if !matches!(fate, Fate::Sent { .. }) || self.oracle.excuses_losses {
            return Ok(fate);
        }
        // While a table is being replaced, one may borrow the priority and the other see the packet out.
        let has_two_tables = self.states.iter().any(|it| it.tables.len() > 1);
        if priority != packet.priority && !has_two_tables {
            return Err(format!("{packet:?} lost its priority"));
        }
        if keeps_mark {
            return Err(format!("{packet:?} left its connection marked"));
        }
        Ok(fate)
    }

    /// The packet begins in any state that no grace period has put behind us. Returns the priority
    /// that it ends with, too.
    pub fn fly<T>(&mut self, packet: Packet, run: impl FnOnce(&mut Flight) -> T) -> (T, u32) {
        let rng = &mut self.objects.rng;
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
            local_addresses: &node_addresses(),
            rng,
            packet,
            sent_to: None,
            mark: 0,
            connection_mark: 0,
            returns_cookie: false,
            met_proxy: false,
            is_over_limit: false,
            meters: Vec::new(),
        };
        let outcome = (run(&mut flight), flight.packet.priority);
        self.dynamic
            .retain(|(_, set, _), _| set != b"saved-priorities");
        outcome
    }
}
