//! The rules that look pins up and write them.

use std::net::IpAddr;
use std::time::Duration;

use compact_str::{CompactString, format_compact};

use super::sets::{PIN_ALLOWANCES, PINS, TIMEOUTS, pinnable_map, sticky_backends};
use crate::model::{Backend, Family};
use crate::plan::{HASH_SEED, jhash};
use crate::table::accounts::Counter;
use crate::table::base::register::{self, REGISTER, Register, TAG};
use crate::table::base::{
    Chain, Column, Feature, KeyKind, Layout, Options, PoolKind, RouteKind, load, source_fields,
};
use crate::table::leases::{PIN_LEASE_KEY, PIN_LEASES};
use crate::wire::nft::{Field, Key, Limit, Rule, Verdict};

const PIN_CLIENT: &str = "pin-client";
const FIND_PORT: &str = "find-sticky-port";
const FIND_TIMEOUT: &str = "find-sticky-timeout";
const FIND_ACCOUNT: &str = "find-account";
const FIND_NEWCOMER: &str = "find-newcomer";
const PIN: &str = "pin";
const REFUSE_PIN: &str = "refuse-pin";

/// How many new clients one Service may pin within one timeout. It keeps a flood against one
/// Service from filling the map that all share.
const ALLOWANCE: u32 = 1 << 17;
/// Beside the seconds in a timeout: its pins hold an address alone.
pub const BY_ADDRESS: u32 = 1 << 20;
const CLIENT_HASHES: u32 = i32::MAX as u32;
const ENDPOINT_IDS: u32 = !TAG;

/// As the kernel scales a hash to a range.
fn scaled_hash(key: &Key, modulus: u32) -> u32 {
    ((u64::from(jhash(key.bytes(), HASH_SEED)) * u64::from(modulus)) >> 32) as u32
}

/// Pins hold this and not the address, as `nft` 1.0.6 cannot load a rule that writes a longer key
/// to a map. Two clients with one hash share a backend, which does no harm.
pub fn client_hash(client: IpAddr) -> u32 {
    scaled_hash(&client.into(), CLIENT_HASHES)
}

/// Pins outlive the process, so no release may change this.
pub fn endpoint_id(backend: Backend, by_address: bool) -> u32 {
    let hashed = hashed_kind(Family::of(backend.address), by_address).value(backend);
    TAG + scaled_hash(&hashed, ENDPOINT_IDS)
}

fn hashed_kind(family: Family, by_address: bool) -> PoolKind {
    PoolKind {
        family,
        keeps_port: by_address,
    }
}

fn pin_key(family: Family) -> [Field; 2] {
    let client = Field::Hash {
        of: source_fields(family),
        seed: HASH_SEED,
        modulus: CLIENT_HASHES,
        offset: 0,
    };
    [Field::Priority, client]
}

fn chosen_endpoint(family: Family, by_address: bool) -> Field {
    Field::Hash {
        of: hashed_kind(family, by_address).fields(),
        seed: HASH_SEED,
        modulus: ENDPOINT_IDS,
        offset: TAG,
    }
}

pub fn pinned_chain(kind: KeyKind, route: RouteKind) -> CompactString {
    kind.name(&route.prefixed("pinned"))
}

/// A rule's timeout is a constant, so each timeout in use has a chain.
pub fn timeout_chain(options: Options, untagged: u32) -> Chain {
    let (seconds, by_address) = (untagged & !BY_ADDRESS, untagged & BY_ADDRESS != 0);
    let timeout = Duration::from_secs(seconds.into());
    let allowance = Limit {
        rate: 1,
        unit: Duration::from_secs(60),
        burst: ALLOWANCE,
        over: true,
    };
    let mut rules = Vec::new();
    if options.has(Feature::Limit) {
        rules.extend([
            Rule::new().jump(FIND_NEWCOMER),
            Rule::new()
                .holds_other_than(0)
                .metered(REGISTER, PIN_ALLOWANCES, timeout, allowance)
                .goto(REFUSE_PIN),
        ]);
    }
    rules.push(Rule::new().jump(FIND_PORT));
    rules.extend(Family::ALL.map(|family| {
        Rule::new()
            .family(family)
            .remember(
                &pin_key(family),
                chosen_endpoint(family, by_address),
                PINS,
                timeout,
            )
            .then(Verdict::Return)
    }));
    rules.push(Rule::new().goto(REFUSE_PIN));
    Chain {
        name: format_compact!(
            "pin-{}for-{seconds}",
            if by_address { "address-" } else { "" }
        ),
        base: None,
        rules,
    }
}

impl Layout<'_> {
    pub fn affinity(&mut self) {
        self.find_after_dnat(FIND_PORT, Column::StickyPort);
        self.find_after_dnat(FIND_TIMEOUT, Column::StickyTimeout);
        self.find_after_dnat(FIND_ACCOUNT, Column::Account);

        // Leaves zero for a client that has a pin, and else the Service's account.
        let mut newcomer = vec![Rule::new().jump(FIND_PORT)];
        let hashes = self.options.has(Feature::Hash);
        newcomer.extend(self.options.families().filter(|_| hashes).map(|family| {
            let pinned = Rule::new()
                .family(family)
                .priority_from(&pin_key(family), PINS);
            pinned.set_priority(0).then(Verdict::Return)
        }));
        newcomer.push(Rule::new().goto(FIND_ACCOUNT));
        self.chain(FIND_NEWCOMER, newcomer);

        let refusals = Counter::PinsRefused.name();
        self.chain(
            REFUSE_PIN,
            [
                Rule::new().jump(FIND_ACCOUNT),
                Rule::new().in_set(REGISTER, refusals),
            ],
        );
        self.chain(PIN, [Rule::new().verdict_from(REGISTER, TIMEOUTS)]);
        self.chain(
            PIN_CLIENT,
            [
                Rule::new().has(TAG).set_priority(0),
                register::save(),
                Rule::new().jump(FIND_TIMEOUT),
                Rule::new().holds_other_than(0).jump(PIN),
                Rule::new().goto(register::RESTORE),
            ],
        );
    }

    /// The rules that pin the client and give the priority back. Every connection that was
    /// translated meets them, whether by us or by another program.
    pub fn after_dnat(&self) -> Vec<Rule> {
        let mut rules = Vec::from_iter(self.options.families().map(|family| {
            Rule::new()
                .family(family)
                .in_set(&[Field::Destination(family)], &sticky_backends(family))
                .jump(PIN_CLIENT)
        }));
        // Forwarding an IPv4 packet has, as a rule, given it a new priority from its DSCP.
        rules.push(Rule::new().has(TAG).jump(register::RESTORE));
        rules
    }

    /// The rules that send a pinned client to its backend, if the route still has that backend.
    pub fn pinned(&self, kind: KeyKind, route: RouteKind) -> Vec<Rule> {
        if !self.options.has(Feature::Hash) {
            return Vec::new();
        }
        let key = pin_key(kind.family);
        let port = load(kind, Column::StickyPort);
        let pinnable = [&kind.fields(), REGISTER].concat();
        let mut pinned = port.clone().priority_from(&key, PINS);
        if self.node.rules.rare.sticky_failover {
            pinned = pinned.not_in_set(PIN_LEASE_KEY, PIN_LEASES);
        }
        vec![
            (kind.pools()).dnat(pinned, &pinnable, &pinnable_map(kind, route)),
            // A pin that is there keeps its value, so a stale one must go.
            port.forget(&key, Field::Priority, PINS),
        ]
    }
}
