//! The sets and maps that the table always has.

use std::sync::LazyLock;

use compact_str::{CompactString, format_compact};
use foldhash::HashMap;

use super::scratch::{SAVED_KEY, SCRATCH};
use super::{KeyKind, PREFIX_LENGTHS, per_family};
use crate::model::Family;
use crate::ruleset::{Counter, SourceSet};
use crate::wire::nft::{Batch, Field, SetDump, SetKind, Table};

const MOST_PINS: u32 = 1 << 21;
/// This many sources are counted at once, for each kind of [`SourceSet`].
const MOST_SOURCES: u32 = 1 << 13;
const MOST_METERS: u32 = 1 << 18;

/// One of a frontend's two ways to its backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Lane {
    Cluster,
    /// For outside clients under `externalTrafficPolicy: Local`.
    Local,
}

impl Lane {
    pub const BOTH: [Self; 2] = [Self::Cluster, Self::Local];

    pub fn route(self) -> Column {
        [Column::Route, Column::LocalRoute][self as usize]
    }

    pub fn prefixed(self, base: &str) -> CompactString {
        format_compact!("{}{base}", ["", "local-"][self as usize])
    }
}

/// A map from a frontend to one value for the scratch register.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Column {
    /// A copy of the filter if the route is guarded, and otherwise of the route.
    Shortcut,
    Route,
    LocalRoute,
    Filter,
    Account,
    /// The id that a Service port has in its pins.
    StickyPort,
    StickyTimeout,
}

impl Column {
    pub const ALL: [Self; 7] = [
        Self::Shortcut,
        Self::Route,
        Self::LocalRoute,
        Self::Filter,
        Self::Account,
        Self::StickyPort,
        Self::StickyTimeout,
    ];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Set {
    /// Every frontend that is served. Other traffic leaves after this lookup.
    Frontends(KeyKind),
    Column(KeyKind, Column),
    /// `frontend . endpoint id` to a backend that a pinned client may go to.
    Pinnable(KeyKind, Lane),

    /// `pool . protocol . slot` to a backend. N backends fill slots 0 to N-1.
    Backends(Family),
    /// A pool to its id, with its width in the extra bits.
    Widths,
    /// The same as `Backends`, for the slot table that weights and hashing give a pool.
    TableSlots(Family),
    /// A pool that has a slot table to its id, with the table's kind in the extra bits.
    Tables,

    /// `source prefix . filter` to a verdict or a fence, for the prefixes of this length.
    Prefixes(Family, u8),
    /// A filter's verdict or fence for all other sources.
    Defaults,
    /// A fence's id to its chain.
    Fences,

    /// A timeout to the chain that pins clients for that long.
    Timeouts,
    /// The addresses of the backends that a client can be pinned to.
    StickyBackends(Family),
    /// `sticky port . hash of the client` to an endpoint id.
    Pins,
    PinAllowances,

    /// An account for each Service that this counter applies to.
    Counter(Counter),
    /// `account . source`, with a counter.
    Sources(SourceSet),
    SourceAllowances(Counter),
    LogAllowances(Counter),

    ClusterIps(Family),
    /// `address . address` for each endpoint that may be on this node.
    Hairpins(Family),
    /// `address . port` for each TCP backend, if stray segments are dropped.
    TcpBackends(Family),
    /// Each `healthCheckNodePort`, if an iptables firewall is opened for them.
    HealthCheckPorts,
    SavedPriorities,
}

static NAMES: LazyLock<HashMap<Set, CompactString>> = LazyLock::new(|| {
    Set::all()
        .into_iter()
        .map(|set| (set, set.spell()))
        .collect()
});

impl Set {
    pub fn all() -> Vec<Self> {
        let mut sets = vec![Self::Widths, Self::Tables, Self::Defaults, Self::Fences];
        for family in Family::ALL {
            sets.extend(
                [
                    Self::Backends,
                    Self::TableSlots,
                    Self::ClusterIps,
                    Self::Hairpins,
                    Self::StickyBackends,
                    Self::TcpBackends,
                ]
                .map(|set| set(family)),
            );
            for kind in KeyKind::both(family) {
                sets.push(Self::Frontends(kind));
                sets.extend(Column::ALL.map(|column| Self::Column(kind, column)));
                sets.extend(Lane::BOTH.map(|lane| Self::Pinnable(kind, lane)));
            }
            let lengths = PREFIX_LENGTHS[family as usize].iter();
            sets.extend(lengths.map(|&length| Self::Prefixes(family, length)));
        }
        sets.extend(Counter::ALL.map(Self::Counter));
        sets.extend(SourceSet::all().map(Self::Sources));
        sets.extend(Counter::OF_GUARDS.map(Self::SourceAllowances));
        sets.extend(Counter::OF_GUARDS.map(Self::LogAllowances));
        sets.extend([
            Self::Timeouts,
            Self::Pins,
            Self::PinAllowances,
            Self::HealthCheckPorts,
            Self::SavedPriorities,
        ]);
        sets
    }

