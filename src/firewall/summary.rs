//! Lists, policies and guards as the reports show them.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::sync::Arc;

use compact_str::CompactString;
use fnv::FnvHasher;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::guard::ListUse;
use super::source_rules::GUARDED_KINDS;
use super::{Firewall, Guard, ListState, Origin, Role, SourceRules, Test};
use crate::model::{Action, LimitKind, ListName, NamedLists, PortKey, Scope, scramble};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListSummary {
    pub name: ListName,
    /// How many objects make it up.
    pub parts: usize,
    /// The valid ones that have not expired.
    pub entries: usize,
    /// How many of those will.
    pub expiring: usize,
    pub invalid: usize,
    pub refreshed: Option<Timestamp>,
    pub max_age_seconds: Option<i64>,
}

impl ListSummary {
    pub fn age_seconds(&self, now: Timestamp) -> Option<i64> {
        Some(now.duration_since(self.refreshed?).as_secs().max(0))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicySummary {
    pub name: CompactString,
    pub deny: Vec<ListName>,
    pub allow: Vec<ListName>,
    pub default_allow: Vec<ListName>,
    pub except: Vec<ListName>,
    pub source_rate_limit: Option<u32>,
    pub source_connection_limit: Option<u32>,
    /// Empty for every port.
    pub ports: Vec<String>,
    pub scope: Scope,
    pub action: Action,
    pub missing_lists: Vec<ListName>,
}

/// One use of named lists, by a policy or by the Service itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AppliedRule {
    /// `None` for an annotation of the Service, and for a kept policy.
    pub policy: Option<CompactString>,
    /// It is a policy's from before the restart, which cannot be read now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kept: bool,
    pub role: Role,
    pub lists: Vec<ListName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<ListName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<String>,
    pub scope: Scope,
    pub action: Action,
}

impl AppliedRule {
    /// `None` for a test of the Service's own ranges alone.
    pub fn of(test: &Test) -> Option<Self> {
        let names = |uses: &[ListUse]| Vec::from_iter(uses.iter().map(|it| it.name.clone()));
        Some(Self {
            policy: test.policy().cloned(),
            kept: test.origin == Origin::KeptPolicy,
            role: test.role,
            lists: names(test.lists.as_ref()?),
            except: names(&test.except),
            ports: test.ports.names(),
            scope: test.scope,
            action: test.action,
        })
    }
}

impl SourceRules {
    /// The Service's own come first. A `defaultAllow` is here only if it has some effect.
    pub fn rules(&self) -> Vec<AppliedRule> {
        Self::rules_of(self.guards())
    }

    pub fn rules_on(&self, port: PortKey) -> Vec<AppliedRule> {
        Self::rules_of(
            GUARDED_KINDS
                .iter()
                .filter_map(|&kind| self.guard(kind, port)),
        )
    }

    fn rules_of<'g>(guards: impl Iterator<Item = &'g Arc<Guard>>) -> Vec<AppliedRule> {
        let tests = guards.flat_map(|guard| guard.tests());
        let mut rules = Vec::from_iter(tests.filter_map(AppliedRule::of));
        let identity = |it: &AppliedRule| (it.kept, it.policy.clone(), it.role, it.lists.clone());
        // The mode `audit` audits the Service's lists as well as enforcing them.
        rules.sort_by_cached_key(|rule| (identity(rule), rule.action));
        rules.dedup_by_key(|rule| identity(rule));
        rules
    }
}

impl Firewall {
    pub fn summarise_lists(&self) -> Vec<ListSummary> {
        let summaries = self.lists().iter().filter_map(|(name, state)| {
            let ListState::Read(list) = state else {
                return None;
            };
            let (ended, expiring) = list.listing.count_timed(self.lists().now);
            // The head comes first, and speaks for the whole list.
            let head = list.parts.first()?;
            Some(ListSummary {
                name: name.clone(),
                parts: list.parts.len(),
                entries: list.fields().map(|it| it.valid.len()).sum::<usize>() - ended,
                expiring,
                invalid: list.fields().map(|it| it.invalid).sum(),
                refreshed: head.refreshed,
                max_age_seconds: head.max_age.map(|age| age.as_secs()),
            })
        });
        let mut summaries = Vec::from_iter(summaries);
        summaries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        summaries
    }

    pub fn summarise_policies(&self) -> Vec<PolicySummary> {
        let names =
            |named: &Option<NamedLists>| named.as_ref().map_or(Vec::new(), |it| it.names.to_vec());
        let summaries = self.policies().values().map(|policy| {
            let spec = &policy.spec;
            let named = spec.named_lists().flat_map(|(_, named)| &*named.names);
            let missing = named.filter(|name| self.lists().addresses(name).is_none());
            let mut missing_lists = Vec::from_iter(missing.cloned());
            missing_lists.sort_unstable();
            missing_lists.dedup();
            let limit = |kind| Some(spec.limits.iter().find(|it| it.0 == kind)?.1);
            PolicySummary {
                name: policy.name.clone(),
                deny: names(&spec.deny),
                allow: names(&spec.allow),
                default_allow: names(&spec.default_allow),
                except: names(&spec.except),
                source_rate_limit: limit(LimitKind::Rate),
                source_connection_limit: limit(LimitKind::Connections),
                ports: spec.ports.names(),
                scope: spec.scope,
                action: spec.action,
                missing_lists,
            }
        });
        summaries.collect()
    }

    /// Equal on nodes that hold the same lists and policies, and 0 on one that holds none.
    pub fn digest(&self) -> u32 {
        let hash = |text: &str| {
            let mut hasher = FnvHasher::default();
            hasher.write(text.as_bytes());
            hasher.finish()
        };
        let lists = self.lists().iter().filter_map(|(name, state)| match state {
            ListState::Read(list) if !list.parts.is_empty() => {
                Some((name, hash(name) ^ list.digest()))
            }
            _ => None,
        });
        let lists = BTreeMap::from_iter(lists).into_values();
        let policies = self.policies().values().map(|policy| {
            let spec = &policy.spec;
            let mut text = format!(
                "{} {} {}",
                policy.name, spec.namespace_selector, spec.service_selector
            );
            for (path, named) in spec.named_lists() {
                let names = named.names.join(",");
                text += &format!(" {path} {names} {} {}", spec.scope as u8, spec.action as u8);
            }
            for (kind, value) in &spec.limits {
                let kind = kind.name();
                text += &format!(" {kind} {value} {} {}", spec.scope as u8, spec.action as u8);
            }
            hash(&(text + &spec.ports.names().join(",")))
        });
        let all = lists.chain(policies);
        all.fold(0, |digest, it| scramble(digest ^ it)) as u32
    }
}
