//! Keeps a program first among a link's classic tc filters, for kernels that have no tcx.
//!
//! Another program can add a filter ahead of ours, or delete them all, and nothing tells us. So a
//! thread looks every second. The others' filters are never touched.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::netlink::tc::{Filter, TrafficControl};

/// How a later process knows the filter again.
const NAME: &str = "kube-sluice";
/// A priority holds one kind of filter, so ours is one that no other program is likely to want.
/// It is ahead of those that the kernel hands out by itself.
const USUAL_PRIORITY: u16 = 10249;
/// Other programs replace the filter with the handle 1, whoever owns it.
const HANDLE: u32 = 0x51c;

/// The filter is removed when this is dropped.
pub struct TcFilter {
    stop: mpsc::Sender<()>,
    keeper: Option<JoinHandle<()>>,
}

impl TcFilter {
    pub const LOOK_PERIOD: Duration = Duration::from_secs(1);

    pub fn attach(program: impl AsFd, link_index: u32) -> io::Result<Self> {
        let mut keeper = Keeper {
            tc: TrafficControl::open()?,
            program: program.as_fd().try_clone_to_owned()?,
            link_index,
        };
        keeper.put_first()?;
        let (stop, stopped) = mpsc::channel();
        let keep = move || {
            while stopped.recv_timeout(Self::LOOK_PERIOD) == Err(RecvTimeoutError::Timeout)
                && keeper.put_first().is_ok()
            {}
        };
        let keeper = std::thread::Builder::new().name("tc-filter".into());
        Ok(Self {
            stop,
            keeper: Some(keeper.spawn(keep)?),
        })
    }

    /// The filter went, and could not be put back.
    pub fn is_lost(&self) -> bool {
        self.keeper.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for TcFilter {
    fn drop(&mut self) {
        _ = self.stop.send(());
        _ = self.keeper.take().map(JoinHandle::join);
    }
}

struct Keeper {
    tc: TrafficControl,
    program: OwnedFd,
    link_index: u32,
}

impl Keeper {
    fn put_first(&mut self) -> io::Result<()> {
        let filters = self.tc.ingress_filters(self.link_index)?;
        let priority = best_priority(&filters);
        let first_there = filters.iter().find(|it| it.priority == priority);
        if first_there.is_some_and(is_ours) {
            return Ok(());
        }
        remove_from(&mut self.tc, self.link_index, &[NAME])?;
        self.tc.add_clsact(self.link_index)?;
        let program = self.program.as_fd();
        self.tc
            .add_bpf_filter(self.link_index, priority, HANDLE, NAME, program)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // It fails if the link has gone, and the filter with it.
        _ = remove_from(&mut self.tc, self.link_index, &[NAME]);
    }
}

/// The programs that run behind the [`TcFilter`], in their order.
#[derive(Debug, Clone, Copy)]
pub enum Trailer {
    Cookies = 1,
    FastPath,
}

impl Trailer {
    pub const fn filter_name(self) -> &'static str {
        match self {
            Self::Cookies => "kube-sluice-trailing",
            Self::FastPath => "kube-sluice-fast-path",
        }
    }
}

/// A filter behind the [`TcFilter`], for a program that packets can do without. Nothing keeps it in
/// its place. It is removed when this is dropped.
pub struct TrailingFilter {
    trailer: Trailer,
    link_index: u32,
}

impl TrailingFilter {
    pub fn attach(program: impl AsFd, link_index: u32, trailer: Trailer) -> io::Result<Self> {
        let mut tc = TrafficControl::open()?;
        tc.add_clsact(link_index)?;
        let (priority, name) = (USUAL_PRIORITY + trailer as u16, trailer.filter_name());
        tc.add_bpf_filter(link_index, priority, HANDLE, name, program.as_fd())?;
        Ok(Self {
            trailer,
            link_index,
        })
    }
}

impl Drop for TrailingFilter {
    fn drop(&mut self) {
        let name = self.trailer.filter_name();
        _ = TrafficControl::open()
            .and_then(|mut tc| remove_from(&mut tc, self.link_index, &[name]));
    }
}

const OWN_NAMES: [&str; 3] = [
    Trailer::Cookies.filter_name(),
    Trailer::FastPath.filter_name(),
    NAME,
];

pub fn is_anothers_filter(filter: &Filter) -> bool {
    !is_named(filter, &OWN_NAMES)
}

fn is_named(filter: &Filter, names: &[&str]) -> bool {
    (filter.name.as_deref()).is_some_and(|name| names.contains(&name))
}

/// Removes the filters that an earlier process left, from every link. The `clsact` qdisc stays,
/// since another program may be about to use it, and an empty one costs a packet nothing.
pub fn remove_tc_filters() -> io::Result<()> {
    let mut tc = TrafficControl::open()?;
    for qdisc in tc.qdiscs()?.iter().filter(|it| it.holds_filters) {
        remove_from(&mut tc, qdisc.link_index, &OWN_NAMES)?;
    }
    Ok(())
}

fn remove_from(tc: &mut TrafficControl, link_index: u32, names: &[&str]) -> io::Result<()> {
    let filters = tc.ingress_filters(link_index)?;
    let mut named = filters.iter().filter(|it| is_named(it, names));
    named.try_for_each(|filter| tc.delete_bpf_filter(link_index, filter))
}

fn is_ours(filter: &Filter) -> bool {
    filter.name.as_deref() == Some(NAME)
}

/// The lowest priority runs first, and within one the filter that was added last.
fn best_priority(filters: &[Filter]) -> u16 {
    let others = || filters.iter().filter(|it| !is_ours(it));
    let can_hold_ours = |priority: &u16| {
        let mut there = others().filter(|it| it.priority == *priority);
        there.all(|it| it.is_bpf_for_all_protocols)
    };
    let first = others().map(|it| it.priority).min().unwrap_or(u16::MAX);
    let first = first.min(USUAL_PRIORITY);
    // The priority 0 would ask the kernel to choose.
    let ahead = (1..=first).rev().find(can_hold_ours);
    let behind = || (first..=u16::MAX).find(can_hold_ours);
    ahead.or_else(behind).unwrap_or(USUAL_PRIORITY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_goes_as_far_ahead_as_it_must_and_can() {
        let among = |others: &[(u16, bool)]| {
            let filter = |&(priority, is_bpf_for_all_protocols): &(u16, bool)| Filter {
                priority,
                handle: 1,
                is_bpf_for_all_protocols,
                name: None,
            };
            best_priority(&Vec::from_iter(others.iter().map(filter)))
        };
        assert_eq!(among(&[]), USUAL_PRIORITY);
        assert_eq!(among(&[(49152, false)]), USUAL_PRIORITY);
        assert_eq!(among(&[(1, true), (2, false)]), 1);
        assert_eq!(among(&[(50, false), (60, true)]), 49);
        assert_eq!(among(&[(1, false), (2, false), (4, false)]), 3);
    }
}
