//! `/status`, which is written as it is read, a few Services at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ::http::StatusCode;
use serde::ser::{Error, SerializeSeq};
use serde::{Serialize, Serializer};
use tokio::runtime::Handle;

use super::{Routes, connections, refusals};
use crate::firewall::Lists;
use crate::model::ObjectId;
use crate::observe::clients::{ClientTally, MOST_TOP_CLIENTS};
use crate::observe::http::{self, Request, Response};
use crate::observe::lock;
use crate::observe::readings::Snapshot;
use crate::observe::report::{BackendConnections, Query, Report, ServiceReport};
use crate::observe::status::ServiceStatus;
use crate::observe::view::{Unanswered, View};
use crate::plan::{Plan, Steering};

/// The most Services that one question asks the sync loop for.
const PAGE: usize = 256;
/// The sync loop leaves the rest of a page for the next question once it has spent this long.
const TIME_PER_PAGE: Duration = Duration::from_millis(1);
/// A client that is spread over the fleet may be near the top on no one node.
const MOST_CLIENTS_FOR_FLEET: usize = 1000;

pub async fn answer(routes: Arc<Routes>, request: &Request) -> Response {
    let query: Query = match serde_urlencoded::from_str(request.query()) {
        Ok(query) => query,
        Err(error) => return http::text(StatusCode::BAD_REQUEST, format!("{error}\n")),
    };
    // The loop takes no questions while the daemon starts, and a summary must come even if the
    // loop is stuck.
    let asks_loop = !query.summary && lock(&routes.observer.health).last_sync.is_some();
    let has_catalogue = asks_loop && query.fleet_rows.is_none();
    let (mut lists, mut policies, mut problems) = Default::default();
    if asks_loop {
        let question = move |view: &dyn View| {
            let cluster = view.cluster();
            (
                cluster.lists().clone(),
                has_catalogue.then(|| cluster.firewall().summarise_policies()),
                Vec::from_iter(cluster.node_problem()),
            )
        };
        match routes.sync_loop.ask(question).await {
            Ok(answer) => (lists, policies, problems) = answer,
            Err(why) => return http::text(StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
        }
    }
    let runtime = Handle::current();
    http::stream("application/json", move |out| {
        let readings = routes.observer.readings.snapshot();
        let services = Services {
            routes: &routes,
            runtime,
            query,
            readings: &readings,
            lists,
            asks_loop,
        };
        let mut report = Report::new(&routes.observer, &readings, services);
        report.problems = problems;
        if let Some(policies) = policies {
            report.lists = routes.observer.lists.get().to_vec();
            report.policies = policies;
        }
        Ok(serde_json::to_writer(out, &report)?)
    })
}

/// Serialises as the list of the Services that the query selects.
struct Services<'a> {
    routes: &'a Routes,
    runtime: Handle,
    query: Query,
    readings: &'a Snapshot,
    lists: Lists,
    asks_loop: bool,
}

/// `None` for a Service that has gone since it was listed.
type Answers = Vec<Option<(ServiceReport, Arc<Plan>)>>;

impl Serialize for Services<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        let ids = self.routes.observer.services().map(|(id, _)| id);
        let mut ids =
            ids.filter(|id| self.asks_loop && self.query.selects(&id.namespace, &id.name));
        let mut page = Vec::new();
        loop {
            page.extend(ids.by_ref().take(PAGE - page.len()));
            if page.is_empty() {
                break;
            }
            let answers = self.ask(page.clone()).map_err(S::Error::custom)?;
            for (id, report) in page.drain(..answers.len()).zip(answers) {
                if let Some((report, plan)) = report {
                    list.serialize_element(&self.with_counts(&id, report, &plan))?;
                }
            }
        }
        list.end()
    }
}

impl Services<'_> {
    /// Answers for at least the first of the Services.
    fn ask(&self, ids: Vec<Arc<ObjectId>>) -> Result<Answers, Unanswered> {
        self.runtime
            .block_on(self.routes.sync_loop.ask(move |view| {
                let (started, mut answers) = (Instant::now(), Vec::new());
                for id in &ids {
                    answers.push(view.acknowledged(id).map(|plan| {
                        let report = ServiceReport {
                            pending: view.is_pending(id),
                            ..ServiceStatus::new(view.cluster(), id, plan.clone()).into()
                        };
                        (report, plan)
                    }));
                    if started.elapsed() > TIME_PER_PAGE {
                        break;
                    }
                }
                answers
            }))
    }

    fn with_counts(
        &self,
        id: &Arc<ObjectId>,
        mut report: ServiceReport,
        plan: &Plan,
    ) -> ServiceReport {
        let observer = &self.routes.observer;
        let rows = self.query.fleet_rows;
        report.refusals = refusals::of(observer, self.readings, (id, plan), &self.lists, rows);
        report.connections = self.readings.counts_of(id);
        report.flood_counts = self.readings.flood_counts_of(id);
        if rows.is_some() {
            report.restriction_digest = Some(report.status.restriction_digest());
            report.status = ServiceStatus {
                namespace: report.status.namespace,
                name: report.status.name,
                flood: report.status.flood,
                steering: Steering {
                    ejected: report.status.steering.ejected,
                    ..Steering::default()
                },
                ..ServiceStatus::default()
            };
        }
        if self.query.as_written {
            report.status.leave_out_complements();
        }
        if self.query.open_connections {
            match self.open_connections(id.clone()) {
                Ok((backends, mut clients)) => {
                    report.open_connections = rows.is_none().then_some(backends);
                    let count = rows.map_or(MOST_TOP_CLIENTS, |it| it.min(MOST_CLIENTS_FOR_FLEET));
                    report.top_clients = Some(clients.take_top(count));
                }
                Err(error) => {
                    tracing::warn!(service = %id, "cannot count open connections: {error}")
                }
            }
        }
        report
    }

    fn open_connections(
        &self,
        id: Arc<ObjectId>,
    ) -> anyhow::Result<(Vec<BackendConnections>, ClientTally)> {
        let question = move |view: &dyn View| (view.acknowledged(&id), view.node());
        let (plan, node) = self.runtime.block_on(self.routes.sync_loop.ask(question))?;
        Ok(connections::count(&plan.unwrap_or_default(), &node)?)
    }
}
