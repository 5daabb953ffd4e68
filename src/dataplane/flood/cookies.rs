//! Has BPF answer the SYNs that nftables would, at a fraction of the cost.
//!
//! nftables takes the cookies, so BPF hears of a frontend only once the table has it. A SYN that
//! BPF leaves is answered by the table.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::program::{Answer, Program};
use crate::dataplane::bpf::Attachment;
use crate::dataplane::early::BpfLink;
use crate::model::{FrontendKey, FrontendKind, ObjectId, Protocol};
use crate::plan::{Cluster, CookieRules, Frontend, NodeView, Plan, Shedding};
use crate::table::largest_segment;

const MOST_ANSWERS_PER_SERVICE: usize = 1024;

#[derive(Default)]
pub struct BpfCookies {
    node: Arc<NodeView>,
    services: HashMap<Arc<ObjectId>, Answered>,
    /// Whose each entry of the map is.
    owners: HashMap<FrontendKey, Arc<ObjectId>>,
    /// The Services whose entries may be out of date.
    stale: Vec<Arc<ObjectId>>,
    program: Loading,
    /// By link. `None` where the program could not be attached.
    attachments: BTreeMap<BpfLink, Option<Attachment>>,
}

#[derive(Default)]
enum Loading {
    #[default]
    NotTried,
    Failed,
    Done(Box<Program>),
}

#[derive(Default)]
struct Answered {
    plan: Arc<Plan>,
    entries: BTreeMap<FrontendKey, Answer>,
    /// By the entries that it no longer has.
    sent_before: u64,
}

impl BpfCookies {
    /// Takes a plan that the kernel has acknowledged, as the next does the node's rules.
    pub fn set_plan(&mut self, service: &Arc<ObjectId>, plan: &Arc<Plan>) {
        if !self.owners.is_empty() {
            // One of its addresses may take a port from another Service's NodePort.
            let rivals = plan
                .frontends
                .iter()
                .filter_map(|it| self.owners.get(&it.key));
            self.stale.extend(rivals.cloned());
        }
        if plan.has_cookies() || self.services.contains_key(service) {
            self.services.entry(service.clone()).or_default().plan = plan.clone();
            self.stale.push(service.clone());
        }
    }

    pub fn set_node(&mut self, node: Arc<NodeView>) {
        self.node = node;
        self.stale.extend(self.services.keys().cloned());
    }

    /// `links` gives those on which whatever a guard denies is dropped before this program runs.
    pub fn settle(&mut self, cluster: &Cluster, links: impl FnOnce() -> Vec<BpfLink>) {
        if self.services.is_empty() {
            return;
        }
        let mut links = links();
        links.retain(|link| self.is_only_for_outsiders(link));
        if matches!(self.program, Loading::NotTried) && !links.is_empty() {
            self.load();
        }
        let mut has_news = false;
        for service in std::mem::take(&mut self.stale) {
            has_news |= self.write(&service, cluster);
        }
        if self.owners.is_empty() {
            links.clear();
        }
        self.attachments.retain(|link, _| links.contains(link));
        let Loading::Done(program) = &mut self.program else {
            return;
        };
        has_news |= self.attachments.len() < links.len();
        for link in links {
            (self.attachments.entry(link)).or_insert_with_key(|link| attach(program, link));
        }
        if self.attachments.is_empty() {
            program.census.rest();
        } else if has_news {
            program.census.order();
        }
    }

    /// Running totals, for each Service that has cookies.
    pub fn sent(&self) -> BTreeMap<ObjectId, u64> {
        let Loading::Done(program) = &self.program else {
            return BTreeMap::new();
        };
        let total = |it: &Answered| {
            it.sent_before + it.entries.keys().map(|&key| program.sent(key)).sum::<u64>()
        };
        let services = self.services.iter();
        BTreeMap::from_iter(services.map(|(id, it)| (ObjectId::clone(id), total(it))))
    }

