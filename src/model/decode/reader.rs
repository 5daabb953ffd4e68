//! Takes values out of fields, and keeps the problems that it meets.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};

use compact_str::{CompactString, ToCompactString};
use ipnet::IpNet;
use serde::de::IgnoredAny;

use super::field::{Field, Form, List, Shape, Text};
use crate::model::annotation::nearest;
use crate::model::{Lapse, Problem, Protocol, Reason, parse_address, parse_range, quote};

pub type UnknownFields = BTreeMap<CompactString, IgnoredAny>;

/// The fault is reported, and what it belongs to cannot be used.
pub struct Reported;

/// Paths are taken as `Display`, so that a sound object formats none.
pub struct Reader {
    problems: Vec<Problem>,
    /// Counted by reason, so that a flood of warnings cannot hide an error.
    counts: BTreeMap<Reason, usize>,
    kept_per_reason: usize,
    pub lapses: Vec<Lapse>,
    /// Objects that are not ours to serve are read too, for their faults.
    pub thorough: bool,
}

impl Reader {
    pub fn keeping(kept_per_reason: usize) -> Self {
        Self {
            problems: Vec::new(),
            counts: BTreeMap::new(),
            kept_per_reason,
            lapses: Vec::new(),
            thorough: false,
        }
    }

    pub fn thorough() -> Self {
        Self {
            thorough: true,
            ..Self::keeping(usize::MAX)
        }
    }

    pub fn report(&mut self, problem: Problem) -> Reported {
        let count = self.counts.entry(problem.reason).or_default();
        *count += 1;
        if *count <= self.kept_per_reason {
            self.problems.push(problem);
        }
        Reported
    }

    pub fn note_lapse(&mut self, lapse: Lapse) {
        if !self.lapses.contains(&lapse) {
            self.lapses.push(lapse);
        }
    }

    pub fn finish(mut self) -> Vec<Problem> {
        for (reason, count) in self.counts {
            if count > self.kept_per_reason {
                let message = format!("{} more like these", count - self.kept_per_reason);
                self.problems.push(
                    Problem::new(reason, "", message).with_fix("`kube-sluice check` lists all"),
                );
            }
        }
        self.problems
    }

    pub fn invalid(&mut self, path: impl Display, value: &str, what: &str, fix: &str) -> Reported {
        self.report(
            Problem::new(Reason::InvalidField, path.to_string(), what)
                .with_value(value)
                .with_fix(fix),
        )
    }

    pub fn report_unknown(&mut self, unknown: &UnknownFields, path: &str, known: &[&str]) {
        for name in unknown.keys() {
            let fix = match nearest(name, known.iter().copied()) {
                Some(meant) => format!("write {meant}"),
                None => format!("use one of {}", known.join(", ")),
            };
            let path = format!("{path}.{}", quote(name).replace('"', ""));
            let message = "is no field here, so it has no effect";
            self.report(Problem::new(Reason::InvalidField, path, message).with_fix(fix));
        }
    }

