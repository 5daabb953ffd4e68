//! Brings one Service from what the table holds to its plan, in steps that can stop wherever a
//! transaction is full, and be abandoned at any point.
//!
//! A packet reads its frontend's guard first and its backends afterwards, and a commit can fall
//! between the two. So when both change, the guard first becomes one that admits only whom the
//! old and the new both admit. The backends change a grace period later, and the new guard with them.

mod leaving;

use std::sync::Arc;

use foldhash::HashMap;

use super::accounts::Counter;
use super::addresses::SharedAddress;
use super::affinity::{Pinnable, pinnable, sticky_port, sticky_timeout};
use super::base::register::{ID_BITS, Id, flag};
use super::base::{Column, Columns, Edits, Epoch, Progress, ROOM_FOR_A_STEP, RouteKind, finish};
use super::guard::{Filter, LimiterChain, OUTSIDERS_ONLY, OwnSets, SourceChain};
use super::leases::Lease;
use super::ruleset::Ruleset;
use super::target::{Destination, Target, WantedFrontend};
use crate::model::{Family, FrontendKey, ObjectId};
use crate::plan::Plan;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    AddCounters,
    ChoosePools,
    Tighten,
    FillNewPools,
    AddBackendAddresses,
    AwaitGuards,
    WritePinnable,
    RenewLeases,
    EditPools,
    Switch,
    EndLeases,
    RetireBlocks,
    Leave,
    AddClusterIps,
    ReleaseAddresses,
    DeleteCounters,
}

const STEPS: [Step; 16] = {
    use Step::*;
    [
        AddCounters,
        ChoosePools,
        Tighten,
        FillNewPools,
        AddBackendAddresses,
        AwaitGuards,
        WritePinnable,
        RenewLeases,
        EditPools,
        Switch,
        EndLeases,
        RetireBlocks,
        Leave,
        AddClusterIps,
        ReleaseAddresses,
        DeleteCounters,
    ]
};

#[derive(Debug)]
struct ChosenPool {
    id: Id,
    /// How many elements its edit takes, if it is one that is in use.
    edit: Option<usize>,
    pinnable: Option<Pinnable>,
}

#[derive(Debug)]
pub struct Job {
    service: Arc<ObjectId>,
    serial: u64,
    /// Its plan goes with the lists as they read before this transaction.
    began: Epoch,
    target: Target,
    step: usize,
    /// How many of the step's items are done.
    cursor: usize,
    /// For each of the target's pools, one that its frontends use now, and how many of them do.
    candidates: Vec<(Id, usize)>,
    pools: Vec<ChosenPool>,
    /// What the job keeps from being collected, by the address of the filter.
    filters: HashMap<usize, (Arc<Filter>, Id)>,
    timeouts: Vec<u32>,
    limiters: HashMap<(Family, LimiterChain), Id>,
    /// By the old filter and the address of the new one.
    interim_filters: HashMap<(Id, usize), Arc<Filter>>,
    unwanted_addresses: Vec<SharedAddress>,
    /// Those that the step in hand renews or ends.
    leases: Vec<Lease>,
    /// A transaction by which all its frontends were written, once that matters.
    switched: Option<Epoch>,
    /// The frontends that it took out of the table.
    pub removed: Vec<FrontendKey>,
}

impl Job {
    pub fn new(ruleset: &mut Ruleset, service: Arc<ObjectId>, plan: &Plan) -> Self {
        let target = Target::new(ruleset, &service, plan);
        let mut candidates = vec![(0, 0); target.pools.len()];
        for frontend in &target.frontends {
            let columns = ruleset.frontends.columns(&frontend.key);
            for (route, index) in frontend.pools() {
                let current = columns[route.column()] & ID_BITS;
                let (candidate, users) = &mut candidates[index];
                if *users == 0 && ruleset.pools.has(current) {
                    *candidate = current;
                }
                *users += usize::from(*candidate == current && current != 0);
            }
        }
        ruleset.clock.jobs_begun += 1;
        Self {
            service,
            serial: ruleset.clock.jobs_begun,
            began: ruleset.clock.now,
            target,
            step: 0,
            cursor: 0,
            candidates,
            pools: Vec::new(),
            filters: HashMap::default(),
            timeouts: Vec::new(),
            limiters: HashMap::default(),
            interim_filters: HashMap::default(),
            unwanted_addresses: Vec::new(),
            leases: Vec::new(),
            switched: None,
            removed: Vec::new(),
        }
    }

    /// It may yet take a frontend over from another Service.
    pub fn is_claiming(&self) -> bool {
        STEPS
            .get(self.step)
            .is_some_and(|&step| step <= Step::Tighten)
    }

