//! The cost of a packet, with every contestant running at once on a node of its own.

use std::time::{Duration, Instant};

use super::Scenario;
use crate::Options;
use crate::contestant::{Contestant, Running};
use crate::dataplane::floor::Floor;
use crate::dataplane::lane::{
    FEED_ENTRIES, Lane, RANGES, Targets, Traffic, feed_and_policy, feed_source, unlisted_source,
};
use crate::dataplane::{over_first, paired, take_turns};
use crate::figures::{Figure, Measure, Results, median};
use crate::stage::{Medium, Stage};
use crate::workload::Workload;

/// Without the kernel's BTF, BPF cannot ask conntrack.
const WITHOUT_BTF: [&str; 4] = [
    "sh",
    "-c",
    r#"mount -t tmpfs none /sys/kernel/btf && exec "$@""#,
    "sh",
];

/// How kube-sluice is set up. kube-proxy has the same Services each time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Setup {
    /// No flags, so BPF at tcx if the kernel has that
    Default,
    /// --early-drop=tc
    Tc,
    /// BPF that cannot ask conntrack, as where that is a module
    SynsOnly,
    /// Started with CAP_SYS_ADMIN, so that BPF can ask a conntrack module
    BpfConntrack,
    /// --early-drop=nftables
    Nftables,
    /// --early-drop=xdp
    Xdp,
    /// --ingress-interfaces=none
    NoEarlyDrop,
    /// --proxy-mode=iptables
    IptablesMode,
    /// N load balancers under a policy that denies a feed
    Policy,
    /// N Services with --service-metrics
    Metrics,
}

impl Setup {
    fn describe(self, services: u32) -> String {
        let detail = match self {
            Self::Default => "the default early drop".into(),
            Self::Tc => "a classic tc filter".into(),
            Self::SynsOnly => "BPF that cannot ask conntrack".into(),
            Self::BpfConntrack => "started with CAP_SYS_ADMIN".into(),
            Self::Nftables => "the nftables hook".into(),
            Self::Xdp => "XDP in the veth driver".into(),
            Self::NoEarlyDrop => "no early drop".into(),
            Self::IptablesMode => "iptables mode's behaviour".into(),
            Self::Policy => format!("{services} load balancers, and a feed of {FEED_ENTRIES}"),
            Self::Metrics => format!("{services} Services with --service-metrics"),
        };
        format!("{RANGES} ranges, {detail}")
    }

    fn workload(self, services: u32) -> Workload {
        match self {
            Self::Policy => Workload {
                guarded_tenths: 10,
                ..Workload::new(services)
            },
            Self::Metrics => Workload::new(services),
            _ => Workload::new(10),
        }
    }

    fn start(self, stage: &Stage, limit: Duration) -> Running<'_> {
        let launch = stage.launch(Contestant::Sluice);
        // Each kind is the start of what the log calls it, so `tc` covers `tcx`.
        let (launch, kind) = match self {
            Self::Default | Self::Policy => (launch, "tc"),
            Self::Tc => (launch.arg("--early-drop=tc"), "tc"),
            Self::SynsOnly => (launch.under(&WITHOUT_BTF), "tc"),
            Self::BpfConntrack => (launch.with_sys_admin(), "tc"),
            Self::Nftables => (launch.arg("--early-drop=nftables"), "nftables"),
            Self::Xdp => (launch.arg("--early-drop=xdp"), "xdp-driver"),
            Self::NoEarlyDrop => (launch.arg("--ingress-interfaces=none"), "none"),
            Self::IptablesMode => (launch.arg("--proxy-mode=iptables"), "tc"),
            Self::Metrics => (launch.arg("--service-metrics"), "tc"),
        };
        let proxy = Running::spawn_with(stage, Contestant::Sluice, &launch, limit).serving();
        if self != Self::NoEarlyDrop {
            proxy.daemon.wait_for_log(&format!("kind=\"{kind}"));
        }
        proxy
    }
}

pub fn run(options: &Options, results: &mut Results) {
    let (targets, limit) = (Targets::new(), Duration::from_secs(options.limit));
    let staged = |workload, medium| {
        let stage = Stage::new(workload, medium);
        stage.apply_all(targets.objects(&stage.lab));
        stage
    };
    let floors = [
        Floor::translating(&[], &targets.addresses()),
        Floor::dropping(),
    ];
    let mut rivals = options.contestants.clone();
    rivals.retain(|it| *it != Contestant::Sluice);
    let stages = Vec::from_iter(
        rivals
            .iter()
            .map(|_| staged(Workload::new(10), Medium::Api)),
    );
    let spawn = |(stage, &rival)| Running::spawn(stage, rival, limit).serving();
    let _proxies = Vec::from_iter(stages.iter().zip(&rivals).map(spawn));

    let services = *options.services.last().unwrap();
    for &setup in &options.setups {
        let stage = staged(setup.workload(services), Medium::Files);
        if setup == Setup::Policy {
            stage.apply_all(feed_and_policy());
        }
        let _proxy = setup.start(&stage, limit);
        let denied_source = match setup {
            Setup::Policy => feed_source,
            _ => unlisted_source,
        };
        let lane = |lab| Lane::new(lab, &targets, unlisted_source);
        let mut lanes = vec![
            lane(&floors[0].0),
            Lane::new(&stage.lab, &targets, denied_source),
        ];
        lanes.extend(stages.iter().map(|stage| lane(&stage.lab)));
        let mut heat = Heat {
            workload: setup.describe(services),
            contestants: [&[Contestant::Sluice], &rivals[..]].concat(),
            rounds: options.rounds,
            lanes,
            results,
        };
        eprintln!("        {}", heat.workload);
        heat.open_flows();
        heat.bulk_tcp();
        heat.lanes[0] = lane(&floors[1].0);
        heat.denied_packets();
        results.write(&options.out);
    }
}

