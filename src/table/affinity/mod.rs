//! `ClientIP` affinity. A *pin* binds a client to a backend. It is looked up before DNAT, and
//! written after it, when the packet shows which backend was chosen.

mod pinnable;
mod pins;
mod rules;
mod sets;
mod timeouts;

pub use pinnable::{Pinnable, PinnableBackends, pinnable};
pub use pins::{
    InheritedPin, InheritedPins, PinLookup, Retiming, copy_pins, inherit, sticky_port,
    sticky_timeout,
};
pub use rules::{endpoint_id, pinned_chain, timeout_chain};
pub use sets::{PINS, declarations, sticky_backends};
pub use timeouts::Timeouts;
