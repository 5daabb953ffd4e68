//! The one decision: what a guard says of a client, and on what grounds.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::guard::{Flaw, ListUse};
use super::{Client, ClusterSources, Guard, ListState, Lists, Role, Standing, Test};
use crate::model::{Action, Family, ListName, Note, RangeList};

#[cfg(test)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Admit,
    /// It is let through, and counted as one that would be dropped.
    Audit,
    Drop,
}

#[derive(Debug, Clone, Copy)]
pub struct Decision<'g> {
    pub enforced: Finding<'g>,
    /// `None` unless the client is let through, and some test is only audited.
    pub audited: Option<Finding<'g>>,
}

/// What the tests of one action say together.
#[derive(Debug, Clone, Copy)]
pub struct Finding<'g> {
    pub admits: bool,
    pub ground: Ground,
    /// The test that decides, which names its policy.
    pub test: Option<&'g Test>,
    /// The named list that holds the client.
    pub list: Option<&'g ListName>,
}

/// The serialised names are what `explain -o json` prints.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ground {
    Listed,
    NotListed,
    Denied,
    NotDenied,
    /// The source is the load balancer's own address, and the list covers the node.
    LoadBalancerAddress,
    NoRangeOfFamily,
    NoValidEntry,
    UnreadableList,
    UnknownPolicy,
    LegacyAnnotation,
    AuditOnly,
    OutOfScope,
    /// A policy would refuse it, were it not one of the cluster's pods or nodes.
    ClusterSource,
    /// It would be refused, had it dialled the cluster IP from outside.
    NotFromOutside,
    /// A policy would refuse it, were it not in one of that policy's `except` lists.
    Excepted,
    /// The Service is past a limit, or the kernel refused it.
    ServiceClosed,
}

/// The entry that decides.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Its place in its list, as written.
    pub index: u32,
    pub written: String,
    pub range: IpNet,
    pub note: Option<Note>,
}

impl Guard {
    /// [`FrontendKey::resolve`](crate::model::FrontendKey::resolve) tells whose guard to ask.
    pub fn decide(&self, client: Client, cluster: &ClusterSources, lists: &Lists) -> Decision<'_> {
        let standing = cluster.standing(client);
        let weigh = |action| {
            let findings = self.findings(action, client.address, standing, lists);
            findings.min_by_key(Finding::rank)
        };
        let enforced = weigh(Action::Enforce).unwrap_or(Finding {
            admits: true,
            ground: Ground::AuditOnly,
            test: None,
            list: None,
        });
        let audited = match enforced.admits {
            true => weigh(Action::Audit),
            false => None,
        };
        Decision { enforced, audited }
    }

    /// What each test of one action says. A decision is the weightiest of these.
    pub fn findings<'g, 'l>(
        &'g self,
        action: Action,
        source: IpAddr,
        standing: Standing,
        lists: &'l Lists,
    ) -> impl Iterator<Item = Finding<'g>> + use<'g, 'l> {
        let tests = self.tests().filter(move |test| test.action == action);
        tests.map(move |test| {
            let finding = apply(test, source, lists);
            if finding.admits {
                return finding;
            }
            let excuse = |ground, list| Finding {
                admits: true,
                ground,
                list,
                ..finding
            };
            if self.binds(test.spares_members(), standing) {
                match holder(&test.except, source, lists) {
                    Some(list) => excuse(Ground::Excepted, Some(list)),
                    None => finding,
                }
            } else if test.spares_members() && standing == Standing::Member {
                excuse(Ground::ClusterSource, finding.list)
            } else {
                excuse(Ground::NotFromOutside, finding.list)
            }
        })
    }
}

