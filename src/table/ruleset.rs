//! What the table holds, as it will be once the transaction in hand is committed. If a commit
//! fails, all of this is thrown away and read from the kernel again.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;

use super::accounts::Accounts;
use super::addresses::{SharedAddress, SharedAddresses};
use super::affinity::{self, InheritedPins, PinnableBackends, Retiming, Timeouts};
use super::balancing::Pools;
use super::base::register::ID_BITS;
use super::base::{
    Column, Columns, Edits, Epoch, Ids, Options, Progress, ROOM_FOR_A_STEP, RouteKind, Trash,
    finish,
};
use super::frontends::Frontends;
use super::guard::{CompiledGuard, Filters};
use super::interval_sets::IntervalSets;
use super::leases::Lease;
use super::structure::Structure;
use crate::model::{FrontendKey, Listing, ObjectId};
use crate::plan::{NodeView, Plan};
use crate::wire::nft::{Batch, Table};

#[derive(Debug)]
pub struct Ruleset {
    pub(super) options: Options,
    pub(super) table: Table,
    pub(super) clock: Clock,
    pub(super) ids: Ids,
    pub(super) trash: Trash,
    pub(super) structure: Structure,
    pub(super) interval_sets: IntervalSets,
    pub(super) services: HashMap<Arc<ObjectId>, ServiceState>,
    pub(super) frontends: Frontends,
    pub(super) addresses: SharedAddresses,
    pub(super) filters: Filters,
    pub(super) pools: Pools,
    pub(super) affinity: AffinityState,
    /// Of the Services that hold any. Sorted.
    pub(super) pin_leases: HashMap<Arc<ObjectId>, Vec<Lease>>,
    pub(super) accounts: Accounts,
}

#[derive(Debug, Default)]
pub struct Clock {
    /// The epoch of the latest transaction.
    pub now: Epoch,
    /// The latest that a grace period has settled.
    pub settled: Epoch,
    pub jobs_begun: u64,
}

#[derive(Debug, Default)]
pub struct AffinityState {
    pub timeouts: Timeouts,
    pub pinnable: PinnableBackends,
    pub inherited_pins: InheritedPins,
}

/// What one Service holds.
#[derive(Debug, Default)]
pub struct ServiceState {
    /// Some may have passed to another Service since.
    pub frontends: Vec<FrontendKey>,
    pub addresses: BTreeSet<SharedAddress>,
    /// Compiling a long list is slow, so it is not done again when only endpoints change.
    pub guards: Vec<CompiledGuard>,
}

impl Ruleset {
    /// The Service that everything belongs to when it is found. Its job, with an empty plan and
    /// after all the others, deletes what none of them has taken over.
    pub fn nobody() -> Arc<ObjectId> {
        Arc::new(ObjectId::new("", ""))
    }

    pub fn table(&self) -> Table {
        self.table
    }

    /// The Services that the table names, some of which may be gone.
    pub fn services(&self) -> impl Iterator<Item = &Arc<ObjectId>> {
        let services = self.services.keys().chain(self.accounts.services());
        services.filter(|service| !service.name.is_empty())
    }

    /// How many frontends and addresses the Service has in the table.
    pub fn size_of(&self, service: &ObjectId) -> usize {
        let state = self.services.get(service);
        state.map_or(0, |it| it.frontends.len() + it.addresses.len())
    }

    pub fn begin_transaction(&mut self, time: Timestamp) -> Edits {
        self.clock.now += 1;
        Edits::new(
            self.table,
            self.clock.now,
            self.clock.settled,
            time,
            self.interval_sets.count(),
        )
    }

    /// What a grace period that begins now will settle.
    pub fn epoch(&self) -> Epoch {
        self.clock.now
    }

    pub fn handle_settled(&mut self, epoch: Epoch) {
        self.clock.settled = epoch;
        self.frontends.handle_settled(epoch);
    }

    pub fn set_node(&mut self, node: NodeView) {
        self.structure.set_node(node);
    }

    /// Services can be written from then on.
    pub fn has_structure(&self) -> bool {
        self.structure.is_complete()
    }

    pub fn has_stale_structure(&self) -> bool {
        self.structure.is_stale()
    }

    pub fn write_structure(&mut self, edits: &mut Edits) -> Progress {
        if !self.structure.is_complete() {
            finish!(self.structure.write_table(self.options, edits));
            finish!(self.empty_trash(edits));
            edits.keep_order();
        }
        (self.structure).write_chains(self.options, &mut self.interval_sets, edits)
    }

