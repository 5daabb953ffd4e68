//! What the kernel enforced before a restart. It stands in for lists and policies for as long as
//! those cannot be read.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::HashMap;

use super::guard::ListUse;
use super::{Lists, Origin, Role, SourceLimit, Test};
use crate::model::{
    Action, Family, FrontendKey, FrontendKind, LimitKind, ListName, Listing, PerFamily, PortSet,
    Scope, Service, ServicePort,
};

/// A policy's test, as far as the kernel's rules tell it. Lists go by their labels.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeptTest {
    pub action: Action,
    pub denied: Option<CompactString>,
    /// The lists that it allows or, beside `denied`, excepts.
    pub admitted: Vec<CompactString>,
}

/// The same for a policy's limit.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeptLimit {
    pub kind: LimitKind,
    pub value: u32,
    pub action: Action,
    pub except: Vec<CompactString>,
}

impl KeptLimit {
    pub(super) fn revive(
        &self,
        lists: &Lists,
        name_of: impl Fn(&CompactString) -> ListName,
    ) -> Arc<SourceLimit> {
        Arc::new(SourceLimit {
            origin: Origin::KeptPolicy,
            kind: self.kind,
            value: self.value,
            action: self.action,
            scope: Scope::All,
            ports: PortSet::default(),
            except: uses(&self.except, lists, name_of),
        })
    }
}

#[derive(Debug, Clone, Default)]
pub struct KeptRestrictions {
    /// Lacks the frontends that admitted nobody, as those have lost their tests.
    pub by_frontend: HashMap<FrontendKey, BTreeSet<KeptTest>>,
    /// Lacks the frontends that had none.
    pub limits: HashMap<FrontendKey, BTreeSet<KeptLimit>>,
    /// By label.
    pub lists: BTreeMap<CompactString, Listing>,
}

impl KeptRestrictions {
    pub fn has_policies(&self) -> bool {
        self.by_frontend.values().any(|tests| !tests.is_empty()) || !self.limits.is_empty()
    }

    pub(super) fn all_tests(&self) -> PerFamily<BTreeSet<KeptTest>> {
        let mut all = PerFamily::<BTreeSet<KeptTest>>::default();
        for (frontend, tests) in &self.by_frontend {
            all[frontend.family()].extend(tests.iter().cloned());
        }
        all
    }

    /// The tests of one port's frontends of one kind, where external IPs count as NodePorts. `None`
    /// if the kernel had none of those frontends.
    pub(super) fn tests_of(
        &self,
        (service, port): (&Service, &ServicePort),
        kind: FrontendKind,
        family: Family,
        is_its_own: impl Fn(&FrontendKey) -> bool,
    ) -> Option<BTreeSet<KeptTest>> {
        let addresses = match kind {
            FrontendKind::ClusterIp => service.cluster_ips[family].as_slice(),
            FrontendKind::LoadBalancerIp => &service.load_balancer_ips,
            FrontendKind::ExternalIp | FrontendKind::NodePort => &service.external_ips,
        };
        // Policies treat all of those addresses alike, so a few stand for the rest.
        const ADDRESSES_LOOKED_AT: usize = 16;
        let is_of_kind = |address: &&IpAddr| {
            Family::of(**address) == family
                && (kind != FrontendKind::NodePort || !service.load_balancer_ips.contains(address))
        };
        let addresses = addresses
            .iter()
            .filter(is_of_kind)
            .take(ADDRESSES_LOOKED_AT);
        let mut frontends = Vec::from_iter(addresses.map(|&it| port.at(it)));
        if let (FrontendKind::NodePort, Some(number)) = (kind, port.node_port) {
            frontends.push(FrontendKey::node_port(family, port.protocol, number));
        }
        frontends.retain(is_its_own);
        let found = frontends.iter().filter_map(|it| self.by_frontend.get(it));
        found.cloned().reduce(|all, tests| &all | &tests)
    }
}

/// Kept tests as a guard has them. `name_of` gives the list that a label stands for.
pub fn revive(
    kept: &PerFamily<BTreeSet<KeptTest>>,
    lists: &Lists,
    name_of: impl Fn(&CompactString) -> ListName,
) -> Vec<Test> {
    let mut families = BTreeMap::<&KeptTest, PerFamily<bool>>::new();
    for family in Family::ALL {
        for test in &kept[family] {
            families.entry(test).or_default()[family] = true;
        }
    }
    let uses = |labels| uses(labels, lists, &name_of);
    let revived = families.into_iter().map(|(test, families)| {
        let (role, named, except) = match &test.denied {
            Some(denied) => (Role::Deny, std::slice::from_ref(denied), &test.admitted[..]),
            None => (Role::Allow, &test.admitted[..], &[][..]),
        };
        Test {
            origin: Origin::KeptPolicy,
            families,
            lists: Some(uses(named)),
            except: uses(except),
            ..Test::new(role, test.action, Scope::All)
        }
    });
    revived.collect()
}

fn uses(
    labels: &[CompactString],
    lists: &Lists,
    name_of: impl Fn(&CompactString) -> ListName,
) -> Arc<[ListUse]> {
    let names = Vec::from_iter(labels.iter().map(name_of));
    ListUse::all(&names, |name| lists.addresses(name).is_some())
}
