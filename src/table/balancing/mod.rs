//! Choosing a backend. A *pool* is a list of backends, which all of a port's frontends share.

mod pools;
mod rules;
mod sets;
mod steady;

pub use pools::{PoolContent, Pools};
pub use rules::balance;
pub use sets::{SLOT_TABLES, backends, declarations};
pub use steady::{balance_steadily, steady_chain};