    /// A list goes to the kernel only if some guard uses it.
    pub fn set_list(&mut self, name: &str, listing: Option<&Listing>) {
        self.filters.chains.set_list(name, listing);
    }

    /// Whether every rule has the list's edits from before this transaction.
    pub fn has_list_as_of(&self, name: &str, epoch: Epoch) -> bool {
        self.filters.chains.has_list_as_of(name, epoch)
    }

    pub fn has_stale_lists(&self) -> bool {
        self.filters.chains.has_stale_lists()
    }

    pub fn lists_await_grace_period(&self) -> bool {
        self.filters.chains.awaits_grace_period()
    }

    pub fn write_lists(&mut self, edits: &mut Edits) -> Progress {
        (self.filters.chains).write_lists(&mut self.interval_sets, edits)
    }

    /// The pins that a Service gets from an earlier proxy, to be written before it is served.
    pub fn pins_inherited_by(&self, plan: &Plan) -> Vec<Batch> {
        if self.affinity.inherited_pins.is_empty() {
            return Vec::new();
        }
        let is_new = |key| {
            self.frontends
                .entries
                .get(key)
                .is_none_or(|it| !it.is_served)
        };
        let new = plan.frontends.iter().filter(|it| is_new(&it.key));
        affinity::inherit(self.table, &self.affinity.inherited_pins, new)
    }

    /// Call once every Service has been written.
    pub fn forget_inheritance(&mut self) {
        self.affinity.inherited_pins = Default::default();
        self.accounts.inherited = Default::default();
    }

    pub fn has_retimings(&self) -> bool {
        self.affinity.timeouts.has_retimings()
    }

    pub fn take_retimings(&mut self) -> Vec<Retiming> {
        self.affinity.timeouts.take_retimings()
    }

    pub fn has_garbage(&self) -> bool {
        !self.trash.is_empty()
            || self.filters.has_garbage()
            || self.interval_sets.has_garbage()
            || self.affinity.timeouts.has_garbage()
            || self.pools.has_garbage()
    }

    /// Deletes what has had no user for a grace period. Chains and sets go first, since they slow
    /// down every commit.
    pub fn collect_garbage(&mut self, edits: &mut Edits) -> Progress {
        loop {
            finish!(self.empty_trash(edits));
            if !edits.has_room(ROOM_FOR_A_STEP) {
                return Progress::OutOfRoom;
            }
            let collected = self.interval_sets.collect_garbage(edits)
                || self.affinity.timeouts.collect_garbage(self.options, edits)
                || self.filters.collect_garbage(
                    &mut self.ids,
                    &mut self.trash,
                    &mut self.interval_sets,
                    edits,
                )
                || self
                    .pools
                    .collect_garbage(&mut self.ids, &mut self.trash, edits);
            match (collected, self.has_garbage()) {
                (true, _) => {}
                (false, true) => return Progress::Waiting,
                (false, false) => return Progress::Done,
            }
        }
    }

    pub(super) fn service(&mut self, service: &Arc<ObjectId>) -> &mut ServiceState {
        self.services.entry(service.clone()).or_default()
    }

    pub(super) fn write_frontend(
        &mut self,
        frontend: &FrontendKey,
        new: Columns,
        edits: &mut Edits,
    ) {
        if let Some(old) = self.frontends.write(frontend, new, edits) {
            self.change_users(old, new);
        }
    }

    /// A frontend is a user of all that its columns refer to.
    pub(super) fn change_users(&mut self, old: Columns, new: Columns) {
        let now = self.clock.now;
        for route in RouteKind::BOTH.map(RouteKind::column) {
            self.pools.reroute(old[route], new[route], now);
        }
        self.filters.share(new[Column::Filter]);
        self.filters.release(old[Column::Filter], now);
        let chains = &mut self.filters.chains.store;
        chains.acquire(&(new[Column::Limiter] & ID_BITS));
        chains.release(&(old[Column::Limiter] & ID_BITS), now);
        self.affinity.timeouts.share(new[Column::StickyTimeout]);
        self.affinity
            .timeouts
            .release(old[Column::StickyTimeout], now);
    }

    fn empty_trash(&mut self, edits: &mut Edits) -> Progress {
        while edits.has_room(1) {
            let Some((set, key)) = self.trash.pop() else {
                self.trash.shrink_to(ROOM_FOR_A_STEP);
                return Progress::Done;
            };
            edits.delete(&set, &key);
        }
        Progress::OutOfRoom
    }
}
