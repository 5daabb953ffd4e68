//! What this node does with the connections to one frontend.

use std::hash::Hasher;
use std::sync::Arc;

use fnv::FnvHasher;

use super::{Pool, SlotTable};
use crate::firewall::{Guard, Limiter};
use crate::model::{Backend, FrontendKey, FrontendKind, ObjectId, ServicePort};

/// All that happens to a new connection to one frontend, once its guard has let it pass.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frontend {
    pub key: FrontendKey,
    pub kind: FrontendKind,
    /// Sorted, as are the other lists.
    pub backends: Arc<[Backend]>,
    /// Under `externalTrafficPolicy: Local`, where clients go that are neither pods nor this
    /// node. Those two use `backends`.
    pub local_backends: Option<Arc<[Backend]>>,
    /// Every connection is masqueraded, whatever its source.
    pub masquerade: bool,
    /// A connection with no backend is dropped, not rejected: other nodes could serve it.
    pub drops: bool,
    pub affinity: Option<Affinity>,
    pub guard: Option<Arc<Guard>>,
    pub limiter: Option<Arc<Limiter>>,
    pub cookies: Option<Cookies>,
    /// Consulted before the even draw over `backends`.
    pub table: Option<Arc<SlotTable>>,
    /// Consulted before the even draw over `local_backends`.
    pub local_table: Option<Arc<SlotTable>>,
    /// Set while `backends` lacks some that are ejected. The kernel goes back to it by itself unless
    /// the daemon keeps renewing the ejection.
    pub whole: Option<Arc<Pool>>,
    /// The same for `local_backends`.
    pub local_whole: Option<Arc<Pool>>,
    /// For UDP, the endpoints whose flows may go on, whatever the policy and hints.
    pub serving: Option<Arc<[Backend]>>,
}

impl Frontend {
    /// An unguarded frontend with no backends, which rejects every connection.
    pub fn new(key: FrontendKey, kind: FrontendKind) -> Self {
        Self {
            key,
            kind,
            backends: Arc::default(),
            local_backends: None,
            masquerade: false,
            drops: false,
            affinity: None,
            guard: None,
            limiter: None,
            cookies: None,
            table: None,
            local_table: None,
            whole: None,
            local_whole: None,
            serving: None,
        }
    }

    /// The backends of each route, with those that are ejected.
    pub fn whole_lists(&self) -> impl Iterator<Item = &Arc<[Backend]>> {
        let routes = [
            (&self.whole, Some(&self.backends)),
            (&self.local_whole, self.local_backends.as_ref()),
        ];
        (routes.into_iter())
            .filter_map(|(whole, list)| whole.as_ref().map(|it| &it.backends).or(list))
    }

    pub fn has_ejections(&self) -> bool {
        self.whole.is_some() || self.local_whole.is_some()
    }

    pub fn gives_cookies(&self) -> bool {
        self.cookies.is_some_and(|cookies| cookies.answers)
    }
}

/// A frontend's SYN cookies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cookies {
    /// It gives them out, and does not just take them.
    pub answers: bool,
    /// What the client is told before any backend has spoken. It cannot be corrected later.
    pub window_scale: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Affinity {
    pub timeout_seconds: u32,
    /// A pin holds a backend's address alone, and so can serve every port.
    pub by_address: bool,
    /// Stands for the Service port, whose frontends share their pins.
    seed: u64,
}

impl Affinity {
    pub fn new(service: &ObjectId, port: &ServicePort, timeout_seconds: u32) -> Self {
        let mut hash = FnvHasher::default();
        hash.write(
            format!(
                "{}/{}/{}/{}",
                service.namespace, service.name, port.name, port.protocol
            )
            .as_bytes(),
        );
        Self {
            timeout_seconds,
            by_address: false,
            seed: hash.finish(),
        }
    }

    pub fn for_all_ports(service: &ObjectId, timeout_seconds: u32) -> Self {
        Self {
            timeout_seconds,
            by_address: true,
            seed: service.stable_hash(),
        }
    }

    /// Stands for the Service port in its pins, which outlive the process. No release may change it.
    pub fn port_id(&self) -> u32 {
        fold_to_31_bits(self.seed)
    }

    /// What table format 1 pinned a client to. An upgrade needs it to carry those pins over.
    pub fn endpoint_id(&self, backend: Backend) -> u32 {
        let mut hash = FnvHasher::with_key(self.seed);
        hash.write(backend.to_string().as_bytes());
        fold_to_31_bits(hash.finish())
    }
}

/// `nft` prints a larger number as a negative one in JSON.
fn fold_to_31_bits(hash: u64) -> u32 {
    ((hash >> 32) ^ hash) as u32 & i32::MAX.cast_unsigned()
}
