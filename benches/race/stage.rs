//! A lab whose cluster holds a workload, and the edits made to it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::contestant::Contestant;
use crate::packets::Expectation;
use crate::rig::api_server::{asset, path_of};
use crate::rig::daemon::Launch;
use crate::rig::{ApiServer, Cluster, Lab, Manifests, Netns, V4};
use crate::store::{self, Stamp};
use crate::workload::{ADMITTED, PODS, Workload};

const SERVICES_PER_FILE: usize = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Api,
    Files,
}

pub enum Source {
    Api(Box<ApiServer>, Stamp),
    Files(Manifests),
}

pub struct Stage {
    pub workload: Workload,
    pub medium: Medium,
    pub source: Source,
    pub lab: Lab,
    slice_edits: Cell<u32>,
    list_edits: Cell<usize>,
}

/// One change, and how to see that it has taken effect.
pub struct Edit<'a> {
    object: Value,
    pub client: &'a Netns,
    pub outcome: Expectation,
}

impl Stage {
    pub fn new(workload: Workload, medium: Medium) -> Self {
        let lab = Self::lab();
        let source = match medium {
            Medium::Api => {
                let mut api = Box::new(ApiServer::start(&lab));
                let stamp = store::load(&mut api, &lab, &workload);
                Source::Api(api, stamp)
            }
            Medium::Files => Source::Files(write_files(&lab, &workload)),
        };
        let (slice_edits, list_edits) = Default::default();
        Self {
            workload,
            medium,
            source,
            lab,
            slice_edits,
            list_edits,
        }
    }

    /// Every lab has the same addresses.
    pub fn lab() -> Lab {
        Lab::with_pods(&[&[PODS[0], PODS[1], "client"]])
    }

    pub fn launch(&self, contestant: Contestant) -> Launch {
        let node = self.lab.node();
        match (contestant, &self.source) {
            (Contestant::Sluice, Source::Api(api, _)) => node.sluice(&**api),
            (Contestant::Sluice, Source::Files(files)) => node.sluice(files),
            (Contestant::Nftables, _) => node.kube_proxy(self.api(), "nftables"),
            (Contestant::NewNft, _) => {
                let (folder, path) = (asset("debian-13"), std::env::var("PATH").unwrap());
                let launch = node.kube_proxy(self.api(), "nftables");
                launch.env("PATH", &format!("{}:{path}", folder.display()))
            }
            (Contestant::Iptables, _) => node.kube_proxy(self.api(), "iptables"),
        }
    }

    /// Adds objects beyond the workload's.
    pub fn apply_all(&self, objects: impl IntoIterator<Item = Value>) {
        match &self.source {
            Source::Api(api, _) => api.apply_all(objects),
            Source::Files(files) => files.apply_all(objects),
        }
    }

    pub fn api(&self) -> &ApiServer {
        match &self.source {
            Source::Api(api, _) => api,
            Source::Files(_) => panic!("this stage has no API server"),
        }
    }

    /// Leaves the node with no rule.
    pub fn reset_node(&self) {
        let node = &self.lab.node().netns;
        node.nft("flush ruleset");
        // Or a probe could inherit the fate of an unanswered one from the same port.
        node.sysctl("netfilter/nf_conntrack_tcp_timeout_syn_sent", "1");
    }

    /// The pod from which connections to ClusterIPs are made.
    pub fn client(&self) -> &Netns {
        &self.lab.pod("client").netns
    }

    /// A connection to the Service that is edited, as it now stands.
    pub fn first(&self) -> Expectation {
        Expectation {
            source: None,
            target: self.workload.service(1).cluster_ip(V4),
            pod: PODS[self.slice_edits.get() as usize % 2],
            odds: self.workload.slice_count(1),
        }
    }

    pub fn last(&self) -> Expectation {
        Expectation {
            source: None,
            target: self.workload.service(self.workload.services).cluster_ip(V4),
            pod: PODS[0],
            odds: 1,
        }
    }

    /// A connection from outside that the last Service's list now admits.
    pub fn admitted(&self) -> Expectation {
        Expectation {
            source: Some(ADMITTED[self.list_edits.get() % 2]),
            target: self.workload.service(self.workload.services).lb(V4),
            ..self.last()
        }
    }

    /// Moves the first Service to the other pod.
    pub fn slice_edit(&self) -> Edit<'_> {
        self.slice_edits.update(|count| count + 1);
        Edit {
            object: self.workload.slice(&self.lab, 1, 0, self.slice_edits.get()),
            client: self.client(),
            outcome: self.first(),
        }
    }

    /// Makes the last Service admit the other source.
    pub fn list_edit(&self) -> Edit<'_> {
        self.list_edits.update(|count| count + 1);
        let outcome = self.admitted();
        Edit {
            object: self.workload.last_admitting(outcome.source.unwrap()).json(),
            client: &self.lab.outside,
            outcome,
        }
    }

    /// Makes the edit in one request, or one rename, and says how long that took.
    pub fn write(&self, edit: &Edit) -> Duration {
        let began = Instant::now();
        match &self.source {
            Source::Api(api, _) => {
                let (status, reply) = api.request("PUT", &path_of(&edit.object), &edit.object);
                assert_eq!(status, 200, "{reply}");
            }
            Source::Files(files) => files.apply(&edit.object),
        }
        began.elapsed()
    }

    /// The bytes that the node has received on its uplink.
    pub fn received(&self) -> f64 {
        let args = ["-json", "-statistics", "link", "show", "eth0"];
        let json = self.lab.node().netns.exec("ip", &args, "");
        let links: Value = serde_json::from_str(&json).unwrap();
        links[0]["stats64"]["rx"]["bytes"].as_f64().unwrap()
    }

    /// The CPU seconds that kube-apiserver has used.
    pub fn api_cpu(&self) -> f64 {
        let metrics = self.api().get("/metrics");
        let mut lines = metrics.as_str().unwrap().lines();
        let value = lines.find_map(|line| line.strip_prefix("process_cpu_seconds_total "));
        value.unwrap().parse().unwrap()
    }
}

/// The Service that is edited has files to itself.
fn write_files(lab: &Lab, workload: &Workload) -> Manifests {
    let files = Manifests::new();
    files.apply(workload.service(1));
    files.apply_all(workload.slices(lab, 1));
    for first in (2..=workload.services).step_by(SERVICES_PER_FILE) {
        let numbers = (first..=workload.services).take(SERVICES_PER_FILE);
        let objects = |number| {
            workload
                .slices(lab, number)
                .chain([workload.service(number).json()])
        };
        let mut list = json!({"apiVersion": "v1", "kind": "List"});
        list["items"] = numbers.flat_map(objects).collect();
        files.write(
            &format!("from-{first}.json"),
            serde_json::to_vec(&list).unwrap(),
        );
    }
    files
}
