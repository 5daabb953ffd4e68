//! When a Service answers with SYN cookies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::holdings::{Held, Holdings};
use super::{Handshake, SampledFlow, Survey};
use crate::model::{FrontendKey, Kind, ObjectId, Protocol, SynCookies};
use crate::plan::{Cluster, CookieRules, CookieStage, Cookies, Defence};

/// Cookies begin once clients have left this many handshakes unanswered for [`OVERDUE_AFTER`].
const MOST_OVERDUE: u32 = 1024;
const OVERDUE_AFTER: Duration = Duration::from_secs(1);
/// Or once there are this many of any age, whichever end is silent. A dead backend leaves such
/// handshakes too, and cookies would not help its clients.
const MOST_UNANSWERED: u32 = 8192;
/// A large Service has many in any case, so they must also be one in this many of its entries.
/// The same goes for the cookies that are never returned.
const NOTABLE: u32 = 10;
const UNRETURNED_PER_SECOND: f64 = 10.0;
/// Cookies end once fewer than that have gone unreturned for this long.
const CALM: Duration = Duration::from_secs(20);
/// Those that were given out are then still taken for this long.
const ENDING: Duration = Duration::from_secs(5);

/// Running totals.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CookieCounts {
    pub sent: u64,
    pub accepted: u64,
}

#[derive(Debug, Default)]
pub struct CookieWatch {
    services: BTreeMap<Arc<ObjectId>, Record>,
    /// Since when each sampled handshake has been seen to await its client.
    awaited: HashMap<u32, Instant>,
    /// Some Service has enough of those, if they turn out to be overdue.
    is_suspicious: bool,
    /// Since when no Service has had cookies, while connections may be left that began with one.
    unused_since: Option<Instant>,
}

#[derive(Debug)]
struct Record {
    state: State,
    counted: Option<(Instant, CookieCounts)>,
    window_scales: BTreeMap<u16, u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Forced,
    Flooded { last_sign: Instant },
    Ending { since: Instant },
}

impl CookieWatch {
    pub fn rules(&self) -> CookieRules {
        match (self.services.is_empty(), self.unused_since) {
            (false, _) => CookieRules::All,
            (true, Some(_)) => CookieRules::ForOpenConnections,
            (true, None) => CookieRules::Absent,
        }
    }

    /// Time alone may soon change something.
    pub fn is_undecided(&self) -> bool {
        self.is_suspicious || self.services.values().any(|it| it.state != State::Forced)
    }

    pub fn add_to(&self, service: &ObjectId, defence: &mut Defence) {
        if let Some(record) = self.services.get(service) {
            defence.window_scales = record.window_scales.clone();
            defence.cookies = match record.state {
                State::Forced | State::Flooded { .. } => CookieStage::Answering,
                State::Ending { .. } => CookieStage::Ending,
            };
        }
    }

    pub fn handle_service(&mut self, id: &Arc<ObjectId>, cluster: &Cluster, now: Instant) {
        let present = self.services.get(id).map(|record| record.state);
        match (choice_of(id, cluster), present) {
            (SynCookies::On, _) => _ = self.enter(id, State::Forced),
            (SynCookies::Auto, Some(State::Forced))
            | (SynCookies::Off, Some(State::Forced | State::Flooded { .. })) => {
                self.enter(id, State::Ending { since: now });
            }
            _ => {}
        }
    }

    pub fn adopt(
        &mut self,
        has_proxy: bool,
        frontends: Vec<(FrontendKey, Cookies)>,
        cluster: &Cluster,
        now: Instant,
    ) -> Vec<Arc<ObjectId>> {
        if has_proxy {
            self.unused_since.get_or_insert(now);
        }
        for (frontend, cookies) in frontends {
            let owner = cluster.winner(&frontend);
            let Some(id) = owner.and_then(|it| cluster.objects()[Kind::Service].shared_id(it))
            else {
                continue;
            };
            let state = match (choice_of(&id, cluster), cookies.answers) {
                (SynCookies::On, _) => State::Forced,
                (SynCookies::Auto, true) => State::Flooded { last_sign: now },
                _ => State::Ending { since: now },
            };
            let record = self.enter(&id, state);
            (record.window_scales).insert(frontend.port, cookies.window_scale);
        }
        self.services.keys().cloned().collect()
    }

