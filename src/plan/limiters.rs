//! Gives each of a Service's frontends the limits that this node can enforce on it.

use std::sync::Arc;

use super::{Cluster, Plan};
use crate::firewall::{Limiter, SourceLimit};
use crate::model::{FrontendKey, FrontendKind, Lapse, ObjectId, PortKey, Problem, Reason};

pub struct Limiters<'a> {
    cluster: &'a Cluster,
    limits: Vec<Arc<SourceLimit>>,
    /// The frontends that are limited alike share one of these.
    made: Vec<Arc<Limiter>>,
}

impl<'a> Limiters<'a> {
    /// Reports in the plan each limit that is left out.
    pub fn new(cluster: &'a Cluster, id: &ObjectId, plan: &mut Plan) -> Self {
        let mut limits = cluster.firewall().limits(id).to_vec();
        let wanted = limits.len();
        if !cluster.kernel_room.has_room_for_own_limits(id) {
            limits.retain(|limit| limit.spares_members());
            let message = "the node has no room for another combination of limits, so only those \
                           of its policies hold";
            let fix = "let the Services of this namespace share fewer values";
            (plan.problems).push(Problem::new(Reason::OverNodeBudget, "", message).with_fix(fix));
        }
        for &(kind, option) in &cluster.settings().unenforceable_limits {
            if limits.extract_if(.., |it| it.kind == kind).count() > 0 {
                let kind = kind.name();
                let message =
                    format!("this node's kernel lacks {option}, so no limit on {kind} holds");
                let fix = format!("modprobe {}, and restart the daemon", option.to_lowercase());
                let problem = Problem::new(Reason::FloodDefenceMissing, "", message);
                plan.problems.push(problem.with_fix(fix));
            }
        }
        if limits.len() < wanted {
            plan.not_enforced.push(Lapse::LimitLeftOut);
            plan.not_enforced.sort_unstable();
        }
        Self {
            cluster,
            limits,
            made: Vec::new(),
        }
    }

    pub fn on(
        &mut self,
        frontend: &FrontendKey,
        kind: FrontendKind,
        port: PortKey,
    ) -> Option<Arc<Limiter>> {
        let kept = (self.cluster.firewall()).kept_limits(frontend, self.cluster.objects());
        let limiter = Limiter::new(self.limits.iter().chain(&kept), kind, port)?;
        if let Some(alike) = self.made.iter().find(|it| ***it == limiter) {
            return Some(alike.clone());
        }
        Some(self.made.push_mut(limiter.into()).clone())
    }
}
