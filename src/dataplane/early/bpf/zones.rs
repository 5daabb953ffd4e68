//! Lets the program ask conntrack only while every connection is in the default zone.
//!
//! The program can ask about no other, so it would take a reply there for a stranger's packet.
//! A rule of ours logs the first packet of any connection in another zone, and the filter on the
//! log's socket stops the asking at once. Older connections are found by reading conntrack.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use super::pauses::Pauses;
use crate::model::Family;
use crate::netlink::conntrack::{Conntrack, Selection};
use crate::netlink::log::PacketLog;
use crate::table::ZONES_LOG_GROUP;

pub struct Zones {
    shared: Shared,
    /// Asks for a reading of conntrack, by its number.
    readings: mpsc::Sender<u64>,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Knowledge>>);

struct Knowledge {
    stage: Stage,
    last_reading: u64,
    pauses: Pauses,
    report: Box<dyn Fn(bool) + Send>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The rule may be missing.
    InDoubt,
    /// Conntrack is being read.
    Reading(u64),
    DefaultZoneOnly,
    /// This lasts until the next start.
    GivenUp,
}

impl Zones {
    pub(super) fn watch(
        filter: &OwnedFd,
        pauses: Pauses,
        report: Box<dyn Fn(bool) + Send>,
    ) -> io::Result<Self> {
        let mut log = PacketLog::open_unbatched(ZONES_LOG_GROUP)?;
        attach_filter(&log, filter)?;
        let shared = Shared(Arc::new(Mutex::new(Knowledge {
            stage: Stage::InDoubt,
            last_reading: 0,
            pauses,
            report,
        })));
        let (listener, reader) = (shared.clone(), shared.clone());
        // The thread ends at the first packet. With its socket gone, the rule costs next to nothing.
        spawn("zones-log", move || {
            _ = log.receive();
            listener.lock().give_up("the node uses conntrack zones");
        })?;
        let (readings, asked) = mpsc::channel();
        spawn("zones-read", move || {
            asked.into_iter().for_each(|number| reader.read(number));
        })?;
        Ok(Self { shared, readings })
    }

    /// Is called when our table is in doubt.
    pub fn doubt(&self) {
        self.shared.lock().enter(Stage::InDoubt);
    }

    /// Is called while our table is known to be whole. Says whether conntrack is still being read.
    pub fn settle(&self) -> bool {
        let mut knowledge = self.shared.lock();
        if knowledge.stage == Stage::InDoubt {
            knowledge.last_reading += 1;
            let number = knowledge.last_reading;
            knowledge.enter(Stage::Reading(number));
            _ = self.readings.send(number);
        }
        matches!(knowledge.stage, Stage::Reading(_))
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Knowledge> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read(&self, number: u64) {
        if self.lock().stage != Stage::Reading(number) {
            return;
        }
        let found = has_connection_in_another_zone();
        let mut knowledge = self.lock();
        match found {
            Ok(true) => knowledge.give_up("the node uses conntrack zones"),
            Err(error) => knowledge.give_up(&format!("conntrack cannot be read ({error})")),
            Ok(false) if knowledge.stage == Stage::Reading(number) => {
                knowledge.enter(Stage::DefaultZoneOnly);
            }
            Ok(false) => {}
        }
    }
}

impl Knowledge {
    fn enter(&mut self, stage: Stage) {
        if self.stage != Stage::GivenUp {
            self.stage = stage;
            let may_ask = stage == Stage::DefaultZoneOnly;
            self.pauses.set_asks_conntrack(may_ask);
            (self.report)(may_ask);
        }
    }

    fn give_up(&mut self, reason: &str) {
        if self.stage != Stage::GivenUp {
            tracing::info!("{reason}, so BPF drops only SYNs, and nftables the rest");
            self.enter(Stage::GivenUp);
        }
    }
}

pub fn has_connection_in_another_zone() -> io::Result<bool> {
    let (mut conntrack, mut found) = (Conntrack::open()?, false);
    for family in Family::ALL {
        conntrack.for_each(family, Selection::All, |flow| {
            found |= flow.zone.is_some() || flow.has_reply_zone;
        })?;
    }
    Ok(found)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = std::thread::Builder::new().name(name.into());
    thread.spawn(work).map(drop)
}

fn attach_filter(socket: impl AsFd, program: &OwnedFd) -> io::Result<()> {
    let (socket, program) = (socket.as_fd().as_raw_fd(), program.as_raw_fd());
    let (value, size) = ((&raw const program).cast(), size_of_val(&program) as u32);
    // SAFETY: `value` points to `size` bytes.
    let code =
        unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, value, size) };
    Ok(nix::Error::result(code).map(drop)?)
}
