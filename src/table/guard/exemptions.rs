//! The rules that do what [`ClusterSources::standing`](crate::firewall::ClusterSources::standing)
//! does. Each chain admits the packet or leaves the register as it is, so an emptied one admits
//! nobody new.

use super::sets::OUTSIDERS_ONLY;
use crate::model::Family;
use crate::table::base::register::ADMIT;
use crate::table::base::{Layout, NodeSet, is_on_link, on_pod_link};
use crate::wire::nft::{Rule, Verdict};

/// Admits the cluster's own pods and nodes.
pub const SPARE_MEMBERS: &str = "spare-cluster";
/// Admits whoever does not come from outside, and takes [`OUTSIDERS_ONLY`] off.
pub const SPARE_INSIDERS: &str = "spare-insiders";

fn admit(rule: Rule) -> Rule {
    rule.set_priority(ADMIT).then(Verdict::Return)
}

impl Layout<'_> {
    pub(super) fn exemptions(&mut self) {
        self.chain(SPARE_MEMBERS, self.spare_members());
        self.chain(SPARE_INSIDERS, self.spare_insiders());
    }

    fn spare_members(&self) -> Vec<Rule> {
        let sources = &self.node.sources;
        let mut rules = self.admit_all_in(NodeSet::Nodes);
        for uplink in &sources.uplinks {
            rules.push(is_on_link(Rule::new(), &uplink.name, true).then(Verdict::Return));
        }
        rules.extend(self.admit_all_in(NodeSet::Pods));
        if let Some(pattern) = &sources.pod_links {
            rules.push(admit(on_pod_link(Rule::new(), pattern, true)));
        }
        rules
    }

    fn spare_insiders(&self) -> Vec<Rule> {
        let sources = &self.node.sources;
        let mut rules = vec![Rule::new().mask_priority(!OUTSIDERS_ONLY)];
        rules.extend(self.admit_all_in(NodeSet::Nodes));
        for uplink in &sources.uplinks {
            let on_uplink = is_on_link(Rule::new(), &uplink.name, true);
            for family in self.options.families().filter(|_| uplink.carries_pods) {
                match sources.knows_pods[family] {
                    true => rules.extend(self.admit_in(NodeSet::Pods, family, on_uplink.clone())),
                    false => rules.push(admit(on_uplink.clone().family(family))),
                }
            }
            rules.push(on_uplink.then(Verdict::Return));
        }
        rules.push(Rule::new().set_priority(ADMIT));
        rules
    }

    fn admit_all_in(&self, set: NodeSet) -> Vec<Rule> {
        let families = self.options.families();
        Vec::from_iter(families.flat_map(|family| self.admit_in(set, family, Rule::new())))
    }

    fn admit_in(&self, set: NodeSet, family: Family, start: Rule) -> Vec<Rule> {
        let Some(version) = self.node_set(set, family) else {
            return Vec::new();
        };
        let matches = version.holding_source(start.family(family), family);
        matches.into_iter().map(admit).collect()
    }
}
