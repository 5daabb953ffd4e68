//! Keeps one kind up to date through every fault of the API server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use http::StatusCode;
use kube::Client;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::absence::{Absence, report_absence};
use super::list::{List, decode};
use super::query::{Freshness, Need, Query, resource};
use super::watch::{BATCH, End, Watch};
use crate::client::Fault;
use crate::model::{Backoff, Change, Kind};
use crate::observe::Observer;
use crate::source::ChangeSender;

/// A watch that lasts this long shows that the trouble is over.
const STEADY: Duration = Duration::from_secs(10);
/// With more Nodes than this, having every node watch them all is a real load on the server.
const MANY_PEERS: usize = 200;
/// How long the first policy is held back for the Namespaces and the Nodes, and then for the lists.
/// Without them it refuses more than it should, and never less.
const POLICY_INPUTS_TIMEOUT: Duration = Duration::from_secs(30);
const LISTS_TIMEOUT: Duration = Duration::from_secs(5);

/// What all followers have in common.
pub struct Shared {
    pub client: Client,
    pub node_name: String,
    pub has_node_cidrs: bool,
    pub changes: ChangeSender,
    pub observer: Arc<Observer>,
    /// The first follower to find the server back, or a kind newly readable, tells the others.
    pub recovery: Notify,
    /// Whether the server has let us list the Services.
    pub is_admitted: watch::Sender<bool>,
    /// Whether the SourceRangeLists have been listed.
    pub lists_read: watch::Sender<bool>,
}

impl Shared {
    /// Follows `query` from now on. The result fires at its first list, or at a refusal that we
    /// can serve in spite of.
    pub fn follow(self: &Arc<Self>, query: Query) -> oneshot::Receiver<()> {
        let (answered, answer) = oneshot::channel();
        let follower = Follower {
            shared: self.clone(),
            awaits_policy_inputs: query.kind == Kind::SourceRangePolicy,
            query,
            answered: Some(answered),
            was_listed: false,
            absence: None,
        };
        tokio::spawn(follower.run());
        answer
    }

    /// Starts to follow what policies depend on, and returns once that has been read or refused.
    async fn follow_policy_inputs(self: &Arc<Self>) {
        let queries = Query::policy_inputs(self.has_node_cidrs);
        let answers = join_all(queries.into_iter().map(|query| self.follow(query)));
        if timeout(POLICY_INPUTS_TIMEOUT, answers).await.is_err() {
            tracing::warn!("applying policies before the Namespaces and the Nodes have been read");
        }
        // The lists' follower has already said why, if they cannot be read.
        let mut lists_read = self.lists_read.subscribe();
        _ = timeout(LISTS_TIMEOUT, lists_read.wait_for(|&read| read)).await;
    }
}

struct Follower {
    shared: Arc<Shared>,
    query: Query,
    answered: Option<oneshot::Sender<()>>,
    was_listed: bool,
    /// This follows the policies, and has not yet seen one.
    awaits_policy_inputs: bool,
    absence: Option<Absence>,
}

/// What to do next.
#[derive(Debug, Clone)]
enum Step {
    List(Freshness),
    /// After a fault, another server may answer, with another history.
    Confirm(String),
    Watch(String),
}

/// A run of failures.
#[derive(Default)]
struct Trouble {
    backoff: Backoff,
    rng: fastrand::Rng,
    failing: bool,
    /// A recovery cuts one pause short and no more, or followers could wake each other for ever.
    hurried: bool,
}

impl Follower {
    async fn run(mut self) {
        // A server refuses everything until our RBAC is applied. That must not be taken for a
        // cluster in which policies cannot be read, or Services would be served without them.
        if self.query.kind.is_custom() {
            _ = self.shared.is_admitted.subscribe().wait_for(|&it| it).await;
        }
        // An earlier run may have seen a newer state than this server's cache holds, and the
        // kernel still has its rules. No version is kept across runs, since a server whose storage
        // was restored from a backup would never reach it.
        let mut step = Step::List(Freshness::Latest);
        let mut trouble = Trouble::default();
        while !self.shared.changes.is_closed() {
            let outcome = match step.clone() {
                Step::List(freshness) => self.list(&freshness, &mut step).await,
                Step::Confirm(version) => {
                    let outcome = self.query.confirm(&self.shared.client, &version).await;
                    outcome.map(|()| step = Step::Watch(version))
                }
                Step::Watch(version) => self.watch(version, &mut step, &mut trouble).await,
            };
            if let Err(fault) = outcome {
                step = step.after(&fault);
                self.pause(&fault, &mut trouble).await;
            }
        }
    }

    async fn list(&mut self, freshness: &Freshness, next: &mut Step) -> Result<(), Fault> {
        let kind = self.query.kind;
        let began = Instant::now();
        let mut list = List::open(&self.shared.client, &mut self.query, freshness).await?;
        if kind == Kind::Service {
            self.shared.is_admitted.send_replace(true);
        }
        if self.absence.is_some() && !self.was_listed {
            self.shared.recovery.notify_waiters();
        }
        let mut batch = vec![Change::ListBegins(kind)];
        let mut count = 0;
        let version = loop {
            let each = |json: &[u8]| {
                count += 1;
                batch.extend(decode(kind, json, &self.shared.node_name).map(Change::Apply));
            };
            match list.read(each).await {
                Ok(Some(version)) => break version,
                Ok(None) if batch.len() >= BATCH => self.send(std::mem::take(&mut batch)).await,
                Ok(None) => {}
                Err(fault) => {
                    if count > 0 {
                        *next = Step::List(list.freshness());
                    }
                    return Err(fault);
                }
            }
        };
        batch.push(Change::ListEnds(kind));
        self.send(batch).await;
        self.answer();
        self.was_listed = true;
        let plural = resource(kind).plural;
        let took = began.elapsed();
        tracing::info!(count, ?took, "listed {plural}");
        match kind {
            Kind::SourceRangeList => _ = self.shared.lists_read.send_replace(true),
            Kind::PeerNode if count > MANY_PEERS => tracing::warn!(
                "policies make every node watch all {count} Nodes; set --node-cidrs to spare the \
                 API server"
            ),
            _ => {}
        }
        *next = Step::Watch(version);
        Ok(())
    }