    fn is_only_for_outsiders(&self, link: &BpfLink) -> bool {
        let mut uplinks = self.node.sources.uplinks.iter();
        uplinks.any(|uplink| uplink.name == link.name && !uplink.carries_pods)
    }

    fn load(&mut self) {
        self.stale.extend(self.services.keys().cloned());
        self.program = match Program::load() {
            Ok(program) => Loading::Done(program.into()),
            Err(error) => {
                tracing::info!(
                    "no SYN cookies in BPF: {error}; nftables sends them, at a higher cost"
                );
                Loading::Failed
            }
        };
    }

    /// True if it has added an entry.
    fn write(&mut self, service: &Arc<ObjectId>, cluster: &Cluster) -> bool {
        let Some(answered) = self.services.get_mut(service) else {
            return false;
        };
        let mut has_added = false;
        if let Loading::Done(program) = &mut self.program {
            let wanted = wanted_entries(&answered.plan, &self.node, cluster);
            let is_outdated = |key: &_, answer: &mut _| wanted.get(key) != Some(answer);
            for (key, _) in answered.entries.extract_if(.., is_outdated) {
                if self.owners.get(&key) == Some(service) {
                    answered.sent_before += program.sent(key);
                    program.remove(key);
                    self.owners.remove(&key);
                }
            }
            for (key, answer) in wanted {
                if !answered.entries.contains_key(&key) && program.insert(key, answer) {
                    answered.entries.insert(key, answer);
                    self.owners.insert(key, service.clone());
                    has_added = true;
                }
            }
        }
        if !answered.plan.has_cookies() {
            self.services.remove(service);
        }
        has_added
    }
}

fn attach(program: &Program, link: &BpfLink) -> Option<Attachment> {
    let interface = &link.name;
    let attached = program.code.attach(link.index, link.is_classic);
    match &attached {
        Ok(_) => tracing::info!(?interface, "sending SYN cookies from BPF"),
        Err(error) => {
            tracing::warn!(?interface, %error, "cannot send SYN cookies from BPF; nftables does")
        }
    }
    attached.ok()
}

/// By what is dialled. Whom to turn away, and whom a cluster IP admits, only nftables can tell.
fn wanted_entries(
    plan: &Plan,
    node: &NodeView,
    cluster: &Cluster,
) -> BTreeMap<FrontendKey, Answer> {
    if node.cookie_rules != CookieRules::All || plan.shedding(Protocol::Tcp) != Shedding::Nobody {
        return BTreeMap::new();
    }
    let is_judged_early = |it: &&Frontend| it.kind != FrontendKind::ClusterIp || it.guard.is_none();
    let entries = plan
        .frontends
        .iter()
        .filter(is_judged_early)
        .flat_map(|frontend| {
            let cookies = frontend.cookies.filter(|cookies| cookies.answers);
            let segment = largest_segment(node.host.narrowest_mtu, frontend.key.family());
            cookies.into_iter().flat_map(move |cookies| {
                let answer = Answer::new(segment, cookies.window_scale);
                (dialled_as(frontend.key, node, cluster).into_iter()).map(move |key| (key, answer))
            })
        });
    entries.take(MOST_ANSWERS_PER_SERVICE).collect()
}

/// A NodePort is dialled at each of the node's addresses that no other frontend has for that port.
fn dialled_as(frontend: FrontendKey, node: &NodeView, cluster: &Cluster) -> Vec<FrontendKey> {
    if !frontend.is_node_port() {
        return vec![frontend];
    }
    let resolves_to_it = |dialled: &FrontendKey| {
        let served = |key| cluster.winner(&key).map(|_| key);
        dialled.resolve(&node.node_port_addresses, served) == Some(frontend)
    };
    let at = |&address| FrontendKey {
        address,
        ..frontend
    };
    let addresses = node.host.own_addresses.iter();
    addresses.map(at).filter(resolves_to_it).collect()
}
