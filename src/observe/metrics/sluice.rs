//! Our own metrics of the node as a whole.

use std::time::Instant;

use prometheus::{Histogram, IntCounterVec, IntGauge, IntGaugeVec, Result, exponential_buckets};

use super::registry::{Registry, sole};
use crate::firewall::SourceRangeMode;
use crate::observe::{EarlyDropKind, Observer, RepairCause, Totals, lock, logging};
use crate::plan::Ailment;

pub struct SluiceMetrics {
    pub services: IntGauge,
    frontends: IntGauge,
    backends: IntGauge,
    pub guarded_services: IntGauge,
    skipped_objects: IntGauge,
    pub unreadable_files: IntGauge,
    pub lost_resources: IntGaugeVec,
    pub commit_duration: Histogram,
    pub repairs: IntCounterVec,
    pub ejections: IntCounterVec,
    pub kube_proxy_running: IntGauge,
    pub unbound_health_check_ports: IntGauge,
    pub conntrack_entries: IntGauge,
    pub conntrack_limit: IntGauge,
}

impl SluiceMetrics {
    pub fn new(registry: &Registry, mode: SourceRangeMode) -> Result<Self> {
        registry
            .gauges("sluice_build_info", &["version"], "Always 1.")?
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        registry
            .gauges("sluice_source_range_mode_info", &["mode"], "Always 1.")?
            .with_label_values(&[mode.name()])
            .set(1);
        let repairs = registry.counters(
            "sluice_repairs_total",
            &["cause"],
            "Times that the rules were written afresh.",
        )?;
        // A series that first appears at 1 shows no increase, and so would raise no alert.
        for cause in RepairCause::ALL {
            repairs.with_label_values(&[cause.name()]);
        }
        let help = "Times that a backend was ejected, over all Services.";
        let ejections = registry.counters("sluice_ejections_total", &["cause"], help)?;
        for cause in Ailment::ALL {
            ejections.with_label_values(&[cause.name()]);
        }

        Ok(Self {
            services: registry.gauge("sluice_services", "Services in the kernel.")?,
            frontends: registry.gauge("sluice_frontends", "Frontends in the kernel.")?,
            backends: registry.gauge("sluice_backends", "Backends, over all frontends.")?,
            guarded_services: registry.gauge(
                "sluice_guarded_services",
                "Services whose sources are checked.",
            )?,
            skipped_objects: registry.gauge(
                "sluice_skipped_objects",
                "Objects that are undecodable, invalid or refused by the kernel.",
            )?,
            unreadable_files: registry.gauge(
                "sluice_unreadable_files",
                "Manifest files that cannot be read as they now are.",
            )?,
            lost_resources: registry.gauges(
                "sluice_api_resource_lost",
                &["resource"],
                "1 while the API server refuses a resource that it served before.",
            )?,
            commit_duration: sole(registry.histograms(
                "sluice_commit_duration_seconds",
                &[],
                &exponential_buckets(0.000_05, 2.0, 18)?,
                "From sending a transaction to the kernel's acknowledgement.",
            )?),
            repairs,
            ejections,
            kube_proxy_running: registry.gauge(
                "sluice_kube_proxy_running",
                "1 while kube-proxy runs on this node too.",
            )?,
            unbound_health_check_ports: registry.gauge(
                "sluice_unbound_health_check_ports",
                "Health-check node ports that could not be bound.",
            )?,
            conntrack_entries: registry
                .gauge("sluice_conntrack_entries", "Entries in conntrack.")?,
            conntrack_limit: registry.gauge(
                "sluice_conntrack_limit",
                "nf_conntrack_max, where 0 is no limit.",
            )?,
        })
    }

    pub fn set_totals(&self, totals: &Totals) {
        self.services.set(totals.services);
        self.frontends.set(totals.frontends);
        self.backends.set(totals.backends);
        self.guarded_services.set(totals.guarded_services);
        self.skipped_objects.set(totals.skipped_objects);
    }
}

