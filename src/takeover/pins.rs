//! Reads which backend kube-proxy has pinned each client to, under `ClientIP` affinity.
//!
//! Its IPVS mode has templates. The other two keep one list of recent clients for each endpoint. A Service port's chain
//! sends a client in such a list to the endpoint's chain, which holds the DNAT.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;
use foldhash::HashMap;
use nix::time::{ClockId, clock_getres};
use nix::unistd::{SysconfVar, sysconf};

use super::rules::{OWN_TABLE, frontend_of_key, table};
use crate::model::{Backend, Family, FrontendKey, Span};
use crate::netlink::Socket;
use crate::netlink::firewall::{self, Action, ForeignRule, Iptables};
use crate::netlink::nft::Nftables;

/// The lists of iptables' `recent` match, one file to each.
const RECENT_LISTS: &str = "/proc/thread-self/net/xt_recent";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ForeignPin {
    pub client: IpAddr,
    pub backend: Backend,
    /// Any one frontend of the Service port, if kube-proxy's rules name one.
    pub port: Option<FrontendKey>,
    pub age: PinAge,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PinAge {
    /// How long ago the client last connected.
    Idle(Duration),
    /// How long the pin has yet to last.
    Left(Duration),
}

/// The freshest come first, since a client can be in two of a port's lists.
pub fn kube_proxy_pins() -> anyhow::Result<Vec<ForeignPin>> {
    let mut socket = Socket::open()?;
    let mut pins = Vec::new();
    for family in Family::ALL {
        let found = of_nftables_mode(&mut socket, family);
        pins.extend(found.with_context(|| format!("cannot read kube-proxy's {family} table"))?);
    }
    // The `nat` tables can be huge, so they are read only if kube-proxy keeps such a list.
    let mut lists = fs::read_dir(RECENT_LISTS).into_iter().flatten().flatten();
    if lists.any(|list| list.file_name().to_string_lossy().starts_with("KUBE-SEP-")) {
        for iptables in Iptables::all() {
            let found = of_iptables_mode(&mut socket, iptables);
            pins.extend(found.with_context(|| format!("cannot read the rules of {iptables}"))?);
        }
    }
    let templates = super::ipvs::templates().context("cannot read the templates of IPVS")?;
    pins.extend(
        templates
            .into_iter()
            .map(|(frontend, template)| ForeignPin {
                client: template.client,
                backend: template.real_server.into(),
                port: Some(frontend),
                age: PinAge::Left(template.left),
            }),
    );
    pins.sort_by_key(|pin| pin.age);
    Ok(pins)
}

fn of_nftables_mode(socket: &mut Socket, family: Family) -> io::Result<Vec<ForeignPin>> {
    let mut nftables = Nftables::open()?;
    let table = table(family, OWN_TABLE);
    if !(nftables.sets(table)?.iter()).any(|set| set.starts_with("affinity-")) {
        return Ok(Vec::new());
    }
    let entrances = nftables.elements(table, "service-ips")?.into_iter();
    let entrances =
        entrances.filter_map(|it| Some((it.target?, frontend_of_key(family, &it.key)?)));
    let rules = firewall::nft::rules(socket, family, OWN_TABLE, None)?;
    follow(&rules, entrances, |set| {
        firewall::nft::recent_addresses(socket, family, OWN_TABLE, set)
    })
}

fn of_iptables_mode(socket: &mut Socket, iptables: Iptables) -> io::Result<Vec<ForeignPin>> {
    let rules = iptables.rules(socket, "nat", None)?;
    let entrance = |rule: &ForeignRule| {
        let Action::Jump(chain) = &rule.action else {
            return None;
        };
        let frontend = FrontendKey {
            address: rule.destination?,
            protocol: rule.protocol?,
            port: rule.destination_port?,
            span: Span::Declared,
        };
        Some((chain.clone(), frontend))
    };
    let clock = KernelClock::read()?;
    follow(&rules, rules.iter().filter_map(entrance), |list| {
        let listing = match fs::read_to_string(format!("{RECENT_LISTS}/{list}")) {
            // A kube-proxy that still runs has just dropped the endpoint.
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            listing => listing?,
        };
        let clients = listing.lines().filter_map(recent_client);
        Ok(clients
            .map(|(client, seen)| (client, clock.since(seen)))
            .collect())
    })
}

/// Reads `src=192.0.2.7 ttl: 64 last_seen: 4295000000 …`, for the address and the time.
fn recent_client(line: &str) -> Option<(IpAddr, u64)> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [source, _, _, "last_seen:", seen, ..] => Some((
            source.strip_prefix("src=")?.parse().ok()?,
            seen.parse().ok()?,
        )),
        _ => None,
    }
}

