//! A Service's plan, in the terms of the table.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::accounts::Counter;
use super::addresses::SharedAddress;
use super::affinity::endpoint_id;
use super::balancing::PoolContent;
use super::base::register::{DROP, REJECT, TAG, extras, flag};
use super::base::{Feature, KeyKind, RouteKind};
use super::defence;
use super::guard::{CompiledGuard, Filter, Filters, LimiterChain, OwnSets};
use super::leases::Lease;
use super::ruleset::Ruleset;
use super::warming::WarmingNote;
use crate::firewall::Guard;
use crate::model::{Backend, Family, FrontendKey, FrontendKind, ObjectId, Protocol};
use crate::plan::{Affinity, Frontend, Plan, Pool, SlotTable};

#[derive(Debug, Clone, Copy)]
pub enum Destination {
    /// An index into [`Target::pools`].
    Pool(usize),
    /// What stands in a route for a pool when there is no backend.
    Nowhere(u32),
}

#[derive(Debug)]
pub struct WantedFrontend {
    pub key: FrontendKey,
    /// `None` admits everyone.
    pub filter: Option<Arc<Filter>>,
    /// By [`RouteKind`], where it leads and the route's flags.
    pub routes: [Option<(Destination, u32)>; 2],
    pub affinity: Option<Affinity>,
    /// As the register holds them, or zero if it has none.
    pub extras: u32,
    /// With whether it is for outsiders only.
    pub limiter: Option<(LimiterChain, bool)>,
}

impl WantedFrontend {
    /// Each route that has backends, with its index into [`Target::pools`].
    pub fn pools(&self) -> impl Iterator<Item = (RouteKind, usize)> {
        RouteKind::BOTH
            .into_iter()
            .filter_map(|route| match self.routes[route as usize]? {
                (Destination::Pool(index), _) => Some((route, index)),
                (Destination::Nowhere(_), _) => None,
            })
    }
}

#[derive(Debug, Default)]
pub struct Target {
    pub frontends: Vec<WantedFrontend>,
    pub pools: Vec<PoolContent>,
    pub own_sets: OwnSets,
    /// Sorted.
    pub addresses: Vec<SharedAddress>,
    /// For the pins that lead to an ejected backend. Sorted.
    pub pin_leases: Vec<Lease>,
    pub counters: [bool; Counter::ALL.len()],
}

/// The addresses of a pool's lists. A port's frontends share those, which saves comparing them.
type PoolIdentity = (Protocol, *const Backend, Option<*const SlotTable>);

struct Builder<'a> {
    filters: &'a mut Filters,
    hashes: bool,
    target: Target,
    pools_by_identity: HashMap<PoolIdentity, usize>,
    pools_by_content: HashMap<PoolContent, usize>,
    earlier_guards: Vec<CompiledGuard>,
    guards: Vec<CompiledGuard>,
}

impl Target {
    pub fn new(ruleset: &mut Ruleset, service: &Arc<ObjectId>, plan: &Plan) -> Self {
        let mut builder = Builder {
            earlier_guards: std::mem::take(&mut ruleset.service(service).guards),
            filters: &mut ruleset.filters,
            hashes: ruleset.options.has(Feature::Hash),
            target: Self::default(),
            pools_by_identity: HashMap::default(),
            pools_by_content: HashMap::default(),
            guards: Vec::new(),
        };
        for frontend in &plan.frontends {
            builder.add(frontend, plan);
        }
        let Builder {
            mut target,
            mut guards,
            ..
        } = builder;
        guards.shrink_to_fit();
        ruleset.service(service).guards = guards;

        target
            .addresses
            .extend(plan.hairpins.iter().copied().map(SharedAddress::Hairpin));
        let is_watched = |pool: &&PoolContent| {
            ruleset.options.drops_stray_segments
                && pool.protocol == Protocol::Tcp
                && !pool.kind.keeps_port
        };
        let backends = target
            .pools
            .iter()
            .filter(is_watched)
            .flat_map(PoolContent::whole_backends);
        target
            .addresses
            .extend(backends.copied().map(SharedAddress::TcpBackend));
        let sticky = target.frontends.iter().filter(|it| it.affinity.is_some());
        let sticky = BTreeSet::from_iter(sticky.flat_map(WantedFrontend::pools).map(|it| it.1));
        let backends = sticky
            .iter()
            .flat_map(|&it| target.pools[it].whole_backends());
        target
            .addresses
            .extend(backends.map(|it| SharedAddress::StickyBackend(it.address)));
        if ruleset.options.marks_openings() {
            let port = plan.health_check_port.map(SharedAddress::HealthCheckPort);
            target.addresses.extend(port);
        }
        if let Some(flood) = &plan.flood {
            let heavy = flood
                .heavy_sources
                .iter()
                .map(|it| SharedAddress::HeavySource(it.addr()));
            let relays = flood
                .relays
                .sources
                .iter()
                .copied()
                .map(SharedAddress::Relay);
            let backends = flood
                .relays
                .backends
                .iter()
                .copied()
                .map(SharedAddress::CrowdedBackend);
            target.addresses.extend(heavy.chain(relays).chain(backends));
        }
        let warming = plan.steering.iter().flat_map(|it| &it.warming);
        let notes = warming.map(|it| WarmingNote::new(service, it.address, it.since));
        target.addresses.extend(notes.map(SharedAddress::Warming));
        target.pin_leases = target.leases_of_pins();
        target.addresses.sort_unstable();
        target.addresses.dedup();
        target
    }

