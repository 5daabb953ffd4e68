//! What a connection that begins with a cookie keeps, and how long.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use serde_json::json;

use super::*;
use crate::doctor::{Diagnosis, doctor};
use crate::ingress::Kind;
use crate::ingress::frames::Witness;
use crate::rig::flood::FloodKind;
use crate::rig::lab::POD_PORT;
use crate::rig::responder::Responder;
use crate::source_ranges::{guarded, listed, unlisted};
use crate::tables::bounded::commits_during;

const BULK_PORT: u16 = 8081;

fn with_cookies(service: Service) -> Service {
    service.annotation(COOKIES, "on")
}

/// With BPF, and without.
fn both_ways(test: impl Fn(&[&str])) {
    test(&[]);
    test(&[WITHOUT_BPF]);
}

/// Until then nftables answers. The sources that it sends from stay strangers to conntrack.
fn wait_for_bpf(site: &Site, args: &[&str], service: &Service) {
    if args.contains(&WITHOUT_BPF) {
        return;
    }
    let by_nftables = Witness::past_bpf(site.netns(), "eth0");
    let attacker = site.lab.attacker(FloodKind::ForgedSyns, service.lb(V4));
    let mut ports = 1..;
    eventually("BPF to answer", || {
        let port = ports.next().unwrap();
        attacker.send_from(SocketAddr::new(lab::ip("192.0.2.99"), port));
        let log = site.daemon.log();
        assert!(!log.contains("no SYN cookies in BPF"));
        log.contains("from BPF") && !by_nftables.ports().contains(&port)
    });
}

/// Whether the node itself answered the SYN, which it does with a window of zero.
fn begins_with_cookie(site: &Site, probe: &Probe) -> bool {
    site.lab.outside.nft(
        "add table inet cookies
         delete table inet cookies
         table inet cookies {
            chain input {
                type filter hook input priority -1
                tcp flags & (syn | ack) == syn | ack tcp window 0 counter
            }
         }",
    );
    probe.answer();
    !(site.lab.outside.nft("list table inet cookies")).contains("packets 0 ")
}

#[test]
fn every_door_leads_to_every_kind_of_backend_and_keeps_the_clients_address_where_it_did() {
    both_ways(|args| {
        let web = with_cookies(Service::new("web", 1).load_balancer().with_external_ips());
        let local = with_cookies(public("local", 2));
        let on_node = with_cookies(Service::new("on-node", 3).load_balancer());
        let site = Site::start_in(Lab::two_nodes(), [&web, &local], args);
        let (lab, node) = (&site.lab, site.lab.node());
        let on_node_addresses = Family::BOTH.map(|family| node.port(family, POD_PORT));
        let _responder = Responder::start(&node.netns, "node", &on_node_addresses);
        for family in Family::BOTH {
            site.files.apply(on_node.slice(family, [node.ip(family)]));
        }
        for service in [&web, &local] {
            (site.files).apply_all(service.slices([lab.pod("a"), lab.pod("c")]));
        }
        site.edit(&on_node);
        wait_for_bpf(&site, args, &on_node);

        for family in Family::BOTH {
            let client = lab.client(listed(family));
            let node_port = |service: &Service| node.port(family, service.node_port());
            let doors = [
                web.lb(family),
                web.external_ip(family),
                web.cluster_ip(family),
            ];
            for door in doors.into_iter().chain([node_port(&web)]) {
                assert!(begins_with_cookie(&site, &client.tcp(door)), "{door}");
                assert_eq!(client.tcp(door).pods(24), ["a", "c"], "{door}");
                assert_eq!(client.tcp(door).answer().source, node.ip(family));
                client.udp(door).answer();
            }
            for door in [local.lb(family), node_port(&local)] {
                assert!(begins_with_cookie(&site, &client.tcp(door)), "{door}");
                assert_eq!(client.tcp(door).pods(24), ["a"], "{door}");
                assert_eq!(client.tcp(door).answer().source, listed(family));
            }
            for door in [on_node.lb(family), node_port(&on_node)] {
                assert!(begins_with_cookie(&site, &client.tcp(door)), "{door}");
            }
            for insider in [lab.pod("b").client(), node.client()] {
                assert_eq!(insider.tcp(web.lb(family)).pods(24), ["a", "c"]);
            }
        }
        eventually_eq("the counts", [208.0; 2], || {
            ["sent", "accepted"].map(|it| metric(&site, &format!("syn_cookies_{it}_total"), ""))
        });
        let by_bpf = metric(&site, "syn_cookies_sent_total", ",by=\"bpf\"");
        assert_eq!(by_bpf > 0.0, args.is_empty());
        assert!(!defence_is_on(&site, "syn_cookies"), "nobody floods it");
    });
}

