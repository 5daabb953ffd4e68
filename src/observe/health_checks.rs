//! Each Service's `healthCheckNodePort`, by which a load balancer finds the nodes that have its
//! endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use foldhash::HashMap;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::http::{self, Pool, Request, Response};
use super::{HealthCheck, Observer, lock};
use crate::model::{Family, ObjectId, PerFamily};

/// What the sync loop wants served.
#[derive(Default)]
pub struct HealthChecks {
    wanted: Mutex<Wanted>,
    changed: Notify,
}

#[derive(Default)]
struct Wanted {
    addresses: Vec<IpAddr>,
    port_of: HashMap<ObjectId, u16>,
    /// Only files can give two Services one port. The first by name has it.
    by_port: HashMap<u16, BTreeMap<ObjectId, HealthCheck>>,
    /// Ports whose sockets may have to be opened or closed.
    dirty: BTreeSet<u16>,
}

impl Wanted {
    fn owner(&self, port: u16) -> Option<(&ObjectId, &HealthCheck)> {
        self.by_port.get(&port)?.first_key_value()
    }

    /// The addresses on which a port answers. An unspecified one stands for its whole family.
    fn addresses_of(&self, port: u16) -> impl Iterator<Item = IpAddr> {
        let families = self.owner(port).map(|(_, check)| check.local_endpoints);
        let served = move |ip: &IpAddr| families.is_some_and(|it| it[Family::of(*ip)].is_some());
        self.addresses.iter().copied().filter(served)
    }

    fn answers_on(&self, dialled: SocketAddr) -> bool {
        let same_family = |ip| Family::of(ip) == Family::of(dialled.ip());
        (self.addresses_of(dialled.port()))
            .any(|ip| ip == dialled.ip() || ip.is_unspecified() && same_family(ip))
    }
}

impl HealthChecks {
    pub fn set(&self, service: &ObjectId, check: Option<HealthCheck>) {
        let wanted = &mut *lock(&self.wanted);
        if let Some(port) = wanted.port_of.remove(service) {
            let claims = wanted.by_port.entry(port).or_default();
            claims.remove(service);
            if claims.is_empty() {
                wanted.by_port.remove(&port);
            }
            wanted.dirty.insert(port);
        }
        if let Some(check) = check {
            wanted.port_of.insert(service.clone(), check.node_port);
            let claims = wanted.by_port.entry(check.node_port).or_default();
            claims.insert(service.clone(), check);
            wanted.dirty.insert(check.node_port);
        }
        if !wanted.dirty.is_empty() {
            self.changed.notify_one();
        }
    }

    pub fn set_addresses(&self, addresses: &PerFamily<Option<Vec<IpAddr>>>) {
        let of_family = |family, wildcard| addresses[family].clone().unwrap_or(vec![wildcard]);
        let mut listed = of_family(Family::V4, Ipv4Addr::UNSPECIFIED.into());
        listed.extend(of_family(Family::V6, Ipv6Addr::UNSPECIFIED.into()));
        // A link-local address cannot be bound without its interface.
        listed.retain(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));

        let wanted = &mut *lock(&self.wanted);
        if wanted.addresses != listed {
            wanted.addresses = listed;
            wanted.dirty.extend(wanted.by_port.keys());
            self.changed.notify_one();
        }
    }
}

/// What one listening socket is bound to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Binding {
    Address(IpAddr),
    /// Every address of both families. Those that should not answer give 404.
    Everywhere,
}

/// The sockets that are open, and those that should be.
pub struct Listeners {
    observer: Arc<Observer>,
    pool: Pool,
    /// By port. `None` is a socket that could not be bound, and was reported.
    sockets: HashMap<u16, HashMap<Binding, Option<JoinHandle<()>>>>,
    failing: BTreeSet<u16>,
    /// How many sockets may be open, so that they never take the daemon's last descriptors.
    budget: usize,
    open: usize,
    /// The budget has been too small for a socket per address, so each port has just one.
    one_socket_per_port: bool,
}

