//! Drops denied packets before the node spends time on them: in a card, in BPF, or in an
//! nftables chain ahead of conntrack.
//!
//! The guards in nftables are the authority. An early stage may miss a denied packet, but must
//! never drop an admitted one. So it hears of each change before nftables does, and at once stops
//! dropping what the change bears on.

mod bpf;
mod choice;
mod contests;
mod denials;
mod guarded;
mod interface;
mod loading;
#[cfg(test)]
pub mod model;
mod offload;
mod retry;
mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use foldhash::HashMap;

use super::bpf::{ConntrackModule, remove_tc_filters};
use crate::host::Host;
use crate::model::{FrontendKey, ListName, ObjectId, Ranges};
use crate::netlink::nft::{Nftables, Table};
use crate::observe::{InterfaceState, Observer};
use crate::plan::{NodeView, Plan};
use crate::table::{Feature, MissingFeatures};
use bpf::{Program, Writer, Zones};
use choice::SynsOnly;
pub use choice::forecast;
use contests::Contests;
use denials::DenialReporter;
use guarded::{GuardGroup, GuardedService, NodeAddresses};
use interface::Interface;
use loading::Loader;
use offload::Offload;
pub use offload::{OFFLOAD_TABLE, can_offload};
pub use settings::{EarlyKind, EarlySettings, HardwareOffload};

/// The tables that the early drop commits to by itself.
pub const TABLES: [Table; 2] = [OFFLOAD_TABLE, denials::SAVED_COUNTS_TABLE];

/// A link on which another program of ours may run, behind the early drop.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct BpfLink {
    pub index: u32,
    pub name: String,
    /// Only a classic tc filter would run behind it.
    pub is_classic: bool,
}

pub struct EarlyDrop {
    settings: EarlySettings,
    services: HashMap<Arc<ObjectId>, Arc<GuardedService>>,
    last_number: u32,
    lists: HashMap<ListName, Ranges>,
    node: NodeAddresses,
    contests: Contests,
    /// By the link's index.
    interfaces: BTreeMap<u32, Interface>,
    loader: Loader,
    /// Nothing is loaded until a Service is guarded.
    bpf: Option<(Program, Writer)>,
    /// Our table can tell of connections in other conntrack zones.
    can_watch_zones: bool,
    /// `None` unless the program can ask conntrack.
    zones: Option<Zones>,
    /// As of the last call of [`Self::settle`], so that the end of the reading is always noticed.
    is_reading_zones: bool,
    offload: Offload,
    nft: Nftables,
    denials: DenialReporter,
    observer: Arc<Observer>,
    /// What the observer was last told; `None` before the first round.
    reported: Option<Vec<InterfaceState>>,
}

impl EarlyDrop {
    pub fn new(
        settings: &EarlySettings,
        module: Option<ConntrackModule>,
        missing: MissingFeatures,
        observer: Arc<Observer>,
    ) -> anyhow::Result<Self> {
        if let Err(error) = remove_tc_filters() {
            tracing::warn!(%error, "cannot remove the tc filter of an earlier process; it drops nothing");
        }
        Ok(Self {
            settings: settings.clone(),
            services: HashMap::default(),
            last_number: 0,
            lists: HashMap::default(),
            node: NodeAddresses::default(),
            contests: Contests::new(),
            interfaces: BTreeMap::new(),
            loader: Loader::new(module),
            bpf: None,
            can_watch_zones: !missing.contains(Feature::Log),
            zones: None,
            is_reading_zones: false,
            offload: Offload::new(settings.offload, settings.offload_budget),
            nft: Nftables::open().context("cannot open a netlink socket for the early drop")?,
            denials: DenialReporter::start(observer.clone(), settings.denial_log_rate)
                .context("cannot start counting the early drop's denials")?,
            observer,
            reported: None,
        })
    }

    /// Takes a Service's plan, before nftables gets it.
    pub fn set_plan(&mut self, service: &Arc<ObjectId>, plan: &Arc<Plan>) {
        let flipped = self.contests.set_plan(service, plan);
        self.rewrite_node_ports(&flipped);
        let groups = GuardGroup::of_plan(plan);
        let old = self.services.get(service).cloned();
        if old.as_ref().map_or(&[][..], |old| &old.groups) == groups {
            return;
        }
        let number = old.as_ref().map(|old| old.number).unwrap_or_else(|| {
            self.last_number = self.last_number.wrapping_add(1);
            self.denials.guarded(self.last_number, service.clone());
            self.last_number
        });
        let id = service.clone();
        let new = Arc::new(GuardedService { number, id, groups });
        self.offload.retract(
            &mut self.nft,
            old.iter().flat_map(|old| old.stateless_checks(&self.node)),
            new.stateless_checks(&self.node),
        );
        self.write_service(&new);
        if new.groups.is_empty() {
            self.services.remove(service);
            self.denials.unguarded(number);
        } else {
            self.services.insert(service.clone(), new);
            self.start_loading(Instant::now());
        }
    }

