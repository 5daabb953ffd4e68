//! The way of a connection's first packet from the NAT hooks to its pool.
//!
//! NAT chains see only that packet, so an open connection meets none of this but the screen.

use super::extras::extras_chain;
use crate::model::Protocol;
use crate::table::accounts::{Counter, count};
use crate::table::affinity::pinned_chain;
use crate::table::balancing::{balance, balance_steadily, steady_chain};
use crate::table::base::register::{self, ADMIT, DROP, Register, flag};
use crate::table::base::{Column, Feature, KeyKind, Layout, RouteKind, from_pod, load, twice};
use crate::table::defence::turn_relays_away;
use crate::table::guard::{enforcement, judge_chain};
use crate::wire::nft::{BaseChain, Hook, Rule, Verdict};

/// One ahead of kube-proxy, so that ours wins while both are installed. Format 1 has the same,
/// and among equals the newest chain runs first, which serves an upgrade.
const DNAT_PRIORITY: i32 = -101;
pub(super) const REFUSE: &str = "refuse";

impl Layout<'_> {
    pub fn frontends(&mut self) {
        match self.options.has(Feature::Reject) {
            true => self.chain(REFUSE, [Rule::new().reset(), Rule::new().reject()]),
            false => self.chain(REFUSE, [Rule::new().then(Verdict::Drop)]),
        }
        for kind in self.key_kinds() {
            self.routes(kind);
            self.without_backend(kind);
            if self.gives_cookies_to(kind) {
                self.routed_steadily(kind);
            }
            self.extras(kind);
            self.routed(kind);
            self.admission(kind);
        }
        let services =
            self.on_dialling_or_shortcut(|it| it.name("frontend"), |it| it.name("admit"));
        let mut arriving = services.clone();
        arriving.extend(self.options.families().map(turn_relays_away));
        for (hook, name, rules) in [
            (Hook::Prerouting, "nat-prerouting", arriving),
            (Hook::Output, "nat-output", services),
        ] {
            self.base_chain(name, BaseChain::nat(hook, DNAT_PRIORITY), rules);
        }
    }

    /// The chains that leave a route in the register, or drop the packet.
    fn routes(&mut self, kind: KeyKind) {
        let read = kind.name("route");
        let read_local = kind.name("local-route");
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

        for (route, read) in RouteKind::BOTH.into_iter().zip([&read, &read_local]) {
            let mut rules = self.pinned(kind, route);
            rules.push(Rule::new().goto(read));
            self.chain(pinned_chain(kind, route), rules);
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
        let admit = kind.name("admit");
        let routed = kind.name("routed");
        // The route is read after the verdict, so it is never older than the guard.
        let routes = &Column::Route.map(kind);
        let admitted = Rule::new().holds(ADMIT).family(kind.family);
        let mut rules = vec![
            Rule::new().flags_are(flag::GUARDED, 0).goto(&routed),
            Rule::new().jump(&judge_chain(kind.family)),
            admitted.priority_from(&kind.fields(), routes).goto(&routed),
        ];
        rules.extend(enforcement(kind));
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
        let save = [register::save()];
        let drop = [Rule::new().then(Verdict::Drop)];
        self.chain(
            kind.name("frontend"),
            [&save[..], &attempt, &attempt, &drop].concat(),
        );
    }

    fn routed(&mut self, kind: KeyKind) {
        let reroute = kind.name("reroute");
        let extras = Rule::new().has(flag::HAS_EXTRAS).jump(&extras_chain(kind));
        self.chain(
            reroute.clone(),
            [extras].into_iter().chain(by_local_policy(kind)),
        );
        let is_special = Rule::new().has_any(flag::HAS_EXTRAS | flag::HAS_LOCAL_ROUTE);
        let mut rules = vec![is_special.jump(&reroute)];
        rules.extend(self.to_backend(kind, balance(kind.pools())));
        self.chain(kind.name("routed"), rules);
    }

    fn routed_steadily(&mut self, kind: KeyKind) {
        if !kind.node_ports {
            self.steady_balancing(kind.family);
        }
        let mut rules = vec![Rule::new().jump(&kind.name("route"))];
        rules.extend(by_local_policy(kind));
        rules.extend(self.to_backend(kind, balance_steadily(kind.family)));
        self.chain(steady_chain(kind), rules);
    }

    fn without_backend(&mut self, kind: KeyKind) {
        let counted = count(Rule::new(), kind, Counter::NoBackend);
        self.chain(
            kind.name("dropped"),
            [counted, Rule::new().then(Verdict::Drop)],
        );
    }

    /// No packet leaves these untranslated, as conntrack would keep its whole connection that way.
    fn to_backend(&self, kind: KeyKind, balance: Vec<Rule>) -> Vec<Rule> {
        let has = |flag| Rule::new().has(flag);
        let mut rules = vec![self.masquerade(has(flag::MASQUERADE))];
        if let Some(pods) = &self.node.rules.pods[kind.family]
            && !kind.node_ports
        {
            rules.push(self.masquerade(from_pod(has(flag::CLUSTER_IP), pods, kind.family, false)));
        }
        rules.push(if_sticky(kind, RouteKind::Cluster));
        rules.extend(balance);
        rules.extend([
            Rule::new().holds(DROP).goto(&kind.name("dropped")),
            count(Rule::new(), kind, Counter::NoBackend),
        ]);
        if kind.node_ports {
            // Rejecting the node's own datagram would fail its `send` with EPERM. Nothing can
            // listen on port 0, so the kernel itself refuses this one.
            let from_node = self.sent_by_node(kind.rule().protocol(Protocol::Udp), kind.family);
            rules.push(from_node.dnat_to_port(0));
        }
        rules.push(Rule::new().goto(REFUSE));
        rules
    }
}

fn by_local_policy(kind: KeyKind) -> [Rule; 2] {
    [
        (Rule::new().has(flag::HAS_LOCAL_ROUTE)).jump(&kind.name("local-policy")),
        if_sticky(kind, RouteKind::Local),
    ]
}

fn if_sticky(kind: KeyKind, route: RouteKind) -> Rule {
    let flags = match route {
        RouteKind::Cluster => flag::STICKY,
        RouteKind::Local => flag::STICKY | flag::IS_LOCAL_ROUTE,
    };
    Rule::new()
        .flags_are(flag::STICKY | flag::IS_LOCAL_ROUTE, flags)
        .jump(&pinned_chain(kind, route))
}
