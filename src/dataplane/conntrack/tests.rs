use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::ledger::Disposal::{Audited, Excluded, Keep, Stale};
use super::ledger::{Disposal, Ledger};
use super::suspects::Urgency;
use crate::firewall::fixtures::{self, guard, of_policy, ranges};
use crate::firewall::{LinkPattern, ListState, Role, Test};
use crate::model::Protocol::{Tcp, Udp};
use crate::model::{Action, Backend, Family, FrontendKey, FrontendKind, PerFamily, Protocol, Span};
use crate::netlink::conntrack::{Flow, Selection};
use crate::plan::{Frontend, HostView, NodeRules, NodeView, OutsideLink, PodTest};

const SERVICE: &str = "10.96.0.10:53";
const POD: &str = "10.244.0.2:5353";
const OTHER_POD: &str = "10.244.0.3:5353";

fn frontend(protocol: Protocol, address: &str, backends: &[&str]) -> Frontend {
    let backend = |text: &&str| {
        let backend: SocketAddr = text.parse().unwrap();
        Backend {
            address: backend.ip(),
            port: backend.port(),
        }
    };
    let backends: Arc<[Backend]> = backends.iter().map(backend).collect();
    let address: SocketAddr = address.parse().unwrap();
    let key = FrontendKey {
        address: address.ip(),
        protocol,
        port: address.port(),
        span: Span::Declared,
    };
    Frontend {
        serving: (protocol == Udp).then(|| backends.clone()),
        backends,
        ..Frontend::new(key, FrontendKind::LoadBalancerIp)
    }
}

fn guarded(tests: impl IntoIterator<Item = Test>) -> Frontend {
    Frontend {
        guard: Some(guard(tests)),
        ..frontend(Tcp, SERVICE, &[POD])
    }
}

fn admitting(range: &str, action: Action, judges_open_connections: bool) -> Test {
    Test {
        action,
        judges_open_connections,
        ..fixtures::admitting(&ranges(&[range]))
    }
}

fn policy(role: Role, list: &str) -> Test {
    of_policy(role, &[list.into()], &[])
}

fn edit_list(ledger: &mut Ledger, name: &str, range: &str) {
    let state = ListState::of_addresses(ranges(&[range]));
    ledger.expect_list(name.into(), state.clone());
    ledger.list_changed(&name.into(), Some(&state));
    ledger.sift_lists();
}

fn flow(protocol: Protocol, dialled: &str, server: &str) -> Flow {
    Flow {
        protocol,
        client: "192.0.2.9:4000".parse().unwrap(),
        dialled: dialled.parse().unwrap(),
        server: server.parse().unwrap(),
        answered: false,
        closed: false,
        handshake: crate::flood::Handshake::Done,
        window_scale: None,
        seen_as: "192.0.2.9:4000".parse().unwrap(),
        assured: true,
        began_with_cookie: false,
        zone: None,
        has_reply_zone: false,
        id: 0,
    }
}

fn connection_from(client: &str) -> Flow {
    Flow {
        client: SocketAddr::new(client.parse().unwrap(), 4000),
        answered: true,
        ..flow(Tcp, SERVICE, POD)
    }
}

fn set_node(ledger: &mut Ledger, rules: NodeRules, address: &str) {
    let host = HostView {
        own_addresses: [address.parse().unwrap()].into(),
        outside_links: vec![OutsideLink {
            name: "eth0".into(),
            ..OutsideLink::default()
        }],
        ..HostView::default()
    };
    let node = Arc::new(NodeView::new(rules, host));
    ledger.expect_node(node.clone());
    ledger.node_changed(node);
}

/// Pods are in 10.244.0.0/16.
fn link_to(client: IpAddr) -> Option<String> {
    let is_pod = ranges(&["10.244.0.0/16"]).contains(client);
    Some(if is_pod { "veth1" } else { "eth0" }.into())
}

/// A ledger that serves these frontends, and has had its first sweep.
fn serving(frontends: &[Frontend]) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.service_changed(&[], frontends);
    ledger.resume();
    _ = Family::ALL.map(|family| ledger.take_suspects(family));
    ledger
}

/// The next sweep's verdicts. An entry that none of its dumps would hold is kept.
fn sweep<const N: usize>(ledger: &mut Ledger, flows: [Flow; N]) -> [Disposal; N] {
    let suspects = ledger.take_suspects(Family::V4);
    flows.map(|flow| {
        let dumped = suspects.selections().iter().any(|it| match it {
            Selection::All => true,
            Selection::Udp => flow.protocol == Udp,
            Selection::Unanswered => !flow.answered,
            Selection::Translated => flow.is_translated(),
            other => unreachable!("the cleaner asks for {other:?}"),
        });
        if dumped {
            ledger.judge(&flow, &suspects, link_to)
        } else {
            Keep
        }
    })
}

