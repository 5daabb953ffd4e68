//! The guards of one Service.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use compact_str::CompactString;

use super::lists::Gaps;
use super::{Guard, Test};
use crate::model::{FrontendKind, PortKey, ServicePort};

/// One kind of frontend for each guard that a port has. External IPs share the NodePorts'.
pub const GUARDED_KINDS: [FrontendKind; 3] = [
    FrontendKind::LoadBalancerIp,
    FrontendKind::NodePort,
    FrontendKind::ClusterIp,
];

/// In the order of [`GUARDED_KINDS`].
pub type Guards = [Option<Arc<Guard>>; 3];

/// All that restricts one Service's clients. Services that the same policies select, and that
/// restrict nothing themselves, share one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceRules {
    /// One for each class of ports that are restricted alike. Most Services have one class.
    classes: Box<[Guards]>,
    /// Lacks the ports of the first class.
    class_of_port: BTreeMap<PortKey, usize>,
    /// Those of the named deny lists that it enforces.
    pub deny_gaps: Gaps,
}

impl SourceRules {
    pub(super) fn alike(guards: Guards, deny_gaps: Gaps) -> Self {
        Self {
            classes: [guards].into(),
            class_of_port: BTreeMap::new(),
            deny_gaps,
        }
    }

    /// Each of `classes` treats all ports alike. `None` if none of them restricts anything.
    pub(super) fn by_port(
        classes: &[Option<Arc<Self>>],
        class_of_port: Vec<(PortKey, usize)>,
    ) -> Option<Self> {
        classes.iter().flatten().next()?;
        let guards = |class: &Option<Arc<Self>>| class.as_ref().map(|it| it.classes[0].clone());
        let others = class_of_port.into_iter().filter(|&(_, class)| class > 0);
        Some(Self {
            classes: classes
                .iter()
                .map(|it| guards(it).unwrap_or_default())
                .collect(),
            class_of_port: others.collect(),
            deny_gaps: Gaps::of_all(classes.iter().flatten().map(|it| it.deny_gaps)),
        })
    }

    pub fn guard(&self, kind: FrontendKind, port: PortKey) -> Option<&Arc<Guard>> {
        let class = self.class_of_port.get(&port);
        of_kind(&self.classes[class.copied().unwrap_or(0)], kind)
    }

    /// One port for each class of those that are restricted alike.
    pub fn distinct_ports<'p>(&self, ports: impl Iterator<Item = &'p ServicePort>) -> Vec<PortKey> {
        let mut seen = BTreeSet::new();
        let keys = ports.map(ServicePort::key);
        keys.filter(|key| seen.insert(self.class_of_port.get(key)))
            .collect()
    }

    /// Those that this kind of frontend has on any port.
    pub fn guards_of(&self, kind: FrontendKind) -> impl Iterator<Item = &Arc<Guard>> {
        (self.classes.iter()).filter_map(move |guards| of_kind(guards, kind))
    }

    pub fn guards(&self) -> impl Iterator<Item = &Arc<Guard>> {
        self.classes.iter().flatten().flatten()
    }

    pub fn with_each_guard(&self, change: impl Fn(&Guard) -> Guard) -> Self {
        let change = |guard: &Option<Arc<Guard>>| Some(Arc::new(change(guard.as_ref()?)));
        Self {
            classes: self
                .classes
                .iter()
                .map(|it| it.each_ref().map(change))
                .collect(),
            ..self.clone()
        }
    }

    /// The names of the policies that have some effect on it, in order.
    pub fn policies(&self) -> Vec<CompactString> {
        let tests = self.guards().flat_map(|guard| guard.tests());
        Vec::from_iter(BTreeSet::from_iter(tests.filter_map(Test::policy).cloned()))
    }
}

fn of_kind(guards: &Guards, kind: FrontendKind) -> Option<&Arc<Guard>> {
    let [on_load_balancers, on_side_doors, on_cluster_ips] = guards;
    match kind {
        FrontendKind::LoadBalancerIp => on_load_balancers.as_ref(),
        FrontendKind::ExternalIp | FrontendKind::NodePort => on_side_doors.as_ref(),
        FrontendKind::ClusterIp => on_cluster_ips.as_ref(),
    }
}
