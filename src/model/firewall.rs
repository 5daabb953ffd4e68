//! The cluster-wide resources: named lists of ranges, and the policies that apply them.

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};

use super::{Action, LimitValues, ListName, NamedLists, PortSet, RangeList, Scope, Selector};

/// A whole list, the head of a split one, or a part.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SourceRangeList {
    pub ranges: RangeList,
    /// Only these can expire.
    pub entries: RangeList,
    /// Set on a part, which is no list by itself.
    pub part_of: Option<ListName>,
    /// The parts in force, sorted. While one is missing, all parts of the list are in force.
    pub parts: Vec<ListName>,
    /// When its feed was last fetched or, failing that, when it was last written.
    pub refreshed: Option<Timestamp>,
    /// It is stale once it has gone unrefreshed for this long.
    pub max_age: Option<SignedDuration>,
}

impl SourceRangeList {
    /// The names in its `spec`.
    pub const FIELDS: &[&str] = &["ranges", "entries", "partOf", "parts"];

    pub fn fields(&self) -> [&RangeList; 2] {
        [&self.ranges, &self.entries]
    }

    /// The ranges that never expire.
    pub fn lasting(&self) -> impl Iterator<Item = IpNet> + Clone {
        let entries = self.entries.valid.iter();
        let entries = entries.filter(|entry| self.entries.expiry(entry).is_none());
        self.ranges.ranges().chain(entries.map(|entry| entry.range))
    }

    /// The others, each with its end.
    pub fn timed(&self) -> impl Iterator<Item = (IpNet, Timestamp)> + Clone {
        let entries = self.entries.valid.iter();
        entries.filter_map(|entry| Some((entry.range, self.entries.expiry(entry)?)))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceRangePolicy {
    pub namespace_selector: Selector,
    pub service_selector: Selector,
    pub deny: Option<NamedLists>,
    pub allow: Option<NamedLists>,
    pub default_allow: Option<NamedLists>,
    /// The policy does not judge the sources in these lists.
    pub except: Option<NamedLists>,
    pub limits: LimitValues,
    pub ports: PortSet,
    pub scope: Scope,
    pub action: Action,
}

impl SourceRangePolicy {
    /// The names in its `spec`.
    pub const FIELDS: &[&str] = &[
        "namespaceSelector",
        "serviceSelector",
        "deny",
        "allow",
        "defaultAllow",
        "except",
        "sourceRateLimit",
        "sourceConnectionLimit",
        "ports",
        "scope",
        "action",
    ];

    /// Each field that names lists, by its path.
    pub fn named_lists(&self) -> impl Iterator<Item = (&'static str, &NamedLists)> {
        let fields = [
            ("spec.deny", &self.deny),
            ("spec.allow", &self.allow),
            ("spec.defaultAllow", &self.default_allow),
            ("spec.except", &self.except),
        ];
        (fields.into_iter()).filter_map(|(path, lists)| Some((path, lists.as_ref()?)))
    }
}
