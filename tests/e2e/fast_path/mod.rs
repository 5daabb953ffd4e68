//! `--fast-path`. A counter in the forward chain tells which way packets have gone.

mod forwarding;
mod obstacles;
mod restarts;
mod verdicts;

use std::cell::Cell;
use std::time::Duration;

use crate::rig::probe::Connection;
use crate::rig::*;

/// Enough that the few packets which must go slowly cannot hide the rest.
const ROUND_TRIPS: u64 = 40;

struct Site {
    daemon: Daemon,
    files: Manifests,
    lab: Lab,
    /// A load balancer whose backend is the pod `a`.
    web: Service,
    slow_packets: Cell<u64>,
}

impl Site {
    fn start(lab: Lab, flags: &[&str]) -> Self {
        let (files, web) = (Manifests::new(), Service::new("web", 1).load_balancer());
        files.apply(lab.node().object());
        files.apply_all(web.with_slices([lab.pod("a")]));
        lab.node().netns.nft(
            "table inet firewall {
                counter forwarded {}
                chain forward {
                    type filter hook forward priority 0
                    counter name forwarded
                }
            }",
        );
        let launch = lab.node().sluice(&files).arg("--fast-path=true");
        Self {
            daemon: launch.args(flags.iter().copied()).start(),
            files,
            lab,
            web,
            slow_packets: Cell::default(),
        }
    }

    fn node(&self) -> &Netns {
        &self.lab.node().netns
    }

    /// How many packets have gone the slow way since the last call.
    fn take_slow_packets(&self) -> u64 {
        let total = (self.node()).nft_packets("list counter inet firewall forwarded");
        total - self.slow_packets.replace(total)
    }

    fn slow_packets_of(&self, connections: &[Connection]) -> u64 {
        self.take_slow_packets();
        for connection in connections {
            for _ in 0..ROUND_TRIPS {
                assert!(connection.ask().pod().is_some(), "{}", describe(connection));
            }
        }
        self.take_slow_packets()
    }

    /// Both directions of every one of them.
    #[track_caller]
    fn wait_until_fast(&self, connections: &[Connection]) {
        eventually("the flows to take the fast path", || {
            self.slow_packets_of(connections) < ROUND_TRIPS / 4
        });
    }

    #[track_caller]
    fn wait_until_slow(&self, connections: &[Connection]) {
        eventually("the flows to take the slow path", || {
            self.slow_packets_of(connections) >= 2 * ROUND_TRIPS * connections.len() as u64
        });
    }

    /// TCP and UDP to the load balancer in each family, from this host of the documentation range.
    fn connect_from(&self, host: u8) -> [Connection; 4] {
        let kinds = [V4, V6].map(|it| [(it, Protocol::Tcp), (it, Protocol::Udp)]);
        std::array::from_fn(|index| {
            let (family, protocol) = kinds.as_flattened()[index];
            let client = self.lab.client(family.documentation_ip(host));
            client.probe(protocol, self.web.lb(family)).connect()
        })
    }

    /// The line of `conntrack -L` for a connection's entry.
    fn entry_of(&self, connection: &Connection) -> String {
        let client = connection.socket().local_addr().unwrap();
        let client = client.as_socket().unwrap();
        let family = Family::of(client.ip()).pick("ipv4", "ipv6");
        let listing = self.node().exec("conntrack", &["-L", "-f", family], "");
        let port = format!("sport={} dport=80 ", client.port());
        let line = listing.lines().find(|it| it.contains(&port));
        line.unwrap_or_default().to_owned()
    }
}

fn describe(connection: &Connection) -> String {
    let socket = connection.socket();
    let [from, to] = [socket.local_addr(), socket.peer_addr()].map(|it| it.ok()?.as_socket());
    format!("{:?} from {from:?} to {to:?}", socket.r#type())
}

fn hasty<const N: usize>(connections: [Connection; N]) -> [Connection; N] {
    connections.map(|it| it.with_patience(Duration::from_millis(50)))
}
