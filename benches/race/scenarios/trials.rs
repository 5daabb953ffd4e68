//! One contestant's turn in one scenario.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use super::Scenario;
use crate::Options;
use crate::contestant::{Contestant, Running, Updates};
use crate::dataplane::connections::{self, Route};
use crate::figures::{Figure, Measure, Results, median, quantile};
use crate::rig::lab::POD_PORT;
use crate::rig::{Endpoint, Protocol, Service, V4};
use crate::stage::{Edit, Medium, Source, Stage};
use crate::store::{self, Etcd};
use crate::workload::PODS;

const STARTS: usize = 3;
/// A start that takes longer than this is timed only once.
const QUICK_START: Duration = Duration::from_secs(5);
const CHURN_TICK: Duration = Duration::from_millis(10);
const CHURN_SAMPLE_EVERY: Duration = Duration::from_millis(50);

pub struct Trial<'a> {
    pub options: &'a Options,
    pub results: &'a mut Results,
    pub stage: &'a Stage,
    pub scenario: Scenario,
    pub contestant: Contestant,
    pub limit: Duration,
}

impl<'a> Trial<'a> {
    pub fn run(mut self) {
        match self.scenario {
            Scenario::Restart => self.restart(),
            Scenario::Idle => self.idle(),
            Scenario::Churn => self.churn(),
            Scenario::Balancing => self.balancing(),
            Scenario::LongList => self.list_edits(&self.serving()),
            _ => self.race(),
        }
    }

    fn race(&mut self) {
        if self.contestant == Contestant::Sluice && self.stage.medium == Medium::Api {
            let downloads = [(); STARTS].map(|()| store::download(self.stage.api()));
            let times = downloads.map(|(time, _)| time.as_secs_f64());
            self.record(Measure::Download, median(times.into()));
            self.record(Measure::JsonSize, downloads[0].1 as f64);
        }
        let Some(mut proxy) = self.timed_start() else {
            return;
        };
        let updates = self.updates(&proxy, Stage::slice_edit);
        self.record(Measure::UpdateCpu, updates.cpu_each);
        self.record_lags(updates);
        self.record_memory(&mut proxy);
        if self.scenario == Scenario::Guarded {
            self.list_edits(&proxy);
        }
    }

