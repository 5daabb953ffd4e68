//! The cluster-wide resources: named lists of ranges, and the policies that apply them.

use super::{Action, ListName, NamedLists, RangeList, Scope, Selector};

/// A whole list, the head of a split one, or a part.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SourceRangeList {
    pub ranges: RangeList,
    /// Set on a part, which is no list by itself.
    pub part_of: Option<ListName>,
    /// The parts in force, sorted. While one is missing, all parts of the list are in force.
    pub parts: Vec<ListName>,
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
