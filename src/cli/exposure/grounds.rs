//! Why a frontend admits whom it does, in a few words for each rule.

use std::net::IpAddr;

use crate::firewall::{AppliedLimit, AppliedRule, Finding, Limiter, Role, Standing, Test};
use crate::model::{Action, AddressSet, Family, FrontendKind, ListName, ObjectId, PortKey, Scope};
use crate::plan::Cluster;

/// A Service's frontends of one kind, family and port.
pub struct Grounds<'a> {
    pub cluster: &'a Cluster,
    pub id: &'a ObjectId,
    pub kind: FrontendKind,
    pub family: Family,
    pub port: PortKey,
}

impl Grounds<'_> {
    /// The rules with named lists that guard these frontends, or audit them.
    pub fn rules(&self) -> Vec<AppliedRule> {
        let mut rules = self.all_rules();
        rules.retain(|rule| rule.scope.covers(self.kind));
        rules
    }

    /// What each source may use of them.
    pub fn limits(&self) -> Vec<AppliedLimit> {
        let limiter = Limiter::new(
            self.cluster.firewall().limits(self.id),
            self.kind,
            self.port,
        );
        let limits = limiter.iter().flat_map(Limiter::limits);
        limits.map(|it| AppliedLimit::of(it)).collect()
    }

    fn all_rules(&self) -> Vec<AppliedRule> {
        let sources = self.cluster.firewall().source_rules(self.id);
        sources.map(|it| it.rules_on(self.port)).unwrap_or_default()
    }

    /// All that restricts the Service, with a remark on what does not hold here.
    pub fn in_general(&self) -> Vec<String> {
        let rules = self.all_rules().into_iter().map(|rule| {
            let remark = self.remark(rule.scope, rule.action).unwrap_or_default();
            self.rule_in_words(&rule) + remark
        });
        let mut grounds = self.own_ranges();
        grounds.extend(rules);
        if grounds.is_empty() {
            grounds.push("no restriction".into());
        }
        grounds
    }

    /// Each rule that refuses the source. Empty if it is admitted.
    pub fn for_refusing(&self, source: IpAddr) -> Vec<String> {
        let Some(guard) = self.cluster.guard(self.id, self.kind, self.port) else {
            return Vec::new();
        };
        let lists = self.cluster.lists();
        let findings = guard.findings(Action::Enforce, source, Standing::Outsider, lists);
        let mut refusals = Vec::from_iter(findings.filter(|finding| !finding.admits));
        refusals.sort_by_key(Finding::rank);
        let in_words = |refusal: &Finding| match refusal.test.and_then(AppliedRule::of) {
            Some(mut rule) => {
                if rule.role == Role::Deny {
                    let holds = |name: &ListName| {
                        lists.addresses(name).is_some_and(|it| it.contains(source))
                    };
                    rule.lists.retain(holds);
                }
                self.rule_in_words(&rule)
            }
            None => match refusal.entry(source, lists) {
                Some(entry) => format!("its own deny range {}", entry.range),
                None => "outside its own ranges".into(),
            },
        };
        refusals.iter().map(in_words).collect()
    }

    fn own_ranges(&self) -> Vec<String> {
        let (cluster, family) = (self.cluster, self.family);
        let (Some(written), Some(own)) = (
            cluster
                .service(self.id)
                .and_then(|it| it.restriction.as_deref()),
            cluster.firewall().restricted(self.id),
        ) else {
            return Vec::new();
        };
        if !written.ports.covers(self.port) {
            let ports = written.ports.names().join(", ");
            return vec![format!("its own restriction covers only {ports}")];
        }
        let mut grounds = Vec::new();
        let has_denied = written.deny_ranges().any(|list| !list.valid.is_empty());
        if written.allow_ranges().is_some() || (!has_denied && written.written_lists().count() > 0)
        {
            let limits = |test: &Test| {
                let everyone = AddressSet::full(family);
                test.action == Action::Enforce
                    && test.role == Role::Allow
                    && !test.admitted_among(everyone, cluster.lists()).is_full()
            };
            let remark = match self.remark(written.allow_scope(), written.action) {
                Some(remark) => remark.into(),
                None if own.closed[family] => format!(" (closed to {family})"),
                None if !own.tests.iter().any(limits) => format!(" (open to {family})"),
                None => String::new(),
            };
            grounds.push(format!("its own ranges{remark}"));
        }
        if has_denied {
            let remark = self.remark(written.deny_scope(), written.action);
            grounds.push(format!("its own deny ranges{}", remark.unwrap_or("")));
        }
        grounds
    }

    fn remark(&self, scope: Scope, action: Action) -> Option<&'static str> {
        if !scope.covers(self.kind) {
            Some(" (load balancer only)")
        } else {
            (action == Action::Audit).then_some(" (audit only)")
        }
    }

    fn rule_in_words(&self, rule: &AppliedRule) -> String {
        let lists = self.names(&rule.lists);
        let words = match (rule.policy.as_deref().map(str::escape_debug), rule.role) {
            (None, Role::Deny) => format!("its deny lists {lists}"),
            (None, _) => format!("its allow lists {lists}"),
            (Some(policy), Role::Deny) => format!("policy {policy} denies {lists}"),
            (Some(policy), Role::Allow) => format!("policy {policy} allows only {lists}"),
            (Some(policy), Role::DefaultAllow) => format!("policy {policy} defaults to {lists}"),
        };
        match rule.except.is_empty() {
            true => words,
            false => format!("{words}, except for {}", self.names(&rule.except)),
        }
    }

    fn names(&self, lists: &[ListName]) -> String {
        let named = lists
            .iter()
            .map(|name| match self.cluster.lists().addresses(name) {
                Some(_) => name.to_string(),
                None => format!("{name} (missing)"),
            });
        Vec::from_iter(named).join(", ")
    }
}