    async fn watch(
        &mut self,
        version: String,
        next: &mut Step,
        trouble: &mut Trouble,
    ) -> Result<(), Fault> {
        let chunks = self.query.watch(&self.shared.client, &version).await?;
        let kind = self.query.kind;
        let began = Instant::now();
        self.absence = None;
        self.report_readable(true);
        if std::mem::take(&mut trouble.failing) {
            tracing::info!("watching {} again", resource(kind).plural);
            self.shared.recovery.notify_waiters();
        }
        let shared = self.shared.clone();
        let mut watch = Watch::new(chunks, kind, &shared.node_name, version.clone());
        let end = loop {
            let mut burst = Vec::new();
            let outcome = watch.read(&mut burst).await;
            if !burst.is_empty() {
                self.send(burst).await;
            }
            if let Err(end) = outcome {
                break end;
            }
        };
        if began.elapsed() >= STEADY {
            *trouble = Trouble::default();
        } else if matches!(end, End::Closed) && watch.version == version {
            // Closed early, with nothing said: this must not become a tight loop.
            sleep(trouble.backoff.advance(&mut trouble.rng)).await;
        }
        *next = match end {
            End::Garbled(_) => Step::List(Freshness::NotOlderThan(watch.version)),
            End::Closed | End::Failed(_) => Step::Watch(watch.version),
        };
        match end {
            End::Closed => Ok(()),
            End::Failed(fault) | End::Garbled(fault) => Err(fault),
        }
    }

    async fn pause(&mut self, fault: &Fault, trouble: &mut Trouble) {
        let plural = resource(self.query.kind).plural;
        if self.query.can_do_without(fault) {
            if self.query.need() == Need::Restricting || self.query.is_not_served(fault) {
                trouble.failing = self.was_listed;
                return self.do_without(fault).await;
            }
            self.answer();
        }
        if fault.code() == Some(StatusCode::FORBIDDEN) && self.was_listed {
            self.report_readable(false);
        }
        trouble.failing = true;
        let asked = fault.retry_after;
        let pause = trouble.backoff.advance(&mut trouble.rng);
        let retry_in = Duration::from_millis((asked + pause).as_millis() as u64);
        if fault.code() == Some(StatusCode::GONE) {
            tracing::info!("the history of {plural} was compacted, so listing them again");
        } else {
            tracing::warn!(?retry_in, "{fault}");
        }
        sleep(asked).await;
        tokio::select! {
            () = sleep(pause) => {}
            () = self.shared.recovery.notified(), if !trouble.hurried => {
                trouble.hurried = true;
                trouble.backoff = Backoff::default();
            }
        }
    }

    /// Says once that the kind cannot be read, and waits until that may have changed. What was
    /// read before stays in force.
    async fn do_without(&mut self, fault: &Fault) {
        if self.absence.is_none() {
            report_absence(self.query.kind, fault, self.was_listed);
            if self.was_listed {
                self.report_readable(false);
            } else {
                self.send(vec![Change::Unreadable(self.query.kind)]).await;
            }
            self.answer();
        }
        let absence = self.absence.get_or_insert_with(Absence::begin);
        tokio::select! {
            () = absence.wait(&self.shared.client, &self.query, fault) => {}
            () = self.shared.recovery.notified() => {}
        }
    }

    fn report_readable(&self, is_readable: bool) {
        // The Node's own follower reports on `nodes`.
        if self.query.kind != Kind::PeerNode {
            let plural = resource(self.query.kind).plural;
            self.shared.observer.set_api_readable(plural, is_readable);
        }
    }

    async fn send(&mut self, changes: Vec<Change>) {
        if self.awaits_policy_inputs && changes.iter().any(|it| matches!(it, Change::Apply(_))) {
            self.awaits_policy_inputs = false;
            self.shared.follow_policy_inputs().await;
        }
        // The receiver is gone only when the daemon is stopping, which `run` notices.
        let _ = self.shared.changes.send(changes).await;
    }

    fn answer(&mut self) {
        if let Some(answered) = self.answered.take() {
            // Nobody listens once the grace period is over.
            let _ = answered.send(());
        }
    }
}

impl Step {
    /// The cheapest way on that cannot show an older state than the one already seen.
    fn after(self, fault: &Fault) -> Self {
        let gone = fault.code() == Some(StatusCode::GONE);
        match self {
            _ if fault.is_version_ahead() => Self::List(Freshness::Latest),
            // A CRD that is installed again begins a new history.
            _ if fault.code() == Some(StatusCode::NOT_FOUND) => Self::List(Freshness::Latest),
            Self::List(_) if gone => Self::List(Freshness::Latest),
            Self::List(freshness) => Self::List(freshness),
            Self::Confirm(version) | Self::Watch(version) if gone => {
                Self::List(Freshness::NotOlderThan(version))
            }
            Self::Confirm(version) | Self::Watch(version) => Self::Confirm(version),
        }
    }
}