    /// A frontend for which `has_heir` holds is left in place until its new Service has taken it.
    pub fn advance(
        &mut self,
        ruleset: &mut Ruleset,
        edits: &mut Edits,
        has_heir: &dyn Fn(&FrontendKey) -> bool,
    ) -> Progress {
        while let Some(&step) = STEPS.get(self.step) {
            while self.cursor < self.items(step, ruleset) {
                if !edits.has_room(ROOM_FOR_A_STEP) {
                    return Progress::OutOfRoom;
                }
                edits.visit(1);
                finish!(self.run(step, ruleset, edits, has_heir));
                self.cursor += 1;
            }
            edits.keep_order();
            self.leases.clear();
            self.step += 1;
            self.cursor = 0;
        }
        if self.target.frontends.is_empty() {
            ruleset.services.remove(&self.service);
        } else {
            ruleset.service(&self.service).frontends =
                self.target.frontends.iter().map(|it| it.key).collect();
        }
        Progress::Done
    }

    /// Must be called whether or not the job is done.
    pub fn release(&mut self, ruleset: &mut Ruleset) {
        let now = ruleset.clock.now;
        for pool in self.pools.drain(..) {
            ruleset.pools.release(pool.id, now);
        }
        for (_, (_, id)) in self.filters.drain() {
            ruleset.filters.release(id, now);
        }
        for (_, id) in self.limiters.drain() {
            ruleset.filters.chains.store.release(&id, now);
        }
        for timeout in self.timeouts.drain(..) {
            ruleset.affinity.timeouts.release(timeout, now);
        }
    }

    fn items(&mut self, step: Step, ruleset: &mut Ruleset) -> usize {
        match step {
            Step::AddCounters | Step::DeleteCounters => 1,
            Step::ChoosePools | Step::FillNewPools | Step::EditPools => self.target.pools.len(),
            Step::Tighten | Step::AwaitGuards | Step::WritePinnable | Step::Switch => {
                self.target.frontends.len()
            }
            Step::RenewLeases | Step::EndLeases => {
                if self.cursor == 0 && self.leases.is_empty() {
                    self.leases = self.leases_for(step, ruleset);
                }
                self.leases.len()
            }
            Step::AddBackendAddresses => self.first_cluster_ip(),
            Step::AddClusterIps => self.target.addresses.len() - self.first_cluster_ip(),
            Step::RetireBlocks | Step::Leave => ruleset.service(&self.service).frontends.len(),
            Step::ReleaseAddresses => {
                if self.cursor == 0 {
                    let held = ruleset.service(&self.service).addresses.iter().copied();
                    self.unwanted_addresses = held
                        .filter(|it| self.target.addresses.binary_search(it).is_err())
                        .collect();
                }
                self.unwanted_addresses.len()
            }
        }
    }

    /// One that an abandoned job leaves behind runs out by itself.
    fn leases_for(&self, step: Step, ruleset: &mut Ruleset) -> Vec<Lease> {
        let wanted = &self.target.pin_leases;
        if step == Step::RenewLeases {
            let pools = self.pools.iter().zip(&self.target.pools);
            let partial = pools.filter(|(_, content)| content.whole.is_some());
            let of_pools = partial.map(|(pool, _)| Lease::Pool(pool.id));
            return of_pools.chain(wanted.iter().copied()).collect();
        }
        let held = match wanted.is_empty() {
            true => ruleset.pin_leases.remove(&self.service),
            false => ruleset
                .pin_leases
                .insert(self.service.clone(), wanted.clone()),
        };
        let held = held.into_iter().flatten();
        held.filter(|it| wanted.binary_search(it).is_err())
            .collect()
    }

    fn first_cluster_ip(&self) -> usize {
        self.target
            .addresses
            .partition_point(|it| !matches!(it, SharedAddress::ClusterIp(_)))
    }

