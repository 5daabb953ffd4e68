//! A frontend's denials, as the only kind of rule that the kernel hands to a card: equality on
//! addresses, protocol and port, and a drop.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;

use crate::model::{AddressSet, Family, FrontendKey, Protocol, Span};
use crate::netlink::nft::{Field, Key, Rule, Verdict};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Denial {
    pub frontend: FrontendKey,
    pub admitted: Arc<AddressSet>,
    /// How many rules it takes. The count stops just past the budget.
    pub cost: usize,
}

impl Denial {
    fn new(frontend: FrontendKey, admitted: Arc<AddressSet>, budget: usize) -> Self {
        let denied = admitted.complement();
        Self {
            frontend,
            cost: denied.prefixes().take(budget.saturating_add(1)).count(),
            admitted,
        }
    }

    /// Each shape of rule that a Service can ask for, aimed at addresses reserved for examples.
    pub fn samples() -> Vec<Self> {
        let addresses: [IpAddr; 2] = [
            Ipv4Addr::new(192, 0, 2, 9).into(),
            Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 9).into(),
        ];
        let mut samples = Vec::new();
        for address in addresses {
            for (protocol, port, prefix_length) in [
                (Protocol::Tcp, 9, 0),
                (Protocol::Tcp, 19, 29),
                (Protocol::Udp, 9, IpNet::from(address).max_prefix_len()),
            ] {
                let denied = IpNet::new(address, prefix_length);
                let admitted = AddressSet::new(Family::of(address), denied).complement();
                let frontend = FrontendKey {
                    address,
                    protocol,
                    port,
                    span: Span::Declared,
                };
                samples.push(Self::new(frontend, Arc::new(admitted), 1));
            }
        }
        samples
    }

    /// No two overlap, as a card keeps no order. Each is labelled with its frontend.
    ///
    /// The kernel also runs them on every frame that the card lets by, so they match only what
    /// the early drop would judge: untagged frames for the link's own `mac`. Reading the
    /// protocol from the fixed header leaves IPv6 fragments, and their lack of ports, to the hook.
    pub fn rules(&self, mac: [u8; 6]) -> Vec<Rule> {
        let (frontend, family) = (self.frontend, self.frontend.family());
        let ether_type = match family {
            Family::V4 => libc::ETH_P_IP,
            Family::V6 => libc::ETH_P_IPV6,
        };
        // `nft` lists a rule as raw offsets unless it names the link type.
        let aimed = Rule::new()
            .is(Field::InputType, &libc::ARPHRD_ETHER.to_ne_bytes())
            .is(Field::DestinationMac, &mac)
            .is(Field::EtherType, &(ether_type as u16).to_be_bytes())
            .is(
                Field::Destination(family),
                Key::from(frontend.address).bytes(),
            )
            .is(Field::NextHeader(family), &[frontend.protocol.number()])
            .is(Field::DestinationPort, &frontend.port.to_be_bytes())
            .comment(&frontend.to_string());
        let dropping = |sources: IpNet| {
            let rule = match sources.prefix_len() {
                0 => aimed.clone(),
                _ => aimed.clone().within(Field::Source(family), sources),
            };
            rule.then(Verdict::Drop)
        };
        self.admitted
            .complement()
            .prefixes()
            .map(dropping)
            .collect()
    }
}

/// Every denial that a card could run, cheapest first, so that one long list crowds out no other.
/// The order depends on nothing but the lists, and is the same on every node.
#[derive(Debug, Default)]
pub struct Ranking(Vec<Denial>);

impl Ranking {
    /// Only a list that has changed is counted again.
    pub fn update<'a>(
        &mut self,
        checks: impl Iterator<Item = (FrontendKey, &'a Arc<AddressSet>)>,
        budget: usize,
    ) {
        let mut known: HashMap<_, _> = self.0.drain(..).map(|it| (it.frontend, it)).collect();
        // The kernel translates no SCTP port.
        let translatable = checks.filter(|(frontend, _)| frontend.protocol != Protocol::Sctp);
        self.0.extend(translatable.map(|(frontend, admitted)| {
            let unchanged = known
                .remove(&frontend)
                .filter(|it| it.admitted == *admitted);
            unchanged.unwrap_or_else(|| Denial::new(frontend, admitted.clone(), budget))
        }));
        self.0.sort_unstable_by_key(|it| (it.cost, it.frontend));
    }

    /// Those that fit, each of them whole, and the rest.
    pub fn split(&self, budget: usize) -> (&[Denial], &[Denial]) {
        let mut spent = 0;
        let fitting = self.0.iter().take_while(|denial| {
            spent += denial.cost;
            spent <= budget
        });
        self.0.split_at(fitting.count())
    }
}

pub fn cost<'a>(denials: impl IntoIterator<Item = &'a Denial>) -> usize {
    denials.into_iter().map(|denial| denial.cost).sum()
}
