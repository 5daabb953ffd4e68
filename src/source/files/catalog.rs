//! What each file defines, and which changes follow when that is replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::content::Content;
use super::fault::place;
use crate::model::{Change, Kind, ObjectId, Parsed, Problem, Reason};

type Key = (Kind, ObjectId);

struct Definition {
    file: Rc<Path>,
    line: usize,
    parsed: Parsed,
}

#[derive(Default)]
pub struct Catalog {
    keys: HashMap<Rc<Path>, Vec<Key>>,
    /// A definition that loses is kept, to take over when the winner goes.
    definitions: HashMap<Key, SmallVec<[Definition; 1]>>,
    /// What each object that was touched since the last `take_changes` was until then.
    before: BTreeMap<Key, Option<Parsed>>,
}

impl Catalog {
    pub fn defines_anything(&self, file: &Path) -> bool {
        self.keys.contains_key(file)
    }

    /// What is in force of one file.
    pub fn content(&self, file: &Path) -> Content {
        let keys = BTreeSet::from_iter(self.keys.get(file).into_iter().flatten());
        let definitions = keys.into_iter().filter_map(|key| self.definitions.get(key));
        definitions
            .flatten()
            .filter(|definition| *definition.file == *file)
            .map(|definition| (definition.line, definition.parsed.clone()))
            .collect()
    }

    /// Every object of one kind, in order of name.
    pub fn objects(&self, kind: Kind) -> Vec<Parsed> {
        let keys = BTreeSet::from_iter(self.definitions.keys().filter(|key| key.0 == kind));
        keys.into_iter()
            .filter_map(|key| self.winner(key))
            .collect()
    }

    pub fn replace(&mut self, file: &Path, content: Content) {
        for key in self.keys.remove(file).unwrap_or_default() {
            self.touch(&key);
            if let Some(definitions) = self.definitions.get_mut(&key) {
                definitions.retain(|definition| *definition.file != *file);
                if definitions.is_empty() {
                    self.definitions.remove(&key);
                }
            }
        }
        let file = Rc::<Path>::from(file);
        let mut keys = Vec::with_capacity(content.len());
        for (line, parsed) in content {
            let key = (parsed.kind, parsed.id.clone());
            self.touch(&key);
            keys.push(key.clone());
            let file = file.clone();
            let definition = Definition { file, line, parsed };
            self.definitions.entry(key).or_default().push(definition);
        }
        if !keys.is_empty() {
            self.keys.insert(file, keys);
        }
    }

    /// An object that only moved between files is no change.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let before = std::mem::take(&mut self.before).into_iter();
        before
            .filter_map(|(key, before)| match self.winner(&key) {
                now if now == before => None,
                Some(parsed) => Some(Change::Apply(parsed)),
                None => Some(Change::Delete(key.0, key.1)),
            })
            .collect()
    }

    fn touch(&mut self, key: &Key) {
        if !self.before.contains_key(key) {
            self.before.insert(key.clone(), self.winner(key));
        }
    }

    /// The first by path and line, whatever the order of the edits.
    fn winner(&self, key: &Key) -> Option<Parsed> {
        let mut ranked: Vec<_> = self.definitions.get(key)?.iter().collect();
        ranked.sort_by_key(|definition| (&*definition.file, definition.line));
        let mut parsed = ranked.first()?.parsed.clone();
        if let [first, second, ..] = ranked[..] {
            let message = format!(
                "is defined at {}, which is used, and again at {}",
                place(&first.file, Some(first.line)),
                place(&second.file, Some(second.line)),
            );
            let problem = Problem::new(Reason::DuplicateObject, "metadata.name", message);
            parsed
                .problems
                .push(problem.with_fix("remove or rename one"));
        }
        Some(parsed)
    }
}
