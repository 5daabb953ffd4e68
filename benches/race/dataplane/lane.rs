//! The traffic that one node is sent, and the Services that it goes to.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};

use serde_json::{Value, json};

use super::frames::{BATCH, Wire};
use super::transfer::Transfer;
use crate::packets::tcp_socket;
use crate::rig::firewall::object;
use crate::rig::lab::POD_PORT;
use crate::rig::{Lab, Protocol, Service, V4, policy};
use crate::workload::{ADMITTED, PODS};

pub const RANGES: u32 = 1000;
pub const FEED_ENTRIES: u32 = 40_000;
/// The Services' port for bulk transfers, and the pod's.
const BULK_PORT: u16 = 81;
pub const FLOWS: u16 = 16;
pub const MANY_FLOWS: u16 = 20_000;
/// The guarded Service admits this /8, and a policy's feed denies hosts all over it.
const FEED_NETWORK: Ipv4Addr = Ipv4Addr::new(30, 0, 0, 0);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    /// Open UDP flows, straight to a pod.
    NoService,
    OpenService,
    GuardedService,
    /// To the open Service, with other flows in each batch.
    ManyFlows,
    /// From one batch of sources, again and again.
    DeniedSyn,
    DeniedUdp,
    /// Denied SYNs, with other sources in each batch.
    ScatteredSyn,
}

impl Traffic {
    pub fn is_denied(self) -> bool {
        matches!(self, Self::DeniedSyn | Self::DeniedUdp | Self::ScatteredSyn)
    }
}

/// Two Services beyond those of any workload.
pub struct Targets {
    pub open: Service,
    pub guarded: Service,
}

impl Targets {
    pub fn new() -> Self {
        let service = |name, number| {
            let ports = [
                (Protocol::Tcp, 80),
                (Protocol::Udp, 80),
                (Protocol::Tcp, BULK_PORT),
            ];
            Service::new(name, number).only(V4).ports(&ports)
        };
        let hosts = (2..RANGES).map(|index| format!("{}/32", listed_host(index)));
        let ranges = hosts.chain([format!("{}/32", ADMITTED[0]), format!("{FEED_NETWORK}/8")]);
        Self {
            open: service("open", 100_001),
            guarded: service("guarded", 100_002).load_balancer().ranges(ranges),
        }
    }

    pub fn addresses(&self) -> [IpAddr; 2] {
        [self.open.cluster_ip(V4).ip(), self.guarded.lb(V4).ip()]
    }

    pub fn objects(&self, lab: &Lab) -> Vec<Value> {
        let with_slice = |service: &Service| {
            let mut slice = service.slice(V4, [lab.pod(PODS[0])]).0;
            slice["ports"][2]["port"] = BULK_PORT.into();
            [slice, service.json()]
        };
        [&self.open, &self.guarded].map(with_slice).concat()
    }
}

/// A list of [`FEED_ENTRIES`] hosts, and a policy that denies it at every load balancer.
pub fn feed_and_policy() -> [Value; 2] {
    let ranges = Vec::from_iter((0..FEED_ENTRIES).map(feed_host));
    [
        object("SourceRangeList", "feed", json!({"ranges": ranges})),
        policy("feed", json!({"deny": ["feed"]})),
    ]
}

fn listed_host(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits((25 << 24) + index * 4)
}

fn feed_host(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(FEED_NETWORK.to_bits() + 1 + index * 400)
}

/// Sources that lie all over the gaps in the guarded Service's own list.
pub fn unlisted_source(seed: u32) -> Ipv4Addr {
    let place_in_gap = 1 + seed / RANGES % 3;
    Ipv4Addr::from_bits(listed_host(seed * 7919 % RANGES).to_bits() + place_in_gap)
}

/// Sources that the Service's own list admits, so that both it and the feed are searched.
pub fn feed_source(seed: u32) -> Ipv4Addr {
    feed_host(seed * 7919 % FEED_ENTRIES)
}

