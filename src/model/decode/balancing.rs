//! The annotations that say how connections are spread over endpoints.

use super::metadata::Metadata;
use super::reader::Reader;
use crate::model::{
    DEFAULT_WEIGHT, Pick, Problem, Reason, Share, annotation, is_dns_label, parse_duration,
};

/// Each change to one of these Services is a change to the Service that is split over them.
const MOST_SHARES: usize = 16;
const LONGEST_PERIOD_MS: u32 = 24 * 3600 * 1000;

/// `None` leaves it to the node's configuration. Our annotation wins over Cilium's.
pub fn pick(metadata: &Metadata, reader: &mut Reader) -> Option<Pick> {
    let picks = [
        Pick::Random,
        Pick::RoundRobin,
        Pick::LeastConnections,
        Pick::SourceHash,
        Pick::FlowHash,
    ];
    let choices = picks.map(|pick| (pick.name(), pick));
    let key = first_present(
        metadata,
        [annotation::LOAD_BALANCING, annotation::CILIUM_ALGORITHM],
    )?;
    Some(reader.keyword(
        metadata.annotation(key),
        (Reason::InvalidAnnotation, &annotation::path(key)),
        &choices,
        (Pick::Random, "it is read as random"),
    ))
}

pub fn failover(metadata: &Metadata, reader: &mut Reader) -> Option<bool> {
    let text = metadata.annotation(annotation::FAILOVER);
    if text.is_absent() {
        return None;
    }
    let path = annotation::path(annotation::FAILOVER);
    reader.unquoted_switch(text, &path).or_else(|| {
        reader.keyword(
            text,
            (Reason::InvalidAnnotation, &path),
            &[("on", Some(true)), ("off", Some(false))],
            (None, "the default applies"),
        )
    })
}

/// In milliseconds.
pub fn period(metadata: &Metadata, key: &'static str, reader: &mut Reader) -> Option<u32> {
    let text = metadata.annotation(key).written()?;
    let period = parse_duration(text).and_then(|it| u32::try_from(it.as_millis()).ok());
    let period = period.filter(|it| (1..=LONGEST_PERIOD_MS).contains(it));
    if period.is_none() {
        let message = "is not a length of time above zero and up to 24h, so it has no effect";
        let problem = Problem::new(Reason::InvalidAnnotation, annotation::path(key), message);
        reader.report(problem.with_value(text).with_fix("write such as 30s or 5m"));
    }
    period
}

pub fn weight(metadata: &Metadata, reader: &mut Reader) -> u16 {
    let Some(key) = first_present(metadata, [annotation::WEIGHT, annotation::CILIUM_WEIGHT]) else {
        return DEFAULT_WEIGHT;
    };
    let text = metadata.annotation(key).written().unwrap_or_default();
    text.trim().parse().unwrap_or_else(|_| {
        let message = format!("is not a weight, so the default of {DEFAULT_WEIGHT} applies");
        let problem = Problem::new(Reason::InvalidAnnotation, annotation::path(key), message);
        reader.report(
            problem
                .with_value(text)
                .with_fix("use a whole number from 0 to 65535"),
        );
        DEFAULT_WEIGHT
    })
}

/// Any fault voids the whole split, since what is left of it could send all traffic to a canary.
pub fn split(metadata: &Metadata, reader: &mut Reader) -> Box<[Share]> {
    let text = metadata.annotation(annotation::SPLIT).written();
    let entries = text.unwrap_or_default().split([',', '\n']).map(str::trim);
    let mut shares: Vec<Share> = Vec::new();
    for entry in entries.filter(|entry| !entry.is_empty()) {
        let fault = match share(entry) {
            None => "is not a Service's name and a weight".into(),
            Some(share) if shares.iter().any(|it| it.service == share.service) => {
                "names a Service again".into()
            }
            Some(_) if shares.len() == MOST_SHARES => {
                format!("is past the limit of {MOST_SHARES} Services")
            }
            Some(share) => {
                shares.push(share);
                continue;
            }
        };
        let message = format!("{fault}, so the Service uses its own endpoints");
        let fix = "write such as web-stable=95,web-canary=5, with weights from 0 to 65535";
        let path = annotation::path(annotation::SPLIT);
        let problem = Problem::new(Reason::InvalidAnnotation, path, message);
        reader.report(problem.with_value(entry).with_fix(fix));
        return Box::default();
    }
    shares.into()
}

fn share(entry: &str) -> Option<Share> {
    let (service, weight) = entry.split_once('=')?;
    Some(Share {
        service: Some(service.trim()).filter(|it| is_dns_label(it))?.into(),
        weight: weight.trim().parse().ok()?,
    })
}

fn first_present(metadata: &Metadata, keys: [&'static str; 2]) -> Option<&'static str> {
    (keys.into_iter()).find(|key| !metadata.annotation(key).is_absent())
}
