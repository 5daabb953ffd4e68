//! Services through a real API server. Each scenario is written once, and runs against both
//! kube-sluice and kube-proxy; `Stage::pick` marks every intended difference.

/// Pairs each scenario with its name.
macro_rules! scenarios {
    ($($scenario:ident),+ $(,)?) => {
        pub const SCENARIOS: &[super::Scenario] = &[$((stringify!($scenario), $scenario)),+];
    };
}

mod conflicts;
mod endpoints;
mod frontends;
mod policies;
mod ranges;
mod sctp;
mod settings;

use std::sync::atomic::{AtomicU32, Ordering};

use crate::rig::daemon::Launch;
use crate::rig::*;

type Scenario = (&'static str, fn(&Stage));

/// Two nodes, of which node-1 runs the proxy under test.
pub struct Stage {
    api: ApiServer,
    lab: Lab,
    proxy: Proxy,
    services: AtomicU32,
}

#[derive(Clone, Copy, PartialEq)]
enum Proxy {
    Sluice,
    KubeProxy,
}

impl Stage {
    fn new(proxy: Proxy) -> Self {
        let lab = Lab::two_nodes();
        Self {
            api: ApiServer::start(&lab),
            lab,
            proxy,
            services: AtomicU32::new(1),
        }
    }

    fn launch(&self) -> Launch {
        let node = self.lab.node();
        self.pick(
            node.sluice(&self.api),
            node.kube_proxy(&self.api, "nftables"),
        )
    }

    fn start(&self, flags: &[&str]) -> Daemon {
        let node = self.lab.node();
        let daemon = self.launch().args(flags.iter().copied()).start();
        if self.proxy == Proxy::KubeProxy {
            // Now and then it starts without its Node's zone, and only a change makes it look again.
            let mut moved = node.object();
            moved["metadata"]["labels"]["topology.kubernetes.io/zone"] = "elsewhere".into();
            self.api.apply_all([moved, node.object()]);
        }
        self.settle();
        daemon
    }

    /// What kube-sluice does, or what kube-proxy does.
    fn pick<T>(&self, sluice: T, kube_proxy: T) -> T {
        match self.proxy {
            Proxy::Sluice => sluice,
            Proxy::KubeProxy => kube_proxy,
        }
    }

    /// A Service whose name and addresses no other scenario uses.
    fn service(&self) -> Service {
        let number = self.services.fetch_add(1, Ordering::Relaxed);
        Service::new(&format!("s{number}"), number)
    }

    /// A Service with every kind of frontend.
    fn exposed_service(&self) -> Service {
        self.service().load_balancer().with_external_ips()
    }

    fn endpoint(&self, pod: &str) -> Endpoint {
        self.lab.pod(pod).into()
    }

    /// Writes a Service with these ready pods, and waits until it is in force.
    fn serve(&self, service: &Service, pods: &[&str]) {
        self.serve_endpoints(service, pods.iter().map(|pod| self.endpoint(pod)));
    }

    fn serve_endpoints(&self, service: &Service, endpoints: impl IntoIterator<Item = Endpoint>) {
        self.api.apply_all(service.slices(endpoints));
        self.api.apply(service);
        self.settle();
    }

    fn settle(&self) {
        self.lab.settle(&self.api);
    }

    /// The frontends that `externalTrafficPolicy` governs.
    fn external_frontends(&self, service: &Service, family: Family) -> [std::net::SocketAddr; 3] {
        let node_port = self.lab.node().port(family, service.node_port());
        [service.lb(family), service.external_ip(family), node_port]
    }

    /// Runs scenarios side by side, and names those that fail.
    fn run(&self, scenarios: &[Scenario]) {
        let failed: Vec<_> = std::thread::scope(|scope| {
            let spawn = |&(name, scenario): &Scenario| {
                let thread = std::thread::Builder::new().name(name.to_owned());
                (
                    name,
                    thread.spawn_scoped(scope, move || scenario(self)).unwrap(),
                )
            };
            let threads: Vec<_> = scenarios.iter().map(spawn).collect();
            let failures = threads
                .into_iter()
                .filter_map(|(name, t)| t.join().err().map(|_| name));
            failures.collect()
        });
        assert!(failed.is_empty(), "failed scenarios: {failed:#?}");
    }
}

/// Enough connections to reach each of four equal endpoints, but for one time in a billion.
const ENOUGH: usize = 80;

/// Runs a check in both families, on TCP and on UDP.
fn each_way(check: impl Fn(Family, Protocol) + Sync) {
    let name = std::thread::current().name().unwrap().to_owned();
    std::thread::scope(|scope| {
        for family in Family::BOTH {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let thread =
                    std::thread::Builder::new().name(format!("{name} {family:?} {protocol:?}"));
                let check = &check;
                thread
                    .spawn_scoped(scope, move || check(family, protocol))
                    .unwrap();
            }
        }
    });
}

fn run_all_scenarios(proxy: Proxy) {
    let stage = Stage::new(proxy);
    let daemon = stage.start(&[]);
    let groups = [
        frontends::SCENARIOS,
        endpoints::SCENARIOS,
        policies::SCENARIOS,
        ranges::SCENARIOS,
    ];
    stage.run(&groups.concat());
    drop(daemon);
    // Each of these starts the proxy its own way.
    for &scenario in settings::SCENARIOS {
        stage.run(&[scenario]);
    }
}

#[test]
fn kube_sluice_passes_every_scenario() {
    run_all_scenarios(Proxy::Sluice);
}

#[test]
fn kube_proxy_passes_every_scenario() {
    run_all_scenarios(Proxy::KubeProxy);
}
