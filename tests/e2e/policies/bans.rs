//! `ban`, `unban`, `allow`, `bans` and `grants` against a real API server, and fail2ban driving them.

use std::io::Write;

use super::expiry::assert_ends_at;
use super::*;
use crate::field::direct;
use crate::neighbours::programs::Programs;
use crate::reporting::run;
use crate::rig::process::Process;

const BANS: &str = "/apis/kube-sluice.dev/v1alpha1/sourcerangelists/kube-sluice-bans";

struct Site {
    daemon: Daemon,
    api: ApiServer,
    lab: Lab,
    web: Service,
}

impl Site {
    fn start() -> Self {
        let lab = Lab::new();
        let api = ApiServer::start(&lab);
        api.install_crds();
        let web = balancer("web", 1).with_external_ips();
        api.apply_all(web.with_slices([lab.pod("a")]));
        let daemon = unreadable::launch(&lab, &api, "admin").start();
        Self {
            daemon,
            api,
            lab,
            web,
        }
    }

    #[track_caller]
    fn sluice(&self, line: &str, expected: i32) -> String {
        let flag = self.api.admin_flag();
        let arguments = Vec::from_iter(line.split(' ').chain([flag.as_str()]));
        let (code, printed) = run(&self.lab.outside, &arguments);
        assert_eq!(code, Some(expected), "{line}: {printed}");
        printed
    }

    /// The ranges that `bans` or `grants` shows.
    fn listed(&self, command: &str) -> Vec<String> {
        let report: Value =
            serde_json::from_str(&self.sluice(&format!("{command} -ojson"), 0)).unwrap();
        let entries = report["entries"].as_array().unwrap().iter();
        entries
            .map(|it| it["range"].as_str().unwrap().into())
            .collect()
    }

    fn probe(&self, host: u8, service: &Service) -> Probe {
        self.lab
            .client(V4.documentation_ip(host))
            .tcp(service.lb(V4))
    }

    /// BPF drops a source a moment before nftables does, and only nftables outlasts the daemon.
    /// The earlier set goes once no rule names it.
    fn wait_for_ban_in_nftables(&self, address: &str) {
        eventually("the ban to be in nftables", || {
            let ruleset = self.lab.node().netns.exec("nft", &["list", "ruleset"], "");
            ruleset.matches("set timed4/").count() == 1
                && ruleset.contains(&format!("{address} timeout"))
        });
    }

    fn wait_at_every_door(&self, admitted: &[u8]) {
        let Self { lab, web, .. } = self;
        wait_for_admitted(lab, |family| web.lb(family), admitted);
        wait_for_admitted(lab, |family| web.external_ip(family), admitted);
        wait_for_admitted(lab, |family| web.cluster_ip(family), admitted);
        wait_for_admitted(lab, |it| lab.node().port(it, web.node_port()), admitted);
    }
}

