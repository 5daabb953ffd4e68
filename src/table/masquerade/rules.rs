//! The chains that a connection's first packet meets once it has been routed.
//!
//! The kernel stops at the first NAT chain that translates. So what must happen to every
//! connection is in a chain ahead of all others, and masquerading in one that takes its turn.

use crate::model::Family;
use crate::table::base::{Feature, Layout, SetName, per_family, translated};
use crate::wire::nft::{BaseChain, Field, Hook, Rule};

/// The nfnetlink_log group that hears of connections in other conntrack zones than the default.
pub const ZONES_LOG_GROUP: u16 = 10252;
/// The kernel takes no NAT chain ahead of this.
const FIRST_PRIORITY: i32 = -199;
/// Ahead of kube-proxy's nftables mode, and of every iptables rule.
const SNAT_PRIORITY: i32 = 98;
/// In iptables mode, a rule at the head of POSTROUTING comes first, as under kube-proxy. A rule of
/// ours there lets marked packets skip the rest of that chain.
const SNAT_PRIORITY_AFTER_IPTABLES: i32 = 101;
const TRANSLATED: &str = "translated";
const MASQUERADE: &str = "translated-postrouting";

/// `address . address` for each endpoint that may be on this node.
pub fn hairpins(family: Family) -> SetName {
    per_family("hairpins", family)
}

impl Layout<'_> {
    pub fn after_routing(&mut self) {
        self.chain(
            TRANSLATED,
            [
                self.note_handshakes(),
                self.after_dnat(),
                self.forget_opening(),
            ]
            .concat(),
        );
        let mut rules = Vec::from_iter(self.report_zone());
        rules.push(translated().goto(TRANSLATED));
        // A DNAT to the very address and port that were dialled leaves no trace in conntrack.
        rules.extend(self.on_dialling(|_| TRANSLATED.into()));
        for (hook, name) in [
            (Hook::Input, "nat-input"),
            (Hook::Postrouting, "first-postrouting"),
        ] {
            self.base_chain(name, BaseChain::nat(hook, FIRST_PRIORITY), rules.clone());
        }
        self.masquerading();
    }

    /// Makes the rule mark its packet for masquerading.
    pub fn masquerade(&self, rule: Rule) -> Rule {
        rule.change_mark(!self.options.masquerade_mark, self.options.masquerade_mark)
    }

    /// BPF relies on this to know whether conntrack's default zone is the only one.
    fn report_zone(&self) -> Option<Rule> {
        let is_possible =
            self.options.has(Feature::Log) && self.options.has(Feature::ConnectionZone);
        let elsewhere = Rule::new().differs(Field::ConnectionZone, &0_u16.to_ne_bytes());
        (is_possible && self.options.drops_early).then(|| elsewhere.log(ZONES_LOG_GROUP))
    }

    fn masquerading(&mut self) {
        let mark = self.options.masquerade_mark;
        // The bit is cleared first, or a tunnel's outer packet would inherit it and be masqueraded too.
        let masquerade = |rule: Rule| rule.change_mark(!mark, 0).masquerade();
        let is_marked = Rule::new().has_any_bit(Field::Mark, &mark.to_ne_bytes());
        let mut rules = vec![masquerade(is_marked)];
        rules.extend(self.options.families().map(|family| {
            let ends = [Field::Source(family), Field::Destination(family)];
            Rule::new()
                .family(family)
                .in_set(&ends, &hairpins(family))
                .masquerade()
        }));
        self.chain(MASQUERADE, rules);

        // A VPN's mark may happen to hold our bit. A program that asks for masquerading without
        // DNAT sets that bit alone, though a CNI may use the other half of the mark.
        let half: u32 = if mark <= 0xffff { 0xffff } else { 0xffff_0000 };
        let asks = Rule::new().masked_is(Field::Mark, &half.to_ne_bytes(), &mark.to_ne_bytes());
        let priority = match self.options.iptables_behaviour {
            true => SNAT_PRIORITY_AFTER_IPTABLES,
            false => SNAT_PRIORITY,
        };
        self.base_chain(
            "nat-postrouting",
            BaseChain::nat(Hook::Postrouting, priority),
            vec![translated().goto(MASQUERADE), masquerade(asks)],
        );
    }
}