#[test]
fn affinity_weights_and_source_ranges_hold() {
    both_ways(|args| {
        let web = with_cookies(guarded("web", 1));
        let sticky = with_cookies(public("sticky", 2).affinity(600));
        let hashed = public("hashed", 3).annotation("kube-sluice/load-balancing", "source-hash");
        let (wide, empty) = (
            with_cookies(public("wide", 4)),
            with_cookies(guarded("empty", 5)),
        );
        let site = Site::start([&web], args);
        let lab = &site.lab;
        let aliases = |count| (1..=count).map(|it| Endpoint::alias(lab.pod("a"), it));
        site.files.apply(&empty);
        site.files.apply_all(wide.with_slices(aliases(17)));
        site.files.apply_all(sticky.with_slices(aliases(8)));
        site.files.apply_all(hashed.with_slices(aliases(8)));
        for family in Family::BOTH {
            dial(lab, 1, hashed.lb(family)).wait_for_answer();
        }
        lab.settle(&site.files);
        let backend_of = |number, target| dial(lab, number, target).answer().at;
        let spread = |family| Vec::from_iter((1..20).map(|it| backend_of(it, hashed.lb(family))));
        let without_cookies = Family::BOTH.map(spread);
        site.edit(&with_cookies(hashed.clone()));
        wait_for_bpf(&site, args, &hashed);

        assert_eq!(Family::BOTH.map(spread), without_cookies);
        for family in Family::BOTH {
            assert!(begins_with_cookie(&site, &dial(lab, 1, hashed.lb(family))));
            site.assert_guarded(web.lb(family));
            let refused = lab.client(listed(family)).tcp(empty.lb(family));
            assert_eq!(refused.once(), Outcome::Refused);
            let stranger = lab.client(unlisted(family)).tcp(web.lb(family));
            assert!(try_to_connect(&stranger).is_none(), "it got a cookie");

            let pins = |_| Vec::from_iter((1..20).map(|it| backend_of(it, sticky.lb(family))));
            let [first, second, third] = [(); 3].map(pins);
            assert!(first == second && first == third && first.iter().any(|it| *it != first[0]));
            let reached = (0..300).map(|_| backend_of(1, wide.lb(family)));
            assert_eq!(std::collections::BTreeSet::from_iter(reached).len(), 17);
        }
    });
}

/// The options of the connection that a client made from `client_port`, as `ss` has them.
fn options_in(netns: &Netns, client_port: u16) -> Vec<String> {
    let filter = format!("sport = :{client_port} or dport = :{client_port}");
    let listing = netns.exec("ss", &["-Htino", "state", "established", &filter], "");
    let is_option = |word: &&str| ["ts", "sack"].contains(word) || word.starts_with("wscale:");
    let options = listing.split_whitespace().filter(is_option);
    options.map(String::from).collect()
}

fn bulk_service() -> (Service, impl Fn(&Lab) -> Vec<serde_json::Value>) {
    let web = public("web", 1).ports(&[(Protocol::Tcp, BULK_PORT)]);
    let objects = {
        let web = web.clone();
        move |lab: &Lab| {
            let slices = web.slices([lab.pod("a")]).into_iter();
            let ports = json!({"ports": [{"name": "tcp-8081", "port": BULK_PORT}]});
            slices.map(|slice| slice.patch(ports.clone()).0).collect()
        }
    };
    (web, objects)
}

/// Both ends of a connection to [`BULK_PORT`].
struct Transfer([TcpStream; 2]);

impl Transfer {
    fn open(lab: &Lab, number: u8, listener: &TcpListener, target: SocketAddr) -> Self {
        let client = dial(lab, number, target).connect();
        let ends = [
            client.socket().try_clone().unwrap().into(),
            listener.accept().unwrap().0,
        ];
        for end in &ends {
            end.set_read_timeout(Some(wait::deadline() / 3)).unwrap();
            end.set_write_timeout(Some(wait::deadline() / 3)).unwrap();
        }
        Self(ends)
    }

    /// Each end sends more than an unscaled window holds.
    fn exchange(&self) {
        let sent = Vec::from_iter((0..500_000).map(|it| (it % 251) as u8));
        for [mut from, mut to] in [[&self.0[0], &self.0[1]], [&self.0[1], &self.0[0]]] {
            let mut received = vec![0; sent.len()];
            std::thread::scope(|scope| {
                scope.spawn(|| from.write_all(&sent).unwrap());
                to.read_exact(&mut received).unwrap();
            });
            assert!(received == sent);
        }
    }
}

