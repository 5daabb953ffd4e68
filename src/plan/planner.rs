//! Makes a Service's plan, in three steps: its frontends, the choice of endpoints for each group of
//! ports, and then the lists and tables. Only the last step multiplies ports by endpoints, and the
//! limits are tested before it.

use std::cell::LazyCell;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;

use super::limiters::Limiters;
use super::limits::{FRONTEND_WEIGHT, HEAVIEST, MOST_BACKENDS};
use super::pool::{Balancer, Pool, on_target};
use super::ports::{self, PortGroup, Target};
use super::selection::{self, Candidate, Chosen, Supply};
use super::{Affinity, Cluster, Frontend, Plan, Steering};
use crate::model::{
    Backend, Family, FrontendKey, FrontendKind, Kind, ObjectId, Pick, Placement, PortKey, Problem,
    Protocol, Reason, Service, TrafficPolicy, annotation,
};

const EVERYWHERE: usize = 0;
const LOCAL: usize = 1;

impl Cluster {
    /// Costs as much as the Service is large, whatever else the cluster holds.
    pub fn plan(&self, id: &ObjectId) -> Plan {
        let mut plan = Plan::default();
        let stored = self.stored(Kind::Service, id);
        plan.problems
            .extend(stored.iter().flat_map(|it| &it.problems).cloned());
        let Some(service) = self.service(id) else {
            return plan;
        };
        if let Some(refusal) = self.budgets.refusal(id, service) {
            plan.problems.push(refusal);
            return plan;
        }
        let counted = self.settings().service_metrics.as_ref();
        plan.counted = counted.is_some_and(|selector| selector.matches(&service.labels));
        plan.health_check_port = service.health_check_node_port;
        let firewall = self.firewall();
        firewall.find_lapses((id, service), &mut plan.problems, &mut plan.not_enforced);
        if let Some(wanted) = firewall.source_rules(id) {
            plan.sources = Some(self.kernel_room.guards(id, wanted, &mut plan.problems));
        }
        let (resolution, degraded) = self.budgets.resolution(id, service);
        plan.problems.extend(degraded);
        let mut pick = self.settings().pick_of(service);
        if let Some(problem) = self.budgets.lack_of_turns(id) {
            pick = Pick::Random;
            plan.problems.push(problem);
        }
        let timeout = |wanted| self.kernel_room.timeout(id, wanted, &mut plan.problems);
        let mut affinity = service.affinity.map(timeout);
        if self.settings().kernel_lacks_hashing && (pick.is_hash() || affinity.is_some()) {
            affinity = None;
            pick = if pick.is_hash() { Pick::Random } else { pick };
            let message = "this node's kernel lacks NFT_HASH, which session affinity and hashing \
                           need, so each connection goes to a backend chosen at random";
            let problem = Problem::new(Reason::BalancingDegraded, "", message);
            plan.problems
                .push(problem.with_fix("modprobe nft_hash, and restart the daemon"));
        }
        plan.pick = pick;
        plan.fails_over = self.settings().fails_over(service);
        if service.failover == Some(true) && !plan.fails_over {
            let message = "this node's kernel lacks NFT_LIMIT, so no dead backend is noticed";
            let path = annotation::path(annotation::FAILOVER);
            let problem = Problem::new(Reason::BalancingDegraded, path, message);
            (plan.problems).push(problem.with_fix("modprobe nft_limit, and restart the daemon"));
        }
        let planner = Planner {
            cluster: self,
            limiters: Limiters::new(self, id, &mut plan),
            id,
            service,
            supplies: self.supplies(id),
            balancer: Balancer {
                pick,
                resolution,
                steering: self.steerings.get(id),
            },
            affinity,
            plan,
            weight: 0,
        };
        planner.finish()
    }
}

struct Planner<'a> {
    cluster: &'a Cluster,
    limiters: Limiters<'a>,
    id: &'a ObjectId,
    service: &'a Service,
    supplies: Vec<Supply<'a>>,
    balancer: Balancer<'a>,
    /// The timeout in seconds.
    affinity: Option<u32>,
    plan: Plan,
    /// Of the groups chosen for so far.
    weight: usize,
}

/// The frontends of one family.
struct Section {
    family: Family,
    /// For each port, and then for the ranges of each protocol, where its frontends are in the plan.
    frontends: Vec<Range<usize>>,
    groups: Vec<PortGroup>,
}

/// The endpoints of one group of ports. Each backend's port is an index into a target's numbers.
struct Choice {
    everywhere: Chosen,
    /// Empty unless one of the traffic policies is `Local`.
    local: Chosen,
    /// For UDP, if it is not the same as `everywhere`.
    serving: Option<Vec<Backend>>,
}