impl Listeners {
    pub async fn follow(observer: Arc<Observer>, pool: Pool, budget: usize) {
        let mut listeners = Self {
            observer: observer.clone(),
            pool,
            sockets: HashMap::default(),
            failing: BTreeSet::new(),
            budget,
            open: 0,
            one_socket_per_port: false,
        };
        let checks = &observer.health_checks;
        let mut retry = tokio::time::interval(http::BIND_RETRY);
        retry.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let ports = tokio::select! {
                () = checks.changed.notified() => listeners.changed_ports(),
                _ = retry.tick(), if !listeners.failing.is_empty() => Vec::from_iter(listeners.failing.clone()),
            };
            for port in ports {
                listeners.update(port).await;
            }
            let unbound = &observer.metrics.sluice.unbound_health_check_ports;
            unbound.set(listeners.failing.len() as i64);
        }
    }

    /// Ports that are open come first, so that a new one can have the descriptors they give up.
    fn changed_ports(&mut self) -> Vec<u16> {
        let mut wanted = lock(&self.observer.health_checks.wanted);
        let mut ports = std::mem::take(&mut wanted.dirty);
        let short = wanted.by_port.len() * wanted.addresses.len() > self.budget;
        if short && !std::mem::replace(&mut self.one_socket_per_port, true) {
            ports.extend(wanted.by_port.keys());
        }
        let mut ports = Vec::from_iter(ports);
        ports.sort_by_key(|port| !self.sockets.contains_key(port));
        ports
    }

    async fn update(&mut self, port: u16) {
        let mut wanted: Vec<_> = lock(&self.observer.health_checks.wanted)
            .addresses_of(port)
            .map(Binding::Address)
            .collect();
        if self.one_socket_per_port && wanted.len() > 1 {
            wanted = vec![Binding::Everywhere];
        }
        let mut sockets = self.sockets.remove(&port).unwrap_or_default();

        // A wildcard and a single address exclude each other, so the old close first.
        let unwanted = sockets.extract_if(|binding, _| !wanted.contains(binding));
        for task in unwanted.filter_map(|(_, task)| task).collect::<Vec<_>>() {
            task.abort();
            let _cancelled = task.await;
            self.open -= 1;
        }
        for binding in wanted {
            let reported = match sockets.get(&binding) {
                Some(Some(_)) => continue,
                Some(None) => true,
                None => false,
            };
            let task = self.listen(binding, port);
            if let (Err(error), false) = (&task, reported) {
                tracing::warn!(
                    "cannot serve health checks on port {port}, and will retry: {error}"
                );
            }
            sockets.insert(binding, task.ok());
        }

        if sockets.values().any(Option::is_none) {
            self.failing.insert(port);
        } else {
            self.failing.remove(&port);
        }
        if !sockets.is_empty() {
            self.sockets.insert(port, sockets);
        }
    }

    fn listen(&mut self, binding: Binding, port: u16) -> io::Result<JoinHandle<()>> {
        if self.open >= self.budget {
            let why = "the limit on open files leaves no room for it; raise RLIMIT_NOFILE";
            return Err(io::Error::other(why));
        }
        let listener = TcpListener::from_std(match binding {
            Binding::Address(address) => http::bind_freely((address, port).into())?,
            Binding::Everywhere => http::bind((Ipv4Addr::UNSPECIFIED, port).into())?,
        })?;
        self.open += 1;
        let observer = self.observer.clone();
        let answer = move |request: Request| std::future::ready(answer(&observer, request.local));
        Ok(tokio::spawn(self.pool.clone().serve(listener, answer)))
    }
}

fn answer(observer: &Observer, address: SocketAddr) -> Response {
    let owner = {
        let wanted = lock(&observer.health_checks.wanted);
        let owner = wanted
            .owner(address.port())
            .filter(|_| wanted.answers_on(address));
        owner.map(|(service, check)| (service.clone(), *check))
    };
    let Some((service, check)) = owner else {
        return http::not_found();
    };
    let endpoints = check.local_endpoints[Family::of(address.ip())].unwrap_or(0);
    let live = lock(&observer.health).is_live(Instant::now());
    let body = json!({
        "service": {"namespace": service.namespace, "name": service.name},
        "localEndpoints": endpoints,
        "serviceProxyHealthy": live,
    });
    let mut response = http::json(live && endpoints > 0, &body);
    let headers = response.headers_mut();
    headers.insert("x-load-balancing-endpoint-weight", endpoints.into());
    response
}
