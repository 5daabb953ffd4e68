//! The parts of nf_tables that some kernels are built without, and that the rules can do without.

use super::TABLE;
use super::layout::source_fields;
use crate::model::Family;
use crate::wire::nft::{BaseChain, Batch, Field, Hook, Limit, Rule, SetKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Fib,
    Log,
    Limit,
    Hash,
    Reject,
    ConnectionMark,
    ConnectionZone,
}

impl Feature {
    pub const ALL: [Self; 7] = [
        Self::Fib,
        Self::Log,
        Self::Limit,
        Self::Hash,
        Self::Reject,
        Self::ConnectionMark,
        Self::ConnectionZone,
    ];

    /// The kernel's build option, after `CONFIG_`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fib => "NFT_FIB_INET",
            Self::Log => "NFT_LOG",
            Self::Limit => "NFT_LIMIT",
            Self::Hash => "NFT_HASH",
            Self::Reject => "NFT_REJECT_INET",
            Self::ConnectionMark => "NF_CONNTRACK_MARK",
            Self::ConnectionZone => "NF_CONNTRACK_ZONES",
        }
    }

    /// A sentence for the log and for `doctor`.
    pub fn describe_absence(self) -> String {
        let outcome = match self {
            Self::Fib => "the rules tell local addresses by a set that follows the node's",
            Self::Log => "nftables' denials are counted but not logged, and BPF drops only SYNs",
            Self::Limit => {
                "nftables logs only each source's first denial, and one Service can use up the \
                 room for pins or for counted sources"
            }
            Self::Hash => "Services get neither session affinity nor hashing",
            Self::Reject => "a connection that should be refused is dropped",
            Self::ConnectionMark => {
                "an iptables firewall is opened neither for health checks nor for Services under \
                 externalTrafficPolicy: Local"
            }
            Self::ConnectionZone => "every connection is in the one zone that BPF can ask about",
        };
        format!("the kernel lacks {}, so {outcome}", self.name())
    }

    /// Whether a user could notice its absence.
    pub fn is_missed(self) -> bool {
        !matches!(self, Self::Fib | Self::ConnectionZone)
    }

    /// Uses it and nothing else that a kernel may lack. It is for a check that is never committed.
    pub fn probe(self) -> Batch {
        const NAME: &str = "probe";
        let minute = std::time::Duration::from_secs(60);
        let zero = 0_u32.to_ne_bytes();
        let rule = match self {
            Self::Fib => Rule::new().routes_locally(Field::DestinationRouteType),
            Self::Log => Rule::new().log(0),
            Self::Limit => {
                let limit = Limit {
                    rate: 1,
                    unit: minute,
                    burst: 1,
                    over: false,
                };
                Rule::new().metered(&[Field::Priority], NAME, minute, limit)
            }
            Self::Hash => {
                let hash = Field::Hash {
                    of: source_fields(Family::V4),
                    seed: 0,
                    modulus: 2,
                    offset: 0,
                };
                Rule::new().is(hash, &zero)
            }
            Self::Reject => Rule::new().reject(),
            Self::ConnectionMark => Rule::new().is(Field::ConnectionMark, &zero),
            Self::ConnectionZone => Rule::new().is(Field::ConnectionZone, &zero[..2]),
        };
        let meter = SetKind::Dynamic {
            size: 1,
            value: &[],
        };
        let mut batch = Batch::default();
        batch.add_table(TABLE);
        batch.add_set(TABLE, NAME, &[Field::Priority], meter);
        batch.add_base_chain(TABLE, NAME, BaseChain::filter(Hook::Input, 0));
        batch.add_rule(TABLE, NAME, &rule);
        batch.in_scratch_tables()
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
