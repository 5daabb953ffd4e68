//! Taking a node from the real kube-proxy, sharing it, and handing it back.

mod handback;

use std::collections::BTreeSet;
use std::time::Duration;

use crate::rig::daemon::Launch;
use crate::rig::probe::Connection;
use crate::rig::stream::Stream;
use crate::rig::*;

const RUNNING: &str = "sluice_kube_proxy_running";
const BESIDE: &str = "kube-proxy is running beside kube-sluice";
/// As in a pod. It also hides from the daemon the process of a kube-proxy beside it.
const OWN_PID_NAMESPACE: [&str; 5] = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"];

/// Open connections and streams of new ones: to a ClusterIP, and masqueraded to a NodePort.
struct Traffic {
    open: Vec<Connection>,
    new: Vec<Stream>,
}

impl Traffic {
    fn start(lab: &Lab, service: &Service) -> Self {
        let probes = Family::BOTH.into_iter().flat_map(|family| {
            let node_port = lab.node().port(family, service.node_port());
            let from_pod = lab.pod("b").client().tcp(service.cluster_ip(family));
            [from_pod, lab.outsider().tcp(node_port)]
        });
        let probes: Vec<_> = probes.collect();
        probes.iter().for_each(|it| _ = it.wait_for_pod("a"));
        let (pause, limit) = (Duration::from_millis(5), wait::deadline() * 4);
        Self {
            open: probes.iter().map(Probe::connect).collect(),
            new: probes
                .iter()
                .map(|it| it.stream_with(pause, limit))
                .collect(),
        }
    }

    #[track_caller]
    fn assert_none_lost(&self) {
        for stream in &self.new {
            stream.wait_for_more(20);
            stream.tally().assert_all_answered();
        }
        for connection in &self.open {
            assert_eq!(connection.ask().pod(), Some("a"));
        }
    }
}

fn iptables(node: &Node, program: &str, arguments: &str) -> String {
    let arguments: Vec<_> = arguments.split_whitespace().collect();
    node.netns.exec(program, &arguments, "")
}

/// Both families, and read by iptables itself.
fn saved(node: &Node) -> [String; 2] {
    ["iptables-nft-save", "ip6tables-nft-save"].map(|program| iptables(node, program, ""))
}

fn tables(node: &Node) -> String {
    node.netns.nft("list tables")
}

fn families_with_kube_proxy_rules(node: &Node) -> usize {
    let in_iptables = saved(node)
        .into_iter()
        .filter(|it| it.contains("KUBE-SERVICES"));
    tables(node).matches("kube-proxy").count() + in_iptables.count()
}

fn cleanup(node: &Node) -> std::process::Output {
    let launch = Launch::bare(&node.netns).arg("--cleanup");
    launch.command().output().unwrap()
}

fn web(lab: &Lab, cluster: &impl Cluster) -> Service {
    let web = Service::new("web", 1).load_balancer();
    cluster.apply(&web);
    cluster.apply_all(web.slices([lab.pod("a")]));
    web
}

/// The image swap and the way back, with neither proxy able to see the other's process.
fn swap_and_roll_back(mode: &str, after_takeover: impl Fn(&Lab)) {
    let lab = Lab::new();
    let (node, api) = (lab.node(), ApiServer::start(&lab));
    let web = web(&lab, &api);
    let kube_proxy = node.kube_proxy(&api, mode);
    let mut old = kube_proxy.start();
    let traffic = Traffic::start(&lab, &web);
    old.stop();

    let sluice = node.sluice(&api).under(&OWN_PID_NAMESPACE);
    let mut daemon = sluice.start();
    eventually_eq("its rules to go", 0, || {
        families_with_kube_proxy_rules(node)
    });
    traffic.assert_none_lost();
    assert_eq!(daemon.metric(RUNNING), Some(0.0));
    after_takeover(&lab);

    // We hold its ports, so it shows only by its rules.
    let _returned = kube_proxy.spawn();
    daemon.wait_for_log(BESIDE);
    eventually_eq("the metric", Some(1.0), || daemon.metric(RUNNING));
    eventually("its first sync", || serves(node, &web));
    daemon.kill();
    daemon = sluice.spawn();
    daemon.wait_for_log(BESIDE);
    assert!(serves(node, &web), "a restart removed a live proxy's rules");

    daemon.kill();
    assert!(cleanup(node).status.success());
    assert!(!tables(node).contains("kube-sluice"), "{}", tables(node));
    traffic.assert_none_lost();
}