    pub fn optional<'f, T: Shape>(
        &mut self,
        field: &'f Field<T>,
        path: impl Display,
    ) -> Result<Option<&'f T>, Reported> {
        match field {
            Field::Absent => Ok(None),
            Field::Is(value) => Ok(Some(value)),
            Field::Wrong(found) => {
                let fix = match T::FORM {
                    Form::Text => "write one value, in quotes".into(),
                    Form::Integer | Form::Boolean => format!("write {}, without quotes", T::FORM),
                    Form::List => "start each item with `- `".into(),
                    Form::Map => "write `key: value` lines, indented below it".into(),
                };
                Err(self.invalid(path, found, &format!("must be {}", T::FORM), &fix))
            }
        }
    }

    /// For a field that its object can do without.
    pub fn tolerate<'f, T: Shape>(
        &mut self,
        field: &'f Field<T>,
        path: impl Display,
    ) -> Option<&'f T> {
        self.optional(field, path).ok().flatten()
    }

    pub fn required<'f, T: Shape>(
        &mut self,
        field: &'f Field<T>,
        path: impl Display,
    ) -> Result<&'f T, Reported> {
        self.optional(field, &path)?.ok_or_else(|| {
            self.report(
                Problem::new(Reason::InvalidField, path.to_string(), "is missing")
                    .with_fix(format!("set it to {}", T::FORM)),
            )
        })
    }

    /// Reads each item, and leaves out those that are faulty.
    pub fn each<T: Shape, U>(
        &mut self,
        list: &List<T>,
        path: impl Display,
        mut read: impl FnMut(&mut Self, &T, &dyn Display) -> Result<U, Reported>,
    ) -> Vec<U> {
        let items = self.tolerate(list, &path).map_or(&[][..], Vec::as_slice);
        let mut values = Vec::with_capacity(items.len());
        for (index, item) in items.iter().enumerate() {
            let path = format_args!("{path}[{index}]");
            values.extend(
                self.required(item, path)
                    .and_then(|item| read(self, item, &path)),
            );
        }
        values
    }

    /// The first choice is the default.
    pub fn choice<T: Copy>(
        &mut self,
        field: &Text,
        path: impl Display,
        choices: &[(&str, T)],
    ) -> Result<T, Reported> {
        self.optional(field, &path)?;
        let text = field.filled().unwrap_or(choices[0].0);
        match choices.iter().find(|(name, _)| *name == text) {
            Some(&(_, value)) => Ok(value),
            None => Err(self.invalid(path, text, "is not a known value", &one_of(choices))),
        }
    }

    /// As [`Self::choice`], for a field that must be read somehow. `safe` is how an unknown value
    /// is read, and that in words.
    pub fn keyword<T: Copy>(
        &mut self,
        field: &Text,
        (reason, path): (Reason, &str),
        choices: &[(&str, T)],
        (safe, consequence): (T, &str),
    ) -> T {
        let text = field.written().unwrap_or(choices[0].0);
        if let Some(&(_, value)) = choices.iter().find(|(name, _)| *name == text) {
            return value;
        }
        let message = format!("is not a known value, so {consequence}");
        self.report(
            Problem::new(reason, path, message)
                .with_value(text)
                .with_fix(one_of(choices)),
        );
        safe
    }

    /// YAML reads a bare `on` or `off` as a boolean. That is reported, and can only mean one thing.
    pub fn unquoted_switch(&mut self, field: &Text, path: &str) -> Option<bool> {
        let Field::Wrong(written) = field else {
            return None;
        };
        let is_on = written.parse().ok()?;
        let meant = if is_on { "on" } else { "off" };
        let message = format!("must be a string, but YAML reads a bare {meant} as {is_on}");
        let fix = format!("write \"{meant}\", in quotes");
        self.report(Problem::new(Reason::InvalidField, path, message).with_fix(fix));
        Some(is_on)
    }

    pub fn protocol(&mut self, field: &Text, port: impl Display) -> Result<Protocol, Reported> {
        let choices = Protocol::ALL.map(|protocol| (protocol.name(), protocol));
        self.choice(field, format_args!("{port}.protocol"), &choices)
    }

    pub fn port(&mut self, number: i64, path: impl Display) -> Result<u16, Reported> {
        u16::try_from(number)
            .ok()
            .filter(|&port| port != 0)
            .ok_or_else(|| {
                let fix = "use a number from 1 to 65535";
                self.invalid(path, &number.to_string(), "is not a port", fix)
            })
    }

    /// Zero stands for none.
    pub fn optional_port(
        &mut self,
        field: &Field<i64>,
        path: impl Display,
    ) -> Result<Option<u16>, Reported> {
        match self.optional(field, &path)? {
            None | Some(0) => Ok(None),
            Some(&number) => self.port(number, path).map(Some),
        }
    }

    /// An address that a packet can be sent to across a network.
    pub fn address(&mut self, text: &str, path: impl Display) -> Result<IpAddr, Reported> {
        let plain = text.parse::<Ipv4Addr>().ok().map(IpAddr::V4);
        let Some(address) = plain.or_else(|| parse_address(text)) else {
            let fix = "write one such as 192.0.2.1 or 2001:db8::1";
            return Err(self.invalid(path, text, "is not an IP address", fix));
        };
        if address.is_unspecified()
            || address.is_loopback()
            || address.is_multicast()
            || address == Ipv4Addr::BROADCAST
        {
            let what = "is an unspecified, loopback, multicast or broadcast address";
            return Err(self.invalid(path, text, what, "use a unicast address"));
        }
        if plain.is_none() {
            self.note_spelling(text, address, path);
        }
        Ok(address)
    }

    pub fn network(&mut self, text: &str, path: impl Display) -> Result<IpNet, Reported> {
        let Some(network) = parse_range(text) else {
            let fix = "write one such as 192.0.2.0/24";
            return Err(self.invalid(path, text, "is not a CIDR range", fix));
        };
        self.note_spelling(text, network, path);
        Ok(network)
    }

    /// True if the text is not canonical.
    pub fn note_spelling(&mut self, text: &str, meaning: impl Display, path: impl Display) -> bool {
        let canonical = meaning.to_compact_string();
        if canonical == text {
            return false;
        }
        let message = if canonical == text.trim() {
            format!("is read as {canonical}, without its padding")
        } else {
            format!("is read as {canonical}, and strict validation may refuse this spelling")
        };
        self.report(
            Problem::new(Reason::NonCanonicalSpelling, path.to_string(), message)
                .with_value(text)
                .with_fix(format!("write {canonical}")),
        );
        true
    }
}

fn one_of<T>(choices: &[(&str, T)]) -> String {
    let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
    format!("use one of {}", names.join(", "))
}
