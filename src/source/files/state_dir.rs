//! Copies of the last good version of each manifest, which outlive the daemon and a reboot.
//!
//! A copy is named by a hash of its file's path, so no name is too long or too odd. Its first
//! line is `# CHECKSUM PATH`, and the file's own bytes follow.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use sha2::{Digest, Sha256};

use super::fault::place;
use super::manifest::read_stream;

const SUBFOLDER: &str = "last-good";
/// A copy is written under this name, and then renamed.
const UNFINISHED: &str = "unfinished";
const ESCAPED_IN_PATHS: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
/// Enough for the longest path with every byte escaped.
const LONGEST_HEADER: u64 = 16 << 10;
const RETRY_PERIOD: Duration = Duration::from_secs(5);

/// What is yet to be done to one file's copy.
struct Update {
    /// `None` removes the copy.
    text: Option<Vec<u8>>,
    due: Instant,
}

pub struct StateDir {
    folder: PathBuf,
    updates: BTreeMap<PathBuf, Update>,
    /// A failure has been logged, and some update has waited ever since.
    is_failing: bool,
}

impl StateDir {
    /// A folder that cannot be used is reported when it is read or written, and stops nothing.
    pub fn new(path: &Path) -> Self {
        Self {
            folder: path.join(SUBFOLDER),
            updates: BTreeMap::new(),
            is_failing: false,
        }
    }

    /// The files that have a copy. A copy that does not say whose it is gets removed.
    pub fn files(&self) -> Vec<PathBuf> {
        let entries = match fs::read_dir(&self.folder) {
            Ok(entries) => entries,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Vec::new(),
            Err(error) => {
                let folder = place(&self.folder, None);
                tracing::error!("cannot read the state directory {folder}: {error}");
                return Vec::new();
            }
        };
        let mut files = Vec::new();
        for entry in entries.flatten() {
            let name = entry.file_name();
            if !name.as_bytes().iter().all(u8::is_ascii_hexdigit) {
                continue;
            }
            match open_copy(&entry.path()) {
                Ok((header, _)) => files.push(header.file),
                Err(error) => {
                    let copy = place(&entry.path(), None);
                    tracing::error!("cannot use the saved copy {copy}: {error}");
                    if error.kind() == io::ErrorKind::InvalidData {
                        // If this fails too, the next start reports the copy again.
                        _ = fs::remove_file(entry.path());
                    }
                }
            }
        }
        files
    }

    /// The saved text of a file, if there is any.
    pub fn load(&self, file: &Path) -> io::Result<Option<Vec<u8>>> {
        if let Some(update) = self.updates.get(file) {
            return Ok(update.text.clone());
        }
        let (header, rest) = match open_copy(&self.copy_of(file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let text = read_stream(rest)?;
        if header.file != file || header.checksum != sha256(&text) {
            return Err(corrupt());
        }
        Ok(Some(text))
    }

    /// Takes effect at the next [`Self::flush`].
    pub fn save(&mut self, file: &Path, text: Vec<u8>) {
        // Most files are as they were at the last start, and a write waits for the disk.
        if !self
            .load(file)
            .is_ok_and(|saved| saved.as_ref() == Some(&text))
        {
            self.queue(file, Some(text));
        }
    }

    /// Takes effect at the next [`Self::flush`].
    pub fn remove(&mut self, file: &Path) {
        self.queue(file, None);
    }

    /// Returns once the updates are on the disk. Those that fail are tried again by a later call.
    pub fn flush(&mut self) {
        let now = Instant::now();
        let due = Vec::from_iter(self.updates.extract_if(.., |_, update| update.due <= now));
        if due.is_empty() {
            return;
        }
        let mut done = Vec::new();
        for (file, update) in due {
            match self.write(&file, update.text.as_deref()) {
                Ok(()) => done.push((file, update)),
                Err(error) => self.retry_later(file, update, &error),
            }
        }
        // A rename or a removal outlives a power cut only once its folder is synced.
        if let Err(error) = sync_folder(&self.folder) {
            for (file, update) in done {
                self.retry_later(file, update, &error);
            }
        }
        if self.is_failing && self.updates.is_empty() {
            self.is_failing = false;
            tracing::info!("the state directory can be written again");
        }
    }

    fn queue(&mut self, file: &Path, text: Option<Vec<u8>>) {
        let due = Instant::now();
        self.updates.insert(file.to_owned(), Update { text, due });
    }

    fn retry_later(&mut self, file: PathBuf, mut update: Update, error: &io::Error) {
        if !self.is_failing {
            self.is_failing = true;
            tracing::error!(
                "cannot write the state directory {}, so a restart would not find the last good \
                 version of {}: {error}",
                place(&self.folder, None),
                place(&file, None)
            );
        }
        update.due = Instant::now() + RETRY_PERIOD;
        self.updates.insert(file, update);
    }

    fn write(&self, file: &Path, text: Option<&[u8]>) -> io::Result<()> {
        self.make_folder()?;
        let Some(text) = text else {
            return remove_if_present(&self.copy_of(file));
        };
        let unfinished = self.folder.join(UNFINISHED);
        remove_if_present(&unfinished)?;
        // A manifest may hold Secrets beside the objects that we read.
        let mut copy = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&unfinished)?;
        let path = percent_encode(file.as_os_str().as_bytes(), ESCAPED_IN_PATHS);
        copy.write_all(format!("# {} {path}\n", sha256(text)).as_bytes())?;
        copy.write_all(text)?;
        copy.sync_all()?;
        fs::rename(unfinished, self.copy_of(file))
    }

    fn make_folder(&self) -> io::Result<()> {
        if self.folder.is_dir() {
            return Ok(());
        }
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.folder)?;
        sync_folder(&self.folder.join(".."))
    }

    fn copy_of(&self, file: &Path) -> PathBuf {
        self.folder.join(sha256(file.as_os_str().as_bytes()))
    }
}

struct Header {
    checksum: String,
    file: PathBuf,
}

/// A copy's first line, and a reader of the rest.
fn open_copy(copy: &Path) -> io::Result<(Header, impl Read + use<>)> {
    // Opening a pipe would wait for ever.
    if !fs::metadata(copy)?.is_file() {
        return Err(corrupt());
    }
    let mut reader = BufReader::new(File::open(copy)?);
    let mut line = String::new();
    reader.by_ref().take(LONGEST_HEADER).read_line(&mut line)?;
    let (checksum, path) = line
        .strip_prefix("# ")
        .and_then(|line| line.strip_suffix('\n'))
        .and_then(|line| line.split_once(' '))
        .ok_or_else(corrupt)?;
    let header = Header {
        checksum: checksum.to_owned(),
        file: OsString::from_vec(percent_decode_str(path).collect()).into(),
    };
    Ok((header, reader))
}

fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it is corrupt")
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}
