//! Reads a SourceRangePolicy, and the labels of a Namespace.
//!
//! A file has passed no API server, so every fault is possible here. Each is read in the way that
//! restricts more.

use std::fmt::Display;
use std::sync::Arc;

use compact_str::CompactString;
use serde::Deserialize;

use super::field::{Field, List, Shape, Text};
use super::list_names::{self, MOST_EXCEPTIONS, MOST_LISTS_NAMED, name};
use super::metadata::{Labels, Metadata};
use super::port_sets::{self, PolicyPort};
use super::reader::{Reader, Reported, UnknownFields};
use super::{Wire, flood, ranges};
use crate::model::{
    NamedLists, Object, ObjectId, Problem, Reason, Requirement, Scope, Selector, SourceRangePolicy,
    is_label_key, is_label_value,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PolicyDocument {
    metadata: Metadata,
    spec: Field<PolicySpec>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PolicySpec {
    namespace_selector: Field<LabelSelector>,
    service_selector: Field<LabelSelector>,
    deny: List<CompactString>,
    allow: List<CompactString>,
    default_allow: List<CompactString>,
    except: List<CompactString>,
    source_rate_limit: Field<i64>,
    source_connection_limit: Field<i64>,
    ports: List<PolicyPort>,
    scope: Text,
    action: Text,
    #[serde(flatten)]
    unknown: UnknownFields,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LabelSelector {
    match_labels: Field<Labels>,
    match_expressions: List<Expression>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Expression {
    key: Text,
    operator: Text,
    values: List<CompactString>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NamespaceDocument {
    metadata: Metadata,
}

impl Shape for PolicySpec {}
impl Shape for LabelSelector {}
impl Shape for Expression {}

impl Wire for PolicyDocument {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn object(&self, id: &ObjectId, _: &str, reader: &mut Reader) -> Option<Object> {
        // Nothing refers to a policy by its name, so one with a bad name can still hold.
        name(&id.name, "metadata.name", reader).ok();
        let spec = reader.required(&self.spec, "spec").ok()?;
        reader.report_unknown(&spec.unknown, "spec", SourceRangePolicy::FIELDS);
        let policy = SourceRangePolicy {
            namespace_selector: selector(
                &spec.namespace_selector,
                "spec.namespaceSelector",
                reader,
            ),
            service_selector: selector(&spec.service_selector, "spec.serviceSelector", reader),
            deny: lists_in_field(&spec.deny, "spec.deny", MOST_LISTS_NAMED, reader),
            allow: lists_in_field(&spec.allow, "spec.allow", MOST_LISTS_NAMED, reader),
            default_allow: lists_in_field(
                &spec.default_allow,
                "spec.defaultAllow",
                MOST_LISTS_NAMED,
                reader,
            ),
            except: lists_in_field(&spec.except, "spec.except", MOST_EXCEPTIONS, reader),
            limits: flood::limits_of_policy(
                [&spec.source_rate_limit, &spec.source_connection_limit],
                reader,
            ),
            ports: port_sets::of_policy(&spec.ports, reader),
            scope: ranges::scope(&spec.scope, (Reason::InvalidField, "spec.scope"), reader)
                .unwrap_or(Scope::All),
            action: ranges::action(&spec.action, (Reason::InvalidField, "spec.action"), reader),
        };
        let has_lists =
            policy.deny.is_some() || policy.allow.is_some() || policy.default_allow.is_some();
        if !has_lists && policy.limits.is_empty() {
            let message = "names no list and sets no limit, so the policy restricts nothing";
            let problem = Problem::new(Reason::SourceRangesNotEnforced, "spec", message);
            reader.report(problem.with_fix("name lists in deny, allow or defaultAllow"));
        }
        Some(Object::Policy(Arc::new(policy)))
    }
}

impl Wire for NamespaceDocument {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn object(&self, _: &ObjectId, _: &str, reader: &mut Reader) -> Option<Object> {
        let labels = reader.tolerate(&self.metadata.labels, "metadata.labels");
        Some(Object::Namespace(
            labels.map(Labels::to_model).unwrap_or_default(),
        ))
    }
}

fn lists_in_field(
    field: &List<CompactString>,
    path: &str,
    most: usize,
    reader: &mut Reader,
) -> Option<NamedLists> {
    reader.tolerate(field, path);
    let texts = match field {
        Field::Absent => Vec::new(),
        Field::Is(items) => Vec::from_iter(items.iter().map(|it| it.written().unwrap_or_default())),
        // `deny: feed` has been reported, and can only mean one thing.
        Field::Wrong(text) => vec![text.as_str()],
    };
    list_names::read(texts, most, (Reason::InvalidField, path), reader)
}

/// A faulty requirement is left out, so that the policy selects more and not less.
fn selector(field: &Field<LabelSelector>, path: &str, reader: &mut Reader) -> Selector {
    let Some(selector) = reader.tolerate(field, path) else {
        return Selector::default();
    };
    reader.report_unknown(
        &selector.unknown,
        path,
        &["matchLabels", "matchExpressions"],
    );
    let labels_path = format!("{path}.matchLabels");
    let labels = reader.tolerate(&selector.match_labels, &labels_path);
    let mut requirements = Vec::new();
    for (key, value) in labels.into_iter().flat_map(Labels::pairs) {
        let equality = Requirement {
            key,
            values: vec![value],
            negated: false,
        };
        requirements.extend(validated(equality, &labels_path, reader));
    }
    requirements.sort_unstable_by(|a, b| a.key.cmp(&b.key));
    let path = format_args!("{path}.matchExpressions");
    requirements.extend(
        reader.each(&selector.match_expressions, path, |reader, it, path| {
            it.requirement(path, reader)
        }),
    );
    Selector(requirements)
}

impl Expression {
    fn requirement(
        &self,
        path: &dyn Display,
        reader: &mut Reader,
    ) -> Result<Requirement, Reported> {
        let key = reader.required(&self.key, format_args!("{path}.key"))?;
        let (operator, values) = (
            format_args!("{path}.operator"),
            format_args!("{path}.values"),
        );
        reader.required(&self.operator, operator)?;
        let operators = [
            ("In", (true, false)),
            ("NotIn", (true, true)),
            ("Exists", (false, false)),
            ("DoesNotExist", (false, true)),
        ];
        let (takes_values, negated) = reader.choice(&self.operator, operator, &operators)?;
        let items = reader.optional(&self.values, values)?.into_iter().flatten();
        let texts = Vec::from_iter(items.map(|it| it.written().unwrap_or_default().into()));
        if texts.is_empty() == takes_values {
            let fix = "give values with In and NotIn, and none with Exists and DoesNotExist";
            let problem = Problem::new(
                Reason::InvalidField,
                values.to_string(),
                "do not suit the operator",
            );
            return Err(reader.report(problem.with_fix(fix)));
        }
        validated(
            Requirement {
                key: key.clone(),
                values: texts,
                negated,
            },
            path,
            reader,
        )
    }
}

fn validated(
    requirement: Requirement,
    path: impl Display,
    reader: &mut Reader,
) -> Result<Requirement, Reported> {
    let fix = "use up to 63 letters, digits, and inner hyphens, underscores and dots";
    if !is_label_key(&requirement.key) {
        return Err(reader.invalid(path, &requirement.key, "is not the key of a label", fix));
    }
    match requirement.values.iter().find(|it| !is_label_value(it)) {
        Some(value) => Err(reader.invalid(path, value, "is not the value of a label", fix)),
        None => Ok(requirement),
    }
}