/// What a test says of an outsider, leaving its exceptions aside.
fn apply<'g>(test: &'g Test, source: IpAddr, lists: &Lists) -> Finding<'g> {
    let family = Family::of(source);
    let finding = |admits, ground, list| Finding {
        admits,
        ground,
        test: Some(test),
        list,
    };
    if !test.families[family] {
        return finding(true, Ground::NotDenied, None);
    }
    let own = test.own.as_ref();
    let is_own = own.is_some_and(|own| own.addresses.contains(source));
    let list = match is_own {
        true => None,
        false => holder(test.named_lists(), source, lists),
    };
    let is_listed = is_own || list.is_some();
    let denies = test.role == Role::Deny;
    let ground = match (own.and_then(|own| own.flaws[family]), denies, is_listed) {
        (Some(flaw), ..) => flaw.into(),
        (None, true, true) => Ground::Denied,
        (None, true, false) => Ground::NotDenied,
        (None, false, true) if own.is_some_and(|own| own.balancer_addresses.contains(&source)) => {
            Ground::LoadBalancerAddress
        }
        (None, false, true) => Ground::Listed,
        (None, false, false) => Ground::NotListed,
    };
    finding(is_listed != denies, ground, list)
}

/// The first of the lists that holds the source.
pub(super) fn holder<'g>(
    uses: &'g [ListUse],
    source: IpAddr,
    lists: &Lists,
) -> Option<&'g ListName> {
    let mut in_force = uses.iter().filter(|it| it.is_in_force).map(|it| &it.name);
    in_force.find(|name| lists.addresses(name).is_some_and(|it| it.contains(source)))
}

impl From<Flaw> for Ground {
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::NoValidEntry => Self::NoValidEntry,
            Flaw::NoRangeOfFamily => Self::NoRangeOfFamily,
            Flaw::UnreadList => Self::UnreadableList,
            Flaw::UnknownMeaning => Self::UnknownPolicy,
            Flaw::LegacyAnnotation => Self::LegacyAnnotation,
            Flaw::ServiceClosed => Self::ServiceClosed,
        }
    }
}

#[cfg(test)]
impl Decision<'_> {
    pub fn outcome(&self) -> Outcome {
        match (self.enforced.admits, self.audited) {
            (false, _) => Outcome::Drop,
            (true, Some(audited)) if !audited.admits => Outcome::Audit,
            (true, _) => Outcome::Admit,
        }
    }
}

impl Finding<'_> {
    /// The least decides. A refusal comes before all else, and a deny list before an allow list,
    /// because mending the latter would not help.
    pub fn rank(&self) -> u8 {
        let denies = self.test.is_some_and(|test| test.role == Role::Deny);
        match (self.admits, self.ground) {
            (false, _) if denies => 0,
            (false, _) => 1,
            (true, Ground::ClusterSource | Ground::NotFromOutside | Ground::Excepted) => 2,
            (true, Ground::Listed) => 3,
            (true, Ground::NotDenied) => 5,
            (true, _) => 4,
        }
    }

    /// The Service's own ranges, if they decide.
    pub fn written_list(&self) -> Option<&RangeList> {
        if self.list.is_some() || self.ground == Ground::NotDenied {
            return None;
        }
        self.test?.own.as_ref()?.written.as_deref()
    }

    /// Finding it takes a pass over its list, so it is left until it is wanted.
    pub fn entry(&self, source: IpAddr, lists: &Lists) -> Option<Entry> {
        let (written, entry) = match (self.list, self.ground) {
            (Some(list), _) => lists.entry(list, source)?,
            (None, Ground::Listed | Ground::Denied | Ground::NotFromOutside) => {
                let written = self.written_list()?;
                let everyone = || written.everyone_in_unlisted(Family::of(source));
                match self.ground {
                    Ground::Listed => (written, written.narrowest(source).or_else(everyone)?),
                    _ => (written, written.narrowest(source)?),
                }
            }
            (None, _) => return None,
        };
        Some(Entry {
            index: entry.index,
            written: written.as_written(entry),
            range: entry.range,
            note: written.note(entry).cloned(),
        })
    }

    /// False if the test names a list that is unreadable, or that has come or gone since the test
    /// was made. Another guard is then on its way.
    pub fn is_certain(&self, lists: &Lists) -> bool {
        let mut uses =
            (self.test.into_iter()).flat_map(|it| it.named_lists().iter().chain(&*it.except));
        uses.all(|list| match lists.get(&list.name) {
            ListState::Read(_) => list.is_in_force,
            ListState::Missing => !list.is_in_force,
            ListState::Unreadable => false,
        })
    }
}
