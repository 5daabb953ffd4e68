//! Passes the reconciler's facts on to the parts that follow the kernel's state: the reports, the
//! cleaners of conntrack entries, the cookies in BPF, and the takeover from kube-proxy.

use std::sync::Arc;
use std::time::Instant;

use crate::dataplane::Counters;
use crate::dataplane::conntrack::Cleaner;
use crate::dataplane::flood::{BpfCookies, HandshakeSweeper};
use crate::flood::CookieCounts;
use crate::host::{self, Host};
use crate::model::{Family, ObjectId, PerFamily};
use crate::observe::events::EventSink;
use crate::observe::{Observer, PolicyState, Reporter, TablesState, Totals};
use crate::plan::{Cluster, Frontend, NodeView, Plan};
use crate::reconcile::{Fact, Reconciler, RepairCause, Transition};
use crate::table::{FORMAT, Options};
use crate::takeover::Takeover;

/// A round that has ended, and is not reported yet.
struct Round {
    full: bool,
    caught_up: bool,
    skipped: usize,
}

pub struct Followers {
    observer: Arc<Observer>,
    reporter: Reporter,
    pub cleaner: Cleaner,
    pub cookies: BpfCookies,
    handshakes: HandshakeSweeper,
    takeover: Takeover,
    /// As the kernel has acknowledged them.
    node: Option<Arc<NodeView>>,
    warnings: Vec<String>,
    /// As of the lists that the observer has.
    list_revisions: u64,
    round_began: Instant,
    load_began: Instant,
    ended: Option<Round>,
    is_serving: bool,
}

impl Followers {
    pub fn start(
        options: Options,
        takeover: Takeover,
        cleaner: Cleaner,
        observer: Arc<Observer>,
        events: Option<EventSink>,
    ) -> anyhow::Result<Self> {
        observer.set_tables(TablesState {
            format: FORMAT,
            owned: options.owned,
        });
        Ok(Self {
            reporter: Reporter::new(observer.clone(), events),
            cleaner,
            cookies: BpfCookies::default(),
            handshakes: HandshakeSweeper::start()?,
            takeover,
            observer,
            node: None,
            warnings: Vec::new(),
            list_revisions: 0,
            round_began: Instant::now(),
            load_began: Instant::now(),
            ended: None,
            is_serving: false,
        })
    }

    /// All that the first lists held is in the kernel.
    pub fn is_serving(&self) -> bool {
        self.is_serving
    }

    pub fn totals(&self) -> Totals {
        self.reporter.totals()
    }

    pub fn round_begins(&mut self) {
        self.round_began = Instant::now();
    }

    pub fn load_begins(&mut self) {
        self.load_began = Instant::now();
    }

    /// The daemon is not ready while its early drop is still being loaded for the first time.
    pub fn round_ends(&mut self, early_drop_is_loading: bool) {
        let must_wait =
            |round: &Round| round.caught_up && early_drop_is_loading && !self.is_serving;
        if let Some(Round {
            full,
            caught_up,
            skipped,
        }) = self.ended.take_if(|it| !must_wait(it))
        {
            let began = if full {
                self.load_began
            } else {
                self.round_began
            };
            self.reporter
                .round_ended(full, began.elapsed(), caught_up, skipped);
            self.is_serving |= caught_up;
        }
    }

    pub fn add_cookies_of_bpf(&self, counts: &mut [(ObjectId, CookieCounts)]) {
        let of_bpf = self.cookies.sent();
        for (service, counts) in counts {
            counts.sent += of_bpf.get(service).unwrap_or(&0);
        }
        self.observer.set_cookies_of_bpf(of_bpf);
    }

    pub fn offload_repaired(&self) {
        self.observer.repaired(RepairCause::Drift);
    }

