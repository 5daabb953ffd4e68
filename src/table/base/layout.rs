//! Collects the chains that every Service shares, and has the matches that several features use.
//!
//! A Service exists only as elements of sets: a new jump would make the kernel validate the whole
//! table again.

use std::net::Ipv6Addr;

use compact_str::CompactString;
use ipnet::{IpNet, Ipv6Net};

use super::register::Register;
use super::{Column, Feature, KeyKind, NodeSet, NodeSetVersions, Options, PoolKind, Version};
use crate::firewall::LinkPattern;
use crate::model::{Family, Protocol, source_prefix_length};
use crate::plan::{CookieRules, NodeView, PodTest, loopback};
use crate::wire::nft::{BaseChain, Field, Rule, Verdict};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Chain {
    pub name: CompactString,
    pub base: Option<BaseChain<'static>>,
    pub rules: Vec<Rule>,
}

/// Each feature adds its chains, each before any that jumps to it.
pub struct Layout<'a> {
    pub options: Options,
    pub node: &'a NodeView,
    pub node_sets: &'a NodeSetVersions,
    pub chains: Vec<Chain>,
}

impl Layout<'_> {
    pub fn chain(&mut self, name: impl Into<CompactString>, rules: impl IntoIterator<Item = Rule>) {
        self.chains.push(Chain {
            name: name.into(),
            base: None,
            rules: rules.into_iter().collect(),
        });
    }

    pub fn base_chain(&mut self, name: &str, base: BaseChain<'static>, rules: Vec<Rule>) {
        self.chains.push(Chain {
            name: name.into(),
            base: Some(base),
            rules,
        });
    }

    /// Those that the node has rules for, in the order of their lookups.
    pub fn key_kinds(&self) -> impl Iterator<Item = KeyKind> + Clone + use<> {
        let has_ranges = self.node.rules.rare.port_ranges;
        let kinds = self.options.families().flat_map(KeyKind::of_family);
        kinds.filter(move |kind| has_ranges || !kind.span.is_block())
    }

    /// The same, for rules that do not ask whether the address is the node's. No range is served
    /// on one of those, so a port that is in a range is no NodePort.
    pub fn key_kinds_by_address_first(&self, family: Family) -> Vec<KeyKind> {
        let mut kinds = Vec::from_iter(self.key_kinds().filter(|it| it.family == family));
        kinds.sort_by_key(|kind| kind.node_ports);
        kinds
    }

    /// Port ranges get none.
    pub fn gives_cookies_to(&self, kind: KeyKind) -> bool {
        self.node.cookie_rules == CookieRules::All && !kind.span.is_block()
    }

    pub fn pool_kinds(&self) -> impl Iterator<Item = PoolKind> + use<> {
        let has_ranges = self.node.rules.rare.port_ranges;
        let kinds = self.options.families().flat_map(PoolKind::both);
        kinds.filter(move |kind| has_ranges || !kind.keeps_port)
    }

    pub fn node_set(&self, set: NodeSet, family: Family) -> Option<&Version> {
        self.node_sets[family][set as usize].as_ref()
    }

    /// Sends the packets that dial a frontend to the chain for that frontend's kind.
    pub fn on_dialling(&self, chain: impl Fn(KeyKind) -> CompactString) -> Vec<Rule> {
        let rules = |kind| self.on_dialling_kind(kind, &chain(kind));
        self.key_kinds().flat_map(rules).collect()
    }

    /// The same, but most packets need no priority saved, and take a shortcut of one lookup. They go
    /// to `shortcut`'s chain, with their frontend's filter in the register, or else its route.
    pub fn on_dialling_or_shortcut(
        &self,
        chain: impl Fn(KeyKind) -> CompactString,
        shortcut: impl Fn(KeyKind) -> CompactString,
    ) -> Vec<Rule> {
        let mut rules = Vec::new();
        for kind in self.key_kinds() {
            if !kind.node_ports && !kind.span.is_block() {
                let unsaved = Rule::new().holds(0).family(kind.family);
                let found = unsaved.priority_from(&kind.fields(), &Column::Shortcut.map(kind));
                rules.push(found.goto(&shortcut(kind)));
            }
            rules.extend(self.on_dialling_kind(kind, &chain(kind)));
        }
        rules
    }

    fn on_dialling_kind(&self, kind: KeyKind, chain: &str) -> Vec<Rule> {
        Vec::from_iter(self.dialling(kind).into_iter().map(|it| it.goto(chain)))
    }

    /// Matches for the packets that dial a frontend of this kind.
    pub fn dialling(&self, kind: KeyKind) -> Vec<Rule> {
        let family = kind.family;
        let node = &self.node.rules;
        let known = kind.rule().in_set(&kind.fields(), &kind.frontends());
        // The plans leave the node's addresses out too, but follow a new one a moment late.
        if kind.span.is_block() {
            return vec![self.to_node(known, family, false)];
        }
        if !kind.node_ports {
            return vec![known];
        }
        if node.node_ports_closed[family] {
            return Vec::new();
        }
        let destination = Field::Destination(family);
        let on_loopback = (node.loopback_node_ports && family == Family::V4)
            .then(|| known.clone().within(destination, loopback(family)));
        let mut elsewhere = known.outside(destination, loopback(family));
        if let Some(never) = self.node_set(NodeSet::NeverNodePorts, family) {
            elsewhere = elsewhere.not_in_set(&[destination], &never.base);
        }
        let within = |&range| elsewhere.clone().within(destination, range);
        let rules = match &node.node_port_ranges[family][..] {
            [] => vec![elsewhere],
            ranges => ranges.iter().map(within).collect(),
        };
        let local = rules.into_iter().map(|it| self.to_node(it, family, true));
        local.chain(on_loopback).collect()
    }

    /// A chain that loads one of the dialled frontend's columns, or else zero.
    pub fn find_after_dnat(&mut self, chain: &str, column: Column) {
        let mut rules = vec![Rule::new().set_priority(0)];
        // `nft` knows the type of the dialled port only once the rule has named a protocol.
        for protocol in Protocol::ALL {
            for family in self.options.families() {
                let mut unmatched = Rule::new().family(family).protocol(protocol);
                for kind in self.key_kinds_by_address_first(family) {
                    let key = kind.dialled_fields();
                    let found = unmatched.clone().priority_from(&key, &column.map(kind));
                    rules.push(found.then(Verdict::Return));
                    unmatched = unmatched.not_in_set(&key, &kind.frontends());
                }
            }
        }
        self.chain(chain, rules);
    }

    /// Adds its test to a rule that has named its family, as does the next.
    pub fn to_node(&self, rule: Rule, family: Family, expected: bool) -> Rule {
        let destination = [Field::Destination(family)];
        match (self.options.has(Feature::Fib), expected) {
            (true, true) => rule.routes_locally(Field::DestinationRouteType),
            (true, false) => rule.routes_elsewhere(Field::DestinationRouteType),
            (false, true) => rule.in_set(&destination, self.local_set(family)),
            (false, false) => rule.not_in_set(&destination, self.local_set(family)),
        }
    }

    pub fn sent_by_node(&self, rule: Rule, family: Family) -> Rule {
        match self.options.has(Feature::Fib) {
            true => rule.routes_locally(Field::SourceRouteType),
            false => rule.in_set(&[Field::Source(family)], self.local_set(family)),
        }
    }

    pub fn local_set(&self, family: Family) -> &str {
        (self.node_set(NodeSet::Local, family)).map_or("", |version| &version.base)
    }
}

