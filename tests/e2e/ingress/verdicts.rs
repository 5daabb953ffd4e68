//! The early drop never changes a verdict: the same frames reach the pod with it and without.

use std::net::SocketAddr;

use serde_json::json;

use super::frames::{Packet, Shape, Traits, Wire, Witness};
use super::{Kind, hooked, wait_for_early_drop, wait_for_hooks};
use crate::rig::*;
use crate::source_ranges::{Site, guarded, listed, unlisted};

/// Where a packet ends.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum End {
    Card,
    Node,
    Pod,
}

pub struct Case {
    name: String,
    pub packet: Packet,
    /// With everything in place. What a missing stage would drop, the next one does.
    pub end: End,
    is_denied: bool,
}

/// A Service guarded on port 80, and one open on port 81 of the same addresses.
pub fn neighbours() -> [Service; 2] {
    let web = guarded("web", 1).external_local();
    let open = Service::new("open", 2).ports(&[(Protocol::Udp, 81)]);
    let ingress = Family::BOTH.map(|family| json!({"ip": web.lb(family).ip()}));
    let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
    [web, open.load_balancer().external_local().patch(status)]
}

pub fn cases(web: &Service) -> Vec<Case> {
    use {End::*, Shape::*};
    let mut cases = Vec::new();
    for family in Family::BOTH {
        let unless_extended = family.pick(Card, Node);
        let shapes = [
            ("plain", Plain, Card, Pod),
            ("SYN", Syn, Card, Pod),
            ("options", Options, unless_extended, Pod),
            ("fragments", Fragments, unless_extended, Pod),
            (
                "last fragment first",
                LastFragmentFirst,
                unless_extended,
                Pod,
            ),
            ("priority tag", Tagged(0), Node, Pod),
            ("another VLAN", Tagged(7), Node, Node),
            ("another host", ForAnotherHost, Node, Node),
        ];
        for (name, shape, denied, admitted) in shapes {
            let aims = [
                (unlisted(family), 80, denied),
                (listed(family), 80, admitted),
                (unlisted(family), 81, admitted),
            ];
            // Port 81 is served on UDP alone.
            for (source, port, end) in aims.into_iter().filter(|it| (shape, it.1) != (Syn, 81)) {
                let packet = Packet {
                    source: SocketAddr::new(source, 1000 + cases.len() as u16),
                    target: SocketAddr::new(web.lb(family).ip(), port),
                    shape,
                };
                let name = format!("{name} from {source} to port {port}");
                let is_denied = (source, port) == (unlisted(family), 80);
                cases.push(Case {
                    name,
                    packet,
                    end,
                    is_denied,
                });
            }
        }
    }
    cases
}

/// Exactly the cases that `should_pass` reach the witness.
#[track_caller]
pub fn assert_passed(witness: &Witness, cases: &[Case], should_pass: impl Fn(&Case) -> bool) {
    eventually_eq("no case to be astray", Vec::new(), || {
        let ports = witness.ports();
        let seen = |case: &Case| ports.contains(&case.packet.source.port());
        let astray = cases.iter().filter(|it| seen(it) != should_pass(it));
        astray.map(|it| (&it.name, it.end)).collect()
    });
}

/// `dies_early` is asked about the denied packets that look untagged and are for this host.
fn send_every_case(kind: Option<Kind>, args: &[&str], dies_early: impl Fn(Traits) -> bool) {
    let services = neighbours();
    let flag = kind.map_or("--ingress-interfaces=none", Kind::flag);
    let site = Site::start(&services, &[&[flag], args].concat());
    let (wire, cases) = (Wire::to_node(&site.lab), cases(&services[0]));
    if dies_early(Shape::Syn.traits()) {
        wait_for_early_drop(&site, &wire, &services[0]);
    }
    let stack = Witness::past(kind, site.netns());
    let pod = Witness::on_arrival(&site.lab.pod("a").netns);
    cases.iter().for_each(|case| wire.send(&case.packet));
    assert_passed(&stack, &cases, |case| {
        let traits = case.packet.shape.traits();
        if kind == Some(Kind::Nftables) {
            // The IP stack takes no frame for another host or VLAN, and knows no priority tag.
            let is_taken = !traits.for_another_host && traits.tag.unwrap_or(0) == 0;
            return is_taken && !(case.is_denied && dies_early(traits));
        }
        // A veth carries the tag beside the frame, as a card does that strips it.
        let shows_tag = traits.tag.is_some() && kind != Some(Kind::Xdp);
        let is_plainly_ours = !shows_tag && !traits.for_another_host;
        !(case.is_denied && is_plainly_ours && dies_early(traits))
    });
    assert_passed(&pod, &cases, |case| case.end == End::Pod);
}

