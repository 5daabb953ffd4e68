//! The annotations that we read, and names that are nearly theirs.

use super::Kind;

pub const LEGACY_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
pub const DENY_RANGES: &str = "kube-sluice/deny-source-ranges";
pub const SCOPE: &str = "kube-sluice/source-ranges-scope";
pub const ACTION: &str = "kube-sluice/source-ranges-action";
pub const PORTS: &str = "kube-sluice/source-ranges-ports";
pub const ALLOW_LISTS: &str = "kube-sluice/allow-lists";
pub const DENY_LISTS: &str = "kube-sluice/deny-lists";
pub const RATE_LIMIT: &str = "kube-sluice/source-rate-limit";
pub const CONNECTION_LIMIT: &str = "kube-sluice/source-connection-limit";
pub const SYN_COOKIES: &str = "kube-sluice/syn-cookies";
pub const LOAD_BALANCING: &str = "kube-sluice/load-balancing";
pub const FAILOVER: &str = "kube-sluice/failover";
pub const SLOW_START: &str = "kube-sluice/slow-start";
pub const DRAIN_TIMEOUT: &str = "kube-sluice/drain-timeout";
pub const PORT_RANGES: &str = "kube-sluice/port-ranges";
pub const SPLIT: &str = "kube-sluice/split";
pub const WEIGHT: &str = "kube-sluice/weight";
pub const REFRESHED_AT: &str = "kube-sluice/refreshed-at";
pub const MAX_AGE: &str = "kube-sluice/max-age";
pub const CILIUM_POLICY: &str = "service.cilium.io/src-ranges-policy";
pub const CILIUM_ALGORITHM: &str = "service.cilium.io/lb-algorithm";
pub const CILIUM_WEIGHT: &str = "service.cilium.io/weight";
pub const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// Their names are so distinctive that a like name under any prefix must mean them.
const DISTINCTIVE: [&str; 6] = [
    DENY_RANGES,
    SCOPE,
    ACTION,
    PORTS,
    LEGACY_RANGES,
    CILIUM_POLICY,
];
/// Other programs use these same words under prefixes of their own.
const COMMON: [&str; 12] = [
    ALLOW_LISTS,
    DENY_LISTS,
    RATE_LIMIT,
    CONNECTION_LIMIT,
    SYN_COOKIES,
    LOAD_BALANCING,
    FAILOVER,
    SLOW_START,
    DRAIN_TIMEOUT,
    PORT_RANGES,
    SPLIT,
    WEIGHT,
];
const BORROWED: [&str; 3] = [CILIUM_ALGORITHM, CILIUM_WEIGHT, TRIGGER_TIME];
const OF_LISTS: [&str; 2] = [REFRESHED_AT, MAX_AGE];

/// The names and numbers in a value of [`PORTS`].
pub fn port_items(text: &str) -> impl Iterator<Item = &str> {
    let items = text.split([',', '\n']).map(str::trim);
    items.filter(|item| !item.is_empty())
}

/// The same key, if it is one that we read.
pub fn known(key: &str) -> Option<&'static str> {
    let all = DISTINCTIVE.into_iter().chain(COMMON).chain(BORROWED);
    all.chain(OF_LISTS).find(|known| *known == key)
}

pub fn path(key: &str) -> String {
    format!("metadata.annotations[{key}]")
}

/// What to do about a key that we do not read, though it seems to be meant for us.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Correction {
    pub fix: String,
    /// False only if it is clearly about balancing or cookies.
    pub may_restrict: bool,
}

pub fn correction(key: &str) -> Option<Correction> {
    fn name(key: &str) -> &str {
        key.rsplit('/').next().unwrap_or(key)
    }
    let prefix = key.split(['/', '.']).next().unwrap_or(key);
    let is_ours = key.starts_with("kube-sluice") || nearest(prefix, ["kube-sluice"]).is_some();
    let candidates = || {
        let common = COMMON.into_iter().filter(|_| is_ours);
        DISTINCTIVE.into_iter().chain(common)
    };
    let meant = nearest(name(key), candidates().map(name))
        .and_then(|near| candidates().find(|known| name(known) == near));
    let fix = match meant {
        Some(meant) => format!("write {meant}"),
        None if is_ours => {
            let ours = candidates().filter(|it| it.starts_with("kube-sluice"));
            format!("use one of {}", Vec::from_iter(ours).join(", "))
        }
        None => {
            nearest(key, ["loadBalancerSourceRanges"])?;
            "move it to spec.loadBalancerSourceRanges".into()
        }
    };
    let may_restrict = !matches!(
        meant,
        Some(
            LOAD_BALANCING
                | SPLIT
                | WEIGHT
                | SYN_COOKIES
                | FAILOVER
                | SLOW_START
                | DRAIN_TIMEOUT
                | PORT_RANGES
        )
    );
    Some(Correction { fix, may_restrict })
}

/// What to do about a known annotation of ours on a kind of object where it means nothing.
pub fn misplacement(key: &str, kind: Kind) -> Option<String> {
    match (key, kind) {
        (WEIGHT, Kind::Service) => Some(format!("put it on an EndpointSlice, or use {SPLIT}")),
        (
            LOAD_BALANCING | SPLIT | RATE_LIMIT | CONNECTION_LIMIT | SYN_COOKIES | FAILOVER
            | SLOW_START | DRAIN_TIMEOUT | PORT_RANGES,
            Kind::EndpointSlice,
        ) => Some("put it on the Service".into()),
        (REFRESHED_AT | MAX_AGE, _) => Some("put it on a SourceRangeList".into()),
        _ => None,
    }
}

/// The known name that `name` is a misspelling of. Case does not count, and a longer name may be
/// further off.
pub fn nearest<'k>(name: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let distance = |known: &'k str| {
        let allowance = (known.len() / 6).clamp(1, 3);
        (name.len().abs_diff(known.len()) <= allowance)
            .then(|| strsim::osa_distance(&name.to_lowercase(), &known.to_lowercase()))
            .filter(|&distance| distance <= allowance)
            .map(|distance| (distance, known))
    };
    let (_, nearest) = known.into_iter().filter_map(distance).min()?;
    Some(nearest)
}
