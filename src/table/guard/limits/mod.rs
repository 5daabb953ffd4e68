//! The limits for each source, which a connection meets once its guard has admitted it.
//!
//! A limit is a constant of its rule, so each combination in use has a *limiter chain*. What a
//! source has used is in sets that all Services share.

mod chain;
mod meters;
mod rules;

pub use chain::{ChainLimit, LimiterChain};
#[cfg(test)]
pub use meters::Meter;
pub use meters::{LIMITERS, declarations};
pub use rules::limit_chain;
