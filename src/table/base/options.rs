//! The table's names, and what shapes its rules for the life of the process.

use super::{Feature, MissingFeatures};
use crate::model::Family;
use crate::wire::nft::{Table, TableFamily};

pub const FORMAT: u32 = 2;

pub const TABLE: Table = Table {
    family: TableFamily::Inet,
    name: "kube-sluice-v2",
};

/// One of these holds the rules. When it cannot be kept, as when its ownership must change, the
/// other is filled beside it, so that no connection meets a gap.
pub const TABLES: [Table; 2] = [
    TABLE,
    Table {
        name: "kube-sluice-v2b",
        ..TABLE
    },
];

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub ipv6: bool,
    /// What this kernel was built without.
    pub missing: MissingFeatures,
    /// The configuration names iptables or ipvs mode.
    pub iptables_behaviour: bool,
    /// No other program may write to the table.
    pub owned: bool,
    /// The one bit of the packet mark that asks for masquerading.
    pub masquerade_mark: u32,
    /// Some links are meant to have an early drop.
    pub drops_early: bool,
    /// The nftables hook judges every packet, and not only a bare SYN.
    pub stateless_ingress: bool,
    /// Drop a backend's TCP segments that conntrack calls invalid.
    pub drops_stray_segments: bool,
    /// Per second and Service; zero logs none.
    pub denial_log_rate: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ipv6: true,
            missing: MissingFeatures::default(),
            iptables_behaviour: false,
            owned: false,
            masquerade_mark: 1 << 14,
            drops_early: true,
            stateless_ingress: false,
            drops_stray_segments: false,
            denial_log_rate: 0,
        }
    }
}

impl Options {
    pub(in crate::table) fn families(self) -> impl Iterator<Item = Family> + Clone {
        let served = move |family: &Family| self.ipv6 || *family == Family::V4;
        Family::ALL.into_iter().filter(served)
    }

    pub(in crate::table) fn has(self, feature: Feature) -> bool {
        !self.missing.contains(feature)
    }

    pub(in crate::table) fn marks_openings(self) -> bool {
        self.iptables_behaviour && self.has(Feature::ConnectionMark)
    }

    pub(in crate::table) fn table_flags(self) -> u32 {
        if self.owned {
            Table::OWNED | Table::PERSISTENT
        } else {
            0
        }
    }
}