    fn write_service(&self, service: &Arc<GuardedService>) {
        let Some((_, writer)) = &self.bpf else {
            return;
        };
        let frontends = service.groups.iter().flat_map(|group| &group.frontends);
        let contested = frontends.filter(|it| self.contests.is_contested(it));
        writer.set_service(service.clone(), contested.copied().collect());
    }

    fn rewrite_node_ports(&self, node_ports: &BTreeSet<FrontendKey>) {
        if node_ports.is_empty() {
            return;
        }
        for service in self.services.values() {
            let mut frontends = service.groups.iter().flat_map(|group| &group.frontends);
            if frontends.any(|it| node_ports.contains(it)) {
                self.write_service(service);
            }
        }
    }

    /// Takes a list before nftables gets it. One that is missing drops nothing early.
    pub fn set_list(&mut self, name: &ListName, ranges: Option<Ranges>) {
        if self.lists.get(name) == ranges.as_ref() {
            return;
        }
        if let Some((_, writer)) = &self.bpf {
            writer.set_list(name.clone(), ranges.clone());
        }
        match ranges {
            Some(ranges) => self.lists.insert(name.clone(), ranges),
            None => self.lists.remove(name),
        };
    }

    /// `node_addresses` are those that the cluster knows the node by. They help choose the links.
    pub fn set_links(&mut self, host: &Host, node: &NodeView, node_addresses: &[IpAddr]) {
        let mut known = std::mem::take(&mut self.interfaces);
        for link in host.ingress_links(&self.settings.interfaces, node_addresses) {
            let new = || Interface::new(link.clone());
            let mut interface = known.remove(&link.index).unwrap_or_else(new);
            interface.link.clone_from(link);
            interface.leads_to_pods = node.sources.leads_to_pods(&link.name);
            self.interfaces.insert(link.index, interface);
        }
    }

    pub fn set_node(&mut self, node: &NodeView) {
        let flipped = self
            .contests
            .set_node_port_addresses(&node.node_port_addresses);
        self.rewrite_node_ports(&flipped);
        let node = NodeAddresses::new(node);
        if node == self.node {
            return;
        }
        if node.own != self.node.own {
            let services = || self.services.values();
            self.offload.retract(
                &mut self.nft,
                services().flat_map(|it| it.stateless_checks(&self.node)),
                services().flat_map(|it| it.stateless_checks(&node)),
            );
        }
        if let Some((_, writer)) = &self.bpf {
            writer.set_node(node.clone());
        }
        self.node = node;
    }

    /// Stops relying on our tables, which another program may have changed, until
    /// [`Self::settle`] is next called.
    pub fn start_over(&mut self) {
        self.zones.iter().for_each(Zones::doubt);
        self.offload.reset(&mut self.nft);
    }

    /// Is called after each round, and at [`Self::next_settle`]. Returns the indexes of the links
    /// that should have the nftables hook, and [`Self::hooked`] must follow. An error ends the process.
    pub fn settle(&mut self) -> anyhow::Result<Vec<u32>> {
        let now = Instant::now();
        let is_guarding = !self.services.is_empty();
        if self.reported.is_none() {
            self.denials.first_round_ended();
        }
        self.start_loading(now);
        self.finish_loading(now);
        self.is_reading_zones = self.zones.as_ref().is_some_and(Zones::settle);
        for interface in self.interfaces.values_mut() {
            let hook = interface.bpf_hook(self.settings.kind);
            match &self.bpf {
                Some((program, _)) if is_guarding && hook.is_some() => {
                    interface.keep_bpf(program, now);
                }
                _ => interface.release_bpf(hook),
            }
            let awaits_bpf = hook.is_some() && self.loader.is_on_first_attempt();
            let lacks_bpf = is_guarding && !interface.has_bpf() && !awaits_bpf;
            interface.want_hook(lacks_bpf, now);
        }
        let links = Vec::from_iter(self.interfaces.values().map(|it| &it.link));
        let services = self.services.values();
        let checks = services.flat_map(|it| it.stateless_checks(&self.node));
        self.offload.extend(&mut self.nft, checks, &links)?;
        self.report();
        let wanting = self.interfaces.values().filter(|it| it.wants_hook());
        Ok(wanting.map(|it| it.link.index).collect())
    }

