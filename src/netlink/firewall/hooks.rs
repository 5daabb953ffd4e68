//! The base chains of nf_tables, whoever's they are.

use std::io;

use crate::netlink::nft::Operation;
use crate::netlink::nft::numbers::*;
use crate::netlink::{Attributes, Header, Message, Socket};

#[derive(Debug, Clone)]
pub struct HookedChain {
    family: &'static str,
    pub table: String,
    name: String,
    hook: i32,
    /// A NAT chain sees only the first packet of a connection.
    is_nat: bool,
    policy_drops: bool,
    /// The names of the links that it is on, and the beginnings of such names.
    links: Vec<String>,
    link_prefixes: Vec<String>,
}

impl HookedChain {
    fn parse(message: Message) -> Option<Self> {
        const LINKS: u16 = 4;
        const LINK_NAME: u16 = 1;
        const LINK_PREFIX: u16 = 2;
        let chain = message.attributes;
        let hook = chain.nested(CHAIN_HOOK)?;
        let texts = |attributes: Attributes, kind: u16| {
            let values = attributes.filter(|it| it.0 == kind).map(|it| it.1);
            let texts = values.filter_map(|it| std::ffi::CStr::from_bytes_until_nul(it).ok());
            Vec::from_iter(texts.map(|it| it.to_string_lossy().into_owned()))
        };
        let links = hook.nested(LINKS).unwrap_or_default();
        Some(Self {
            family: match message.family().into() {
                libc::NFPROTO_INET => "inet",
                libc::NFPROTO_IPV4 => "ip",
                libc::NFPROTO_IPV6 => "ip6",
                libc::NFPROTO_NETDEV => "netdev",
                _ => return None,
            },
            table: texts(chain, TABLE).pop()?,
            name: texts(chain, CHAIN_NAME).pop()?,
            hook: hook.u32(HOOK_NUMBER)?.cast_signed(),
            is_nat: chain.text(CHAIN_TYPE) == Some("nat"),
            policy_drops: chain.u32(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
            links: [texts(hook, HOOK_DEVICE), texts(links, LINK_NAME)].concat(),
            link_prefixes: texts(links, LINK_PREFIX),
        })
    }

    /// As `nft` names it, and fit to print.
    pub fn describe(&self) -> String {
        let name = format!("{} {} {}", self.family, self.table, self.name);
        name.escape_debug().to_string()
    }

    pub fn is_on_link(&self, link: &str) -> bool {
        self.links.iter().any(|it| it == link)
            || self.link_prefixes.iter().any(|it| link.starts_with(it))
    }

    /// Whether every packet that the node routes on passes through it.
    pub fn sees_forwarded_packets(&self) -> bool {
        let hooks = [
            libc::NF_INET_PRE_ROUTING,
            libc::NF_INET_FORWARD,
            libc::NF_INET_POST_ROUTING,
        ];
        self.family != "netdev" && !self.is_nat && hooks.contains(&self.hook)
    }
}

/// Those of one `NFPROTO_` family, or of all under `NFPROTO_UNSPEC`.
pub fn hooked_chains(socket: &mut Socket, family: i32) -> io::Result<Vec<HookedChain>> {
    let every_chain = Header {
        kind: Operation::GetChains.kind(),
        flags: libc::NLM_F_DUMP as u16,
        family: family as u8,
        ..Header::default()
    };
    let mut chains = Vec::new();
    let each = |chain: Message| chains.extend(HookedChain::parse(chain));
    socket.request(every_chain, |_| {}, each)?;
    Ok(chains)
}

/// Names each nftables forward chain whose policy is to drop, apart from iptables' own.
pub fn dropping_nftables_forward_chains() -> io::Result<Vec<String>> {
    let chains = hooked_chains(&mut Socket::open()?, libc::NFPROTO_UNSPEC)?;
    let drops = |it: &&HookedChain| it.hook == libc::NF_INET_FORWARD && it.policy_drops;
    let mut names = Vec::from_iter(chains.iter().filter(drops).map(HookedChain::describe));
    names.retain(|name| name != "ip filter FORWARD" && name != "ip6 filter FORWARD");
    Ok(names)
}