#[test]
fn by_default_only_what_cannot_be_a_reply_dies_early_and_the_rest_arrive() {
    for kind in Kind::all() {
        let asks_conntrack = kind.asks_conntrack();
        send_every_case(Some(kind), &[], |traits| {
            traits.tcp_flags.is_some() || (asks_conntrack && !traits.fragmented)
        });
    }
}

#[test]
fn a_stateless_early_drop_takes_every_denied_packet_that_it_can_read() {
    for kind in Kind::all() {
        send_every_case(Some(kind), &["--early-drop-stateless"], |traits| {
            kind == Kind::Nftables || !traits.fragmented
        });
    }
}

#[test]
fn without_an_early_drop_the_same_frames_arrive() {
    send_every_case(None, &[], |_| false);
}

/// The kernel would drop these on entering any `inet` ingress chain, even an empty one.
#[test]
fn no_kind_loses_ipv6_fragments_that_begin_with_an_extension_header() {
    let web = guarded("web", 1).external_local();
    for kind in Kind::all() {
        let site = Site::start([&web], &[kind.flag()]);
        let (pod, wire) = (
            Witness::on_arrival(&site.lab.pod("a").netns),
            Wire::to_node(&site.lab),
        );
        wait_for_early_drop(&site, &wire, &web);
        for (source, port) in [(unlisted(V6), 1000), (listed(V6), 1001)] {
            wire.send(&Packet {
                source: SocketAddr::new(source, port),
                target: web.lb(V6),
                shape: Shape::FragmentedOptions,
            });
        }
        eventually("the admitted packet", || pod.ports().contains(&1001));
        assert!(!pod.ports().contains(&1000));
    }
}

#[test]
fn a_policys_feed_is_dropped_early_but_not_the_nodes_that_it_names() {
    let feed = |ranges: &[&str]| list("feed", ranges);
    let web = Service::new("web", 1).load_balancer();
    for kind in Kind::all() {
        let site = Site::start([&web], &[kind.flag(), "--node-cidrs=10.0.0.0/24"]);
        site.files.apply(feed(&["192.0.2.128/25", "10.0.0.0/8"]));
        site.files.apply(policy("feed", json!({"deny": ["feed"]})));
        wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
        site.assert_verdict(V4.bridge_ip(1), web.lb(V4), true);
        site.assert_verdict("10.9.9.9", web.lb(V4), false);

        site.files.apply(feed(&["10.0.0.0/8"]));
        site.lab
            .client(unlisted(V4))
            .tcp(web.lb(V4))
            .wait_for_pod("a");
    }
}

#[test]
fn a_bridge_is_hooked_and_forwards_other_hosts_frames_untouched() {
    Kind::all().into_iter().for_each(bridge_the_uplink);
}

