//! The thread that runs the fast path.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use super::flows::{FastFlows, FlowTable};
use super::links::Links;
use super::lookout::Lookout;
use super::program::Program;
use super::promoter::{IsServed, Promoter};
use super::survey::Surveyor;
use crate::host::Link;
use crate::observe::{FastPathState, Observer};

const TICK: Duration = Duration::from_millis(100);
/// Nothing tells of a new tcx program, nftables chain or IPsec policy.
const SURVEY_PERIOD: Duration = Duration::from_secs(1);
const REVIEWS_PER_TICK: usize = 410;

pub struct Keeper {
    program: Program,
    flows: FastFlows,
    promoter: Promoter,
    surveyor: Surveyor,
    lookout: Lookout,
    links: Links,
    next_survey: Instant,
    state: FastPathState,
}

impl Keeper {
    pub fn new(flows: FastFlows, is_served: IsServed, is_classic: bool) -> anyhow::Result<Self> {
        let (program, ways) = Program::load()?;
        let mut promoter = Promoter::open(flows.clone(), is_served)?;
        promoter.mend_leftovers()?;
        *flows.lock() = Some(FlowTable::new(ways));
        Ok(Self {
            lookout: Lookout::start(&program.epoch)?,
            program,
            flows,
            promoter,
            surveyor: Surveyor::open(vec!["/proc/self".into()])?,
            links: Links::new(is_classic),
            next_survey: Instant::now(),
            state: FastPathState::default(),
        })
    }

    /// Runs until the sending end of `inventories` is dropped. The first must be there already.
    pub fn run(mut self, inventories: &Receiver<Vec<Link>>, observer: &Arc<Observer>) {
        let mut links = Vec::new();
        loop {
            match inventories.try_recv() {
                Ok(newer) => (links, self.next_survey) = (newer, Instant::now()),
                Err(TryRecvError::Disconnected) => break,
                Err(TryRecvError::Empty) => {
                    self.tick(&links);
                    observer.set_fast_path(self.state.clone());
                    std::thread::park_timeout(TICK);
                }
            }
        }
        if let Err(error) = self.promoter.demote_all() {
            tracing::warn!(%error, "cannot hand the fast path's flows back to conntrack");
        }
    }

    fn tick(&mut self, links: &[Link]) {
        if let Err(error) = self.work(links) {
            // A flow that cannot be compared with its entry may have lost it.
            _ = self.promoter.demote_all();
            self.set_obstacle(Some(format!("the kernel cannot be asked: {error}")));
        }
        let totals = self.program.totals();
        (self.state.packets, self.state.bytes) = (totals.packets, totals.bytes);
        self.state.flows = self.flows.lock().as_ref().map_or(0, FlowTable::len);
    }

    fn work(&mut self, links: &[Link]) -> io::Result<()> {
        if self.lookout.take_wish_for_survey() || Instant::now() >= self.next_survey {
            self.survey(links)?;
        }
        let hints = self.program.take_hints();
        if self.state.obstacle.is_some() {
            return self.promoter.demote_all();
        }
        (self.promoter).promote(hints, |link| self.links.is_fit(link))?;
        self.promoter.review(REVIEWS_PER_TICK)
    }

    fn survey(&mut self, links: &[Link]) -> io::Result<()> {
        let now = Instant::now();
        self.next_survey = now + SURVEY_PERIOD;
        let survey = self.surveyor.survey(links)?;
        let slow_links = self.links.follow(&survey, &mut self.program, now);
        for link in (slow_links.iter()).filter(|it| !self.state.slow_links.contains(it)) {
            let (interface, reason) = (&link.name, &link.reason);
            tracing::info!(?interface, reason, "left to the slow path");
        }
        (self.state.links, self.state.slow_links) = (self.links.len(), slow_links);
        self.set_obstacle(survey.obstacle.map(|it| it.to_string()));
        Ok(())
    }

    fn set_obstacle(&mut self, obstacle: Option<String>) {
        match &obstacle {
            _ if obstacle == self.state.obstacle => {}
            Some(reason) => tracing::warn!("the fast path is not used: {reason}"),
            None => tracing::info!("the fast path is used again"),
        }
        self.state.obstacle = obstacle;
    }
}