#[test]
fn a_udp_flow_stays_only_while_its_server_is_a_backend() {
    let ledger = &mut serving(&[]);
    let flows = [
        (SERVICE, POD),
        (SERVICE, OTHER_POD),
        (SERVICE, SERVICE),
        (POD, POD),
    ];
    let flows = flows.map(|(dialled, server)| flow(Udp, dialled, server));
    let (served, empty) = (
        [frontend(Udp, SERVICE, &[POD])],
        [frontend(Udp, SERVICE, &[])],
    );
    ledger.service_changed(&[], &served);
    assert_eq!(sweep(ledger, flows), [Keep, Stale, Stale, Keep]);
    ledger.service_changed(&served, &empty);
    assert_eq!(sweep(ledger, flows), [Stale, Stale, Stale, Keep]);
    ledger.service_changed(&empty, &[]);
    assert_eq!(sweep(ledger, flows), [Stale, Stale, Keep, Keep]);
}

#[test]
fn a_backend_that_gets_no_new_flows_keeps_its_old_ones() {
    let ledger = &mut serving(&[]);
    let drained = Frontend {
        backends: frontend(Udp, SERVICE, &[OTHER_POD]).backends,
        ..frontend(Udp, SERVICE, &[POD, OTHER_POD])
    };
    ledger.service_changed(&[], &[drained]);
    let flows = [flow(Udp, SERVICE, POD), flow(Udp, SERVICE, SERVICE)];
    assert_eq!(sweep(ledger, flows), [Keep, Stale]);
}

#[test]
fn scaling_up_needs_no_sweep_and_a_departed_tcp_backend_only_a_leisurely_one() {
    for (protocol, urgency) in [(Udp, Urgency::Prompt), (Tcp, Urgency::Leisurely)] {
        let one = [frontend(protocol, SERVICE, &[POD])];
        let two = [frontend(protocol, SERVICE, &[POD, OTHER_POD])];
        let mut ledger = serving(&one);
        ledger.service_changed(&one, &two);
        assert_eq!(ledger.urgency(), None);
        ledger.service_changed(&two, &one);
        assert_eq!(ledger.urgency(), Some(urgency));
    }
}

#[test]
fn a_backend_that_returns_during_a_sweep_keeps_its_flows() {
    let (served, empty) = (
        [frontend(Udp, SERVICE, &[POD])],
        [frontend(Udp, SERVICE, &[])],
    );
    let mut ledger = serving(&served);
    ledger.service_changed(&served, &empty);
    let suspects = ledger.take_suspects(Family::V4);
    assert_eq!(
        ledger.judge(&flow(Udp, SERVICE, POD), &suspects, link_to),
        Stale
    );
    ledger.service_changed(&empty, &served);
    assert_eq!(
        ledger.judge(&flow(Udp, SERVICE, POD), &suspects, link_to),
        Keep
    );
}

#[test]
fn a_node_port_claims_only_flows_to_its_addresses() {
    let ledger = &mut serving(&[frontend(Udp, "0.0.0.0:30053", &[POD])]);
    let (first, second) = ("192.0.2.1:30053", "192.0.2.2:30053");
    let flows = [(first, POD), (first, OTHER_POD), (second, second)];
    let flows = flows.map(|(dialled, server)| flow(Udp, dialled, server));
    set_node(ledger, NodeRules::default(), "192.0.2.1");
    assert_eq!(sweep(ledger, flows), [Keep, Stale, Keep]);
    set_node(ledger, NodeRules::default(), "192.0.2.2");
    assert_eq!(sweep(ledger, flows), [Stale, Stale, Stale]);
}

#[test]
fn an_address_frontend_outranks_a_node_port() {
    let external = "192.0.2.1:30053";
    let ledger = &mut serving(&[
        frontend(Udp, "0.0.0.0:30053", &[POD]),
        frontend(Udp, external, &[OTHER_POD]),
    ]);
    set_node(ledger, NodeRules::default(), "192.0.2.1");
    let flows = [flow(Udp, external, POD), flow(Udp, external, OTHER_POD)];
    assert_eq!(sweep(ledger, flows), [Stale, Keep]);
}

#[test]
fn of_tcp_only_an_unanswered_entry_that_leads_to_no_backend_goes() {
    let old = [frontend(Tcp, SERVICE, &[POD])];
    let ledger = &mut serving(&old);
    ledger.service_changed(&old, &[frontend(Tcp, SERVICE, &[OTHER_POD])]);
    let flows = [
        flow(Tcp, SERVICE, SERVICE),
        flow(Tcp, SERVICE, POD),
        flow(Tcp, SERVICE, OTHER_POD),
        connection_from("192.0.2.9"),
    ];
    assert_eq!(sweep(ledger, flows), [Stale, Stale, Keep, Keep]);
}

#[test]
fn a_frontend_that_another_service_has_taken_outlasts_its_old_owner() {
    let old = [frontend(Udp, SERVICE, &[POD])];
    let ledger = &mut serving(&old);
    ledger.service_changed(&[], &[frontend(Udp, SERVICE, &[OTHER_POD])]);
    ledger.service_changed(&old, &[]);
    let flows = [flow(Udp, SERVICE, POD), flow(Udp, SERVICE, OTHER_POD)];
    assert_eq!(sweep(ledger, flows), [Stale, Keep]);
}

