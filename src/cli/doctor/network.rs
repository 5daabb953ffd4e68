//! What else on the node decides whether a translated packet arrives.

use std::io;

use super::Finding;
use crate::config::Config;
use crate::host::{Host, LinkRole, node_warnings, sysctl};
use crate::model::Family;
use crate::netlink::firewall::dropping_nftables_forward_chains;
use crate::netlink::nft::Nftables;
use crate::plan::{Cluster, NodeRules};
use crate::takeover::{self, LostNodePorts, Unremovable};

/// Of the two sysctls, those that are not on although their family is in use. Without
/// `--cluster-cidr`, only IPv4 is taken to be.
fn switched_off(host: &Host, config: &Config, v4: &str, v6: &str) -> Vec<String> {
    let uses_v6 = host.ipv6 && config.cluster_cidrs[Family::V6].is_some();
    let uses_v4 = config.cluster_cidrs[Family::V4].is_some() || !uses_v6;
    [(uses_v4, v4), (uses_v6, v6)]
        .into_iter()
        .filter(|(used, name)| *used && !sysctl(name).is_ok_and(|value| value != 0))
        .map(|(_, name)| name.to_owned())
        .collect()
}

fn switch_on(names: &[String]) -> String {
    let settings = names.join("=1 ");
    format!("sysctl -w {settings}=1, and keep it in /etc/sysctl.d")
}

pub fn forwarding(host: &Host, config: &Config) -> Finding {
    let (v4, v6) = ("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding");
    match &switched_off(host, config, v4, v6)[..] {
        [] => Finding::ok("the node forwards packets"),
        off => Finding::failed("the node does not forward packets to pods", switch_on(off)),
    }
}

pub fn default_route(host: &Host) -> Finding {
    if host.links.iter().any(|link| link.default_route) {
        return Finding::ok("the node has one");
    }
    Finding::warning(
        "with no route to a Service's address, the node's own processes cannot connect to it",
        "add a default route, or one that covers the Service network",
    )
}

pub fn bridge(host: &Host, config: &Config) -> Finding {
    if !host.links.iter().any(|it| it.role == LinkRole::BridgePort) {
        return Finding::ok("no bridge is in use");
    }
    let v4 = "net.bridge.bridge-nf-call-iptables";
    match &switched_off(host, config, v4, "net.bridge.bridge-nf-call-ip6tables")[..] {
        [] => Finding::ok("bridged packets pass through netfilter"),
        off => Finding::warning(
            "a pod cannot reach a Service whose backend is on the same bridge",
            format!("modprobe br_netfilter; {}", switch_on(off)),
        ),
    }
}

pub fn forward_policy(rules: &NodeRules) -> Finding {
    let (native, iptables) = match dropping_forward_chains() {
        Ok(chains) => chains,
        Err(error) => return Finding::skipped(format!("cannot list the chains: {error}")),
    };
    let drops = |chains: &[String]| format!("the default is to drop in {}", chains.join(", "));
    let in_nftables = "accept Service traffic in each nftables chain with `ct status dnat accept`";
    let in_iptables = "pass --proxy-mode=iptables, under which the daemon opens iptables for \
                       Service traffic, or add `-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT`";
    match (&native[..], &iptables[..]) {
        ([], []) => Finding::ok("no forward chain drops by default"),
        ([], _) if rules.iptables_behaviour => Finding::ok(format!(
            "{}, where the daemon adds rules that accept Service traffic",
            drops(&iptables)
        )),
        ([], _) => Finding::warning(drops(&iptables), in_iptables),
        _ if rules.iptables_behaviour || iptables.is_empty() => {
            Finding::warning(drops(&native), in_nftables)
        }
        _ => Finding::warning(
            drops(&[native, iptables].concat()),
            format!("{in_nftables}; {in_iptables}"),
        ),
    }
}

/// Those of nftables, and those of iptables.
fn dropping_forward_chains() -> io::Result<(Vec<String>, Vec<String>)> {
    let in_iptables = takeover::forward_chains_that_refuse()?;
    let in_iptables = in_iptables.iter().map(|it| format!("{it} FORWARD"));
    Ok((dropping_nftables_forward_chains()?, in_iptables.collect()))
}

pub fn networks(cluster: &Cluster) -> Finding {
    match &node_warnings(cluster, &cluster.node_rules())[..] {
        [] => Finding::ok("the pod ranges hold none of the node's addresses"),
        warnings => Finding::warning(
            warnings.join("; "),
            "check --cluster-cidr and --detect-local-mode against the cluster's networks",
        ),
    }
}

pub fn other_proxy() -> Finding {
    match Nftables::open().and_then(|mut it| takeover::survey(&mut it)) {
        Err(error) => Finding::skipped(format!("cannot list the rules: {error}")),
        Ok(survey) if let [left, ..] = survey.unremovable[..] => Finding::warning(
            format!("{} are here, and will stay", left.describe()),
            Unremovable::REMEDY,
        ),
        Ok(survey) if survey.ipvs => Finding::warning(
            "kube-proxy's IPVS mode is set up here; its clients' affinity is not carried over",
            "stop kube-proxy; kube-sluice removes its virtual servers as their connections end, \
             and within an hour",
        ),
        Ok(survey) if survey.running => Finding::warning(
            "kube-proxy is running",
            "stop it on this node; kube-sluice then removes its Service rules",
        ),
        Ok(survey) if survey.removable => Finding::warning(
            "kube-proxy has Service rules here",
            "make sure that it has stopped; kube-sluice removes them once its own are in",
        ),
        Ok(_) => Finding::ok("kube-proxy has no rules here"),
    }
}

pub fn node_ports(rules: &NodeRules, host: &Host) -> Finding {
    match LostNodePorts::find(rules, host) {
        Ok(None) => Finding::ok("no address would stop serving NodePorts in a takeover"),
        Ok(Some(lost)) => Finding::warning(lost.to_string(), lost.remedy()),
        Err(error) => Finding::skipped(format!("cannot list the rules: {error}")),
    }
}
