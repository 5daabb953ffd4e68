//! Takes in what came of each command. After any failure the table is read again, so nothing is
//! ever assumed about a commit that was refused, or whose reply was lost.

use std::time::{Duration, Instant};

use super::quarantine::{Bisection, Search};
use super::queue::Task;
use super::writer::Writer;
use super::{Command, Fact, Kernel, Known, Load, PinPurpose, Reconciler, Refusal};
use crate::table::{self, Choice, Found, Retiming, Ruleset, format1};
use crate::wire::nft::{SetDump, Table};

/// From this many failures in a row on, a transient error is no longer taken for one, and a table
/// that cannot be written to is given up for the other.
const FAILURES_BEFORE_GIVING_UP: u32 = 3;

impl Reconciler {
    pub fn handle_found(&mut self, found: Result<Found, Refusal>, now: Instant) {
        let found = match found {
            Ok(found) => found,
            Err(refusal) => return self.fail(refusal, now),
        };
        if self.cluster.wants_kept_restrictions() {
            // The labels of the kept lists are matched with the names of those that were read.
            self.revise();
            self.cluster
                .keep(found.kept_restrictions(self.options, self.clock.time()));
        }
        let (table, predecessor) = match table::choose_table(&found, self.options, self.shunned) {
            Choice::Use { table, predecessor } => (table, predecessor),
            Choice::RemoveFirst(table) => {
                return self.commands.push_back(Command::Remove(vec![table]));
            }
        };
        self.adopt_cookies(&found, now);
        self.adopt_warming(&found);
        self.repairs.handle_read(found.generation, now);
        let format1 = format1::TABLES.into_iter().filter(|_| found.has_format1);
        let predecessors = predecessor.into_iter().chain(format1).collect();
        let ruleset = Ruleset::adopt(self.options, table, found);
        self.kernel = Kernel::Known(Box::new(Known {
            writer: Writer::new(ruleset),
            load: Load::Structure,
            predecessors,
            in_flight: None,
            last: Vec::new(),
            settling: None,
            pins: Vec::new(),
            retimed_at: None,
        }));
        self.news.any = true;
        self.news.node = true;
        let unacknowledged = std::mem::take(&mut self.unacknowledged.lists).into_keys();
        let lists = self.cluster.lists().iter().map(|(name, _)| name.clone());
        self.news.lists.extend(lists.chain(unacknowledged));
    }

    pub fn handle_committed(&mut self, outcome: Result<(), Refusal>, now: Instant) {
        let Kernel::Known(known) = &mut self.kernel else {
            return;
        };
        let table = known.writer.ruleset.table();
        let transaction = known.in_flight.take().unwrap_or_default();
        if transaction.has_timeouts {
            self.clock.handle_timeouts_written(now);
        }
        let Err(refusal) = outcome else {
            return self.acknowledge(transaction, now);
        };
        self.facts.push_back(Fact::Failed(refusal.clone()));
        // A first failure may only mean that the table had changed under us.
        let failures_before_bisecting = if refusal.is_transient() {
            FAILURES_BEFORE_GIVING_UP
        } else {
            2
        };
        if refusal.is_about_the_table() || self.repairs.failures() + 1 < failures_before_bisecting {
            return self.recover(table, &refusal, None, now);
        }
        self.search(Bisection::new(table, transaction.parts, refusal), now);
    }

    pub fn handle_checked(&mut self, passed: bool, now: Instant) {
        if let Kernel::Bisecting(mut bisection) =
            std::mem::replace(&mut self.kernel, Kernel::Unknown)
        {
            bisection.handle_checked(passed);
            self.search(bisection, now);
        }
    }

    pub fn handle_removed(&mut self, outcome: Result<(), Refusal>, now: Instant) {
        match (outcome, &self.kernel) {
            (Ok(()), Kernel::Reading) => self.read(),
            (Ok(()), _) => {}
            (Err(refusal), Kernel::Reading) => self.fail(refusal, now),
            // Our own table is sound, so work goes on. The next load ends with another attempt.
            (Err(refusal), _) => {
                self.facts.push_back(Fact::Failed(refusal));
                self.repairs.handle_doubt(now, &mut self.rng);
            }
        }
    }

    /// `took` is how long after the command the reading ended.
    pub fn handle_pins(&mut self, purpose: PinPurpose, pins: &SetDump, took: Duration) {
        if let PinPurpose::Retime { .. } = purpose {
            self.is_reading_pins = false;
        }
        let Kernel::Known(known) = &mut self.kernel else {
            return;
        };
        let table = known.writer.ruleset.table();
        match purpose {
            PinPurpose::Inherit => self.commands.extend(
                table::copy_pins(table, pins)
                    .into_iter()
                    .map(Command::WritePins),
            ),
            PinPurpose::Retime { retimings, waited } => {
                let rewrite = |it: Retiming| it.rewrite(table, pins, waited + took);
                known.pins.extend(retimings.into_iter().flat_map(rewrite));
                self.news.any |= known.writer.ruleset.has_retimings();
            }
        }
    }

    fn fail(&mut self, refusal: Refusal, now: Instant) {
        self.kernel = Kernel::Unknown;
        self.facts.push_back(Fact::Failed(refusal));
        self.repairs.handle_failure(false, now, &mut self.rng);
    }

    fn search(&mut self, bisection: Bisection, now: Instant) {
        match bisection.next() {
            Search::Check(batch) => {
                self.commands.push_back(Command::Check(batch));
                self.kernel = Kernel::Bisecting(bisection);
            }
            Search::Culprit(culprit) => {
                self.recover(bisection.table, &bisection.refusal, culprit, now)
            }
        }
    }

    /// Until the table has been read again, the kernel keeps the rules that it has.
    fn recover(&mut self, table: Table, refusal: &Refusal, culprit: Option<Task>, now: Instant) {
        let remedied = match culprit {
            Some(Task::Service(service)) if service != Ruleset::nobody() => {
                self.quarantine.admit(&service, refusal, now, &mut self.rng)
            }
            Some(Task::Lists) => {
                let (until, backoff) = self
                    .lists_paused
                    .get_or_insert_with(|| (now, Default::default()));
                *until = now + backoff.advance(&mut self.rng);
                true
            }
            _ => false,
        };
        if !remedied
            && !refusal.is_transient()
            && self.repairs.failures() + 1 >= FAILURES_BEFORE_GIVING_UP
        {
            self.shunned = Some(table);
            self.facts.push_back(Fact::Shunned(table));
        }
        self.kernel = Kernel::Unknown;
        self.repairs.handle_failure(remedied, now, &mut self.rng);
        self.start_grace_period();
    }
}
