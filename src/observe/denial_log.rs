//! Logs who is denied, audited, limited or turned away. The kernel samples each Service's packets,
//! and this limits the sum of them.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context;
use foldhash::HashMap;
use tracing::field::display;

use super::flows::Sighting;
use super::throttle::{Admission, Throttle};
use super::{Observer, lock};
use crate::model::{FrontendKey, LimitKind, ObjectId, Ranges};
use crate::netlink::log::PacketLog;
use crate::table::{AUDITED_LOG_GROUP, Counter, DENIED_LOG_GROUP, LIMITED_LOG_GROUP};

// These limits are for one Service, and the node gets twice as many lines.

/// For sources that were named before, unless `--denial-log-rate` is higher.
const LINES_PER_SECOND: u32 = 50;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Each has a group and a throttle of its own, so that no kind of packet drowns another.
#[derive(Clone, Copy)]
enum Channel {
    Denied,
    Audited,
    Limited,
}

impl Channel {
    const ALL: [Self; 3] = [Self::Denied, Self::Audited, Self::Limited];

    fn name(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Audited => "audited",
            Self::Limited => "limited",
        }
    }

    fn group(self) -> u16 {
        match self {
            Self::Denied => DENIED_LOG_GROUP,
            Self::Audited => AUDITED_LOG_GROUP,
            Self::Limited => LIMITED_LOG_GROUP,
        }
    }

    fn new_sources_per_second(self) -> u32 {
        match self {
            // Anyone on the internet can be refused, so naming them all is worth little.
            Self::Denied | Self::Limited => 100,
            // An audited source is a client that enforcement would cut off, so each one matters.
            Self::Audited => 1000,
        }
    }

    /// What became of a packet that its rule logged with this prefix, and by which limit.
    fn fate(self, prefix: &str) -> (&'static str, Option<&'static str>) {
        match Counter::ALL.into_iter().find(|it| it.name() == prefix) {
            Some(Counter::RateLimited) => ("limited", Some(LimitKind::Rate.name())),
            Some(Counter::ConnectionLimited) => ("limited", Some(LimitKind::Connections.name())),
            Some(Counter::LimitAudited) => ("over an audited limit", None),
            Some(Counter::TurnedAway) => ("turned away", None),
            _ => (self.name(), None),
        }
    }
}

pub(super) struct DenialLog {
    enabled: bool,
    /// The Service behind each frontend that may refuse a packet.
    owners: Mutex<HashMap<FrontendKey, Arc<ObjectId>>>,
    node_port_addresses: Mutex<Ranges>,
    throttles: [Mutex<Throttle>; Channel::ALL.len()],
}

impl DenialLog {
    pub fn new(rate: u32) -> Self {
        let throttle = |new| Throttle::new(new, rate.max(LINES_PER_SECOND), Instant::now()).into();
        Self {
            enabled: rate > 0,
            owners: Mutex::default(),
            node_port_addresses: Mutex::new(Ranges::nobody()),
            throttles: Channel::ALL
                .map(Channel::new_sources_per_second)
                .map(throttle),
        }
    }

    pub fn set_owners(&self, changes: &[(FrontendKey, Option<Arc<ObjectId>>)]) {
        let mut owners = lock(&self.owners);
        for (frontend, owner) in changes {
            match owner {
                Some(owner) => owners.insert(*frontend, owner.clone()),
                None => owners.remove(frontend),
            };
        }
    }

    pub fn set_node_port_addresses(&self, addresses: Ranges) {
        *lock(&self.node_port_addresses) = addresses;
    }

    pub fn denied_early(&self, source: IpAddr, frontend: FrontendKey) {
        if self.enabled {
            self.write((Channel::Denied, ""), source, Some(frontend));
        }
    }

    pub fn owner(&self, dialled: FrontendKey) -> Option<Arc<ObjectId>> {
        let owners = lock(&self.owners);
        dialled.resolve(&lock(&self.node_port_addresses), |key| {
            owners.get(&key).cloned()
        })
    }

    fn write(
        &self,
        (channel, prefix): (Channel, &str),
        source: IpAddr,
        frontend: Option<FrontendKey>,
    ) {
        let owner = frontend.and_then(|frontend| self.owner(frontend));
        let admission =
            lock(&self.throttles[channel as usize]).admit(&owner, source, Instant::now());
        let service = || owner.as_ref().map(ToString::to_string);
        match admission {
            Admission::Write => {
                let (frontend, (fate, limit)) = (frontend.map(display), channel.fate(prefix));
                tracing::info!(service = service(), %source, frontend, limit, "packet {fate}");
            }
            Admission::RanOut => tracing::warn!(
                service = service(),
                "too many {} packets to log in a second; leaving out the rest",
                channel.name()
            ),
            Admission::Skip => {}
        }
    }

    fn follow(&self, channel: Channel) {
        let mut log = open(channel);
        loop {
            let packets = match log.receive() {
                Ok(packets) => packets,
                // Only a flood overruns the socket, and the throttle reports that.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => continue,
                Err(error) => {
                    return tracing::error!(%error, "no more {} packets are logged", channel.name());
                }
            };
            for packet in packets {
                let prefix = packet.prefix;
                if let Some(seen) = Sighting::of_packet(packet) {
                    self.write((channel, prefix), seen.source, seen.dialled);
                }
            }
        }
    }
}

pub(super) fn start(observer: &Arc<Observer>) -> anyhow::Result<()> {
    if !observer.denial_log.enabled {
        return Ok(());
    }
    for channel in Channel::ALL {
        let observer = observer.clone();
        std::thread::Builder::new()
            .name(format!("{}-log", channel.name()))
            .spawn(move || observer.denial_log.follow(channel))
            .context("cannot start the denial log")?;
    }
    Ok(())
}

/// The group may be held by a predecessor on its way out, or by a collector such as ulogd.
fn open(channel: Channel) -> PacketLog {
    let (group, fate) = (channel.group(), channel.name());
    let mut warned = false;
    loop {
        match PacketLog::open(group, Sighting::HEAD) {
            Ok(log) => return log,
            Err(error) if !std::mem::replace(&mut warned, true) => tracing::warn!(
                %error,
                "cannot log {fate} packets for now: does another program hold NFLOG group {group}?"
            ),
            Err(_) => {}
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}
