//! Which Event this node sees to next.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::time::Instant;

use fnv::FnvHasher;
use foldhash::HashMap;

use crate::model::{Kind, ObjectId, Problem, Reason};

const PER_OBJECT: usize = 8;

/// One standing problem, in the words of its Event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notice {
    /// The same on every node, for as long as the object has this problem.
    pub key: u64,
    pub kind: Kind,
    pub object: ObjectId,
    pub uid: Option<String>,
    pub reason: Reason,
    pub message: String,
    /// Its place among the object's notices, of which the first matters most.
    rank: u8,
    /// How many attempts in a row have failed.
    pub failures: u32,
    /// `None` while it is due.
    resting_until: Option<Instant>,
}

/// The order of the notices that are due. The hashes differ from node to node, so that many nodes
/// together cover many problems quickly.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    namespace_hash: u64,
    rank: u8,
    key_hash: u64,
}

/// Every standing problem, each either due or resting until its Event needs renewal.
///
/// Every second turn goes to the object that changed last, since its author is likely to be
/// watching. The other turns go round the namespaces, and within one, every object's first
/// notice comes before any object's second. So no tenant's problems can hold up another's.
pub struct Outbox {
    salt: u64,
    keys: HashMap<(Kind, ObjectId), Vec<u64>>,
    notices: HashMap<u64, Notice>,
    due: BTreeSet<Place>,
    resting: BTreeSet<(Instant, u64)>,
    newest: Option<u64>,
    newest_had_last_turn: bool,
    last_namespace_hash: u64,
}

impl Outbox {
    /// `salt` should differ between nodes.
    pub fn new(salt: u64) -> Self {
        Self {
            salt,
            keys: HashMap::default(),
            notices: HashMap::default(),
            due: BTreeSet::new(),
            resting: BTreeSet::new(),
            newest: None,
            newest_had_last_turn: false,
            last_namespace_hash: 0,
        }
    }

    /// Says whether there is anything new to send.
    pub fn replace(
        &mut self,
        kind: Kind,
        object: &ObjectId,
        uid: Option<&str>,
        problems: &[Problem],
    ) -> bool {
        let notices = notices(kind, object, uid, problems);
        let keys: Vec<_> = notices.iter().map(|notice| notice.key).collect();
        let subject = (kind, object.clone());
        for key in self.keys.remove(&subject).unwrap_or_default() {
            if !keys.contains(&key) {
                self.remove(key);
            }
        }
        let mut first_new = None;
        for notice in notices {
            if !self.notices.contains_key(&notice.key) {
                first_new.get_or_insert(notice.key);
                self.due.insert(self.place(&notice));
                self.notices.insert(notice.key, notice);
            }
        }
        if !keys.is_empty() {
            self.keys.insert(subject, keys);
        }
        self.newest = first_new.or(self.newest);
        first_new.is_some()
    }

    /// When there will be something to do, or `None` if no problem stands.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        if self.due.is_empty() {
            self.resting.first().map(|&(until, _)| until)
        } else {
            Some(now)
        }
    }

    /// The notice whose turn it is. It stays due until [`Self::rest`] is called.
    pub fn take_turn(&mut self, now: Instant) -> Option<Notice> {
        while let Some(&(until, key)) = self.resting.first()
            && until <= now
        {
            let mut notice = self.remove(key)?;
            notice.resting_until = None;
            self.due.insert(self.place(&notice));
            self.notices.insert(key, notice);
        }
        let newest = (self.newest.take_if(|_| !self.newest_had_last_turn))
            .and_then(|key| self.notices.get(&key))
            .filter(|notice| notice.resting_until.is_none());
        self.newest_had_last_turn = newest.is_some();
        if newest.is_some() {
            return newest.cloned();
        }
        let next_namespace = Place {
            namespace_hash: self.last_namespace_hash.wrapping_add(1),
            ..Place::default()
        };
        let place = self.due.range(next_namespace..).chain(&self.due).next()?;
        self.last_namespace_hash = place.namespace_hash;
        self.notices.get(&(place.key_hash ^ self.salt)).cloned()
    }

    /// Does nothing if the problem has been mended meanwhile.
    pub fn rest(&mut self, key: u64, until: Instant, failures: u32) {
        if let Some(mut notice) = self.remove(key) {
            (notice.resting_until, notice.failures) = (Some(until), failures);
            self.resting.insert((until, key));
            self.notices.insert(key, notice);
        }
    }

    fn remove(&mut self, key: u64) -> Option<Notice> {
        let notice = self.notices.remove(&key)?;
        match notice.resting_until {
            Some(until) => self.resting.remove(&(until, key)),
            None => self.due.remove(&self.place(&notice)),
        };
        Some(notice)
    }

    fn place(&self, notice: &Notice) -> Place {
        Place {
            namespace_hash: fingerprint(&[&notice.object.namespace]) ^ self.salt,
            rank: notice.rank,
            key_hash: notice.key ^ self.salt,
        }
    }
}

