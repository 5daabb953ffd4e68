//! The maps that are keyed by a frontend. Each gives one value for the register.

use std::ops::{Index, IndexMut};

use compact_str::{CompactString, format_compact};

use super::{KeyKind, SetName};
use crate::wire::nft::Rule;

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
    /// The flags of the features that few frontends use.
    Extras,
    /// The id of its limiter chain.
    Limiter,
}

impl Column {
    pub const ALL: [Self; 9] = [
        Self::Shortcut,
        Self::Route,
        Self::LocalRoute,
        Self::Filter,
        Self::Account,
        Self::StickyPort,
        Self::StickyTimeout,
        Self::Extras,
        Self::Limiter,
    ];

    pub fn map(self, kind: KeyKind) -> SetName {
        kind.name(match self {
            Self::Shortcut => "shortcuts",
            Self::Route => "routes",
            Self::LocalRoute => "local-routes",
            Self::Filter => "filters",
            Self::Account => "accounts",
            Self::StickyPort => "sticky-ports",
            Self::StickyTimeout => "sticky-timeouts",
            Self::Extras => "extras",
            Self::Limiter => "limits",
        })
    }

    pub fn holds_id(self) -> bool {
        !matches!(self, Self::StickyPort | Self::StickyTimeout | Self::Extras)
    }
}

/// Loads one of the frontend's columns into the register.
pub fn load(kind: KeyKind, column: Column) -> Rule {
    kind.rule().priority_from(&kind.fields(), &column.map(kind))
}

/// A frontend's value in each [`Column`]. Zero stands for none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Columns([u32; Column::ALL.len()]);

impl Index<Column> for Columns {
    type Output = u32;

    fn index(&self, column: Column) -> &u32 {
        &self.0[column as usize]
    }
}

impl IndexMut<Column> for Columns {
    fn index_mut(&mut self, column: Column) -> &mut u32 {
        &mut self.0[column as usize]
    }
}

/// One of a frontend's two ways to its backends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RouteKind {
    Cluster,
    /// For outside clients under `externalTrafficPolicy: Local`.
    Local,
}

impl RouteKind {
    pub const BOTH: [Self; 2] = [Self::Cluster, Self::Local];

    pub fn column(self) -> Column {
        match self {
            Self::Cluster => Column::Route,
            Self::Local => Column::LocalRoute,
        }
    }

    /// The name of this route's copy of a set or chain.
    pub fn prefixed(self, base: &str) -> CompactString {
        match self {
            Self::Cluster => base.into(),
            Self::Local => format_compact!("local-{base}"),
        }
    }
}
