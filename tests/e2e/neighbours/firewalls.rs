//! A host firewall starts before the proxy, reloads under traffic, and starts again after it.

use serde_json::json;

use super::programs::Programs;
use super::{Probes, Trial, against_kube_proxy};
use crate::rig::lab::POD_PORT;
use crate::rig::process::Process;
use crate::rig::responder::Responder;
use crate::rig::*;

const HEALTH_CHECK_PORT: u16 = 32_000;
const PRIVATE_PORT: u16 = 7000;

trait Firewall {
    fn start(&mut self);
    fn reload(&self);
    fn stop(&mut self);
}

struct Ufw(Programs);

impl Ufw {
    fn install(node: &Node, policy: &str) -> Self {
        let programs = Programs::on(node);
        programs.run(&format!(
            "cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw/
             touch /etc/ufw/sysctl.conf
             mkdir /etc/ufw/applications.d
             sed -E 's/^(DEFAULT_(INPUT|FORWARD)_POLICY)=.*/\\1=\"{policy}\"/' /etc/default/ufw >/run/ufw"
        ));
        Self(programs)
    }

    fn ufw(&self, arguments: &str) {
        self.0.run(&format!(
            "mount --bind /run/ufw /etc/default/ufw; ufw {arguments}"
        ));
    }
}

impl Firewall for Ufw {
    fn start(&mut self) {
        self.ufw("--force enable");
    }

    fn reload(&self) {
        self.ufw("reload");
    }

    fn stop(&mut self) {
        self.ufw("disable");
    }
}

struct Firewalld {
    running: Option<Process>,
    _bus: Process,
    programs: Programs,
}

impl Firewalld {
    fn install(node: &Node, back_end: &str) -> Self {
        let programs = Programs::on(node);
        programs.run(&format!(
            r#"printf 'FirewallBackend={back_end}\nCleanupModulesOnExit=no\n' >/etc/firewalld/firewalld.conf
               echo '<busconfig><listen>unix:path=/run/bus</listen><policy context="default">
                   <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
                   </policy></busconfig>' >/run/bus.conf"#
        ));
        let bus = "exec dbus-daemon --nofork --print-address --config-file=/run/bus.conf";
        let bus = Process::spawn(programs.command(bus));
        bus.wait_for_log("unix:path");
        Self {
            running: None,
            _bus: bus,
            programs,
        }
    }
}

impl Firewall for Firewalld {
    fn start(&mut self) {
        let command = self.programs.command("exec firewalld --nofork --nopid");
        self.running = Some(Process::spawn(command));
        eventually("firewalld to run", || {
            let state = self.programs.command("firewall-cmd --state").output();
            state.unwrap().status.success()
        });
    }

    /// iptables-nft 1.8.9 can fail to delete chains if another program commits meanwhile, as
    /// kube-proxy does. An operator would then reload again.
    fn reload(&self) {
        self.programs
            .run("firewall-cmd --reload || firewall-cmd --reload");
    }

    fn stop(&mut self) {
        self.running.take().unwrap().stop();
    }
}

fn live_beside(trial: &mut Trial, mut firewall: impl Firewall) {
    let (lab, node) = (trial.lab, trial.lab.node());
    let web = Service::new("web", 1).load_balancer();
    let remote = Service::new("remote", 2).load_balancer();
    let local = Service::new("local", 3).load_balancer().external_local();
    let local = local.spec(json!({"healthCheckNodePort": HEALTH_CHECK_PORT}));
    let mut probes = Probes::default();
    let clients = [
        ("outsider", lab.outsider()),
        ("pod", lab.pod("b").client()),
        ("node", node.client()),
    ];
    for (service, pod) in [(&web, "a"), (&remote, "c"), (&local, "a")] {
        trial.cluster.apply_all(service.with_slices([lab.pod(pod)]));
        probes.add_service(lab, service, &clients);
    }
    let private = Family::BOTH.map(|family| node.port(family, PRIVATE_PORT));
    let _responder = Responder::start(&node.netns, "private", &private);
    for (family, private) in Family::BOTH.into_iter().zip(private) {
        let pod = (lab.pod("a").ip(family), POD_PORT).into();
        for target in [private, pod] {
            probes.add_other("outsider", lab.outsider().tcp(target));
        }
    }
    let private = lab.outsider().tcp(private[0]);
    private.answer();

    let node_port = |family| lab.outsider().tcp(node.port(family, web.node_port()));
    let compare = |trial: &mut Trial, step: &str| {
        trial.lab.settle(trial.cluster);
        Family::BOTH
            .into_iter()
            .for_each(|it| _ = node_port(it).wait_for_pod("a"));
        assert_eq!(private.once().pod(), None, "the firewall is off");
        trial.compare(step, &probes);
    };
    firewall.start();
    let proxy = trial.start_proxy();
    compare(trial, "the firewall came first");

    let stream = node_port(V4).stream();
    firewall.reload();
    trial.compare_losses("a reload", stream.finish());
    let proxy = trial.let_recover(proxy);
    compare(trial, "after a reload");

    let stream = node_port(V4).stream();
    firewall.stop();
    firewall.start();
    trial.compare_losses("a restart", stream.finish());
    let _proxy = trial.let_recover(proxy);
    compare(trial, "the proxy came first");
}

fn live_beside_ufw(policy: &str) {
    against_kube_proxy("iptables", |trial| {
        let ufw = Ufw::install(trial.lab.node(), policy);
        ufw.ufw("deny from 198.51.100.7");
        ufw.ufw("route deny from 198.51.100.7");
        live_beside(trial, ufw);
    });
}

#[test]
fn ufw_that_denies() {
    live_beside_ufw("DROP");
}

#[test]
fn ufw_that_rejects() {
    live_beside_ufw("REJECT");
}

fn live_beside_firewalld(back_end: &str, mode: &'static str) {
    against_kube_proxy(mode, |trial| {
        let firewalld = Firewalld::install(trial.lab.node(), back_end);
        live_beside(trial, firewalld);
    });
}

#[test]
fn firewalld_in_nftables_mode() {
    live_beside_firewalld("nftables", "nftables");
}

#[test]
fn firewalld_in_iptables_mode() {
    live_beside_firewalld("nftables", "iptables");
}

#[test]
fn firewalld_on_its_iptables_back_end() {
    live_beside_firewalld("iptables", "iptables");
}
