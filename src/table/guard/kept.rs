//! Reads the policies and lists out of a table that an earlier process left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::Filters;
use super::chain::{ChainTest, SetRef, Suspects};
use super::limits::ChainLimit;
use crate::firewall::{KeptLimit, KeptRestrictions, KeptTest};
use crate::model::{Action, AddressSet, FrontendKey, Listing, Ranges, Timetable};
use crate::table::base::register::{DENY, ID_BITS};
use crate::table::base::{Column, Columns, SetName};
use crate::table::interval_sets::{parse_elements, parse_timed};
use crate::wire::nft::SetDump;

impl Filters {
    /// `frontends` come with their columns, and `lists` has the sets of named lists,
    /// as they were at `now`.
    pub fn add_to_kept(
        &self,
        frontends: impl Iterator<Item = (FrontendKey, Columns)>,
        lists: &BTreeMap<String, SetDump>,
        now: Timestamp,
        kept: &mut KeptRestrictions,
    ) {
        for (frontend, columns) in frontends {
            let limiter = self.chains.store.get(&(columns[Column::Limiter] & ID_BITS));
            let limits = limiter.and_then(|it| it.chain.as_limiter()).into_iter();
            for limit in limits
                .flat_map(|it| it.limits())
                .filter(|it| it.meter.spares_members)
            {
                kept.limits
                    .entry(frontend)
                    .or_default()
                    .insert(kept_limit(limit));
            }
            let id = columns[Column::Filter];
            let chains = self.get(id).into_iter().flat_map(|filter| filter.chains());
            // A filter that admits nobody has lost its tests, so its frontend counts as new.
            let mut telling = Vec::from_iter(chains.filter(|it| it.verdict() != Some(DENY)));
            telling.dedup();
            if id == 0 || !telling.is_empty() {
                let tests = telling.into_iter().flat_map(|chain| chain.tests());
                let tests =
                    BTreeSet::from_iter(tests.filter(|it| !it.binds_members).map(kept_test));
                kept.by_frontend.entry(frontend).or_default().extend(tests);
            }
        }
        let mut read = BTreeSet::new();
        for (_, state) in self.chains.store.iter() {
            let family = state.family;
            let addresses_of =
                |set: Option<&SetName>| match set.and_then(|it| lists.get(it.as_str())) {
                    Some(dump) => parse_elements(family, dump),
                    None => AddressSet::empty(family),
                };
            for (label, version) in state.written.iter().flatten() {
                if read.insert((label, family)) {
                    let added = addresses_of(version.added.as_ref());
                    let removed = addresses_of(version.removed.as_ref());
                    let addresses = addresses_of(Some(&version.base)).edited(&added, &removed);
                    let list = kept
                        .lists
                        .entry(label.clone())
                        .or_insert_with(|| Listing::new(Ranges::nobody(), []));
                    let timed = version.timed.as_ref().and_then(|it| lists.get(it.as_str()));
                    let timed = timed.map(|dump| parse_timed(family, dump, now));
                    list.lasting[family] = Arc::new(addresses);
                    list.timed[family] =
                        Arc::new(Timetable::new(family, timed.unwrap_or_default()));
                }
            }
        }
    }
}

fn kept_test(test: &ChainTest) -> KeptTest {
    let lists = test.passing.iter().filter_map(SetRef::label).cloned();
    KeptTest {
        action: if test.is_enforced {
            Action::Enforce
        } else {
            Action::Audit
        },
        denied: match &test.suspects {
            Suspects::Listed(label) => Some(label.clone()),
            Suspects::Everyone => None,
        },
        admitted: lists.collect(),
    }
}

fn kept_limit(limit: &ChainLimit) -> KeptLimit {
    KeptLimit {
        kind: limit.meter.kind,
        value: limit.meter.value,
        action: limit.meter.action,
        except: limit.except.clone(),
    }
}
