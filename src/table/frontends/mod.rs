//! Frontends: the elements that are keyed by one, and the rules that lead from there to its guard,
//! its pins and its pool.

mod entries;
mod extras;
mod rules;
mod unserved;

pub use entries::Frontends;
pub use unserved::cluster_ips;

use super::base::register::REGISTER;
use super::base::{Column, Declaration, KeyKind};
use crate::model::Family;
use crate::wire::nft::{Field, SetKind};

pub fn declarations() -> Vec<Declaration> {
    let mut sets = Vec::new();
    for family in Family::ALL {
        sets.push(Declaration::new(
            cluster_ips(family),
            &[Field::Destination(family)],
            SetKind::Plain,
        ));
        for kind in KeyKind::of_family(family) {
            let key = kind.fields();
            sets.push(Declaration::new(kind.frontends(), &key, SetKind::Plain));
            sets.extend(
                Column::ALL.map(|it| Declaration::new(it.map(kind), &key, SetKind::Map(REGISTER))),
            );
        }
    }
    sets
}
