//! The limits for each source, and the choice of SYN cookies.

use super::field::{Field, Text};
use super::metadata::Metadata;
use super::reader::Reader;
use crate::model::annotation::{self, CONNECTION_LIMIT, RATE_LIMIT, SYN_COOKIES};
use crate::model::{HIGHEST_LIMIT, Lapse, LimitKind, LimitValues, Problem, Reason, SynCookies};

pub fn limits_of_service(metadata: &Metadata, reader: &mut Reader) -> LimitValues {
    let mut values = Vec::new();
    for (kind, key) in LimitKind::ALL
        .into_iter()
        .zip([RATE_LIMIT, CONNECTION_LIMIT])
    {
        let Some(text) = metadata.annotation(key).written() else {
            continue;
        };
        match limit(
            text,
            Reason::InvalidAnnotation,
            annotation::path(key),
            reader,
        ) {
            Some(value) => values.push((kind, value)),
            None => reader.note_lapse(Lapse::InvalidLimit),
        }
    }
    values.into()
}

pub fn limits_of_policy(fields: [&Field<i64>; 2], reader: &mut Reader) -> LimitValues {
    let paths = ["spec.sourceRateLimit", "spec.sourceConnectionLimit"];
    let mut values = Vec::new();
    for ((kind, field), path) in LimitKind::ALL.into_iter().zip(fields).zip(paths) {
        let text = match field {
            Field::Absent => continue,
            Field::Is(number) => number.to_string(),
            // A number in quotes is reported, and can only mean one thing.
            Field::Wrong(text) => {
                if parse(text).is_some() {
                    reader.tolerate(field, path);
                }
                text.to_string()
            }
        };
        let value = limit(&text, Reason::InvalidField, path.into(), reader);
        values.extend(value.map(|value| (kind, value)));
    }
    values.into()
}

fn parse(text: &str) -> Option<u32> {
    let number = text.trim().parse().ok()?;
    (1..=HIGHEST_LIMIT).contains(&number).then_some(number)
}

fn limit(text: &str, reason: Reason, path: String, reader: &mut Reader) -> Option<u32> {
    let value = parse(text);
    if value.is_none() {
        let problem = Problem::new(reason, path, "is not a limit, so it limits nobody");
        let fix = format!("use a whole number from 1 to {HIGHEST_LIMIT}");
        reader.report(problem.with_value(text).with_fix(fix));
    }
    value
}

pub fn syn_cookies(text: &Text, reader: &mut Reader) -> SynCookies {
    if text.is_absent() {
        return SynCookies::Auto;
    }
    let path = annotation::path(SYN_COOKIES);
    match reader.unquoted_switch(text, &path) {
        Some(true) => return SynCookies::On,
        Some(false) => return SynCookies::Off,
        None => {}
    }
    let choices = [
        ("auto", SynCookies::Auto),
        ("on", SynCookies::On),
        ("off", SynCookies::Off),
    ];
    reader.keyword(
        text,
        (Reason::InvalidAnnotation, &path),
        &choices,
        (SynCookies::Auto, "it is read as auto"),
    )
}
