//! Finds the addresses at which kube-proxy served NodePorts, and we will not.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::{fmt, io};

use super::rules::{OWN_TABLE, SERVICES, table};
use super::{ipvs, localnet};
use crate::host::Host;
use crate::model::Family;
use crate::netlink::firewall::{Action, Iptables};
use crate::netlink::nft::Nftables;
use crate::netlink::{Socket, address};
use crate::plan::NodeRules;

const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// At least one address that kube-proxy's rules serve NodePorts on, and ours do not.
#[derive(Debug, PartialEq, Eq)]
pub struct LostNodePorts(BTreeSet<IpAddr>);

impl LostNodePorts {
    pub fn find(rules: &NodeRules, host: &Host) -> io::Result<Option<Self>> {
        let mut lost = kube_proxy_addresses(host)?;
        let ours = host.view().node_port_addresses(rules);
        lost.retain(|address| !ours.contains(*address));
        Ok((!lost.is_empty()).then_some(Self(lost)))
    }

    pub fn remedy(&self) -> &'static str {
        if self.0.contains(&LOCALHOST) {
            "to keep them, pass --proxy-mode=iptables, and let any --nodeport-addresses cover them"
        } else {
            "to keep them, add them to --nodeport-addresses, or pass 0.0.0.0/0,::/0 there"
        }
    }
}

impl fmt::Display for LostNodePorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_NAMED: usize = 8;
        let mut named = Vec::from_iter(self.0.iter().take(MOST_NAMED).map(IpAddr::to_string));
        if self.0.len() > MOST_NAMED {
            named.push(format!("{} more", self.0.len() - MOST_NAMED));
        }
        let named = named.join(", ");
        write!(
            f,
            "kube-proxy serves NodePorts on {named}, and kube-sluice will not"
        )
    }
}

fn kube_proxy_addresses(host: &Host) -> io::Result<BTreeSet<IpAddr>> {
    let everywhere = host.node_port_addresses(&NodeRules::default());
    let all_of = |family| (everywhere.iter().copied()).filter(move |it| Family::of(*it) == family);
    let mut served = BTreeSet::from_iter(ipvs::node_port_addresses()?);

    let mut socket = Socket::open()?;
    for iptables in Iptables::all() {
        for rule in iptables.rules(&mut socket, "nat", Some(SERVICES))? {
            if rule.action != Action::Jump("KUBE-NODEPORTS".into()) {
                continue;
            }
            match rule.destination {
                Some(address) => _ = served.insert(address),
                None => served.extend(all_of(iptables.family)),
            }
            if rule.destination.is_none() && iptables.family == Family::V4 && localnet::is_on("all")
            {
                served.insert(LOCALHOST);
            }
        }
    }

    // nftables mode has this set only if it is limited to some addresses.
    const LISTED: &str = "nodeport-ips";
    let mut nftables = Nftables::open()?;
    for family in Family::ALL {
        let table = table(family, OWN_TABLE);
        let sets = nftables.sets(table)?;
        if sets.iter().any(|set| set == LISTED) {
            let elements = nftables.elements(table, LISTED)?;
            served.extend(elements.iter().filter_map(|it| address(&it.key)));
        } else if !sets.is_empty() {
            served.extend(all_of(family));
        }
    }
    served.retain(|address| everywhere.contains(address) || *address == LOCALHOST);
    Ok(served)
}