    pub fn handle_host(&mut self, host: &Host, cluster: &Cluster) {
        let Some(NodeView { rules, .. }) = self.node.as_deref() else {
            return;
        };
        self.takeover.set_node(rules, host);
        let answering = host.node_port_addresses(rules);
        self.observer
            .set_node_port_addresses(PerFamily::from_fn(|family| {
                let is_limited = !rules.node_port_ranges[family].is_empty()
                    || rules.node_ports_closed[family]
                    || !host.ipv6 && family == Family::V6;
                is_limited.then(|| {
                    answering
                        .iter()
                        .copied()
                        .filter(|&it| Family::of(it) == family)
                        .collect()
                })
            }));

        let mut warnings = host::node_warnings(cluster, rules);
        warnings.extend(cluster.node_problem().map(|problem| problem.to_string()));
        for warning in warnings.iter().filter(|it| !self.warnings.contains(it)) {
            tracing::warn!("{warning}");
        }
        self.warnings = warnings;
    }

    pub fn handle_fact(
        &mut self,
        fact: Fact,
        reconciler: &Reconciler,
        host: &Host,
        counters: &Counters,
    ) {
        let cluster = reconciler.cluster();
        match fact {
            Fact::ObjectChanged(kind, id) => self.reporter.object(cluster, kind, &id),
            Fact::Acknowledged(transition) => self.acknowledged(&transition, cluster),
            Fact::Settled(transition) => {
                let (old, new) = transition.frontends();
                self.cleaner.service_changed(old, new);
            }
            Fact::ListSettled(name, in_force) => {
                self.cleaner.list_changed(&name, in_force.as_ref())
            }
            Fact::LeftoversRemoved(frontends) => self.cleaner.frontends_removed(frontends),
            Fact::NodeAcknowledged(node) => {
                self.cleaner.node_changed(node.clone());
                self.cookies.set_node(node.clone());
                self.observer
                    .set_node_port_destinations(node.node_port_addresses.clone());
                self.node = Some(node);
                self.handle_host(host, cluster);
            }
            Fact::Loaded { table, repaired } => {
                counters.resume(table);
                self.takeover.resume();
                if let Some(cause) = repaired {
                    self.observer.repaired(cause);
                }
            }
            Fact::LoadSettled => self.cleaner.resume(),
            Fact::RoundEnded { full, caught_up } => {
                self.observer.set_policy_state(PolicyState {
                    digest: reconciler.policy_digest(),
                    kept_unread: reconciler.keeps_policies(),
                });
                let firewall = cluster.firewall();
                if self.list_revisions != firewall.list_revisions() {
                    self.list_revisions = firewall.list_revisions();
                    self.observer.set_lists(firewall.summarise_lists());
                }
                let full = full || self.ended.as_ref().is_some_and(|it| it.full);
                self.ended = Some(Round {
                    full,
                    caught_up,
                    skipped: reconciler.skipped(),
                });
            }
            Fact::Failed(refusal) => {
                tracing::warn!(error = refusal.message, "a commit failed");
                self.observer.sync_failed();
            }
            Fact::Shunned(table) => tracing::error!(
                table = table.name,
                "our table cannot be written to, so another is filled in its place"
            ),
        }
    }

    fn acknowledged(&mut self, transition: &Transition, cluster: &Cluster) {
        let service = &transition.service;
        self.reporter.service(cluster, service, &transition.new);
        (self.reporter).steering(service, &transition.old, &transition.new);
        self.cookies.set_plan(service, &transition.new);
        let answers_flood = |plan: &Plan| plan.flood.as_ref().is_some_and(|it| it.syn_cookies);
        if let Some(node) = &self.node
            && answers_flood(&transition.new)
            && !answers_flood(&transition.old)
        {
            let frontends = transition
                .new
                .frontends
                .iter()
                .filter(|it| it.cookies.is_some());
            let frontends = frontends.map(|it| it.key).collect();
            (self.handshakes).cookies_began(frontends, node.node_port_addresses.clone());
        }
        let logged = |plan: &Plan| {
            let is_logged =
                |it: &&Frontend| it.guard.is_some() || it.limiter.is_some() || plan.flood.is_some();
            Vec::from_iter(plan.frontends.iter().filter(is_logged).map(|it| it.key))
        };
        let (old, new) = (logged(&transition.old), logged(&transition.new));
        if old != new {
            let (lost, won) = (
                old.into_iter().map(|it| (it, None)),
                new.into_iter().map(|it| (it, Some(service.clone()))),
            );
            self.observer
                .set_frontend_owners(&Vec::from_iter(lost.chain(won)));
        }
    }
}
