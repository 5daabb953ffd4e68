//! Edits on a real file system, as the sync loop would hear of them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::*;
use crate::model::{Object, Reason};

fn service(name: &str, port: u16) -> String {
    format!(
        "---\nkind: Service\nmetadata: {{name: {name}}}\n\
         spec: {{clusterIP: 10.96.0.1, ports: [{{port: {port}}}]}}\n"
    )
}

fn describe(change: &Change) -> String {
    match change {
        Change::Apply(parsed) => {
            let Some(Object::Service(service)) = &parsed.object else {
                panic!("{parsed:?}");
            };
            let twice = parsed
                .problems
                .iter()
                .any(|p| p.reason == Reason::DuplicateObject);
            let note = if twice { " twice" } else { "" };
            format!("{}:{}{note}", parsed.id.name, service.ports[0].port)
        }
        Change::Delete(_, id) => format!("-{}", id.name),
        other => format!("{other:?}"),
    }
}

fn follow(root: PathBuf, state_dir: Option<&Path>) -> Follower {
    let watch = Watch::new(&root).unwrap();
    let versions = Versions::new("here".into(), state_dir.map(StateDir::new));
    Follower::new(Reader::new(root, "here").unwrap(), watch, versions)
}

/// Drives the follower by hand, so that what it does between two edits is certain.
struct Folder {
    folder: tempfile::TempDir,
    follower: Follower,
}

impl Folder {
    /// Follows `root`, a path inside a folder that `prepare` fills.
    fn new(root: &str, prepare: impl FnOnce(&Path)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        prepare(folder.path());
        let follower = follow(folder.path().join(root), None);
        Self { folder, follower }
    }

    fn with_service_a() -> Self {
        let mut folder = Self::new("", |path| {
            fs::write(path.join("a.yaml"), service("a", 1)).unwrap()
        });
        folder.expect(&["a:1"]);
        folder
    }

    /// Starts again with the state directory `.state`, and returns the first changes.
    fn restart(&mut self) -> Vec<String> {
        self.follower = follow(self.path(""), Some(&self.path(".state")));
        let mut changes = Vec::from_iter(self.follower.step().iter().map(describe));
        changes.extend(self.until(|follower, _| follower.has_seen_all()));
        changes.sort();
        changes
    }