fn notices(kind: Kind, object: &ObjectId, uid: Option<&str>, problems: &[Problem]) -> Vec<Notice> {
    // A spelling that we normalise does what its author meant.
    let mut faults: Vec<_> = problems
        .iter()
        .filter(|problem| problem.reason != Reason::NonCanonicalSpelling)
        .collect();
    // There may be thousands of invalid entries, and they must not crowd out what they lead to.
    faults.sort_by_key(|problem| problem.reason == Reason::InvalidSourceRange);
    let left_out = faults.len().saturating_sub(PER_OBJECT);
    let notice = |(index, problem): (usize, &Problem)| {
        let mut message = problem.to_string();
        let namespace = &*object.namespace;
        let name = &*object.name;
        let key = fingerprint(&[namespace, name, uid.unwrap_or_default(), &message]);
        if left_out > 0 && index + 1 == PER_OBJECT {
            message += &format!(" (and {left_out} more; `kube-sluice check --cluster` lists all)");
        }
        Notice {
            key,
            kind,
            object: object.clone(),
            uid: uid.map(Into::into),
            reason: problem.reason,
            message,
            rank: index as u8,
            failures: 0,
            resting_until: None,
        }
    };
    let shown = faults.into_iter().take(PER_OBJECT);
    shown.enumerate().map(notice).collect()
}

/// FNV-1a. The hashers of the standard library may differ between builds, and nodes must agree.
fn fingerprint(parts: &[&str]) -> u64 {
    let mut hash = FnvHasher::default();
    for part in parts {
        hash.write(part.as_bytes());
        hash.write_u8(0xff);
    }
    hash.finish()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn web() -> ObjectId {
        ObjectId::new("shop", "web")
    }

    fn invalid(count: usize) -> Vec<Problem> {
        let entry = |i| Problem::new(Reason::InvalidSourceRange, format!("ranges[{i}]"), "bad");
        (0..count).map(entry).collect()
    }

    fn report(outbox: &mut Outbox, service: &ObjectId, problems: usize) -> bool {
        outbox.replace(Kind::Service, service, Some("1"), &invalid(problems))
    }

    fn crowded() -> Outbox {
        let mut outbox = Outbox::new(7);
        for index in 0..600 {
            report(
                &mut outbox,
                &ObjectId::new("noisy", &format!("s{index}")),
                8,
            );
        }
        outbox
    }

    /// Sends what is due, for as long as the iterator is read.
    fn send(outbox: &mut Outbox, now: Instant) -> impl Iterator<Item = Notice> {
        std::iter::from_fn(move || {
            let notice = outbox.take_turn(now)?;
            outbox.rest(notice.key, now + HOUR, 0);
            Some(notice)
        })
    }

    #[test]
    fn a_problem_is_sent_once_however_often_it_is_reported_and_again_after_its_rest() {
        let mut outbox = Outbox::new(7);
        let now = Instant::now();
        assert!(report(&mut outbox, &web(), 1));
        assert_eq!(send(&mut outbox, now).count(), 1);
        assert!(!report(&mut outbox, &web(), 1));
        assert!(report(&mut outbox, &web(), 2));
        let sent = Vec::from_iter(send(&mut outbox, now).map(|notice| notice.message));
        assert_eq!(sent, ["ranges[1]: bad"]);

        assert_eq!(outbox.next_due(now), Some(now + HOUR));
        assert_eq!(send(&mut outbox, now + HOUR).count(), 2);
    }

    #[test]
    fn a_recreated_service_has_its_own_event() {
        let key = |uid| notices(Kind::Service, &web(), Some(uid), &invalid(1))[0].key;
        assert_eq!(key("1"), key("1"));
        assert_ne!(key("1"), key("2"));
    }

    #[test]
    fn a_mended_problem_is_withdrawn_and_forgotten() {
        let mut outbox = Outbox::new(7);
        let now = Instant::now();
        report(&mut outbox, &web(), 3);
        assert!(send(&mut outbox, now).next().is_some());
        report(&mut outbox, &web(), 0);
        assert_eq!(outbox.next_due(now), None);
        assert!(outbox.notices.is_empty() && outbox.keys.is_empty());
    }

    #[test]
    fn many_invalid_entries_do_not_hide_that_the_service_is_closed() {
        let mut problems = invalid(100);
        problems.push(Problem::new(Reason::SourceRangesClosed, "", "closed"));
        problems.push(Problem::new(Reason::NonCanonicalSpelling, "", "padded"));
        let notices = notices(Kind::Service, &web(), None, &problems);
        assert_eq!(notices.len(), PER_OBJECT);
        assert_eq!(notices[0].reason, Reason::SourceRangesClosed);
        assert!(notices[PER_OBJECT - 1].message.contains("and 93 more"));
    }

    #[test]
    fn every_service_gets_its_first_event_before_any_gets_a_second_and_none_is_lost() {
        let mut outbox = crowded();
        let ranks = Vec::from_iter(send(&mut outbox, Instant::now()).map(|notice| notice.rank));
        assert_eq!(ranks.len(), 600 * 8);
        assert!(ranks.is_sorted());
    }

    #[test]
    fn the_service_that_changed_last_does_not_wait_for_its_namespace() {
        let mut outbox = crowded();
        let now = Instant::now();
        assert!(send(&mut outbox, now).next().is_some());
        let late = ObjectId::new("noisy", "late");
        report(&mut outbox, &late, 1);
        assert!(send(&mut outbox, now).take(2).any(|it| it.object == late));
    }

    #[test]
    fn a_tenant_that_never_stops_changing_does_not_hold_up_another() {
        let mut outbox = crowded();
        let now = Instant::now();
        report(&mut outbox, &web(), 1);
        let mut turns = (0..4).map(|turn| {
            report(&mut outbox, &ObjectId::new("noisy", &format!("n{turn}")), 8);
            send(&mut outbox, now).next().unwrap()
        });
        assert!(turns.any(|notice| notice.object == web()));
    }
}