fn listen(lab: &Lab) -> TcpListener {
    let everywhere = SocketAddr::new(lab::ip("::"), BULK_PORT);
    (lab.pod("a").netns).run(|| TcpListener::bind(everywhere).unwrap())
}

#[test]
fn window_scaling_sack_and_mss_survive() {
    both_ways(|args| {
        let (web, slices) = bulk_service();
        let site = Site::start([&web], args);
        let (lab, pod) = (&site.lab, &site.lab.pod("a").netns);
        site.files.apply_all(slices(lab));
        // The client's scale is then not the server's.
        lab.outside
            .sysctl("ipv4/tcp_rmem", "4096 131072 1000000000");
        site.netns().ip("link set pod-a mtu 1400");
        pod.ip("link set eth0 mtu 1400");
        lab.settle(&site.files);
        let listener = listen(lab);
        let observe = |number, family| {
            let transfer = Transfer::open(lab, number, &listener, web.lb(family));
            transfer.exchange();
            let segment = |end: &TcpStream| socket2::SockRef::from(end).tcp_mss().unwrap();
            let segments = transfer.0.each_ref().map(segment);
            let port = transfer.0[0].local_addr().unwrap().port();
            ([&lab.outside, pod].map(|it| options_in(it, port)), segments)
        };
        let without_cookies = Family::BOTH.map(|family| observe(1, family));
        assert_eq!(without_cookies[0].0.each_ref().map(Vec::len), [3, 3]);

        site.edit(&with_cookies(web.clone()));
        wait_for_bpf(&site, args, &web);
        for (family, (options, segments)) in Family::BOTH.into_iter().zip(without_cookies.clone()) {
            let (kept_options, kept_segments) = observe(2, family);
            assert_eq!(kept_options, options);
            assert_eq!(kept_segments[0], segments[0]);
            // A cookie holds one of four sizes, and the backend is told the next below the client's.
            assert!(
                (1200..=segments[1]).contains(&kept_segments[1]),
                "{kept_segments:?}"
            );
        }
        // The flood that `wait_for_bpf` sends has the pod use cookies too.
        pod.sysctl("ipv4/tcp_syncookies", "1");
        assert_eq!(observe(3, V4).0, without_cookies[0].0);
        let counts = pod.exec("nstat", &["-as"], "");
        assert!(counts.contains("TcpPassiveOpens"), "{counts}");
        assert!(!counts.contains("TSEcrRejected"), "{counts}");
        eventually_eq("the cookies", 3.0, || {
            metric(&site, "syn_cookies_accepted_total", "")
        });
    });
}

#[test]
fn no_switch_restart_or_sigkill_breaks_a_connection_and_the_rules_go_with_the_last_one() {
    let (web, slices) = bulk_service();
    let other = public("other", 2);
    let mut site = Site::start([&web, &other], &[]);
    site.files.apply_all(slices(&site.lab));
    site.lab.settle(&site.files);
    let (listener, netns) = (listen(&site.lab), site.netns().clone());
    let has_chain = |name| netns.nft_names("chains").contains(name);
    let mut transfers = Vec::new();
    let mut open_and_use_all = |lab: &Lab| {
        let number = 10 + transfers.len() as u8;
        transfers.extend(Family::BOTH.map(|it| Transfer::open(lab, number, &listener, web.lb(it))));
        transfers.iter().for_each(Transfer::exchange);
    };
    let switch = |site: &Site, choice| {
        site.files.apply(web.clone().annotation(COOKIES, choice));
        site.edit(&other.clone().annotation(COOKIES, choice));
    };
    let arrivals = Family::BOTH.map(|family| dial(&site.lab, 1, other.lb(family)).stream());
    open_and_use_all(&site.lab);
    assert!(!has_chain("cookie"));

    switch(&site, "on");
    wait_for_bpf(&site, &[], &web);
    open_and_use_all(&site.lab);
    site.daemon.kill();
    open_and_use_all(&site.lab);
    let commits = commits_during(&netns, || site.daemon.restart());
    assert!(commits.iter().sum::<usize>() <= 1, "{commits:?}");
    open_and_use_all(&site.lab);
    // This load goes into the other table, where the kernel has ownership.
    site.relaunch(&[ruleset::UNOWNED]);
    open_and_use_all(&site.lab);
    assert!(has_chain("cookies-forward"));

    switch(&site, "off");
    eventually("the forward hook to go", || !has_chain("cookies-forward"));
    open_and_use_all(&site.lab);
    site.daemon.restart();
    open_and_use_all(&site.lab);
    assert!(has_chain("cookie-keeper"));
    for stream in arrivals {
        stream.finish().assert_all_answered();
    }
    transfers.clear();
    eventually("the last rule to go", || !has_chain("cookie"));
}

