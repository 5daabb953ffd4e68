//! The chains that judge a source by the filter whose id is in the register, and count the result.

use std::time::Duration;

use compact_str::CompactString;
use ipnet::IpNet;

use super::origin::{from_pod, is_on_link};
use super::scratch::{self, ADMIT, AUDIT, DENY, ID_BITS, IDS, SCRATCH, Scratch, TAG, flag};
use super::{Column, KeyKind, Layout, NodeSet, Set, loopback, per_family};
use crate::model::Family;
use crate::policy::PodTest;
use crate::ruleset::{Counter, Feature, SourceSet};
use crate::wire::nft::{Field, Limit, Rule, Verdict};

/// nfnetlink_log groups.
pub const DENIED_LOG_GROUP: u16 = 10250;
pub const AUDITED_LOG_GROUP: u16 = 10251;

/// By family, longest first. Each costs a lookup, so a prefix of another length is split into
/// those of the next longer one.
pub const PREFIX_LENGTHS: [&[u8]; 2] = [
    &[32, 28, 24, 20, 16, 12, 8, 4],
    &[
        128, 124, 120, 112, 64, 60, 56, 52, 48, 44, 40, 36, 32, 28, 24, 16, 8, 4,
    ],
];

/// The extra bits of a filter's id: the flag that tells it from an open route, and one bit for each
/// length of prefix that it has, so that a packet is looked up under no other.
pub fn filter_bits(family: Family, lengths: impl Iterator<Item = u8>) -> u32 {
    lengths.fold(flag::GUARDED, |bits, it| bits | length_bit(family, it))
}

/// There are more lengths than bits, so some share one.
fn length_bit(family: Family, length: u8) -> u32 {
    const BITS: usize = 6;
    let lengths = PREFIX_LENGTHS[family as usize];
    let longer = lengths.iter().filter(|&&it| it > length).count();
    flag::GUARDED << (1 + (longer * BITS).div_ceil(lengths.len()).min(BITS - 1))
}

/// Admits the packet if it comes from one of the cluster's own pods or nodes.
pub const SPARE_CLUSTER: &str = "spare-cluster";
const FOLLOW_FENCE: &str = "follow-fence";
/// How long a source is counted for, from when it is first seen.
const SOURCE_LIFETIME: Duration = Duration::from_secs(3600);
/// How many new sources one Service may have counted, so that a flood hides no other Service's.
const SOURCE_ALLOWANCE: Limit = Limit {
    rate: 128,
    unit: SOURCE_LIFETIME,
    burst: 128,
    over: false,
};

/// For a packet that no NAT chain will judge, or not yet. It drops the packet, or leaves it as it was.
pub fn screen_chain(kind: KeyKind) -> CompactString {
    kind.name("screen")
}

pub fn judge_chain(family: Family) -> CompactString {
    per_family("judge", family)
}

fn note_chain(counter: Counter, family: Family) -> CompactString {
    per_family(&format!("note-{}", counter.name()), family)
}

