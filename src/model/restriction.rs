//! What a Service says about its sources. What that means in each mode is `firewall`'s to say.

use std::net::IpAddr;
use std::sync::Arc;

use compact_str::CompactString;
use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Family, FrontendKind, PerFamily, PortSet};

pub const FIELD_PATH: &str = "spec.loadBalancerSourceRanges";
pub const LEGACY_PATH: &str =
    "metadata.annotations[service.beta.kubernetes.io/load-balancer-source-ranges]";
pub const DENY_PATH: &str = "metadata.annotations[kube-sluice/deny-source-ranges]";
pub const ALLOW_LISTS_PATH: &str = "metadata.annotations[kube-sluice/allow-lists]";
pub const DENY_LISTS_PATH: &str = "metadata.annotations[kube-sluice/deny-lists]";

/// Present when the Service writes or names at least one list.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Restriction {
    /// `spec.loadBalancerSourceRanges`.
    pub field: Option<Arc<RangeList>>,
    /// The annotation `service.beta.kubernetes.io/load-balancer-source-ranges`.
    pub legacy: Option<Arc<RangeList>>,
    /// The annotation `kube-sluice/deny-source-ranges`.
    pub deny: Option<Arc<RangeList>>,
    /// The annotation `kube-sluice/allow-lists`.
    pub allow_lists: Option<NamedLists>,
    /// The annotation `kube-sluice/deny-lists`.
    pub deny_lists: Option<NamedLists>,
    pub field_meaning: FieldMeaning,
    /// `None` if the annotation is not there.
    pub scope: Option<Scope>,
    pub action: Action,
    /// The annotation `kube-sluice/source-ranges-ports`.
    pub ports: PortSet,
}

impl Restriction {
    pub fn has_lists(&self) -> bool {
        self.written_lists().next().is_some() || self.named_lists().next().is_some()
    }

    /// The lists whose ranges stand in the Service itself.
    pub fn written_lists(&self) -> impl Iterator<Item = &Arc<RangeList>> {
        [&self.field, &self.legacy, &self.deny]
            .into_iter()
            .flatten()
    }

    /// The ranges that Kubernetes itself knows of. The field wins over the annotation.
    pub fn kubernetes_ranges(&self) -> Option<&Arc<RangeList>> {
        self.field.as_ref().or(self.legacy.as_ref())
    }

    /// The same, unless they are turned into a deny list.
    pub fn allow_ranges(&self) -> Option<&Arc<RangeList>> {
        match (&self.field, self.field_meaning) {
            (Some(_), FieldMeaning::Deny) => None,
            _ => self.kubernetes_ranges(),
        }
    }

    pub fn deny_ranges(&self) -> impl Iterator<Item = &Arc<RangeList>> {
        let inverted = match self.field_meaning {
            FieldMeaning::Deny => self.field.as_ref(),
            FieldMeaning::Allow | FieldMeaning::Unknown => None,
        };
        inverted.into_iter().chain(&self.deny)
    }

    /// Each annotation that names lists, by its path.
    pub fn named_lists(&self) -> impl Iterator<Item = (&'static str, &NamedLists)> {
        let annotations = [
            (DENY_LISTS_PATH, &self.deny_lists),
            (ALLOW_LISTS_PATH, &self.allow_lists),
        ];
        (annotations.into_iter()).filter_map(|(path, lists)| Some((path, lists.as_ref()?)))
    }

    /// What a Service allows keeps Kubernetes' meaning, unless it says otherwise.
    pub fn allow_scope(&self) -> Scope {
        self.scope.unwrap_or(Scope::LoadBalancer)
    }

    pub fn deny_scope(&self) -> Scope {
        self.scope.unwrap_or(Scope::All)
    }

    /// Charts often default to `0.0.0.0/0`, and whoever left that in expects no filter.
    pub fn excludes_anyone(&self) -> bool {
        self.denies() || self.allows_only_some()
    }

    /// It keeps somebody from the load balancer who can still use the Service's other frontends.
    pub fn leaves_side_doors(&self) -> bool {
        (self.denies() && self.deny_scope() == Scope::LoadBalancer)
            || (self.allows_only_some() && self.allow_scope() == Scope::LoadBalancer)
    }

    fn denies(&self) -> bool {
        self.deny_lists.is_some() || self.deny_ranges().next().is_some()
    }

