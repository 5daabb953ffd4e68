//! The parts of nf_tables that some kernels are built without, and that the rules can do without.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Fib,
    Log,
    Limit,
    Hash,
    Reject,
    ConnectionMark,
    ConnectionZone,
    ConnectionCount,
    SynProxy,
    /// Newer kernels forbid it in a user namespace.
    PacketRewriting,
}

impl Feature {
    pub const ALL: [Self; 10] = [
        Self::Fib,
        Self::Log,
        Self::Limit,
        Self::Hash,
        Self::Reject,
        Self::ConnectionMark,
        Self::ConnectionZone,
        Self::ConnectionCount,
        Self::SynProxy,
        Self::PacketRewriting,
    ];

    /// The kernel's build option after `CONFIG_`, if there is one.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fib => "NFT_FIB_INET",
            Self::Log => "NFT_LOG",
            Self::Limit => "NFT_LIMIT",
            Self::Hash => "NFT_HASH",
            Self::Reject => "NFT_REJECT_INET",
            Self::ConnectionMark => "NF_CONNTRACK_MARK",
            Self::ConnectionZone => "NF_CONNTRACK_ZONES",
            Self::ConnectionCount => "NFT_CONNLIMIT",
            Self::SynProxy => "NFT_SYNPROXY",
            Self::PacketRewriting => "PACKET_REWRITING",
        }
    }

    /// A sentence for the log and for `doctor`.
    pub fn describe_absence(self) -> String {
        let outcome = match self {
            Self::Fib => "the rules tell local addresses by a set that follows the node's",
            Self::Log => "nftables' denials are counted but not logged, and BPF drops only SYNs",
            Self::Limit => {
                "no rate limit holds, no dead backend is noticed, nftables logs only each source's \
                 first denial, and one Service can use up the room for pins or for counted sources"
            }
            Self::Hash => "Services get no session affinity, hashing or SYN cookies",
            Self::Reject => "a connection that should be refused is dropped",
            Self::ConnectionMark => {
                "an iptables firewall is opened neither for health checks nor for Services under \
                 externalTrafficPolicy: Local"
            }
            Self::ConnectionZone => "every connection is in the one zone that BPF can ask about",
            Self::ConnectionCount => "no limit on a source's open connections holds",
            Self::SynProxy | Self::PacketRewriting => "no SYN flood is answered with cookies",
        };
        format!("the kernel lacks {}, so {outcome}", self.name())
    }

    /// Whether a user could notice its absence.
    pub fn is_missed(self) -> bool {
        !matches!(self, Self::Fib | Self::ConnectionZone)
    }
}

/// By default, none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MissingFeatures([bool; Feature::ALL.len()]);

impl MissingFeatures {
    pub fn contains(self, feature: Feature) -> bool {
        self.0[feature as usize]
    }

    pub fn insert(&mut self, feature: Feature) {
        self.0[feature as usize] = true;
    }

    pub fn iter(self) -> impl Iterator<Item = Feature> {
        Feature::ALL
            .into_iter()
            .filter(move |it| self.contains(*it))
    }
}