#[test]
fn a_ban_guards_every_door_of_a_cluster_that_has_only_the_crds() {
    let site = Site::start();
    let [attacker, bystander] = [ATTACKER, OFFICE].map(|it| site.probe(it, &site.web).connect());
    for (range, why) in [
        ("0.0.0.0/0", "wider than a /16"),
        ("2000::/3", "wider than a /32"),
        ("198.51.100.0/2", "covers all of 192.0.0.0/2"),
        ("10.0.0.11", "an address of the Node \"node-1\""),
        ("10.244.3.0/24", "the pod range of the Node"),
        ("10.96.0.1", "the Service network"),
        ("192.0.2.300", "no IP address"),
        ("192.0.2.1 --for 5", "a number and a unit"),
    ] {
        let printed = site.sluice(&format!("ban {range}"), 2);
        assert!(printed.contains(why), "{printed}");
    }
    assert_eq!(site.api.request("GET", BANS, &Value::Null).0, 404);

    site.sluice("ban 192.0.2.66 2001:db8::42 --for 1h --reason guessing", 0);
    site.wait_at_every_door(&[OFFICE, COMPANY, STRANGER]);
    eventually("its connection to be cut", || {
        attacker.ask().pod().is_none()
    });
    assert_eq!(bystander.ask().pod(), Some("a"));
    // A pod's own address is no door of a Service, as the README warns.
    for family in Family::BOTH {
        let banned = site.lab.client(family.documentation_ip(ATTACKER));
        let outcome = banned.tcp(direct(site.lab.pod("a"), family)).once();
        assert_eq!(outcome.pod(), Some("a"));
    }
    let printed = site.sluice("bans", 0);
    assert!(
        printed.contains("192.0.2.66/32") && printed.contains("guessing"),
        "{printed}"
    );
    let age = r#"sluice_source_range_list_age_seconds{list="kube-sluice-bans"}"#;
    assert!(site.daemon.metric(age).unwrap() < 1000.0);

    site.sluice("ban 192.0.2.64/28 --for forever", 0);
    assert!(site.sluice("unban 192.0.2.66", 1).contains("192.0.2.64/28"));
    site.sluice("unban 192.0.2.64/28 2001:db8::42", 0);
    site.wait_at_every_door(&EVERYONE);

    site.sluice("ban 10.244.0.0/15 --force --for 1s", 0);
    eventually("that ban to end", || site.listed("bans").is_empty());
    std::thread::scope(|scope| {
        for host in 1..=16 {
            let site = &site;
            scope.spawn(move || site.sluice(&format!("ban 198.51.100.{host}"), 0));
        }
    });
    assert_eq!(site.listed("bans").len(), 16);
    let stored = site.api.get(BANS)["spec"]["entries"].take();
    assert_eq!(stored.as_array().unwrap().len(), 16, "{stored}");

    site.api.apply(policy(
        "kube-sluice-bans",
        json!({"deny": ["kube-sluice-bans"], "action": "audit"}),
    ));
    assert!(site.sluice("ban 192.0.2.66", 1).contains("only audits"));
    a_grant_lasts_as_long_as_it_was_given(&site);
    a_crd_of_an_earlier_release_is_named(&site);
}

fn a_grant_lasts_as_long_as_it_was_given(site: &Site) {
    let vault = balancer("vault", 2)
        .annotation(ALLOW_LISTS, "on-call")
        .annotation(DENY_LISTS, "feed");
    site.api.apply_all(vault.with_slices([site.lab.pod("a")]));
    for (arguments, why) in [
        ("192.0.2.7 --list on-cal", "there is no list on-cal"),
        ("192.0.2.7 --list feed", "would shut the address out"),
        ("192.0.2.7 --list kube-sluice-bans", "holds the bans"),
        ("0.0.0.0/0 --list on-call", "wider than"),
    ] {
        let printed = site.sluice(&format!("allow {arguments}"), 2);
        assert!(printed.contains(why), "{printed}");
    }
    assert!(
        site.sluice("allow 192.0.2.66 --list on-call", 1)
            .contains("a ban wins")
    );
    site.probe(ATTACKER, &vault).wait_for_pod("a");
    site.sluice("allow 192.0.2.66 --list on-call --revoke", 0);
    eventually("the grant to end", || {
        !is_admitted(site.probe(ATTACKER, &vault))
    });

    let printed = site.sluice("allow 192.0.2.7 --list on-call --for 4s -ojson", 0);
    let mut outcome: Value = serde_json::from_str(&printed).unwrap();
    let end = serde_json::from_value(outcome["added"][0]["expires"].take()).unwrap();
    site.probe(OFFICE, &vault).wait_for_pod("a");
    assert_eq!(site.listed("grants"), ["192.0.2.7/32"]);
    assert_ends_at(end, || {
        !is_admitted(
            site.probe(OFFICE, &vault)
                .patience(Duration::from_millis(200)),
        )
    });
}

fn a_crd_of_an_earlier_release_is_named(site: &Site) {
    let path =
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/sourcerangelists.kube-sluice.dev";
    let mut crd = site.api.get(path);
    let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let fields = schema["properties"]["spec"]["properties"].as_object_mut();
    fields.unwrap().remove("entries").unwrap();
    assert_eq!(site.api.request("PUT", path, &crd).0, 200);
    eventually("the ban to be refused", || {
        let (code, printed) = run(
            &site.lab.outside,
            &["ban", "192.0.2.9", &site.api.admin_flag()],
        );
        code == Some(2) && printed.contains("apply manifests/crds again")
    });
}

