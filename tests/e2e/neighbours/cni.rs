//! Pods that the reference CNI plugins have set up, one before the proxy starts and one after.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::programs::Programs;
use super::{Probes, Trial, against_kube_proxy};
use crate::rig::lab::{POD_PORT, ip};
use crate::rig::probe::Client;
use crate::rig::responder::Responder;
use crate::rig::*;

struct CniPod {
    netns: Netns,
    addresses: Vec<IpAddr>,
    host_port: u16,
    _responder: Responder,
}

/// Runs the plugins in a chain, as a container runtime does.
fn add_pod(programs: &Programs, main: &str, host_port: u16, mark_chain: Option<&str>) -> CniPod {
    let ranges = ["10.244.100.0/24", "fd00:10:244::100:0/112"].map(|it| json!([{"subnet": it}]));
    let routes = ["0.0.0.0/0", "::/0"].map(|it| json!({"dst": it}));
    let mapping = json!({"hostPort": host_port, "containerPort": POD_PORT, "protocol": "tcp"});
    let rate = 1_000_000_000;
    let plugins = [
        json!({
            "type": main, "ipMasq": true, "isGateway": true, "hairpinMode": true,
            "ipam": {"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": "/run/ipam"},
        }),
        json!({
            "type": "portmap", "externalSetMarkChain": mark_chain,
            "runtimeConfig": {"portMappings": [mapping]},
        }),
        json!({
            "type": "bandwidth",
            "ingressRate": rate, "ingressBurst": rate, "egressRate": rate, "egressBurst": rate,
        }),
        json!({"type": "firewall", "backend": "iptables"}),
    ];
    let (netns, mut result) = (Netns::new(), Value::Null);
    for mut plugin in plugins {
        objects::merge(&mut plugin, &json!({"cniVersion": "1.0.0", "name": "pods"}));
        if !result.is_null() {
            plugin["prevResult"] = result;
        }
        let output = programs.run(&format!(
            "export CNI_COMMAND=ADD CNI_CONTAINERID=pod{host_port} CNI_NETNS={} CNI_IFNAME=eth0 \
             CNI_PATH=/usr/lib/cni; echo '{plugin}' | $CNI_PATH/{}",
            netns.path(),
            plugin["type"],
        ));
        result = serde_json::from_str(&output).unwrap();
    }
    let address = |it: &Value| ip(it["address"].as_str().unwrap().split('/').next().unwrap());
    let addresses = Vec::from_iter(result["ips"].as_array().unwrap().iter().map(address));
    let listening = Vec::from_iter(addresses.iter().map(|&it| SocketAddr::new(it, POD_PORT)));
    CniPod {
        _responder: Responder::start(&netns, "cni", &listening),
        netns,
        addresses,
        host_port,
    }
}

fn live_beside(trial: &mut Trial, main: &str) {
    let (lab, node) = (trial.lab, trial.lab.node());
    let programs = Programs::on(node);
    if trial.mode == "iptables" {
        // As Docker leaves it. The firewall plugin opens it for its pods' own connections.
        programs.run("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP");
    }
    let early = add_pod(&programs, main, 8001, None);
    let _proxy = trial.start_proxy();
    let mark_chain = (trial.mode == "iptables").then_some("KUBE-MARK-MASQ");
    if let Some(chain) = mark_chain {
        eventually("the chain that portmap is told to use", || {
            let list = format!("iptables -t nat -S {chain}; ip6tables -t nat -S {chain}");
            programs.command(&list).output().unwrap().status.success()
        });
    }
    let late = add_pod(&programs, main, 8002, mark_chain);

    let clients = [
        ("outsider", lab.outsider()),
        ("node", node.client()),
        ("early pod", Client::new(&early.netns, None)),
        ("late pod", Client::new(&late.netns, None)),
    ];
    let mut probes = Probes::default();
    let serve = |service: Service, pod: &CniPod| {
        for &address in &pod.addresses {
            let endpoint = Endpoint::from(address).patch(json!({"nodeName": node.name}));
            trial
                .cluster
                .apply(service.slice(Family::of(address), [endpoint]));
        }
        service
    };
    let remote = Service::new("remote", 4).load_balancer();
    trial.cluster.apply_all(remote.slices([lab.pod("c")]));
    let services = [
        serve(Service::new("early", 1).load_balancer(), &early),
        serve(Service::new("late", 2).load_balancer().affinity(60), &late),
        serve(
            Service::new("local", 3).load_balancer().external_local(),
            &late,
        ),
        remote,
    ];
    for service in &services {
        trial.cluster.apply(service);
        probes.add_service(lab, service, &clients);
    }
    for (pod, family) in [&early, &late]
        .into_iter()
        .flat_map(|it| Family::BOTH.map(|f| (it, f)))
    {
        for (name, client) in &clients {
            probes.add_other(name, client.tcp(node.port(family, pod.host_port)));
        }
    }
    lab.settle(trial.cluster);
    // Neighbours' addresses must be resolved before silence can mean a drop.
    probes.send();
    trial.compare("both pods", &probes);
}

#[test]
fn bridge_in_iptables_mode() {
    against_kube_proxy("iptables", |trial| live_beside(trial, "bridge"));
}

#[test]
fn bridge_in_nftables_mode() {
    against_kube_proxy("nftables", |trial| live_beside(trial, "bridge"));
}

#[test]
fn ptp_in_iptables_mode() {
    against_kube_proxy("iptables", |trial| live_beside(trial, "ptp"));
}

#[test]
fn ptp_in_nftables_mode() {
    against_kube_proxy("nftables", |trial| live_beside(trial, "ptp"));
}
