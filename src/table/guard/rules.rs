//! The chains that judge a source by the filter whose id is in the register, and count the result.

use compact_str::CompactString;
use ipnet::IpNet;

use super::exemptions::SPARE_INSIDERS;
use super::sets::{self, CHAINS, DEFAULTS, OUTSIDERS_ONLY, length_bit};
use crate::firewall::PREFIX_LENGTHS;
use crate::model::Family;
use crate::plan::loopback;
use crate::table::accounts::{BUCKET_LIFETIME, Counter};
use crate::table::base::register::{
    self, ADMIT, AUDIT, DENY, ID_BITS, IDS, REGISTER, Register, TAG, flag,
};
use crate::table::base::{Column, Feature, KeyKind, Layout, load, per_family};
use crate::table::sources::{SOURCE_LIFETIME, SourceSet};
use crate::wire::nft::{Field, Rule, Verdict};

/// nfnetlink_log groups.
pub const DENIED_LOG_GROUP: u16 = 10250;
pub const AUDITED_LOG_GROUP: u16 = 10251;

/// For a packet that no NAT chain will judge, or not yet. It drops the packet, or leaves it as it was.
pub fn screen_chain(kind: KeyKind) -> CompactString {
    kind.name("screen")
}

/// The same, for a packet that has its frontend's filter in the register, or else its route.
pub fn screen_found_chain(kind: KeyKind) -> CompactString {
    kind.name("screen-found")
}

pub fn judge_chain(family: Family) -> CompactString {
    per_family("judge", family)
}

fn note_chain(counter: Counter, family: Family) -> CompactString {
    per_family(&format!("note-{}", counter.name()), family)
}

/// The rules that drop a packet unless the verdict in the register lets it through.
pub fn enforcement(kind: KeyKind) -> [Rule; 3] {
    [
        Rule::new().holds(AUDIT).jump(&kind.name("audited")),
        Rule::new().holds(DENY).goto(&kind.name("denied")),
        Rule::new().holds_other_than(ADMIT).then(Verdict::Drop),
    ]
}

impl Layout<'_> {
    pub fn guard(&mut self) {
        self.exemptions();
        self.limits();
        for family in self.options.families() {
            self.judge(family);
            self.note(Counter::Denied, family, DENIED_LOG_GROUP);
            self.note(Counter::Audited, family, AUDITED_LOG_GROUP);
        }
        for kind in self.key_kinds() {
            let note =
                |counter| load(kind, Column::Account).jump(&note_chain(counter, kind.family));
            self.chain(
                kind.name("denied"),
                [note(Counter::Denied), Rule::new().then(Verdict::Drop)],
            );
            self.chain(
                kind.name("audited"),
                [note(Counter::Audited), Rule::new().set_priority(ADMIT)],
            );
            self.screening(kind);
        }
    }

    /// A packet gets by only if a lookup says so, with an open route or a verdict that admits.
    fn screening(&mut self, kind: KeyKind) {
        let guarded = screen_found_chain(kind);
        let let_by = |verdict| Rule::new().holds(verdict).goto(register::RESTORE);
        let drop = Rule::new().then(Verdict::Drop);
        self.chain(
            guarded.clone(),
            [
                (Rule::new().flags_are(flag::GUARDED, 0)).goto(register::RESTORE),
                Rule::new().jump(&judge_chain(kind.family)),
                Rule::new().holds(DENY).goto(&kind.name("denied")),
                let_by(ADMIT),
                let_by(AUDIT),
                drop.clone(),
            ],
        );
        let attempt = [
            load(kind, Column::Filter).goto(&guarded),
            (load(kind, Column::Route).flags_are(flag::GUARDED, 0)).goto(register::RESTORE),
        ];
        let rules = [&[register::save()][..], &attempt, &attempt, &[drop]];
        self.chain(screen_chain(kind), rules.concat());
    }

    /// Replaces the filter's id with its verdict. The longest prefix that holds the source decides.
    fn judge(&mut self, family: Family) {
        let by_prefix = PREFIX_LENGTHS[family as usize].iter().map(|&length| {
            let mask = IpNet::new_assert(loopback(family).addr(), length);
            let source = if length == mask.max_prefix_len() {
                Field::Source(family)
            } else {
                Field::SourcePrefix(mask)
            };
            Rule::new()
                .has(length_bit(family, length))
                .family(family)
                .priority_from(&[source, Field::Priority], &sets::prefixes(family, length))
        });
        let by_default = Rule::new().priority_from(REGISTER, DEFAULTS);
        let lookups = by_prefix
            .chain([by_default])
            .map(|rule| rule.then(Verdict::Return));
        let find_prefix = per_family("find-prefix", family);
        self.chain(
            find_prefix.clone(),
            lookups.chain([Rule::new().set_priority(DENY)]),
        );

        // A filter's id has the first of these flags, so it is never taken for such a value.
        let spares_insiders = Rule::new().flags_are(flag::GUARDED | OUTSIDERS_ONLY, OUTSIDERS_ONLY);
        // The verdicts lie below the first id.
        let is_chain = Rule::new().has_any(ID_BITS & !(TAG | (IDS.start() - 1)));
        // The kernel validates every guard chain once for each way that leads to it, so there is
        // only this one.
        self.chain(
            judge_chain(family),
            [
                Rule::new().jump(&find_prefix),
                spares_insiders.jump(SPARE_INSIDERS),
                is_chain.verdict_from(REGISTER, CHAINS),
            ],
        );
    }

    /// Counts a packet for the account in the register and for its source. The first packet of a
    /// source is always logged, so that a noisy client hides no rare one.
    fn note(&mut self, counter: Counter, family: Family, log_group: u16) {
        let logs = self.options.denial_log_rate > 0 && self.options.has(Feature::Log);
        let has_limits = self.options.has(Feature::Limit);
        let set = SourceSet { counter, family };
        let (key, sources) = (&set.key(), &set.name());
        let of_family = || Rule::new().family(family);
        let mut first = of_family();
        if has_limits {
            first = first.metered(
                REGISTER,
                &set.allowances(),
                BUCKET_LIFETIME,
                set.allowance(),
            );
        }
        first = first.count_in(key, sources, SOURCE_LIFETIME);
        if logs {
            first = first.log(log_group);
        }
        let sampled = self.within_log_rate(&counter.log_allowances());

        let log_chain = per_family(&format!("log-{}", counter.name()), family);
        self.chain(log_chain.clone(), sampled.map(|rule| rule.log(log_group)));
        let to_log = || Rule::new().goto(&log_chain);
        let first_chain = per_family(&format!("first-{}", counter.name()), family);
        self.chain(first_chain.clone(), [first.then(Verdict::Return), to_log()]);

        let mut rules = vec![Rule::new().in_set(REGISTER, counter.name())];
        // Noting when a source was last seen takes a second lookup, which a flood should not cost.
        match counter {
            Counter::Audited => rules.extend([
                of_family().not_in_set(key, sources).goto(&first_chain),
                of_family().count_again(key, sources, SOURCE_LIFETIME),
                to_log(),
            ]),
            _ => rules.extend([
                of_family().in_set(key, sources).goto(&log_chain),
                Rule::new().goto(&first_chain),
            ]),
        }
        self.chain(note_chain(counter, family), rules);
    }
}
