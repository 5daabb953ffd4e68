//! Turns a kustomize patch into the fragment of an object that it sets.

use compact_str::CompactString;

use super::Found;
use crate::model::Kind;
use crate::source::files::{Cursor, Document, Scalar, Tree, Value, parse_yaml};

/// The deepest field of our kinds is well within this many steps of the root.
const LONGEST_POINTER: usize = 16;

/// Some of an object's fields. What it leaves out may be in its base.
pub struct Patch {
    /// It has a stand-in name and a `spec`, so that it can be decoded.
    pub document: Document,
    /// `None` if it applies to objects of any name.
    pub name: Option<CompactString>,
}

impl Patch {
    /// Whether the patch sets the field that a problem names.
    pub fn sets(&self, field: &str) -> bool {
        let root = Cursor::root(&self.document.tree);
        // An entry of an annotation is only a part of a string.
        let annotation = field.rsplit_once("][").map(|(key, _)| format!("{key}]"));
        let mut paths = annotation.as_deref().into_iter().chain([field]);
        paths.any(|path| root.follow(path).tree.is_some())
    }
}

/// The `target` beside a patch in a kustomization. It overrides the patch's own kind and name.
pub struct Target(Option<Tree>);

impl Target {
    pub(super) fn of(entry: &Tree) -> Self {
        Self(entry.get("target").cloned())
    }

    fn field(&self, name: &str) -> Option<&str> {
        self.0.as_ref()?.get(name)?.text()
    }
}

pub(super) fn read(text: &str, lines_before: usize, target: &Target, each: &mut impl FnMut(Found)) {
    parse_yaml(text, lines_before, &mut |piece| match piece {
        Err(fault) => each(Found::Fault(fault)),
        Ok(piece) => {
            let fragments = match &piece.tree.value {
                Value::List(operations) => operations.iter().filter_map(set_by).collect(),
                _ => Vec::from_iter(merged_from(&piece.tree)),
            };
            let patches = fragments.iter().filter_map(|it| complete(it, target));
            let patches: Vec<_> = patches.map(Found::Patch).collect();
            if !patches.is_empty() {
                (piece.repeated.into_iter()).for_each(|(_, fault)| each(Found::Fault(fault)));
            }
            patches.into_iter().for_each(&mut *each);
        }
    });
}

/// What a strategic merge patch sets: itself, without its directives and what it deletes.
fn merged_from(tree: &Tree) -> Option<Tree> {
    if tree.get("$patch").and_then(Tree::text) == Some("delete") {
        return None;
    }
    let value = match &tree.value {
        Value::Scalar(..) => tree.value.clone(),
        // An item that goes leaves an empty one, so that the others keep their numbers.
        Value::List(items) => {
            let kept = |item: &Tree| merged_from(item).unwrap_or_else(|| map(item.line, []));
            Value::List(items.iter().map(kept).collect())
        }
        Value::Map(entries) => Value::Map(
            (entries.iter())
                .filter(|(key, value)| !key.starts_with('$') && !value.is_null())
                .filter_map(|(key, value)| Some((key.clone(), merged_from(value)?)))
                .collect(),
        ),
    };
    let line = tree.line;
    Some(Tree { line, value })
}

/// What one operation of a JSON patch sets. An item of a list becomes that list's only item.
fn set_by(operation: &Tree) -> Option<Tree> {
    let steps = operation.get("path")?.text()?.strip_prefix('/')?.split('/');
    let is_write = matches!(operation.get("op")?.text()?, "add" | "replace");
    if !is_write || steps.clone().count() > LONGEST_POINTER {
        return None;
    }
    let wrap = |inner: Tree, step: &str| {
        let line = inner.line;
        if step == "-" || step.parse::<usize>().is_ok() {
            let value = Value::List([inner].into());
            return Tree { line, value };
        }
        let key = step.replace("~1", "/").replace("~0", "~");
        map(line, [(key.into(), inner)])
    };
    Some(steps.rev().fold(operation.get("value")?.clone(), wrap))
}

/// `None` for a patch of a kind that we do not read.
fn complete(fragment: &Tree, target: &Target) -> Option<Patch> {
    let root = Cursor::root(fragment);
    let kind_name = target.field("kind").or(root.field("kind").text())?;
    let kind = Kind::ALL.into_iter().find(|it| it.name() == kind_name)?;
    let group_of = |version: &'_ str| version.rsplit_once('/').unwrap_or_default().0.to_owned();
    let group = match target.field("group") {
        Some(group) => Some(group.to_owned()),
        None => root.field("apiVersion").text().map(group_of),
    };
    if group.is_some_and(|group| group != group_of(kind.api_version())) {
        return None;
    }
    let name = match target.0 {
        Some(_) => target.field("name"),
        None => root.follow("metadata.name").text(),
    };
    let line = fragment.line;
    let empty = map(fragment.line, []);
    let value = Value::Scalar("patch".into(), Scalar::Text);
    let metadata = fragment.get("metadata").unwrap_or(&empty);
    let metadata = with(metadata, "name", Tree { line, value });
    let mut tree = with(fragment, "metadata", metadata);
    if kind == Kind::Service && tree.get("spec").is_none() {
        tree = with(&tree, "spec", empty);
    }
    Some(Patch {
        document: Document { kind, tree },
        name: name.map(CompactString::from),
    })
}

fn map(line: usize, entries: impl IntoIterator<Item = (CompactString, Tree)>) -> Tree {
    let value = Value::Map(entries.into_iter().collect());
    Tree { line, value }
}

fn with(tree: &Tree, key: &str, value: Tree) -> Tree {
    let others = tree.entries().iter().filter(|(name, _)| name != key);
    map(tree.line, others.cloned().chain([(key.into(), value)]))
}