/// Whether kube-proxy's rules lead to the Service, in both families.
fn serves(node: &Node, service: &Service) -> bool {
    let mut rules = saved(node).concat();
    for table in tables(node).lines().filter(|it| it.ends_with("kube-proxy")) {
        rules += &node.netns.nft(&format!("list {table}"));
    }
    let address = |family| service.cluster_ip(family).ip().to_string();
    Family::BOTH.iter().all(|it| rules.contains(&address(*it)))
}

#[test]
fn nftables_mode_is_taken_over_and_handed_back_without_loss() {
    swap_and_roll_back("nftables", |_| {});
}

#[test]
fn iptables_mode_is_taken_over_and_handed_back_without_loss() {
    swap_and_roll_back("iptables", |lab| {
        let node = lab.node();
        eventually("every Service chain to go", || {
            let rules = saved(node).concat();
            [
                "KUBE-SVC-",
                "KUBE-SEP-",
                "KUBE-EXT",
                "KUBE-NODEPORTS",
                "CANARY",
            ]
            .iter()
            .all(|chain| !rules.contains(chain))
        });

        // A hostPort as the portmap plugin writes it, on a node that forwards nothing by default.
        let pod = lab.pod("a").ip(V4);
        for rule in [
            "-t nat -A PREROUTING -p tcp --dport 8443 -j KUBE-MARK-MASQ".to_owned(),
            format!("-t nat -A PREROUTING -p tcp --dport 8443 -j DNAT --to {pod}:8080"),
            // Traffic between pods is for the network plugin to admit.
            "-A FORWARD -i pod-+ -j ACCEPT".to_owned(),
            "-P FORWARD DROP".to_owned(),
        ] {
            iptables(node, "iptables-nft", &rule);
        }
        let host_port = lab.outsider().tcp(node.port(V4, 8443)).answer();
        assert_eq!(host_port.source, node.ip(V4), "it was not masqueraded");
        let node_port = node.port(V4, Service::new("web", 1).node_port());
        assert_eq!(lab.outsider().tcp(node_port).answer().pod, "a");
    });
}

#[test]
fn a_running_kube_proxy_keeps_its_rules_until_it_stops() {
    let lab = Lab::new();
    let (node, api) = (lab.node(), ApiServer::start(&lab));
    let web = web(&lab, &api);
    let elsewhere = [
        "--healthz-bind-address=127.0.0.1:20256",
        "--metrics-bind-address=127.0.0.1:20249",
    ];
    let kube_proxy = node.kube_proxy(&api, "nftables");
    let metric = |daemon: &Daemon, port| daemon.get(port, "/metrics").metric(RUNNING);

    // By its process, when its ports are not the usual ones.
    let mut proxy = kube_proxy.clone().args(elsewhere).spawn();
    let traffic = Traffic::start(&lab, &web);
    let mut daemon = node.sluice(&api).argv0("kube-proxy").start();
    daemon.wait_for_log(BESIDE);
    eventually_eq("the metric", Some(1.0), || metric(&daemon, 10249));
    assert!(serves(node, &web));
    daemon.stop();
    proxy.stop();

    // By its ports, from another PID namespace.
    proxy = kube_proxy.start();
    let sluice = node.sluice(&api).args(elsewhere);
    daemon = sluice.under(&OWN_PID_NAMESPACE).spawn();
    daemon.wait_for_log(BESIDE);
    eventually_eq("the metric", Some(1.0), || metric(&daemon, 20249));
    assert!(serves(node, &web));

    proxy.stop();
    eventually_eq("its rules to go", 0, || {
        families_with_kube_proxy_rules(node)
    });
    assert_eq!(metric(&daemon, 20249), Some(0.0));
    traffic.assert_none_lost();
}

