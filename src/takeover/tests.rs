//! Against the real kernel and the real iptables, each test in a network namespace of its own.

use std::io::Write;
use std::net::UdpSocket;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};

use super::*;
use crate::model::{FrontendKey, Protocol, Span};
use crate::netlink::firewall::ipvs::VirtualServer;

const PROGRAMS: [&str; 4] = [
    "iptables-nft",
    "ip6tables-nft",
    "iptables-legacy",
    "ip6tables-legacy",
];

fn enter_new_namespace() {
    unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
    run("ip link set lo up", "");
}

#[track_caller]
fn run(command: &str, input: &str) -> String {
    let mut words = command.split_whitespace();
    let mut child = Command::new(words.next().unwrap())
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{command}");
    String::from_utf8(output.stdout).unwrap()
}

fn keep() {
    assert_eq!(Openings::new().unwrap().keep(Some(0x4000)), [""; 0]);
}

fn frontend(address: &str, port: u16) -> FrontendKey {
    FrontendKey {
        address: address.parse().unwrap(),
        protocol: Protocol::Udp,
        port,
        span: Span::Declared,
    }
}

#[test]
fn iptables_reads_our_rules_and_their_removal_leaves_its_table_as_it_was() {
    enter_new_namespace();
    let rules = "*filter
:INPUT ACCEPT [0:0]
:FORWARD DROP [0:0]
:OUTPUT ACCEPT [0:0]
:LATER - [0:0]
[3:300] -A INPUT -p tcp -m tcp --dport 22 -j LATER
[4:400] -A INPUT -p udp
[5:500] -A INPUT -j REJECT
[6:600] -A FORWARD -i bad0 -j DROP
[7:700] -A OUTPUT -g LATER
[8:800] -A LATER -p tcp -j ACCEPT
COMMIT
*nat
:CNI - [0:0]
[1:100] -A POSTROUTING -j CNI
[2:200] -A CNI -o eth0 -j MASQUERADE
COMMIT
";
    let saved = || {
        PROGRAMS.map(|program| {
            let saved = run(&format!("{program}-save -c"), "");
            Vec::from_iter(
                saved
                    .lines()
                    .filter(|it| !it.starts_with('#'))
                    .map(String::from),
            )
        })
    };
    for program in PROGRAMS {
        run(&format!("{program}-restore -w -c"), rules);
    }
    let before = saved();

    keep();
    let opened = saved();
    for program in PROGRAMS {
        let rules_of = |table: &str| {
            let listing = run(&format!("{program} -w -t {table} -S"), "");
            let ours = listing.lines().filter(|it| it.contains("kube-sluice"));
            let without_comment = |line: &str| {
                let (matches, rest) = line.split_once(" -m comment").unwrap();
                format!("{matches}{}", rest.rsplit('"').next().unwrap())
            };
            Vec::from_iter(ours.map(without_comment))
        };
        let masqueraded = "-m mark --mark 0x4000/0x4000 -m conntrack --ctstate DNAT -j ACCEPT";
        let marked = "-m connmark --mark 0x4000/0xff00";
        let filter = [
            format!("-A INPUT -m mark --mark 0x4000/0x4000 {marked} -j ACCEPT"),
            format!("-A INPUT {marked} -m conntrack --ctstatus CONFIRMED -j ACCEPT"),
            "-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".into(),
            "-A FORWARD -m conntrack --ctstate DNAT --ctstatus CONFIRMED -j ACCEPT".into(),
            format!("-A FORWARD {masqueraded}"),
            format!("-A FORWARD {marked} -m conntrack --ctstate DNAT -j ACCEPT"),
        ];
        assert_eq!(rules_of("filter"), filter, "{program}");
        let nat = [
            format!("-A POSTROUTING {masqueraded}"),
            "-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000".into(),
        ];
        assert_eq!(rules_of("nat"), nat, "{program}");
    }

    // A firewall's reload saves and restores the table, and we still know our rules afterwards.
    for (program, rules) in PROGRAMS.iter().zip(&opened) {
        run(
            &format!("{program}-restore -w -c"),
            &(rules.join("\n") + "\n"),
        );
    }
    keep();
    assert_eq!(saved(), opened);

    cleanup().unwrap();
    assert_eq!(saved(), before);
}

