//! Asks what this kernel supports, by transactions that are checked and never committed.

use anyhow::anyhow;

use crate::host;
use crate::model::LimitKind;
use crate::netlink::nft::{CommitError, Nftables};
use crate::plan::{CookieRules, Settings};
use crate::table::{self, Feature, MissingFeatures, Options, TABLE};
use crate::wire::nft::{Batch, Table};

/// Finds which optional features the kernel lacks, and checks that it would take our rules without
/// them. The error names the remedy.
pub fn probe(ipv6: bool) -> anyhow::Result<MissingFeatures> {
    let (mut nft, mut missing) = (connect()?, MissingFeatures::default());
    let refused = |error: CommitError| with_remedy(&error, Some(error.errno()));
    for feature in Feature::ALL {
        match nft.check(feature.probe()) {
            Ok(()) => {}
            Err(error) if [libc::ENOENT, libc::EOPNOTSUPP].contains(&error.errno()) => {
                missing.insert(feature);
            }
            Err(_) if feature == Feature::PacketRewriting => missing.insert(feature),
            Err(error) => return Err(refused(error)),
        }
    }
    let options = Options {
        ipv6,
        missing,
        ..Options::default()
    };
    // A flood is no time to learn that the kernel refuses these rules.
    if lack_for_cookies(missing).is_none() {
        match nft.check(table::feature_probe(options, CookieRules::All)) {
            Ok(()) => return Ok(missing),
            Err(_) => missing.insert(Feature::SynProxy),
        }
    }
    nft.check(table::feature_probe(options, CookieRules::Absent))
        .map_err(refused)?;
    Ok(missing)
}

/// Adds to the settings what plans must know of the kernel.
pub fn on_this_kernel(settings: Settings, missing: MissingFeatures) -> Settings {
    let needs = [
        (LimitKind::Rate, Feature::Limit),
        (LimitKind::Connections, Feature::ConnectionCount),
    ];
    let unmet = needs.into_iter().filter(|(_, it)| missing.contains(*it));
    Settings {
        kernel_lacks_hashing: missing.contains(Feature::Hash),
        kernel_lacks_sampling: missing.contains(Feature::Limit),
        unenforceable_limits: unmet.map(|(kind, it)| (kind, it.name())).collect(),
        why_no_cookies: why_no_cookies(missing),
        window_scale: host::default_window_scale(),
        ..settings
    }
}

pub fn why_no_cookies(missing: MissingFeatures) -> Option<&'static str> {
    // The ACK that returns a cookie is then invalid, and would skip the guard and DNAT.
    let is_strict = host::sysctl("net.netfilter.nf_conntrack_tcp_loose").is_ok_and(|it| it == 0);
    lack_for_cookies(missing).or(is_strict.then_some("net.netfilter.nf_conntrack_tcp_loose is 0"))
}

fn lack_for_cookies(missing: MissingFeatures) -> Option<&'static str> {
    missing.iter().find_map(|feature| match feature {
        Feature::SynProxy => Some("its kernel lacks NFT_SYNPROXY"),
        Feature::Hash => Some("its kernel lacks NFT_HASH"),
        Feature::PacketRewriting => {
            Some("its kernel lets no rule rewrite a packet in a user namespace")
        }
        _ => None,
    })
}

/// Whether a table can have an owner and still outlive it, as from Linux 6.9 on.
pub fn supports_ownership() -> bool {
    let mut batch = Batch::default();
    batch.add_table_with(TABLE, Table::OWNED | Table::PERSISTENT);
    Nftables::open().is_ok_and(|mut nft| nft.check(batch.in_scratch_tables()).is_ok())
}

pub(super) fn connect() -> anyhow::Result<Nftables> {
    Nftables::open().map_err(|error| with_remedy(&error, error.raw_os_error()))
}

pub(super) fn with_remedy(error: &dyn std::fmt::Display, errno: Option<i32>) -> anyhow::Error {
    match errno {
        Some(libc::EPERM | libc::EACCES) => anyhow!(
            "not allowed to use nftables: run as root, or grant CAP_NET_ADMIN (in a pod, add NET_ADMIN to \
             securityContext.capabilities)"
        ),
        _ => anyhow!(
            "cannot use nftables ({error}): use Linux 5.13 or later, and load the modules nf_tables, nft_chain_nat, \
             nft_nat, nft_masq, nft_ct and nft_numgen"
        ),
    }
}
