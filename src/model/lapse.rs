//! The ways in which a restriction can let through more than it says.

/// Each comes with a [`Problem`](super::Problem) that gives the details.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Lapse {
    /// The load balancer opens connections of its own, so nodes never see the client.
    IpModeProxy,
    /// The load balancer has only a host name, which implies the same.
    HostnameOnly,
    /// The Service has no frontend that the restriction covers.
    NotLoadBalancer,
    UnknownAnnotation,
    /// A manifest file misspells or misplaces `loadBalancerSourceRanges`.
    UnknownField,
    InvalidDenyEntry,
    MissingDenyList,
    InvalidLimit,
    /// The kernel lacks what a limit needs, or the node has no room for it.
    LimitLeftOut,
    /// This and the next two arise only outside the strict mode.
    NoValidEntry,
    FamilyNotListed,
    LegacyAnnotation,
}

impl Lapse {
    /// The `reason` label of `sluice_source_range_not_enforced`.
    pub fn name(self) -> &'static str {
        match self {
            Self::IpModeProxy => "ip_mode_proxy",
            Self::HostnameOnly => "hostname_only",
            Self::NotLoadBalancer => "not_load_balancer",
            Self::UnknownAnnotation => "unknown_annotation",
            Self::UnknownField => "unknown_field",
            Self::InvalidDenyEntry => "invalid_deny_entry",
            Self::MissingDenyList => "missing_deny_list",
            Self::InvalidLimit => "invalid_limit",
            Self::LimitLeftOut => "limit_left_out",
            Self::NoValidEntry => "no_valid_entry",
            Self::FamilyNotListed => "family_not_listed",
            Self::LegacyAnnotation => "legacy_annotation",
        }
    }
}
