//! The policies: which Services they select, and what they demand.

use std::collections::BTreeMap;
use std::sync::Arc;

use compact_str::CompactString;

use super::guard::ListUse;
use super::lists::Gaps;
use super::{Lists, Origin, Role, SourceLimit, Test};
use crate::model::{Action, NamedLists, Objects, Selector, SourceRangePolicy};

/// The API server sets this label on every Namespace.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// By name, so that the order in which they arrived changes nothing.
pub type Policies = BTreeMap<CompactString, Arc<Policy>>;

#[derive(Debug, PartialEq, Eq)]
pub struct Policy {
    pub name: CompactString,
    pub spec: Arc<SourceRangePolicy>,
    pub tests: Vec<Test>,
    pub limits: Vec<Arc<SourceLimit>>,
    /// Those of the deny lists that it enforces.
    pub deny_gaps: Gaps,
}

impl Policy {
    pub fn new(
        name: &str,
        spec: Arc<SourceRangePolicy>,
        lists: &Lists,
        gaps_in: impl Fn(&str) -> Gaps,
    ) -> Self {
        let uses =
            |named: &NamedLists| ListUse::all(&*named.names, |it| lists.addresses(it).is_some());
        let except = spec.except.as_ref().map(uses).unwrap_or_default();
        let fields = [
            (Role::Deny, &spec.deny),
            (Role::Allow, &spec.allow),
            (Role::DefaultAllow, &spec.default_allow),
        ];
        let tests = fields.into_iter().filter_map(|(role, named)| {
            Some(Test {
                origin: Origin::Policy(name.into()),
                lists: Some(uses(named.as_ref()?)),
                except: except.clone(),
                ports: spec.ports.clone(),
                ..Test::new(role, spec.action, spec.scope)
            })
        });
        let limits = spec.limits.iter().map(|&(kind, value)| SourceLimit {
            origin: Origin::Policy(name.into()),
            kind,
            value,
            action: spec.action,
            scope: spec.scope,
            ports: spec.ports.clone(),
            except: except.clone(),
        });
        let enforced = spec.deny.iter().filter(|_| spec.action == Action::Enforce);
        let denied = enforced.flat_map(|named| &*named.names);
        Self {
            name: name.into(),
            tests: tests.collect(),
            limits: limits.map(Arc::new).collect(),
            deny_gaps: Gaps::of_all(denied.map(|list| gaps_in(list))),
            spec: spec.clone(),
        }
    }

    pub fn names_list(&self, is_it: impl Fn(&CompactString) -> bool) -> bool {
        let mut names = self.spec.named_lists().flat_map(|(_, named)| &*named.names);
        names.any(is_it)
    }

    pub fn needs_namespace_labels(&self) -> bool {
        let Selector(requirements) = &self.spec.namespace_selector;
        requirements.iter().any(|it| it.key != NAME_LABEL)
    }
}

/// The policies that select a namespace.
///
/// In a cluster every Namespace exists, so if we do not know its labels it is safer to restrict it.
/// Manifest files need not define it, and then it has none.
pub fn of_namespace<'p>(
    policies: impl Iterator<Item = &'p Arc<Policy>>,
    namespace: &str,
    objects: &Objects,
    has_api_server: bool,
) -> Vec<&'p Arc<Policy>> {
    let labels = objects.namespace_labels(namespace);
    let selects = |policy: &&Arc<Policy>| {
        let Selector(requirements) = &policy.spec.namespace_selector;
        requirements.iter().all(|requirement| match labels {
            _ if requirement.key == NAME_LABEL => requirement.is_met_by(Some(namespace)),
            Some(labels) => requirement.is_met_by(labels.get(&requirement.key)),
            None => has_api_server || requirement.is_met_by(None),
        })
    };
    policies.filter(selects).collect()
}
