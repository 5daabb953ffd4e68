//! Finds out whether a backend that fails its clients is to blame.
//!
//! It may be the client that a NetworkPolicy refuses, or the node that has lost its uplink. A policy
//! can refuse the node's own probe as well, so that probe can clear a backend but never convict it
//! alone. Conviction takes a control: another backend that answers in the same circumstances.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::record::{OVERDUE, Record};
use crate::model::{Backend, Family, Kind, Object, ObjectId, Placement};
use crate::plan::Ailment;
use crate::steering::orders::{ProbeTarget, Reply, Situation};

/// A client sends its SYN again after a second, and the backend must be out by then. A backend is
/// given twice as long as it last took, if that is more.
const PATIENCE: Duration = Duration::from_millis(600);
/// So many refusals in a row need no further patience.
const REFUSALS: usize = 3;
const MOST_SIBLINGS: usize = 3;
const MOST_PEERS: usize = 2;
/// The proxy's health port. A refusal proves the network as well as an answer does.
const WITNESS_PORT: u16 = 10256;
/// More than the error in the time of a sample.
const MARGIN: Duration = Duration::from_millis(50);

pub fn patience(record: &Record) -> Duration {
    PATIENCE.max(record.slowness * 2)
}

/// How long a handshake goes unanswered before probes are sent. They get the rest of the patience.
pub fn suspicion(record: &Record) -> Duration {
    OVERDUE.max(record.slowness.mul_f64(1.5))
}

pub fn probe_patience(record: &Record) -> Duration {
    patience(record) - OVERDUE - MARGIN
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Suspect,
    /// Another backend of the port, which the same policies and links stand before.
    Sibling(Backend),
    /// Another host, which shows that the node's network works.
    Witness,
}

#[derive(Debug)]
pub struct Inquiry {
    pub began: Instant,
    /// Without them, it can only clear the backend.
    pub has_controls: bool,
    pub own_reply: Option<Reply>,
    /// The other backends of its port.
    siblings: Vec<Backend>,
    answering_siblings: Vec<Backend>,
    /// The backend is on this node, or something on another has answered meanwhile.
    network_works: bool,
}

impl Inquiry {
    pub fn without_controls(now: Instant) -> Self {
        Self {
            began: now,
            has_controls: false,
            own_reply: None,
            siblings: Vec::new(),
            answering_siblings: Vec::new(),
            network_works: false,
        }
    }

    /// With the probes that it needs, apart from the suspect's own.
    pub fn open(
        (service, suspect): (&ObjectId, Backend),
        siblings: Vec<Backend>,
        it: Situation,
    ) -> (Self, Vec<(Role, ProbeTarget)>) {
        let supplies = it.cluster.supplies(service).into_iter();
        let endpoints = supplies.flat_map(|supply| &supply.slice.endpoints);
        let here = endpoints.filter(|it| it.placement == Placement::ThisNode);
        let here = HashSet::from_iter(here.map(|it| it.address));
        let is_local = here.contains(&suspect.address);
        // A node may always reach its own pods, so those say nothing of a policy or a link.
        let alike = siblings
            .iter()
            .filter(|it| is_local || !here.contains(&it.address));
        let alike = Vec::from_iter(alike.copied());
        // Neighbours by address tend to be on one node.
        let spread = alike
            .iter()
            .step_by(alike.len().div_ceil(MOST_SIBLINGS).max(1));
        let at = |it: Backend| ProbeTarget::Address(it.into());
        let mut probes = Vec::from_iter(spread.map(|&it| (Role::Sibling(it), at(it))));
        if !is_local {
            let witnesses = witnesses(Family::of(suspect.address), it);
            probes.extend(witnesses.map(|target| (Role::Witness, target)));
        }
        let inquiry = Self {
            has_controls: true,
            siblings,
            network_works: is_local,
            ..Self::without_controls(it.now)
        };
        (inquiry, probes)
    }

    pub fn note_reply(&mut self, role: Role, reply: Reply) {
        match (role, reply) {
            (Role::Suspect, _) => self.own_reply = Some(reply),
            (Role::Sibling(sibling), Reply::Connected) => self.answering_siblings.push(sibling),
            _ => {}
        }
        self.network_works |= matches!(reply, Reply::Connected | Reply::Refused);
    }

    /// A backend on another node has answered a handshake that began then. That counts if it was
    /// after the suspect's failures began, and no later than its probe.
    pub fn note_remote_answer(&mut self, began: Instant, record: &Record) {
        let first = record.failures().first();
        self.network_works |=
            first.is_some_and(|it| it.began + MARGIN < began) && began < self.began + 2 * MARGIN;
    }

    /// `records` are those of the Service's backends.
    pub fn verdict(
        &self,
        record: &Record,
        records: &HashMap<Backend, Record>,
        now: Instant,
    ) -> Option<Ailment> {
        let ailment = match self.own_reply? {
            Reply::Silence => Ailment::Silent,
            Reply::Refused => Ailment::Refusing,
            Reply::Connected | Reply::NotSent => return None,
        };
        let failures = record.failures();
        let first = failures.first()?.began;
        let has_had_its_time = now - first >= patience(record)
            || (ailment == Ailment::Refusing && failures.len() >= REFUSALS);
        if !has_had_its_time || !self.network_works || record.may_refuse_one_client(now) {
            return None;
        }
        // A flood fills the queues of all backends alike, and lets a probe through only by chance.
        let is_sound = |it: &Backend| records.get(it).is_none_or(|it| it.is_sound_since(first));
        // A client that waits for its one connection shows nothing more, so its past has to do.
        let since = (!record.fails_all_its_clients(now)).then_some(first);
        let is_control = |sibling: &Record| {
            (failures.iter().any(|it| sibling.serves(it.client, since))
                && sibling.is_sound_since(first))
                || (record.fails_a_crowd() && sibling.serves_everyone_since(first))
        };
        let mut siblings = self.siblings.iter().filter_map(|it| records.get(it));
        (self.answering_siblings.iter().any(is_sound) || siblings.any(is_control))
            .then_some(ailment)
    }
}

fn witnesses(family: Family, it: Situation) -> impl Iterator<Item = ProbeTarget> {
    let peers = it.cluster.objects()[Kind::PeerNode].iter();
    let peers = peers.filter_map(|(_, stored)| stored.object.as_ref().and_then(Object::as_peer));
    let own = &it.node.host.own_addresses;
    let others = peers.filter(|peer| !peer.addresses.iter().any(|it| own.contains(it)));
    let addresses =
        others.filter_map(move |peer| peer.addresses.iter().find(|&&it| Family::of(it) == family));
    let targets = addresses.map(|&it| ProbeTarget::Address(SocketAddr::new(it, WITNESS_PORT)));
    (targets.take(MOST_PEERS)).chain([ProbeTarget::Gateway(family, WITNESS_PORT)])
}