impl Layout<'_> {
    pub(super) fn guard(&mut self) {
        self.chain(SPARE_CLUSTER, self.spare_cluster());
        // The verdicts lie below the first id.
        let is_fence = Rule::new().has_any(ID_BITS & !(TAG | (IDS.start() - 1)));
        self.chain(
            FOLLOW_FENCE,
            [is_fence.verdict_from(SCRATCH, Set::Fences.name())],
        );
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
            self.chain(
                screen_chain(kind),
                [
                    scratch::save(),
                    Rule::new().set_priority(ADMIT),
                    load(kind, Column::Filter).jump(&judge_chain(kind.family)),
                    Rule::new().holds(DENY).goto(&kind.name("denied")),
                    Rule::new().goto(scratch::RESTORE),
                ],
            );
        }
    }

    /// The rules that drop a packet unless the verdict in the register lets it through.
    pub(super) fn enforcement(kind: KeyKind) -> [Rule; 3] {
        [
            Rule::new().holds(AUDIT).jump(&kind.name("audited")),
            Rule::new().holds(DENY).goto(&kind.name("denied")),
            Rule::new().holds_other_than(ADMIT).then(Verdict::Drop),
        ]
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
            let map = Set::Prefixes(family, length).name();
            Rule::new()
                .has(length_bit(family, length))
                .family(family)
                .priority_from(&[source, Field::Priority], map)
        });
        let by_default = Rule::new().priority_from(SCRATCH, Set::Defaults.name());
        let rules = by_prefix
            .chain([by_default])
            .map(|rule| rule.goto(FOLLOW_FENCE));
        self.chain(
            judge_chain(family),
            rules.chain([Rule::new().set_priority(DENY)]),
        );
    }

    fn spare_cluster(&self) -> Vec<Rule> {
        let admit = |rule: Rule| rule.set_priority(ADMIT).then(Verdict::Return);
        let sources_in = |set| {
            self.options.families().filter_map(move |family| {
                Some(
                    Rule::new()
                        .family(family)
                        .in_set(&[Field::Source(family)], self.node_set(set, family)?),
                )
            })
        };
        let mut rules: Vec<Rule> = sources_in(NodeSet::Nodes).map(admit).collect();
        let outside = self.node.host.outside_links.iter();
        let outside = outside.filter(|link| self.node.rules.faces_outside(link));
        rules.extend(
            outside.map(|it| is_on_link(Rule::new(), &it.name, true).then(Verdict::Return)),
        );
        rules.extend(sources_in(NodeSet::Pods).map(admit));
        let by_link = self.node.rules.pods[Family::V4]
            .iter()
            .filter(|test| !matches!(test, PodTest::Source(_)));
        rules.extend(by_link.map(|test| admit(from_pod(Rule::new(), test, Family::V4, true))));
        rules
    }

    /// Counts a packet for the account in the register and for its source. The first packet of a
    /// source is always logged, so that a noisy client hides no rare one.
    fn note(&mut self, counter: Counter, family: Family, log_group: u16) {
        let rate = self.options.denial_log_rate;
        let logs = rate > 0 && self.options.has(Feature::Log);
        let has_limits = self.options.has(Feature::Limit);
        let (key, sources) = (
            [Field::Priority, Field::Source(family)],
            Set::Sources(SourceSet { counter, family }).name(),
        );
        let mut first = Rule::new().family(family);
        if has_limits {
            let allowances = Set::SourceAllowances(counter).name();
            first = first.metered(SCRATCH, allowances, SOURCE_LIFETIME, SOURCE_ALLOWANCE);
        }
        first = first.count_in(&key, sources, SOURCE_LIFETIME);
        if logs {
            first = first.log(log_group);
        }
        let limit = Limit {
            rate,
            unit: Duration::from_secs(1),
            burst: rate,
            over: false,
        };
        // The short lifetime lets a changed rate take hold.
        let sampled = Rule::new().metered(
            SCRATCH,
            Set::LogAllowances(counter).name(),
            Duration::from_secs(60),
            limit,
        );

        let log_chain = per_family(&format!("log-{}", counter.name()), family);
        self.chain(
            log_chain.clone(),
            (logs && has_limits).then(|| sampled.log(log_group)),
        );
        self.chain(
            note_chain(counter, family),
            [
                Rule::new().in_set(SCRATCH, Set::Counter(counter).name()),
                Rule::new()
                    .family(family)
                    .in_set(&key, sources)
                    .goto(&log_chain),
                first.then(Verdict::Return),
                Rule::new().goto(&log_chain),
            ],
        );
    }
}

/// Loads one of the frontend's columns into the register.
pub fn load(kind: KeyKind, column: Column) -> Rule {
    kind.rule()
        .priority_from(&kind.fields(), Set::Column(kind, column).name())
}