    fn allows_only_some(&self) -> bool {
        let is_narrow = |list: &Arc<RangeList>| {
            let open = PerFamily::from_fn(|family| list.everyone(family).is_some());
            let narrows = |entry: &RangeEntry| !open[Family::of(entry.range.addr())];
            list.valid.is_empty() || list.valid.iter().any(narrows)
        };
        self.allow_lists.is_some()
            || self.field_meaning == FieldMeaning::Unknown
            || self.allow_ranges().is_some_and(is_narrow)
    }
}

/// The name of a SourceRangeList, which is a DNS subdomain. It covers every part of a split list.
pub type ListName = CompactString;

/// Names that their author did not leave empty, though none of them may be valid.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NamedLists {
    /// Sorted, without repeats.
    pub names: Arc<[ListName]>,
    /// Some names were invalid or past the limit, and are left out.
    pub incomplete: bool,
}

/// A list that its author did not leave empty, though none of it may be valid.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RangeList {
    /// The field path of the whole list.
    pub path: &'static str,
    pub valid: Vec<RangeEntry>,
    /// The index and text of each valid entry that is not written in canonical form.
    pub respelt: Vec<(u32, CompactString)>,
    /// In order of index. Only the entries of a SourceRangeList have any.
    pub notes: Vec<Note>,
    pub invalid: usize,
    /// Past the limit on length, and not read.
    pub oversized: bool,
    /// Not of the right type, such as a string where a list belongs, and not read.
    pub malformed: bool,
}

/// What is written beside an entry's range.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Note {
    pub index: u32,
    /// It may be empty.
    pub comment: CompactString,
    pub expires: Option<Timestamp>,
}

impl RangeList {
    pub fn at(path: &'static str) -> Self {
        Self {
            path,
            ..Self::default()
        }
    }

    pub fn note(&self, entry: &RangeEntry) -> Option<&Note> {
        let place = self.notes.binary_search_by_key(&entry.index, |it| it.index);
        self.notes.get(place.ok()?)
    }

    pub fn expiry(&self, entry: &RangeEntry) -> Option<Timestamp> {
        self.note(entry)?.expires
    }

    /// It was past the limit on length or of the wrong type, so nothing is known of its entries.
    pub fn is_unread(&self) -> bool {
        self.oversized || self.malformed
    }

    pub fn ranges(&self) -> impl Iterator<Item = IpNet> + Clone {
        self.valid.iter().map(|entry| entry.range)
    }

    pub fn as_written(&self, entry: &RangeEntry) -> String {
        let respelt = self.respelt.iter().find(|(index, _)| *index == entry.index);
        respelt.map_or_else(|| entry.range.to_string(), |(_, text)| text.to_string())
    }

    /// Of the entries that hold an address, the narrowest, and of equal ones the first.
    pub fn narrowest(&self, address: IpAddr) -> Option<&RangeEntry> {
        let covering = self.valid.iter().filter(|it| it.range.contains(&address));
        covering.rev().max_by_key(|entry| entry.range.prefix_len())
    }

    /// The entry `0.0.0.0/0`, if the list has no range of this family. Kubernetes reads that as no
    /// restriction in either family.
    pub fn everyone_in_unlisted(&self, family: Family) -> Option<&RangeEntry> {
        if self.ranges().any(|it| Family::of(it.addr()) == family) {
            return None;
        }
        self.everyone(Family::V4)
    }

    /// The first entry that covers all of `family`.
    pub fn everyone(&self, family: Family) -> Option<&RangeEntry> {
        (self.valid.iter())
            .find(|e| e.range.prefix_len() == 0 && Family::of(e.range.addr()) == family)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RangeEntry {
    /// Its place in the list as written.
    pub index: u32,
    /// Host bits are masked, and an IPv4-mapped range is IPv4.
    pub range: IpNet,
}

/// The annotation `service.cilium.io/src-ranges-policy`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum FieldMeaning {
    #[default]
    Allow,
    Deny,
    Unknown,
}

/// The annotation `kube-sluice/source-ranges-scope`, or a policy's `scope`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    LoadBalancer,
    /// NodePorts and external IPs too, and a cluster IP that is dialled from outside.
    All,
}

impl Scope {
    pub fn covers(self, kind: FrontendKind) -> bool {
        self == Self::All || kind == FrontendKind::LoadBalancerIp
    }
}

/// The annotation `kube-sluice/source-ranges-action`, or a policy's `action`.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    #[default]
    Enforce,
    Audit,
}
