//! Corrects the timestamp that the SYN proxy echoes to a backend.
//!
//! Many kernels shift the echo in the proxy's own ACK as if it were the client's. A backend on Linux
//! 6.15 or later then ignores that ACK, so one that speaks first waits a second. A backend that
//! uses cookies itself reads the client's window scale from the echo, and gets it wrong. So the
//! SYN-ACK's timestamp is noted just before the proxy's hook, and written just after it.

use std::time::Duration;

use super::cookies::{CONFIRMED, FIND_EXTRAS};
use crate::model::Protocol;
use crate::plan::HASH_SEED;
use crate::table::base::register::{self, Register, extras};
use crate::table::base::{Declaration, Layout, MOST_METERS, translated};
use crate::wire::nft::{BaseChain, Field, Hook, Rule};

const TIMESTAMPS: &str = "backend-timestamps";
const NOTE: &str = "note-timestamp";
const PROXY_HOOK_PRIORITY: i32 = i32::MAX - 1;
/// The ACK follows at once. Only the entries of connections without a cookie live this long.
const LIFETIME: Duration = Duration::from_millis(100);
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

pub(super) fn declaration() -> Declaration {
    const NUMBER: Field = Field::Random { modulus: 1 };
    Declaration::dynamic(
        TIMESTAMPS,
        &[Field::Protocol, NUMBER],
        MOST_METERS,
        &[NUMBER],
    )
}

/// Both packets hold the client's first sequence number. `nft` takes only a hash of it for a key.
fn key(number: &'static [Field]) -> [Field; 2] {
    let hash = Field::Hash {
        of: number,
        seed: HASH_SEED,
        modulus: u32::MAX,
        offset: 0,
    };
    [Field::Protocol, hash]
}

impl Layout<'_> {
    pub(super) fn timestamp_echoes(&mut self) {
        let with_flags = |rule: Rule, flags| {
            (rule.protocol(Protocol::Tcp)).masked_is(Field::TcpFlags, &[SYN | ACK], &[flags])
        };
        let takes_cookies = (Rule::new().has(extras::TAKES_COOKIES)).protocol(Protocol::Tcp);
        let of_syn_ack = key(&[Field::TcpAcknowledgement]);
        self.chain(
            NOTE,
            [
                register::save(),
                Rule::new().jump(FIND_EXTRAS),
                takes_cookies.remember(&of_syn_ack, Field::TcpTimestamp, TIMESTAMPS, LIFETIME),
                Rule::new().goto(register::RESTORE),
            ],
        );
        let before = BaseChain::filter(Hook::Postrouting, PROXY_HOOK_PRIORITY - 1);
        // The proxy's own SYN-ACK, which carries the cookie, belongs to no entry.
        let is_backends =
            translated().has_any_bit(Field::ConnectionStatus, &CONFIRMED.to_ne_bytes());
        let syn_ack = with_flags(is_backends, SYN | ACK);
        self.base_chain("cookies-before-proxy", before, vec![syn_ack.goto(NOTE)]);

        let of_ack = key(&[Field::TcpSequence]);
        let by_no_link = Rule::new().is(Field::InputIndex, &0_u32.to_ne_bytes());
        let correct = with_flags(by_no_link, ACK)
            .echo_timestamp_from(&of_ack, TIMESTAMPS)
            .forget(&of_ack, Field::TcpTimestamp, TIMESTAMPS);
        let after = BaseChain::filter(Hook::Postrouting, PROXY_HOOK_PRIORITY + 1);
        self.base_chain("cookies-after-proxy", after, vec![correct]);
    }
}