#[test]
fn a_first_install_beside_kube_proxy_is_ready_cuts_nobody_off_and_gets_the_ports_later() {
    const STATUS_PORT: u16 = 10266;
    let lab = Lab::new();
    let (node, api) = (lab.node(), ApiServer::start(&lab));
    let web = web(&lab, &api);
    // kube-proxy leaves IPv6 open under this list, where `strict` would close it.
    api.apply(web.clone().ranges(["192.0.2.0/24"]));
    let mut kube_proxy = node.kube_proxy(&api, "iptables").start();
    let traffic = Traffic::start(&lab, &web);
    let unlisted = lab.outsider().tcp(web.lb(V6));
    let open = unlisted.connect();

    let flags = ["--proxy-mode=iptables", "--source-range-mode=audit"];
    let mut daemon = node
        .sluice(&api)
        .args(flags)
        .under(&OWN_PID_NAMESPACE)
        .spawn();
    eventually_eq("readiness", 200, || {
        daemon.get(STATUS_PORT, "/readyz").status
    });
    daemon.wait_for_log(BESIDE);
    daemon.wait_for_log("open connection audited");
    assert_eq!(open.ask().pod(), Some("a"));
    assert_eq!(unlisted.answer().pod, "a");
    assert!(serves(node, &web));

    kube_proxy.stop();
    daemon.wait_until_ready();
    eventually_eq("its rules to go", 0, || {
        families_with_kube_proxy_rules(node)
    });
    traffic.assert_none_lost();
}

#[test]
fn other_programs_rules_survive_and_a_chain_that_they_jump_to_is_only_emptied() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    let services: String = (0..1500)
        .map(|n| format!(":KUBE-SVC-{n} - [0:0]\n-A KUBE-SERVICES -d 10.97.0.1 -j KUBE-SVC-{n}\n"))
        .collect();
    let rules = format!(
        "*nat\n:KUBE-SERVICES - [0:0]\n:OTHER - [0:0]\n{services}\
         -A PREROUTING -j KUBE-SERVICES\n-A PREROUTING -j OTHER\n-A OTHER -j KUBE-SVC-7\n\
         -A KUBE-SVC-7 -j RETURN\nCOMMIT\n"
    );
    node.netns.exec("iptables-nft-restore", &[], &rules);

    let daemon = node.sluice(&files).start();
    daemon.wait_for_log("removed 1500 IPv4 iptables chains");
    let left = iptables(node, "iptables-nft", "-t nat -S");
    let left: Vec<_> = left.lines().filter(|it| !it.starts_with("-P")).collect();
    let expected = [
        "-N KUBE-SVC-7",
        "-N OTHER",
        "-A PREROUTING -j OTHER",
        "-A OTHER -j KUBE-SVC-7",
    ];
    assert_eq!(left, expected);
}

#[test]
fn legacy_leftovers_are_named_and_left() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    iptables(node, "ip6tables-legacy", "-w -t nat -N KUBE-SERVICES");
    // Its removal shows that the takeover has been through this family.
    node.netns.nft("add table ip6 kube-proxy");

    let daemon = node.sluice(&files).start();
    let warning = daemon.wait_for_log("iptables-legacy");
    assert!(warning.contains("kube-proxy --cleanup"));
    daemon.wait_for_log("removed its IPv6 nftables table");
    assert!(iptables(node, "ip6tables-legacy-save", "").contains("KUBE-SERVICES"));
}

/// A bridge stands in for the dummy device, and there are no virtual servers, so that this runs on
/// a kernel that has neither. The next test has both.
#[test]
fn ipvs_leftovers_go_and_other_programs_links_sets_and_chains_stay() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    let web = web(&lab, &files);
    let held = web.lb(V4).ip();
    node.netns.ip(&format!(
        "link add kube-ipvs0 type bridge
         address add {held}/32 dev kube-ipvs0
         link add kube-dummy-if type bridge"
    ));
    let sets = "create KUBE-CLUSTER-IP hash:ip,port
        create KUBE-LOOP-BACK hash:ip,port,ip
        create KUBE-6-LOAD-BALANCER-SOURCE-CID hash:ip,port,net family inet6
        create KUBE-SRC-NETWORK-POLICY hash:ip\n";
    node.netns.exec("ipset", &["restore"], sets);
    let rules = "*nat
