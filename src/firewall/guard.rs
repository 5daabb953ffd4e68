//! The tests that a client must pass to use a frontend.

use std::net::IpAddr;
use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::Standing;
use crate::model::{
    ALLOW_LISTS_PATH, Action, AddressSet, DENY_LISTS_PATH, Family, ListName, PerFamily, PortSet,
    RangeList, Ranges, Scope,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Deny,
    Allow,
    DefaultAllow,
}

/// Who demands a test.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    Service,
    Policy(CompactString),
    /// A policy that the kernel held at the start, and that cannot be read now.
    KeptPolicy,
}

impl Origin {
    pub fn policy(&self) -> Option<&CompactString> {
        match self {
            Self::Policy(name) => Some(name),
            Self::Service | Self::KeptPolicy => None,
        }
    }
}

/// A list that a test names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListUse {
    pub name: ListName,
    /// False if the list was missing or unreadable when the test was made. It then holds nobody,
    /// and costs the kernel nothing.
    pub is_in_force: bool,
}

impl ListUse {
    pub fn all<'a>(
        names: impl IntoIterator<Item = &'a ListName>,
        is_in_force: impl Fn(&ListName) -> bool,
    ) -> Arc<[Self]> {
        let of = |name: &ListName| Self {
            name: name.clone(),
            is_in_force: is_in_force(name),
        };
        names.into_iter().map(of).collect()
    }
}

/// Why a Service's own ranges do not mean what they say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    NoValidEntry,
    NoRangeOfFamily,
    UnreadList,
    UnknownMeaning,
    LegacyAnnotation,
    /// The Service is past a limit, or the kernel refused it.
    ServiceClosed,
}

/// Addresses that stand in the Service itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnRanges {
    /// Where they are written, if anywhere.
    pub written: Option<Arc<RangeList>>,
    pub addresses: Ranges,
    /// Where there is one, `addresses` holds everyone or nobody, as the mode has it.
    pub flaws: PerFamily<Option<Flaw>>,
    /// Those of the load balancer's addresses that are admitted only because the node is.
    pub balancer_addresses: Box<[IpAddr]>,
}

/// One demand on a client's address: to be in its ranges or lists, or for [`Role::Deny`], in none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Test {
    pub origin: Origin,
    pub role: Role,
    pub action: Action,
    pub scope: Scope,
    /// Only for reports. A guard holds a test only if that covers the guard's ports.
    pub ports: PortSet,
    /// Those that it is made in.
    pub families: PerFamily<bool>,
    pub own: Option<OwnRanges>,
    /// `None` if it is about the Service's own ranges alone.
    pub lists: Option<Arc<[ListUse]>>,
    /// A client in one of these passes.
    pub except: Arc<[ListUse]>,
    /// It holds for a connection's later packets too, and not just for its first.
    pub judges_open_connections: bool,
}

impl Test {
    /// A test by the Service, as yet of nothing.
    pub fn new(role: Role, action: Action, scope: Scope) -> Self {
        Self {
            origin: Origin::Service,
            role,
            action,
            scope,
            ports: PortSet::default(),
            families: PerFamily::from_fn(|_| true),
            own: None,
            lists: None,
            except: Arc::default(),
            judges_open_connections: true,
        }
    }

    pub fn policy(&self) -> Option<&CompactString> {
        self.origin.policy()
    }

    pub fn spares_members(&self) -> bool {
        self.origin != Origin::Service
    }

    pub fn named_lists(&self) -> &[ListUse] {
        self.lists.as_deref().unwrap_or_default()
    }

    /// The field or annotation that names its lists.
    pub fn path_of_lists(&self) -> &'static str {
        match (&self.origin, self.role) {
            (Origin::Service, Role::Deny) => DENY_LISTS_PATH,
            (Origin::Service, _) => ALLOW_LISTS_PATH,
            (_, Role::Deny) => "spec.deny",
            (_, Role::Allow) => "spec.allow",
            (_, Role::DefaultAllow) => "spec.defaultAllow",
        }
    }
}

