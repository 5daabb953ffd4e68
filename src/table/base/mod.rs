//! What every feature of the table is built from.

mod columns;
mod edits;
mod features;
mod ids;
mod key_kind;
mod layout;
mod node_sets;
mod options;
mod pool_kind;
mod read_back;
pub mod register;
mod sets;
mod store;

pub use columns::{Column, Columns, RouteKind, load};
pub(in crate::table) use edits::finish;
pub use edits::{BUDGET, Edits, Epoch, FIRST_EPOCH, Progress, ROOM_FOR_A_STEP};
pub use features::{Feature, MissingFeatures};
pub use ids::Ids;
pub use key_kind::{KeyKind, frontend_key};
pub use layout::{
    Chain, Layout, from_pod, is_on_link, on_pod_link, source_field, source_fields, translated,
    twice,
};
pub use node_sets::{NodeSet, NodeSetVersions};
pub use options::{FORMAT, Options, TABLE, TABLES};
pub use pool_kind::PoolKind;
pub use read_back::{ReadBack, parse_backend};
pub use sets::{Declaration, MOST_METERS, SetName, Trash, Version, backend_fields, per_family};
pub use store::Store;
