//! Finds the entries in a feed's text.

use std::fmt::Display;

use ipnet::IpNet;
use serde_json::Value;

use super::filter::{Context, Filter};
use crate::model::{parse_entry, quote, too_wide};

/// The fields in which AWS, Google and Spamhaus give one range.
const RANGE_FIELDS: [&str; 5] = [
    "ip_prefix",
    "ipv6_prefix",
    "ipv4Prefix",
    "ipv6Prefix",
    "cidr",
];
/// Bad entries past this many are counted, and not listed.
const MOST_LISTED: usize = 100;
/// Up to this many bad entries are tolerated even if they outnumber the good.
const MOST_STRAY_LINES: usize = 3;

#[derive(Debug, Default)]
pub struct Feed {
    /// The valid entries that pass the filter.
    pub ranges: Vec<IpNet>,
    /// What is wrong with each bad entry, starting with its line number.
    pub bad: Vec<String>,
    valid: usize,
    invalid: usize,
}

/// An error is the end of a sentence that starts with the feed's name.
pub fn feed(bytes: &[u8], filter: &mut Filter) -> Result<Feed, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut feed = Feed::default();
    match text.trim_start().chars().next() {
        _ if text.lines().any(is_markup) => {
            return Err("is an HTML or XML page, and not a feed".into());
        }
        Some('{' | '[') => feed.read_json(&text, filter)?,
        Some(_) if !filter.is_empty() => {
            return Err("is not JSON, so --filter cannot apply to it".into());
        }
        _ => feed.read_lines(&text),
    }
    Ok(feed)
}

/// An error page may follow a server's headers, or the first part of the feed.
fn is_markup(line: &str) -> bool {
    let tag = line.trim_start().strip_prefix('<');
    tag.is_some_and(|tag| tag.starts_with(|c: char| c.is_ascii_alphabetic() || "!?".contains(c)))
}

impl Feed {
    /// An error page in plain text may well hold an address, but it holds more besides.
    pub fn vet(&self) -> Result<(), String> {
        let valid = self.valid;
        let invalid = self.invalid;
        if valid == 0 {
            Err("holds no address or range".into())
        } else if invalid > valid && invalid > MOST_STRAY_LINES {
            Err(format!(
                "has {invalid} bad entries and only {valid} good, so it is not taken for a feed"
            ))
        } else {
            Ok(())
        }
    }

    fn read_lines(&mut self, text: &str) {
        let lines = text.lines().flat_map(|line| line.split('\r'));
        for (number, line) in (1..).zip(lines) {
            let entry = line.split(['#', ';']).next().unwrap_or_default().trim();
            if !entry.is_empty() {
                let range = self.entry(entry, &number);
                self.ranges.extend(range);
            }
        }
    }

    /// Spamhaus publishes one JSON object to a line, so several values may follow each other.
    fn read_json(&mut self, text: &str, filter: &mut Filter) -> Result<(), String> {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        let mut line = 1;
        let mut start = 0;
        while let Some(value) = values.next() {
            let value = value.map_err(|error| format!("is not valid JSON: {error}"))?;
            let written = &text[start..values.byte_offset()];
            start = values.byte_offset();
            let mut walk = JsonWalk {
                feed: self,
                filter,
                context: Context::default(),
                written,
                first_line: line,
            };
            walk.value(&value, true);
            line += written.matches('\n').count();
        }
        Ok(())
    }

    fn entry(&mut self, text: &str, line: &dyn Display) -> Option<IpNet> {
        let fault = match parse_entry(text) {
            // A download that is cut short can turn /24 into /2.
            Some(range) if too_wide(text).is_some() => format!("would stand for all of {range}"),
            Some(range) => {
                self.valid += 1;
                return Some(range);
            }
            None if text.starts_with('{') => "is JSON, which nothing else may come before".into(),
            None if text.contains([',', ' ', '\t']) => "is not one address or range alone".into(),
            None => "is not an address or a CIDR range".into(),
        };
        self.invalid += 1;
        if self.invalid <= MOST_LISTED {
            let text = quote(text);
            self.bad
                .push(format!("{line}: {text} {fault}, so it is left out"));
        } else if self.invalid == MOST_LISTED + 1 {
            self.bad
                .push(format!("{line}: further bad entries are not listed"));
        }
        None
    }
}

/// Shows the line on which a JSON value has some string. The search is made only on display.
struct LineOf<'a> {
    written: &'a str,
    first_line: usize,
    entry: &'a str,
}

impl Display for LineOf<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let start = self.written.len() - self.written.trim_start().len();
        let offset = self.written.find(&Value::from(self.entry).to_string());
        let before = &self.written[..offset.unwrap_or(start)];
        write!(f, "{}", self.first_line + before.matches('\n').count())
    }
}

struct JsonWalk<'a> {
    feed: &'a mut Feed,
    filter: &'a mut Filter,
    context: Context<'a>,
    /// The text of the whole value, and the line on which that text starts.
    written: &'a str,
    first_line: usize,
}

impl<'a> JsonWalk<'a> {
    fn value(&mut self, value: &'a Value, is_top: bool) {
        match value {
            Value::Object(fields) => {
                let outer = self.context.fields.len();
                let texts = fields
                    .iter()
                    .filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)));
                self.context.fields.extend(texts);
                for (name, value) in fields {
                    if is_top {
                        self.context.section = Some(name);
                    }
                    if RANGE_FIELDS.contains(&name.as_str()) && !value.is_array() {
                        self.entry(value);
                    } else {
                        self.value(value, false);
                    }
                }
                self.context.fields.truncate(outer);
            }
            // GitHub has lists of ranges beside lists of keys and of domains.
            Value::Array(items) if items.iter().any(is_entry) => {
                items.iter().for_each(|item| self.entry(item));
            }
            Value::Array(items) => items.iter().for_each(|item| self.value(item, false)),
            _ => {}
        }
    }

    fn entry(&mut self, value: &Value) {
        let text = match value {
            Value::Null => return,
            Value::String(text) => text,
            other => &other.to_string(),
        };
        let line = LineOf {
            written: self.written,
            first_line: self.first_line,
            entry: text,
        };
        if let Some(range) = self.feed.entry(text, &line)
            && self.filter.passes(&self.context)
        {
            self.feed.ranges.push(range);
        }
    }
}

fn is_entry(value: &Value) -> bool {
    value.as_str().and_then(parse_entry).is_some()
}