fn bridge_the_uplink(kind: Kind) {
    let web = guarded("web", 1).external_local();
    let site = Site::start([&web], &[kind.flag()]);
    let (node, guest) = (site.netns(), Netns::new());
    node.link("guest", &guest, "eth0");
    // Otherwise bridged frames meet the check before DNAT, as they meet any prerouting rule.
    if std::path::Path::new("/proc/sys/net/bridge").exists() {
        node.sysctl("bridge/bridge-nf-call-iptables", "0");
    }
    node.ip("link add br0 up type bridge
         link set eth0 master br0
         link set guest master br0
         address flush dev eth0
         address add 10.0.0.11/24 dev br0
         route replace default via 10.0.0.1");
    eventually_eq("the hook to move", vec!["br0".to_owned()], || {
        hooked(&site).into_keys().collect()
    });
    let wire = Wire::new((&site.lab.outside, "eth0"), (node, "br0"));
    wait_for_early_drop(&site, &wire, &web);

    let witness = Witness::at_ingress(&guest, "eth0", 0);
    Wire::new((&site.lab.outside, "eth0"), (&guest, "eth0")).send(&Packet {
        source: SocketAddr::new(unlisted(V4), 1000),
        target: web.lb(V4),
        shape: Shape::Plain,
    });
    eventually_eq("the guest to get its frame", [1000].into(), || {
        witness.ports()
    });
}

/// With `br_netfilter`, a bridge receives a frame only after its translation.
#[test]
fn a_node_whose_address_is_on_a_bridge_has_the_same_verdicts_and_says_what_drops() {
    // Its backend is another Service's guarded frontend, which the client did not dial.
    let (web, relay) = (guarded("web", 1), Service::new("relay", 2).load_balancer());
    for bridge_calls_netfilter in ["1", "0"] {
        let lab = Lab::new();
        let node = lab.node().netns.clone();
        node.ip("link add br0 up type bridge
             link set eth0 master br0
             address flush dev eth0
             address add 10.0.0.11/24 dev br0
             route replace default via 10.0.0.1");
        node.sysctl("bridge/bridge-nf-call-iptables", bridge_calls_netfilter);
        lab.outside.ip("neighbour flush all");
        let behind = SocketAddr::new(lab.pod("b").ip(V4), lab::POD_PORT);
        let shadow = Service::new("shadow", 3)
            .only(V4)
            .load_balancer()
            .ranges(["203.0.113.0/24"]);
        let shadow = (shadow.ports(&[(Protocol::Tcp, behind.port())]))
            .patch(json!({"status": {"loadBalancer": {"ingress": [{"ip": behind.ip()}]}}}));
        let site = Site::start_in(lab, [&web, &shadow], &[]);
        site.files.apply_all(relay.with_slices([site.lab.pod("b")]));

        wait_for_hooks(&site, Kind::Nftables, &["br0"]);
        wait_for_early_drop(
            &site,
            &Wire::new((&site.lab.outside, "eth0"), (&node, "br0")),
            &web,
        );
        site.assert_guarded(web.lb(V4));
        site.lab
            .client(unlisted(V4))
            .tcp(relay.lb(V4))
            .wait_for_pod("b");
    }
}

#[test]
#[ignore = "needs VLAN devices (8021q)"]
fn a_vlan_device_is_hooked_and_its_parent_leaves_it_alone() {
    let web = guarded("web", 1).external_local();
    let site = Site::start([&web], &["--ingress-interfaces=eth0*"]);
    site.netns()
        .ip("link add link eth0 name eth0.7 up type vlan id 7
         address add 10.7.0.11/24 dev eth0.7");
    eventually("the VLAN to be hooked", || hooked(&site).len() == 2);
    let parent = Witness::past_bpf(site.netns(), "eth0");
    let stack = Witness::on_arrival(site.netns());
    let pod = Witness::on_arrival(&site.lab.pod("a").netns);
    for (source, port) in [(unlisted(V4), 1000), (listed(V4), 1001)] {
        Wire::to_node(&site.lab).send(&Packet {
            source: SocketAddr::new(source, port),
            target: web.lb(V4),
            shape: Shape::With(Traits {
                tag: Some(7),
                ..Shape::Syn.traits()
            }),
        });
    }
    eventually_eq("the listed source's packet", [1001].into(), || pod.ports());
    assert_eq!(parent.ports(), [1000, 1001].into());
    assert!(!stack.ports().contains(&1000));
}
