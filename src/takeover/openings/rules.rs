//! Each rule that we write to iptables. `ruleset/layout/openings.rs` sets the marks that they test.

use crate::netlink::firewall::{ConnectionTest, Extension, ForeignRule, NewRule, Place};
use crate::table::connection_mark_mask;

/// Begins the comment of each of our rules, which is how we know them again.
const COMMENT_PREFIX: &str = "kube-sluice: ";

pub fn is_ours(rule: &ForeignRule) -> bool {
    (rule.comment.as_ref()).is_some_and(|it| it.starts_with(COMMENT_PREFIX))
}

/// All but the last accept what they match.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OurRule {
    /// The rest of a connection whose first packet was let through, as in kube-proxy.
    Established,
    /// A client that sends again before it has had an answer.
    Repeated,
    /// The first packet of a translated connection that is to be masqueraded.
    Masqueraded,
    /// The first packet of a connection under `externalTrafficPolicy: Local`.
    Unmasqueraded,
    HealthCheckBegins,
    HealthCheckGoesOn,
    /// Sets the masquerade bit, for programs that jump to kube-proxy's chain for that.
    MarkForMasquerading,
}

impl OurRule {
    /// A kernel may lack the match for that.
    pub fn tests_connection_mark(self) -> bool {
        matches!(
            self,
            Self::Unmasqueraded | Self::HealthCheckBegins | Self::HealthCheckGoesOn
        )
    }

    /// Two rules that differ never have the same comment.
    pub fn comment(self, mark: u32) -> String {
        let what = match self {
            Self::Established => "established connections".into(),
            Self::Repeated => "translated connections that were let through".into(),
            Self::Masqueraded => format!("Service traffic marked {mark:#x}"),
            Self::Unmasqueraded => format!("Service connections marked {mark:#x}"),
            Self::HealthCheckBegins => format!("new health checks marked {mark:#x}"),
            Self::HealthCheckGoesOn => format!("open health checks marked {mark:#x}"),
            Self::MarkForMasquerading => format!("ask for masquerading with {mark:#x}"),
        };
        format!("{COMMENT_PREFIX}{what}")
    }

    /// For a chain that INPUT may jump to as well, where the rule would open the node itself.
    pub fn forwarded_at(self, place: Place, mark: u32) -> NewRule {
        let mut rule = self.at(place, mark);
        rule.matches.insert(0, Extension::not_for_this_host());
        rule
    }

    pub fn at(self, place: Place, mark: u32) -> NewRule {
        use ConnectionTest::{Confirmed, EstablishedOrRelated, Translated, TranslatedAndConfirmed};
        let connection = Extension::connection;
        let packet_mark = || Extension::mark(mark);
        let connection_mark = || Extension::connection_mark(mark, connection_mark_mask(mark));
        let mut matches = match self {
            Self::Established => vec![connection(EstablishedOrRelated)],
            Self::Repeated => vec![connection(TranslatedAndConfirmed)],
            // Another program's mark may happen to hold the bit, so a mark alone is not enough.
            Self::Masqueraded => vec![packet_mark(), connection(Translated)],
            Self::Unmasqueraded => vec![connection_mark(), connection(Translated)],
            Self::HealthCheckBegins => vec![packet_mark(), connection_mark()],
            Self::HealthCheckGoesOn => vec![connection_mark(), connection(Confirmed)],
            Self::MarkForMasquerading => Vec::new(),
        };
        matches.push(Extension::comment(&self.comment(mark)));
        NewRule {
            place,
            matches,
            target: (self == Self::MarkForMasquerading).then(|| Extension::set_mark(mark)),
        }
    }
}
