//! Runs the real program in the kernel on single frames, and compares it with the policy.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use fastrand::Rng;
use ipnet::IpNet;

use super::{Drops, Hook, Program, Writer};
use crate::dataplane::early::EarlySettings;
use crate::dataplane::early::guarded::{GuardGroup, GuardedService, NodeAddresses};
use crate::firewall::fixtures::{self, guard, naming, of_policy, ranges as networks};
use crate::firewall::{Guard, ListState, Lists, Role, Standing, Test};
use crate::host::with_shipped_capabilities;
use crate::model::{Action, Family, FrontendKey, ListName, ObjectId, Protocol, Ranges, Span};

struct Node {
    program: Program,
    writer: Writer,
    drops: Drops,
}

impl Node {
    fn new() -> Self {
        let program = with_shipped_capabilities(|| Program::load(Hook::Tcx, None)).unwrap();
        Self::with(program.expect("BPF needs root"), &EarlySettings::default())
    }

    fn with(mut program: Program, settings: &EarlySettings) -> Self {
        let (writer, drops) = program.take_maps(settings).unwrap();
        writer.set_node(NodeAddresses::default());
        Self {
            program,
            writer,
            drops,
        }
    }

    fn guard(&self, number: u32, frontends: &[FrontendKey], guard: Arc<Guard>) {
        self.guard_groups(number, [(frontends, guard)]);
    }

    /// The frontends of a group share one guard.
    fn guard_groups<const N: usize>(&self, number: u32, groups: [(&[FrontendKey], Arc<Guard>); N]) {
        let frontends = (groups.into_iter())
            .flat_map(|(frontends, guard)| frontends.iter().map(move |it| (*it, guard.clone())));
        let service = GuardedService {
            number,
            id: Arc::new(ObjectId::new("default", "web")),
            groups: GuardGroup::gather(frontends.collect()),
        };
        self.writer
            .set_service(Arc::new(service), Default::default());
    }

