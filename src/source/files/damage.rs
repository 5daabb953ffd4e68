//! Slips in a list, a policy or a Namespace that still parse, but would restrict less.
//!
//! An API server refuses most of them, and so the version before stays. Files get the same care.

use super::cursor::Cursor;
use super::fault::Fault;
use super::tree::{Tree, Value};
use crate::model::{Kind, Parsed, Problem, Reason, is_dns_label};

/// The kinds that decide what policies restrict.
pub const POLICY_KINDS: [Kind; 3] = [
    Kind::Namespace,
    Kind::SourceRangeList,
    Kind::SourceRangePolicy,
];

pub struct Damage {
    pub fault: Fault,
    /// Nothing of the object can be used.
    pub is_total: bool,
}

pub fn find(parsed: &Parsed, tree: &Tree) -> Option<Damage> {
    if !POLICY_KINDS.contains(&parsed.kind) {
        return None;
    }
    let root = Cursor::root(tree);
    let is_total = parsed.object.is_none()
        || (parsed.kind == Kind::SourceRangeList && missing_part(parsed.kind, &root).is_some());
    // A bad entry of a list is no such slip, so that one bad line cannot hold back a feed.
    let is_slip = |problem: &&Problem| {
        parsed.object.is_none()
            || matches!(problem.reason, Reason::InvalidField | Reason::UnknownName)
    };
    let slip = parsed.problems.iter().find(is_slip).cloned();
    let problem = slip.or_else(|| incompleteness(parsed, &root))?;
    let message = format!("{} {}: {problem}", parsed.kind.name(), parsed.id);
    let fault = Fault::at(root.follow(&problem.field).line, message);
    Some(Damage { fault, is_total })
}

/// A slip that the object's own problems do not show.
pub fn incompleteness(parsed: &Parsed, root: &Cursor) -> Option<Problem> {
    missing_part(parsed.kind, root).or_else(|| impossible_namespace(parsed))
}

/// No Service can be in a Namespace with an invalid name, so its labels would select nothing.
fn impossible_namespace(parsed: &Parsed) -> Option<Problem> {
    if parsed.kind != Kind::Namespace || is_dns_label(&parsed.id.name) {
        return None;
    }
    let problem = Problem::new(Reason::InvalidField, "metadata.name", "is not a valid name");
    Some(problem.with_fix("use up to 63 lower-case letters, digits and inner hyphens"))
}

/// What an object lacks when its file has been cut short.
fn missing_part(kind: Kind, root: &Cursor) -> Option<Problem> {
    let has_list = |path: &str| {
        let tree = root.follow(path).tree;
        tree.is_some_and(|tree| matches!(tree.value, Value::List(_)))
    };
    let problem = |field, message, fix| {
        Some(Problem::new(Reason::InvalidField, field, message).with_fix(fix))
    };
    match kind {
        Kind::SourceRangeList => {
            if has_list("spec.ranges") || root.follow("spec.parts").items().len() > 0 {
                return None;
            }
            problem(
                "spec",
                "has no ranges",
                "for an empty list, write `ranges: []`",
            )
        }
        Kind::SourceRangePolicy => {
            if has_list("spec.deny") || has_list("spec.allow") || has_list("spec.defaultAllow") {
                return None;
            }
            problem(
                "spec",
                "names no list",
                "to restrict nothing, write `deny: []`",
            )
        }
        Kind::Namespace => {
            let labels = root.field("metadata").tree?.get("labels")?;
            if !labels.is_null() {
                return None;
            }
            problem(
                "metadata.labels",
                "has no value",
                "for none, write `labels: {}`",
            )
        }
        _ => None,
    }
}