    fn leases_of_pins(&self) -> Vec<Lease> {
        let mut leases = BTreeSet::new();
        for frontend in &self.frontends {
            let Some(affinity) = frontend.affinity else {
                continue;
            };
            let pools = frontend.pools().map(|(_, index)| &self.pools[index]);
            for pool in pools.filter(|pool| pool.whole.is_some()) {
                let whole = pool.whole_backends().iter();
                let ejected = whole.filter(|it| pool.backends.binary_search(it).is_err());
                leases.extend(ejected.map(|&backend| Lease::Pin {
                    dialled_port: frontend.key.port,
                    endpoint: endpoint_id(backend, affinity.by_address),
                }));
            }
        }
        leases.into_iter().collect()
    }
}

impl Builder<'_> {
    fn add(&mut self, frontend: &Frontend, plan: &Plan) {
        let counted = plan.counted;
        let filter = frontend
            .guard
            .as_ref()
            .map(|it| self.compile(it, frontend.key.family()));
        let filter = filter.filter(|filter| !filter.admits_everyone());
        let is_cluster_ip = frontend.kind == FrontendKind::ClusterIp;
        let set = |flag: u32, condition: bool| if condition { flag } else { 0 };
        let limited = frontend.limiter.is_some();
        let extras = set(extras::COUNTED, counted)
            | set(extras::LIMITED, limited)
            | defence::extras_of(frontend, plan.shedding(frontend.key.protocol));
        let extras = set(TAG | extras, extras != 0);
        let sticky = set(flag::STICKY, frontend.affinity.is_some());
        let flags = sticky
            | set(flag::GUARDED, filter.is_some())
            | set(flag::HAS_LOCAL_ROUTE, frontend.local_backends.is_some())
            | set(flag::MASQUERADE, frontend.masquerade)
            | set(flag::CLUSTER_IP, is_cluster_ip)
            | set(flag::HAS_EXTRAS, extras != 0);
        let cluster = (
            self.destination(
                frontend,
                &frontend.backends,
                &frontend.table,
                &frontend.whole,
            ),
            flags,
        );
        let local = frontend.local_backends.as_ref().map(|backends| {
            (
                self.destination(
                    frontend,
                    backends,
                    &frontend.local_table,
                    &frontend.local_whole,
                ),
                sticky | flag::IS_LOCAL_ROUTE,
            )
        });

        let guarded = frontend.guard.is_some();
        let counters = [
            (Counter::Denied, guarded),
            (Counter::Audited, guarded),
            (Counter::Connections, counted),
            (Counter::NoBackend, counted),
            (Counter::PinsRefused, frontend.affinity.is_some()),
            (Counter::RateLimited, limited),
            (Counter::ConnectionLimited, limited),
            (Counter::LimitAudited, limited),
            (
                Counter::TurnedAway,
                plan.flood.as_ref().is_some_and(|it| it.shedding.is_some()),
            ),
            (Counter::CookiesSent, frontend.cookies.is_some()),
            (Counter::CookiesAccepted, frontend.cookies.is_some()),
        ];
        for (counter, wanted) in counters {
            self.target.counters[counter as usize] |= wanted;
        }
        if is_cluster_ip {
            self.target
                .addresses
                .push(SharedAddress::ClusterIp(frontend.key.address));
        }
        self.target.frontends.push(WantedFrontend {
            key: frontend.key,
            filter,
            routes: [Some(cluster), local],
            extras,
            limiter: (frontend.limiter.as_ref())
                .map(|it| (LimiterChain::compile(it, self.hashes), it.outsiders_only)),
            affinity: frontend.affinity,
        });
    }

    fn destination(
        &mut self,
        frontend: &Frontend,
        backends: &Arc<[Backend]>,
        table: &Option<Arc<SlotTable>>,
        whole: &Option<Arc<Pool>>,
    ) -> Destination {
        if backends.is_empty() {
            return Destination::Nowhere(if frontend.drops { DROP } else { REJECT });
        }
        let kind = KeyKind::of(&frontend.key).pools();
        let protocol = frontend.key.protocol;
        let identity = (protocol, backends.as_ptr(), table.as_ref().map(Arc::as_ptr));
        let index = self.pools_by_identity.entry(identity).or_insert_with(|| {
            let whole = whole.as_ref().map(|whole| PoolContent {
                kind,
                protocol,
                backends: whole.backends.clone(),
                table: whole.table.as_ref().map(|it| it.without_turns().into()),
                whole: None,
            });
            let content = PoolContent {
                kind,
                protocol,
                backends: backends.clone(),
                table: table.clone(),
                whole: whole.map(Arc::new),
            };
            *self
                .pools_by_content
                .entry(content)
                .or_insert_with_key(|content| {
                    self.target.pools.push(content.clone());
                    self.target.pools.len() - 1
                })
        });
        Destination::Pool(*index)
    }

    fn compile(&mut self, guard: &Arc<Guard>, family: Family) -> Arc<Filter> {
        let fits = |it: &&CompiledGuard| it.filter.family == family && it.guard == *guard;
        if let Some(known) = self.guards.iter().find(fits) {
            return known.filter.clone();
        }
        let compiled = match self.earlier_guards.iter().find(fits) {
            // Keeping the newest copy lets the older plan's guard be freed.
            Some(earlier) => CompiledGuard {
                guard: guard.clone(),
                ..earlier.clone()
            },
            None => self.filters.compile(guard, family),
        };
        self.target.own_sets.extend(compiled.own_sets.clone());
        self.guards.push_mut(compiled).filter.clone()
    }
}
