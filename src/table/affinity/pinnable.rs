//! The backends that each frontend's pinned clients may go to.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::rules::endpoint_id;
use super::sets::pinnable_map;
use crate::model::{Backend, FrontendKey};
use crate::table::base::{Edits, KeyKind, Progress, ReadBack, RouteKind, frontend_key};

/// In order of endpoint id.
pub type Pinnable = Arc<[(u32, Backend)]>;

/// If two backends have one id, only the first is pinned to.
pub fn pinnable(backends: &[Backend], by_address: bool) -> Pinnable {
    let mut pinnable = Vec::from_iter(backends.iter().map(|&it| (endpoint_id(it, by_address), it)));
    pinnable.sort_unstable();
    pinnable.dedup_by_key(|it| it.0);
    pinnable.into()
}

/// None of the lists is empty.
#[derive(Debug, Default)]
pub struct PinnableBackends(HashMap<(FrontendKey, RouteKind), Pinnable>);

impl PinnableBackends {
    pub fn read_back(found: &mut ReadBack) -> Self {
        let mut lists: HashMap<_, Vec<(u32, Backend)>> = HashMap::default();
        for kind in KeyKind::all() {
            for route in RouteKind::BOTH {
                found.each(&pinnable_map(kind, route), |_, element| {
                    let (frontend, &id) = element.key().split_last_chunk()?;
                    let entry = (u32::from_ne_bytes(id), kind.pools().parse(element.value())?);
                    lists
                        .entry((kind.parse(frontend)?, route))
                        .or_default()
                        .push(entry);
                    Some(())
                });
            }
        }
        let mut distinct: HashSet<Pinnable> = HashSet::default();
        let share = |(key, mut list): (_, Vec<_>)| {
            list.sort_unstable();
            list.dedup();
            let shared = distinct
                .get(&list[..])
                .cloned()
                .unwrap_or_else(|| list.into());
            distinct.insert(shared.clone());
            (key, shared)
        };
        Self(lists.into_iter().map(share).collect())
    }

    pub fn frontends(&self) -> impl Iterator<Item = FrontendKey> {
        self.0.keys().map(|(frontend, _)| *frontend)
    }

    /// Walks both sorted lists side by side, and stops where the transaction is full.
    pub fn write(
        &mut self,
        frontend: &FrontendKey,
        route: RouteKind,
        wanted: Option<&Pinnable>,
        edits: &mut Edits,
    ) -> Progress {
        let held = self.0.remove(&(*frontend, route));
        if held.is_none() && wanted.is_none() {
            return Progress::Done;
        }
        let map = pinnable_map(KeyKind::of(frontend), route);
        let key = frontend_key(frontend);
        let all_new = wanted.map_or(&[][..], |it| it);
        let mut old = held.as_deref().unwrap_or_default();
        let mut new = all_new;
        edits.visit(old.len() / 16);
        while !(old.is_empty() && new.is_empty()) {
            if old.first() == new.first() {
                (old, new) = (&old[1..], &new[1..]);
            } else if edits.room() == 0 {
                let reached = [&all_new[..all_new.len() - new.len()], old].concat();
                if !reached.is_empty() {
                    self.0.insert((*frontend, route), reached.into());
                }
                return Progress::OutOfRoom;
            } else if let [(id, _), rest @ ..] = old
                && new.first().is_none_or(|next| *id <= next.0)
            {
                edits.delete(&map, &key.clone().number(*id));
                old = rest;
            } else if let [(id, backend), rest @ ..] = new {
                let value = KeyKind::of(frontend).pools().value(*backend);
                edits.add(&map).value(&key.clone().number(*id), &value);
                new = rest;
            }
        }
        if let Some(wanted) = wanted {
            self.0.insert((*frontend, route), wanted.clone());
        }
        Progress::Done
    }
}
