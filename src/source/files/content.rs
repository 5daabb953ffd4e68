//! The objects in one file's text, or what can be saved of them.

use std::collections::BTreeSet;

use super::damage::{self, Damage};
use super::fault::Fault;
use super::manifest::{Document, documents};
use crate::model::{Kind, Parsed};

/// The objects of one file, each with its line.
pub type Content = Vec<(usize, Parsed)>;

/// A version of a file that must not replace a good one.
#[derive(Debug)]
pub struct Broken {
    pub fault: Fault,
    /// The fault hides which object it is in, so that may be a Service.
    pub hides_an_object: bool,
    /// The objects that no fault touches.
    pub sound: Content,
    /// Lists, policies and Namespaces that may restrict less than their author meant.
    pub damaged: Content,
}

impl Broken {
    pub fn whole_file(fault: Fault) -> Self {
        Self {
            fault,
            hides_an_object: true,
            sound: Content::new(),
            damaged: Content::new(),
        }
    }
}

pub fn content(bytes: &[u8], node_name: &str) -> Result<Content, Broken> {
    let mut sound = Content::new();
    let mut damaged = Content::new();
    let mut first_damage = None;
    let mut faults = Vec::new();
    documents(bytes, |document| {
        match document.and_then(|found| decode(found, node_name)) {
            Ok((line, parsed, None)) => sound.push((line, parsed)),
            Ok((line, mut parsed, Some(damage))) => {
                if damage.is_total {
                    parsed.object = None;
                }
                damaged.push((line, parsed));
                first_damage.get_or_insert(damage.fault);
            }
            Err(fault) => faults.push(fault),
        }
    });
    let Some(fault) = faults.first().cloned().or(first_damage) else {
        return Ok(sound);
    };

    // An object beside a syntax error may have lost its last lines, and its restriction with them.
    let separators = separator_lines(bytes);
    let document_at = |line: usize| separators.partition_point(|&separator| separator < line);
    let fault_lines = faults.iter().filter_map(|fault| fault.line);
    let spoilt = BTreeSet::from_iter(fault_lines.map(document_at));
    sound.retain(|(line, _)| !spoilt.contains(&document_at(*line)));
    damaged.retain(|(line, _)| !spoilt.contains(&document_at(*line)));
    Err(Broken {
        fault,
        hides_an_object: !faults.is_empty(),
        sound,
        damaged,
    })
}

/// The object's line, the object, and any damage to it.
fn decode(
    mut document: Document,
    node_name: &str,
) -> Result<(usize, Parsed, Option<Damage>), Fault> {
    let mut parsed = document.decode(node_name)?;
    // Another host's Node matters only for its addresses, which policies exempt.
    if parsed.kind == Kind::Node && parsed.id.name != node_name {
        document.kind = Kind::PeerNode;
        parsed = document.decode(node_name)?;
    }
    let damage = damage::find(&parsed, &document.tree);
    Ok((document.tree.line, parsed, damage))
}

/// The numbers of the lines that hold nothing but `---` and perhaps a comment.
fn separator_lines(bytes: &[u8]) -> Vec<usize> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let is_separator = |line: &str| line.split(" #").next().map(str::trim_end) == Some("---");
    (1..)
        .zip(text.lines())
        .filter(|(_, line)| is_separator(line))
        .map(|(number, _)| number)
        .collect()
}
