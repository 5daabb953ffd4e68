//! Removes what kube-proxy's IPVS mode left: virtual servers, a device and ipsets.
//!
//! Other programs use IPVS too, so a virtual server counts as kube-proxy's only if one of
//! kube-proxy's ipsets names it.

use std::io;
use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::net::if_::if_nametoindex;

use crate::host::IPVS_DEVICE;
use crate::model::{Family, FrontendKey, Protocol};
use crate::netlink::firewall::ipset::{self, Member};
use crate::netlink::firewall::ipvs::{self, Template, VirtualServer};
use crate::netlink::{Header, Socket, Writer};

/// Deleting a virtual server ends its connections, so they get this long to end by themselves.
const LONGEST_DRAIN: Duration = Duration::from_hours(1);

/// The sets that name frontends by address, protocol and port. Names are given without `KUBE-`.
const FRONTEND_SETS: [&str; 4] = [
    "CLUSTER-IP",
    "EXTERNAL-IP",
    "EXTERNAL-IP-LOCAL",
    "LOAD-BALANCER",
];
const NODE_PORT_SETS: [(&str, Protocol); 3] = [
    ("NODE-PORT-TCP", Protocol::Tcp),
    ("NODE-PORT-UDP", Protocol::Udp),
    ("NODE-PORT-SCTP-HASH", Protocol::Sctp),
];
const OTHER_SETS: [&str; 10] = [
    "HEALTH-CHECK-NODE-PORT",
    "IPVS-IPS",
    "LOAD-BALANCER-FW",
    "LOAD-BALANCER-LOCAL",
    "LOAD-BALANCER-SOURCE-CIDR",
    "LOAD-BALANCER-SOURCE-IP",
    "LOOP-BACK",
    "NODE-PORT-LOCAL-SCTP-HASH",
    "NODE-PORT-LOCAL-TCP",
    "NODE-PORT-LOCAL-UDP",
];

/// kube-proxy cuts a name to the 31 bytes that an ipset allows.
fn set_name(family: Family, name: &str) -> String {
    let mut name = match family {
        Family::V4 => format!("KUBE-{name}"),
        Family::V6 => format!("KUBE-6-{name}"),
    };
    name.truncate(31);
    name
}

/// The frontends that kube-proxy's ipsets name.
#[derive(Default)]
pub(super) struct Claims {
    frontends: HashSet<Member>,
    node_ports: HashSet<(Family, Protocol, u16)>,
}

impl Claims {
    pub fn read() -> io::Result<Self> {
        let mut claims = Self::default();
        for family in Family::ALL {
            for set in FRONTEND_SETS {
                claims
                    .frontends
                    .extend(ipset::members(&set_name(family, set))?);
            }
            for (set, protocol) in NODE_PORT_SETS {
                let members = ipset::members(&set_name(family, set))?.into_iter();
                (claims.node_ports).extend(members.map(|it| (family, protocol, it.port)));
            }
        }
        Ok(claims)
    }

    pub fn cover(&self, server: &VirtualServer) -> bool {
        let frontend = Member {
            address: Some(server.address.ip()),
            protocol: Some(server.protocol),
            port: server.address.port(),
        };
        self.frontends.contains(&frontend) || self.cover_as_node_port(server)
    }

    fn cover_as_node_port(&self, server: &VirtualServer) -> bool {
        let family = Family::of(server.address.ip());
        (self.node_ports).contains(&(family, server.protocol, server.address.port()))
    }
}

/// The virtual servers that pass a test against kube-proxy's ipsets.
fn servers(test: fn(&Claims, &VirtualServer) -> bool) -> io::Result<Vec<VirtualServer>> {
    let mut servers = ipvs::virtual_servers()?;
    if !servers.is_empty() {
        let claims = Claims::read()?;
        servers.retain(|server| test(&claims, server));
    }
    Ok(servers)
}

pub fn node_port_addresses() -> io::Result<Vec<IpAddr>> {
    let servers = servers(Claims::cover_as_node_port)?;
    Ok(servers.iter().map(|it| it.address.ip()).collect())
}

