//! The annotation that gives a Service whole ranges of ports.

use super::metadata::Metadata;
use super::reader::Reader;
use crate::model::annotation::{self, PORT_RANGES};
use crate::model::{Problem, Protocol, Reason, ServedRange};

const MOST_RANGES: usize = 16;

/// An entry that is invalid is left out, and the others apply.
pub fn of_annotation(metadata: &Metadata, reader: &mut Reader) -> Box<[ServedRange]> {
    let text = metadata.annotation(PORT_RANGES).written();
    let problem = |message: &str| {
        Problem::new(
            Reason::InvalidAnnotation,
            annotation::path(PORT_RANGES),
            message,
        )
    };
    let items = || annotation::port_items(text.unwrap_or_default());
    if items().nth(MOST_RANGES).is_some() {
        let message = format!("has over {MOST_RANGES} entries, so no range is served");
        reader.report(problem(&message).with_fix("join them, or split the Service"));
        return Box::default();
    }
    let ranges = items().filter_map(|item| {
        let report = |why: &str| {
            let problem = problem(&format!("{why}, so it is left out")).with_value(item);
            reader.report(problem.with_fix("write such as 8000-20000/UDP,5060-5061/TCP"));
        };
        parse(item).map_err(report).ok()
    });
    ServedRange::merge(ranges).into()
}

pub fn parse(item: &str) -> Result<ServedRange, &'static str> {
    let (ports, name) = item.split_once('/').ok_or("names no protocol")?;
    let is_named = |it: &Protocol| it.name().eq_ignore_ascii_case(name.trim());
    let protocol = Protocol::ALL.into_iter().find(is_named);
    let protocol = protocol.ok_or("has a protocol other than TCP, UDP or SCTP")?;
    let port = |text: &str| {
        let port = text.trim().parse().ok().filter(|&port: &u16| port != 0);
        port.ok_or("has a port that is no number from 1 to 65535")
    };
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let (first, last) = (port(first)?, port(last)?);
    if last < first {
        return Err("ends below its start");
    }
    Ok(ServedRange {
        protocol,
        first,
        last,
    })
}
