//! The screen, for invalid and untracked packets, which skip the NAT chains.

use super::rules::screen_chain;
use super::sets::tcp_backends;
use crate::model::{Family, Protocol};
use crate::table::base::{Layout, is_on_link};
use crate::wire::nft::{BaseChain, Field, Hook, Rule, Verdict};

/// After conntrack, and before any NAT.
const SCREEN_PRIORITY: i32 = -110;
const UNTRACKED: &str = "untracked";
const SHIELD: &str = "loopback-shield";

impl Layout<'_> {
    pub fn screen(&mut self) {
        const INVALID: u32 = 1;
        const NOT_TRACKED: u32 = 1 << 6;
        const SYN_OR_RST: u8 = 0x06;
        let in_state =
            |state: u32| Rule::new().has_any_bit(Field::ConnectionState, &state.to_ne_bytes());
        let mut untracked = Vec::new();
        // The client would answer an untranslated segment with a reset, and so end its connection.
        for family in self
            .options
            .families()
            .filter(|_| self.options.drops_stray_segments)
        {
            let stray = in_state(INVALID)
                .family(family)
                .protocol(Protocol::Tcp)
                .masked_is(Field::TcpFlags, &[SYN_OR_RST], &[0]);
            let sender = [Field::Source(family), Field::SourcePort];
            untracked.push(
                stray
                    .in_set(&sender, &tcp_backends(family))
                    .then(Verdict::Drop),
            );
        }
        untracked.extend(self.on_dialling(screen_chain));
        self.chain(UNTRACKED, untracked);

        let mut rules = self.loopback_shield();
        // Such a packet is never translated, so it can reach a program of the node's but no backend.
        // At the input hook, the screen costs a forwarded packet nothing.
        let screens_forwarded = !rules.is_empty()
            || self.options.iptables_behaviour
            || self.options.drops_stray_segments
            || !self.options.drops_early;
        let (name, hook) = match screens_forwarded {
            true => ("screen-prerouting", Hook::Prerouting),
            false => ("screen-input", Hook::Input),
        };
        rules.push(in_state(INVALID | NOT_TRACKED).goto(UNTRACKED));
        self.base_chain(name, BaseChain::filter(hook, SCREEN_PRIORITY), rules);
    }

    /// With `route_localnet` on, a neighbour could otherwise reach what listens on loopback.
    fn loopback_shield(&mut self) -> Vec<Rule> {
        let routing = &self.node.host.loopback_routing;
        if !self.node.rules.loopback_node_ports && !routing.is_opened_by_us {
            return Vec::new();
        }
        let shield = |field: fn(Family) -> Field| {
            let mut rule = Rule::new()
                .family(Family::V4)
                .is(field(Family::V4), &[127])
                .differs(Field::InputType, &libc::ARPHRD_LOOPBACK.to_ne_bytes());
            // A rule has at most 128 expressions. Any further link stays shielded.
            for link in routing.opened_by_host.iter().take(48) {
                rule = is_on_link(rule, link, false);
            }
            rule.then(Verdict::Drop)
        };
        self.chain(SHIELD, [shield(Field::Destination), shield(Field::Source)]);
        // Every packet meets these. The kernel tests a byte of a header in line, where it would call
        // a function for the family.
        const IPV4_ADDRESSES_AT: [u8; 2] = [16, 12];
        let may_be_loopback = |offset| Rule::new().is(Field::HeaderByte(offset), &[127]);
        (IPV4_ADDRESSES_AT.map(|it| may_be_loopback(it).jump(SHIELD))).into()
    }
}
