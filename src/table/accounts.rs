//! What the kernel counts for each Service. An *account* is the id under which it does.

use std::sync::Arc;
use std::time::Duration;

use compact_str::format_compact;
use foldhash::{HashMap, HashSet};

use super::base::register::{self, Id, REGISTER};
use super::base::{
    Column, Declaration, Edits, Feature, Ids, KeyKind, Layout, MOST_METERS, ReadBack, SetName,
};
use crate::model::ObjectId;
use crate::wire::nft::{Limit, Rule, SetDump, SetKind};

/// The nfnetlink_log group for packets that are over a limit, or are turned away.
pub const LIMITED_LOG_GROUP: u16 = 10257;
const LIMITED_LOG_ALLOWANCES: &str = "limited-log-allowances";
/// The short life of a bucket lets a changed rate take hold.
pub(super) const BUCKET_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Counter {
    Denied,
    Audited,
    /// New connections that the guard let through, whether or not a backend was there.
    Connections,
    NoBackend,
    PinsRefused,
    RateLimited,
    ConnectionLimited,
    /// Over a limit of either kind that is only audited.
    LimitAudited,
    /// For want of room in conntrack.
    TurnedAway,
    CookiesSent,
    CookiesAccepted,
}

impl Counter {
    pub const ALL: [Self; 11] = [
        Self::Denied,
        Self::Audited,
        Self::Connections,
        Self::NoBackend,
        Self::PinsRefused,
        Self::RateLimited,
        Self::ConnectionLimited,
        Self::LimitAudited,
        Self::TurnedAway,
        Self::CookiesSent,
        Self::CookiesAccepted,
    ];
    pub const OF_GUARDS: [Self; 2] = [Self::Denied, Self::Audited];

    /// That of its set, which has an account for each Service that it applies to.
    pub fn name(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Audited => "audited",
            Self::Connections => "connections",
            Self::NoBackend => "no-backend",
            Self::PinsRefused => "pins-refused",
            Self::RateLimited => "rate-limited",
            Self::ConnectionLimited => "connection-limited",
            Self::LimitAudited => "limit-audited",
            Self::TurnedAway => "turned-away",
            Self::CookiesSent => "cookies-sent",
            Self::CookiesAccepted => "cookies-accepted",
        }
    }

    pub(super) fn log_allowances(self) -> SetName {
        format_compact!("{}-log-allowances", self.name())
    }
}

/// Packets and bytes, by Service and then by [`Counter`].
pub type Counts = HashMap<ObjectId, [Option<(u64, u64)>; Counter::ALL.len()]>;

pub fn declarations() -> Vec<Declaration> {
    let counters = Counter::ALL.map(|it| Declaration::new(it.name(), REGISTER, SetKind::Counters));
    let mut sets = Vec::from(counters);
    let of_guards = Counter::OF_GUARDS.map(Counter::log_allowances);
    for name in of_guards.into_iter().chain([LIMITED_LOG_ALLOWANCES.into()]) {
        sets.push(Declaration::dynamic(name, REGISTER, MOST_METERS, &[]).by_account());
    }
    sets
}

/// Makes the rule count its packet for the frontend's Service, if that has this counter.
pub fn count(rule: Rule, kind: KeyKind, counter: Counter) -> Rule {
    (rule.family(kind.family))
        .priority_from(&kind.fields(), &Column::Account.map(kind))
        .in_set(REGISTER, counter.name())
}

