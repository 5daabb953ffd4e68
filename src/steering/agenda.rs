//! When each Service next needs a look.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use crate::model::ObjectId;

#[derive(Debug, Default)]
pub struct Agenda {
    by_time: BTreeSet<(Instant, Arc<ObjectId>)>,
    by_service: HashMap<Arc<ObjectId>, Instant>,
}

impl Agenda {
    pub fn set(&mut self, service: &Arc<ObjectId>, time: Option<Instant>) {
        if let Some(old) = self.by_service.remove(service) {
            self.by_time.remove(&(old, service.clone()));
        }
        if let Some(time) = time {
            self.by_service.insert(service.clone(), time);
            self.by_time.insert((time, service.clone()));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(time, _)| *time)
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<Arc<ObjectId>> {
        let due = self.by_time.iter().take_while(|(time, _)| *time <= now);
        let due = Vec::from_iter(due.map(|(_, service)| service.clone()));
        due.iter().for_each(|service| self.set(service, None));
        due
    }
}
