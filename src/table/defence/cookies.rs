//! SYN cookies, by the kernel's `synproxy`.
//!
//! | Packet | Its way |
//! |---|---|
//! | the client's SYN | guard, DNAT, other programs' filters, and `synproxy`, which answers it |
//! | the client's ACK | guard, limits, DNAT, other programs' filters, and `synproxy`, which checks it |
//! | the proxy's SYN | from the node's output: DNAT, a pin, masquerading, and the backend |
//!
//! Only the last leaves a conntrack entry. It passes no forward chain, so the ACK is translated to
//! the same backend first, and a NetworkPolicy judges that as it would the client's own SYN.

use compact_str::CompactString;

use crate::model::{Family, FrontendKey, Protocol};
use crate::plan::{CookieRules, Cookies};
use crate::table::accounts::{Counter, count};
use crate::table::balancing::steady_chain;
use crate::table::base::register::{self, DENY, Register, TAG, extras};
use crate::table::base::{Column, Feature, KeyKind, Layout, NodeSet, is_on_link, translated};
use crate::table::guard::limit_chain;
use crate::wire::nft::{BaseChain, Field, Hook, Rule, TableDump, Verdict};

/// No packet comes here. Its rule keeps the kernel's hook that adjusts the timestamps of the
/// connections which began with a cookie.
const KEEPER: &str = "cookie-keeper";
pub(super) const FIND_EXTRAS: &str = "find-extras";
const PROXY: &str = "cookie-proxy";
const CHECK: &str = "cookie-check";
const DIALLED: &str = "cookie-dialled";
const BY_LINK: &str = "cookie-link";
/// After every filter, and ahead of the kernel's own two last hooks.
const PROXY_PRIORITY: i32 = i32::MAX - 2;
/// In `ct status`: the entry is in the table.
pub(super) const CONFIRMED: u32 = 1 << 3;
const HIGHEST_WINDOW_SCALE: u8 = 14;
const SCALE_SHIFT: u32 = extras::WINDOW_SCALE.trailing_zeros();

pub(super) fn cookie_extras(cookies: Cookies) -> u32 {
    let gives = if cookies.answers {
        extras::GIVES_COOKIES
    } else {
        0
    };
    let scale = cookies.window_scale.min(HIGHEST_WINDOW_SCALE);
    extras::TAKES_COOKIES | gives | u32::from(scale) << SCALE_SHIFT
}

/// Whether connections may depend on the table's SYN proxy, and the frontends that have cookies.
pub fn found_cookies(table: &TableDump) -> (bool, Vec<(FrontendKey, Cookies)>) {
    let mut frontends = Vec::new();
    for kind in Family::ALL.into_iter().flat_map(KeyKind::declared) {
        let set = table.sets.get(Column::Extras.map(kind).as_str());
        for element in set.iter().flat_map(|set| set.elements()) {
            let flags = register::parse(element.value()).unwrap_or(0);
            let cookies = Cookies {
                answers: flags & extras::GIVES_COOKIES != 0,
                window_scale: ((flags & extras::WINDOW_SCALE) >> SCALE_SHIFT) as u8,
            };
            if flags & extras::TAKES_COOKIES != 0 {
                frontends.extend(kind.parse(element.key()).map(|key| (key, cookies)));
            }
        }
    }
    (table.chains.contains_key(KEEPER), frontends)
}

/// The MSS that a client is told, for a way to the backend that has this MTU.
pub fn largest_segment(mtu: u16, family: Family) -> u16 {
    let headers = match family {
        Family::V4 => 40,
        Family::V6 => 60,
    };
    mtu.clamp(1280, 1500) - headers
}

pub(super) fn proven_chain(kind: KeyKind) -> CompactString {
    kind.name("cookie-proven")
}