#[test]
fn a_narrowed_guard_cuts_names_or_leaves_an_open_connection_as_its_checks_say() {
    let narrow = |action, judges| admitting("192.0.2.0/25", action, judges);
    let lenient = || narrow(Action::Enforce, false);
    let key = frontend(Tcp, SERVICE, &[]).key;
    for (new, verdict) in [
        (guarded([narrow(Action::Enforce, true)]), Excluded),
        (
            guarded([lenient(), narrow(Action::Audit, true)]),
            Audited(key),
        ),
        (guarded([lenient()]), Keep),
    ] {
        let old = [guarded([admitting("192.0.2.0/24", Action::Enforce, true)])];
        let ledger = &mut serving(&old);
        ledger.service_changed(&old, &[new]);
        let flows = ["192.0.2.9", "192.0.2.200"].map(connection_from);
        assert_eq!(sweep(ledger, flows), [Keep, verdict]);
    }
}

#[test]
fn an_edited_list_cuts_outsiders_and_spares_the_clusters_own_sources() {
    let ledger = &mut serving(&[guarded([policy(Role::Deny, "feed")])]);
    let rules = NodeRules {
        node_sources: ranges(&["10.0.0.0/24"]),
        pod_sources: ranges(&["10.244.0.0/16"]),
        ..NodeRules::default()
    };
    set_node(ledger, rules, "10.1.0.1");
    sweep(ledger, []);
    let flows = [
        "10.9.9.9",
        "10.0.0.12",
        "10.244.0.9",
        "10.1.0.1",
        "192.0.2.9",
    ];
    let flows = flows.map(connection_from);

    edit_list(ledger, "unused", "10.0.0.0/8");
    assert_eq!(ledger.take_suspects(Family::V4).selections(), []);
    edit_list(ledger, "feed", "10.0.0.0/8");
    assert_eq!(sweep(ledger, flows), [Excluded, Keep, Keep, Keep, Keep]);
}

#[test]
fn an_edit_that_refuses_nobody_new_calls_for_no_dump() {
    for (role, tighter) in [(Role::Deny, "192.0.2.0/23"), (Role::Allow, "192.0.2.0/25")] {
        let ledger = &mut serving(&[guarded([policy(role, "list")])]);
        for (range, dumps) in [(tighter, 1), ("192.0.2.0/24", 0), (tighter, 1)] {
            edit_list(ledger, "list", range);
            assert_eq!(ledger.take_suspects(Family::V4).selections().len(), dumps);
        }
    }
}

#[test]
fn a_pod_that_is_known_only_by_its_link_is_not_cut() {
    let ledger = &mut serving(&[guarded([policy(Role::Allow, "office")])]);
    let by_link = PodTest::Link(LinkPattern::Prefix("veth".into()));
    let rules = NodeRules {
        pods: PerFamily::from_fn(|_| Some(by_link.clone())),
        ..NodeRules::default()
    };
    set_node(ledger, rules, "10.1.0.1");
    edit_list(ledger, "office", "192.0.2.0/24");
    let flows = ["10.244.0.9", "198.51.100.9"].map(connection_from);
    assert_eq!(sweep(ledger, flows), [Keep, Excluded]);
}

#[test]
fn nothing_is_cut_before_the_lists_are_known() {
    let ledger = &mut Ledger::default();
    ledger.service_changed(&[], &[guarded([policy(Role::Allow, "office")])]);
    assert_eq!(ledger.urgency(), None);

    let flows = ["192.0.2.9", "198.51.100.9"].map(connection_from);
    ledger.expect_list("office".into(), ListState::Unreadable);
    ledger.resume();
    assert_eq!(sweep(ledger, flows), [Keep, Keep]);
    edit_list(ledger, "office", "192.0.2.0/24");
    assert_eq!(sweep(ledger, flows), [Keep, Excluded]);
}

#[test]
fn a_connection_is_judged_by_the_guard_that_is_on_its_way() {
    let ledger = &mut serving(&[guarded([policy(Role::Allow, "old")])]);
    ledger.expect_list(
        "new".into(),
        ListState::of_addresses(ranges(&["192.0.2.0/24"])),
    );
    ledger.expect_guards(&[guarded([policy(Role::Allow, "new")])]);
    edit_list(ledger, "old", "203.0.113.0/24");
    let flows = ["192.0.2.9", "198.51.100.9"].map(connection_from);
    assert_eq!(sweep(ledger, flows), [Keep, Excluded]);
}

#[test]
fn the_ledger_shares_a_plans_backends_and_lets_them_go() {
    let first = frontend(Udp, SERVICE, &[POD]);
    let on_port = |port| Frontend {
        key: FrontendKey { port, ..first.key },
        ..first.clone()
    };
    let frontends: Vec<_> = (1..=100).map(on_port).collect();
    let holders = || Arc::strong_count(&first.backends);
    let before = holders();
    let mut ledger = serving(&frontends);
    assert_eq!(holders(), before + frontends.len());
    ledger.service_changed(&frontends, &[]);
    assert_eq!(holders(), before);
}