struct Heat<'a> {
    workload: String,
    contestants: Vec<Contestant>,
    rounds: usize,
    /// The floor's, and then each contestant's.
    lanes: Vec<Lane<'a>>,
    results: &'a mut Results,
}

impl Heat<'_> {
    fn open_flows(&mut self) {
        let mut together = vec![0.0; self.contestants.len()];
        for (traffic, measure) in [
            (Traffic::NoService, Measure::NoServicePacket),
            (Traffic::OpenService, Measure::OpenServicePacket),
            (Traffic::GuardedService, Measure::GuardedServicePacket),
        ] {
            let samples = self.send(traffic);
            let added = added(&samples);
            (together.iter_mut().zip(&added)).for_each(|(sum, added)| *sum += added);
            self.record(measure, &added);
            if traffic == Traffic::GuardedService {
                self.record(Measure::FloorPacket, &[median(samples[0].clone())]);
            }
        }
        self.record(Measure::OpenFlows, &together);
    }

    fn bulk_tcp(&mut self) {
        let mut transfers = Vec::from_iter(self.lanes.iter().map(Lane::open_transfer));
        let samples = take_turns(transfers.len(), self.rounds * 3 / 8 + 1, |it| {
            transfers[it].seconds_per_gigabyte()
        });
        self.record(Measure::BulkTcp, &over_first(&samples));
        self.record(Measure::FloorBulkTcp, &[median(samples[0].clone())]);
    }

    fn denied_packets(&mut self) {
        let entries =
            |heat: &Self| Vec::from_iter(heat.lanes[1..].iter().map(Lane::conntrack_entries));
        let before = entries(self);
        let scattered = self.send(Traffic::ScatteredSyn);
        self.record(Measure::ScatteredSyn, &added(&scattered));
        self.sustain_flood();
        let syns = self.send(Traffic::DeniedSyn);
        let floor = median(syns[0].clone());
        self.record(Measure::DeniedSyn, &added(&syns));
        self.record(Measure::FloorDrop, &[floor]);
        let rates = added(&syns).into_iter().map(|added| 1.0 / (floor + added));
        self.record(Measure::DeniedRate, &Vec::from_iter(rates));
        let datagrams = self.send(Traffic::DeniedUdp);
        self.record(Measure::DeniedUdp, &added(&datagrams));

        let left = (entries(self).into_iter().zip(before)).map(|(now, then)| (now - then).max(0.0));
        self.record(Measure::DeniedEntries, &Vec::from_iter(left));
        let contestants = self.lanes[1..].iter();
        contestants.for_each(Lane::assert_admitted_packets_arrive);
    }

    /// The early drop learns 64 sources a second, so a flood takes a while to reach its lasting cost.
    fn sustain_flood(&mut self) {
        let began = Instant::now();
        (self.lanes.iter_mut()).for_each(|lane| lane.prepare(Traffic::DeniedSyn));
        while began.elapsed() < Duration::from_secs(6) {
            (self.lanes.iter_mut()).for_each(|lane| _ = lane.send_batch());
        }
    }

    fn send(&mut self, traffic: Traffic) -> Vec<Vec<f64>> {
        self.lanes.iter_mut().for_each(|lane| lane.prepare(traffic));
        let samples = take_turns(self.lanes.len(), self.rounds, |it| {
            self.lanes[it].send_batch()
        });
        let batches = if traffic.is_denied() { 0 } else { self.rounds };
        (self.lanes.iter()).for_each(|lane| lane.assert_arrivals(batches));
        samples
    }

    /// A lone value stands in kube-sluice's column.
    fn record(&mut self, measure: Measure, values: &[f64]) {
        for (&contestant, &value) in self.contestants.iter().zip(values) {
            self.results.record(Figure {
                scenario: Scenario::Packets,
                workload: self.workload.clone(),
                contestant,
                measure,
                value,
                cut_short: false,
            });
        }
    }
}

/// The seconds that each contestant adds to the floor's.
fn added(samples: &[Vec<f64>]) -> Vec<f64> {
    let added = |ours: &Vec<f64>| paired(ours, &samples[0], |ours, floor| ours - floor);
    samples[1..].iter().map(added).collect()
}
