//! Compiles denials into rules that a network card runs.
//!
//! A card only ever saves the node work, so it may lack a rule, but must never hold a
//! stale one: [`Offload::retract`] comes before a change to the guards, and
//! [`Offload::extend`] after it.

mod card;
mod denial;
mod driver;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use anyhow::bail;
use foldhash::HashMap;

use super::HardwareOffload;
use crate::host::Link;
use crate::model::{AddressSet, FrontendKey};
use crate::netlink::nft::{Nftables, Table, TableFamily};
use crate::observe::OffloadState;
use card::{Card, Fault};
use denial::Ranking;
use driver::{AttachError, Device, Driver};

/// Holds the rules that a card runs.
pub const OFFLOAD_TABLE: Table = Table {
    family: TableFamily::Netdev,
    name: "kube-sluice-offload",
};
const STUCK: &str = "a card will not give its rules back, and may drop sources that are allowed; \
                     reload its driver";

pub struct Offload {
    mode: HardwareOffload,
    budget: usize,
    ranking: Ranking,
    /// By the link's index. One that has refused stays, so that it is not asked again.
    cards: BTreeMap<u32, Card>,
    /// Whether `ranking` reflects the guards.
    is_ranked: bool,
    contents: Contents,
}

/// What is known of the rules in the cards.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Contents {
    /// They hold whatever an earlier process left.
    Inherited,
    /// They hold what `cards` says.
    Known,
    /// The last attempt to empty them failed.
    Stuck,
}

impl Offload {
    pub fn new(mode: HardwareOffload, budget: usize) -> Self {
        Self {
            mode,
            budget,
            ranking: Ranking::default(),
            cards: BTreeMap::new(),
            is_ranked: false,
            contents: Contents::Inherited,
        }
    }

    /// Removes whatever an earlier process, or another program, left in our table.
    pub fn reset(&mut self, driver: &mut impl Driver) {
        if let Err(error) = self.clear(driver) {
            tracing::error!(%error, "{STUCK}");
        }
    }

    fn clear(&mut self, driver: &mut impl Driver) -> io::Result<()> {
        self.cards.clear();
        self.contents = Contents::Stuck;
        driver.clear()?;
        self.contents = Contents::Known;
        Ok(())
    }

    /// Called before the checks `old` give way to `new`: removes the rules that would drop too much.
    pub fn retract<'a>(
        &mut self,
        driver: &mut impl Driver,
        old: impl Iterator<Item = (FrontendKey, &'a Arc<AddressSet>)>,
        new: impl Iterator<Item = (FrontendKey, &'a Arc<AddressSet>)>,
    ) {
        self.is_ranked = false;
        if self.contents == Contents::Inherited {
            self.reset(driver);
        }
        if self.cards.is_empty() {
            return;
        }
        let mut replacements: HashMap<_, _> = old.map(|(frontend, _)| (frontend, None)).collect();
        replacements.extend(new.map(|(frontend, admitted)| (frontend, Some(admitted))));
        let outcome = self.cards.values_mut().try_for_each(|card| {
            card.retain(driver, |held| {
                let replacement = replacements.get(&held.frontend);
                replacement.is_none_or(|&admitted| admitted == Some(&held.admitted))
            })
        });
        if let Err(error) = outcome {
            self.empty_cards(driver, &error);
        }
    }

    /// Called after each round. An error ends the process.
    pub fn extend<'a>(
        &mut self,
        driver: &mut impl Driver,
        checks: impl Iterator<Item = (FrontendKey, &'a Arc<AddressSet>)>,
        links: &[&Link],
    ) -> anyhow::Result<()> {
        if self.contents != Contents::Known
            && let Err(error) = self.clear(driver)
        {
            if self.mode == HardwareOffload::Require {
                bail!("--hardware-offload=require: {STUCK} ({error})");
            }
            return Ok(());
        }
        if self.mode == HardwareOffload::Off {
            return Ok(());
        }
        let emulated = self.mode == HardwareOffload::Emulate;
        let devices = Vec::from_iter(links.iter().map(|link| Device::new(link, emulated)));
        let served = self.cards.values().map(|card| &card.device);
        if self.is_ranked && served.eq(&devices) {
            return Ok(());
        }
        self.ranking.update(checks, self.budget);
        self.is_ranked = true;
        let left = self
            .cards
            .extract_if(.., |_, card| !devices.contains(&card.device))
            .try_for_each(|(_, mut card)| card.detach(driver));
        if let Err(error) = left {
            self.empty_cards(driver, &error);
        }
        devices
            .into_iter()
            .try_for_each(|device| self.fill(driver, device))
    }

    pub fn state(&self, link: &Link) -> OffloadState {
        match self.cards.get(&link.index) {
            Some(card) => card.state,
            None if self.contents == Contents::Stuck => OffloadState::Refused,
            None => OffloadState::Off,
        }
    }

    fn fill(&mut self, driver: &mut impl Driver, device: Device) -> anyhow::Result<()> {
        if self.contents == Contents::Stuck {
            return Ok(());
        }
        let index = device.index;
        let new = || Card::new(device, self.budget);
        let card = self.cards.entry(index).or_insert_with(new);
        if [OffloadState::Unsupported, OffloadState::Refused].contains(&card.state) {
            return Ok(());
        }
        match card.fill(driver, &self.ranking) {
            Ok(()) => {}
            Err(Fault::Removal(error)) => self.empty_cards(driver, &error),
            // News of that is on its way.
            Err(Fault::Attach(AttachError::Gone)) => _ = self.cards.remove(&index),
            Err(Fault::Attach(reason)) => {
                let interface = &card.device.name;
                if self.mode == HardwareOffload::Require {
                    bail!(
                        "--hardware-offload=require, but {interface:?} cannot offload: {reason}; \
                         turn on hw-tc-offload with ethtool, leave it out of \
                         --ingress-interfaces, or pass --hardware-offload=auto"
                    );
                }
                tracing::warn!(?interface, %reason, "cannot offload; source ranges hold in software");
                card.state = match reason {
                    AttachError::Refused(_) => OffloadState::Refused,
                    _ => OffloadState::Unsupported,
                };
            }
        }
        Ok(())
    }

    /// What is left to try when a removal fails.
    fn empty_cards(&mut self, driver: &mut impl Driver, error: &io::Error) {
        tracing::warn!(%error, "cannot remove a rule from a card; emptying every card");
        self.reset(driver);
    }
}

/// Whether the link's driver has offload, and the kernel can translate our rules for it. This
/// changes nothing, so the card itself is not asked, and may yet refuse them.
pub fn can_offload(nft: &mut Nftables, link: &Link) -> bool {
    let audition = Device::new(link, false).audition();
    audition.is_ok_and(|batch| nft.check(batch.in_scratch_tables()).is_ok())
}

#[cfg(test)]
mod tests;
