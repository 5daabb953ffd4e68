//! What becomes of a connection that nobody translated.

use super::rules::REFUSE;
use crate::model::Family;
use crate::table::base::{Layout, SetName, per_family};
use crate::wire::nft::{BaseChain, Field, Hook, Rule, Verdict};

/// The kernel stops at the first NAT chain that translates, so this sees only what none did.
const UNSERVED_PRIORITY: i32 = 110;

pub fn cluster_ips(family: Family) -> SetName {
    per_family("cluster-ips", family)
}

impl Layout<'_> {
    pub fn unserved(&mut self) {
        let mut arriving = self.open_health_checks();
        let mut leaving = Vec::new();
        for family in self.options.families() {
            for (rule, verdict) in self.unserved_addresses(family) {
                // A program on the node may hold such an address, and answer on it.
                arriving.push(self.to_node(rule.clone(), family, false).then(verdict));
                leaving.push(rule.then(verdict));
            }
        }
        for (hook, name, rules) in [
            (Hook::Prerouting, "unserved-prerouting", arriving),
            (Hook::Output, "unserved-output", leaving),
        ] {
            self.base_chain(name, BaseChain::nat(hook, UNSERVED_PRIORITY), rules);
        }
    }

    /// Refuses a ClusterIP's other ports, and drops the unallocated addresses of a ServiceCIDR.
    /// kube-proxy's iptables mode does neither, so real hosts may have such addresses there.
    fn unserved_addresses(&self, family: Family) -> Vec<(Rule, Verdict<'static>)> {
        if self.options.iptables_behaviour {
            return Vec::new();
        }
        let start = Rule::new().family(family);
        let destination = Field::Destination(family);
        let mut matches = vec![(
            start.clone().in_set(&[destination], &cluster_ips(family)),
            Verdict::Goto(REFUSE),
        )];
        let cidrs = self.node.rules.service_cidrs.iter();
        let cidrs = cidrs.filter(|cidr| Family::of(cidr.addr()) == family);
        matches.extend(cidrs.map(|&cidr| (start.clone().within(destination, cidr), Verdict::Drop)));
        matches
    }
}
