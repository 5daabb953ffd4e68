//! Keeps any one Service from filling conntrack.
//!
//! A Service may hold a multiple of the room that is left. So one alone can take most of the table,
//! each further one most of the rest, and a small one is never refused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ipnet::IpNet;

use super::holdings::{Held, Holdings};
use super::{SampledFlow, Survey};
use crate::model::{ObjectId, Protocol, source_of};
use crate::plan::{Defence, Relays, Shedding};

/// From this multiple of the room on, its heavy sources are turned away, or else all new clients.
const CROWDING: f64 = 6.0;
/// From this one on, all new clients are, of every protocol.
const OVERCROWDING: f64 = 12.0;
/// A defence is lifted only this far below the multiple that began it, and after [`LEAST_TIME`].
const EASING: f64 = 5.0 / 6.0;
const LEAST_TIME: Duration = Duration::from_secs(1);
/// A Service that holds less than one entry in this many is not to blame for a full table.
const BLAMELESS: u32 = 128;
/// So much of what a Service usually holds is not held against it. A busy Service is thus not
/// refused when a smaller one is flooded.
const EXCUSED: f64 = 0.75;
/// What is usual follows a rise over about this long, and a fall at once.
const HABIT: Duration = Duration::from_secs(300);
/// A flood that lasts is reported as one, though there is room now and then.
const REPORTED_FOR: Duration = Duration::from_secs(60);
/// A heavy source holds one in this many of its Service's entries, or more.
const HEAVY: usize = 64;
/// A protocol with less than one in this many of a Service's entries is not what floods it.
const SPARED: usize = 8;
const MOST_HEAVY_SOURCES: usize = 256;
const MOST_RELAYS: usize = 8192;

#[derive(Debug, Default)]
pub struct CrowdWatch {
    crowding: BTreeMap<Arc<ObjectId>, Crowding>,
    usual: HashMap<Arc<ObjectId>, f64>,
    last_survey: Option<Instant>,
}

#[derive(Debug)]
struct Crowding {
    shedding: Shedding,
    since: Instant,
    heavy_sources: BTreeSet<IpNet>,
    spared_protocols: BTreeSet<Protocol>,
    relays: Relays,
}

impl CrowdWatch {
    pub fn is_active(&self) -> bool {
        !self.crowding.is_empty()
    }

    pub fn add_to(&self, service: &ObjectId, defence: &mut Defence) {
        if let Some(crowding) = self.crowding.get(service) {
            defence.shedding = Some(crowding.shedding);
            defence.heavy_sources = crowding.heavy_sources.iter().copied().collect();
            defence.spared_protocols = crowding.spared_protocols.clone();
            defence.relays = crowding.relays.clone();
        }
    }

    pub fn handle_survey(
        &mut self,
        survey: &Survey,
        holdings: &Holdings,
        now: Instant,
    ) -> Vec<Arc<ObjectId>> {
        let mut touched = Vec::new();
        let services = BTreeSet::from_iter(holdings.0.keys().chain(self.crowding.keys()).cloned());
        let none = Held::default();
        for service in services {
            let flows = holdings.0.get(&service).unwrap_or(&none);
            let (wanted, is_overcrowding) = self.wanted(&service, flows, survey);
            if wanted > Shedding::Nobody || self.crowding.contains_key(&service) {
                self.change(&service, (wanted, is_overcrowding), flows, now);
                touched.push(service);
            }
        }
        self.learn_what_is_usual(survey, holdings, now);
        touched
    }

    /// Also whether it has reached [`OVERCROWDING`].
    fn wanted(&self, service: &ObjectId, flows: &Held, survey: &Survey) -> (Shedding, bool) {
        let held = survey.estimate(flows.len());
        if held == 0 || held < survey.fill.limit / BLAMELESS {
            return (Shedding::Nobody, false);
        }
        let claim = f64::from(held) - EXCUSED * self.usual.get(service).unwrap_or(&0.0);
        // A defence takes a moment to reach the kernel, and the flood goes on meanwhile.
        let room = f64::from(survey.fill.room().saturating_sub(survey.growth));
        let present = self.crowding.get(service).map(|it| it.shedding);
        let reaches = |multiple: f64, stage| match present >= Some(stage) {
            true => claim >= multiple * EASING * room,
            false => claim >= multiple * room,
        };
        if !reaches(CROWDING, Shedding::HeavySources) {
            return (Shedding::Nobody, false);
        }
        let of_heavy = heavy_sources(&flows.direct).values().sum::<usize>() + flows.relayed.len();
        let is_overcrowding = reaches(OVERCROWDING, Shedding::NewClients);
        match 2 * of_heavy >= flows.len() && !is_overcrowding {
            true => (Shedding::HeavySources, false),
            false => (Shedding::NewClients, is_overcrowding),
        }
    }

