//! The ports that a Service's own restriction or a policy is limited to. After any fault it covers
//! every port, since the one that was meant may be among the rest.

use std::fmt::Display;

use serde::Deserialize;

use super::field::{Field, List, Shape, Text};
use super::port_ranges;
use super::reader::{Reader, Reported, UnknownFields};
use crate::model::annotation::{self, nearest};
use crate::model::{PortRange, PortSet, Problem, Reason, Service, ServicePort};

/// Each of a Service's ports is tested against all of them. The CRD has the same limit.
const MOST_RANGES: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyPort {
    port: Field<i64>,
    end_port: Field<i64>,
    protocol: Text,
    #[serde(flatten)]
    unknown: UnknownFields,
}

impl Shape for PolicyPort {}

pub fn of_annotation(text: &Text, service: &Service, reader: &mut Reader) -> PortSet {
    let ports = &service.ports;
    let path = || annotation::path(annotation::PORTS);
    if matches!(text, Field::Wrong(_)) {
        reader.tolerate(text, path());
    }
    let items = Vec::from_iter(annotation::port_items(text.written().unwrap_or_default()));
    if items.len() > MOST_RANGES {
        let message = format!("names over {MOST_RANGES} ports, so every port is guarded");
        let problem = Problem::new(Reason::InvalidAnnotation, path(), message);
        reader.report(problem.with_fix("split the Service"));
        return PortSet::default();
    }
    let mut ranges = Vec::new();
    for item in &items {
        let range = find_port(item, ports).or_else(|| find_range(item, service));
        if range.is_none() {
            let fix = match nearest(item, ports.iter().map(|port| port.name.as_str())) {
                Some(meant) => format!("write {meant}"),
                None => "write the name or the `port` of an entry of spec.ports".into(),
            };
            let message = "is no port of this Service, so every port is guarded";
            let problem = Problem::new(Reason::InvalidAnnotation, path(), message);
            reader.report(problem.with_value(item).with_fix(fix));
        }
        ranges.push(range);
    }
    PortSet::new(Option::from_iter(ranges).unwrap_or_default())
}

/// A number stands for that port in every protocol. A port's name is never all digits.
fn find_port(item: &str, ports: &[ServicePort]) -> Option<PortRange> {
    let (port, protocol) = match item.parse::<u16>() {
        Ok(number) => (ports.iter().find(|it| it.port == number)?.port, None),
        Err(_) => {
            let port = ports.iter().find(|it| it.name == item)?;
            (port.port, Some(port.protocol))
        }
    };
    Some(PortRange {
        first: port,
        last: port,
        protocol,
    })
}

/// All or a part of one of the Service's port ranges, written as there.
fn find_range(item: &str, service: &Service) -> Option<PortRange> {
    let range = port_ranges::parse(item).ok()?;
    let is_served = service.port_ranges.iter().any(|it| it.contains(&range));
    is_served.then_some(range.into())
}

pub fn of_policy(field: &List<PolicyPort>, reader: &mut Reader) -> PortSet {
    let written = field.get().map_or(0, Vec::len);
    if written > MOST_RANGES {
        let message = format!("has {written} entries and the limit is {MOST_RANGES}");
        let problem = Problem::new(Reason::InvalidField, "spec.ports", message);
        reader.report(problem.with_fix("join them with endPort"));
        return PortSet::default();
    }
    let ranges = reader.each(field, "spec.ports", |reader, it, path| {
        it.range(path, reader)
    });
    match ranges.len() == written {
        true => PortSet::new(ranges),
        false => PortSet::default(),
    }
}

impl PolicyPort {
    fn range(&self, path: &dyn Display, reader: &mut Reader) -> Result<PortRange, Reported> {
        reader.report_unknown(
            &self.unknown,
            &path.to_string(),
            &["port", "endPort", "protocol"],
        );
        let (port_path, end_path) = (format_args!("{path}.port"), format_args!("{path}.endPort"));
        let first = *reader.required(&self.port, port_path)?;
        let first = reader.port(first, port_path)?;
        let last = match reader.optional(&self.end_port, end_path)? {
            Some(&last) => reader.port(last, end_path)?,
            None => first,
        };
        if last < first {
            let fix = "write the last port of the range";
            return Err(reader.invalid(end_path, &last.to_string(), "is below `port`", fix));
        }
        let protocol = match self.protocol.written() {
            None | Some("") => None,
            Some(_) => Some(reader.protocol(&self.protocol, path)?),
        };
        match self.unknown.is_empty() {
            true => Ok(PortRange {
                first,
                last,
                protocol,
            }),
            false => Err(Reported),
        }
    }
}