impl Planner<'_> {
    fn finish(mut self) -> Plan {
        self.report_missing_lenders();
        let sections = Vec::from_iter(Family::ALL.into_iter().filter_map(|it| self.section(it)));
        let Some(choices) = self.choose_within_limits(&sections) else {
            self.plan.close();
            let message =
                "its frontends times its endpoints are past the limit, so it takes no connections";
            let problem = Problem::new(Reason::TooManyEndpoints, "spec.ports", message);
            self.report(problem.with_fix("split the Service"));
            return self.plan;
        };
        let groups =
            (sections.iter()).flat_map(|it| it.groups.iter().map(move |group| (it, group)));
        for ((section, group), choice) in groups.zip(choices) {
            self.fill(section, group, &choice);
        }
        self.plan.steering = self.balancer.steering.and_then(|steering| {
            let shown = Steering {
                ejected: steering.ejected.clone(),
                warming: steering.warming.clone(),
                draining: steering.draining.clone(),
                ..Steering::default()
            };
            (shown != Steering::default()).then(|| shown.into())
        });
        let defence = self.cluster.defences.get(self.id).cloned();
        self.plan.flood = defence.unwrap_or_default().apply(
            (self.service, self.cluster.settings()),
            &mut self.plan.frontends,
            &mut self.plan.problems,
        );
        self.plan
    }

    fn report(&mut self, problem: Problem) {
        if !self.plan.problems.contains(&problem) {
            self.plan.problems.push(problem);
        }
    }

    fn report_missing_lenders(&mut self) {
        let slices = &self.cluster.slice_index;
        for lender in slices.missing_lenders(self.id, self.service) {
            let outcome = match slices.lenders(self.id, self.service)[0] {
                (_, None) => "the Service uses its own endpoints",
                (_, Some(_)) => "the others get its share",
            };
            let message = format!("has no endpoint objects, so {outcome}");
            let path = annotation::path(annotation::SPLIT);
            let problem = Problem::new(Reason::BalancingDegraded, path, message);
            let fix = "name a Service of this namespace that has a cluster IP";
            self.report(problem.with_value(&lender.name).with_fix(fix));
        }
    }

    /// Adds the frontends that the Service wins in a family, as yet without backends.
    fn section(&mut self, family: Family) -> Option<Section> {
        let service = self.service;
        service.cluster_ips[family]?;
        if family == Family::V6 && !self.cluster.has_ipv6() {
            let message =
                "this node has no IPv6, so it does not serve the Service's IPv6 addresses";
            self.report(Problem::new(
                Reason::FamilyNotServed,
                "spec.clusterIPs",
                message,
            ));
            return None;
        }
        self.plan.local_ready[family] = Some(0);
        let outcome = self.cluster.claims.outcome(self.id, service, family);
        for (key, kind) in outcome.lost {
            self.report_conflict(key, kind);
        }
        let mut frontends = vec![0..0; service.ports.len()];
        self.plan.frontends.reserve_exact(outcome.won.len());
        for of_port in outcome.won.chunk_by(|a, b| a.0 == b.0) {
            let start = self.plan.frontends.len();
            frontends[of_port[0].0] = start..start + of_port.len();
            for &(port, key, kind) in of_port {
                self.add_frontend(key, kind, service.ports[port].key());
            }
        }
        let mut groups = ports::group(&service.ports, &self.supplies, family);
        let blocks = (self.cluster).won_blocks((self.id, service), family, &mut self.plan.problems);
        if !blocks.is_empty() {
            for protocol in Protocol::ALL {
                let start = self.plan.frontends.len();
                for block in blocks.iter().filter(|it| it.key.protocol == protocol) {
                    self.add_frontend(block.key, block.kind, block.restricted_as);
                }
                frontends.push(start..self.plan.frontends.len());
            }
            let places = service.ports.len()..frontends.len();
            let served = places.filter(|&place| !frontends[place].is_empty());
            groups.push(ports::of_ranges(served, &self.supplies));
        }
        Some(Section {
            family,
            frontends,
            groups,
        })
    }

    fn add_frontend(&mut self, key: FrontendKey, kind: FrontendKind, port: PortKey) {
        let sources = self.plan.sources.as_ref();
        let guard = sources.and_then(|it| it.guard(kind, port));
        self.plan.frontends.push(Frontend {
            masquerade: match kind {
                FrontendKind::ClusterIp => self.cluster.settings().masquerade_all,
                _ => self.service.external_policy == TrafficPolicy::Cluster,
            },
            guard: guard.cloned(),
            limiter: self.limiters.on(&key, kind, port),
            ..Frontend::new(key, kind)
        });
    }

    fn report_conflict(&mut self, key: FrontendKey, kind: FrontendKind) {
        let Some(winner) = self.cluster.winner(&key) else {
            return;
        };
        let (field, frontend) = match kind {
            FrontendKind::ClusterIp => ("spec.clusterIPs", key.to_string()),
            FrontendKind::LoadBalancerIp => ("status.loadBalancer.ingress", key.to_string()),
            FrontendKind::ExternalIp => ("spec.externalIPs", key.to_string()),
            FrontendKind::NodePort => (
                "spec.ports",
                format!("{} NodePort {}/{}", key.family(), key.port, key.protocol),
            ),
        };
        let message = format!("{frontend} goes to Service {winner}, whose claim to it comes first");
        let fix = "give one of the two another address or port";
        self.report(Problem::new(Reason::FrontendConflict, field, message).with_fix(fix));
    }

    /// One choice for each group of each section, or `None` if the Service is past a limit.
    fn choose_within_limits(&mut self, sections: &[Section]) -> Option<Vec<Choice>> {
        let to_look_at = sections.iter().flat_map(|section| {
            let leads = section.groups.iter().flat_map(|group| &group.leads);
            let slices = leads.map(|&(index, _)| self.supplies[index as usize].slice);
            slices.map(|slice| slice.endpoints_of(section.family).len())
        });
        if to_look_at.sum::<usize>() > HEAVIEST {
            return None;
        }
        let (mut choices, mut hairpins) = (Vec::new(), HashSet::<IpAddr>::default());
        for section in sections {
            let mut local_ready = HashSet::default();
            for group in &section.groups {
                let leads = group.leads.iter();
                let leads = leads.map(|&(index, port)| (self.supplies[index as usize], port));
                let candidates = selection::candidates(leads, section.family);
                for candidate in &candidates {
                    if candidate.endpoint.placement != Placement::OtherNode {
                        hairpins.insert(candidate.endpoint.address);
                    }
                    if candidate.is_local() && candidate.is_ready() {
                        local_ready.insert(candidate.endpoint.address);
                    }
                }
                let choice = self.choose(group, &candidates);
                self.weight += self.weigh(section, group, &choice);
                if self.weight > HEAVIEST {
                    return None;
                }
                choices.push(choice);
            }
            self.plan.local_ready[section.family] = Some(local_ready.len() as u32);
        }
        self.plan.hairpins = hairpins.into_iter().collect();
        self.plan.hairpins.sort_unstable();
        Some(choices)
    }

    fn choose(&mut self, group: &PortGroup, candidates: &[Candidate]) -> Choice {
        let zone = self.cluster.node().zone.as_deref();
        let mut everywhere = selection::cluster_backends(candidates, zone);
        let policies = [self.service.internal_policy, self.service.external_policy];
        let mut local = if policies.contains(&TrafficPolicy::Local) {
            selection::local_backends(candidates)
        } else {
            Chosen::default()
        };
        if everywhere.truncate(MOST_BACKENDS) | local.truncate(MOST_BACKENDS) {
            let message = format!(
                "a port has more than {MOST_BACKENDS} endpoints, and the rest get no traffic"
            );
            self.report(Problem::new(
                Reason::TooManyEndpoints,
                "spec.ports",
                message,
            ));
        }
        if everywhere.backends.is_empty() && candidates.iter().any(|it| it.endpoint.ready) {
            let message = "every ready endpoint of a port has a weight of 0, so new connections \
                           to that port are rejected";
            let problem = Problem::new(Reason::BalancingDegraded, "", message);
            self.report(problem.with_fix("give some endpoints a weight above 0"));
        }
        let has_udp = group.targets.iter().any(|target| self.has_udp(target));
        let serving = has_udp.then(|| selection::serving_backends(candidates));
        let serving = serving.filter(|serving| *serving != everywhere.backends);
        Choice {
            everywhere,
            local,
            serving,
        }
    }

    fn has_udp(&self, target: &Target) -> bool {
        (target.ports.iter()).any(|&index| self.protocol_of(index) == Protocol::Udp)
    }

    /// `index` is one into [`Section::frontends`].
    fn protocol_of(&self, index: usize) -> Protocol {
        let ports = &self.service.ports;
        (ports.get(index)).map_or_else(|| Protocol::ALL[index - ports.len()], |it| it.protocol)
    }

    /// FTP and SIP open further connections to a range, which must reach the pod that the first one
    /// did. So a Service that has ranges pins a client once for all its ports.
    fn affinity_of(&self, index: usize) -> Option<Affinity> {
        let timeout = self.affinity?;
        Some(match self.service.port_ranges.is_empty() {
            true => Affinity::new(self.id, &self.service.ports[index], timeout),
            false => Affinity::for_all_ports(self.id, timeout),
        })
    }

    /// What the group's frontends cost the kernel and the daemon, counted in backends.
    fn weigh(&self, section: &Section, group: &PortGroup, choice: &Choice) -> usize {
        let (everywhere, local) = (
            choice.everywhere.backends.len(),
            choice.local.backends.len(),
        );
        let copies = if self.affinity.is_some() { 2 } else { 1 };
        let weigh_frontend = |frontend: &Frontend| {
            let backends = match (frontend.kind, self.policy_of(frontend.kind)) {
                (_, TrafficPolicy::Cluster) => everywhere,
                (FrontendKind::ClusterIp, TrafficPolicy::Local) => local,
                (_, TrafficPolicy::Local) => everywhere + local,
            };
            FRONTEND_WEIGHT + backends * copies
        };
        let weigh_target = |target: &Target| {
            let places = target
                .ports
                .iter()
                .map(|&index| section.frontends[index].clone());
            let frontends = places.flat_map(|place| &self.plan.frontends[place]);
            let is_used = frontends.clone().next().is_some();
            let serving = choice
                .serving
                .as_ref()
                .filter(|_| is_used && self.has_udp(target));
            // A UDP port keeps a list of its serving endpoints even if no frontend draws from it.
            let unshared = if is_used && self.has_udp(target) {
                everywhere
            } else {
                0
            };
            let drawn = frontends.map(weigh_frontend).sum::<usize>();
            drawn.max(unshared) + serving.map_or(0, Vec::len)
        };
        group.targets.iter().map(weigh_target).sum()
    }

    fn policy_of(&self, kind: FrontendKind) -> TrafficPolicy {
        match kind {
            FrontendKind::ClusterIp => self.service.internal_policy,
            _ => self.service.external_policy,
        }
    }

    /// Gives the group's frontends their backends.
    fn fill(&mut self, section: &Section, group: &PortGroup, choice: &Choice) {
        let Choice {
            everywhere,
            local,
            serving,
        } = choice;
        let starved = !everywhere.backends.is_empty() && local.backends.is_empty();
        let ports = group
            .targets
            .iter()
            .map(|it| it.ports.len() as u32)
            .sum::<u32>();
        let starved_ports = |policy| ports * u32::from(starved && policy == TrafficPolicy::Local);
        self.plan.no_local_internal[section.family] += starved_ports(self.service.internal_policy);
        self.plan.no_local_external[section.family] += starved_ports(self.service.external_policy);

        let balancer = self.balancer;
        let chosen = [everywhere, local];
        let shares = chosen.map(|chosen| balancer.shares(chosen));
        for target in &group.targets {
            // Each is made only if some frontend uses it, because only then has it been weighed.
            let shares = &shares;
            let whole = [EVERYWHERE, LOCAL]
                .map(|it| LazyCell::new(move || balancer.pool(chosen[it], &shares[it], target)));
            let whole = &whole;
            let healthy = [EVERYWHERE, LOCAL].map(|it| {
                LazyCell::new(move || balancer.healthy_part(chosen[it], &whole[it], target))
            });
            let serving = LazyCell::new(|| match serving {
                Some(serving) => on_target(serving, target),
                None => whole[EVERYWHERE].backends.clone(),
            });
            for &index in &target.ports {
                let (protocol, affinity) = (self.protocol_of(index), self.affinity_of(index));
                let fails_over = self.plan.fails_over && protocol == Protocol::Tcp;
                // The pool to use, and the whole one if that differs.
                let pools = |route: usize| -> (Pool, Option<Arc<Pool>>) {
                    match fails_over.then(|| healthy[route].clone()).flatten() {
                        Some(part) => (part, Some(Arc::new(whole[route].clone()))),
                        None => (whole[route].clone(), None),
                    }
                };
                for place in section.frontends[index].clone() {
                    let kind = self.plan.frontends[place].kind;
                    let is_local = self.policy_of(kind) == TrafficPolicy::Local;
                    let frontend = &mut self.plan.frontends[place];
                    let only_local = is_local && kind == FrontendKind::ClusterIp;
                    let (pool, whole) = pools(if only_local { LOCAL } else { EVERYWHERE });
                    (frontend.backends, frontend.table) = (pool.backends, pool.table);
                    frontend.whole = whole;
                    if is_local && !only_local {
                        let (pool, whole) = pools(LOCAL);
                        frontend.local_backends = Some(pool.backends);
                        (frontend.local_table, frontend.local_whole) = (pool.table, whole);
                    }
                    frontend.drops = is_local && starved;
                    frontend.affinity = affinity;
                    frontend.serving = (protocol == Protocol::Udp).then(|| Arc::clone(&serving));
                }
            }
        }
    }
}
