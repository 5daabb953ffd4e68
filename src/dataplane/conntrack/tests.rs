use std::net::SocketAddr;
use std::sync::Arc;

use super::ledger::Verdict::{Audited, Excluded, Keep, Stale};
use super::ledger::{Ledger, Verdict};
use super::suspects::Urgency;
use crate::host::{Host, Link};
use crate::model::Protocol::{Tcp, Udp};
use crate::model::{Backend, Family, PerFamily, Protocol};
use crate::netlink::conntrack::{Flow, Selection};
use crate::policy::{
    AddressSet, Check, Effect, Frontend, FrontendKey, FrontendKind, Guard, ListTest, NodeRules,
    Ranges,
};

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
    };
    Frontend {
        serving: (protocol == Udp).then(|| backends.clone()),
        backends,
        ..Frontend::new(key, FrontendKind::LoadBalancerIp)
    }
}

fn guarded(enforced: Check, audited: Check) -> Frontend {
    Frontend {
        guard: Some(Arc::new(Guard { enforced, audited })),
        ..frontend(Tcp, SERVICE, &[POD])
    }
}

fn ranges(range: &str) -> Ranges {
    PerFamily::from_fn(|family| Arc::new(AddressSet::new(family, [range.parse().unwrap()])))
}

fn admitting(range: &str, judges_open_connections: bool) -> Check {
    Check {
        admitted: PerFamily::from_fn(|family| Some(ranges(range)[family].clone())),
        judges_open_connections,
        tests: Vec::new(),
    }
}

fn policy(effect: Effect, list: &str) -> Check {
    let test = ListTest {
        effect,
        lists: [list.into()].into(),
        own: None,
        from_policy: true,
    };
    Check {
        judges_open_connections: true,
        tests: vec![test],
        ..Check::default()
    }
}

fn flow(protocol: Protocol, dialled: &str, server: &str) -> Flow {
    Flow {
        protocol,
        client: "192.0.2.9:4000".parse().unwrap(),
        dialled: dialled.parse().unwrap(),
        server: server.parse().unwrap(),
        answered: false,
        closed: false,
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

fn host(address: &str) -> Host {
    let link = Link {
        addresses: vec![address.parse().unwrap()],
        ..Link::default()
    };
    Host {
        ipv6: true,
        links: vec![link],
    }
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
fn sweep<const N: usize>(ledger: &mut Ledger, flows: [Flow; N]) -> [Verdict; N] {
    let suspects = ledger.take_suspects(Family::V4);
    flows.map(|flow| {
        let dumped = suspects.selections().iter().any(|it| match it {
            Selection::All => true,
            Selection::Udp => flow.protocol == Udp,
            Selection::Unanswered => !flow.answered,
            Selection::Translated => flow.is_translated(),
        });
        if dumped {
            ledger.judge(&flow, &suspects)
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
    assert_eq!(ledger.judge(&flow(Udp, SERVICE, POD), &suspects), Stale);
    ledger.service_changed(&empty, &served);
    assert_eq!(ledger.judge(&flow(Udp, SERVICE, POD), &suspects), Keep);
}

#[test]
fn a_node_port_claims_only_flows_to_its_addresses() {
    let ledger = &mut serving(&[frontend(Udp, "0.0.0.0:30053", &[POD])]);
    let (first, second) = ("192.0.2.1:30053", "192.0.2.2:30053");
    let flows = [(first, POD), (first, OTHER_POD), (second, second)];
    let flows = flows.map(|(dialled, server)| flow(Udp, dialled, server));
    ledger.set_node(&NodeRules::default(), &host("192.0.2.1"));
    assert_eq!(sweep(ledger, flows), [Keep, Stale, Keep]);
    ledger.set_node(&NodeRules::default(), &host("192.0.2.2"));
    assert_eq!(sweep(ledger, flows), [Stale, Stale, Stale]);
}

#[test]
fn an_address_frontend_outranks_a_node_port() {
    let external = "192.0.2.1:30053";
    let ledger = &mut serving(&[
        frontend(Udp, "0.0.0.0:30053", &[POD]),
        frontend(Udp, external, &[OTHER_POD]),
    ]);
    ledger.set_node(&NodeRules::default(), &host("192.0.2.1"));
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
    let narrow = |judges| admitting("192.0.2.0/25", judges);
    let key = frontend(Tcp, SERVICE, &[]).key;
    for (new, verdict) in [
        (guarded(narrow(true), Check::default()), Excluded),
        (guarded(narrow(false), narrow(true)), Audited(key)),
        (guarded(narrow(false), Check::default()), Keep),
    ] {
        let old = [guarded(admitting("192.0.2.0/24", true), Check::default())];
        let ledger = &mut serving(&old);
        ledger.service_changed(&old, &[new]);
        let flows = ["192.0.2.9", "192.0.2.200"].map(connection_from);
        assert_eq!(sweep(ledger, flows), [Keep, verdict]);
    }
}

#[test]
fn an_edited_list_cuts_outsiders_and_spares_the_clusters_own_sources() {
    let ledger = &mut serving(&[guarded(policy(Effect::Deny, "feed"), Check::default())]);
    let rules = NodeRules {
        node_sources: vec!["10.0.0.0/24".parse().unwrap()],
        pod_sources: vec!["10.244.0.0/16".parse().unwrap()],
        ..NodeRules::default()
    };
    ledger.set_node(&rules, &host("10.1.0.1"));
    let flows = [
        "10.9.9.9",
        "10.0.0.12",
        "10.244.0.9",
        "10.1.0.1",
        "192.0.2.9",
    ];
    let flows = flows.map(connection_from);

    ledger.list_changed(&"unused".into(), Some(ranges("10.0.0.0/8")));
    assert_eq!(ledger.take_suspects(Family::V4).selections(), []);
    ledger.list_changed(&"feed".into(), Some(ranges("10.0.0.0/8")));
    assert_eq!(sweep(ledger, flows), [Excluded, Keep, Keep, Keep, Keep]);
}

#[test]
fn nothing_is_cut_before_the_lists_are_known() {
    let ledger = &mut Ledger::default();
    let frontend = guarded(policy(Effect::Allow, "office"), Check::default());
    ledger.service_changed(&[], &[frontend]);
    assert_eq!(ledger.urgency(), None);

    let flows = ["192.0.2.9", "198.51.100.9"].map(connection_from);
    ledger.set_lists_readable(false);
    ledger.resume();
    assert_eq!(sweep(ledger, flows), [Keep, Keep]);
    ledger.list_changed(&"office".into(), Some(ranges("192.0.2.0/24")));
    ledger.set_lists_readable(true);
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
