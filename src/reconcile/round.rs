//! One round: take in the news, fill a transaction, and once it is committed, tell what it did.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::queue::{Task, Urgency};
use super::writer::{Context, Transaction, Work};
use super::{Command, Fact, Kernel, Load, PinPurpose, Reconciler, Transition};
use crate::model::ObjectId;
use crate::plan::{Frontend, NodeView, Plan};
use crate::table::{Epoch, FIRST_EPOCH, Ruleset, TABLES};
use crate::wire::nft::Batch;

impl Reconciler {
    /// When [`Self::handle_time`] next has something to do.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        match &self.kernel {
            Kernel::Untouched | Kernel::Reading | Kernel::Bisecting(_) => None,
            Kernel::Unknown => self.repairs.due(),
            Kernel::Known(known) if known.in_flight.is_some() => None,
            Kernel::Known(known)
                if self.news.any
                    || !self.inbox.is_empty()
                    || known.writer.has_turns()
                    || !known.pins.is_empty() =>
            {
                Some(now)
            }
            Kernel::Known(known) => {
                let is_paused =
                    known.writer.ruleset.has_stale_lists() && !known.writer.awaits_grace_period();
                let lists = match &self.lists_paused {
                    Some((until, _)) if is_paused => Some(*until),
                    _ => None,
                };
                [
                    self.repairs.due(),
                    self.quarantine.next_retry(),
                    lists,
                    self.list_moves.deadline(now),
                ]
                .into_iter()
                .flatten()
                .min()
            }
        }
    }

    pub fn handle_time(&mut self, now: Instant) {
        if self.deadline(now).is_none_or(|deadline| deadline > now) {
            return;
        }
        if self.repairs.due().is_some_and(|due| due <= now) {
            return self.read();
        }
        self.quarantine
            .due(now)
            .iter()
            .for_each(|service| self.replan(service));
        self.end_list_moves(now);
        for change in self.inbox.take_next().unwrap_or_default() {
            self.take_in(change);
        }
        self.take_news(now);
        self.steer_edited_services(now);
        if let Some(survey) = self.early_survey.take() {
            self.handle_survey(survey, now);
        }
        self.request_chores(now);
        let Kernel::Known(known) = &mut self.kernel else {
            return;
        };
        self.commands
            .extend(known.pins.pop().map(Command::WritePins));
        let context = Context {
            cluster: &self.cluster,
            quarantine: &self.quarantine,
            commands: &mut self.commands,
            time: self.clock.time(),
        };
        let transaction = known.writer.fill_transaction(context);
        if transaction.parts.is_empty() {
            return self.acknowledge(transaction, now);
        }
        let mut batch = Batch::default();
        transaction
            .parts
            .iter()
            .for_each(|(_, part)| batch.append(part.clone()));
        known.in_flight = Some(transaction);
        self.commands.push_back(Command::Commit(batch));
    }

    fn end_list_moves(&mut self, now: Instant) {
        loop {
            let released = self.list_moves.release(self.cluster.objects(), now);
            if released.is_empty() {
                return;
            }
            released.into_iter().for_each(|change| self.pass_on(change));
        }
    }

    fn take_news(&mut self, now: Instant) {
        self.revise();
        self.follow_edited_services(now);
        let rare_rules = self.cluster.rare_rules();
        self.news.node |= (self.node.as_ref()).is_some_and(|it| it.rules.rare != rare_rules);
        let Kernel::Known(known) = &mut self.kernel else {
            return;
        };
        let ruleset = &mut known.writer.ruleset;
        for name in std::mem::take(&mut self.news.lists) {
            let state = self.cluster.lists().get(&name);
            ruleset.set_list(&name, state.listing());
            self.commands
                .push_back(Command::SetList(name.clone(), state.clone()));
            self.unacknowledged
                .lists
                .entry(name)
                .or_insert(ruleset.epoch() + 1);
        }
        if std::mem::take(&mut self.news.node) {
            let node = Arc::new(NodeView {
                cookie_rules: self.floods.cookie_rules(),
                ..NodeView::new(self.cluster.node_rules(), self.host.clone())
            });
            self.node = Some(node.clone());
            ruleset.set_node(NodeView::clone(&node));
            self.commands.push_back(Command::SetNode(node.clone()));
            self.unacknowledged.node = Some(node);
        }
    }

    /// Queues the tasks that belong to no Service, if they have work.
    fn request_chores(&mut self, now: Instant) {
        let Kernel::Known(known) = &mut self.kernel else {
            return;
        };
        let ruleset = &known.writer.ruleset;
        let has_structure = !matches!(known.load, Load::Structure);
        let lists_may_go = self.lists_paused.as_ref().is_none_or(|it| it.0 <= now);
        let chores = [
            (Task::Structure, ruleset.has_stale_structure()),
            (
                Task::Lists,
                has_structure && lists_may_go && ruleset.has_stale_lists(),
            ),
            (Task::Garbage, has_structure && ruleset.has_garbage()),
        ];
        for (task, _) in chores.into_iter().filter(|(_, has_work)| *has_work) {
            known.writer.request(task, &self.cluster);
        }
    }

    pub(super) fn acknowledge(&mut self, transaction: Transaction, now: Instant) {
        let is_chore = |(task, _): &(Task, Batch)| *task == Task::Garbage;
        let is_sync = self.news.any
            || !transaction.finished.is_empty()
            || !transaction.parts.iter().all(is_chore);
        self.news.any =
            self.cluster.needs_revision() || self.news.node || !self.news.lists.is_empty();
        for (service, work) in transaction.finished {
            self.acknowledge_service(service, work, now);
        }
        self.acknowledge_node_and_lists();
        let full = self.advance_load(now);
        self.request_chores(now);
        self.request_retiming(now);
        self.report_round(is_sync, full);
        self.start_grace_period();
    }

    /// Reading the pins can take a minute, so the timeouts that change meanwhile share the next reading.
    fn request_retiming(&mut self, now: Instant) {
        let Kernel::Known(known) = &mut self.kernel else {
            return;
        };
        let ruleset = &mut known.writer.ruleset;
        if !ruleset.has_retimings() {
            return;
        }
        let waited = now - *known.retimed_at.get_or_insert(now);
        if !self.is_reading_pins && known.pins.is_empty() {
            self.is_reading_pins = true;
            known.retimed_at = None;
            let retimings = ruleset.take_retimings();
            let purpose = PinPurpose::Retime { retimings, waited };
            self.commands
                .push_back(Command::ReadPins(ruleset.table(), purpose));
        }
    }

    fn report_round(&mut self, is_sync: bool, full: bool) {
        let Kernel::Known(known) = &self.kernel else {
            return;
        };
        // The node is ready from the first time on, which nothing that keeps changing may put off.
        let has_services = matches!(known.load, Load::Done)
            && self.inbox.is_empty()
            && known.writer.has_had_every_turn(self.has_caught_up);
        let has_lists = self.unacknowledged.lists.is_empty() && self.list_moves.is_empty();
        let caught_up = has_services && (has_lists || !self.has_caught_up);
        self.has_caught_up |= caught_up;
        let digest = self.policy_digest;
        if has_services && has_lists && !self.news.any && std::mem::take(&mut self.news.firewall) {
            self.policy_digest = self.cluster.firewall().digest();
        }
        let has_flipped =
            std::mem::replace(&mut self.is_reported_caught_up, caught_up) != caught_up;
        if is_sync || full || has_flipped || digest != self.policy_digest {
            self.facts.push_back(Fact::RoundEnded { full, caught_up });
        }
    }

    fn acknowledge_service(&mut self, service: Arc<ObjectId>, work: Work, now: Instant) {
        if let Kernel::Known(known) = &mut self.kernel {
            match &mut known.load {
                Load::Services(remaining) => _ = remaining.remove(&service),
                Load::Leftovers if service == Ruleset::nobody() => {
                    known.load = Load::Lists;
                    self.grace
                        .next
                        .push(Fact::LeftoversRemoved(work.job.removed));
                    return;
                }
                _ => {}
            }
        }
        if !work.quarantined {
            self.quarantine.discharge(&service);
        }
        let old = if *work.plan == Plan::default() {
            self.acknowledged.remove(&service)
        } else {
            self.acknowledged.insert(service.clone(), work.plan.clone())
        };
        let mut old = old.unwrap_or_default();
        let is_anothers = |it: &Frontend| {
            let winner = self.cluster.winner(&it.key).filter(|it| **it != *service);
            // The winner of a block's ports may hold them in other blocks.
            let has_it =
                |plan: &Arc<Plan>| plan.frontends.iter().any(|theirs| theirs.key == it.key);
            winner.is_some_and(|winner| {
                !it.key.span.is_block() || self.acknowledged.get(winner).is_some_and(has_it)
            })
        };
        if old.frontends.iter().any(is_anothers) {
            Arc::make_mut(&mut old)
                .frontends
                .retain(|it| !is_anothers(it));
        }
        let transition = Transition {
            service,
            old,
            new: work.plan,
        };
        if transition.old.frontends != transition.new.frontends {
            self.grace.next.push(Fact::Settled(transition.clone()));
        }
        self.steer_by_plan(&transition, now);
        self.facts.push_back(Fact::Acknowledged(transition));
    }

    fn acknowledge_node_and_lists(&mut self) {
        let Kernel::Known(known) = &self.kernel else {
            return;
        };
        if !known.writer.ruleset.has_stale_structure() {
            self.facts
                .extend(self.unacknowledged.node.take().map(Fact::NodeAcknowledged));
        }
        let ruleset = &known.writer.ruleset;
        if matches!(known.load, Load::Structure) {
            return;
        }
        if !ruleset.has_stale_lists() {
            self.lists_paused = None;
        }
        self.unacknowledged.lists.retain(|name, since| {
            if !ruleset.has_list_as_of(name, *since) {
                return true;
            }
            let is_newest = ruleset.has_list_as_of(name, Epoch::MAX);
            let in_force = is_newest.then(|| self.cluster.lists().get(name).clone());
            self.grace
                .next
                .push(Fact::ListSettled(name.clone(), in_force));
            *since = ruleset.epoch() + 1;
            !is_newest
        });
    }

    /// True if the load has just ended.
    fn advance_load(&mut self, now: Instant) -> bool {
        let begins = self.known().is_some_and(|it| {
            matches!(it.load, Load::Structure) && it.writer.ruleset.has_structure()
        });
        let services = if begins {
            self.all_services()
        } else {
            BTreeSet::new()
        };
        let Kernel::Known(known) = &mut self.kernel else {
            return false;
        };
        if begins {
            let with_pins = known
                .predecessors
                .iter()
                .filter(|table| TABLES.contains(table));
            self.commands
                .extend(with_pins.map(|&table| Command::ReadPins(table, PinPurpose::Inherit)));
            // On an empty table, a range would take the declared ports that are not written yet.
            let has_ranges = |id: &Arc<ObjectId>| {
                (self.cluster.service(id)).is_some_and(|it| !it.port_ranges.is_empty())
            };
            let first;
            (known.last, first) = services.into_iter().partition(has_ranges);
            known.load_services(first, &self.cluster);
        }
        if matches!(&known.load, Load::Services(left) if left.is_empty() && !known.last.is_empty())
        {
            let last = std::mem::take(&mut known.last);
            known.load_services(last, &self.cluster);
        }
        let lists_are_paused = self.lists_paused.as_ref().is_some_and(|it| it.0 > now);
        let mut unwritten_since = self.unacknowledged.lists.values();
        let has_lists = unwritten_since.all(|&since| since > FIRST_EPOCH + 1);
        match &known.load {
            Load::Services(remaining) if remaining.is_empty() => {
                known
                    .writer
                    .mark(&Ruleset::nobody(), Urgency::Backlog, &self.cluster);
                known.load = Load::Leftovers;
                false
            }
            Load::Lists if lists_are_paused || has_lists => {
                known.load = Load::Done;
                self.shunned = None;
                known.writer.ruleset.forget_inheritance();
                let predecessors = std::mem::take(&mut known.predecessors);
                self.commands
                    .extend((!predecessors.is_empty()).then_some(Command::Remove(predecessors)));
                let table = known.writer.ruleset.table();
                let repaired = self.repairs.handle_loaded();
                self.facts.push_back(Fact::Loaded { table, repaired });
                self.grace.next.push(Fact::LoadSettled);
                true
            }
            _ => false,
        }
    }

    /// Those that exist, and those that are gone but have left something behind.
    fn all_services(&self) -> BTreeSet<Arc<ObjectId>> {
        let in_table = self
            .known()
            .into_iter()
            .flat_map(|known| known.writer.ruleset.services());
        let known = self
            .cluster
            .service_ids()
            .chain(self.acknowledged.keys())
            .chain(self.quarantine.services());
        known.chain(in_table).cloned().collect()
    }
}
