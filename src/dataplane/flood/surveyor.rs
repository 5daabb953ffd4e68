//! The thread that watches how full conntrack is, and samples it when that is worth while.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crate::flood::{Fill, Pace, SampledFlow, Survey, Vigilance};
use crate::netlink::conntrack::{Conntrack, Selection};
use crate::observe::Observer;

/// The table has some 32,768 entries for each CPU, and a CPU takes a tenth of a second to make so
/// many.
const COUNT_PERIOD: Duration = Duration::from_millis(25);
const SAMPLE_SIZE: usize = 4096;
/// An entry that has expired still counts until something walks past it.
const REAP_PERIOD: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// A handle on the thread, which ends when this is dropped.
pub struct Surveyor(mpsc::Sender<Vigilance>);

impl Surveyor {
    pub fn start(
        observer: Arc<Observer>,
        report: impl Fn(Survey) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, orders) = mpsc::channel();
        let mut watch = Watch {
            orders,
            observer,
            vigilance: Vigilance::default(),
            pace: Pace::default(),
            last_reaping: None,
        };
        let run = move || {
            let mut warned = false;
            while let Err(error) = watch.run(&report) {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(%error, "cannot read conntrack, so no flood is noticed for now");
                }
                std::thread::sleep(RETRY_PAUSE);
            }
        };
        let thread = std::thread::Builder::new().name("floods".into());
        thread.spawn(run)?;
        Ok(Self(sender))
    }

    pub fn set_vigilance(&self, vigilance: Vigilance) {
        _ = self.0.send(vigilance);
    }
}

struct Watch {
    orders: mpsc::Receiver<Vigilance>,
    observer: Arc<Observer>,
    vigilance: Vigilance,
    pace: Pace,
    last_reaping: Option<Instant>,
}

impl Watch {
    fn run(&mut self, report: &impl Fn(Survey)) -> io::Result<()> {
        let mut conntrack = Conntrack::open()?;
        loop {
            let fill = conntrack.fill()?;
            self.observer.set_conntrack_fill(fill);
            if self.pace.is_due(fill, self.vigilance, Instant::now()) {
                // Only closing its socket ends a dump early, which can wait for a commit.
                let mut sampler = Conntrack::open()?;
                report(self.survey(&mut sampler, &mut conntrack)?);
                self.reap(fill, &mut conntrack)?;
            }
            match self.orders.recv_timeout(COUNT_PERIOD) {
                Ok(vigilance) => self.vigilance = vigilance,
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    fn survey(&self, sampler: &mut Conntrack, counter: &mut Conntrack) -> io::Result<Survey> {
        let mut survey = Survey::default();
        sampler.walk(None, Selection::All, |flow| {
            survey.sampled += 1;
            survey.flows.extend(flow.map(|flow| SampledFlow {
                id: flow.id,
                client: flow.client.ip(),
                dialled: flow.dialled_key(),
                handshake: flow.handshake,
                window_scale: flow.window_scale,
            }));
            survey.sampled < SAMPLE_SIZE
        })?;
        if self.vigilance.seeks_cookie_connections {
            let mut found = false;
            Conntrack::open()?.walk(None, Selection::Renumbered, |flow| {
                found = flow.is_some_and(|flow| flow.began_with_cookie && !flow.closed);
                !found
            })?;
            survey.has_cookie_connections = Some(found);
        }
        survey.fill = counter.fill()?;
        survey.growth = self.pace.growth(survey.fill);
        Ok(survey)
    }

    /// The walk holds up the next survey, so it is left out while the table grows fast.
    fn reap(&mut self, fill: Fill, conntrack: &mut Conntrack) -> io::Result<()> {
        let is_crowded = fill.limit > 0 && fill.entries > fill.limit / 2;
        let is_steady = self.pace.growth(fill) < fill.limit / 128;
        let is_due = (self.last_reaping).is_none_or(|last| last.elapsed() >= REAP_PERIOD);
        if is_crowded && is_steady && is_due {
            conntrack.walk(None, Selection::Nothing, |_| true)?;
            self.last_reaping = Some(Instant::now());
        }
        Ok(())
    }
}