    fn run(
        &mut self,
        step: Step,
        ruleset: &mut Ruleset,
        edits: &mut Edits,
        has_heir: &dyn Fn(&FrontendKey) -> bool,
    ) -> Progress {
        let service = &self.service;
        let item = self.cursor;
        let is_wanted = |&counter: &Counter| self.target.counters[counter as usize];
        match step {
            Step::AddCounters => {
                for counter in Counter::ALL.into_iter().filter(is_wanted) {
                    (ruleset.accounts).add_counter(service, counter, &mut ruleset.ids, edits);
                }
            }
            Step::DeleteCounters => {
                for counter in Counter::ALL.into_iter().filter(|it| !is_wanted(it)) {
                    (ruleset.accounts).delete_counter(service, counter, &mut ruleset.ids, edits);
                }
            }
            Step::ChoosePools => self.choose_pool(ruleset, edits),
            Step::Tighten => return self.tighten(ruleset, edits),
            Step::FillNewPools | Step::EditPools => {
                let pool = &self.pools[item];
                if pool.edit.is_some() != (step == Step::EditPools) {
                    return Progress::Done;
                }
                if pool.edit.is_some_and(|cost| !edits.has_room(cost + 1)) {
                    return Progress::OutOfRoom;
                }
                let content = &self.target.pools[item];
                return (ruleset.pools).write(pool.id, content, &mut ruleset.ids, edits);
            }
            Step::RenewLeases => self.leases[item].renew(edits),
            Step::EndLeases => self.leases[item].end(edits),
            Step::AddBackendAddresses | Step::AddClusterIps => {
                let first = match step {
                    Step::AddClusterIps => self.first_cluster_ip(),
                    _ => 0,
                };
                let address = self.target.addresses[first + item];
                if ruleset.service(service).addresses.insert(address) {
                    ruleset.addresses.acquire(address, edits);
                }
            }
            Step::ReleaseAddresses => {
                let address = self.unwanted_addresses[item];
                if ruleset.service(service).addresses.remove(&address) {
                    ruleset.addresses.release(address, edits);
                }
            }
            Step::AwaitGuards => {
                let frontend = &self.target.frontends[item];
                let is_guarded = || {
                    frontend.filter.is_some()
                        || ruleset.frontends.columns(&frontend.key)[Column::Filter] != 0
                };
                if ruleset.frontends.has_unsettled_guard(&frontend.key)
                    && is_guarded()
                    && self.reroutes(frontend, ruleset)
                {
                    return Progress::Waiting;
                }
            }
            Step::WritePinnable => return self.write_pinnable(ruleset, edits),
            Step::Switch => return self.switch(ruleset, edits),
            Step::RetireBlocks => return self.retire_block(ruleset, edits, has_heir),
            Step::Leave => return self.leave(ruleset, edits, has_heir),
        }
        Progress::Done
    }

    fn choose_pool(&mut self, ruleset: &mut Ruleset, edits: &mut Edits) {
        let content = &self.target.pools[self.cursor];
        let (candidate, users) = self.candidates[self.cursor];
        edits.visit(content.size() / 4);
        let edit = (ruleset.pools).acquire_for_edit(candidate, users, content, edits);
        let id = match edit {
            Some(_) => candidate,
            None => ruleset.pools.acquire_new(content, &mut ruleset.ids),
        };
        self.pools.push(ChosenPool {
            id,
            edit,
            pinnable: None,
        });
    }

    fn route(&self, frontend: &WantedFrontend, route: RouteKind) -> u32 {
        frontend.routes[route as usize].map_or(0, |(destination, flags)| match destination {
            Destination::Pool(index) => self.pools[index].id | flags,
            Destination::Nowhere(stand_in) => stand_in | flags,
        })
    }

    /// Whether its connections may go anywhere new.
    fn reroutes(&self, frontend: &WantedFrontend, ruleset: &Ruleset) -> bool {
        let columns = ruleset.frontends.columns(&frontend.key);
        let differs = |route: RouteKind| {
            (columns[route.column()] ^ self.route(frontend, route))
                & !(flag::GUARDED | flag::HAS_EXTRAS)
                != 0
        };
        RouteKind::BOTH.into_iter().any(differs)
            || frontend
                .pools()
                .any(|(_, index)| self.pools[index].edit != Some(0))
    }

    fn tighten(&mut self, ruleset: &mut Ruleset, edits: &mut Edits) -> Progress {
        let frontend = &self.target.frontends[self.cursor];
        let key = frontend.key;
        let mut columns = ruleset.frontends.columns(&key);
        let claim = &mut ruleset.frontends.entries.entry(key).or_default().claim;
        if claim
            .replace((self.service.clone(), self.serial))
            .is_none_or(|(owner, _)| owner != self.service)
        {
            ruleset.service(&self.service).frontends.push(key);
        }
        let old_id = columns[Column::Filter];
        let Some(new) = frontend.filter.clone() else {
            return Progress::Done;
        };
        if columns[Column::Route] == 0 {
            // If another program deleted the route, the frontend is out until its guard is right.
            ruleset.write_frontend(&key, columns, edits);
            return Progress::Done;
        }
        let filter = match ruleset.filters.get(old_id) {
            Some(old) if *old != new && self.reroutes(frontend, ruleset) => {
                let known = self
                    .interim_filters
                    .entry((old_id, Arc::as_ptr(&new).addr()));
                known.or_insert_with(|| Arc::new(old.and(&new))).clone()
            }
            _ => new,
        };
        finish!(self.use_filter(&filter, &mut columns, ruleset, edits));
        columns[Column::Route] |= flag::GUARDED;
        columns[Column::Account] = ruleset.accounts.id_of(&self.service);
        ruleset.write_frontend(&key, columns, edits);
        Progress::Done
    }

