//! Compact, valid objects, parsed once. Every fault is a [`Problem`] with a field path.

mod address;
mod address_set;
pub mod annotation;
mod backoff;
mod change;
mod decode;
mod dns;
mod duration;
mod endpoints;
mod firewall;
mod flood;
mod frontend;
mod labels;
mod lapse;
mod net;
mod node;
mod object;
mod port_block;
mod port_set;
mod problem;
mod restriction;
mod scramble;
mod service;
mod store;
mod timetable;

pub use address::{PRIVATE_NETWORKS, parse_address, parse_entry, parse_range, too_wide};
pub use address_set::{AddressSet, Ranges};
pub use backoff::Backoff;
pub use change::Change;
pub use decode::{LONGEST_COMMENT, PROBLEMS_PER_REASON, decode, inspect, parse_end};
pub use dns::{is_dns_label, is_dns_subdomain};
pub use duration::parse_duration;
pub use endpoints::{DEFAULT_WEIGHT, Endpoint, EndpointSlice, NodeHint, Placement, SlicePort};
pub use firewall::{SourceRangeList, SourceRangePolicy};
pub use flood::{
    HIGHEST_LIMIT, LimitKind, LimitValues, OwnLimits, SynCookies, source_of, source_prefix_length,
};
pub use frontend::{FrontendKey, FrontendKind};
pub use labels::{Labels, Requirement, Selector, is_label_key, is_label_value};
pub use lapse::Lapse;
pub use net::{Backend, Family, PerFamily, Protocol};
pub use node::{Node, PeerNode};
pub use object::{Kind, Object, ObjectId, Parsed};
pub use port_block::{ServedRange, Span};
pub use port_set::{PortKey, PortRange, PortSet};
pub use problem::{Problem, Reason, Severity, quote};
pub use restriction::{
    ALLOW_LISTS_PATH, Action, DENY_LISTS_PATH, DENY_PATH, FIELD_PATH, FieldMeaning, LEGACY_PATH,
    ListName, NamedLists, Note, RangeEntry, RangeList, Restriction, Scope,
};
pub use scramble::scramble;
pub use service::{Pick, Service, ServicePort, Share, TrafficPolicy};
pub use store::{Objects, Replaced, Store, Stored};
pub use timetable::{Listing, Timetable};
