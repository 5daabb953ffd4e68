//! Slips in a list, a policy or a Namespace that still parse, but would restrict less.
//!
//! An API server refuses most of them, and so the version before stays. Files get the same care.

use super::cursor::{Cursor, Located};
use super::fault::Fault;
use super::schema::unknown_names;
use super::tree::{Tree, Value};
use crate::model::{Kind, Parsed, Problem, Reason, Severity, is_dns_label};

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
    let root = Cursor::root(tree);
    let Located { line, problem } = slips(parsed, &root).into_iter().next()?;
    let is_total = parsed.object.is_none()
        || (parsed.kind == Kind::SourceRangeList && missing_part(parsed.kind, &root).is_some());
    let message = format!("{} {}: {problem}", parsed.kind.name(), parsed.id);
    let fault = Fault::at(line, message);
    Some(Damage { fault, is_total })
}

/// The faults of one object that make its file unreadable. All are errors, so that `check` passes
/// no object that the daemon would refuse.
pub fn slips(parsed: &Parsed, root: &Cursor) -> Vec<Located> {
    if !POLICY_KINDS.contains(&parsed.kind) {
        return Vec::new();
    }
    // A bad entry of a list is no slip, so that one bad line cannot hold back a feed.
    let is_slip = |problem: &&Problem| match problem.reason {
        Reason::InvalidField => true,
        reason => parsed.object.is_none() && reason.severity() == Severity::Error,
    };
    let mut problems = Vec::from_iter(parsed.problems.iter().filter(is_slip).cloned());
    if parsed.object.is_some() {
        problems.extend(missing_part(parsed.kind, root));
        problems.extend(impossible_namespace(parsed));
    }
    // A misspelt name comes first, since it is the cause of whatever then seems to be missing.
    let mut slips = Vec::from_iter(unknown_names(parsed.kind, root));
    for slip in &mut slips {
        slip.problem.reason = Reason::InvalidField;
    }
    slips.extend(root.locate(problems));
    slips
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
            if has_list("spec.ranges")
                || has_list("spec.entries")
                || root.follow("spec.parts").items().len() > 0
            {
                return None;
            }
            problem(
                "spec",
                "has no ranges",
                "for an empty list, write `ranges: []`",
            )
        }
        Kind::SourceRangePolicy => {
            let has_limit = |path| root.follow(path).number().is_some();
            if ["spec.deny", "spec.allow", "spec.defaultAllow"]
                .into_iter()
                .any(has_list)
                || ["spec.sourceRateLimit", "spec.sourceConnectionLimit"]
                    .into_iter()
                    .any(has_limit)
            {
                return None;
            }
            problem(
                "spec",
                "names no list and sets no limit",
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