    fn copies(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(".state/last-good")).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    fn lacks_good_version(&self) -> bool {
        self.follower.versions().lacks_a_good_version()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn until(&mut self, done: impl Fn(&Follower, &[String]) -> bool) -> Vec<String> {
        let deadline = Instant::now() + Duration::from_secs(60);
        let mut changes = Vec::new();
        while !done(&self.follower, &changes) {
            assert!(Instant::now() < deadline, "only {changes:?}");
            changes.extend(self.follower.step().iter().map(describe));
        }
        changes
    }

    #[track_caller]
    fn expect(&mut self, expected: &[&str]) {
        assert_eq!(
            self.until(|_, changes| changes.len() >= expected.len()),
            expected
        );
    }

    #[track_caller]
    fn expect_unreadable(&mut self, count: usize) {
        let changes = self.until(|follower, _| follower.versions().unreadable() == count);
        assert_eq!(changes, [""; 0]);
    }
}

#[test]
fn only_what_an_edit_changed_is_sent() {
    let mut folder = Folder::with_service_a();
    folder.write("a.yaml", &(service("b", 2) + &service("a", 1)));
    folder.expect(&["b:2"]);
    folder.write("a.tmp", &service("a", 3));
    folder.rename("a.tmp", "a.yaml");
    folder.expect(&["a:3", "-b"]);
    folder.rename("a.yaml", "z.yml");
    for dropping in ["z.yml~", ".z.yml.swp", "#z.yml#", ".hidden.yaml"] {
        folder.write(dropping, &service("a", 9));
    }
    symlink("user@host", folder.path(".#z.yml")).unwrap();
    fs::create_dir(folder.path("below")).unwrap();
    folder.write("below/c.json", &service("c", 4));
    folder.expect(&["c:4"]);
    assert_eq!(folder.follower.versions().unreadable(), 0);
    fs::remove_file(folder.path("z.yml")).unwrap();
    folder.expect(&["-a"]);
    fs::remove_dir_all(folder.path("below")).unwrap();
    folder.expect(&["-c"]);
}

#[test]
fn a_file_is_not_read_while_its_writer_holds_it() {
    let mut folder = Folder::with_service_a();
    let mut file = File::create(folder.path("a.yaml")).unwrap();
    file.write_all(service("b", 2).as_bytes()).unwrap();
    // This edit is later and waits as long, so the half would have come before it.
    folder.write("c.yaml", &service("c", 3));
    folder.expect(&["c:3"]);
    file.write_all(service("a", 1).as_bytes()).unwrap();
    drop(file);
    folder.expect(&["b:2"]);
}

/// inotify reports a new modification time as a write. No close follows if it is set by path.
#[test]
fn an_edit_is_read_however_the_files_time_is_then_set() {
    let mut folder = Folder::with_service_a();
    let edits = [
        "cp new a.yaml && touch -m a.yaml",
        "cp new a.yaml && touch -c -m a.yaml",
        "cp new a.yaml && cat a.yaml && touch -c -m -d yesterday a.yaml",
        "cp new a.yaml && touch -c -m -d tomorrow a.yaml",
        "mv new a.yaml && touch -c -m a.yaml",
    ];
    for (port, edit) in (2..).zip(edits) {
        folder.write("new", &service("a", port));
        let mut shell = std::process::Command::new("sh");
        let shell = shell.args(["-c", edit]).current_dir(folder.path(""));
        assert!(shell.output().unwrap().status.success(), "{edit}");
        folder.expect(&[&format!("a:{port}")]);
    }
}

#[test]
fn a_reader_does_not_end_the_wait_for_a_writer() {
    let mut folder = Folder::with_service_a();
    let mut file = File::create(folder.path("a.yaml")).unwrap();
    file.write_all(b"# first\n").unwrap();
    fs::read(folder.path("a.yaml")).unwrap();
    file.write_all(service("b", 2).as_bytes()).unwrap();
    folder.write("c.yaml", &service("c", 3));
    folder.expect(&["c:3"]);
    drop(file);
    folder.expect(&["-a", "b:2"]);
}

#[test]
fn an_editor_that_moves_the_file_aside_removes_nothing() {
    let mut folder = Folder::with_service_a();
    folder.rename("a.yaml", "a.yaml~");
    assert_eq!(folder.follower.step(), []);
    folder.write("a.yaml", &service("a", 2));
    folder.expect(&["a:2"]);
}

#[test]
fn a_broken_or_emptied_file_keeps_its_last_good_content() {
    let mut folder = Folder::with_service_a();
    for broken in ["kind: [", ""] {
        folder.write("a.yaml", broken);
        folder.expect_unreadable(1);
        folder.write("a.yaml", &service("a", 1));
        folder.expect_unreadable(0);
    }
    folder.write("a.yaml", "# retired\n");
    folder.expect(&["-a"]);
}

#[test]
fn the_first_file_by_name_wins_an_object_that_two_define() {
    let mut folder = Folder::with_service_a();
    folder.write("b.yaml", &service("a", 2));
    folder.expect(&["a:1 twice"]);
    fs::remove_file(folder.path("a.yaml")).unwrap();
    folder.expect(&["a:2"]);
    folder.write("a.yaml", &service("a", 1));
    folder.expect(&["a:1 twice"]);
}

#[test]
fn a_config_maps_swap_of_links_is_followed() {
    let publish = |path: &Path, port: u16| {
        let version = format!("..{port}");
        fs::create_dir(path.join(&version)).unwrap();
        fs::write(path.join(&version).join("a.yaml"), service("a", port)).unwrap();
        symlink(version, path.join("..data_tmp")).unwrap();
        fs::rename(path.join("..data_tmp"), path.join("..data")).unwrap();
    };
    for root in ["", "a.yaml"] {
        let mut folder = Folder::new(root, |path| {
            publish(path, 1);
            symlink("..data/a.yaml", path.join("a.yaml")).unwrap();
        });
        folder.expect(&["a:1"]);
        publish(folder.folder.path(), 2);
        fs::remove_dir_all(folder.path("..1")).unwrap();
        folder.expect(&["a:2"]);
        folder.write("..2/a.yaml", &service("a", 3));
        folder.expect(&["a:3"]);
    }
}

#[test]
fn losing_the_whole_path_removes_nothing() {
    let mut folder = Folder::new("only", |path| {
        fs::write(path.join("only"), service("a", 1)).unwrap()
    });
    folder.expect(&["a:1"]);
    folder.write("neighbour.yaml", &service("b", 2));
    fs::remove_file(folder.path("only")).unwrap();
    folder.expect_unreadable(1);
    folder.write("only", &service("a", 3));
    folder.expect(&["a:3"]);
}

#[test]
fn any_history_of_edits_ends_as_a_fresh_start_would() {
    let mut random = fastrand::Rng::with_seed(3);
    let (mut catalog, mut heard) = (Catalog::default(), std::collections::BTreeMap::new());
    let mut files = [const { String::new() }; 4];
    let put = |catalog: &mut Catalog, index: usize, text: &str| {
        catalog.replace(
            Path::new(&index.to_string()),
            content(text.as_bytes(), "").unwrap(),
        );
    };
    for _ in 0..300 {
        let index = random.usize(..files.len());
        files[index] = (0..random.u8(..3))
            .map(|_| service(["a", "b", "c"][random.usize(..3)], random.u16(1..3)))
            .collect();
        put(&mut catalog, index, &files[index]);
        for change in catalog.take_changes() {
            match &change {
                Change::Apply(parsed) => assert_ne!(
                    heard.insert(parsed.id.clone(), change.clone()),
                    Some(change)
                ),
                Change::Delete(_, id) => assert!(heard.remove(id).is_some()),
                other => panic!("{other:?}"),
            }
        }
        let mut fresh = Catalog::default();
        for (index, text) in files.iter().enumerate() {
            put(&mut fresh, index, text);
        }
        assert!(heard.values().eq(&fresh.take_changes()));
    }
}

#[test]
fn the_last_good_version_outlives_a_restart_whatever_the_files_name() {
    let long = format!("{}.yaml", "n".repeat(250));
    let names = [&b"a b%20\n.yaml"[..], b"caf\xe9.yml", long.as_bytes()];
    for name in names.map(OsStr::from_bytes) {
        let mut folder = Folder::new("", |_| {});
        let path = folder.path("").join(name);
        fs::write(&path, service("a", 1)).unwrap();
        assert_eq!(folder.restart(), ["a:1"]);
        fs::write(&path, service("a", 2)).unwrap();
        folder.expect(&["a:2"]);
        for broken in ["kind: [", ""] {
            fs::write(&path, broken).unwrap();
            assert_eq!(folder.restart(), ["a:2"]);
            assert_eq!(folder.follower.versions().unreadable(), 1);
            assert!(!folder.lacks_good_version());
        }
    }
}

#[test]
fn a_deleted_files_copy_goes_too_even_if_the_daemon_was_down() {
    let mut folder = Folder::with_service_a();
    folder.write("b.yaml", &service("b", 2));
    assert_eq!(folder.restart(), ["a:1", "b:2"]);
    assert_eq!(folder.copies().len(), 2);
    fs::remove_file(folder.path("a.yaml")).unwrap();
    folder.expect(&["-a"]);
    assert_eq!(folder.copies().len(), 1);
    fs::remove_file(folder.path("b.yaml")).unwrap();
    assert_eq!(folder.restart(), [""; 0]);
    assert_eq!(folder.copies().len(), 0);
}

#[test]
fn a_corrupt_copy_is_never_taken_for_a_good_version() {
    let corruptions: [fn(Vec<u8>) -> Vec<u8>; 3] = [
        |_| Vec::new(),
        |_| vec![0xff; 100_000],
        |copy| [copy, service("b", 2).into_bytes()].concat(),
    ];
    for corrupt in corruptions {
        let mut folder = Folder::with_service_a();
        assert_eq!(folder.restart(), ["a:1"]);
        let copy = &folder.copies()[0];
        let corrupted = corrupt(fs::read(copy).unwrap());
        fs::write(copy, &corrupted).unwrap();
        assert_eq!(folder.restart(), ["a:1"]);
        assert_ne!(fs::read(copy).unwrap(), corrupted);

        fs::write(copy, &corrupted).unwrap();
        folder.write("a.yaml", "kind: [");
        assert_eq!(folder.restart(), [""; 0]);
        assert!(folder.lacks_good_version());
    }
}

#[test]
fn an_unusable_state_directory_stops_nothing_and_is_filled_once_mended() {
    let mut folder = Folder::with_service_a();
    folder.write(".state", "a file, where a folder should be");
    assert_eq!(folder.restart(), ["a:1"]);
    fs::remove_file(folder.path(".state")).unwrap();
    let copies = folder.path(".state/last-good");
    folder.until(|_, _| copies.exists());
    folder.write("a.yaml", "kind: [");
    assert_eq!(folder.restart(), ["a:1"]);
}

#[test]
fn an_empty_file_passes_at_start_only_if_it_is_known_to_have_been_empty() {
    let mut folder = Folder::new("", |path| fs::write(path.join("a.yaml"), "").unwrap());
    folder.restart();
    assert!(folder.lacks_good_version());
    fs::remove_file(folder.path("a.yaml")).unwrap();
    folder.expect_unreadable(0);

    folder.write("b.yaml", "");
    folder.write("c.yaml", &service("c", 3));
    folder.expect(&["c:3"]);
    assert_eq!(folder.restart(), ["c:3"]);
    assert_eq!(folder.follower.versions().unreadable(), 0);
}

#[test]
fn a_file_that_was_never_good_serves_its_sound_documents_and_loses_none() {
    let mut folder = Folder::with_service_a();
    folder.write(
        "b.yaml",
        &(service("b", 1) + &service("c", 1) + "---\nkind: ["),
    );
    folder.expect(&["b:1", "c:1"]);
    assert!(folder.lacks_good_version());
    folder.write("b.yaml", &(service("b", 2) + &service("c", 2) + "]"));
    folder.expect(&["b:2"]);
    folder.write("b.yaml", &service("b", 2));
    folder.expect(&["-c"]);
    assert!(!folder.lacks_good_version());
}
