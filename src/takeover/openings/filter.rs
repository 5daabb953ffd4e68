//! Where our rules go in iptables' `filter` table.
//!
//! They go where a new connection would otherwise be refused for want of any rule about it: last,
//! or just before a *catch-all*. That is a rule that refuses by protocol and state alone, or a jump
//! that leads to one. Any other refusal is *deliberate*, as a NetworkPolicy's is, and ours follow it.
//!
//! They are there even while nothing is refused, as a firewall that reloads opens and closes again
//! faster than we could follow. But no chain is made for them, since each costs every packet.

use foldhash::HashMap;

use super::rules::{OurRule, is_ours};
use crate::netlink::firewall::{Action, Edit, Extent, ForeignRule, Listing, Place};

const FORWARD: &str = "FORWARD";
const INPUT: &str = "INPUT";
const WANTED: [(&str, &[OurRule]); 2] = [
    (
        FORWARD,
        &[
            OurRule::Established,
            OurRule::Repeated,
            OurRule::Masqueraded,
            OurRule::Unmasqueraded,
        ],
    ),
    (
        INPUT,
        &[OurRule::HealthCheckBegins, OurRule::HealthCheckGoesOn],
    ),
];

pub const EXTENT: Extent = Extent {
    table: "filter",
    chains: &[FORWARD, INPUT],
    is_whole: true,
};

/// Without a mark, it removes our rules.
pub fn plan(listing: &Listing, mark: Option<u32>, has_connmark: bool) -> Edit {
    let mut edit = Edit::default();
    let mut kept = Vec::new();
    for (start, rules) in WANTED {
        let (Some(mark), Some(_)) = (mark, listing.chain(start)) else {
            continue;
        };
        for gap in Walk::new(listing, start).gaps() {
            for rule in rules
                .iter()
                .filter(|it| has_connmark || !it.tests_connection_mark())
            {
                let comment = Some(rule.comment(mark));
                match gap.held.iter().find(|it| it.comment == comment) {
                    Some(held) => kept.push(held.id),
                    None if start == FORWARD && gap.end.chain != start => {
                        edit.additions
                            .push(rule.forwarded_at(gap.end.clone(), mark));
                    }
                    None => edit.additions.push(rule.at(gap.end.clone(), mark)),
                }
            }
        }
    }
    let stale = (listing.rules.iter()).filter(|it| is_ours(it) && !kept.contains(&it.id));
    edit.deletions = stale.cloned().collect();
    edit
}

/// Whether FORWARD refuses a new connection that no rule is about.
pub fn refuses_by_default(listing: &Listing) -> bool {
    let has_catch_all = |gap: &Gap| gap.end.before.is_some();
    listing.chain(FORWARD).is_some_and(|it| it.policy_drops)
        || Walk::new(listing, FORWARD).gaps().iter().any(has_catch_all)
}

/// A stretch of a chain that has no deliberate refusal, and ends at a catch-all or at the policy.
struct Gap<'a> {
    /// The rules of ours that are in it.
    held: Vec<&'a ForeignRule>,
    end: Place,
}

/// What a chain does to a new connection, up to its first catch-all.
#[derive(Debug, Clone, Copy, Default)]
struct Summary {
    refuses_deliberately: bool,
    has_catch_all: bool,
}

/// Follows a new connection through a built-in chain, and the chains that all such are sent to.
struct Walk<'a> {
    start: &'a str,
    rules: HashMap<&'a str, Vec<&'a ForeignRule>>,
    summaries: HashMap<&'a str, Summary>,
    gaps: Vec<Gap<'a>>,
}

impl<'a> Walk<'a> {
    fn new(listing: &'a Listing, start: &'a str) -> Self {
        let mut rules = HashMap::<_, Vec<_>>::default();
        for rule in &listing.rules {
            rules.entry(&*rule.chain).or_default().push(rule);
        }
        Self {
            start,
            rules,
            summaries: HashMap::default(),
            gaps: Vec::new(),
        }
    }

    fn gaps(mut self) -> Vec<Gap<'a>> {
        self.visit(self.start);
        self.gaps
    }

    fn visit(&mut self, chain: &'a str) -> Summary {
        if let Some(known) = self.summaries.get(chain) {
            return *known;
        }
        // A table that was read in the midst of a change may seem to have a loop.
        self.summaries.insert(chain, Summary::default());
        let is_built_in = chain == self.start;
        let mut summary = Summary::default();
        let mut held = Vec::new();
        let mut catch_all = None;
        // Once some packets have returned, even a rule for all the rest tells packets apart.
        let mut some_have_returned = false;
        for rule in self.rules.remove(chain).unwrap_or_default() {
            if is_ours(rule) {
                held.push(rule);
                continue;
            }
            let is_selective = rule.is_selective || some_have_returned;
            let effect = match &rule.action {
                _ if rule.skips_new_connections => continue,
                Action::Dnat(_) | Action::Other => continue,
                Action::Return if !is_built_in => {
                    some_have_returned = true;
                    continue;
                }
                Action::Jump(target) if !is_selective => self.visit(target),
                // A return from a built-in chain leads to its policy.
                Action::Refuse | Action::Return | Action::Jump(_) => Summary {
                    refuses_deliberately: is_selective,
                    has_catch_all: !is_selective,
                },
            };
            if effect.refuses_deliberately {
                // If it has a catch-all too, that chain has a gap of its own.
                summary.refuses_deliberately = true;
                held.clear();
            } else if effect.has_catch_all {
                (summary.has_catch_all, catch_all) = (true, Some(rule.id));
                break;
            }
        }
        // A firewall empties its own chains when it reloads, so we keep out of them if we can.
        if is_built_in || summary.has_catch_all && summary.refuses_deliberately {
            let end = Place {
                chain: chain.into(),
                before: catch_all,
            };
            self.gaps.push(Gap { held, end });
        }
        self.summaries.insert(chain, summary);
        summary
    }
}