#[test]
fn a_client_may_reuse_its_port_while_conntrack_remembers_the_last_connection() {
    both_ways(|args| {
        let web = public("web", 1);
        let site = Site::start([&web], args);
        let use_port = |number| {
            for family in Family::BOTH {
                dial(&site.lab, number, web.lb(family))
                    .source_port(4000)
                    .answer();
            }
        };
        use_port(1);
        site.edit(&with_cookies(web.clone()));
        wait_for_bpf(&site, args, &web);
        [1, 2, 2, 1].into_iter().for_each(use_port);
    });
}

/// As the rules do that a CNI makes of a NetworkPolicy.
#[test]
fn a_filter_in_the_forward_chain_still_decides_who_reaches_a_pod() {
    both_ways(|args| {
        let web = with_cookies(public("web", 1));
        let site = Site::start([&web], args);
        let (lab, pod) = (&site.lab, site.lab.pod("a"));
        wait_for_bpf(&site, args, &web);
        site.netns().nft(&format!(
            "table inet cni {{
                chain forward {{
                    type filter hook forward priority 0; policy drop
                    ct state established accept
                    ip saddr {} ip daddr {} tcp dport {POD_PORT} accept
                    ip6 saddr {} ip6 daddr {} tcp dport {POD_PORT} accept
                }}
            }}",
            source(V4, 1),
            pod.ip(V4),
            source(V6, 1),
            pod.ip(V6),
        ));
        for family in Family::BOTH {
            assert!(begins_with_cookie(&site, &dial(lab, 1, web.lb(family))));
            let refused = dial(lab, 2, web.lb(family)).patience(Duration::from_millis(200));
            let outcome = refused.open().map_or_else(|outcome| outcome, |it| it.ask());
            assert_eq!(outcome, Outcome::Dropped);
        }
    });
}

#[test]
fn they_work_in_iptables_mode_behind_a_closed_firewall_and_behind_each_early_drop() {
    let lab = Lab::new();
    for tool in ["iptables-nft-restore", "ip6tables-nft-restore"] {
        (lab.node().netns).exec(tool, &[], "*filter\n:FORWARD DROP\nCOMMIT\n");
    }
    let (web, local) = (
        with_cookies(guarded("web", 1)),
        with_cookies(public("local", 2)),
    );
    let mut site = Site::start_in(lab, [&web, &local], &[]);
    for kind in Kind::all() {
        site.relaunch(&["--proxy-mode=iptables", kind.flag()]);
        wait_for_bpf(&site, &[kind.flag()], &web);
        for family in Family::BOTH {
            let client = site.lab.client(listed(family));
            client.udp(web.lb(family)).wait_for_answer();
            for service in [&web, &local] {
                assert!(
                    begins_with_cookie(&site, &client.tcp(service.lb(family))),
                    "{kind:?}"
                );
            }
            site.assert_guarded(web.lb(family));
        }
    }
}

#[test]
fn they_work_on_a_node_whose_address_is_on_a_bridge() {
    for bridge_calls_netfilter in ["1", "0"] {
        let lab = Lab::new();
        let node = &lab.node().netns;
        node.ip("link add br0 up type bridge
             link set eth0 master br0
             address flush dev eth0
             address add 10.0.0.11/24 dev br0
             route replace default via 10.0.0.1");
        node.sysctl("bridge/bridge-nf-call-iptables", bridge_calls_netfilter);
        lab.outside.ip("neighbour flush all");
        let web = with_cookies(guarded("web", 1));
        let site = Site::start_in(lab, [&web], &[]);
        let client = site.lab.client(listed(V4));
        client.udp(web.lb(V4)).wait_for_answer();
        for door in [web.lb(V4), site.lab.node().port(V4, web.node_port())] {
            assert!(begins_with_cookie(&site, &client.tcp(door)), "{door}");
        }
        site.assert_guarded(web.lb(V4));
    }
}

#[test]
fn a_node_that_cannot_take_cookies_gives_none_and_says_so() {
    let lab = Lab::new();
    (lab.node().netns).sysctl("netfilter/nf_conntrack_tcp_loose", "0");
    let web = with_cookies(public("web", 1));
    let site = Site::start_in(lab, [&web], &[]);
    assert!(!begins_with_cookie(&site, &dial(&site.lab, 1, web.lb(V4))));
    let line = site.daemon.wait_for_log("FloodDefenceMissing");
    assert!(line.contains("nf_conntrack_tcp_loose"), "{line}");
    let diagnosis = Diagnosis::of(&doctor(site.lab.node(), &site.files));
    diagnosis.expect("syn-cookies", "warning", &["nf_conntrack_tcp_loose"]);
}