/// The metrics that are built for each scrape, because they change with time or may be absent.
pub fn of_this_moment(observer: &Observer) -> Result<Registry> {
    let registry = Registry::default();
    let gauge = |name, help, value: i64| registry.gauge(name, help).map(|it| it.set(value));
    let seconds = |name, help, value| {
        registry
            .seconds(name, &[], help)
            .map(|it| sole(it).set(value))
    };

    let health = lock(&observer.health).clone();
    let ready = health.waiting_for().is_empty();
    gauge("sluice_ready", "1 while /readyz passes.", ready.into())?;
    let help = "For how long the kernel has lacked some change without a break.";
    seconds(
        "sluice_sync_lag_seconds",
        help,
        health.lag(Instant::now()).as_secs_f64(),
    )?;
    if let Some(age) = observer.api_contact_age() {
        let help = "Time since the API server was last heard from, or else since start.";
        seconds("sluice_api_last_contact_age_seconds", help, age)?;
    }
    if let Some(tables) = *observer.tables.get() {
        let help = "1 while the kernel keeps other programs from changing our rules.";
        gauge("sluice_tables_owned", help, tables.owned.into())?;
    }
    if let Some(asks) = *observer.early_drop_asks_conntrack.get() {
        let help = "1 while BPF asks conntrack, and so drops more of what is denied than SYNs.";
        gauge("sluice_early_drop_asks_conntrack", help, asks.into())?;
    }
    let missing = registry.gauges(
        "sluice_kernel_feature_missing",
        &["feature"],
        "1 for each optional part of nftables that the kernel lacks.",
    )?;
    for name in observer.missing_features.get().iter() {
        missing.with_label_values(&[name]).set(1);
    }
    if let Some(state) = *observer.policy_state.get() {
        let help = "A number that is equal on nodes that hold the same lists and policies.";
        gauge("sluice_policy_digest", help, state.digest.into())?;
        let help = "1 while policies from before a restart are in force, and cannot be read.";
        gauge(
            "sluice_policies_kept_unread",
            help,
            state.kept_unread.into(),
        )?;
    }
    let help = "Log lines that were dropped, because standard error was not read in time.";
    let dropped = registry.counter("sluice_log_lines_dropped_total", help)?;
    dropped.inc_by(logging::dropped_lines());
    add_interfaces(observer, &registry)?;
    add_fast_path(observer, &registry)?;
    add_lists(observer, &registry)?;
    Ok(registry)
}

fn add_fast_path(observer: &Observer, registry: &Registry) -> Result<()> {
    let Some(state) = &*observer.fast_path.get() else {
        return Ok(());
    };
    let help = "The interfaces whose packets may take the fast path.";
    (registry.gauge("sluice_fast_path_interfaces", help)?).set(state.links as i64);
    let help = "The flows that are on the fast path.";
    (registry.gauge("sluice_fast_path_flows", help)?).set(state.flows as i64);
    let help = "Packets that the fast path has forwarded.";
    (registry.counter("sluice_fast_path_packets_total", help)?).inc_by(state.packets);
    let help = "Bytes that the fast path has forwarded, from the IP header on.";
    (registry.counter("sluice_fast_path_bytes_total", help)?).inc_by(state.bytes);
    Ok(())
}

fn add_lists(observer: &Observer, registry: &Registry) -> Result<()> {
    let gauges = |name: &str, help| {
        registry.gauges(&format!("sluice_source_range_list_{name}"), &["list"], help)
    };
    let entries = gauges("entries", "A list's valid entries that have not expired.")?;
    let invalid = gauges("invalid_entries", "A list's entries that are left out.")?;
    let age = gauges(
        "age_seconds",
        "Time since a list was last refreshed or written.",
    )?;
    let max_age = gauges("max_age_seconds", "The age past which a list is stale.")?;
    let now = jiff::Timestamp::now();
    for list in observer.lists.get().iter() {
        for (gauges, value) in [
            (&entries, Some(list.entries as i64)),
            (&invalid, Some(list.invalid as i64)),
            (&age, list.age_seconds(now)),
            (&max_age, list.max_age_seconds),
        ] {
            if let Some(value) = value {
                gauges.with_label_values(&[list.name.as_str()]).set(value);
            }
        }
    }
    Ok(())
}

fn add_interfaces(observer: &Observer, registry: &Registry) -> Result<()> {
    let hooked = registry.gauges(
        "sluice_interface_hooked",
        &["interface"],
        "1 while denied packets are dropped as they arrive on the interface.",
    )?;
    let early_drop = registry.gauges(
        "sluice_interface_early_drop",
        &["interface", "kind"],
        "1 for what drops denied packets as they arrive on the interface.",
    )?;
    let offload = registry.gauges(
        "sluice_interface_offload_state",
        &["interface", "state"],
        "1 for the state of the interface's hardware offload.",
    )?;
    let rules = registry.gauges(
        "sluice_interface_offload_rules",
        &["interface"],
        "Rules that the interface's card holds.",
    )?;
    let interfaces = observer.interfaces.get();
    for interface in interfaces.iter() {
        let (name, state) = (interface.name.as_str(), interface.offload);
        hooked
            .with_label_values(&[name])
            .set((interface.early_drop != EarlyDropKind::None).into());
        let kind = interface.early_drop.name();
        early_drop.with_label_values(&[name, kind]).set(1);
        offload.with_label_values(&[name, state.name()]).set(1);
        rules.with_label_values(&[name]).set(state.rules() as i64);
    }
    Ok(())
}
