//! Copies flows from conntrack to the fast path, and keeps the two in agreement.

use std::io;
use std::time::Instant;

use super::admission::{is_entry_of, may_enter, may_stay, needs_relaxing, parting_timeout};
use super::flows::{FastFlows, FlowTable};
use super::layout::Tuple;
use crate::dataplane::grace::wait_for_grace_period;
use crate::host::sysctl;
use crate::netlink::conntrack::{Conntrack, Entry, Flow};
use crate::netlink::route::Routes;

/// Whether a flow dials one of this node's frontends.
pub type IsServed = Box<dyn Fn(&Flow) -> bool + Send>;

pub struct Promoter {
    flows: FastFlows,
    is_served: IsServed,
    conntrack: Conntrack,
    routes: Routes,
}

impl Promoter {
    pub fn open(flows: FastFlows, is_served: IsServed) -> io::Result<Self> {
        Ok(Self {
            flows,
            is_served,
            conntrack: Conntrack::open()?,
            routes: Routes::open()?,
        })
    }

    /// Mends what an earlier process had no time to, since it was killed.
    pub fn mend_leftovers(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        Conntrack::open()?.for_each_translated(|entry| {
            if outcome.is_ok() && entry.window.is_some_and(|it| it.is_liberal) {
                outcome = self.mend(&entry);
            }
        })?;
        outcome
    }

    pub fn promote(&mut self, hints: Vec<Tuple>, is_fit: impl Fn(u32) -> bool) -> io::Result<()> {
        let flows = self.flows.clone();
        let take_debt = |table: &mut FlowTable| std::mem::take(&mut table.needs_grace_period);
        if !hints.is_empty() && flows.lock().as_mut().is_some_and(take_debt) {
            wait_for_grace_period();
        }
        for (protocol, from, to) in hints.into_iter().filter_map(Tuple::parts) {
            let mut table = flows.lock();
            let Some(table) = table.as_mut().filter(|it| it.takes_flows()) else {
                break;
            };
            if let Some(entry) = self.conntrack.examine(protocol, from, to)?
                && may_enter(&entry)
                && !table.contains(&entry.flow)
                && (self.is_served)(&entry.flow)
                && self.joins_fit_links(&entry.flow, &is_fit)?
            {
                // Conntrack must be liberal before it misses a segment.
                self.mend(&entry)?;
                table.insert(entry.flow, Instant::now());
            }
        }
        Ok(())
    }

    /// The program has the last word on links. This spares the entries that it would never forward
    /// for, such as those of the node's own connections.
    fn joins_fit_links(&mut self, flow: &Flow, is_fit: impl Fn(u32) -> bool) -> io::Result<bool> {
        let [to_client, to_server] =
            [flow.client, flow.server].map(|end| self.routes.link_index_to(end.ip()));
        Ok(to_client?.is_some_and(&is_fit) && to_server?.is_some_and(&is_fit))
    }

    /// Compares at most so many flows with their entries.
    pub fn review(&mut self, most: usize) -> io::Result<()> {
        let (flows, now) = (self.flows.clone(), Instant::now());
        for _ in 0..most {
            let mut table = flows.lock();
            let Some(table) = table.as_mut() else { break };
            let Some(flow) = table.next_to_review(now) else {
                break;
            };
            match self.conntrack.examine_again(&flow)? {
                Some(entry) if may_stay(&flow, &entry) && table.ways.is_in_use(&flow) => {
                    self.mend(&entry)?;
                }
                entry => {
                    table.remove(&flow);
                    self.hand_back(&flow, entry)?;
                }
            }
        }
        Ok(())
    }

    pub fn demote_all(&mut self) -> io::Result<()> {
        let flows = self.flows.lock().as_mut().map(FlowTable::remove_all);
        for flow in flows.unwrap_or_default() {
            let entry = self.conntrack.examine_again(&flow)?;
            self.hand_back(&flow, entry)?;
        }
        Ok(())
    }

    fn hand_back(&mut self, flow: &Flow, entry: Option<Entry>) -> io::Result<()> {
        let Some(entry) = entry.filter(|it| is_entry_of(flow, it)) else {
            return Ok(());
        };
        match parting_timeout(&entry) {
            Some(seconds) => self.conntrack.set_timeout(flow, seconds),
            None => self.mend(&entry),
        }
    }

    fn mend(&mut self, entry: &Entry) -> io::Result<()> {
        let Some(window) = entry.window.filter(|it| needs_relaxing(*it)) else {
            return Ok(());
        };
        self.conntrack.relax_window(&entry.flow)?;
        if window.awaits_ack {
            self.set_tcp_timeout(&entry.flow, "established")?;
            // The connection may have ended since it was read, and must not linger for days.
            let again = self.conntrack.examine_again(&entry.flow)?;
            if again.is_some_and(|it| it.window.is_none()) {
                self.set_tcp_timeout(&entry.flow, "time_wait")?;
            }
        }
        Ok(())
    }

    fn set_tcp_timeout(&mut self, flow: &Flow, state: &str) -> io::Result<()> {
        let seconds = sysctl(&format!("net.netfilter.nf_conntrack_tcp_timeout_{state}"))?;
        (self.conntrack).set_timeout(flow, seconds.try_into().unwrap_or(u32::MAX))
    }
}
