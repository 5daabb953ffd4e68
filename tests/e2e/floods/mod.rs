//! Floods, and the three defences: SYN cookies, turning clients away, and limits for each source.

mod cookies;
mod crowding;
mod limits;
mod meters;
mod reports;
mod syn_floods;

use std::net::SocketAddr;
use std::time::Duration;

use crate::rig::probe::Connection;
use crate::rig::*;
use crate::source_ranges::Site;

pub const COOKIES: &str = "kube-sluice/syn-cookies";
pub const RATE_LIMIT: &str = "kube-sluice/source-rate-limit";
pub const CONNECTION_LIMIT: &str = "kube-sluice/source-connection-limit";
const LOGGED: &str = "--denial-log-rate=5";
const WITHOUT_BPF: &str = "--early-drop=nftables";

/// Open to the world. Nothing is masqueraded, so no shortage of ports holds a flood back.
fn public(name: &str, number: u32) -> Service {
    Service::new(name, number).load_balancer().external_local()
}

/// Client `number`, which in IPv6 has a /64 of its own.
fn source(family: Family, number: u8) -> String {
    family.pick(
        format!("192.0.2.{number}"),
        format!("2001:db8:0:{number:x}::1"),
    )
}

fn dial(lab: &Lab, number: u8, target: SocketAddr) -> Probe {
    let family = Family::of(target.ip());
    lab.client(source(family, number)).tcp(target)
}

/// The kernel makes a whole TCP handshake inside `connect`, so a short silence is a drop.
fn try_to_connect(probe: &Probe) -> Option<Connection> {
    let hasty = probe.clone().patience(Duration::from_millis(10));
    hasty
        .open()
        .ok()
        .map(|it| it.with_patience(Duration::from_secs(5)))
}

/// One Service's `sluice_NAME`, summed over the labels that are not named.
fn metric(site: &Site, name: &str, labels: &str) -> f64 {
    let selector = format!("sluice_{name}{{service=\"web\"{labels}}}");
    site.daemon.metric(&selector).unwrap_or(0.0)
}

fn defence_is_on(site: &Site, defence: &str) -> bool {
    metric(site, "service_flooded", &format!(",defence=\"{defence}\"")) == 1.0
}

#[track_caller]
fn assert_still_open(connections: &[Connection]) {
    for connection in connections {
        assert!(
            connection.ask().pod().is_some(),
            "{:?}",
            connection.socket()
        );
    }
}