    /// When a load is to be looked in on, or something that failed is to be tried again.
    pub fn next_settle(&self) -> Option<Instant> {
        let now = Instant::now();
        let links = self.interfaces.values();
        let links = links.flat_map(|it| [it.next_retry(), it.next_look(now)]);
        let loader = self.wanted_bpf().and(self.loader.next_poll(now));
        let zones = self.is_reading_zones.then(|| now + loading::POLL_PERIOD);
        links.chain([loader, zones]).flatten().min()
    }

    /// Whether some links still wait for the program. A node that is starting is not ready yet.
    pub fn is_loading(&self) -> bool {
        self.wanted_bpf().is_some() && self.loader.is_on_first_attempt() || self.is_reading_zones
    }

    /// Those where BPF is wanted, and drops what is denied if anything is.
    pub fn bpf_links(&self) -> Vec<BpfLink> {
        let links = self.interfaces.values().filter_map(|interface| {
            let hook = interface.bpf_hook(self.settings.kind)?;
            (self.services.is_empty() || interface.has_bpf()).then(|| BpfLink {
                index: interface.link.index,
                name: interface.link.name.clone(),
                is_classic: hook == bpf::Hook::Tc,
            })
        });
        links.collect()
    }

    /// Gives the kernel's reason, for the warning that [`Self::hooked`] then logs.
    pub fn hook_refused(&mut self, error: &dyn Display) {
        for interface in self.interfaces.values_mut() {
            interface.note_refusal(error.to_string());
        }
    }

    /// Takes every link that now has the nftables hook.
    pub fn hooked(&mut self, link_indexes: &[u32]) {
        let now = Instant::now();
        for (index, interface) in &mut self.interfaces {
            interface.note_hook(link_indexes.contains(index), now);
        }
        self.report();
    }

    /// The port from which [`OFFLOAD_TABLE`] is edited, by which to tell that from tampering.
    pub fn netlink_port(&self) -> u32 {
        self.nft.port()
    }

    fn wanted_bpf(&self) -> Option<bpf::Hook> {
        if self.services.is_empty() {
            return None;
        }
        (self.interfaces.values()).find_map(|it| it.bpf_hook(self.settings.kind))
    }

    fn start_loading(&mut self, now: Instant) {
        if let Some(hook) = self.wanted_bpf() {
            self.loader.start(hook, now);
        }
    }

    fn finish_loading(&mut self, now: Instant) {
        let Some(loaded) = self.loader.poll(now) else {
            return;
        };
        if let Err(error) = loaded.and_then(|program| Ok(self.adopt(program)?)) {
            tracing::warn!("{}", choice::explain(&error));
        }
    }

    fn adopt(&mut self, mut program: Program) -> anyhow::Result<()> {
        let (writer, drops) = program.take_maps(&self.settings)?;
        writer.set_node(self.node.clone());
        for (name, ranges) in &self.lists {
            writer.set_list(name.clone(), Some(ranges.clone()));
        }
        let observer = self.observer.clone();
        let report = move |asks| observer.set_early_drop_asks_conntrack(asks);
        report(false);
        match self
            .can_watch_zones
            .then(|| program.watch_zones(&drops, report))
        {
            Some(Ok(Some(zones))) => self.zones = Some(zones),
            Some(Ok(None)) => tracing::info!("BPF drops only SYNs: {}", SynsOnly::of_this_kernel()),
            Some(Err(error)) => {
                tracing::warn!("BPF drops only SYNs: cannot watch conntrack's zones: {error:#}");
            }
            None => {}
        }
        self.denials.read_from(drops);
        self.bpf = Some((program, writer));
        for service in self.services.values() {
            self.write_service(service);
        }
        Ok(())
    }

    fn report(&mut self) {
        let states = Vec::from_iter(self.interfaces.values().map(|it| InterfaceState {
            name: it.link.name.clone(),
            early_drop: it.kind(),
            offload: self.offload.state(&it.link),
        }));
        if self.reported.as_ref() != Some(&states) {
            self.observer.set_interfaces(states.clone());
            self.reported = Some(states);
        }
    }
}