    pub fn handle_counts(&mut self, counts: &[(ObjectId, CookieCounts)], now: Instant) {
        for (service, counts) in counts {
            let Some(record) = self.services.get_mut(service) else {
                continue;
            };
            let earlier = record.counted.replace((now, *counts));
            if let (State::Flooded { last_sign }, Some((then, before))) =
                (&mut record.state, earlier)
            {
                let sent = counts.sent.saturating_sub(before.sent);
                let accepted = counts.accepted.saturating_sub(before.accepted);
                let unreturned = sent.saturating_sub(accepted);
                if unreturned as f64 >= UNRETURNED_PER_SECOND * (now - then).as_secs_f64()
                    && unreturned >= sent / u64::from(NOTABLE)
                {
                    *last_sign = now;
                }
            }
        }
    }

    pub fn handle_survey(
        &mut self,
        survey: &Survey,
        holdings: &Holdings,
        cluster: &Cluster,
        now: Instant,
    ) -> Vec<Arc<ObjectId>> {
        let flows = holdings.0.values().flat_map(|held| &held.direct);
        let awaiting = flows.filter(|flow| flow.handshake == Handshake::AwaitsClient);
        let since = |id| (id, self.awaited.get(&id).copied().unwrap_or(now));
        self.awaited = awaiting.map(|flow| since(flow.id)).collect();
        self.is_suspicious = false;
        for (id, Held { direct: flows, .. }) in &holdings.0 {
            let state = self.services.get(id).map(|record| record.state);
            if matches!(state, None | Some(State::Ending { .. }))
                && choice_of(id, cluster) == SynCookies::Auto
                && self.is_flooded(flows, survey, now)
            {
                self.enter(id, State::Flooded { last_sign: now });
            }
            if let Some(record) = self.services.get_mut(id) {
                record.window_scales.extend(window_scales(flows));
            }
        }
        let touched = self.services.keys().cloned().collect();
        self.pass_time(survey, now);
        touched
    }

    fn is_flooded(&mut self, flows: &[&SampledFlow], survey: &Survey, now: Instant) -> bool {
        let reach = |threshold: u32, is_it: &dyn Fn(&SampledFlow) -> bool| {
            let sampled = flows.iter().filter(|flow| is_it(flow)).count();
            survey.estimate(sampled) >= threshold && sampled >= flows.len() / NOTABLE as usize
        };
        let most_overdue = survey.fill.at_most(MOST_OVERDUE, 64);
        let awaits_client = |flow: &SampledFlow| flow.handshake == Handshake::AwaitsClient;
        let is_overdue = |flow: &SampledFlow| {
            (self.awaited.get(&flow.id)).is_some_and(|&since| now - since >= OVERDUE_AFTER)
        };
        let is_unanswered = |flow: &SampledFlow| flow.handshake != Handshake::Done;
        let is_flooded = reach(most_overdue, &is_overdue)
            || reach(survey.fill.at_most(MOST_UNANSWERED, 16), &is_unanswered);
        self.is_suspicious |= reach(most_overdue, &awaits_client);
        is_flooded
    }

    fn pass_time(&mut self, survey: &Survey, now: Instant) {
        if !self.services.is_empty() {
            self.unused_since = Some(now);
        }
        for record in self.services.values_mut() {
            if matches!(record.state, State::Flooded { last_sign } if now - last_sign >= CALM) {
                record.state = State::Ending { since: now };
            }
        }
        let has_ended = |it| matches!(it, State::Ending { since } if now - since >= ENDING);
        self.services.retain(|_, record| !has_ended(record.state));
        // Only a connection whose backend has answered can be told from others.
        if survey.has_cookie_connections == Some(false) {
            self.unused_since.take_if(|since| now - *since >= ENDING);
        }
    }

    fn enter(&mut self, service: &Arc<ObjectId>, state: State) -> &mut Record {
        let record = self.services.entry(service.clone()).or_insert(Record {
            state,
            counted: None,
            window_scales: BTreeMap::new(),
        });
        record.state = state;
        record
    }
}

/// What the Service's annotation comes to on this node.
fn choice_of(id: &ObjectId, cluster: &Cluster) -> SynCookies {
    match (cluster.service(id), cluster.settings().why_no_cookies) {
        (Some(service), None) if service.ports.iter().any(|it| it.protocol == Protocol::Tcp) => {
            service.syn_cookies
        }
        _ => SynCookies::Off,
    }
}

/// For each port that was dialled, the scale that most of its connections' backends use.
fn window_scales(flows: &[&SampledFlow]) -> BTreeMap<u16, u8> {
    let mut votes = BTreeMap::<(u16, u8), usize>::new();
    for flow in flows {
        if let Some(scale) = flow.window_scale {
            *votes.entry((flow.dialled.port, scale)).or_default() += 1;
        }
    }
    let mut votes = Vec::from_iter(votes);
    votes.sort_by_key(|&(_, count)| count);
    votes.into_iter().map(|(choice, _)| choice).collect()
}