    pub fn name(self) -> &'static str {
        &NAMES[&self]
    }

    /// Whether a restart must read the elements of the set by this name.
    pub fn is_read_back(name: &str) -> bool {
        let is_filled_by_us =
            |set: &Self| !set.shape(|_, kind| matches!(kind, SetKind::Dynamic { .. }));
        NAMES
            .iter()
            .any(|(set, known)| known == name && is_filled_by_us(set))
    }

    pub fn declare(self, batch: &mut Batch, table: Table) {
        self.shape(|key, kind| batch.add_set(table, self.name(), key, kind));
    }

    pub fn is_declared_as(self, found: &SetDump) -> bool {
        self.shape(|key, kind| found.is_declared_as(key, kind))
    }

    fn spell(self) -> CompactString {
        match self {
            Self::Frontends(kind) => kind.name("frontends"),
            Self::Column(kind, column) => kind.name(match column {
                Column::Shortcut => "shortcuts",
                Column::Route => "routes",
                Column::LocalRoute => "local-routes",
                Column::Filter => "filters",
                Column::Account => "accounts",
                Column::StickyPort => "sticky-ports",
                Column::StickyTimeout => "sticky-timeouts",
            }),
            Self::Pinnable(kind, lane) => kind.name(&lane.prefixed("pinnable")),
            Self::Backends(family) => per_family("backends", family),
            Self::Widths => "widths".into(),
            Self::TableSlots(family) => per_family("table-slots", family),
            Self::Tables => "slot-tables".into(),
            Self::Prefixes(family, length) => {
                format_compact!("{}-{length}", per_family("prefixes", family))
            }
            Self::Defaults => "filter-defaults".into(),
            Self::Fences => "fences".into(),
            Self::Timeouts => "pin-timeouts".into(),
            Self::StickyBackends(family) => per_family("sticky-backends", family),
            Self::Pins => "pins".into(),
            Self::PinAllowances => "pin-allowances".into(),
            Self::Counter(counter) => counter.name().into(),
            Self::Sources(set) => {
                per_family(&format!("{}-sources", set.counter.name()), set.family)
            }
            Self::SourceAllowances(counter) => {
                format_compact!("{}-source-allowances", counter.name())
            }
            Self::LogAllowances(counter) => format_compact!("{}-log-allowances", counter.name()),
            Self::ClusterIps(family) => per_family("cluster-ips", family),
            Self::Hairpins(family) => per_family("hairpins", family),
            Self::TcpBackends(family) => per_family("tcp-backends", family),
            Self::HealthCheckPorts => "health-check-ports".into(),
            Self::SavedPriorities => "saved-priorities".into(),
        }
    }

    fn shape<T>(self, with: impl FnOnce(&[Field], SetKind) -> T) -> T {
        use Field::{Destination, DestinationPort, Priority, Protocol, Source};
        const NUMBER: Field = Field::Random { modulus: 1 };
        let dynamic = |size, value| SetKind::Dynamic { size, value };
        match self {
            Self::Frontends(kind) => with(&kind.fields(), SetKind::Plain),
            Self::Column(kind, _) => with(&kind.fields(), SetKind::Map(SCRATCH)),
            Self::Pinnable(kind, _) => with(
                &[&kind.fields(), SCRATCH].concat(),
                SetKind::Map(&[Destination(kind.family), DestinationPort]),
            ),
            // `nft` loads a DNAT to a port only if the rule reads the protocol.
            Self::Backends(family) | Self::TableSlots(family) => with(
                &[Priority, Protocol, NUMBER],
                SetKind::Map(&[Destination(family), DestinationPort]),
            ),
            Self::Prefixes(family, _) => with(&[Source(family), Priority], SetKind::Map(SCRATCH)),
            Self::Widths | Self::Tables | Self::Defaults => with(SCRATCH, SetKind::Map(SCRATCH)),
            Self::Fences | Self::Timeouts => with(SCRATCH, SetKind::VerdictMap),
            Self::Pins => with(&[Priority, NUMBER], dynamic(MOST_PINS, SCRATCH)),
            Self::PinAllowances | Self::SourceAllowances(_) | Self::LogAllowances(_) => {
                with(SCRATCH, dynamic(MOST_METERS, &[]))
            }
            Self::Counter(_) => with(SCRATCH, SetKind::Counters),
            Self::Sources(set) => with(&[Priority, Source(set.family)], dynamic(MOST_SOURCES, &[])),
            Self::ClusterIps(family) | Self::StickyBackends(family) => {
                with(&[Destination(family)], SetKind::Plain)
            }
            Self::Hairpins(family) => with(&[Source(family), Destination(family)], SetKind::Plain),
            Self::TcpBackends(family) => with(&[Source(family), Field::SourcePort], SetKind::Plain),
            Self::HealthCheckPorts => with(&[Protocol, DestinationPort], SetKind::Plain),
            Self::SavedPriorities => with(SAVED_KEY, dynamic(MOST_METERS, SCRATCH)),
        }
    }
}
