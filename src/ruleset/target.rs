//! A Service's plan, in the terms of the table.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::filter::{Fence, Filter, FixedSets};
use super::layout::Lane;
use super::layout::scratch::{DROP, REJECT, TAG, flag};
use super::pins::sticky_port;
use super::state::pools::PoolContent;
use super::state::services::SharedAddress;
use super::{Counter, Ruleset};
use crate::model::{Backend, Family, ObjectId, Protocol};
use crate::policy::{Frontend, FrontendKey, FrontendKind, Guard, Plan, SlotTable};

#[derive(Debug, Clone)]
pub struct CompiledGuard {
    guard: Arc<Guard>,
    lists_readable: bool,
    filter: Arc<Filter>,
    sets: FixedSets,
}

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
    /// By lane, where it leads and the route's flags.
    pub routes: [Option<(Destination, u32)>; 2],
    /// The sticky port and the timeout, as the register holds them.
    pub affinity: Option<(u32, u32)>,
}

impl WantedFrontend {
    /// Each lane that has backends, with its index into [`Target::pools`].
    pub fn pools(&self) -> impl Iterator<Item = (Lane, usize)> {
        Lane::BOTH
            .into_iter()
            .filter_map(|lane| match self.routes[lane as usize]? {
                (Destination::Pool(index), _) => Some((lane, index)),
                (Destination::Nowhere(_), _) => None,
            })
    }
}

#[derive(Debug, Default)]
pub struct Target {
    pub frontends: Vec<WantedFrontend>,
    pub pools: Vec<PoolContent>,
    pub sets: FixedSets,
    /// Sorted.
    pub addresses: Vec<SharedAddress>,
    pub counters: [bool; Counter::ALL.len()],
}

/// The addresses of a pool's lists. A port's frontends share those, which saves comparing them.
type PoolIdentity = (Protocol, *const Backend, Option<*const SlotTable>);

struct Builder<'a> {
    ruleset: &'a Ruleset,
    target: Target,
    pools_by_identity: HashMap<PoolIdentity, usize>,
    pools_by_content: HashMap<PoolContent, usize>,
    earlier_guards: Vec<CompiledGuard>,
    guards: Vec<CompiledGuard>,
    with_kept: HashMap<(Family, Option<*const Filter>, Fence), Arc<Filter>>,
}

impl Target {
    pub fn new(ruleset: &mut Ruleset, service: &Arc<ObjectId>, plan: &Plan) -> Self {
        let mut builder = Builder {
            earlier_guards: std::mem::take(&mut ruleset.service(service).guards),
            ruleset,
            target: Self::default(),
            pools_by_identity: HashMap::default(),
            pools_by_content: HashMap::default(),
            guards: Vec::new(),
            with_kept: HashMap::default(),
        };
        for frontend in &plan.frontends {
            builder.add(frontend, plan.counted);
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
            ruleset.options.drops_stray_segments && pool.protocol == Protocol::Tcp
        };
        let backends = target
            .pools
            .iter()
            .filter(is_watched)
            .flat_map(|pool| pool.backends.iter());
        target
            .addresses
            .extend(backends.copied().map(SharedAddress::TcpBackend));
        let sticky = target.frontends.iter().filter(|it| it.affinity.is_some());
        let sticky = BTreeSet::from_iter(sticky.flat_map(WantedFrontend::pools).map(|it| it.1));
        let backends = sticky.iter().flat_map(|&it| &*target.pools[it].backends);
        target
            .addresses
            .extend(backends.map(|it| SharedAddress::StickyBackend(it.address)));
        if ruleset.options.marks_openings() {
            let port = plan.health_check_port.map(SharedAddress::HealthCheckPort);
            target.addresses.extend(port);
        }
        target.addresses.sort_unstable();
        target.addresses.dedup();
        target
    }
}