    fn timed_start(&mut self) -> Option<Running<'a>> {
        let (mut first_packets, mut times) = (Vec::new(), Vec::new());
        loop {
            self.stage.reset_node();
            let received = self.stage.received();
            let mut proxy = self.spawn();
            let Some(time) = proxy.wait_until_serving() else {
                for measure in [Measure::FirstPacket, Measure::Start] {
                    self.add(measure, self.limit.as_secs_f64(), true);
                }
                return None;
            };
            first_packets.push(time.first_packet.as_secs_f64());
            times.push(time.all.as_secs_f64());
            if times.len() == STARTS || time.all > QUICK_START {
                self.record(Measure::FirstPacket, median(first_packets));
                self.record(Measure::Start, median(times));
                if self.stage.medium == Medium::Api {
                    self.record(Measure::StartBytes, self.stage.received() - received);
                }
                return Some(proxy);
            }
        }
    }

    fn balancing(&mut self) {
        const BALANCING: &str = "kube-sluice/load-balancing";
        let stage = self.stage;
        let named = |name, number| {
            Service::new(name, number)
                .only(V4)
                .ports(&[(Protocol::Tcp, 80)])
        };
        let services = [
            named("plain", 100_001),
            named("weighted", 100_002),
            named("by-source", 100_003).annotation(BALANCING, "source-hash"),
            named("by-flow", 100_004).annotation(BALANCING, "maglev"),
            named("in-turn", 100_005).annotation(BALANCING, "round-robin"),
            named("by-load", 100_006).annotation(BALANCING, "least-connections"),
            named("ranged", 100_007).annotation("kube-sluice/port-ranges", "8000-20000/TCP"),
        ];
        for (index, service) in services.iter().enumerate() {
            let slice = |first: u8, weight: &str| {
                let endpoints =
                    (first..first + 5).map(|it| Endpoint::alias(stage.lab.pod(PODS[0]), it));
                let slice = service
                    .slice(V4, endpoints)
                    .named(&format!("balanced-{index}-{first}"));
                let weight = if index == 1 { weight } else { "100" };
                slice
                    .patch(json!({"metadata": {"annotations": {"kube-sluice/weight": weight}}}))
                    .0
            };
            stage.apply_all([slice(1, "95"), slice(6, "5"), service.json()]);
        }
        let _proxy = self.serving();
        let mut targets = services.map(|service| service.cluster_ip(V4));
        targets[6].set_port(POD_PORT);
        let backends = |target| {
            let probe = stage.lab.pod("client").client().tcp(target);
            BTreeSet::from_iter((0..50).map(|_| probe.wait_for_answer().at)).len()
        };
        assert!(
            backends(targets[0]) > 1 && backends(targets[2]) == 1,
            "nothing is hashed"
        );

        let (client, source) = (stage.client(), None);
        let routes = targets.map(|target| Route {
            client,
            source,
            target,
        });
        let (plain, ratios) = connections::compare(&routes);
        self.record(Measure::PlainConnection, plain);
        let measures = [
            Measure::WeightedConnection,
            Measure::SourceHashConnection,
            Measure::FlowHashConnection,
            Measure::RoundRobinConnection,
            Measure::LeastLoadedConnection,
            Measure::RangeConnection,
        ];
        for (measure, ratio) in measures.into_iter().zip(ratios) {
            self.record(measure, ratio);
        }
    }

    fn list_edits(&mut self, proxy: &Running) {
        let edits = self.updates(proxy, Stage::list_edit);
        self.record(Measure::ListEdit, median(edits.lags));
        self.record(Measure::ListWrite, median(edits.writes));
        self.record(Measure::ListEditCpu, edits.cpu_each);
    }

    fn restart(&mut self) {
        let stage = self.stage;
        let before = stage.api_cpu();
        let proxy = self.serving();
        self.record(Measure::StartServerCpu, stage.api_cpu() - before);
        self.record(Measure::StartRequests, proxy.api_requests());

        let client = stage.lab.pod("client").client();
        let pause = Duration::from_millis(5);
        let stream = client
            .tcp(stage.last().target)
            .stream_with(pause, self.limit);
        drop(proxy);
        stage.write(&stage.slice_edit());
        let mut proxy = self.spawn();
        let time = proxy.wait_until_serving().expect("it did not come back");
        proxy.wait_until_calm();
        let tally = stream.finish();
        self.record(Measure::Restart, time.all.as_secs_f64());
        self.record(
            Measure::LostConnections,
            (tally.total() - tally.answered()) as f64,
        );
        self.record_memory(&mut proxy);
    }

    fn idle(&mut self) {
        let proxy = self.serving();
        let requests = proxy.api_requests();
        let (cpu, received) = (proxy.tree.cpu(), self.stage.received());
        sleep(Duration::from_secs(self.options.duration));
        let hourly = 3600.0 / self.options.duration as f64;
        self.record(
            Measure::HourlyCpu,
            (proxy.tree.cpu() - cpu).as_secs_f64() * hourly,
        );
        self.record(
            Measure::HourlyBytes,
            (self.stage.received() - received) * hourly,
        );
        self.record(
            Measure::HourlyRequests,
            (proxy.api_requests() - requests) * hourly,
        );
    }

    /// The flood goes straight into etcd, since a small machine's API server could not take it as
    /// requests. It reaches the proxy through the same watch as the updates that are timed.
    fn churn(&mut self) {
        let mut proxy = self.serving();
        let Stage {
            lab,
            workload,
            source: Source::Api(api, stamp),
            ..
        } = self.stage
        else {
            panic!("churn needs an API server");
        };
        let (duration, rate) = (
            Duration::from_secs(self.options.duration),
            self.options.rate,
        );
        let (began, cpu) = (Instant::now(), proxy.tree.cpu());
        let flood = |etcd: &mut Etcd| {
            let (others, mut made) = (workload.services - 2, 0);
            while began.elapsed() < duration {
                // One transaction may not write a key twice.
                let due = (began.elapsed().as_secs_f64() * f64::from(rate)) as u32;
                for _ in 0..(due - made).min(others).min(rate) {
                    let slice = workload.slice(lab, 2 + made % others, 0, 1 + made / others);
                    etcd.put(&stamp.on(slice));
                    made += 1;
                }
                etcd.commit();
                sleep(CHURN_TICK);
            }
            f64::from(made) / began.elapsed().as_secs_f64()
        };
        let mut updates = Updates::default();
        let achieved = std::thread::scope(|scope| {
            let flood = scope.spawn(|| Etcd::with(api, flood));
            while !flood.is_finished() {
                updates.push(proxy.time(&self.stage.slice_edit()));
                sleep(CHURN_SAMPLE_EVERY);
            }
            flood.join().unwrap()
        });
        self.record(Measure::ChangeRate, achieved);
        self.record(
            Measure::Cpu,
            (proxy.tree.cpu() - cpu).div_duration_f64(began.elapsed()),
        );
        self.record_lags(updates);
        self.record_memory(&mut proxy);
    }

    fn spawn(&self) -> Running<'a> {
        Running::spawn(self.stage, self.contestant, self.limit)
    }

    fn serving(&self) -> Running<'a> {
        self.stage.reset_node();
        self.spawn().serving()
    }

    fn updates(&self, proxy: &Running, edit: fn(&Stage) -> Edit<'_>) -> Updates {
        let budget = Duration::from_secs(self.options.update_budget);
        proxy.updates(self.options.updates, budget, edit)
    }

    fn record_lags(&mut self, updates: Updates) {
        self.record(Measure::Update, median(updates.lags.clone()));
        self.record(Measure::Write, median(updates.writes));
        self.record(Measure::Updates, updates.lags.len() as f64);
        if updates.lags.len() >= 100 {
            self.record(Measure::UpdateP99, quantile(updates.lags, 0.99));
        }
    }

    fn record_memory(&mut self, proxy: &mut Running) {
        self.record(Measure::SteadyMemory, proxy.tree.resident() as f64);
        self.record(Measure::OwnMemory, proxy.tree.anonymous() as f64);
        self.record(Measure::PeakMemory, proxy.peak_memory());
    }

    fn record(&mut self, measure: Measure, value: f64) {
        self.add(measure, value, false);
    }

    fn add(&mut self, measure: Measure, value: f64, cut_short: bool) {
        self.results.record(Figure {
            scenario: self.scenario,
            workload: self.stage.workload.to_string(),
            contestant: self.contestant,
            measure,
            value,
            cut_short,
        });
        // So that a run that is interrupted loses nothing.
        self.results.write(&self.options.out);
    }
}
