//! The way of a connection's first packet from the NAT hooks to its pool.
//!
//! NAT chains see only that packet, so an open connection meets none of this but the screen.

use compact_str::CompactString;

use super::affinity::pinned_chain;
use super::balancing::balance;
use super::guard::{judge_chain, load};
use super::origin::from_pod;
use super::scratch::{self, ADMIT, DROP, SCRATCH, Scratch, flag};
use super::{Column, KeyKind, Lane, Layout, NodeSet, Set, loopback, twice};
use crate::model::{Family, Protocol};
use crate::ruleset::{Counter, Feature};
use crate::wire::nft::{BaseChain, Field, Hook, Rule, Verdict};

/// One ahead of kube-proxy, so that ours wins while both are installed. Format 1 has the same,
/// and among equals the newest chain runs first, which serves an upgrade and a rollback alike.
const DNAT_PRIORITY: i32 = -101;
pub(super) const REFUSE: &str = "refuse";

impl Layout<'_> {
    pub(super) fn entrances(&mut self) {
        match self.options.has(Feature::Reject) {
            true => self.chain(REFUSE, [Rule::new().reset(), Rule::new().reject()]),
            false => self.chain(REFUSE, [Rule::new().then(Verdict::Drop)]),
        }
        let mut services = Vec::new();
        for kind in self.key_kinds() {
            self.routes(kind);
            self.routed(kind);
            self.admission(kind);
            // Most packets need no priority saved, and take a shortcut of one lookup.
            if !kind.node_ports {
                let unsaved = Rule::new().holds(0).family(kind.family);
                let shortcuts = Set::Column(kind, Column::Shortcut).name();
                let found = unsaved.priority_from(&kind.fields(), shortcuts);
                services.push(found.goto(&kind.name("admit")));
            }
            services.extend(
                self.dialling(kind)
                    .into_iter()
                    .map(|it| it.goto(&kind.name("frontend"))),
            );
        }
        self.unserved();
        self.screen();
        self.after_routing();
        for (hook, name) in [
            (Hook::Prerouting, "nat-prerouting"),
            (Hook::Output, "nat-output"),
        ] {
            self.base_chain(name, BaseChain::nat(hook, DNAT_PRIORITY), services.clone());
        }
    }

    /// Sends the packets that dial a frontend to the chain for that frontend's kind.
    pub(super) fn on_dialling(&self, chain: impl Fn(KeyKind) -> CompactString) -> Vec<Rule> {
        let mut rules = Vec::new();
        for kind in self.key_kinds() {
            let matches = self.dialling(kind).into_iter();
            rules.extend(matches.map(|it| it.goto(&chain(kind))));
        }
        rules
    }

    /// Matches for the packets that dial a frontend of this kind.
    fn dialling(&self, kind: KeyKind) -> Vec<Rule> {
        let (family, node) = (kind.family, &self.node.rules);
        let mut known = kind
            .rule()
            .in_set(&kind.fields(), Set::Frontends(kind).name());
        if !kind.node_ports {
            return vec![known];
        }
        if node.node_ports_closed[family] {
            return Vec::new();
        }
        let destination = Field::Destination(family);
        let on_loopback = (node.loopback_node_ports && family == Family::V4)
            .then(|| known.clone().within(destination, loopback(family)));
        known = known.outside(destination, loopback(family));
        if let Some(never) = self.node_set(NodeSet::NeverNodePorts, family) {
            known = known.not_in_set(&[destination], never);
        }
        let rules = match &node.node_port_ranges[family][..] {
            [] => vec![known],
            ranges => ranges
                .iter()
                .map(|&range| known.clone().within(destination, range))
                .collect(),
        };
        let local = rules
            .into_iter()
            .map(|rule| self.to_node(rule, family, true));
        local.chain(on_loopback).collect()
    }

    /// The chains that leave a route in the register, or drop the packet.
    fn routes(&mut self, kind: KeyKind) {
        let [read, read_local] = Lane::BOTH.map(|lane| kind.name(&lane.prefixed("route")));
        let found = |column| twice(load(kind, column).then(Verdict::Return));
        let drop = Rule::new().then(Verdict::Drop);
        self.chain(
            read.clone(),
            found(Column::Route).into_iter().chain([drop.clone()]),
        );
        // The policy may have changed to Cluster since the packet read its first route.
        self.chain(
            read_local.clone(),
            found(Column::LocalRoute)
                .into_iter()
                .chain([Rule::new().goto(&read)]),
        );

        let count = count(kind, Counter::Connections);
        self.chain(kind.name("count"), [count, Rule::new().goto(&read)]);
        for (lane, read) in Lane::BOTH.into_iter().zip([&read, &read_local]) {
            let mut rules = self.pinned(kind, lane);
            rules.push(Rule::new().goto(read));
            self.chain(pinned_chain(kind, lane), rules);
        }

        let pods = self.node.rules.pods[kind.family].iter();
        let mut local_policy = self.ask_for_opening();
        local_policy.extend(
            pods.map(|it| from_pod(Rule::new(), it, kind.family, true).then(Verdict::Return)),
        );
        let from_node = self.sent_by_node(kind.rule(), kind.family);
        local_policy.push(self.masquerade(from_node).then(Verdict::Return));
        local_policy.push(Rule::new().goto(&read_local));
        self.chain(kind.name("local-policy"), local_policy);
    }

    /// The chains that drop a packet, or send it on with its route once its guard has admitted it.
    fn admission(&mut self, kind: KeyKind) {
        let [admit, routed] = ["admit", "routed"].map(|name| kind.name(name));
        // The route is read after the verdict, so it is never older than the guard.
        let routes = Set::Column(kind, Column::Route).name();
        let admitted = Rule::new().holds(ADMIT).family(kind.family);
        let mut rules = vec![
            Rule::new().flags_are(flag::GUARDED, 0).goto(&routed),
            Rule::new().jump(&judge_chain(kind.family)),
            admitted.priority_from(&kind.fields(), routes).goto(&routed),
        ];
        rules.extend(Self::enforcement(kind));
        rules.extend([
            Rule::new().jump(&kind.name("route")),
            Rule::new().goto(&routed),
        ]);
        self.chain(admit.clone(), rules);

        let attempt = [
            load(kind, Column::Route)
                .flags_are(flag::GUARDED, 0)
                .goto(&routed),
            load(kind, Column::Filter).goto(&admit),
        ];
        let (save, drop) = ([scratch::save()], [Rule::new().then(Verdict::Drop)]);
        self.chain(
            kind.name("frontend"),
            [&save[..], &attempt, &attempt, &drop].concat(),
        );
    }

    /// No packet leaves this untranslated, as conntrack would keep its whole connection that way.
    fn routed(&mut self, kind: KeyKind) {
        let has = |flag| Rule::new().has(flag);
        let sticky_in = |lane, flags| {
            Rule::new()
                .flags_are(flag::STICKY | flag::IS_LOCAL_ROUTE, flags)
                .jump(&pinned_chain(kind, lane))
        };
        let reroute = kind.name("reroute");
        self.chain(
            reroute.clone(),
            [
                has(flag::COUNTED).jump(&kind.name("count")),
                has(flag::HAS_LOCAL_ROUTE).jump(&kind.name("local-policy")),
                sticky_in(Lane::Local, flag::STICKY | flag::IS_LOCAL_ROUTE),
            ],
        );
        let mut rules = vec![
            Rule::new()
                .has_any(flag::COUNTED | flag::HAS_LOCAL_ROUTE)
                .jump(&reroute),
            self.masquerade(has(flag::MASQUERADE)),
        ];
        if let Some(pods) = self.node.rules.pods[kind.family]
            .as_ref()
            .filter(|_| !kind.node_ports)
        {
            rules.push(self.masquerade(from_pod(has(flag::CLUSTER_IP), pods, kind.family, false)));
        }
        let (dropped, no_backend) = (kind.name("dropped"), count(kind, Counter::NoBackend));
        self.chain(
            dropped.clone(),
            [no_backend.clone(), Rule::new().then(Verdict::Drop)],
        );
        rules.push(sticky_in(Lane::Cluster, flag::STICKY));
        rules.extend(balance(kind.family));
        rules.extend([Rule::new().holds(DROP).goto(&dropped), no_backend]);
        if kind.node_ports {
            // Rejecting the node's own datagram would fail its `send` with EPERM. Nothing can
            // listen on port 0, so the kernel itself refuses this one.
            let from_node = self.sent_by_node(kind.rule().protocol(Protocol::Udp), kind.family);
            rules.push(from_node.dnat_to_port(0));
        }
        rules.push(Rule::new().goto(REFUSE));
        self.chain(kind.name("routed"), rules);
    }
}

fn count(kind: KeyKind, counter: Counter) -> Rule {
    load(kind, Column::Account).in_set(SCRATCH, Set::Counter(counter).name())
}