#[test]
fn fail2ban_bans_and_unbans_with_the_shipped_action_and_no_more_than_the_shipped_rights() {
    let mut site = Site::start();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/examples/fail2ban");
    site.api
        .kubectl(&["create", "--validate=false", "-k", example]);
    let kubeconfig = site
        .api
        .kubeconfig_of_account("kube-system", "kube-sluice-ban");

    let folder = tempfile::tempdir().unwrap();
    let at = folder.path().display();
    let mut log = std::fs::File::create(folder.path().join("auth.log")).unwrap();
    let stamp = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%S%:z");
    for (pid, source) in (100..).zip(["192.0.2.66", "2001:db8::42"].repeat(3)) {
        let failure = format!("Failed password for root from {source} port 4000 ssh2");
        writeln!(log, "{stamp} bastion sshd[{pid}]: {failure}").unwrap();
    }
    let jail = format!(
        "[DEFAULT]\nbackend = polling\nignoreself = false\nusedns = no\n\
         [sshd]\nenabled = true\nlogpath = {at}/auth.log\n\
         maxretry = 3\nbantime = 600\n\
         action = kube-sluice[name=%(__name__)s, kubeconfig={}]\n",
        kubeconfig.display()
    );
    let programs = Programs::on(site.lab.node());
    programs.run(&format!(
        "cp -r /etc/fail2ban {at}/etc; cp {example}/kube-sluice.conf {at}/etc/action.d
         mkdir /run/fail2ban; ln -s {KUBE_SLUICE} {at}/kube-sluice"
    ));
    std::fs::write(folder.path().join("etc/jail.local"), jail).unwrap();
    let settings = "[Definition]\nlogtarget = STDOUT\ndbfile = None\n";
    std::fs::write(folder.path().join("etc/fail2ban.local"), settings).unwrap();
    let server = format!("PATH={at}:$PATH exec fail2ban-server -c {at}/etc -f start");
    let fail2ban = Process::spawn(programs.command(&server));
    fail2ban.wait_for_log("Server ready");

    let others = [OFFICE, COMPANY, STRANGER];
    wait_for_admitted(&site.lab, |family| site.web.lb(family), &others);
    let ban = site.api.get(BANS)["spec"]["entries"][0].take();
    assert_eq!(ban["comment"], "fail2ban: sshd");
    let end: jiff::Timestamp = ban["expires"].as_str().unwrap().parse().unwrap();
    assert!((500..=601).contains(&end.duration_since(jiff::Timestamp::now()).as_secs()));

    // The bans outlast a restart that cannot read them, and so do their ends.
    let end = expiry::soon(5);
    let mut bans = site.api.get(BANS);
    let entries = bans["spec"]["entries"].as_array_mut().unwrap();
    entries.push(json!({"range": "192.0.2.200", "expires": end}));
    assert_eq!(site.api.request("PUT", BANS, &bans).0, 200);
    eventually("the ban", || !is_admitted(site.probe(STRANGER, &site.web)));
    site.wait_for_ban_in_nftables("192.0.2.200");
    site.daemon.kill();
    unreadable::grant(&site.api, &[]);
    let blind = unreadable::launch(&site.lab, &site.api, "limited").start();
    assert_ends_at(end, || is_admitted(site.probe(STRANGER, &site.web)));
    wait_for_admitted(&site.lab, |family| site.web.lb(family), &others);
    drop(blind);
    site.daemon.restart();

    site.sluice("ban 2001:db8::42 --for 7d --reason operator", 0);
    programs.run(&format!("fail2ban-client -c {at}/etc unban --all"));
    site.probe(ATTACKER, &site.web).wait_for_pod("a");
    eventually_eq(
        "the bans that are left",
        vec!["2001:db8::42/128".to_owned()],
        || site.listed("bans"),
    );
    assert!(!fail2ban.log().contains("ERROR"), "{}", fail2ban.log());
}
