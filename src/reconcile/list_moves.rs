//! Makes a move from one list to another safe, in whatever order its pieces arrive.
//!
//! Lists, policies and Services come by separate watches. When a list is renamed, the old one's
//! deletion can overtake the edit that stops naming it, and that edit can overtake the new list.
//! Either would leave a name without its list for a moment. So the early piece waits for the late
//! one, though not for long, since the list may really be missing.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::model::{Change, Kind, ListName, NamedLists, Object, ObjectId, Objects, Parsed};

pub const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// One kernel rule tests all the lists of an annotation, and has room for no more.
const MOST_NAMES_DURING_A_MOVE: usize = 56;

#[derive(Debug, Default)]
pub struct ListMoves {
    /// They keep their order, since one policy may take over from another.
    policies: VecDeque<(Instant, Change)>,
    /// The real versions of the Services that name their old lists too for now. A tenant's edit
    /// must hold up nobody else, so all the rest of it is taken in at once.
    services: BTreeMap<ObjectId, (Instant, Parsed)>,
    deleted_lists: BTreeMap<ObjectId, Instant>,
    /// Something has changed that may end a wait.
    has_news: bool,
}

impl ListMoves {
    pub fn is_empty(&self) -> bool {
        self.policies.is_empty() && self.services.is_empty() && self.deleted_lists.is_empty()
    }

