//! Reads manifests as teams keep them: among kustomize patches, Helm templates and other files.

mod allocation;
mod exclude;
mod helm;
mod kustomize;
mod patch;

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Context;
use foldhash::HashSet;

pub use self::allocation::Allocator;
pub use self::exclude::Exclusions;
use self::helm::Sources;
use self::kustomize::Kustomizations;
pub use self::patch::Patch;
use super::output::{abridged, counted};
use crate::source::files::{self, Document, Fault, Tree, documents, parse_yaml, place};

const STDIN: &str = "<stdin>";

/// The file that something was found in.
pub struct Origin {
    pub file: Rc<str>,
    /// The kustomization that lists the file as a resource.
    kustomization: Option<Rc<Path>>,
    sources: Sources,
}

impl Origin {
    pub fn is_stdin(&self) -> bool {
        &*self.file == STDIN
    }

    /// The Helm template that a line was rendered from.
    pub fn template(&self, line: usize) -> Option<Rc<str>> {
        self.sources.of_line(line)
    }

    /// Two kustomizations may each define an object of one name. They are alternatives, such as
    /// staging and production, or they get different namespaces or prefixes when they are built.
    pub fn is_built_apart_from(&self, other: &Self) -> bool {
        (self
            .kustomization
            .as_ref()
            .zip(other.kustomization.as_ref()))
        .is_some_and(|(a, b)| a != b)
    }
}

pub enum Found {
    Object(Document),
    Patch(Patch),
    Fault(Fault),
}

impl From<Result<Document, Fault>> for Found {
    fn from(document: Result<Document, Fault>) -> Self {
        document.map_or_else(Self::Fault, Self::Object)
    }
}

/// Yields what `paths` hold, where `-` is standard input. Returns the files that it skipped for
/// being unrendered templates.
pub fn read(
    paths: &[PathBuf],
    exclusions: &Exclusions,
    mut each: impl FnMut(&Rc<Origin>, Found),
) -> anyhow::Result<Vec<Rc<str>>> {
    if paths.iter().any(|path| path == Path::new("-")) {
        let bytes = files::read_stream(io::stdin().lock());
        read_stdin(&bytes.context("cannot read standard input")?, &mut each);
    }
    let listed = list_files(paths, exclusions)?;
    let kustomizations = Kustomizations::around(listed.iter().map(|file| &*file.resolved));
    let mut templates = Vec::new();
    for File { path, resolved } in &listed {
        let bytes =
            files::read_file(path).with_context(|| format!("cannot read {}", place(path, None)))?;
        let text = decode(&bytes);
        let origin = Rc::new(Origin {
            file: path.to_string_lossy().into(),
            kustomization: kustomizations.listing(resolved),
            sources: Sources::new(&text),
        });
        let mut each = |found| each(&origin, found);
        if helm::is_template(resolved, &text) {
            templates.push(origin.file.clone());
        } else if let Some(target) = kustomizations.patch_target(resolved) {
            patch::read(&text, 0, target, &mut each);
        } else {
            documents(&bytes, |document| each(document.into()));
            if kustomize::is_kustomization(resolved) {
                kustomize::read_inline_patches(&text, &mut each);
            }
        }
    }
    Ok(templates)
}

/// One sentence for all the templates that [`read`] skipped.
pub fn note_on_templates(templates: &[Rc<str>]) -> Option<String> {
    let names = templates.iter().map(|file| place(Path::new(&**file), None));
    (!templates.is_empty()).then(|| {
        format!(
            "skipped {} ({}); pipe `helm template` to standard input to cover a chart",
            counted(templates.len(), "unrendered template"),
            abridged(names, templates.len()),
        )
    })
}

fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// A pipe does not show that the command before it failed, but such a command prints no object.
fn read_stdin(bytes: &[u8], each: &mut impl FnMut(&Rc<Origin>, Found)) {
    let text = decode(bytes);
    let origin = Rc::new(Origin {
        file: STDIN.into(),
        kustomization: None,
        sources: Sources::new(&text),
    });
    let mut is_empty = true;
    documents(bytes, |document| {
        is_empty = false;
        each(&origin, document.into());
    });
    if is_empty && !holds_object_of_any_kind(&text) {
        let fault = Fault {
            line: None,
            message: "holds no objects; see whether the command that wrote it failed".into(),
        };
        each(&origin, Found::Fault(fault));
    }
}

fn holds_object_of_any_kind(text: &str) -> bool {
    fn holds(tree: &Tree) -> bool {
        match tree.get("items") {
            Some(items) => items.items().iter().any(|it| it.get("metadata").is_some()),
            None => tree.get("kind").is_some() || tree.items().iter().any(holds),
        }
    }
    let mut found = false;
    parse_yaml(text, 0, &mut |piece| {
        found |= piece.is_ok_and(|piece| holds(&piece.tree));
    });
    found
}

struct File {
    /// As the user would write it.
    path: PathBuf,
    /// With links followed, to compare with the paths in kustomizations.
    resolved: PathBuf,
}

fn list_files(paths: &[PathBuf], exclusions: &Exclusions) -> anyhow::Result<Vec<File>> {
    let mut listed = Vec::new();
    let mut seen = HashSet::default();
    let roots = paths.iter().filter(|&path| path != Path::new("-"));
    for root in roots.filter(|root| !exclusions.cover_argument(root)) {
        for path in files::manifests_except(root, |path| path != root && exclusions.cover(path)) {
            let path = path.context("cannot read")?;
            let resolved = path.canonicalize().unwrap_or_else(|_| path.clone());
            // Paths that overlap must not make an object its own duplicate.
            if seen.insert(resolved.clone()) {
                listed.push(File { path, resolved });
            }
        }
    }
    Ok(listed)
}
