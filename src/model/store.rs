//! The objects, as last read.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use compact_str::CompactString;
use foldhash::HashMap;

use super::{
    Kind, Labels, Object, ObjectId, Parsed, Problem, Reason, Service, Severity, SourceRangeList,
    SourceRangePolicy,
};

#[derive(Debug)]
pub struct Stored {
    pub uid: Option<CompactString>,
    pub object: Option<Object>,
    pub problems: Box<[Problem]>,
    /// It has been read since the latest list began.
    listed: bool,
}

impl Stored {
    /// It is left out through a fault, and not because it is somebody else's to serve.
    fn is_skipped(&self) -> bool {
        let fatal = |it: &Problem| {
            it.reason == Reason::NoClusterIp || it.reason.severity() == Severity::Error
        };
        self.object.is_none() && self.problems.iter().any(fatal)
    }
}

/// An object that now differs, and what it was before.
pub struct Replaced {
    pub id: Arc<ObjectId>,
    pub old: Option<Object>,
}

/// A store for each kind.
#[derive(Debug, Default)]
pub struct Objects([Store; Kind::COUNT]);

impl Index<Kind> for Objects {
    type Output = Store;

    fn index(&self, kind: Kind) -> &Store {
        &self.0[kind as usize]
    }
}

impl IndexMut<Kind> for Objects {
    fn index_mut(&mut self, kind: Kind) -> &mut Store {
        &mut self.0[kind as usize]
    }
}

impl Objects {
    pub fn service(&self, id: &ObjectId) -> Option<&Service> {
        self[Kind::Service].object(id)?.as_service()
    }

    pub fn list(&self, id: &ObjectId) -> Option<&Arc<SourceRangeList>> {
        self[Kind::SourceRangeList].object(id)?.as_list()
    }

    pub fn policy(&self, name: &str) -> Option<&Arc<SourceRangePolicy>> {
        match self[Kind::SourceRangePolicy].object(&ObjectId::new("", name))? {
            Object::Policy(policy) => Some(policy),
            _ => None,
        }
    }

    pub fn namespace_labels(&self, name: &str) -> Option<&Labels> {
        match self[Kind::Namespace].object(&ObjectId::new("", name))? {
            Object::Namespace(labels) => Some(labels),
            _ => None,
        }
    }

    /// How many objects are left out through a fault.
    pub fn skipped(&self) -> usize {
        self.0.iter().map(|store| store.skipped).sum()
    }
}

/// The objects of one kind.
#[derive(Debug, Default)]
pub struct Store {
    objects: HashMap<Arc<ObjectId>, Stored>,
    skipped: usize,
    /// Whether the kind has ever been listed. `None` until that has been tried.
    was_read: Option<bool>,
}

impl Store {
    pub fn get(&self, id: &ObjectId) -> Option<&Stored> {
        self.objects.get(id)
    }

    pub fn object(&self, id: &ObjectId) -> Option<&Object> {
        self.get(id)?.object.as_ref()
    }

    /// The copy of an id that every index shares.
    pub fn shared_id(&self, id: &ObjectId) -> Option<Arc<ObjectId>> {
        self.objects.get_key_value(id).map(|(id, _)| id.clone())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<ObjectId>, &Stored)> {
        self.objects.iter()
    }

    /// The kind could not be listed, and never has been since the start.
    pub fn is_unreadable(&self) -> bool {
        self.was_read == Some(false)
    }

    pub fn note_reading(&mut self, succeeded: bool) {
        self.was_read = self.was_read.max(Some(succeeded));
    }

    /// `None` if it reads as it did.
    pub fn put(&mut self, parsed: Parsed) -> Option<Replaced> {
        let Parsed {
            kind,
            id,
            uid,
            mut object,
            mut problems,
        } = parsed;
        // To drop a list or a policy for a faulty edit would lift it from every Service at once.
        if kind.is_custom() && object.is_none() {
            object = self.object(&id).cloned();
            let message = "this version cannot be used, so the one before it stays in force";
            problems.extend(
                object
                    .as_ref()
                    .map(|_| Problem::new(Reason::Undecodable, "", message)),
            );
        }
        let new = Stored {
            uid,
            object,
            problems: problems.into(),
            listed: true,
        };
        if let Some(old) = self.objects.get_mut(&id)
            && (&old.uid, &old.object, &old.problems) == (&new.uid, &new.object, &new.problems)
        {
            old.listed = true;
            return None;
        }
        let replaced = self.remove(&id).unwrap_or_else(|| Replaced {
            id: Arc::new(id),
            old: None,
        });
        self.skipped += usize::from(new.is_skipped());
        self.objects.insert(replaced.id.clone(), new);
        Some(replaced)
    }

    pub fn remove(&mut self, id: &ObjectId) -> Option<Replaced> {
        let (id, old) = self.objects.remove_entry(id)?;
        self.skipped -= usize::from(old.is_skipped());
        Some(Replaced {
            id,
            old: old.object,
        })
    }

    pub fn begin_list(&mut self) {
        self.objects
            .values_mut()
            .for_each(|stored| stored.listed = false);
    }

    pub fn unlisted(&self) -> Vec<Arc<ObjectId>> {
        let unlisted = self.iter().filter(|(_, stored)| !stored.listed);
        let mut ids = Vec::from_iter(unlisted.map(|(id, _)| id.clone()));
        ids.sort_unstable();
        ids
    }
}
