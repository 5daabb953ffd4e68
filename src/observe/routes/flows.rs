//! `/flows`, which follows new connections until its client leaves.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ::http::StatusCode;
use anyhow::{Context, bail, ensure};
use foldhash::HashMap;
use jiff::Timestamp;
use tokio::runtime::Handle;

use super::Routes;
use crate::firewall::{Arrival, Client, Finding, Lists};
use crate::model::{FrontendKey, ObjectId};
use crate::observe::flows::line::{Flow, Line, Query, Verdict};
use crate::observe::flows::{Sighting, Slot, Tap, Way};
use crate::observe::http::{self, Request, Response};
use crate::observe::lock;
use crate::observe::throttle::{Admission, Throttle};
use crate::observe::view::View;
use crate::plan::{Frontend, NodeView, Plan};
use crate::report::trace::Judgement;
use crate::table::{BUDGET, Feature};

/// For one Service in a second, from sources that have had no line yet, and from the others.
const FIRST_LINES: u32 = 200;
const LATER_LINES: u32 = 100;
const HEARTBEAT: Duration = Duration::from_secs(1);

pub async fn answer(routes: Arc<Routes>, request: &Request) -> Response {
    let query = match serde_urlencoded::from_str(request.query()) {
        Ok(query) => query,
        Err(error) => return http::text(StatusCode::BAD_REQUEST, format!("{error}\n")),
    };
    if lock(&routes.observer.health).last_sync.is_none() {
        return http::text(StatusCode::SERVICE_UNAVAILABLE, "the daemon is starting\n");
    }
    let runtime = Handle::current();
    let begun = tokio::task::spawn_blocking(move || Follower::begin(routes, runtime, query));
    match begun.await {
        Ok(Ok(follower)) => http::endless("application/x-ndjson", |out| {
            follower.follow(out).map_err(io::Error::other)
        }),
        Ok(Err(why)) => http::text(StatusCode::UNPROCESSABLE_ENTITY, format!("{why:#}\n")),
        Err(error) => http::failure(error),
    }
}

struct Follower {
    routes: Arc<Routes>,
    runtime: Handle,
    query: Query,
    service: Option<Arc<ObjectId>>,
    /// Those that the tap is aimed at, if it is aimed at a Service.
    frontends: Option<Vec<FrontendKey>>,
    tap: Tap,
    /// It comes after the tap, so that its table has gone before the next follower gets the name.
    slot: Slot,
    throttle: Throttle,
    left_out: u64,
}

/// What decides the fate of some packets.
struct Rules {
    /// By what was dialled.
    services: HashMap<FrontendKey, (Arc<ObjectId>, FrontendKey, Arc<Plan>)>,
    lists: Lists,
    node: Arc<NodeView>,
}

impl Follower {
    fn begin(routes: Arc<Routes>, runtime: Handle, query: Query) -> anyhow::Result<Self> {
        let observer = &routes.observer;
        let has = |it: Feature| !observer.missing_features.get().contains(&it.name());
        ensure!(
            has(Feature::Log),
            "the kernel lacks NFT_LOG, which the flow log needs"
        );
        let service = match (&query.name, query.from) {
            (Some(name), _) => Some(routes.only_service(query.namespace.as_deref(), name)?),
            (None, Some(_)) => None,
            (None, None) => bail!("name a Service, or a source"),
        };
        let slot = observer.flow_followers.join();
        let slot = slot.context("this node's flows have as many followers as they can have")?;
        let tap = Tap::open(slot.index, has(Feature::Limit));
        let mut follower = Self {
            tap: tap
                .context("cannot listen for packets; does another program hold the NFLOG group?")?,
            routes,
            runtime,
            query,
            service,
            frontends: None,
            slot,
            throttle: Throttle::new(FIRST_LINES, LATER_LINES, Instant::now()),
            left_out: 0,
        };
        match follower.service {
            Some(_) => follower.keep_aim()?,
            None => follower.tap.aim(follower.query.from, None)?,
        }
        Ok(follower)
    }

    fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&dyn View) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        Ok(self.runtime.block_on(self.routes.sync_loop.ask(question))?)
    }

    /// The Service's frontends may change while it is followed.
    fn keep_aim(&mut self) -> anyhow::Result<()> {
        let Some(service) = self.service.clone() else {
            return Ok(());
        };
        let plan = self.ask(move |view| view.acknowledged(&service))?;
        let frontends = Vec::from_iter(plan.unwrap_or_default().frontends.iter().map(|it| it.key));
        ensure!(
            frontends.len() <= BUDGET,
            "the Service has over {BUDGET} frontends; follow a source instead"
        );
        if self.frontends.as_ref() != Some(&frontends) {
            self.tap.aim(self.query.from, Some(&frontends))?;
            self.frontends = Some(frontends);
        }
        Ok(())
    }

    /// Ends only with an error, as when the client has gone.
    fn follow(mut self, out: &mut dyn Write) -> anyhow::Result<()> {
        let mut lines = vec![Line::Idle];
        let mut next_beat = Instant::now() + HEARTBEAT;
        loop {
            for line in lines.drain(..) {
                serde_json::to_writer(&mut *out, &line)?;
                writeln!(out)?;
            }
            out.flush()?;
            let (mut sightings, has_lost) = self.tap.receive()?;
            self.left_out += u64::from(has_lost);
            sightings.extend(self.slot.samples.try_iter());
            sightings.retain(|it| self.query.from.is_none_or(|from| from.contains(&it.source)));
            if !sightings.is_empty() {
                let dialled = sightings.iter().filter_map(|it| it.dialled).collect();
                let rules = self.ask(move |view| Rules::new(view, dialled))?;
                let flows = sightings.iter().filter_map(|it| self.flow(it, &rules));
                lines.extend(flows.map(|flow| Line::Flow(flow.into())));
            }
            if Instant::now() >= next_beat {
                next_beat = Instant::now() + HEARTBEAT;
                self.keep_aim()?;
                lines.push(match std::mem::take(&mut self.left_out) {
                    0 => Line::Idle,
                    count => Line::LeftOut(count),
                });
            }
        }
    }

    /// `None` if the packet is not wanted, or gets no line.
    fn flow(&mut self, sighting: &Sighting, rules: &Rules) -> Option<Flow> {
        let dialled = sighting.dialled?;
        let (service, key, plan) = rules.services.get(&dialled)?;
        if self
            .service
            .as_ref()
            .is_some_and(|wanted| wanted != service)
        {
            return None;
        }
        let frontend = plan.frontends.iter().find(|it| it.key == *key)?;
        let (verdict, finding) = rules.judge(frontend, sighting);
        if self.query.verdict.is_some_and(|wanted| wanted != verdict) {
            return None;
        }
        let source = sighting.source;
        if (self.throttle).admit(&Some(service.clone()), source, Instant::now()) != Admission::Write
        {
            self.left_out += 1;
            return None;
        }
        let judgement = finding.map(|it| Judgement::new(it, source, &rules.lists));
        Some(Flow {
            time: Timestamp::now(),
            node: self.routes.observer.settings.node_name.clone(),
            service: service.to_string(),
            source,
            source_port: sighting.source_port,
            destination: dialled.address,
            port: dialled.port,
            protocol: dialled.protocol,
            kind: frontend.kind,
            verdict,
            grounds: judgement.map(Into::into).unwrap_or_default(),
        })
    }
}

impl Rules {
    fn new(view: &dyn View, dialled: BTreeSet<FrontendKey>) -> Self {
        let node = view.node();
        let owner = |key| {
            let service = view.cluster().winner(&key)?;
            let plan = view.acknowledged(service)?;
            let has_it = plan.frontends.iter().any(|it| it.key == key);
            has_it.then(|| (Arc::new(service.clone()), key, plan))
        };
        let resolve = |it: FrontendKey| Some((it, it.resolve(&node.node_port_addresses, owner)?));
        Self {
            services: dialled.into_iter().filter_map(resolve).collect(),
            lists: view.cluster().lists().clone(),
            node,
        }
    }

    /// With the finding that the verdict rests on, if the frontend has a guard.
    fn judge<'f>(&self, frontend: &'f Frontend, it: &Sighting) -> (Verdict, Option<Finding<'f>>) {
        let link = match it.way {
            Way::Link(index) => nix::net::if_::if_indextoname(index).ok(),
            Way::FromTheNode | Way::DroppedByBpf => None,
        };
        let arrival = match (link.as_ref().and_then(|name| name.to_str().ok()), it.way) {
            (Some(link), _) => Arrival::Link(link),
            (None, Way::FromTheNode) => Arrival::Innermost,
            (None, _) => Arrival::ByAddress,
        };
        let client = Client {
            address: it.source,
            arrival,
        };
        let guard = frontend.guard.as_ref();
        let decision = guard.map(|guard| guard.decide(client, &self.node.sources, &self.lists));
        match decision.map(|it| (it.enforced, it.audited)) {
            Some((enforced, _)) if !enforced.admits => (Verdict::Denied, Some(enforced)),
            // The rules have changed since, so its grounds are no longer known.
            _ if it.way == Way::DroppedByBpf => (Verdict::Denied, None),
            Some((_, Some(audited))) if !audited.admits => (Verdict::Audited, Some(audited)),
            findings => (Verdict::Admitted, findings.map(|(enforced, _)| enforced)),
        }
    }
}
