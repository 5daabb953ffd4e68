//! Which version of each file is in force: the newest, or else the last good one.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use super::catalog::Catalog;
use super::content::{Broken, Content, content};
use super::fault::{Fault, place};
use super::state_dir::StateDir;
use crate::model::{Change, Kind, Parsed};

struct BrokenFile {
    fault: Fault,
    hides_an_object: bool,
    /// A version that defines nothing does not count.
    has_good_version: bool,
}

pub struct Versions {
    node_name: String,
    catalog: Catalog,
    broken: BTreeMap<PathBuf, BrokenFile>,
    state_dir: Option<StateDir>,
}

impl Versions {
    pub fn new(node_name: String, state_dir: Option<StateDir>) -> Self {
        Self {
            node_name,
            catalog: Catalog::default(),
            broken: BTreeMap::new(),
            state_dir,
        }
    }

    pub fn has_state_dir(&self) -> bool {
        self.state_dir.is_some()
    }

    /// The files that the state directory has a copy of.
    pub fn saved_files(&self) -> Vec<PathBuf> {
        self.state_dir.iter().flat_map(StateDir::files).collect()
    }

    pub fn unreadable(&self) -> usize {
        self.broken.len()
    }

    /// Some file is broken, and nothing says what it restricted.
    pub fn lacks_a_good_version(&self) -> bool {
        self.broken.values().any(|file| !file.has_good_version)
    }

    /// Some file is broken, and nothing says which Services it had.
    pub fn may_lack_services(&self) -> bool {
        let mut files = self.broken.values();
        files.any(|file| file.hides_an_object && !file.has_good_version)
    }

    pub fn objects(&self, kind: Kind) -> Vec<Parsed> {
        self.catalog.objects(kind)
    }

    /// Saves the new versions first, so that a crash cannot lose one that is in force.
    pub fn take_changes(&mut self) -> Vec<Change> {
        if let Some(state_dir) = &mut self.state_dir {
            state_dir.flush();
        }
        self.catalog.take_changes()
    }

    pub fn remove(&mut self, path: &Path) {
        self.catalog.replace(path, Content::new());
        self.broken.remove(path);
        if let Some(state_dir) = &mut self.state_dir {
            state_dir.remove(path);
        }
    }

    pub fn accept_good(&mut self, path: &Path, content: Content, text: Option<Vec<u8>>) {
        self.catalog.replace(path, content);
        if self.broken.remove(path).is_some() {
            tracing::info!(?path, "the manifest can be read again");
        }
        if let (Some(state_dir), Some(text)) = (&mut self.state_dir, text) {
            state_dir.save(path, text);
        }
    }

    /// An empty file is what `generator > file` leaves when the generator fails.
    pub fn accept_emptied(&mut self, path: &Path) {
        if self.catalog.defines_anything(path) || self.broken.contains_key(path) {
            self.accept_broken(path, emptied());
        } else {
            self.accept_good(path, Content::new(), Some(Vec::new()));
        }
    }

    /// Only the last run can tell that the file held nothing before.
    pub fn accept_empty_at_start(&mut self, path: &Path) {
        let saved = self.state_dir.as_ref().map(|it| it.load(path));
        if !matches!(saved, Some(Ok(Some(text))) if text.is_empty()) {
            self.accept_broken(path, emptied());
        }
    }

    pub fn accept_broken(&mut self, path: &Path, broken: Broken) {
        let before = self.broken.remove(path);
        let has_good_version = match &before {
            Some(before) => before.has_good_version,
            None => self.catalog.defines_anything(path) || self.restore(path),
        };
        if before.is_none_or(|before| before.fault != broken.fault) {
            let outcome = if has_good_version {
                "so its last good version stays in force"
            } else {
                "and have no good version of it, so what it restricts may be open"
            };
            let fault = broken.fault.in_file(path);
            tracing::error!("cannot read a manifest, {outcome}: {fault}");
        }
        if !has_good_version {
            self.salvage(path, broken.sound, broken.damaged);
        }
        let file = BrokenFile {
            fault: broken.fault,
            hides_an_object: broken.hides_an_object,
            has_good_version,
        };
        self.broken.insert(path.to_owned(), file);
    }

    /// Puts the saved version in force. False if there is none that defines anything.
    fn restore(&mut self, path: &Path) -> bool {
        match self.saved_content(path) {
            Ok(content) => self.catalog.replace(path, content),
            Err(error) => {
                let path = place(path, None);
                tracing::error!("cannot use the saved copy of {path}: {error}");
            }
        }
        self.catalog.defines_anything(path)
    }

    fn saved_content(&self, path: &Path) -> io::Result<Content> {
        let Some(state_dir) = &self.state_dir else {
            return Ok(Content::new());
        };
        let text = state_dir.load(path)?.unwrap_or_default();
        content(&text, &self.node_name).map_err(|broken| io::Error::other(broken.fault.message))
    }

    /// Of each object it takes the sound version, or else the one in force, or else the damaged
    /// one. Nothing goes, since a missing object may be the broken one.
    fn salvage(&mut self, path: &Path, sound: Content, damaged: Content) {
        let key = |(_, parsed): &(usize, Parsed)| (parsed.kind, parsed.id.clone());
        let mut taken = BTreeSet::from_iter(sound.iter().map(key));
        let mut content = sound;
        for object in self.catalog.content(path).into_iter().chain(damaged) {
            if taken.insert(key(&object)) {
                content.push(object);
            }
        }
        self.catalog.replace(path, content);
    }
}

fn emptied() -> Broken {
    let message = "is empty; to remove its objects, delete it or leave a comment in it";
    Broken::whole_file(io::Error::other(message).into())
}
