//! What is in a namespace's nftables, as the real `nft` reads it.

use std::collections::BTreeSet;

use nftables::helper::{DEFAULT_NFT, get_current_ruleset_raw};
use serde_json::Value;

use super::Netns;
use super::wait::{deadline, retry};

/// The table that holds the rules, unless its ownership has had to change.
pub const TABLE: &str = "inet kube-sluice-v2";
/// Lets a test edit or flush the table of a running daemon.
pub const UNOWNED: &str = "--table-ownership=off";

impl Netns {
    /// Each table, chain, rule, set, map and counter in kube-sluice's tables, with its kind.
    pub fn sluice_objects(&self) -> Vec<(String, Value)> {
        let listing = self.run(|| get_current_ruleset_raw(DEFAULT_NFT, ["list", "ruleset"]));
        let listing: Value = serde_json::from_str(&listing.unwrap()).unwrap();
        let entries = listing["nftables"].as_array().unwrap().iter();
        entries
            .flat_map(|entry| entry.as_object().unwrap().clone())
            .filter(|(kind, object)| {
                let table = &object[if kind == "table" { "name" } else { "table" }];
                table
                    .as_str()
                    .is_some_and(|name| name.starts_with("kube-sluice"))
            })
            .collect()
    }

    /// What decides a packet's fate in kube-sluice's tables.
    pub fn forwarding(&self) -> Forwarding {
        let listing = self.exec("nft", &["--stateless", "list", "ruleset"], "");
        // Each load copies the sets that have timeouts, and numbers the copy.
        let unnumbered = |word| match str::contains(word, "timed4/") || word.contains("timed6/") {
            true => word.trim_end_matches(char::is_numeric),
            false => word,
        };
        let listing = Vec::from_iter(listing.split(' ').map(unnumbered)).join(" ");
        let blocks = blocks(&listing);
        let mut facts = BTreeSet::new();
        for block in &blocks {
            block.add_facts(&blocks, &mut facts);
        }
        Forwarding(facts)
    }

    /// Waits until [`Netns::forwarding`] is as expected, or fails with the difference.
    #[track_caller]
    pub fn wait_for_forwarding(&self, what: &str, expected: &Forwarding) {
        retry(deadline(), what, || self.forwarding().same_as(expected));
    }
}

/// A chain, set, map or counter in `nft`'s listing.
struct Block<'a> {
    name: &'a str,
    lines: Vec<&'a str>,
}

fn blocks(listing: &str) -> Vec<Block<'_>> {
    let (mut table, mut blocks) = ("", Vec::<Block>::new());
    for line in listing.lines() {
        let text = line.trim().trim_end_matches(" {");
        match line.len() - line.trim_start_matches('\t').len() {
            _ if text.is_empty() || text == "}" => {}
            0 => table = text,
            _ if !table.contains(" kube-sluice-v2") => {}
            1 => blocks.push(Block {
                name: text.rsplit(' ').next().unwrap(),
                lines: Vec::new(),
            }),
            _ => blocks.last_mut().unwrap().lines.push(text),
        }
    }
    blocks
}

/// An id in the table, and apart from it its extra bits. `nft` prints it as a class.
fn id(word: &str) -> Option<(u32, u32)> {
    let (high, low) = word.split_once(':').filter(|(high, _)| high.len() == 4)?;
    let value = u32::from_str_radix(high, 16).ok()? << 16 | u32::from_str_radix(low, 16).ok()?;
    Some((value & 0xc07f_ffff, value & !0xc07f_ffff)).filter(|(id, _)| *id >= 0xc000_0010)
}