/// A lookup can miss an element that a commit replaces at that very moment, so it is made twice.
pub fn twice(rule: Rule) -> [Rule; 2] {
    [rule.clone(), rule]
}

pub const fn source_fields(family: Family) -> &'static [Field] {
    match family {
        Family::V4 => &[Field::Source(Family::V4)],
        Family::V6 => &[Field::Source(Family::V6)],
    }
}

/// The packet's [source](crate::model::source_of).
pub const fn source_field(family: Family) -> Field {
    match family {
        Family::V4 => Field::Source(family),
        Family::V6 => {
            let length = source_prefix_length(family);
            Field::SourcePrefix(IpNet::V6(Ipv6Net::new_assert(
                Ipv6Addr::UNSPECIFIED,
                length,
            )))
        }
    }
}

/// Matches a connection whose destination any program has changed.
pub fn translated() -> Rule {
    const DNAT_DONE: u32 = 1 << 5;
    Rule::new().has_any_bit(Field::ConnectionStatus, &DNAT_DONE.to_ne_bytes())
}

/// Adds the test to the rule.
pub fn from_pod(rule: Rule, test: &PodTest, family: Family, expected: bool) -> Rule {
    let source = Field::Source(family);
    match test {
        PodTest::Source(cidr) if expected => rule.family(family).within(source, *cidr),
        PodTest::Source(cidr) => rule.family(family).outside(source, *cidr),
        PodTest::Link(pattern) => on_pod_link(rule, pattern, expected),
    }
}

pub fn on_pod_link(rule: Rule, pattern: &LinkPattern, expected: bool) -> Rule {
    match pattern {
        LinkPattern::Name(name) => is_on_link(rule, name, expected),
        LinkPattern::Prefix(prefix) => compare_link_name(rule, prefix.as_bytes(), expected),
    }
}

pub fn is_on_link(rule: Rule, name: &str, expected: bool) -> Rule {
    let padded = name.bytes().chain(std::iter::repeat(0));
    compare_link_name(rule, &Vec::from_iter(padded.take(libc::IFNAMSIZ)), expected)
}

fn compare_link_name(rule: Rule, start: &[u8], expected: bool) -> Rule {
    let compare = if expected { Rule::is } else { Rule::differs };
    compare(rule, Field::InputName, start)
}