    /// Puts the filter's id in the columns, once the kernel has all of the filter.
    fn use_filter(
        &mut self,
        filter: &Arc<Filter>,
        columns: &mut Columns,
        ruleset: &mut Ruleset,
        edits: &mut Edits,
    ) -> Progress {
        if ruleset.filters.get(columns[Column::Filter]) == Some(filter) {
            return Progress::Done;
        }
        let held = self.filters.entry(Arc::as_ptr(filter).addr());
        let (_, id) = *held.or_insert_with(|| {
            (
                filter.clone(),
                ruleset.filters.acquire(
                    filter,
                    &self.target.own_sets,
                    &mut ruleset.ids,
                    &mut ruleset.interval_sets,
                ),
            )
        });
        finish!(
            ruleset
                .filters
                .write(id, self.began, &mut ruleset.interval_sets, edits)
        );
        columns[Column::Filter] = id;
        Progress::Done
    }

    fn write_pinnable(&mut self, ruleset: &mut Ruleset, edits: &mut Edits) -> Progress {
        let frontend = &self.target.frontends[self.cursor];
        let mut wanted = [None, None];
        if let Some(affinity) = frontend.affinity {
            for (route, index) in frontend.pools() {
                let backends = self.target.pools[index].whole_backends();
                let known = &mut self.pools[index].pinnable;
                let known = known.get_or_insert_with(|| pinnable(backends, affinity.by_address));
                wanted[route as usize] = Some(known.clone());
            }
        }
        for route in RouteKind::BOTH {
            finish!(ruleset.affinity.pinnable.write(
                &frontend.key,
                route,
                wanted[route as usize].as_ref(),
                edits
            ));
        }
        Progress::Done
    }

    fn switch(&mut self, ruleset: &mut Ruleset, edits: &mut Edits) -> Progress {
        let frontend = &self.target.frontends[self.cursor];
        let key = frontend.key;
        let affinity = (frontend.affinity).map(|it| (sticky_port(&it), sticky_timeout(&it)));
        let limiter = frontend.limiter.clone();
        let old = ruleset.frontends.columns(&key);
        let mut new = Columns::default();
        new[Column::Extras] = frontend.extras;
        for route in RouteKind::BOTH {
            new[route.column()] = self.route(frontend, route);
        }
        if let Some(filter) = frontend.filter.clone() {
            new[Column::Filter] = old[Column::Filter];
            finish!(self.use_filter(&filter, &mut new, ruleset, edits));
        }
        if let Some((chain, outsiders_only)) = limiter {
            let id = self.acquire_limiter(key.family(), chain, ruleset);
            let sets = &mut ruleset.interval_sets;
            finish!(ruleset.filters.chains.write(id, self.began, sets, edits));
            new[Column::Limiter] = if outsiders_only {
                id | OUTSIDERS_ONLY
            } else {
                id
            };
        }
        if let Some((port, timeout)) = affinity {
            finish!(self.use_timeout(timeout, ruleset, edits));
            (new[Column::StickyPort], new[Column::StickyTimeout]) = (port, timeout);
            if old[Column::StickyPort] == port
                && ![0, timeout].contains(&old[Column::StickyTimeout])
            {
                (ruleset.affinity.timeouts).note_retiming(
                    port,
                    old[Column::StickyTimeout],
                    timeout,
                );
            }
        }
        if self.target.counters.contains(&true) {
            new[Column::Account] = ruleset.accounts.id_of(&self.service);
        }
        ruleset.write_frontend(&key, new, edits);
        Progress::Done
    }

    fn acquire_limiter(
        &mut self,
        family: Family,
        chain: LimiterChain,
        ruleset: &mut Ruleset,
    ) -> Id {
        *(self.limiters.entry((family, chain))).or_insert_with_key(|(_, chain)| {
            ruleset.filters.chains.acquire(
                (family, SourceChain::Limiter(chain.clone())),
                &OwnSets::new(),
                &mut ruleset.ids,
                &mut ruleset.interval_sets,
            )
        })
    }

    fn use_timeout(&mut self, timeout: u32, ruleset: &mut Ruleset, edits: &mut Edits) -> Progress {
        if !self.timeouts.contains(&timeout) {
            (ruleset.affinity.timeouts).acquire(timeout, ruleset.options, edits);
            self.timeouts.push(timeout);
        }
        ruleset.affinity.timeouts.await_chain(timeout, edits)
    }
}
