//! Readings of conntrack for the reconciler, and what the limits and defences make of a packet.

use std::net::IpAddr;
use std::time::Duration;

use super::packet::{Fate, Flight, Packet};
use super::world::{Outcome, World};
use crate::firewall::{Arrival, Client};
use crate::flood::{Fill, Handshake, SampledFlow, Survey};
use crate::model::{Action, FrontendKey};
use crate::plan::{Frontend, Plan};
use crate::table::Meter;

const LIMIT: u32 = 262_144;

impl World {
    /// All of conntrack's entries are flows to this frontend, from these clients.
    pub fn survey(
        &mut self,
        (dialled, clients): (FrontendKey, &[IpAddr]),
        entries: u32,
        handshake: Handshake,
    ) {
        let flow = |(id, &client)| SampledFlow {
            id,
            client,
            dialled,
            handshake,
            window_scale: None,
        };
        let survey = Survey {
            fill: Fill {
                entries,
                limit: LIMIT,
            },
            sampled: 64,
            flows: (0..64).zip(clients.iter().cycle()).map(flow).collect(),
            ..Survey::default()
        };
        self.reconciler.handle_survey(survey, self.now);
    }

    /// Cookies lose no client, so the oracle need not hear of this.
    pub fn flood_with_syns(&mut self) {
        if let Some(key) = self.objects.rng.choice(self.oracle.frontends()) {
            let forged = ["100.64.0.1", "2001:db8:f::1"][key.family() as usize];
            self.survey(
                (key, &[forged.parse().unwrap()]),
                10_000,
                Handshake::AwaitsServer,
            );
        }
    }

    /// Conntrack is empty until every defence has ended.
    pub fn calm_down(&mut self) -> Outcome {
        for _ in 0..4 {
            self.pass_time(Duration::from_secs(31));
            let survey = Survey {
                has_cookie_connections: Some(false),
                ..Survey::default()
            };
            self.reconciler.handle_survey(survey, self.now);
            self.come_to_rest()?;
        }
        Ok(())
    }

    /// For a packet that the guard admits, at a node that is at rest: the kernel meters it, answers
    /// it with a cookie and turns it away just as `explain` would say.
    pub fn compare_defences(
        &mut self,
        packet: Packet,
        plan: &Plan,
        frontend: &Frontend,
    ) -> Outcome {
        let client = Client {
            address: packet.source.ip(),
            arrival: Arrival::Link(packet.link),
        };
        let (sources, lists) = (
            &self.followers.node.sources,
            self.reconciler.cluster().lists(),
        );
        let may_be_flooding = sources.may_be_flooding(client);
        let is_turned_away =
            may_be_flooding && plan.turns_away(client.address, frontend.key.protocol);
        let gets_cookie = may_be_flooding && frontend.gives_cookies() && !is_turned_away;
        let limiter = frontend.limiter.iter().filter(|_| !is_turned_away);
        let binding = limiter.flat_map(|it| it.binding(client, sources, lists));
        let binding = Vec::from_iter(binding.map(|it| (it.action, it.kind, it.value)));

        let mut send = |returns_cookie, is_over_limit| {
            let run = |flight: &mut Flight| {
                (flight.returns_cookie, flight.is_over_limit) = (returns_cookie, is_over_limit);
                let (fate, meters) = (flight.run(), std::mem::take(&mut flight.meters));
                let meters = meters.into_iter().filter_map(Meter::from_number);
                let meters = Vec::from_iter(meters.map(|it| (it.action, it.kind, it.value)));
                (fate, flight.met_proxy, meters)
            };
            self.fly(packet, run).0
        };
        let (fate, met_proxy, mut meters) = send(false, false);
        if gets_cookie {
            let (fate_of_ack, ack_met_proxy, meters_of_ack) = send(true, false);
            if fate_of_ack != fate || !ack_met_proxy || !meters.is_empty() {
                return Err(format!(
                    "{packet:?} met {fate:?}, and its ACK {fate_of_ack:?}"
                ));
            }
            meters = meters_of_ack;
        }
        if met_proxy != gets_cookie || meters != binding || is_turned_away && fate != Fate::Dropped
        {
            return Err(format!(
                "{packet:?} met {fate:?} and {meters:?}, but is held to {binding:?}; \
                 cookie: {met_proxy}, and by the plan {gets_cookie}"
            ));
        }
        let is_enforced = binding.iter().any(|it| it.0 == Action::Enforce);
        let is_sent = |fate| matches!(fate, Fate::Sent { .. });
        if is_sent(send(gets_cookie, true).0) != (is_sent(fate) && !is_enforced) {
            return Err(format!(
                "{packet:?} is over {binding:?}, but met the wrong fate"
            ));
        }
        Ok(())
    }
}
