//! The sets and maps of affinity.

use crate::model::Family;
use crate::table::base::register::REGISTER;
use crate::table::base::{Declaration, KeyKind, MOST_METERS, RouteKind, SetName, per_family};
use crate::wire::nft::{Field, SetKind};

const MOST_PINS: u32 = 1 << 21;

/// `sticky port . hash of the client` to an endpoint id.
pub const PINS: &str = "pins";
pub const PIN_ALLOWANCES: &str = "pin-allowances";
/// A timeout to the chain that pins clients for that long.
pub const TIMEOUTS: &str = "pin-timeouts";

/// The addresses of the backends that a client can be pinned to.
pub fn sticky_backends(family: Family) -> SetName {
    per_family("sticky-backends", family)
}

/// `frontend . endpoint id` to a backend that a pinned client may go to.
pub fn pinnable_map(kind: KeyKind, route: RouteKind) -> SetName {
    kind.name(&route.prefixed("pinnable"))
}

pub fn declarations() -> Vec<Declaration> {
    let mut sets = vec![
        Declaration::new(TIMEOUTS, REGISTER, SetKind::VerdictMap),
        Declaration::dynamic(
            PINS,
            &[Field::Priority, Field::Random { modulus: 1 }],
            MOST_PINS,
            REGISTER,
        ),
        Declaration::dynamic(PIN_ALLOWANCES, REGISTER, MOST_METERS, &[]).by_account(),
    ];
    for family in Family::ALL {
        sets.push(Declaration::new(
            sticky_backends(family),
            &[Field::Destination(family)],
            SetKind::Plain,
        ));
        for kind in KeyKind::of_family(family) {
            let key = [&kind.fields(), REGISTER].concat();
            let value = SetKind::Map(kind.pools().fields());
            sets.extend(
                RouteKind::BOTH
                    .map(|route| Declaration::new(pinnable_map(kind, route), &key, value)),
            );
        }
    }
    sets
}
