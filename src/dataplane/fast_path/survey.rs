//! Finds what else on the node wants to see forwarded packets, and so keeps them off the fast path.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::dataplane::bpf::{self, Trailer, is_anothers_filter};
use crate::dataplane::early::OFFLOAD_TABLE;
use crate::host::{Link, LinkRole, sysctl};
use crate::netlink::Socket;
use crate::netlink::firewall::{HookedChain, hooked_chains};
use crate::netlink::routing_policy::{has_ipsec_policy, has_rule_by_mark};
use crate::netlink::tc::{Filter, Qdisc, TrafficControl};

/// The qdiscs that a link has without anybody's asking. None of them is given a rate.
const USUAL_QDISCS: [&str; 10] = [
    "noqueue",
    "noop",
    "mq",
    "pfifo_fast",
    "pfifo",
    "bfifo",
    "fq",
    "fq_codel",
    "fq_pie",
    "sfq",
];

/// It keeps every packet on the slow path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum NodeObstacle {
    #[error("the node has IPsec policies, which such packets would escape")]
    Ipsec,
    #[error("an `ip rule` routes by mark, and such packets would get no mark")]
    RoutingByMark,
    #[error("conntrack counts bytes (nf_conntrack_acct), and would miss such packets")]
    Accounting,
}

/// It keeps the packets that arrive or leave by one link on the slow path.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LinkObstacle {
    #[error("it carries no Ethernet frames")]
    NotEthernet,
    #[error("it has the qdisc {}", .0.escape_debug())]
    Shaping(String),
    #[error("it has another's tc filter")]
    Filter,
    #[error("it has another's tcx program")]
    Program,
    #[error("it has the nftables chain {0}")]
    Chain(String),
}

pub struct Survey<'a> {
    pub obstacle: Option<NodeObstacle>,
    /// The links that are up, and that the node routes by.
    pub links: Vec<SurveyedLink<'a>>,
}

pub struct SurveyedLink<'a> {
    pub link: &'a Link,
    pub obstacle: Option<LinkObstacle>,
    pub has_our_filter: bool,
}

pub struct Surveyor {
    tc: TrafficControl,
    nftables: Socket,
    has_tcx: bool,
    /// The folders in `/proc` of the processes whose programs are ours.
    daemons: Vec<PathBuf>,
    /// Whether each program of the last survey was ours.
    programs: BTreeMap<u32, bool>,
}

impl Surveyor {
    pub fn open(daemons: Vec<PathBuf>) -> io::Result<Self> {
        Ok(Self {
            tc: TrafficControl::open()?,
            nftables: Socket::open()?,
            has_tcx: bpf::has_tcx(),
            daemons,
            programs: BTreeMap::new(),
        })
    }

    pub fn survey<'a>(&mut self, links: &'a [Link]) -> io::Result<Survey<'a>> {
        let mut qdiscs = BTreeMap::<u32, Vec<Qdisc>>::new();
        for qdisc in self.tc.qdiscs()? {
            qdiscs.entry(qdisc.link_index).or_default().push(qdisc);
        }
        let mut chains = hooked_chains(&mut self.nftables, libc::NFPROTO_NETDEV)?;
        chains.extend(hooked_chains(&mut self.nftables, libc::NFPROTO_INET)?);
        chains.retain(|it| it.table != OFFLOAD_TABLE.name);
        let mut known = std::mem::take(&mut self.programs);

        let mut surveyed = Vec::new();
        for link in links {
            if link.role != LinkRole::Ordinary || link.mtu.is_none() {
                continue;
            }
            let qdiscs = qdiscs.get(&link.index).map_or(&[][..], Vec::as_slice);
            let mut filters = Vec::new();
            if qdiscs.iter().any(|it| it.holds_filters) {
                filters = self.tc.ingress_filters(link.index)?;
                filters.extend(self.tc.egress_filters(link.index)?);
            }
            let is_ours = |it: &Filter| it.name.as_deref() == Some(Trailer::FastPath.filter_name());
            let has_program = match self.has_anothers_program(link, &mut known) {
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
                outcome => outcome?,
            };
            surveyed.push(SurveyedLink {
                link,
                obstacle: obstacle_on(link, qdiscs, &filters, &chains)
                    .or(has_program.then_some(LinkObstacle::Program)),
                has_our_filter: filters.iter().any(is_ours),
            });
        }
        Ok(Survey {
            obstacle: obstacle_on_node()?,
            links: surveyed,
        })
    }

    fn has_anothers_program(
        &mut self,
        link: &Link,
        known: &mut BTreeMap<u32, bool>,
    ) -> io::Result<bool> {
        if !self.has_tcx {
            return Ok(false);
        }
        let mut has_anothers = false;
        for id in bpf::tcx_programs(link.index)? {
            let is_held = |daemon: &PathBuf| programs_held_by(daemon).contains(&id);
            let is_ours = *(known.entry(id)).or_insert_with(|| self.daemons.iter().any(is_held));
            self.programs.insert(id, is_ours);
            has_anothers |= !is_ours;
        }
        Ok(has_anothers)
    }
}

fn obstacle_on_node() -> io::Result<Option<NodeObstacle>> {
    let is_counting = sysctl("net.netfilter.nf_conntrack_acct").is_ok_and(|it| it != 0);
    let findings = [
        (has_ipsec_policy()?, NodeObstacle::Ipsec),
        (has_rule_by_mark()?, NodeObstacle::RoutingByMark),
        (is_counting, NodeObstacle::Accounting),
    ];
    Ok(findings.into_iter().find(|it| it.0).map(|it| it.1))
}

fn obstacle_on(
    link: &Link,
    qdiscs: &[Qdisc],
    filters: &[Filter],
    chains: &[HookedChain],
) -> Option<LinkObstacle> {
    let shapes = |it: &&Qdisc| !it.holds_filters && !USUAL_QDISCS.contains(&&*it.kind);
    if link.hardware_address.is_none() {
        Some(LinkObstacle::NotEthernet)
    } else if let Some(qdisc) = qdiscs.iter().find(shapes) {
        Some(LinkObstacle::Shaping(qdisc.kind.clone()))
    } else if filters.iter().any(is_anothers_filter) {
        Some(LinkObstacle::Filter)
    } else {
        let chain = chains.iter().find(|it| it.is_on_link(&link.name))?;
        Some(LinkObstacle::Chain(chain.describe()))
    }
}

/// To ask the kernel for a program's name would take CAP_SYS_ADMIN.
fn programs_held_by(process: &Path) -> BTreeSet<u32> {
    let descriptors = fs::read_dir(process.join("fdinfo")).into_iter().flatten();
    let program = |descriptor: io::Result<fs::DirEntry>| {
        let text = fs::read_to_string(descriptor.ok()?.path()).ok()?;
        let id = text.lines().find_map(|it| it.strip_prefix("prog_id:"))?;
        id.trim().parse().ok()
    };
    descriptors.filter_map(program).collect()
}