impl Builder<'_> {
    fn add(&mut self, frontend: &Frontend, counted: bool) {
        let filter = self
            .filter(frontend)
            .filter(|filter| !filter.admits_everyone());
        let is_cluster_ip = frontend.kind == FrontendKind::ClusterIp;
        let set = |flag: u32, condition: bool| if condition { flag } else { 0 };
        let sticky = set(flag::STICKY, frontend.affinity.is_some());
        let flags = sticky
            | set(flag::GUARDED, filter.is_some())
            | set(flag::HAS_LOCAL_ROUTE, frontend.local_backends.is_some())
            | set(flag::MASQUERADE, frontend.masquerade)
            | set(flag::CLUSTER_IP, is_cluster_ip)
            | set(flag::COUNTED, counted);
        let cluster = (
            self.destination(frontend, &frontend.backends, &frontend.table),
            flags,
        );
        let local = frontend.local_backends.as_ref().map(|backends| {
            (
                self.destination(frontend, backends, &frontend.local_table),
                sticky | flag::IS_LOCAL_ROUTE,
            )
        });

        let guarded = filter.is_some() || frontend.guard.is_some();
        let counters = [
            (Counter::Denied, guarded),
            (Counter::Audited, guarded),
            (Counter::Connections, counted),
            (Counter::NoBackend, counted),
            (Counter::PinsRefused, frontend.affinity.is_some()),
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
            affinity: frontend
                .affinity
                .map(|it| (sticky_port(&it), TAG | it.timeout_seconds)),
        });
    }

    fn destination(
        &mut self,
        frontend: &Frontend,
        backends: &Arc<[Backend]>,
        table: &Option<Arc<SlotTable>>,
    ) -> Destination {
        if backends.is_empty() {
            return Destination::Nowhere(if frontend.drops { DROP } else { REJECT });
        }
        let (family, protocol) = (frontend.key.family(), frontend.key.protocol);
        let identity = (protocol, backends.as_ptr(), table.as_ref().map(Arc::as_ptr));
        let index = self.pools_by_identity.entry(identity).or_insert_with(|| {
            let content = PoolContent {
                family,
                protocol,
                backends: backends.clone(),
                table: table.clone(),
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

    fn filter(&mut self, frontend: &Frontend) -> Option<Arc<Filter>> {
        let family = frontend.key.family();
        let own = frontend
            .guard
            .as_ref()
            .map(|guard| self.compile(guard, family));
        let Some(kept) = self
            .ruleset
            .kept
            .as_ref()
            .filter(|_| frontend.kind != FrontendKind::ClusterIp)
        else {
            return own;
        };
        let fence = kept
            .by_frontend
            .get(&frontend.key)
            .unwrap_or(&kept.all[family]);
        if *fence == Fence::default() {
            return own;
        }
        let both = self
            .with_kept
            .entry((family, own.as_ref().map(Arc::as_ptr), fence.clone()));
        let both = both.or_insert_with(|| {
            let kept = Filter::uniform(family, fence.clone());
            Arc::new(own.map_or_else(|| kept.clone(), |own| own.and(&kept)))
        });
        Some(both.clone())
    }

    fn compile(&mut self, guard: &Arc<Guard>, family: Family) -> Arc<Filter> {
        let lists_readable = self.ruleset.kept.is_none();
        let fits = |it: &&CompiledGuard| {
            (it.filter.family, it.lists_readable) == (family, lists_readable) && it.guard == *guard
        };
        if let Some(known) = self.guards.iter().find(fits) {
            return known.filter.clone();
        }
        let compiled = self
            .earlier_guards
            .iter()
            .find(fits)
            .cloned()
            .unwrap_or_else(|| {
                let (filter, sets) = Filter::compile(guard, family, lists_readable);
                let shared = self
                    .ruleset
                    .filter_ids
                    .get_key_value(&filter)
                    .map(|it| it.0.clone());
                CompiledGuard {
                    guard: guard.clone(),
                    lists_readable,
                    filter: shared.unwrap_or_else(|| Arc::new(filter)),
                    sets,
                }
            });
        self.target.sets.extend(compiled.sets.clone());
        self.guards
            .push_mut(CompiledGuard {
                guard: guard.clone(),
                ..compiled
            })
            .filter
            .clone()
    }
}