/// `recent` gives times in jiffies, the kernel's count of timer ticks.
struct KernelClock {
    /// The coarse clocks advance once per jiffy, so this is their resolution.
    jiffy: Duration,
    now: u64,
}

impl KernelClock {
    fn read() -> io::Result<Self> {
        let jiffy = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
        let ticks_per_second = sysconf(SysconfVar::CLK_TCK)?.unwrap_or(100) as u128;
        // `times` returns the count of jiffies, scaled to the ticks that user space is told of.
        // SAFETY: Linux allows a null pointer here, and then writes nothing.
        let ticks = unsafe { libc::times(std::ptr::null_mut()) } as u128;
        let nanoseconds = ticks * 1_000_000_000 / ticks_per_second;
        Ok(Self {
            jiffy,
            now: (nanoseconds / jiffy.as_nanos().max(1)) as u64,
        })
    }

    fn since(&self, jiffies: u64) -> Duration {
        let elapsed = u32::try_from(self.now.saturating_sub(jiffies));
        self.jiffy * elapsed.unwrap_or(u32::MAX)
    }
}

/// `entrances` gives the chain that each frontend leads to, and `clients` reads one list.
fn follow(
    rules: &[ForeignRule],
    entrances: impl Iterator<Item = (String, FrontendKey)>,
    mut clients: impl FnMut(&str) -> io::Result<Vec<(IpAddr, Duration)>>,
) -> io::Result<Vec<ForeignPin>> {
    let ports: HashMap<String, FrontendKey> = entrances
        .filter_map(|(chain, frontend)| Some((port_name(&chain)?.into(), frontend)))
        .collect();
    let mut endpoints: HashMap<&str, SocketAddr> = (rules.iter())
        .filter_map(|rule| match rule.action {
            Action::Dnat(endpoint) => Some((rule.chain.as_str(), endpoint)),
            _ => None,
        })
        .collect();
    let mut pins = Vec::new();
    for rule in rules {
        // A port's chains for the two traffic policies can both lead to an endpoint. Taking it
        // out of the map has its list read once.
        if let (Some(list), Action::Jump(chain)) = (&rule.list, &rule.action)
            && let Some(port) = port_name(&rule.chain)
            && let Some(endpoint) = endpoints.remove(chain.as_str())
        {
            let pin = |(client, idle)| ForeignPin {
                client,
                backend: Backend {
                    address: endpoint.ip(),
                    port: endpoint.port(),
                },
                port: ports.get(port).copied(),
                age: PinAge::Idle(idle),
            };
            pins.extend(clients(list)?.into_iter().map(pin));
        }
    }
    Ok(pins)
}

/// All chains of one Service port have the same name after their prefix.
fn port_name(chain: &str) -> Option<&str> {
    const PREFIXES: [&str; 6] = [
        "KUBE-SVC-",
        "KUBE-SVL-",
        "KUBE-EXT-",
        "service-",
        "local-",
        "external-",
    ];
    PREFIXES
        .iter()
        .find_map(|prefix| chain.strip_prefix(prefix))
}
