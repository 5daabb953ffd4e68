//! What a flood sets off: turning new clients away, and SYN cookies. A frontend's extras say which.

mod cookies;
mod rules;
mod timestamps;

pub use cookies::{found_cookies, largest_segment};
pub use rules::{
    crowded_backends, declarations, defend_chain, extras_of, heavy_sources, relays,
    turn_relays_away,
};