    /// When [`Self::release`] next has something to look at.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let policy = self.policies.front().map(|(until, _)| *until);
        let services = self.services.values().map(|(until, _)| *until);
        let lists = self.deleted_lists.values().copied();
        let first = policy.into_iter().chain(services).chain(lists).min()?;
        Some(if self.has_news { now } else { first })
    }

    /// Returns the changes to take in now.
    pub fn offer(&mut self, change: Change, objects: &Objects, now: Instant) -> Vec<Change> {
        let until = now + LONGEST_WAIT;
        let (kind, id) = match &change {
            Change::Apply(parsed) => (parsed.kind, &parsed.id),
            Change::Delete(kind, id) => (*kind, id),
            // A listing decides what is gone by what was taken in since it began.
            Change::ListBegins(kind) | Change::ListEnds(kind) => {
                let mut changes = self.take_all_of(*kind);
                changes.push(change);
                return changes;
            }
            Change::Unreadable(_) | Change::Synced => return vec![change],
        };
        self.has_news |= matches!(
            kind,
            Kind::Service | Kind::SourceRangeList | Kind::SourceRangePolicy
        );
        match kind {
            Kind::SourceRangePolicy
                if !self.policies.is_empty() || awaits_list(&change, objects) =>
            {
                self.policies.push_back((until, change));
                Vec::new()
            }
            Kind::SourceRangeList
                if matches!(change, Change::Delete(..)) && self.is_named(id, objects) =>
            {
                self.deleted_lists.entry(id.clone()).or_insert(until);
                Vec::new()
            }
            Kind::SourceRangeList => {
                self.deleted_lists.remove(id);
                vec![change]
            }
            Kind::Service => {
                let earlier = self.services.remove(id).map(|(until, _)| until);
                let Change::Apply(parsed) = change else {
                    return vec![change];
                };
                let Some(stand_in) = with_old_lists(&parsed, objects, earlier.is_some()) else {
                    return vec![Change::Apply(parsed)];
                };
                (self.services).insert(parsed.id.clone(), (earlier.unwrap_or(until), parsed));
                vec![Change::Apply(stand_in)]
            }
            _ => vec![change],
        }
    }

    /// Returns some of the changes that need wait no longer. Take them in, and call again.
    pub fn release(&mut self, objects: &Objects, now: Instant) -> Vec<Change> {
        if self.deadline(now).is_none_or(|deadline| deadline > now) {
            return Vec::new();
        }
        self.has_news = true;
        let is_due = |(until, change): &mut (Instant, Change)| {
            *until <= now || !awaits_list(change, objects)
        };
        if let Some((_, change)) = self.policies.pop_front_if(is_due) {
            return vec![change];
        }
        let is_due = |_: &_, (until, parsed): &mut (Instant, Parsed)| {
            *until <= now || names_of(parsed.object.as_ref()).all(|it| is_whole(it, objects))
        };
        let services = self.services.extract_if(.., is_due);
        let services = Vec::from_iter(services.map(|(_, (_, parsed))| Change::Apply(parsed)));
        if !services.is_empty() {
            return services;
        }
        let due = (self.deleted_lists.iter())
            .filter(|(id, until)| **until <= now || !self.is_named(id, objects));
        let due = Vec::from_iter(due.map(|(id, _)| id.clone()));
        self.deleted_lists.retain(|id, _| !due.contains(id));
        self.has_news = false;
        Vec::from_iter(
            due.into_iter()
                .map(|id| Change::Delete(Kind::SourceRangeList, id)),
        )
    }

    fn take_all_of(&mut self, kind: Kind) -> Vec<Change> {
        match kind {
            Kind::SourceRangePolicy => self.policies.drain(..).map(|(_, it)| it).collect(),
            Kind::Service => {
                let services = std::mem::take(&mut self.services).into_values();
                services.map(|(_, parsed)| Change::Apply(parsed)).collect()
            }
            Kind::SourceRangeList => {
                let ids = std::mem::take(&mut self.deleted_lists).into_keys();
                ids.map(|id| Change::Delete(kind, id)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether a policy or a Service names the list that this object is in force in.
    fn is_named(&self, object: &ObjectId, objects: &Objects) -> bool {
        let Some(piece) = objects.list(object) else {
            return false;
        };
        let list = piece.part_of.as_ref().unwrap_or(&object.name);
        let head = objects.list(&ObjectId::new("", list));
        if piece.part_of.is_some() && head.is_some_and(|it| !it.parts.contains(&object.name)) {
            return false;
        }
        let stores = [Kind::SourceRangePolicy, Kind::Service].map(|kind| objects[kind].iter());
        let users = stores.into_iter().flatten();
        (users.flat_map(|(_, stored)| names_of(stored.object.as_ref()))).any(|name| name == list)
    }
}

fn names_of(object: Option<&Object>) -> impl Iterator<Item = &ListName> {
    let of_policy = match object {
        Some(Object::Policy(policy)) => Some(policy.named_lists()),
        _ => None,
    };
    let restriction = object
        .and_then(Object::as_service)
        .and_then(|it| it.restriction.as_ref());
    let of_service = restriction.map(|it| it.named_lists());
    let fields = of_policy
        .into_iter()
        .flatten()
        .chain(of_service.into_iter().flatten());
    fields.flat_map(|(_, named)| &*named.names)
}

/// A list that cannot be read counts as whole, since there is no use in waiting for it.
fn is_whole(list: &ListName, objects: &Objects) -> bool {
    let object = |name: &ListName| objects.list(&ObjectId::new("", name));
    objects[Kind::SourceRangeList].is_unreadable()
        || object(list).is_some_and(|head| head.parts.iter().all(|it| object(it).is_some()))
}

/// Whether the change names a list that is not there, and that the object did not name before.
fn awaits_list(change: &Change, objects: &Objects) -> bool {
    let Change::Apply(parsed) = change else {
        return false;
    };
    names_new_missing_list(parsed, objects)
}

fn names_new_missing_list(parsed: &Parsed, objects: &Objects) -> bool {
    let old = objects[parsed.kind].object(&parsed.id);
    let mut missing = names_of(parsed.object.as_ref()).filter(|it| !is_whole(it, objects));
    missing.any(|name| !names_of(old).any(|it| it == name))
}

/// The Service with the lists that it named before beside its new ones, if it is moving to a list
/// that is not there yet.
fn with_old_lists(parsed: &Parsed, objects: &Objects, is_moving_already: bool) -> Option<Parsed> {
    let old = objects.service(&parsed.id)?.restriction.as_ref()?;
    let is_waiting = match is_moving_already {
        true => !names_of(parsed.object.as_ref()).all(|it| is_whole(it, objects)),
        false => names_new_missing_list(parsed, objects),
    };
    if !is_waiting {
        return None;
    }
    let mut stand_in = parsed.clone();
    let Some(Object::Service(service)) = &mut stand_in.object else {
        return None;
    };
    let new = service.restriction.as_mut()?;
    let allows_more = add_old_names(&mut new.allow_lists, &old.allow_lists, objects);
    let denies_more = add_old_names(&mut new.deny_lists, &old.deny_lists, objects);
    (allows_more || denies_more).then_some(stand_in)
}

fn add_old_names(
    new: &mut Option<NamedLists>,
    old: &Option<NamedLists>,
    objects: &Objects,
) -> bool {
    let (Some(new), Some(old)) = (new, old) else {
        return false;
    };
    if new.names.iter().all(|name| is_whole(name, objects)) {
        return false;
    }
    let mut names = new.names.to_vec();
    let dropped = old
        .names
        .iter()
        .filter(|it| is_whole(it, objects) && !new.names.contains(it));
    names.extend(dropped.cloned());
    names.truncate(MOST_NAMES_DURING_A_MOVE);
    names.sort_unstable();
    let has_grown = names.len() > new.names.len();
    new.names = names.into();
    has_grown
}
