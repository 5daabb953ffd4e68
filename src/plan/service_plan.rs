//! What this node should do for one Service.

use std::net::IpAddr;
use std::sync::Arc;

use super::{Flood, Frontend, Shedding, Steering};
use crate::firewall::{Guard, SourceRules};
use crate::model::{Lapse, PerFamily, Pick, Problem, Protocol, ServedRange, source_of};

/// The default is the plan of a Service that is gone.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Plan {
    /// Those that it won.
    pub frontends: Vec<Frontend>,
    /// What the frontends' guards were made from. `None` if nothing restricts the Service.
    pub sources: Option<Arc<SourceRules>>,
    /// The ways in which its restrictions do not hold as written. Sorted.
    pub not_enforced: Vec<Lapse>,
    /// Endpoints that may dial the Service from this node and get themselves. Sorted.
    pub hairpins: Vec<IpAddr>,
    pub health_check_port: Option<u16>,
    /// Distinct local addresses that take new connections, in each family that is served.
    pub local_ready: PerFamily<Option<u32>>,
    /// Ports under a `Local` internal policy whose endpoints are all on other nodes.
    pub no_local_internal: PerFamily<u32>,
    pub no_local_external: PerFamily<u32>,
    /// `--service-metrics` selects it.
    pub counted: bool,
    /// `None` unless it is under one.
    pub flood: Option<Box<Flood>>,
    /// As it is in force, which may be less than the Service asks for.
    pub pick: Pick,
    pub fails_over: bool,
    /// `None` unless some backend is ejected, warming or draining. It lacks the load.
    pub steering: Option<Box<Steering>>,
    /// Set by [`Plan::close`].
    pub closed: bool,
    pub problems: Vec<Problem>,
}

impl Plan {
    pub fn has_cookies(&self) -> bool {
        self.frontends.iter().any(|it| it.cookies.is_some())
    }

    /// The frontends as reports show them, each with its ports. The blocks of a range that are
    /// restricted alike come as one, which is the first.
    pub fn joined_frontends(&self) -> impl Iterator<Item = (&Frontend, ServedRange)> {
        let runs = self.frontends.chunk_by(|a, b| {
            a.key.span.is_block()
                && b.key.span.is_block()
                && (a.key.address, a.key.protocol) == (b.key.address, b.key.protocol)
                && a.key.range().last.checked_add(1) == Some(b.key.port)
                && (&a.guard, &a.limiter) == (&b.guard, &b.limiter)
        });
        runs.map(|run| {
            let last = run[run.len() - 1].key.range().last;
            (
                &run[0],
                ServedRange {
                    last,
                    ..run[0].key.range()
                },
            )
        })
    }

    pub fn shedding(&self, protocol: Protocol) -> Shedding {
        let flood = (self.flood.as_ref()).filter(|it| !it.spared_protocols.contains(&protocol));
        flood.and_then(|it| it.shedding).unwrap_or_default()
    }

    /// Whether a new connection from outside is dropped for want of room in conntrack.
    pub fn turns_away(&self, client: IpAddr, protocol: Protocol) -> bool {
        let is_heavy = |flood: &Flood| flood.heavy_sources.contains(&source_of(client));
        match self.shedding(protocol) {
            Shedding::Nobody => false,
            Shedding::HeavySources => self.flood.as_deref().is_some_and(is_heavy),
            Shedding::NewClients => true,
        }
    }

    /// Keeps the frontends, but admits and forwards nothing. Were they simply removed, another
    /// program's rule for the same address could let in what the guard kept out.
    pub fn close(&mut self) {
        let close = |sources: &Arc<SourceRules>| Arc::new(sources.with_each_guard(Guard::closed));
        self.sources = self.sources.as_ref().map(close);
        // Closed guards differ only in whether they are a cluster IP's.
        let mut closed: [Option<Arc<Guard>>; 2] = Default::default();
        for frontend in &mut self.frontends {
            let guard = frontend.guard.as_ref().map(|open| {
                let shared = &mut closed[usize::from(open.outsiders_only)];
                shared.get_or_insert_with(|| open.closed().into()).clone()
            });
            *frontend = Frontend {
                masquerade: frontend.masquerade,
                serving: frontend.serving.take(),
                guard,
                ..Frontend::new(frontend.key, frontend.kind)
            };
        }
        self.hairpins.clear();
        self.local_ready = PerFamily::from_fn(|family| self.local_ready[family].map(|_| 0));
        self.closed = true;
    }
}
