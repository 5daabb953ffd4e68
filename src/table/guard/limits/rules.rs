//! The shared chains that lead to a limiter chain, and those that it leads to.

use compact_str::{CompactString, format_compact};

use super::meters::LIMITERS;
use crate::model::{Action, Family, LimitKind};
use crate::table::accounts::Counter;
use crate::table::base::register::{ADMIT, DENY, ID_BITS, REGISTER, Register, extra};
use crate::table::base::{Column, KeyKind, Layout, load, per_family, twice};
use crate::table::guard::exemptions::{SPARE_INSIDERS, SPARE_MEMBERS};
use crate::table::guard::sets::OUTSIDERS_ONLY;
use crate::wire::nft::{Rule, Verdict};

/// Beside the account in the register: the source is one of the cluster's pods or nodes.
pub(super) const IS_MEMBER: u32 = extra(1);
const FIND_LIMITER: &str = "find-limiter";

/// Leaves [`DENY`] in the register if the connection is over a limit that is enforced.
pub fn limit_chain(kind: KeyKind) -> CompactString {
    kind.name("limit")
}

/// Loads the account of the frontend that the packet dials.
pub(super) fn account_chain(family: Family) -> CompactString {
    per_family("limited-account", family)
}

/// The same, with [`IS_MEMBER`].
pub(super) fn standing_chain(family: Family) -> CompactString {
    per_family("limited-standing", family)
}

fn counter_of(action: Action, kind: LimitKind) -> Counter {
    match (action, kind) {
        (Action::Enforce, LimitKind::Rate) => Counter::RateLimited,
        (Action::Enforce, LimitKind::Connections) => Counter::ConnectionLimited,
        (Action::Audit, _) => Counter::LimitAudited,
    }
}

pub(super) fn over_chain(action: Action, kind: LimitKind) -> CompactString {
    format_compact!("note-{}", counter_of(action, kind).name())
}

impl Layout<'_> {
    pub(in crate::table::guard) fn limits(&mut self) {
        for (action, kind, verdict) in [
            (Action::Enforce, LimitKind::Rate, DENY),
            (Action::Enforce, LimitKind::Connections, DENY),
            (Action::Audit, LimitKind::Rate, ADMIT),
        ] {
            let mut rules = vec![Rule::new().mask_priority(ID_BITS)];
            rules.extend(self.count_and_log(counter_of(action, kind)));
            rules.push(Rule::new().set_priority(verdict));
            self.chain(over_chain(action, kind), rules);
        }
        for family in self.options.families() {
            self.identify(family);
        }
        self.chain(
            FIND_LIMITER,
            [
                Rule::new().has(OUTSIDERS_ONLY).jump(SPARE_INSIDERS),
                Rule::new().verdict_from(REGISTER, LIMITERS),
            ],
        );
        for kind in self.key_kinds() {
            let found = twice(load(kind, Column::Limiter).goto(FIND_LIMITER));
            let unlimited = Rule::new().set_priority(ADMIT);
            self.chain(limit_chain(kind), found.into_iter().chain([unlimited]));
        }
    }

    fn identify(&mut self, family: Family) {
        let account = account_chain(family);
        let of_kind = |kind| twice(load(kind, Column::Account).then(Verdict::Return));
        self.chain(
            account.clone(),
            self.key_kinds_by_address_first(family)
                .into_iter()
                .flat_map(of_kind),
        );
        let of_member = per_family("limited-member", family);
        self.chain(
            of_member.clone(),
            [
                Rule::new().jump(&account),
                Rule::new().add_to_priority(IS_MEMBER),
            ],
        );
        self.chain(
            standing_chain(family),
            [
                Rule::new().jump(SPARE_MEMBERS),
                Rule::new().holds(ADMIT).goto(&of_member),
                Rule::new().goto(&account),
            ],
        );
    }
}
