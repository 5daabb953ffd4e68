//! Judges every frontend that outsiders can dial.

use std::net::IpAddr;
use std::rc::Rc;

use serde::Serialize;

use super::audience::{Audience, Audiences, Reach};
use super::grounds::Grounds;
use super::known::{FromValues, Known};
use super::objects::Objects;
use super::place::{Door, Place, places};
use crate::cli::enforcement::Proxy;
use crate::cli::repository::{Allocator, Sketch};
use crate::firewall::{AppliedLimit, AppliedRule, Role};
use crate::model::{
    Action, AddressSet, Change, Family, FrontendKind, Kind, Object, Scope, Service,
};
use crate::plan::{Cluster, Settings};
use crate::source::files::{Cursor, Tree};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Exposed {
    #[serde(flatten)]
    pub place: Place,
    #[serde(flatten)]
    pub audience: Rc<Audience>,
    pub side_door: Option<SideDoor>,
    pub why: Vec<String>,
    rules: Vec<AppliedRule>,
    limits: Vec<AppliedLimit>,
    /// Set if the Service is only asked for in Helm values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Rc<FromValues>>,
}

impl Exposed {
    /// A cluster IP is of interest only as a way past a guard.
    pub fn is_shown(&self) -> bool {
        self.place.kind != Door::ClusterIp || self.side_door.is_some()
    }
}

/// A way in for sources that the Service's restriction is meant to keep out.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum SideDoor {
    UnguardedNodePort,
    UnguardedExternalIp,
    UnguardedClusterIp,
    OpenFamily,
    ProxyingLoadBalancer,
    MoreOpenNode,
}

impl SideDoor {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::UnguardedNodePort | Self::UnguardedExternalIp => {
                "skips the load balancer's guard"
            }
            Self::UnguardedClusterIp => {
                "skips the load balancer's guard, where it is routed from outside"
            }
            Self::OpenFamily => "only the other IP family is restricted",
            Self::ProxyingLoadBalancer => "the load balancer proxies, so nodes cannot guard it",
            Self::MoreOpenNode => "some nodes admit sources that others refuse",
        }
    }
}

/// With `from`, a frontend that refuses that source says why it does.
pub fn survey(objects: &Objects, cluster: &Cluster, from: Option<IpAddr>) -> Vec<Exposed> {
    let mut judge = Judge {
        cluster,
        audiences: Audiences::default(),
        from,
    };
    let mut exposed = Vec::new();
    for known in objects.iter().filter(|it| it.parsed.kind == Kind::Service) {
        if let Some(service) = cluster.service(&known.parsed.id) {
            let places = places(cluster, known, service).into_iter();
            exposed.extend(places.map(|place| judge.frontend(known, service, place)));
        }
    }
    exposed
}

/// The objects as a node would hold them once they are all applied.
pub fn cluster_of(objects: &Objects, proxy: Proxy) -> Cluster {
    let mut settings = Settings {
        source_range_mode: proxy.mode(),
        ..Settings::default()
    };
    let (mut changes, mut allocator) = (Vec::new(), Allocator::default());
    for known in objects.iter() {
        let Some(mut parsed) = proxy.reading_of(known.parsed.clone()) else {
            continue;
        };
        match &mut parsed.object {
            Some(Object::Service(service)) => {
                let tree = Tree::from(known.json.clone());
                allocator.give_cluster_ips(service, &Cursor::root(&tree), Some(Family::V4));
                // Values may be alternatives, or may be rendered elsewhere among the files.
                if let Some(values) = &known.values {
                    Sketch::drop_claims(service);
                    service
                        .restriction
                        .take_if(|_| values.restricts_unknown_ports);
                }
            }
            Some(Object::Node(node)) => {
                settings.node_cidrs.extend(node.primary_networks());
                continue;
            }
            _ => {}
        }
        changes.push(Change::Apply(parsed));
    }
    let mut cluster = Cluster::new(settings, true, jiff::Timestamp::now());
    cluster.apply(changes);
    cluster
}