:KUBE-SERVICES - [0:0]
:KUBE-LOAD-BALANCER - [0:0]
:KUBE-NODE-PORT - [0:0]
:KUBE-POSTROUTING - [0:0]
-A PREROUTING -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-SERVICES -j KUBE-LOAD-BALANCER
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODE-PORT
-A KUBE-SERVICES -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT
-A KUBE-LOAD-BALANCER -j RETURN
-A KUBE-POSTROUTING -m set --match-set KUBE-LOOP-BACK dst,dst,src -j MASQUERADE
-A KUBE-POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
COMMIT
*filter
:KUBE-IPVS-FILTER - [0:0]
:KUBE-ROUTER-INPUT - [0:0]
-A INPUT -j KUBE-IPVS-FILTER
-A INPUT -j KUBE-ROUTER-INPUT
-A KUBE-IPVS-FILTER -m set --match-set KUBE-CLUSTER-IP dst,dst -j RETURN
COMMIT
";
    node.netns.exec("iptables-nft-restore", &[], rules);

    let _daemon = node.sluice(&files).start();
    eventually_eq("its sets to go", "KUBE-SRC-NETWORK-POLICY\n".into(), || {
        node.netns.exec("ipset", &["list", "-name"], "")
    });
    let links = node.netns.ip("link show");
    assert!(!links.contains("kube-ipvs0") && links.contains("kube-dummy-if"));
    let [left, _] = saved(node);
    let left: BTreeSet<_> = left.lines().filter(|it| it.starts_with("-A")).collect();
    let expected = [
        "-A INPUT -j KUBE-ROUTER-INPUT",
        "-A KUBE-POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE",
        "-A POSTROUTING -j KUBE-POSTROUTING",
    ];
    assert_eq!(left, expected.into());
    lab.outsider().tcp(web.lb(V4)).wait_for_pod("a");
}

#[test]
#[ignore = "needs a kernel with IPVS and dummy links"]
fn an_ipvs_connection_is_waited_for_and_another_programs_virtual_server_stays() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    let web = web(&lab, &files);
    let ipvsadm = |arguments: &str| iptables(node, "ipvsadm", arguments);
    // This is what kube-proxy's IPVS mode makes for a ClusterIP and a NodePort.
    node.netns.ip("link add kube-ipvs0 type dummy");
    for family in Family::BOTH {
        let (frontend, node_port) = (web.cluster_ip(family), web.node_port());
        let (address, prefix) = (frontend.ip(), family.pick("KUBE", "KUBE-6"));
        let sets = format!(
            "create {prefix}-CLUSTER-IP hash:ip,port family {}
             add {prefix}-CLUSTER-IP {address},tcp:80
             create {prefix}-NODE-PORT-TCP bitmap:port range 0-65535
             add {prefix}-NODE-PORT-TCP {node_port}\n",
            family.pick("inet", "inet6")
        );
        node.netns.exec("ipset", &["restore"], &sets);
        node.netns
            .ip(&format!("address add {address} dev kube-ipvs0"));
        let pod = std::net::SocketAddr::new(lab.pod("a").ip(family), lab::POD_PORT);
        for server in [frontend, node.port(family, node_port)] {
            ipvsadm(&format!("-A -t {server} -s rr"));
            ipvsadm(&format!("-a -t {server} -r {pod} -m"));
        }
    }
    node.netns.nft(
        "add table inet tracking
         add chain inet tracking in { type nat hook prerouting priority dstnat; }
         add rule inet tracking in ct state new counter",
    );
    node.netns.sysctl("ipv4/vs/conntrack", "1");
    let foreign = format!("-A -t {}:7000 -s rr", node.ip(V4));
    ipvsadm(&foreign);
    let traffic = Traffic::start(&lab, &web);

    let daemon = node.sluice(&files).arg("--proxy-mode=ipvs").start();
    daemon.wait_for_log("still go through kube-proxy's IPVS virtual servers");
    traffic.assert_none_lost();
    let Traffic { open, new } = traffic;
    drop(open);

    eventually_eq("its sets to go", String::new(), || {
        node.netns.exec("ipset", &["list", "-name"], "")
    });
    assert_eq!(ipvsadm("-S -n").trim(), foreign);
    assert!(!node.netns.ip("link show").contains("kube-ipvs0"));
    for stream in new {
        stream.finish().assert_all_answered();
    }
}

