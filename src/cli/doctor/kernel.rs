//! What the kernel can do, asked in transactions that it validates and then discards.

use std::io;
use std::net::IpAddr;

use super::Finding;
use crate::dataplane::early::{self, EarlySettings, HardwareOffload, can_offload};
use crate::host::{Host, KernelRelease, Link};
use crate::netlink::conntrack::Conntrack;
use crate::netlink::nft::Nftables;
use crate::observe::EarlyDropKind;

const OLDEST: [u32; 2] = [5, 13];

pub fn version() -> Finding {
    judge_release(&KernelRelease::current())
}

fn judge_release(release: &KernelRelease) -> Finding {
    if release.is_at_least(OLDEST) {
        return Finding::ok(release.to_string());
    }
    let [major, minor] = OLDEST;
    Finding::failed(
        format!("{release} is too old"),
        format!("upgrade to {major}.{minor} or later"),
    )
}

pub fn capability() -> Finding {
    match Nftables::open().and_then(|mut it| it.generation()) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Finding::failed(
            "CAP_NET_ADMIN is missing",
            "run as root, or add NET_ADMIN to the container's capabilities",
        ),
        _ => Finding::ok("CAP_NET_ADMIN"),
    }
}

pub fn nftables(ipv6: bool) -> Finding {
    let missing = match crate::dataplane::probe(ipv6) {
        Ok(missing) => Vec::from_iter(missing.iter()),
        Err(error) => {
            return Finding::failed("the kernel refuses the daemon's rules", error.to_string());
        }
    };
    if missing.is_empty() {
        return Finding::ok("the kernel accepts every kind of rule that the daemon writes");
    }
    let message = Vec::from_iter(missing.iter().map(|it| it.describe_absence())).join("; ");
    match missing.iter().any(|it| it.is_missed()) {
        true => Finding::warning(
            message,
            "install the kernel's other modules, or use a kernel that has these",
        ),
        false => Finding::ok(message),
    }
}

pub fn syn_cookies(ipv6: bool) -> Finding {
    match crate::dataplane::probe(ipv6).map(crate::dataplane::why_no_cookies) {
        Err(_) => Finding::skipped("the kernel refuses the daemon's rules"),
        Ok(None) => Finding::ok("a SYN flood can be answered with cookies"),
        Ok(Some(why)) => Finding::warning(
            format!("this node cannot answer with SYN cookies, because {why}"),
            "change that; until then a flooded Service turns its honest clients away too",
        ),
    }
}

/// Either way a restriction fails closed, so no outcome is a warning.
pub fn ownership(wanted: bool) -> Finding {
    let exposed = "other programs can change or flush the daemon's table until it is repaired";
    Finding::ok(match (wanted, crate::dataplane::supports_ownership()) {
        (true, true) => {
            "the daemon owns its table while it runs, so no other program can change it".into()
        }
        (true, false) => format!("owning a table takes Linux 6.9, so {exposed}"),
        (false, _) => format!("--table-ownership is off, so {exposed}"),
    })
}

pub fn conntrack() -> Finding {
    match Conntrack::open() {
        Ok(_) => Finding::ok("stale flows can be removed over netlink"),
        Err(error) => Finding::failed(
            format!("conntrack does not answer over netlink: {error}"),
            "modprobe nf_conntrack_netlink",
        ),
    }
}

pub fn early_drop(settings: &EarlySettings, host: &Host, node_addresses: &[IpAddr]) -> Finding {
    let forecast = early::forecast(settings, host, node_addresses);
    if forecast.links.is_empty() {
        return Finding::skipped("no interface is selected; ranges are enforced before DNAT");
    }
    let named = (forecast.links.iter())
        .map(|(link, kind)| format!("{}: {}", link.name.escape_debug(), kind.name()));
    let mut message = Vec::from_iter(named).join(", ");
    let is_in_nftables = |(_, kind): &(_, EarlyDropKind)| *kind == EarlyDropKind::Nftables;
    match forecast.syns_only {
        _ if settings.stateless => {}
        Some(reason) => message += &format!("; only SYNs are dropped on arrival: {reason}"),
        None if forecast.links.iter().any(is_in_nftables) => {
            message += "; nftables drops only SYNs on arrival";
        }
        None => {}
    }
    match forecast.failure {
        Some(reason) => Finding::warning(message, reason),
        None => Finding::ok(message),
    }
}

/// Only a commit reaches the card, so this tells no more than whether its driver would be asked.
pub fn offload(links: &[&Link], wanted: HardwareOffload) -> Finding {
    let Some(all) = names(links, |_| true) else {
        return Finding::skipped("no interface is selected");
    };
    let offloads = |link: &Link| Nftables::open().is_ok_and(|mut it| can_offload(&mut it, link));
    let Some(lacking) = names(links, |link| !offloads(link)) else {
        return Finding::ok(format!(
            "{all}: the driver takes rules; the card may yet refuse"
        ));
    };
    let message = format!("{lacking}: the driver has no offload, so ranges run in software");
    let remedy = "use a card with hw-tc-offload, or pass --hardware-offload=off";
    match wanted {
        HardwareOffload::Off | HardwareOffload::Emulate => Finding::ok(message),
        HardwareOffload::Auto => Finding::warning(message, remedy),
        HardwareOffload::Require => Finding::failed(message, remedy),
    }
}

/// Those that pass the test, if any do.
fn names(links: &[&Link], test: impl Fn(&Link) -> bool) -> Option<String> {
    let passing = links.iter().filter(|link| test(link));
    let names: Vec<_> = passing
        .map(|it| it.name.escape_debug().to_string())
        .collect();
    (!names.is_empty()).then(|| names.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_as_numbers() {
        let fails = |release: &str| judge_release(&KernelRelease(release.into())).is_failure();
        for old in ["4.19.0-27-amd64", "5.4.0", "5.12.19", ""] {
            assert!(fails(old), "{old}");
        }
        for recent in ["5.13", "5.14.0-427.el9.x86_64", "6.1-rc2", "10.0.0"] {
            assert!(!fails(recent), "{recent}");
        }
    }
}