impl Layout<'_> {
    /// A match for the packets that the account in the register may still log in this second.
    /// `None` if none is logged, or the kernel cannot tell.
    pub fn within_log_rate(&self, allowances: &str) -> Option<Rule> {
        let rate = self.options.denial_log_rate;
        let limit = Limit {
            rate,
            unit: Duration::from_secs(1),
            burst: rate,
            over: false,
        };
        (rate > 0 && self.options.has(Feature::Log) && self.options.has(Feature::Limit))
            .then(|| Rule::new().metered(REGISTER, allowances, BUCKET_LIFETIME, limit))
    }

    /// Counts a packet for the account in the register, and logs a few under the counter's name.
    pub fn count_and_log(&self, counter: Counter) -> Vec<Rule> {
        let mut rules = vec![Rule::new().in_set(REGISTER, counter.name())];
        let sampled = self.within_log_rate(LIMITED_LOG_ALLOWANCES);
        rules.extend(sampled.map(|rule| rule.log_as(counter.name(), LIMITED_LOG_GROUP)));
        rules
    }
}

#[derive(Debug)]
struct Account {
    id: Id,
    counters: [bool; Counter::ALL.len()],
}

/// A Service's account lasts as long as any of its counters.
#[derive(Debug, Default)]
pub struct Accounts {
    by_service: HashMap<Arc<ObjectId>, Account>,
    /// What a counter starts from, if it has to be made.
    pub inherited: Counts,
}

impl Accounts {
    pub fn read_back(found: &mut ReadBack) -> Self {
        let mut accounts = Self::default();
        let mut seen = HashSet::default();
        for counter in Counter::ALL {
            found.each(counter.name(), |found, element| {
                let id = found.id(element.key())?;
                element.counted()?;
                let service = Arc::new(service_named(&element.comment()?)?);
                let is_its_own = match accounts.by_service.get(&service) {
                    Some(account) => account.id == id,
                    None => seen.insert(id),
                };
                if !is_its_own {
                    return None;
                }
                let counters = Default::default();
                let account = accounts
                    .by_service
                    .entry(service)
                    .or_insert(Account { id, counters });
                account.counters[counter as usize] = true;
                Some(())
            });
        }
        accounts
    }

    pub fn services(&self) -> impl Iterator<Item = &Arc<ObjectId>> {
        self.by_service.keys()
    }

    /// Zero if it has none.
    pub fn id_of(&self, service: &ObjectId) -> Id {
        self.by_service.get(service).map_or(0, |account| account.id)
    }

    pub fn add_counter(
        &mut self,
        service: &Arc<ObjectId>,
        counter: Counter,
        ids: &mut Ids,
        edits: &mut Edits,
    ) {
        let account = self
            .by_service
            .entry(service.clone())
            .or_insert_with(|| Account {
                id: ids.take(),
                counters: Default::default(),
            });
        if std::mem::replace(&mut account.counters[counter as usize], true) {
            return;
        }
        let inherited = self.inherited.get_mut(&**service);
        let (packets, bytes) = inherited
            .and_then(|it| it[counter as usize].take())
            .unwrap_or_default();
        // Both parts are DNS labels, so the comment fits in its 127 bytes.
        let comment = format!("{}/{}", service.namespace, service.name);
        (edits.add(counter.name())).counter(&register::key(account.id), &comment, packets, bytes);
    }

    pub fn delete_counter(
        &mut self,
        service: &ObjectId,
        counter: Counter,
        ids: &mut Ids,
        edits: &mut Edits,
    ) {
        let Some(account) = self.by_service.get_mut(service) else {
            return;
        };
        if std::mem::take(&mut account.counters[counter as usize]) {
            edits.delete(counter.name(), &register::key(account.id));
        }
        if !account.counters.contains(&true) {
            ids.give_back(account.id);
            self.by_service.remove(service);
        }
    }
}

pub(super) fn service_named(text: &str) -> Option<ObjectId> {
    let (namespace, name) = text.split_once('/')?;
    Some(ObjectId::new(namespace, name))
}

/// The accounts in one counter's set, each with its Service and its packets and bytes.
pub fn read_counter(set: &SetDump) -> impl Iterator<Item = (Id, ObjectId, (u64, u64))> {
    set.elements().filter_map(|it| {
        Some((
            register::parse(it.key())?,
            service_named(&it.comment()?)?,
            it.counted()?,
        ))
    })
}
