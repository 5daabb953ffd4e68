//! Random frames meet the same fate, and are counted alike, with each early drop and with none.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use fastrand::Rng;

use super::frames::{ACK, Packet, RST, SYN, Shape, Traits, Wire, Witness};
use super::verdicts::neighbours;
use super::{Kind, wait_for_hooks};
use crate::rig::*;
use crate::source_ranges::{Site, guarded, listed};

const PORTS: std::ops::Range<u16> = 20_000..21_500;

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn random_traits(rng: &mut Rng) -> Traits {
    let flags = pick(rng, &[SYN, SYN, SYN, ACK, SYN | ACK, RST, SYN | RST, 0]);
    Traits {
        tcp_flags: rng.bool().then_some(flags),
        options: pick(rng, &[0, 0, 0, 1, 3, 6]),
        hop_by_hop: rng.u8(..5) == 0,
        fragmented: rng.u8(..5) == 0,
        last_fragment_first: rng.bool(),
        tag: (rng.u8(..8) == 0).then(|| pick(rng, &[0, 7])),
        for_another_host: rng.u8(..12) == 0,
    }
}

#[derive(Debug)]
struct Fate {
    reached_the_pod: BTreeSet<u16>,
    tracked: BTreeSet<u16>,
    died_early: usize,
}

struct Trial {
    services: Vec<Service>,
    packets: Vec<Packet>,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let [web, open] = neighbours();
        let annotated = |name, number, key: &str, value| {
            let service = guarded(name, number).external_local();
            service.annotation(&format!("kube-sluice/{key}"), value)
        };
        let everywhere = annotated("everywhere", 3, "source-ranges-scope", "all");
        let holed = annotated(
            "holed",
            4,
            "deny-source-ranges",
            "192.0.2.64/27,2001:db8::40/123",
        );
        let audited = annotated("audited", 5, "source-ranges-action", "audit");
        let mut rng = Rng::with_seed(seed);
        let packets = PORTS.map(|port| {
            let family = pick(&mut rng, &Family::BOTH);
            let on_the_node =
                |service: &Service| SocketAddr::new(family.bridge_ip(11), service.node_port());
            let targets = [
                web.lb(family),
                SocketAddr::new(web.lb(family).ip(), 81),
                on_the_node(&web),
                everywhere.lb(family),
                on_the_node(&everywhere),
                holed.lb(family),
                audited.lb(family),
            ];
            let (mut traits, target) = (random_traits(&mut rng), pick(&mut rng, &targets));
            // XDP cannot see a tag that is stripped, and so counts frames that the node would
            // have ignored. Only a Service whose counts are not compared gets other VLANs' frames.
            if target != holed.lb(family) {
                traits.tag = traits.tag.and(Some(0));
            }
            Packet {
                source: SocketAddr::new(family.documentation_ip(rng.u8(1..)), port),
                target,
                shape: Shape::With(traits),
            }
        });
        Self {
            packets: packets.collect(),
            services: vec![web, open, everywhere, holed, audited],
        }
    }

    /// Also returns the site, whose counters take some seconds to be read.
    fn run(&self, kind: Option<Kind>) -> (Fate, Site) {
        let flag = kind.map_or("--ingress-interfaces=none", Kind::flag);
        let site = Site::start(&self.services, &[flag]);
        // nftables counts an invalid packet for certain only if it is for the node itself.
        for service in [&self.services[0], &self.services[2]] {
            for address in Family::BOTH.map(|family| service.lb(family).ip()) {
                site.netns()
                    .ip(&format!("route add local {address} dev lo"));
            }
        }
        if let Some(kind) = kind {
            wait_for_hooks(&site, kind, &["eth0"]);
        }
        let (wire, pod) = (Wire::to_node(&site.lab), &site.lab.pod("a").netns);
        let stack = Witness::past_the_early_drop(site.netns());
        let arrivals = Witness::on_arrival(pod);
        // The pod's resets would end some conntrack entries sooner than others.
        pod.nft("table inet mute { chain c { type filter hook input priority 0; meta l4proto { tcp, udp } drop; }; }");
        let last = Packet {
            source: SocketAddr::new(listed(V4), PORTS.end),
            target: self.services[0].lb(V4),
            shape: Shape::Plain,
        };
        self.packets
            .iter()
            .chain([&last])
            .for_each(|it| wire.send(it));
        eventually("the last packet", || arrivals.ports().contains(&PORTS.end));

        let ours = |ports: BTreeSet<u16>| BTreeSet::from_iter(ports.range(PORTS).copied());
        let entries =
            ["ipv4", "ipv6"].map(|it| site.netns().exec("conntrack", &["-L", "-f", it], ""));
        let tracked = entries.iter().flat_map(|it| it.split_whitespace());
        let tracked = tracked.filter_map(|word| word.strip_prefix("sport=")?.parse().ok());
        let fate = Fate {
            reached_the_pod: ours(arrivals.ports()),
            tracked: ours(tracked.collect()),
            died_early: PORTS.len() - ours(stack.ports()).len(),
        };
        (fate, site)
    }

    /// The packets that are in one set and not in the other.
    fn astray(&self, ours: &BTreeSet<u16>, theirs: &BTreeSet<u16>) -> Vec<Packet> {
        let ports = ours.symmetric_difference(theirs);
        ports
            .map(|port| self.packets[usize::from(port - PORTS.start)])
            .collect()
    }
}

fn denials(site: &Site) -> [[f64; 2]; 2] {
    let counts =
        |service| ["denied_packets_total", "denied_bytes_total"].map(|it| site.metric(it, service));
    ["web", "everywhere"].map(counts)
}

#[test]
fn random_frames_fare_alike_with_every_early_drop_and_with_none() {
    let seed = wait::setting("SLUICE_TEST_SEED", 4);
    let trial = Trial::new(seed);
    let (expected, reference) = trial.run(None);
    assert!(expected.reached_the_pod.len() > 300, "{expected:?}");

    let mut sites = Vec::new();
    for kind in Kind::all() {
        let (fate, site) = trial.run(Some(kind));
        let mut astray = trial.astray(&fate.reached_the_pod, &expected.reached_the_pod);
        astray.extend(trial.astray(&fate.tracked, &expected.tracked));
        assert!(astray.is_empty(), "{kind:?}, seed {seed}: {astray:#?}");
        assert!(
            fate.died_early > expected.died_early + 20,
            "{kind:?}: {fate:?}"
        );
        sites.push(site);
    }
    wait::retry(wait::deadline(), "the denials to be counted alike", || {
        let (expected, counted) = (
            denials(&reference),
            Vec::from_iter(sites.iter().map(denials)),
        );
        match expected[0][0] > 0.0 && counted.iter().all(|it| *it == expected) {
            true => Ok(()),
            false => Err((expected, counted)),
        }
    });
}
