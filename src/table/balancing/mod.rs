//! Choosing a backend. A *pool* is a list of backends, which all of a port's frontends share.

mod pool;
mod pools;
mod rules;
mod sets;
mod slots;
mod steady;

pub use pool::PoolContent;
pub use pools::Pools;
pub use rules::balance;
pub use sets::{SLOT_TABLES, backends, declarations};
pub use steady::{balance_steadily, steady_chain};
