//! What was measured, and on what.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::contestant::Contestant;
use crate::rig::api_server::{asset, etcd_program};
use crate::rig::{KUBE_SLUICE, Netns};
use crate::scenarios::Scenario;
use crate::{chart, table};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Measure {
    FirstPacket,
    Start,
    Download,
    JsonSize,
    Update,
    UpdateP99,
    Write,
    Updates,
    UpdateCpu,
    SteadyMemory,
    OwnMemory,
    PeakMemory,
    NoServicePacket,
    OpenServicePacket,
    GuardedServicePacket,
    OpenFlows,
    FloorPacket,
    BulkTcp,
    FloorBulkTcp,
    FlowPacket,
    ManyFlowsPacket,
    MissedPacket,
    Exchange,
    DeniedSyn,
    ScatteredSyn,
    DeniedUdp,
    DeniedRate,
    FloorDrop,
    DeniedEntries,
    PodConnection,
    GuardedConnection,
    FloorConnection,
    PlainConnection,
    WeightedConnection,
    SourceHashConnection,
    FlowHashConnection,
    RoundRobinConnection,
    LeastLoadedConnection,
    RangeConnection,
    Requests,
    FailedRequests,
    SlowRequests,
    SlowestRequest,
    Return,
    WatchedConnection,
    FloodRate,
    FullestConntrack,
    OwnRate,
    OwnShare,
    OwnP99,
    BystanderRate,
    BystanderShare,
    BystanderP99,
    ForgedSynInBpf,
    ForgedSynInNftables,
    FloorFirstPacket,
    ForgedSynWithSender,
    CalmConnection,
    RateLimitedConnection,
    CountedConnection,
    CountedAmongOthers,
    CountedAmongOwn,
    CookieConnection,
    ListEdit,
    ListWrite,
    ListEditCpu,
    Restart,
    LostConnections,
    StartRequests,
    StartBytes,
    StartServerCpu,
    ChangeRate,
    Cpu,
    HourlyCpu,
    HourlyRequests,
    HourlyBytes,
}

#[derive(Clone, Copy)]
enum Unit {
    Seconds,
    Bytes,
    Count,
    /// A ratio.
    Times,
    /// From 0 to 1.
    Share,
}