/// The default admits everyone.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Guard {
    own: Vec<Test>,
    /// All Services that the same policies select share these.
    of_policies: Arc<Vec<Test>>,
    /// The frontend is a cluster IP, which is guarded only against those who come from outside.
    pub outsiders_only: bool,
    /// By action, whom the tests that name no list admit together. `None` is everyone.
    admitted: [PerFamily<Option<Arc<AddressSet>>>; 2],
}

impl Guard {
    pub fn new(own: Vec<Test>, of_policies: Arc<Vec<Test>>, outsiders_only: bool) -> Self {
        let admitted_by = |action| PerFamily::from_fn(|family| admitted(&own, action, family));
        Self {
            admitted: [admitted_by(Action::Enforce), admitted_by(Action::Audit)],
            own,
            of_policies,
            outsiders_only,
        }
    }

    /// A guard for the same frontend that admits nobody, and needs no set or chain in the kernel.
    pub fn closed(&self) -> Self {
        let test = Test {
            own: Some(OwnRanges {
                written: None,
                addresses: Ranges::nobody(),
                flaws: PerFamily::from_fn(|_| Some(Flaw::ServiceClosed)),
                balancer_addresses: Box::default(),
            }),
            ..Test::new(Role::Allow, Action::Enforce, Scope::All)
        };
        Self::new(vec![test], Arc::default(), self.outsiders_only)
    }

    /// The Service's own come first.
    pub fn tests(&self) -> impl Iterator<Item = &Test> + Clone {
        self.own.iter().chain(&*self.of_policies)
    }

    pub fn own_tests(&self) -> &[Test] {
        &self.own
    }

    /// The ranges that stand in the Service itself, as they are written.
    pub fn written_lists(&self, role: Role) -> Vec<Arc<RangeList>> {
        let mut lists = Vec::new();
        for test in self.own.iter().filter(|test| test.role == role) {
            // The mode `audit` makes two tests of each list.
            if let Some(list) = test.own.as_ref().and_then(|own| own.written.as_ref())
                && !lists.iter().any(|known| Arc::ptr_eq(known, list))
            {
                lists.push(list.clone());
            }
        }
        lists
    }

    pub fn tests_of_policies(&self) -> &Arc<Vec<Test>> {
        &self.of_policies
    }

    /// Whom the Service's own ranges admit, leaving lists aside. `None` is everyone.
    pub fn admitted_by_ranges(&self, action: Action, family: Family) -> Option<&Arc<AddressSet>> {
        self.admitted[action as usize][family].as_ref()
    }

    /// Named lists are ours alone, so beside one, no mode keeps kube-proxy's leniency towards open
    /// connections.
    pub fn judges_open_connections(&self, action: Action) -> bool {
        (self.tests()).any(|test| test.action == action && test.judges_open_connections)
    }

    /// Whether a test applies to a client of this standing at all.
    pub(super) fn binds(&self, spares_members: bool, standing: Standing) -> bool {
        binds(self.outsiders_only, spares_members, standing)
    }
}

/// The same for a test or a limit, on any frontend.
pub(super) fn binds(outsiders_only: bool, spares_members: bool, standing: Standing) -> bool {
    match standing {
        Standing::Outsider => true,
        Standing::Insider => !outsiders_only,
        Standing::Member => !outsiders_only && !spares_members,
    }
}

fn admitted(tests: &[Test], action: Action, family: Family) -> Option<Arc<AddressSet>> {
    let mut admitted: Option<Arc<AddressSet>> = None;
    for test in tests {
        let Some(own) = &test.own else { continue };
        if test.action != action || test.lists.is_some() {
            continue;
        }
        let passing = match test.role {
            Role::Deny => Arc::new(own.addresses[family].complement()),
            Role::Allow | Role::DefaultAllow => own.addresses[family].clone(),
        };
        admitted = Some(match admitted {
            Some(so_far) => Arc::new(so_far.intersection(&passing)),
            None => passing,
        });
    }
    admitted.filter(|it| !it.is_full())
}