#[test]
#[ignore = "needs a kernel with IPVS and dummy links"]
fn the_clients_of_a_persistent_ipvs_server_keep_their_pods() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    let web = Service::new("web", 1).affinity(600);
    files.apply_all(web.with_slices([lab.pod("a"), lab.pod("b")]));
    node.netns.ip("link add kube-ipvs0 type dummy");
    for family in Family::BOTH {
        let frontend = web.cluster_ip(family);
        let (address, set) = (
            frontend.ip(),
            family.pick("KUBE-CLUSTER-IP", "KUBE-6-CLUSTER-IP"),
        );
        let kind = family.pick("inet", "inet6");
        let sets = format!("create {set} hash:ip,port family {kind}\nadd {set} {address},tcp:80\n");
        node.netns.exec("ipset", &["restore"], &sets);
        node.netns
            .ip(&format!("address add {address} dev kube-ipvs0"));
        iptables(node, "ipvsadm", &format!("-A -t {frontend} -s rr -p 600"));
        for pod in &node.pods {
            let pod = std::net::SocketAddr::new(pod.ip(family), lab::POD_PORT);
            iptables(node, "ipvsadm", &format!("-a -t {frontend} -r {pod} -m"));
        }
    }
    let pods = || {
        let clients = Family::BOTH
            .into_iter()
            .flat_map(|family| (1..=12).map(move |host| (family, host)));
        Vec::from_iter(clients.map(|(family, host)| {
            let client = lab.client(family.documentation_ip(host));
            client.tcp(web.cluster_ip(family)).wait_for_answer().pod
        }))
    };
    let before = pods();
    assert!(before.iter().any(|pod| *pod != before[0]), "{before:?}");

    let _daemon = node.sluice(&files).arg("--proxy-mode=ipvs").start();
    eventually("IPVS to go", || {
        !node.netns.ip("link show").contains("kube-ipvs0")
    });
    assert_eq!(pods(), before);
}

#[test]
fn a_second_daemon_and_a_cleanup_are_refused_until_the_first_is_killed() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    let web = web(&lab, &files);
    let mut first = node.sluice(&files).start();

    let nothing = Manifests::new();
    let mut second = node.sluice(&nothing).spawn();
    assert!(!cleanup(node).status.success());
    assert!(!second.wait_for_exit().success());
    assert!(
        second
            .log()
            .contains("another kube-sluice is already running")
    );
    lab.outsider().tcp(web.lb(V4)).wait_for_pod("a");

    first.restart();
}

/// A packet that is inside our chains when they go must still find its backend.
#[test]
fn cleanup_under_a_flood_refuses_nothing() {
    let lab = Lab::new();
    let (node, files) = (lab.node(), Manifests::new());
    let web = web(&lab, &files);
    let (frontend, pod) = (web.lb(V4), lab.pod("a").ip(V4));
    node.netns.nft(&format!(
        "add table ip successor
         add chain ip successor in {{ type nat hook prerouting priority dstnat; }}
         add rule ip successor in ip daddr {} tcp dport 80 dnat to {pod}:8080",
        frontend.ip()
    ));
    let probe = lab.outsider().tcp(frontend);
    let flood = probe.stream_with(Duration::ZERO, wait::deadline() * 4);
    for _ in 0..wait::setting("SLUICE_TEST_CLEANUPS", 10) {
        node.sluice(&files).start().kill();
        assert!(cleanup(node).status.success());
    }
    flood.finish().assert_all_answered();
}