impl Measure {
    fn describe(self) -> (&'static str, Unit) {
        use Unit::{Bytes, Count, Seconds, Share, Times};
        match self {
            Self::FirstPacket => ("start to first packet served", Seconds),
            Self::Start => ("start to every Service served", Seconds),
            Self::Download => ("downloading the JSON alone", Seconds),
            Self::JsonSize => ("size of the JSON", Bytes),
            Self::Update => ("write begun to new endpoint answering", Seconds),
            Self::UpdateP99 => ("write begun to new endpoint answering, p99", Seconds),
            Self::Write => ("the write alone", Seconds),
            Self::Updates => ("updates timed", Count),
            Self::UpdateCpu => ("CPU per update", Seconds),
            Self::SteadyMemory => ("steady memory", Bytes),
            Self::OwnMemory => ("steady memory, less the pages of files", Bytes),
            Self::PeakMemory => ("peak memory", Bytes),
            Self::NoServicePacket => ("added to a packet of no Service", Seconds),
            Self::OpenServicePacket => ("added to a packet of an open Service", Seconds),
            Self::GuardedServicePacket => ("added to a packet of a guarded Service", Seconds),
            Self::OpenFlows => ("added to those three together", Seconds),
            Self::FloorPacket => ("the floor: a translated packet, in all", Seconds),
            Self::BulkTcp => ("CPU per byte of bulk TCP, over plain NAT", Times),
            Self::FloorBulkTcp => ("the floor: CPU for a gigabyte through plain NAT", Seconds),
            Self::FlowPacket => ("a UDP packet of an open flow, over plain NAT", Times),
            Self::ManyFlowsPacket => ("the same among 20,000 flows", Times),
            Self::MissedPacket => ("a packet of no Service", Times),
            Self::Exchange => ("a request and its response", Times),
            Self::DeniedSyn => ("added to a denied SYN", Seconds),
            Self::ScatteredSyn => ("added to a denied SYN from ever other sources", Seconds),
            Self::DeniedUdp => ("added to a denied UDP packet", Seconds),
            Self::DeniedRate => ("denied SYNs a second, sent and dropped on one core", Count),
            Self::FloorDrop => ("the floor: an unconditional drop, in all", Seconds),
            Self::DeniedEntries => ("conntrack entries left by denied packets", Count),
            Self::PodConnection => ("a new connection from a pod, over plain NAT", Times),
            Self::GuardedConnection => (
                "a new connection through source ranges, over plain NAT",
                Times,
            ),
            Self::FloorConnection => ("the floor: a new connection through plain NAT", Seconds),
            Self::PlainConnection => ("a new connection to a plain Service", Seconds),
            Self::WeightedConnection => ("to a weighted one", Times),
            Self::SourceHashConnection => ("to one hashed by source", Times),
            Self::FlowHashConnection => ("to one hashed by flow", Times),
            Self::RoundRobinConnection => ("to one under round robin", Times),
            Self::LeastLoadedConnection => ("to one under least connections", Times),
            Self::RangeConnection => ("to a port in a range of 12,001", Times),
            Self::Requests => ("requests", Count),
            Self::FailedRequests => ("requests refused, or unanswered after 2 s", Count),
            Self::SlowRequests => ("requests served after a lost SYN", Count),
            Self::SlowestRequest => ("the slowest that was served", Seconds),
            Self::Return => ("recovery to the backend's first request", Seconds),
            Self::WatchedConnection => (
                "a new connection, over one under a release with no failover",
                Times,
            ),
            Self::FloodRate => ("flows a second that the flood began", Count),
            Self::FullestConntrack => ("most conntrack entries", Count),
            Self::OwnRate => ("the flooded Service's requests served a second", Count),
            Self::OwnShare => ("their share", Share),
            Self::OwnP99 => ("their p99", Seconds),
            Self::BystanderRate => ("a bystander's requests served a second", Count),
            Self::BystanderShare => ("the bystander's share", Share),
            Self::BystanderP99 => ("the bystander's p99", Seconds),
            Self::ForgedSynInBpf => (
                "a forged SYN that BPF answers, over a first packet through plain NAT",
                Times,
            ),
            Self::ForgedSynInNftables => ("one that nftables answers", Times),
            Self::FloorFirstPacket => ("the floor: a first packet through plain NAT", Seconds),
            Self::ForgedSynWithSender => {
                ("BPF over the floor, with the sender's share in both", Times)
            }
            Self::CalmConnection => (
                "a new connection with no flood, over one under a release with no defences",
                Times,
            ),
            Self::RateLimitedConnection => ("one under a rate limit", Times),
            Self::CountedConnection => ("one under a connection limit", Times),
            Self::CountedAmongOthers => ("with 10,000 of other sources open", Times),
            Self::CountedAmongOwn => ("with 10,000 of its own source open", Times),
            Self::CookieConnection => ("one that begins with a cookie", Times),
            Self::ListEdit => ("list write begun to new source admitted", Seconds),
            Self::ListWrite => ("the list's write alone", Seconds),
            Self::ListEditCpu => ("CPU per list edit", Seconds),
            Self::Restart => ("restart to a missed change served", Seconds),
            Self::LostConnections => ("connections lost across the restart", Count),
            Self::StartRequests => ("API requests at start", Count),
            Self::StartBytes => ("bytes received at start", Bytes),
            Self::StartServerCpu => ("API server CPU during the start", Seconds),
            Self::ChangeRate => ("changes a second achieved", Count),
            Self::Cpu => ("CPU per second", Seconds),
            Self::HourlyCpu => ("CPU per hour", Seconds),
            Self::HourlyRequests => ("API requests per hour", Count),
            Self::HourlyBytes => ("bytes received per hour", Bytes),
        }
    }

    pub fn label(self) -> &'static str {
        self.describe().0
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Figure {
    pub scenario: Scenario,
    pub workload: String,
    pub contestant: Contestant,
    pub measure: Measure,
    /// In seconds or bytes, or a count or a ratio.
    pub value: f64,
    /// The run was given up, so the true value is larger.
    pub cut_short: bool,
}

impl Figure {
    pub fn text(&self) -> String {
        let scales: &[(f64, &str)] = match self.measure.describe().1 {
            Unit::Seconds => &[(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
            Unit::Bytes => &[(1e6, "MB"), (1e3, "kB")],
            Unit::Times => return format!("{:.3}×", self.value),
            Unit::Share => return format!("{:.1}%", self.value * 100.0),
            Unit::Count => return format!("{:.0}", self.value),
        };
        let fitting = scales.iter().find(|(scale, _)| self.value >= *scale);
        let (scale, unit) = fitting.or(scales.last()).unwrap();
        let over = if self.cut_short { "over " } else { "" };
        format!("{over}{} {unit}", rounded(self.value / scale))
    }
}

/// To about three digits.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0]
        .iter()
        .filter(|&&bound| value.abs() < bound)
        .count();
    format!("{value:.decimals$}")
}

pub fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}

pub fn median(samples: Vec<f64>) -> f64 {
    quantile(samples, 0.5)
}

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub setting: BTreeMap<String, String>,
    pub figures: Vec<Figure>,
}