    fn wait_for_writer(&self) {
        let began = Instant::now();
        while self.drops.pauses.any() {
            assert!(began.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// A TCP packet is a SYN.
    fn drops(&mut self, source: IpAddr, target: FrontendKey) -> bool {
        // The kernel takes the frame to have come in on loopback, whose address is zeros.
        let link = PacketBuilder::ethernet2([2; 6], [0; 6]);
        let network = match (source, target.address) {
            (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
            _ => panic!("the families differ"),
        };
        let mut frame = Vec::new();
        let written = match target.protocol {
            Protocol::Tcp => (network.tcp(4000, target.port, 1, 1024).syn()).write(&mut frame, &[]),
            _ => network.udp(4000, target.port).write(&mut frame, &[]),
        };
        written.unwrap();
        self.program.drops_frame(&frame)
    }
}

fn frontend(address: &str, protocol: Protocol) -> FrontendKey {
    FrontendKey {
        address: address.parse().unwrap(),
        protocol,
        port: 80,
        span: Span::Declared,
    }
}

fn frontends() -> [FrontendKey; 2] {
    ["203.0.113.1", "2001:db8:1::1"].map(|address| frontend(address, Protocol::Tcp))
}

fn admitting(admitted: &Ranges) -> Arc<Guard> {
    guard([fixtures::admitting(admitted)])
}

fn denying(list: &ListName) -> Arc<Guard> {
    guard([naming(Role::Deny, std::slice::from_ref(list))])
}

/// Half of them are so close to the ends of the address space, or of a half of an IPv6 address,
/// that ranges meet there.
fn random_address(rng: &mut Rng, family: Family) -> IpAddr {
    let landmark = [0, 1 << 31, 1 << 63, 1 << 64, 1 << 127][rng.usize(..5)];
    let bits: u128 = match rng.bool() {
        true => rng.u128(..),
        false => u128::wrapping_add_signed(landmark, rng.i128(-2000..2000)),
    };
    match family {
        Family::V4 => Ipv4Addr::from_bits(bits as u32).into(),
        Family::V6 => Ipv6Addr::from_bits(bits).into(),
    }
}

fn random_ranges(rng: &mut Rng) -> Ranges {
    let count = [0, 1, 8, 16, 32, 33, 300, 5000][rng.usize(..8)];
    let mut network = |family| {
        let host = IpNet::from(random_address(rng, family));
        let most_host_bits = if count < 40 { host.prefix_len() } else { 3 };
        let length = host.prefix_len() - rng.u8(..=most_host_bits);
        IpNet::new(host.addr(), length).unwrap()
    };
    let both = (0..count).flat_map(|_| Family::ALL.map(&mut network));
    Ranges::new(Vec::from_iter(both))
}

fn random_guard(rng: &mut Rng, names: &[ListName]) -> Arc<Guard> {
    let mut tests = Vec::new();
    if rng.u8(..3) == 0 {
        tests.push(fixtures::admitting(&random_ranges(rng)));
    }
    for _ in 0..rng.usize(..3) {
        let role = [Role::Allow, Role::Deny][rng.usize(..2)];
        let lists = Vec::from_iter(names.iter().filter(|_| rng.bool()).take(2).cloned());
        let except = Vec::from_iter(rng.choice(names).filter(|_| rng.u8(..3) == 0).cloned());
        tests.push(match (rng.u8(..3), role) {
            (0, _) => of_policy(role, &lists, &except),
            (1, Role::Allow) => Test {
                own: fixtures::admitting(&random_ranges(rng)).own,
                ..naming(role, &lists)
            },
            _ => naming(role, &lists),
        });
    }
    guard(tests)
}

#[test]
fn the_program_drops_exactly_the_syns_that_the_guard_refuses_through_any_edits() {
    let (mut node, mut rng) = (Node::new(), Rng::with_seed(12));
    let names = ["a", "b", "c"].map(ListName::from);
    let mut lists = Lists::default();
    let edit = |node: &Node, lists: &mut Lists, name: &ListName, addresses: Ranges| {
        lists.set(name.clone(), ListState::of_addresses(addresses.clone()));
        node.writer.set_list(name.clone(), Some(addresses));
    };
    for name in &names {
        edit(&node, &mut lists, name, random_ranges(&mut rng));
    }
    let (mut guard, mut addresses) = (Arc::<Guard>::default(), NodeAddresses::default());
    let mut verdicts = [0, 0];
    for round in 0..150 {
        match rng.u8(..4) {
            0 => {
                let name = &names[rng.usize(..names.len())];
                edit(&node, &mut lists, name, random_ranges(&mut rng));
            }
            1 => {
                addresses.cluster_sources = random_ranges(&mut rng);
                node.writer.set_node(addresses.clone());
            }
            _ => {
                guard = random_guard(&mut rng, &names);
                node.guard(1, &frontends(), guard.clone());
            }
        }
        node.wait_for_writer();
        for target in frontends().into_iter().cycle().take(200) {
            let source = random_address(&mut rng, target.family());
            let standing = match addresses.cluster_sources.contains(source) {
                true => Standing::Member,
                false => Standing::Outsider,
            };
            let mut findings = guard.findings(Action::Enforce, source, standing, &lists);
            let passes = findings.all(|finding| finding.admits);
            assert_eq!(
                node.drops(source, target),
                !passes,
                "{source}, round {round}"
            );
            verdicts[usize::from(passes)] += 1;
        }
    }
    assert!(verdicts.iter().all(|&count| count > 3000), "{verdicts:?}");
    assert_eq!(node.drops.totals(|_| true)[&1].packets, verdicts[0]);
}

#[test]
fn a_list_of_half_a_million_holds_and_stops_dropping_the_moment_it_is_edited() {
    const ENTRIES: u32 = 500_000;
    let host = |family, number: u32| match family {
        Family::V4 => IpAddr::from(Ipv4Addr::from_bits((20 << 24) + number)),
        Family::V6 => Ipv6Addr::from_bits((0x2001 << 112) + u128::from(number)).into(),
    };
    let every_other = |first: u32| {
        let numbers = (first..).step_by(2).take(ENTRIES as usize);
        let hosts = numbers.flat_map(|it| Family::ALL.map(|family| host(family, it).into()));
        Ranges::new(Vec::from_iter(hosts))
    };
    let (mut node, feed) = (Node::new(), ListName::from("feed"));
    let (even, odd) = (every_other(0), every_other(1));
    node.writer.set_list(feed.clone(), Some(even));
    node.guard(1, &frontends(), denying(&feed));
    node.wait_for_writer();
    let dropped = |node: &mut Node, parity: u32| {
        let numbers = (0..ENTRIES).step_by(4999).chain([ENTRIES - 1]);
        let packets = numbers.flat_map(|it| frontends().map(|target| (2 * it + parity, target)));
        let dropped = packets.filter(|&(it, target)| node.drops(host(target.family(), it), target));
        dropped.count()
    };
    assert_eq!([0, 1].map(|parity| dropped(&mut node, parity)), [204, 0]);

    node.writer.set_list(feed, Some(odd));
    assert_eq!(dropped(&mut node, 0), 0);
    node.wait_for_writer();
    assert_eq!([0, 1].map(|parity| dropped(&mut node, parity)), [0, 204]);
}

#[test]
fn a_list_that_is_not_known_refuses_nobody_here() {
    let (mut node, office) = (Node::new(), ListName::from("office"));
    let check = guard([naming(Role::Allow, std::slice::from_ref(&office))]);
    let (stranger, target) = ([198, 51, 100, 7].into(), frontends()[0]);
    node.guard(1, &[target], check);
    for list in [None, Some(networks(&["192.0.2.0/24"])), None] {
        node.writer.set_list(office.clone(), list.clone());
        node.wait_for_writer();
        assert_eq!(node.drops(stranger, target), list.is_some());
    }
}

#[test]
fn a_remembered_refusal_holds_only_for_its_own_guard_and_until_an_edit() {
    let (mut node, feed) = (Node::new(), ListName::from("feed"));
    let source = IpAddr::from([192, 0, 2, 7]);
    let [refusing, admitting_it] =
        ["203.0.113.1", "203.0.113.2"].map(|it| frontend(it, Protocol::Tcp));
    let listed = networks(&["192.0.2.0/24"]);
    node.writer.set_list(feed.clone(), Some(listed.clone()));
    node.guard_groups(
        1,
        [
            (&[refusing], denying(&feed)),
            (&[admitting_it], admitting(&listed)),
        ],
    );
    node.wait_for_writer();
    let dropped = [refusing, refusing, admitting_it, refusing].map(|it| node.drops(source, it));
    assert_eq!(dropped, [true, true, false, true]);

    node.writer.set_list(feed, Some(networks(&[])));
    assert!(!node.drops(source, refusing));
    node.wait_for_writer();
    assert!(!node.drops(source, refusing));
    assert_eq!(Vec::from_iter(node.drops.sources()), [(1, source, 3)]);
}

#[test]
fn a_frontend_that_passes_to_another_service_keeps_the_new_guard() {
    let (mut node, target) = (Node::new(), frontends()[0]);
    let sources = [[192, 0, 2, 1], [192, 0, 2, 2]].map(IpAddr::from);
    node.guard(1, &[target], admitting(&networks(&["192.0.2.1/32"])));
    node.guard(2, &[target], admitting(&networks(&["192.0.2.2/32"])));
    node.guard(1, &[], Arc::default());
    node.wait_for_writer();
    assert_eq!(sources.map(|it| node.drops(it, target)), [true, false]);
    node.guard(2, &[], Arc::default());
    node.wait_for_writer();
    assert_eq!(sources.map(|it| node.drops(it, target)), [false, false]);
}

#[test]
fn a_node_port_is_guarded_on_its_addresses_unless_another_guard_comes_first() {
    let mut node = Node::new();
    node.writer.set_node(NodeAddresses {
        node_ports: networks(&["10.0.0.1/32", "10.0.0.2/32"]),
        ..NodeAddresses::default()
    });
    let targets = ["10.0.0.1", "10.0.0.2", "10.0.0.3"].map(|it| frontend(it, Protocol::Tcp));
    let node_port = FrontendKey::node_port(Family::V4, Protocol::Tcp, 80);
    node.guard(1, &[node_port], admitting(&networks(&[])));
    node.guard(2, &[targets[1]], Arc::default());
    node.wait_for_writer();
    let dropped = targets.map(|target| node.drops([192, 0, 2, 7].into(), target));
    assert_eq!(dropped, [true, false, false]);
}

#[test]
fn without_conntrack_only_the_stateless_flag_drops_what_could_be_a_reply() {
    for stateless in [false, true] {
        let settings = EarlySettings {
            stateless,
            ..EarlySettings::default()
        };
        let mut node = Node::with(
            Program::load_without_conntrack(Hook::Tc).unwrap(),
            &settings,
        );
        node.writer.set_node(NodeAddresses {
            own: networks(&["10.0.0.1/32"]),
            ..NodeAddresses::default()
        });
        let targets = [
            frontend("203.0.113.1", Protocol::Tcp),
            frontend("203.0.113.1", Protocol::Udp),
            frontend("10.0.0.1", Protocol::Udp),
        ];
        node.guard(1, &targets, admitting(&networks(&[])));
        node.wait_for_writer();
        let dropped = targets.map(|target| node.drops([192, 0, 2, 7].into(), target));
        assert_eq!(dropped, [true, stateless, false]);
    }
}