/// All that the table holds under an id. Ids depend on history, and this does not.
fn meaning(wanted: u32, blocks: &[Block]) -> String {
    let is_it = |word: &str| id(word).is_some_and(|(id, _)| id == wanted);
    let mut parts = BTreeSet::new();
    for block in blocks.iter().filter(|block| block.is_keyed_by_id()) {
        for element in block.elements() {
            let (key, value) = element.split_once(" : ").unwrap_or((&element, ""));
            if !key.split(' ').any(is_it) {
                continue;
            }
            let key = Vec::from_iter(key.split(' ').filter(|word| !is_it(word))).join(" ");
            let chain = value
                .strip_prefix("goto ")
                .and_then(|name| blocks.iter().find(|it| it.name == name));
            match chain {
                Some(fence) => parts.insert(fence.lines.join("; ")),
                // Which backend has which slot depends on history; slots and backends do not.
                None if block.name.starts_with("backends") => {
                    parts.insert(format!("slot {key}")) | parts.insert(value.to_owned())
                }
                // These give the pool's own id back, with other bits.
                None if is_it(value) => {
                    parts.insert(format!("{} {:x?}", block.name, id(value).map(|it| it.1)))
                }
                None => parts.insert(format!("{} {key} {}", block.name, spell(value, blocks))),
            };
        }
    }
    format!("{parts:?}")
}

fn spell(value: &str, blocks: &[Block]) -> String {
    id(value).map_or_else(
        || value.to_owned(),
        |(id, flags)| format!("{flags:x} {}", meaning(id, blocks)),
    )
}

impl Block<'_> {
    fn elements(&self) -> Vec<String> {
        let body = self.lines.join(" ");
        let elements = body.split_once("elements = {").unwrap_or_default().1;
        let elements = elements.trim_end_matches('}').split(',').map(str::trim);
        elements
            .filter(|it| !it.is_empty())
            .map(String::from)
            .collect()
    }

    fn is_filled_by_packets(&self) -> bool {
        let counts_connections = ["source-connections", "shared-connections"];
        counts_connections
            .iter()
            .any(|it| self.name.starts_with(it))
            || (self.lines.iter()).any(|line| line.starts_with("flags") && line.contains("timeout"))
    }

    fn is_keyed_by_id(&self) -> bool {
        let key = self
            .lines
            .first()
            .and_then(|line| line.split(" : ").next())
            .unwrap_or_default();
        let is_fixed = self.name.contains("pinnable") || self.name == "pin-timeouts";
        (key.contains("classid") || key.contains("meta priority"))
            && key.starts_with("type")
            && !is_fixed
            && !self.is_filled_by_packets()
    }

    fn add_facts(&self, blocks: &[Block], facts: &mut BTreeSet<String>) {
        if self.name.contains("/_nodes/") {
            return;
        }
        let name = match self.name.split_once(['-', '/']) {
            // The rest is the interface's index, an id, or a digest of the host's own addresses.
            Some((kind @ ("ingress" | "fence" | "limiter" | "ranges4" | "ranges6"), _)) => kind,
            _ => self.name,
        };
        let count = blocks.iter().filter(|it| it.name.starts_with(name)).count();
        let mut add = |fact: String| facts.insert(format!("{name}: {fact}"));
        add(format!("{count} of this name"));
        if ["fence", "limiter"].contains(&name)
            || name.starts_with("ranges")
            || self.is_filled_by_packets()
        {
            return;
        }
        for (position, line) in self
            .lines
            .iter()
            .take_while(|it| !it.starts_with("elements"))
            .enumerate()
        {
            let words = line
                .split(' ')
                .filter(|word| !word.starts_with("@ranges") && !word.contains("/_nodes/"));
            add(format!("{position} {}", Vec::from_iter(words).join(" ")));
        }
        let elements = self.elements();
        if self.is_keyed_by_id() {
            add(format!("{} elements", elements.len()));
            return;
        }
        for element in elements {
            match element
                .split_once(" : ")
                .filter(|_| !name.contains("sticky"))
            {
                Some((key, value)) => add(format!("{key} to {}", spell(value, blocks))),
                None => add(element),
            };
        }
    }
}

/// A ruleset less its handles, counts, ids and order of backends, and less its affinity pins and
/// the host's own addresses.
pub struct Forwarding(BTreeSet<String>);

impl Forwarding {
    /// The error holds the first few differences.
    pub fn same_as(&self, expected: &Self) -> Result<(), Vec<String>> {
        let extra = self.0.difference(&expected.0).map(|fact| ("extra", fact));
        let missing = expected.0.difference(&self.0).map(|fact| ("missing", fact));
        let differences: Vec<_> = (extra.take(6).chain(missing.take(6)))
            .map(|(side, fact)| format!("{side}: {fact}"))
            .collect();
        if differences.is_empty() {
            Ok(())
        } else {
            Err(differences)
        }
    }
}
