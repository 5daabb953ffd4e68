//! Cuts the JSON of a list into its items as it arrives, without parsing them.

use serde::Deserialize;

/// The depth of nesting between the items: inside the list's object, and its one array.
const BETWEEN_ITEMS: usize = 2;

#[derive(Default)]
pub struct Splitter {
    /// The list without its items.
    envelope: Vec<u8>,
    /// The start of an item that a later chunk will finish.
    partial: Vec<u8>,
    depth: usize,
    in_items: bool,
    in_string: bool,
    escaped: bool,
}

/// The part of a list, or of an object, that says how recent it is.
#[derive(Deserialize)]
pub struct Versioned {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    resource_version: String,
}

impl Versioned {
    pub fn read(json: &[u8]) -> serde_json::Result<String> {
        serde_json::from_slice(json).map(|found: Self| found.metadata.resource_version)
    }
}

impl Splitter {
    /// Calls `each` with every item that `chunk` completes.
    pub fn feed(&mut self, chunk: &[u8], mut each: impl FnMut(&[u8])) {
        // Where the bytes begin that are yet to be kept, passed on or dropped.
        let mut start = 0;
        let mut at = 0;
        while let Some(bracket) = self.next_bracket(chunk, at) {
            at = bracket + 1;
            let opens = matches!(chunk[bracket], b'{' | b'[');
            let before = self.depth;
            self.depth = if opens {
                before + 1
            } else {
                before.saturating_sub(1)
            };
            match (self.in_items, before, opens) {
                (false, 1, true) if chunk[bracket] == b'[' => {
                    self.envelope.extend_from_slice(&chunk[start..at]);
                    self.in_items = true;
                }
                (true, BETWEEN_ITEMS, _) => {
                    start = bracket;
                    self.in_items = opens;
                }
                (true, _, false) if self.depth == BETWEEN_ITEMS => {
                    if self.partial.is_empty() {
                        each(&chunk[start..at]);
                    } else {
                        self.partial.extend_from_slice(&chunk[start..at]);
                        each(&self.partial);
                        self.partial.clear();
                    }
                }
                _ => {}
            }
        }
        if !self.in_items {
            self.envelope.extend_from_slice(&chunk[start..]);
        } else if self.depth > BETWEEN_ITEMS {
            self.partial.extend_from_slice(&chunk[start..]);
        }
    }

    /// The next bracket or brace from `from` on that is not inside a string.
    fn next_bracket(&mut self, chunk: &[u8], from: usize) -> Option<usize> {
        let mut bytes = chunk[from..].iter();
        loop {
            if self.escaped {
                bytes.next()?;
                self.escaped = false;
            } else if self.in_string {
                self.escaped = *bytes.find(|byte| matches!(byte, b'"' | b'\\'))? == b'\\';
                self.in_string = self.escaped;
            } else {
                let found = bytes.find(|byte| matches!(byte, b'"' | b'{' | b'}' | b'[' | b']'))?;
                if *found != b'"' {
                    return Some(chunk.len() - bytes.len() - 1);
                }
                self.in_string = true;
            }
        }
    }

    pub fn held(&self) -> usize {
        self.envelope.len() + self.partial.len()
    }

    /// The list's version. Fails unless the whole list has been fed.
    pub fn version(&self) -> serde_json::Result<String> {
        Versioned::read(&self.envelope)
    }

    /// The version of a list that broke off among its items, if it came before them.
    pub fn announced_version(&self) -> Option<String> {
        Versioned::read(&[&self.envelope[..], b"]}"].concat()).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ITEMS: [&str; 4] = [
        r#"{"metadata":{"name":"a","resourceVersion":"1"},"ports":[{"port":80},{}]}"#,
        r#"{"note":"}]\"{[\\","é":"\\\""}"#,
        "{}",
        r#"{"not valid": [tru]}"#,
    ];

    fn list() -> String {
        let items = ITEMS.join(" ,\n null, ");
        format!(r#"{{"kind":"[","metadata":{{"resourceVersion":"7"}},"items":[{items}]}}"#)
    }

    fn split(text: &[u8], chunk_size: usize) -> (Splitter, Vec<String>) {
        let mut splitter = Splitter::default();
        let mut items = Vec::new();
        for chunk in text.chunks(chunk_size) {
            splitter.feed(chunk, |item| {
                items.push(String::from_utf8_lossy(item).into())
            });
        }
        (splitter, items)
    }

    #[test]
    fn items_are_the_same_wherever_the_chunks_end() {
        let list = list();
        for chunk_size in 1..=list.len() {
            let (splitter, items) = split(list.as_bytes(), chunk_size);
            assert_eq!(items, ITEMS, "in chunks of {chunk_size}");
            assert_eq!(splitter.version().unwrap(), "7");
        }
    }

    #[test]
    fn a_list_cut_short_is_never_taken_for_a_whole_one() {
        let list = list();
        for length in 0..list.len() {
            let (splitter, items) = split(&list.as_bytes()[..length], 5);
            assert!(splitter.version().is_err(), "cut at {length}");
            if !items.is_empty() && length < list.len() - 1 {
                assert_eq!(splitter.announced_version().as_deref(), Some("7"));
            }
        }
    }

    #[test]
    fn the_version_may_follow_the_items_and_there_may_be_none() {
        for (items, count) in [("[{}]", 1), ("[]", 0), ("null", 0)] {
            let list = format!(r#"{{"items":{items},"metadata":{{"resourceVersion":"7"}}}}"#);
            let (splitter, items) = split(list.as_bytes(), 3);
            assert_eq!(items.len(), count);
            assert_eq!(splitter.version().unwrap(), "7");
        }
    }

    #[test]
    fn what_is_no_list_has_no_version() {
        for text in ["{}", "<html>]}", r#"{"kind":"Status","metadata":{}}"#] {
            assert!(split(text.as_bytes(), 4).0.version().is_err(), "{text}");
        }
    }

    #[test]
    fn no_more_than_one_item_is_held() {
        let mut splitter = Splitter::default();
        splitter.feed(br#"{"items":["#, |_| {});
        for _ in 0..1000 {
            splitter.feed(br#"{"a":"#, |_| {});
            assert!(splitter.held() < 20);
            splitter.feed(b"1},", |_| {});
        }
    }
}