impl Layout<'_> {
    /// The proxy's SYN comes by no link, and carries the cookie in place of an acknowledgement.
    pub(super) fn is_proxys_syn(&self) -> Rule {
        let zero = 0_u32.to_ne_bytes();
        (Rule::new().has(extras::TAKES_COOKIES))
            .is(Field::InputIndex, &zero)
            .bare_syn()
            .differs(Field::TcpAcknowledgement, &zero)
    }

    /// The rules for an outsider's packet, which begin with the frontend's extras in the register.
    pub(super) fn cookies_before_routing(&mut self, kind: KeyKind) -> [Rule; 2] {
        let onward = Rule::new().goto(&steady_chain(kind));
        self.chain(
            proven_chain(kind),
            [
                count(Rule::new().has(extras::COUNTED), kind, Counter::Connections),
                count(Rule::new(), kind, Counter::CookiesAccepted),
                onward.clone(),
            ],
        );
        let syn = kind.name("cookie-syn");
        self.chain(
            syn.clone(),
            [
                count(Rule::new(), kind, Counter::CookiesSent),
                onward.clone(),
            ],
        );
        // This client believes that it is connected, and would wait in vain.
        let is_over_limit = Rule::new().holds(DENY);
        let reset = (self.options.has(Feature::Reject)).then(|| is_over_limit.clone().reset());
        let ack = kind.name("cookie-ack");
        let mut rules = vec![Rule::new().has(extras::LIMITED).jump(&limit_chain(kind))];
        rules.extend(reset);
        rules.extend([is_over_limit.then(Verdict::Drop), onward]);
        self.chain(ack.clone(), rules);
        [gives_cookie().goto(&syn), may_return_cookie().goto(&ack)]
    }

    /// The chains that a translated packet meets last of all.
    pub fn cookies_after_routing(&mut self) {
        if self.node.cookie_rules == CookieRules::Absent {
            return;
        }
        self.chain(KEEPER, [Rule::new().syn_proxy(1460, 0)]);
        if self.node.cookie_rules != CookieRules::All {
            return;
        }
        self.syn_proxy();
        self.find_after_dnat(FIND_EXTRAS, Column::Extras);
        self.timestamp_echoes();
        self.chain(
            CHECK,
            [
                // The register may still hold what our NAT chain left there.
                Rule::new().has(TAG).set_priority(0),
                register::save(),
                Rule::new().jump(FIND_EXTRAS),
                gives_cookie().goto(PROXY),
                may_return_cookie().goto(PROXY),
                Rule::new().goto(register::RESTORE),
            ],
        );
        let mut rules = vec![translated().goto(CHECK)];
        rules.extend(self.on_dialling(|_| CHECK.into()));
        self.chain(DIALLED, rules);
        self.chain(BY_LINK, self.on_outside_links(DIALLED));

        let is_first_packet = Rule::new()
            .masked_is(Field::ConnectionStatus, &CONFIRMED.to_ne_bytes(), &[0; 4])
            .protocol(Protocol::Tcp);
        for (hook, name) in [
            (Hook::Forward, "cookies-forward"),
            (Hook::Input, "cookies-input"),
        ] {
            let rules = vec![is_first_packet.clone().goto(BY_LINK)];
            self.base_chain(name, BaseChain::filter(hook, PROXY_PRIORITY), rules);
        }
    }

    /// A cookie is bound to the address and port that were dialled, so those are put back first.
    fn syn_proxy(&mut self) {
        let mut rules = Vec::new();
        for family in self.options.families() {
            let tcp = Rule::new().family(family).protocol(Protocol::Tcp);
            rules.push(tcp.undo_tcp_dnat(family));
            let segment = largest_segment(self.node.host.narrowest_mtu, family);
            rules.extend((0..=HIGHEST_WINDOW_SCALE).map(|scale| {
                Rule::new()
                    .flags_are(extras::WINDOW_SCALE, u32::from(scale) << SCALE_SHIFT)
                    .family(family)
                    .syn_proxy(segment, scale)
            }));
        }
        rules.push(Rule::new().then(Verdict::Drop));
        self.chain(PROXY, rules);
    }

    /// Sends on what comes by a link that faces outside. A flood forges its sources, so the address
    /// counts only on a link that pods use too.
    pub(super) fn on_outside_links(&self, chain: &str) -> Vec<Rule> {
        let mut rules = Vec::new();
        for uplink in &self.node.sources.uplinks {
            let on_uplink = is_on_link(Rule::new(), &uplink.name, true);
            for family in self.options.families().filter(|_| uplink.carries_pods) {
                let pods = self.node_set(NodeSet::Pods, family).into_iter();
                let from_pod =
                    pods.flat_map(|it| it.holding_source(on_uplink.clone().family(family), family));
                rules.extend(from_pod.map(|rule| rule.then(Verdict::Return)));
            }
            rules.push(on_uplink.goto(chain));
        }
        rules
    }
}

fn gives_cookie() -> Rule {
    Rule::new().has(extras::GIVES_COOKIES).bare_syn()
}

fn may_return_cookie() -> Rule {
    const SYN: u8 = 0x02;
    (Rule::new().has(extras::TAKES_COOKIES))
        .protocol(Protocol::Tcp)
        .masked_is(Field::TcpFlags, &[SYN], &[0])
}
