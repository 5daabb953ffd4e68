//! Marks the connections that our rules in iptables let through a host's firewall, so that those
//! rules stay the same whatever the Services.
//!
//! The masquerade bit serves twice, in the packet's mark and in the connection's:
//!
//! | A connection | Its first packet has the bit | It has the bit |
//! |---|---|---|
//! | to be masqueraded | yes | no |
//! | under `externalTrafficPolicy: Local` | only from the node itself | until its first packet is routed |
//! | to a health-check port | yes | for good |

use crate::table::base::Layout;
use crate::wire::nft::{Field, Rule};

/// Each `healthCheckNodePort`, if an iptables firewall is opened for them.
pub const HEALTH_CHECK_PORTS: &str = "health-check-ports";

/// The byte of a connection's mark that holds the bit. A connection counts as ours only if the rest
/// of that byte is clear, since another program's mark may happen to hold the bit too.
pub fn connection_mark_mask(masquerade_mark: u32) -> u32 {
    0xff << (masquerade_mark.trailing_zeros() / 8 * 8)
}

impl Layout<'_> {
    /// For a connection that is not masqueraded, and so would carry no sign of being ours.
    pub fn ask_for_opening(&self) -> Vec<Rule> {
        let marks = self.options.marks_openings();
        Vec::from_iter(marks.then(|| self.mark_connection(Rule::new())))
    }

    /// A program that copies connections' marks to their packets would have those masqueraded.
    pub fn forget_opening(&self) -> Vec<Rule> {
        let mark = self.options.masquerade_mark;
        let forget = self
            .connection_mark_is(Rule::new(), mark)
            .change_connection_mark(!mark, 0);
        Vec::from_iter(self.options.marks_openings().then_some(forget))
    }

    pub fn open_health_checks(&self) -> Vec<Rule> {
        if !self.options.marks_openings() {
            return Vec::new();
        }
        let dials = Rule::new().in_set(
            &[Field::Protocol, Field::DestinationPort],
            HEALTH_CHECK_PORTS,
        );
        let rules = self.options.families().map(|family| {
            let local = self.to_node(dials.clone().family(family), family, true);
            self.masquerade(self.mark_connection(local))
        });
        rules.collect()
    }

    fn mark_connection(&self, rule: Rule) -> Rule {
        let mark = self.options.masquerade_mark;
        self.connection_mark_is(rule, 0)
            .change_connection_mark(!mark, mark)
    }

    fn connection_mark_is(&self, rule: Rule, value: u32) -> Rule {
        let mask = connection_mark_mask(self.options.masquerade_mark);
        rule.masked_is(
            Field::ConnectionMark,
            &mask.to_ne_bytes(),
            &value.to_ne_bytes(),
        )
    }
}
