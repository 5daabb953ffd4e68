//! A Service's range lists, and the annotations that say how to apply them.

use std::sync::Arc;

use compact_str::CompactString;

use super::entries::{self, Form};
use super::field::{Field, List, Text};
use super::list_names::{self, MOST_LISTS_NAMED};
use super::metadata::Metadata;
use super::reader::Reader;
use crate::model::{
    ALLOW_LISTS_PATH, Action, DENY_LISTS_PATH, DENY_PATH, FIELD_PATH, FieldMeaning, LEGACY_PATH,
    NamedLists, PortSet, Problem, RangeList, Reason, Restriction, Scope, annotation,
};

pub const MAX_RANGES: usize = 50_000;

/// Its scope and action are those of the Service's limits too, so it is read even without lists.
pub fn restriction(
    field: &List<CompactString>,
    metadata: &Metadata,
    reader: &mut Reader,
) -> Restriction {
    let value = |key| metadata.annotation(key);
    let field = from_field(field, reader);
    // The field wins, and the API server then lets the annotation hold anything.
    let mut unheard = Reader::keeping(0);
    let legacy_reader = if field.is_some() && !reader.thorough {
        &mut unheard
    } else {
        &mut *reader
    };
    let legacy = from_annotation(value(annotation::LEGACY_RANGES), LEGACY_PATH, legacy_reader);
    let deny = from_annotation(value(annotation::DENY_RANGES), DENY_PATH, reader);
    let allow_lists = named_lists(value(annotation::ALLOW_LISTS), ALLOW_LISTS_PATH, reader);
    let deny_lists = named_lists(value(annotation::DENY_LISTS), DENY_LISTS_PATH, reader);
    let field_meaning = reader.keyword(
        value(annotation::CILIUM_POLICY),
        (
            Reason::InvalidAnnotation,
            "metadata.annotations[service.cilium.io/src-ranges-policy]",
        ),
        &[("allow", FieldMeaning::Allow), ("deny", FieldMeaning::Deny)],
        (FieldMeaning::Unknown, "the ranges admit nobody"),
    );
    let scope_path = "metadata.annotations[kube-sluice/source-ranges-scope]";
    let action_path = "metadata.annotations[kube-sluice/source-ranges-action]";
    Restriction {
        field: field.map(Arc::new),
        legacy: legacy.map(Arc::new),
        deny: deny.map(Arc::new),
        allow_lists,
        deny_lists,
        field_meaning,
        // They are read with the Service's own.
        ports: PortSet::default(),
        scope: scope(
            value(annotation::SCOPE),
            (Reason::InvalidAnnotation, scope_path),
            reader,
        ),
        action: action(
            value(annotation::ACTION),
            (Reason::InvalidAnnotation, action_path),
            reader,
        ),
    }
}

pub fn scope(text: &Text, fault: (Reason, &str), reader: &mut Reader) -> Option<Scope> {
    text.written()?;
    let choices = [("load-balancer", Scope::LoadBalancer), ("all", Scope::All)];
    Some(reader.keyword(text, fault, &choices, (Scope::All, "it is read as all")))
}

pub fn action(text: &Text, fault: (Reason, &str), reader: &mut Reader) -> Action {
    let choices = [("enforce", Action::Enforce), ("audit", Action::Audit)];
    reader.keyword(
        text,
        fault,
        &choices,
        (Action::Enforce, "it is read as enforce"),
    )
}

fn named_lists(annotation: &Text, path: &str, reader: &mut Reader) -> Option<NamedLists> {
    reader.tolerate(annotation, path);
    let text = annotation.written()?.trim();
    let mut names = Vec::from_iter(text.split([',', '\n']).map(str::trim));
    // A stray comma means nothing, but commas alone are what a template leaves when its names
    // are missing.
    names.retain(|name| !name.is_empty());
    if names.is_empty() && !text.is_empty() {
        names.push(text);
    }
    list_names::read(
        names,
        MOST_LISTS_NAMED,
        (Reason::InvalidAnnotation, path),
        reader,
    )
}

fn from_field(field: &List<CompactString>, reader: &mut Reader) -> Option<RangeList> {
    match field {
        Field::Absent => None,
        Field::Is(entries) if entries.is_empty() => None,
        Field::Is(entries) => {
            let texts = entries.iter().map(|it| it.written().unwrap_or("null"));
            Some(read_list(FIELD_PATH, texts.collect(), Form::Range, reader))
        }
        Field::Wrong(found) => {
            let fix = "write a list, with one range to an entry";
            Some(malformed(FIELD_PATH, found, "a list", fix, reader))
        }
    }
}

fn from_annotation(
    annotation: &Text,
    path: &'static str,
    reader: &mut Reader,
) -> Option<RangeList> {
    match annotation {
        Field::Absent => None,
        Field::Is(text) if text.trim().is_empty() => None,
        Field::Is(text) if path == DENY_PATH => {
            let texts = entries::split_feed(text, path, reader);
            Some(read_list(path, texts, Form::RangeOrAddress, reader))
        }
        Field::Is(text) => {
            // Space around a comma is how lists are written, and no odd spelling.
            let texts = text.split(',').map(str::trim);
            Some(read_list(path, texts.collect(), Form::Range, reader))
        }
        Field::Wrong(found) => {
            let fix = "write the ranges in one string, with commas between them";
            Some(malformed(path, found, "a string", fix, reader))
        }
    }
}

fn malformed(
    path: &'static str,
    found: &str,
    expected: &str,
    fix: &str,
    reader: &mut Reader,
) -> RangeList {
    let message = format!("must be {expected}, so it admits nobody");
    reader.report(
        Problem::new(Reason::InvalidSourceRange, path, message)
            .with_value(found)
            .with_fix(fix),
    );
    RangeList {
        path,
        invalid: 1,
        malformed: true,
        ..RangeList::default()
    }
}

fn read_list(path: &'static str, texts: Vec<&str>, form: Form, reader: &mut Reader) -> RangeList {
    let length = texts.len();
    if length <= MAX_RANGES {
        return entries::read(path, texts.into_iter(), form, reader);
    }
    let message =
        format!("has {length} entries and the limit is {MAX_RANGES}, so it admits nobody");
    reader.report(
        Problem::new(Reason::TooManySourceRanges, path, message)
            .with_fix("merge neighbouring ranges into wider ones, or use a SourceRangeList"),
    );
    RangeList {
        path,
        oversized: true,
        ..RangeList::default()
    }
}
