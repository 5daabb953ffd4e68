//! The chains that a defended frontend's new connections meet, once its guard has admitted them.

use compact_str::CompactString;

use super::cookies::{cookie_extras, proven_chain};
use crate::model::Family;
use crate::plan::{Frontend, Shedding};
use crate::table::accounts::Counter;
use crate::table::base::register::{Register, extras};
use crate::table::base::{
    Column, Declaration, KeyKind, Layout, SetName, load, per_family, source_field,
};
use crate::wire::nft::{Field, Rule, SetKind, Verdict};

/// The sources that hold much of conntrack, in any Service that turns such sources away.
pub fn heavy_sources(family: Family) -> SetName {
    per_family("heavy-sources", family)
}

pub fn relays(family: Family) -> SetName {
    per_family("relays", family)
}

pub fn crowded_backends(family: Family) -> SetName {
    per_family("crowded-backends", family)
}

fn backend_key(family: Family) -> [Field; 3] {
    [
        Field::Destination(family),
        Field::Protocol,
        Field::DestinationPort,
    ]
}

pub fn declarations() -> Vec<Declaration> {
    let mut sets = vec![super::timestamps::declaration()];
    for family in Family::ALL {
        let of_sources = |name| Declaration::new(name, &[Field::Source(family)], SetKind::Plain);
        sets.extend([
            of_sources(heavy_sources(family)),
            of_sources(relays(family)),
            Declaration::new(
                crowded_backends(family),
                &backend_key(family),
                SetKind::Plain,
            ),
        ]);
    }
    sets
}

/// For a first packet that dials no frontend.
pub fn turn_relays_away(family: Family) -> Rule {
    (Rule::new().family(family))
        .in_set(&[Field::Source(family)], &relays(family))
        .in_set(&backend_key(family), &crowded_backends(family))
        .then(Verdict::Drop)
}

pub fn extras_of(frontend: &Frontend, shedding: Shedding) -> u32 {
    let turns_away = match shedding {
        Shedding::Nobody => 0,
        Shedding::HeavySources => extras::TURNS_AWAY_HEAVY,
        Shedding::NewClients => extras::TURNS_AWAY_ALL,
    };
    turns_away | frontend.cookies.map_or(0, cookie_extras)
}

/// It takes the frontend's extras in the register, and leaves them there if it returns.
pub fn defend_chain(kind: KeyKind) -> CompactString {
    kind.name("defend")
}

impl Layout<'_> {
    pub fn defence(&mut self, kind: KeyKind) {
        let turn_away = kind.name("turn-away");
        let mut rules = vec![load(kind, Column::Account)];
        rules.extend(self.count_and_log(Counter::TurnedAway));
        rules.push(Rule::new().then(Verdict::Drop));
        self.chain(turn_away.clone(), rules);

        let is_heavy = (Rule::new()
            .has(extras::TURNS_AWAY_HEAVY)
            .family(kind.family))
        .in_set(&[source_field(kind.family)], &heavy_sources(kind.family));
        let mut for_outsiders = vec![
            Rule::new().has(extras::TURNS_AWAY_ALL).goto(&turn_away),
            is_heavy.goto(&turn_away),
        ];
        let mut rules = Vec::new();
        if self.gives_cookies_to(kind) {
            for_outsiders.extend(self.cookies_before_routing(kind));
            rules.push(self.is_proxys_syn().goto(&proven_chain(kind)));
        }
        let outsiders = kind.name("defend-outside");
        self.chain(outsiders.clone(), for_outsiders);
        rules.extend(self.on_outside_links(&outsiders));
        self.chain(defend_chain(kind), rules);
    }
}
