//! How much one source may use of a Service, on one node.

use std::fmt;
use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::decision::holder;
use super::guard::{ListUse, binds};
use super::{Client, ClusterSources, Lists, Origin};
use crate::model::{Action, FrontendKind, LimitKind, ListName, OwnLimits, PortKey, PortSet, Scope};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceLimit {
    pub origin: Origin,
    pub kind: LimitKind,
    pub value: u32,
    pub action: Action,
    pub scope: Scope,
    pub ports: PortSet,
    /// It does not bind a source in one of these.
    pub except: Arc<[ListUse]>,
}

impl SourceLimit {
    /// A Service's own cover all its ports, since those that its ranges leave open need them most.
    pub(super) fn of_service(own: &OwnLimits) -> impl Iterator<Item = Arc<Self>> {
        own.values.iter().map(|&(kind, value)| {
            Arc::new(Self {
                origin: Origin::Service,
                kind,
                value,
                action: own.action,
                scope: own.scope,
                ports: PortSet::default(),
                except: Arc::default(),
            })
        })
    }

    pub fn spares_members(&self) -> bool {
        self.origin != Origin::Service
    }

    /// Those of its `except` lists that are there.
    pub fn exceptions(&self) -> impl Iterator<Item = &ListName> {
        let in_force = self.except.iter().filter(|list| list.is_in_force);
        in_force.map(|list| &list.name)
    }

    /// Of the limits of one group, only the lowest that binds a source counts.
    fn group(&self) -> (Action, LimitKind) {
        (self.action, self.kind)
    }

    /// Whether it leaves nothing for the other to limit.
    fn outdoes(&self, other: &Self) -> bool {
        self.group() == other.group()
            && self.value <= other.value
            && (other.spares_members() || !self.spares_members())
            && (self.exceptions()).all(|list| other.exceptions().any(|it| it == list))
    }
}

/// The limits on one frontend.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Limiter {
    /// Never empty. The enforced ones come first, and of each kind the lowest.
    limits: Vec<Arc<SourceLimit>>,
    /// As in [`Guard`](super::Guard).
    pub outsiders_only: bool,
}

impl Limiter {
    /// `None` if none of the limits covers such a frontend.
    pub fn new<'a>(
        limits: impl IntoIterator<Item = &'a Arc<SourceLimit>>,
        kind: FrontendKind,
        port: PortKey,
    ) -> Option<Self> {
        let covers = |it: &&Arc<SourceLimit>| it.scope.covers(kind) && it.ports.covers(port);
        let mut covering = Vec::from_iter(limits.into_iter().filter(covers));
        covering.sort_by_key(|it| (it.group(), it.value, it.spares_members()));
        let mut limits: Vec<Arc<SourceLimit>> = Vec::new();
        for limit in covering {
            if !limits.iter().any(|lower| lower.outdoes(limit)) {
                limits.push(limit.clone());
            }
        }
        (!limits.is_empty()).then_some(Self {
            limits,
            outsiders_only: kind == FrontendKind::ClusterIp,
        })
    }

    pub fn limits(&self) -> &[Arc<SourceLimit>] {
        &self.limits
    }

    /// The limits that a client is held to: the lowest of each kind, enforced and audited.
    pub fn binding(
        &self,
        client: Client,
        cluster: &ClusterSources,
        lists: &Lists,
    ) -> Vec<&SourceLimit> {
        let standing = cluster.standing(client);
        let is_binding = |limit: &&SourceLimit| {
            binds(self.outsiders_only, limit.spares_members(), standing)
                && holder(&limit.except, client.address, lists).is_none()
        };
        let mut binding = Vec::from_iter(self.limits.iter().map(Arc::as_ref).filter(is_binding));
        binding.dedup_by_key(|limit| limit.group());
        binding
    }
}

/// A limit as the reports show it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AppliedLimit {
    pub kind: LimitKind,
    pub value: u32,
    /// `None` for an annotation of the Service, and for a kept policy.
    pub policy: Option<CompactString>,
    /// It is a policy's from before the restart, which cannot be read now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kept: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<ListName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<String>,
    pub scope: Scope,
    pub action: Action,
}

impl AppliedLimit {
    pub fn of(limit: &SourceLimit) -> Self {
        Self {
            kind: limit.kind,
            value: limit.value,
            policy: limit.origin.policy().cloned(),
            kept: limit.origin == Origin::KeptPolicy,
            except: limit.except.iter().map(|it| it.name.clone()).collect(),
            ports: limit.ports.names(),
            scope: limit.scope,
            action: limit.action,
        }
    }

    /// Each limit that is on any of the frontends, once.
    pub fn of_all<'a>(limiters: impl IntoIterator<Item = &'a Arc<Limiter>>) -> Vec<Self> {
        let mut distinct: Vec<&Arc<SourceLimit>> = Vec::new();
        for limit in limiters.into_iter().flat_map(|it| &it.limits) {
            if !distinct.contains(&limit) {
                distinct.push(limit);
            }
        }
        distinct.sort_by_key(|it| (it.group(), it.value));
        distinct.into_iter().map(|it| Self::of(it)).collect()
    }
}

/// Such as `20 new connections a second, by policy public, except probes`.
impl fmt::Display for AppliedLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.value == 1 { "" } else { "s" };
        match self.kind {
            LimitKind::Rate => write!(f, "{} new connection{plural} a second", self.value)?,
            LimitKind::Connections => write!(f, "{} open connection{plural}", self.value)?,
        }
        match (&self.policy, self.kept) {
            (Some(policy), _) => write!(f, ", by policy {}", policy.escape_debug())?,
            (None, true) => f.write_str(", by a policy from before the restart")?,
            (None, false) => f.write_str(", by the Service")?,
        }
        if !self.ports.is_empty() {
            write!(f, ", on {}", self.ports.join(" and "))?;
        }
        if self.scope == Scope::LoadBalancer {
            f.write_str(", at the load balancer only")?;
        }
        if !self.except.is_empty() {
            write!(f, ", except {}", self.except.join(" and "))?;
        }
        match self.action {
            Action::Enforce => Ok(()),
            Action::Audit => f.write_str(" (audited)"),
        }
    }
}