struct Judge<'a> {
    cluster: &'a Cluster,
    audiences: Audiences,
    from: Option<IpAddr>,
}

impl Judge<'_> {
    fn frontend(&mut self, known: &Known, service: &Service, place: Place) -> Exposed {
        let grounds = Grounds {
            cluster: self.cluster,
            id: &place.service,
            kind: place.kind.frontend_kind(),
            port: place.port_key,
            family: place.family,
        };
        let guarded = self.audience(&place, place.kind, place.family);
        let (audience, side_door) = if place.is_proxied && guarded.reach() != Reach::Everyone {
            let audience = behind_proxy(service, place.family);
            (Rc::new(audience), Some(SideDoor::ProxyingLoadBalancer))
        } else {
            let side_door = self.side_door(service, &place, &guarded);
            (guarded, side_door)
        };
        let limits = if place.is_proxied {
            Vec::new()
        } else {
            grounds.limits()
        };
        let mut why = match self.from {
            Some(from) if Family::of(from) == place.family && !audience.admits(from) => {
                grounds.for_refusing(from)
            }
            _ => {
                let limits = limits.iter().map(|it| format!("from each source {it}"));
                grounds.in_general().into_iter().chain(limits).collect()
            }
        };
        why.extend(known.values.iter().flat_map(|it| it.in_words()));
        Exposed {
            values: known.values.clone(),
            rules: grounds.rules(),
            limits,
            place,
            audience,
            side_door,
            why,
        }
    }

    fn audience(&mut self, place: &Place, door: Door, family: Family) -> Rc<Audience> {
        (self.audiences).of(
            self.cluster,
            &place.service,
            (door.frontend_kind(), place.port_key),
            family,
        )
    }

    /// Kubernetes' own ranges never guard a cluster IP, and nobody expects them to.
    fn narrows_scope_by_choice(&self, place: &Place) -> bool {
        let guard =
            self.cluster
                .guard(&place.service, FrontendKind::LoadBalancerIp, place.port_key);
        guard.iter().flat_map(|guard| guard.tests()).any(|test| {
            (test.scope, test.action) == (Scope::LoadBalancer, Action::Enforce)
                && (test.policy().is_some() || test.role == Role::Deny)
        })
    }

    fn side_door(&mut self, service: &Service, place: &Place, own: &Audience) -> Option<SideDoor> {
        if place.kind == Door::ClusterIp {
            let is_bypass = self.narrows_scope_by_choice(place)
                && own.exceeds(&self.audience(place, Door::LoadBalancer, place.family));
            return is_bypass.then_some(SideDoor::UnguardedClusterIp);
        }
        let has_balancer = service.is_load_balancer || !service.load_balancer_ips.is_empty();
        let front_door = if has_balancer {
            Door::LoadBalancer
        } else {
            place.kind
        };
        if own.exceeds(&self.audience(place, front_door, place.family)) {
            return Some(match place.kind {
                Door::NodePort => SideDoor::UnguardedNodePort,
                _ => SideDoor::UnguardedExternalIp,
            });
        }
        let is_restricted = |family: Family| {
            service.cluster_ips[family].is_some()
                && !self.audience(place, front_door, family).reach().is_open()
        };
        (own.reach().is_open() && Family::ALL.into_iter().any(is_restricted))
            .then_some(SideDoor::OpenFamily)
    }
}

/// A proxying load balancer may enforce Kubernetes' own field or annotation. It knows nothing of
/// our annotations, lists and policies.
fn behind_proxy(service: &Service, family: Family) -> Audience {
    let restriction = service.restriction.as_deref();
    let asked = restriction.and_then(|it| it.kubernetes_ranges());
    let asked = asked.map(|list| AddressSet::new(family, list.ranges()));
    match asked.filter(|asked| !asked.is_full()) {
        Some(asked) => Audience::not_enforced(asked),
        None => Audience::new(AddressSet::full(family), false),
    }
}
