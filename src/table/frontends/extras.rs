//! The way through the features that few frontends use: defences, limits and counting.

use compact_str::CompactString;

use crate::table::accounts::{Counter, count};
use crate::table::base::register::{DENY, Register, TAG, extras};
use crate::table::base::{Column, KeyKind, Layout, load, twice};
use crate::table::defence::defend_chain;
use crate::table::guard::limit_chain;
use crate::wire::nft::{Rule, Verdict};

/// If it returns, the frontend's route is in the register again.
pub(super) fn extras_chain(kind: KeyKind) -> CompactString {
    kind.name("apply-extras")
}

impl Layout<'_> {
    pub(super) fn extras(&mut self, kind: KeyKind) {
        self.defence(kind);
        let read = kind.name("read-extras");
        let found = twice(load(kind, Column::Extras).then(Verdict::Return));
        let none = Rule::new().set_priority(TAG);
        self.chain(read.clone(), found.into_iter().chain([none]));

        let limited = kind.name("limited");
        self.chain(
            limited.clone(),
            [
                Rule::new().jump(&limit_chain(kind)),
                Rule::new().holds(DENY).then(Verdict::Drop),
                Rule::new().goto(&read),
            ],
        );
        self.chain(
            extras_chain(kind),
            [
                Rule::new().jump(&read),
                (Rule::new().has_any(extras::DEFENCES)).jump(&defend_chain(kind)),
                Rule::new().has(extras::LIMITED).jump(&limited),
                count(Rule::new().has(extras::COUNTED), kind, Counter::Connections),
                Rule::new().goto(&kind.name("route")),
            ],
        );
    }
}