/// Those of kube-proxy's virtual servers, each with its frontend.
pub fn templates() -> io::Result<Vec<(FrontendKey, Template)>> {
    let templates = if has_device() {
        ipvs::templates()?
    } else {
        Vec::new()
    };
    if templates.is_empty() {
        return Ok(Vec::new());
    }
    let claims = Claims::read()?;
    let with_frontend = |template: Template| {
        let key = FrontendKey::new(template.server.address, template.server.protocol);
        let is_node_port = claims.cover_as_node_port(&template.server);
        (
            if is_node_port {
                key.as_node_port()
            } else {
                key
            },
            template,
        )
    };
    let ours = templates.into_iter().filter(|it| claims.cover(&it.server));
    Ok(ours.map(with_frontend).collect())
}

pub fn has_device() -> bool {
    if_nametoindex(IPVS_DEVICE).is_ok()
}

#[derive(Default)]
pub struct Removal {
    draining_since: Option<Instant>,
    /// The ipsets are looked for only on a node that had the device. Asking about one would load
    /// their kernel module everywhere else.
    found_device: bool,
}

impl Removal {
    /// Returns false while a virtual server still has open connections. They need the device's
    /// addresses and kube-proxy's chains, but new connections are already ours.
    pub fn remove_servers_and_device(&mut self, now: Instant) -> io::Result<bool> {
        let Ok(device) = if_nametoindex(IPVS_DEVICE) else {
            return Ok(true);
        };
        self.found_device = true;
        let overdue = (self.draining_since).is_some_and(|since| now - since >= LONGEST_DRAIN);
        let (idle, busy): (Vec<_>, Vec<_>) = (servers(Claims::cover)?.into_iter())
            .partition(|server| server.open_connections == 0 || overdue);
        ipvs::delete(&idle)?;
        if !busy.is_empty() {
            if self.draining_since.is_none() {
                self.draining_since = Some(now);
                tracing::info!(
                    "{} connections still go through kube-proxy's IPVS virtual servers, which \
                     stay until those end, or for an hour",
                    busy.iter().map(|it| it.open_connections).sum::<u64>()
                );
            }
            return Ok(false);
        }
        self.draining_since = None;
        delete_link(device)?;
        tracing::info!("took over from kube-proxy: removed its IPVS servers and {IPVS_DEVICE}");
        Ok(true)
    }

    /// Comes after the chains are removed. A set that iptables-legacy still uses is only emptied.
    pub fn remove_sets(&mut self) -> io::Result<()> {
        /// A deleted rule lets go of its set a grace period after the commit.
        const TRIES: usize = 10;
        const PAUSE: Duration = Duration::from_millis(100);
        if !self.found_device {
            return Ok(());
        }
        let node_port_sets = NODE_PORT_SETS.map(|(name, _)| name);
        let names = [&FRONTEND_SETS[..], &node_port_sets, &OTHER_SETS].concat();
        let in_family = |family| names.iter().map(move |name| set_name(family, name));
        let mut left: Vec<_> = Family::ALL.into_iter().flat_map(in_family).collect();
        for _ in 0..TRIES {
            for set in std::mem::take(&mut left) {
                if !ipset::destroy(&set)? {
                    left.push(set);
                }
            }
            if left.is_empty() {
                break;
            }
            sleep(PAUSE);
        }
        self.found_device = false;
        Ok(())
    }
}

fn delete_link(index: u32) -> io::Result<()> {
    let header = Header {
        kind: libc::RTM_DELLINK,
        flags: libc::NLM_F_ACK as u16,
        ..Header::default()
    };
    // The header stands for the first four bytes of `ifinfomsg`. The index and the flags follow.
    let link = |it: &mut Writer| _ = it.encoded([index, 0, 0].map(u32::to_ne_bytes).as_flattened());
    Socket::open_on(NETLINK_ROUTE)?.request(header, link, |_| {})
}