    fn change(
        &mut self,
        service: &Arc<ObjectId>,
        (wanted, is_overcrowding): (Shedding, bool),
        flows: &Held,
        now: Instant,
    ) {
        let crowding = self.crowding.entry(service.clone()).or_insert(Crowding {
            shedding: wanted,
            since: now,
            heavy_sources: BTreeSet::new(),
            spared_protocols: BTreeSet::new(),
            relays: Relays::default(),
        });
        let may_ease = now - crowding.since >= LEAST_TIME;
        if wanted > crowding.shedding || (wanted < crowding.shedding && may_ease) {
            crowding.shedding = wanted;
            crowding.since = now;
        }
        match crowding.shedding {
            // A source near the threshold would otherwise come and go with each sample.
            Shedding::HeavySources => {
                let room = MOST_HEAVY_SOURCES.saturating_sub(crowding.heavy_sources.len());
                (crowding.heavy_sources)
                    .extend(heavy_sources(&flows.direct).into_keys().take(room));
            }
            Shedding::NewClients | Shedding::Nobody => crowding.heavy_sources.clear(),
        }
        crowding.spared_protocols = match crowding.shedding {
            Shedding::NewClients if !is_overcrowding => light_protocols(flows),
            _ => BTreeSet::new(),
        };
        let relays = &mut crowding.relays;
        match crowding.shedding {
            Shedding::Nobody => *relays = Relays::default(),
            _ if relays.sources.len() + relays.backends.len() >= MOST_RELAYS => {}
            _ => {
                (relays.sources).extend(flows.relayed.iter().map(|flow| flow.client));
                (relays.backends).extend(flows.relayed.iter().map(|flow| flow.dialled));
            }
        }
        if crowding.shedding == Shedding::Nobody && now - crowding.since >= REPORTED_FOR {
            self.crowding.remove(service);
        }
    }

    /// A flood never becomes usual.
    fn learn_what_is_usual(&mut self, survey: &Survey, holdings: &Holdings, now: Instant) {
        let passed = self.last_survey.replace(now).map(|last| now - last);
        // Surveys pause while the table is nearly empty, and nothing was held then.
        let passed = passed.unwrap_or_default().min(super::pace::USUAL_PERIOD);
        let mut usual = HashMap::default();
        for (service, flows) in &holdings.0 {
            let held = f64::from(survey.estimate(flows.len()));
            let mut before = self.usual.get(service).copied().unwrap_or(0.0);
            if !self.crowding.contains_key(service) {
                before += (held - before) * passed.div_duration_f64(HABIT);
            }
            usual.insert(service.clone(), before.min(held));
        }
        self.usual = usual;
    }
}

fn light_protocols(flows: &Held) -> BTreeSet<Protocol> {
    let is_light = |protocol: &Protocol| {
        let all = flows.direct.iter().chain(&flows.relayed);
        all.filter(|it| it.dialled.protocol == *protocol).count() * SPARED < flows.len()
    };
    Protocol::ALL.into_iter().filter(is_light).collect()
}

/// Each with its sampled flows.
fn heavy_sources(flows: &[&SampledFlow]) -> BTreeMap<IpNet, usize> {
    /// Fewer than this are chance.
    const FEWEST_SAMPLED: usize = 8;
    let mut sources = BTreeMap::new();
    for flow in flows {
        *sources.entry(source_of(flow.client)).or_default() += 1;
    }
    sources.retain(|_, sampled| *sampled >= FEWEST_SAMPLED.max(flows.len() / HEAVY));
    sources
}