#[test]
fn kube_proxys_own_masquerading_stays_ahead_of_ours() {
    enter_new_namespace();
    let rules = "*nat
:KUBE-POSTROUTING - [0:0]
:KUBE-MARK-MASQ - [0:0]
-A POSTROUTING -o first0 -j MASQUERADE
-A POSTROUTING -j KUBE-POSTROUTING
-A POSTROUTING -o last0 -j MASQUERADE
-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000
COMMIT
";
    run("iptables-nft-restore", rules);
    keep();
    let listing = run("iptables-nft -t nat -S", "");
    let rules = listing.lines().filter(|it| it.starts_with("-A"));
    let are_ours = Vec::from_iter(rules.map(|it| it.contains("kube-sluice")));
    assert_eq!(are_ours, [false, false, true, false, false], "{listing}");
}

#[test]
fn no_filter_chain_is_made_and_cleanup_leaves_no_table() {
    enter_new_namespace();
    keep();
    assert_eq!(run("nft list tables", ""), "table ip nat\ntable ip6 nat\n");
    assert_eq!(run("cat /proc/self/net/ip_tables_names", ""), "");
    cleanup().unwrap();
    assert_eq!(run("nft list ruleset", ""), "");
}

/// Each case is a firewall, in which `OURS` stands where our rules belong.
#[test]
fn our_rules_follow_each_deliberate_refusal_and_precede_each_catch_all() {
    let cases = [
        "FORWARD -i bad0 -j DROP; FORWARD OURS",
        "FORWARD -j LOG; FORWARD OURS; FORWARD -j DROP",
        "FORWARD OURS; FORWARD -m state --state NEW -j DROP",
        "FORWARD OURS; FORWARD -m conntrack ! --ctstate ESTABLISHED -j REJECT",
        "FORWARD -m conntrack --ctstate INVALID -j DROP; FORWARD OURS",
        "FORWARD -m conntrack ! --ctstate DNAT -j DROP; FORWARD OURS",
        "FORWARD OURS; FORWARD -p tcp -j REJECT --reject-with tcp-reset; FORWARD -j REJECT",
        "FORWARD OURS; FORWARD -p tcp --syn -j DROP",
        "FORWARD -p tcp ! --syn -j DROP; FORWARD ! -p tcp -j DROP; FORWARD OURS",
        "FORWARD -p udp --dport 53 -j DROP; FORWARD -p tcp --sport 1:9 -j DROP; FORWARD OURS",
        "FORWARD OURS; FORWARD -j ONE; ONE -j TWO; TWO -j LOG; TWO -j REJECT",
        "FORWARD -j ONE; FORWARD OURS; ONE -i bad0 -j DROP; ONE OURS; ONE -j REJECT",
        // A NetworkPolicy, and a list of the only sources that may pass.
        "FORWARD -o cali+ -j ONE; FORWARD OURS; ONE -j DROP",
        "FORWARD -j ONE; FORWARD OURS; ONE -i good0 -j RETURN; ONE -j DROP",
    ];
    for (program, case) in PROGRAMS
        .into_iter()
        .flat_map(|it| cases.map(|case| (it, case)))
    {
        enter_new_namespace();
        let (ours, theirs): (Vec<_>, Vec<_>) =
            case.split("; ").partition(|it| it.ends_with("OURS"));
        let load = |rules: &[&str]| {
            let rules = String::from_iter(rules.iter().map(|it| format!("-A {it}\n")));
            run(
                &format!("{program}-restore -w -n"),
                &format!("*filter\n{rules}COMMIT\n"),
            );
        };
        run(
            &format!("{program}-restore -w"),
            "*filter\n:FORWARD ACCEPT\n:ONE -\n:TWO -\nCOMMIT\n",
        );
        load(&theirs);
        keep();
        let listing = run(&format!("{program} -w -S"), "");
        let rules = listing
            .lines()
            .filter(|it| it.starts_with("-A") && !it.starts_with("-A INPUT"));
        let mut are_ours = Vec::from_iter(rules.map(|it| it.contains("kube-sluice")));
        assert_eq!(
            are_ours.iter().filter(|it| **it).count(),
            4 * ours.len(),
            "{listing}"
        );
        let expected = case.split("; ").flat_map(|it| match it.ends_with("OURS") {
            true => vec![true; 4],
            false => vec![false],
        });
        assert_eq!(are_ours, Vec::from_iter(expected), "{program}: {listing}");

        // A refusal that is appended later is deliberate too, unless nothing reaches it.
        load(&["FORWARD -i bad1 -j DROP"]);
        keep();
        let listing = run(&format!("{program} -w -S FORWARD"), "");
        are_ours = Vec::from_iter(listing.lines().map(|it| it.contains("kube-sluice")));
        let has_catch_all = !case.ends_with("FORWARD OURS") && !case.contains("OURS; ONE");
        assert_eq!(
            are_ours.last(),
            Some(&!has_catch_all),
            "{program}: {listing}"
        );
    }
}