impl Results {
    pub fn new() -> Self {
        let netns = Netns::new();
        let version = |program: &Path| {
            let output = netns.exec(program.to_str().unwrap(), &["--version"], "");
            output.lines().next().unwrap_or_default().to_owned()
        };
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap();
        let model = cpus.lines().find(|line| line.starts_with("model name"));
        let model = model.and_then(|line| line.split(": ").nth(1));
        let cores = std::thread::available_parallelism().unwrap();
        let profile = if cfg!(debug_assertions) {
            "debug"
        } else {
            "release"
        };
        let setting = [
            (
                "kube-sluice",
                format!("{}, {profile}", version(KUBE_SLUICE.as_ref())),
            ),
            ("kube-proxy", version(&asset("kube-proxy"))),
            ("kube-apiserver", version(&asset("kube-apiserver"))),
            ("etcd", version(&etcd_program())),
            ("nft", version("nft".as_ref())),
            ("iptables", version("iptables".as_ref())),
            ("Linux", netns.exec("uname", &["-r"], "").trim().to_owned()),
            ("CPU", format!("{cores} × {}", model.unwrap_or("unknown"))),
        ];
        let new_nft = Some(asset("debian-13/nft")).filter(|it| it.exists());
        let setting = (setting.into_iter()).chain(new_nft.map(|it| ("newer nft", version(&it))));
        Self {
            setting: BTreeMap::from_iter(setting.map(|(name, value)| (name.to_owned(), value))),
            figures: Vec::new(),
        }
    }

    pub fn read(files: &[PathBuf]) -> Option<Self> {
        let read = |file| -> Self { serde_json::from_slice(&fs::read(file).unwrap()).unwrap() };
        files.iter().map(read).reduce(|mut all, later| {
            later.figures.into_iter().for_each(|figure| all.add(figure));
            all
        })
    }

    /// Also prints it.
    pub fn record(&mut self, figure: Figure) {
        let (label, name) = (figure.measure.label(), figure.contestant.name());
        eprintln!("          {label}, {name}: {}", figure.text());
        self.add(figure);
    }

    fn add(&mut self, figure: Figure) {
        let key = |f: &Figure| (f.scenario, f.workload.clone(), f.contestant, f.measure);
        match self.figures.iter_mut().find(|old| key(old) == key(&figure)) {
            Some(old) => *old = figure,
            None => self.figures.push(figure),
        }
    }

    /// The figures of each scenario and workload, in the order of running.
    pub fn heats(&self) -> Vec<Heat<'_>> {
        let mut heats: Vec<Heat> = Vec::new();
        for figure in &self.figures {
            let (scenario, workload) = (figure.scenario, figure.workload.as_str());
            match heats
                .iter_mut()
                .find(|h| (h.scenario, h.workload) == (scenario, workload))
            {
                Some(heat) => heat.figures.push(figure),
                None => heats.push(Heat {
                    scenario,
                    workload,
                    figures: vec![figure],
                }),
            }
        }
        heats
    }

    pub fn write(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        let json = serde_json::to_string_pretty(self).unwrap();
        fs::write(folder.join("results.json"), json + "\n").unwrap();
        fs::write(folder.join("results.md"), table::markdown(self)).unwrap();
        fs::write(folder.join("race.svg"), chart::svg(self)).unwrap();
    }
}

pub struct Heat<'a> {
    pub scenario: Scenario,
    pub workload: &'a str,
    pub figures: Vec<&'a Figure>,
}

impl Heat<'_> {
    pub fn get(&self, contestant: Contestant, measure: Measure) -> Option<&Figure> {
        let mut figures = self.figures.iter().copied();
        figures.find(|figure| (figure.contestant, figure.measure) == (contestant, measure))
    }
}