pub struct Lane<'a> {
    lab: &'a Lab,
    targets: &'a Targets,
    wire: Wire<'a>,
    denied_source: fn(u32) -> Ipv4Addr,
    batches: VecDeque<Vec<Vec<u8>>>,
}

impl<'a> Lane<'a> {
    pub fn new(lab: &'a Lab, targets: &'a Targets, denied_source: fn(u32) -> Ipv4Addr) -> Self {
        Self {
            lab,
            targets,
            wire: Wire::new(lab),
            denied_source,
            batches: VecDeque::new(),
        }
    }

    /// Makes the frames to send. A flow is opened first, by a real exchange with the pod.
    pub fn prepare(&mut self, traffic: Traffic) {
        let target = match traffic {
            Traffic::NoService => SocketAddr::new(self.lab.pod(PODS[0]).ip(V4), POD_PORT),
            Traffic::OpenService | Traffic::ManyFlows => self.targets.open.cluster_ip(V4),
            _ => self.targets.guarded.lb(V4),
        };
        // Conntrack would renumber a flow whose reply looked like another's.
        let first_port = 20_000 + 100 * traffic as u16;
        let flows = match traffic {
            Traffic::ManyFlows => MANY_FLOWS,
            _ => FLOWS,
        };
        for port in (first_port..first_port + flows).filter(|_| !traffic.is_denied()) {
            let probe = self.lab.client(ADMITTED[0]).udp(target).source_port(port);
            probe.wait_for_answer();
        }
        let frame = |index: u16| {
            let denied = SocketAddrV4::new((self.denied_source)(index.into()), 1024 + index);
            let admitted = SocketAddrV4::new(ADMITTED[0], first_port + index % flows);
            match traffic {
                Traffic::DeniedSyn | Traffic::ScatteredSyn => {
                    self.wire.frame(Protocol::Tcp, denied, target)
                }
                Traffic::DeniedUdp => self.wire.frame(Protocol::Udp, denied, target),
                _ => self.wire.frame(Protocol::Udp, admitted, target),
            }
        };
        let batches = match traffic {
            Traffic::ScatteredSyn => FEED_ENTRIES as usize / BATCH,
            Traffic::ManyFlows => usize::from(MANY_FLOWS).div_ceil(BATCH),
            _ => 1,
        };
        let batch =
            |number| Vec::from_iter((0..BATCH).map(|it| frame((number * BATCH + it) as u16)));
        self.batches = (0..batches).map(batch).collect();
    }

    /// The seconds that each packet takes.
    pub fn send_batch(&mut self) -> f64 {
        self.batches.rotate_left(1);
        self.wire.send(&self.batches[0])
    }

    /// So that neither a loss nor a leak can pass for speed.
    pub fn assert_arrivals(&self, batches: usize) {
        assert_eq!(self.wire.take_arrivals(), batches * BATCH);
    }

    pub fn forget_arrivals(&self) {
        self.wire.take_arrivals();
    }

    /// Shows that the far end would count a denied packet if one came through.
    pub fn assert_admitted_packets_arrive(&self) {
        let (source, target) = (
            SocketAddrV4::new(ADMITTED[0], 999),
            self.targets.guarded.lb(V4),
        );
        let frames = [Protocol::Tcp, Protocol::Udp].map(|it| self.wire.frame(it, source, target));
        self.wire.send(&frames);
        assert_eq!(self.wire.take_arrivals(), frames.len());
    }

    pub fn conntrack_entries(&self) -> f64 {
        self.lab.node().netns.conntrack_entries().into()
    }

    /// A connection from outside through the guarded Service, in segments of the wire's size.
    pub fn open_transfer(&self) -> Transfer {
        self.lab.outside.ip("link set eth0 gso_max_segs 1");
        let pod = &self.lab.pod(PODS[0]).netns;
        let listener = pod.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, BULK_PORT)));
        let socket = self.lab.outside.run(|| tcp_socket(Some(ADMITTED[0])));
        let target = SocketAddr::new(self.targets.guarded.lb(V4).ip(), BULK_PORT);
        Transfer::open(socket, target, &listener.unwrap())
    }
}
