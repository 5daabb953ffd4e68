//! What one card holds.

use std::collections::BTreeMap;
use std::io;

use foldhash::HashSet;

use super::denial::{Denial, Ranking, cost};
use super::driver::{AttachError, Device, Driver};
use crate::model::FrontendKey;
use crate::observe::OffloadState;

pub enum Fault {
    Attach(AttachError),
    /// The card may hold rules that it should not.
    Removal(io::Error),
}

pub struct Card {
    pub device: Device,
    pub state: OffloadState,
    /// Shrinks when the card turns out to hold less than it was asked to.
    budget: usize,
    /// `None` while it has no chain.
    held: Option<BTreeMap<FrontendKey, Denial>>,
}

impl Card {
    pub fn new(device: Device, budget: usize) -> Self {
        Self {
            device,
            state: OffloadState::Off,
            budget,
            held: None,
        }
    }

    /// Takes out each frontend that is not to be kept.
    pub fn retain(
        &mut self,
        driver: &mut impl Driver,
        keep: impl Fn(&Denial) -> bool,
    ) -> io::Result<()> {
        let Some(held) = &mut self.held else {
            return Ok(());
        };
        let stale = held.extract_if(.., |_, denial| !keep(denial));
        match &Vec::from_iter(stale.map(|(frontend, _)| frontend))[..] {
            [] => Ok(()),
            stale => driver.remove(&self.device, stale),
        }
    }

    pub fn detach(&mut self, driver: &mut impl Driver) -> io::Result<()> {
        let attached = self.held.take();
        attached.map_or(Ok(()), |_| driver.detach(&self.device))
    }

    /// Drivers share no error for a full table. So after a refusal the card is emptied and tried
    /// on the samples again: if it takes those, it lacked room, and is given less. What a Service
    /// asks for is therefore never a [`Fault`].
    pub fn fill(&mut self, driver: &mut impl Driver, ranking: &Ranking) -> Result<(), Fault> {
        loop {
            if self.held.is_none() {
                driver.attach(&self.device).map_err(Fault::Attach)?;
            }
            let (chosen, left_out) = ranking.split(self.budget);
            let frontends: HashSet<_> = chosen.iter().map(|it| it.frontend).collect();
            self.retain(driver, |denial| frontends.contains(&denial.frontend))
                .map_err(Fault::Removal)?;
            let held = self.held.get_or_insert_default();
            let missing = chosen.iter().filter(|it| !held.contains_key(&it.frontend));
            let missing = Vec::from_iter(missing);
            let Err(error) = driver.add(&self.device, &missing) else {
                held.extend(missing.into_iter().map(|it| (it.frontend, it.clone())));
                self.settle(cost(chosen), left_out);
                return Ok(());
            };
            self.budget = cost(held.values()).midpoint(cost(chosen));
            tracing::warn!(
                interface = ?self.device.name, %error, budget = self.budget,
                "the card refused {} rules; trying fewer", cost(chosen)
            );
            self.detach(driver).map_err(Fault::Removal)?;
        }
    }

    fn settle(&mut self, rules: usize, left_out: &[Denial]) {
        let interface = &self.device.name;
        let state = match left_out {
            [] => OffloadState::Active { rules },
            _ => OffloadState::OverBudget { rules },
        };
        if std::mem::replace(&mut self.state, state).name() == state.name() {
            return;
        }
        match left_out.last() {
            None => tracing::info!(?interface, rules, "the card drops denied packets"),
            Some(largest) => tracing::warn!(
                ?interface, rules, budget = self.budget, frontends = left_out.len(),
                largest = %largest.frontend,
                "some frontends do not fit in the card; their ranges hold in software"
            ),
        }
    }
}
