//! Our two rules in iptables' `nat` table.
//!
//! kube-proxy puts its jump to `KUBE-POSTROUTING` at the head of POSTROUTING, once. So a rule that
//! a CNI inserts afterwards wins over masquerading, and one that it appends does not. Our rule
//! takes the same place, and lets a marked packet skip the rest, on to our own table.

use super::rules::{OurRule, is_ours};
use crate::netlink::firewall::{Action, Edit, Extent, ForeignRule, Listing, Place};

const POSTROUTING: &str = "POSTROUTING";
const KUBE_POSTROUTING: &str = "KUBE-POSTROUTING";
/// The portmap plugin jumps to it, if its configuration has `externalSetMarkChain`.
const MARK_MASQ: &str = "KUBE-MARK-MASQ";

/// kube-proxy's leftovers can make the whole table huge.
pub const EXTENT: Extent = Extent {
    table: "nat",
    chains: &[POSTROUTING, MARK_MASQ],
    is_whole: false,
};

/// Without a mark, it removes our rules. `may_create` is for a table that is not in use yet.
pub fn plan(listing: &Listing, mark: Option<u32>, may_create: bool) -> Edit {
    let mut edit = Edit::default();
    let Some(mark) = mark else {
        edit.deletions = Vec::from_iter(listing.rules.iter().filter(|it| is_ours(it)).cloned());
        // They may have been made for our rules alone.
        edit.unwanted_chains = Vec::from_iter(edit.deletions.iter().map(|it| it.chain.clone()));
        return edit;
    };
    if !listing.is_in_use && !may_create {
        return edit;
    }
    for (chain, rule) in [
        (POSTROUTING, OurRule::Masqueraded),
        (MARK_MASQ, OurRule::MarkForMasquerading),
    ] {
        let held = Vec::from_iter(listing.rules_of(chain));
        let comment = Some(rule.comment(mark));
        let kept = held.iter().find(|it| it.comment == comment).map(|it| it.id);
        let stale = held.iter().filter(|it| is_ours(it) && Some(it.id) != kept);
        edit.deletions.extend(stale.copied().cloned());
        let others = || held.iter().copied().filter(|it| !is_ours(it));
        let is_kube_proxys = chain == MARK_MASQ && others().next().is_some();
        if kept.is_some() || is_kube_proxys {
            continue;
        }
        if listing.chain(chain).is_none() {
            edit.new_chains.push(chain);
        }
        let is_its_jump = |it: &ForeignRule| it.action == Action::Jump(KUBE_POSTROUTING.into());
        // While kube-proxy's own jump is there, its masquerading must not depend on our table.
        let ahead = others().position(is_its_jump).map_or(0, |it| it + 1);
        let next = others().nth(ahead);
        let place = Place {
            chain: chain.into(),
            before: next.map(|it| it.id),
        };
        edit.additions.push(rule.at(place, mark));
    }
    edit
}