#[test]
fn only_a_route_localnet_that_we_turned_on_is_turned_off() {
    enter_new_namespace();
    Localnet::new().unwrap().keep(true).unwrap();
    assert!(localnet::is_on("all"));
    cleanup().unwrap();
    assert!(!localnet::is_on("all"));
    assert_eq!(run("nft list ruleset", ""), "");

    std::fs::write("/proc/sys/net/ipv4/conf/all/route_localnet", "1").unwrap();
    Localnet::new().unwrap().keep(true).unwrap();
    cleanup().unwrap();
    assert!(localnet::is_on("all"));
}

#[test]
fn a_pin_is_read_from_either_back_end_of_iptables_with_its_age() {
    for program in ["iptables-nft", "iptables-legacy"] {
        enter_new_namespace();
        run("ip route add default dev lo src 127.0.0.1", "");
        let rules = "*nat
:KUBE-SERVICES - [0:0]
:KUBE-SVC-A - [0:0]
:KUBE-SEP-B - [0:0]
-A OUTPUT -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.10/32 -p udp -m udp --dport 53 -j KUBE-SVC-A
-A KUBE-SVC-A -m recent --name KUBE-SEP-B --rcheck --seconds 60 --reap -j KUBE-SEP-B
-A KUBE-SVC-A -j KUBE-SEP-B
-A KUBE-SEP-B -p udp -m recent --name KUBE-SEP-B --set -j DNAT --to-destination 10.244.0.2:5353
COMMIT
";
        run(&format!("{program}-restore -w"), rules);
        assert_eq!(kube_proxy_pins().unwrap(), []);
        let started = Instant::now();
        let client = UdpSocket::bind("127.0.0.7:0").unwrap();
        client.send_to(b"?", "10.96.0.10:53").unwrap();
        thread::sleep(Duration::from_millis(300));

        let [pin] = kube_proxy_pins().unwrap()[..] else {
            panic!("{program} does not give one pin");
        };
        assert_eq!(pin.client.to_string(), "127.0.0.7");
        assert_eq!(pin.backend.to_string(), "10.244.0.2:5353");
        assert_eq!(pin.port, Some(frontend("10.96.0.10", 53)));
        let tick = Duration::from_millis(30);
        let possible = Duration::from_millis(300) - tick..started.elapsed() + tick;
        let is_possible = matches!(pin.age, PinAge::Idle(idle) if possible.contains(&idle));
        assert!(is_possible, "{:?}", pin.age);
    }
}

#[test]
fn a_virtual_server_is_kube_proxys_only_if_its_ipsets_name_it() {
    enter_new_namespace();
    let sets = "create KUBE-LOAD-BALANCER hash:ip,port
        add KUBE-LOAD-BALANCER 203.0.113.1,tcp:80
        create KUBE-6-CLUSTER-IP hash:ip,port family inet6
        add KUBE-6-CLUSTER-IP fd00:96::a,udp:53
        create KUBE-NODE-PORT-TCP bitmap:port range 0-65535
        add KUBE-NODE-PORT-TCP 30080
        create OTHER hash:ip,port
        add OTHER 203.0.113.1,tcp:443\n";
    run("ipset restore", sets);
    let claims = ipvs::Claims::read().unwrap();
    for (protocol, address, claimed) in [
        (Protocol::Tcp, "203.0.113.1:80", true),
        (Protocol::Udp, "[fd00:96::a]:53", true),
        (Protocol::Tcp, "10.0.0.11:30080", true),
        (Protocol::Udp, "10.0.0.11:30080", false),
        (Protocol::Udp, "203.0.113.1:80", false),
        (Protocol::Tcp, "203.0.113.1:443", false),
    ] {
        let server = VirtualServer {
            protocol,
            address: address.parse().unwrap(),
            open_connections: 0,
        };
        assert_eq!(claims.cover(&server), claimed, "{server:?}");
    }
}
