//! Edits a table of iptables-legacy, by handing the kernel a whole new one.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use super::{
    ALIGNMENT, EXTENSION_HEADER, HOOKS, Layout, LegacyTable, MARKER, Placed, RETURN, Role, request,
};
use crate::model::Family;
use crate::netlink::firewall::{Action, Edit, Extension, Extent, Listing, NewRule};

const SET_REPLACE: i32 = 64;
const SET_ADD_COUNTERS: i32 = 65;
/// A count of packets, and one of bytes.
const COUNTERS: usize = 16;
const ACCEPT: i32 = -libc::NF_ACCEPT - 1;
/// Every iptables-legacy command holds this while it reads, changes and replaces a table.
const LOCK_FILE: &str = "/run/xtables.lock";

impl LegacyTable {
    /// Reads the table under iptables' lock, and makes the edit that `decide` asks for.
    ///
    /// A container may lack the lock file. The kernel then still refuses the new table if
    /// another program has changed the number of rules since it was read.
    pub fn edit(
        family: Family,
        extent: Extent,
        decide: impl Fn(&Listing) -> Edit,
    ) -> io::Result<()> {
        let lock = File::open(LOCK_FILE).ok();
        lock.as_ref().map(File::try_lock).transpose()?;
        match Self::read(family, extent.table)? {
            Some(table) => table.replace(&decide(&table.list(extent))),
            None => Ok(()),
        }
    }

    fn replace(&self, edit: &Edit) -> io::Result<()> {
        let removed_chains = self.removable_chains(edit);
        let mut block = Vec::with_capacity(self.block.len());
        // For each old offset, where to go on instead, and where that entry itself now is.
        let mut successors = HashMap::new();
        let mut moved = HashMap::new();
        let mut jumps = Vec::new();
        // For each new entry, the old entry whose counters it keeps.
        let mut origins = Vec::new();
        for (index, placed) in self.entries_in_chains().into_iter().enumerate() {
            let entry = &placed.entry;
            successors.insert(entry.offset, block.len() as u32);
            for new in self.new_entries_before(&placed, edit) {
                block.extend(new);
                origins.push(None);
            }
            let is_deleted = edit
                .deletions
                .iter()
                .any(|it| it.id == u64::from(entry.offset));
            if is_deleted || removed_chains.contains(&&placed.chain) {
                continue;
            }
            moved.insert(entry.offset, block.len() as u32);
            if let Some(Ok(destination)) = entry.verdict().map(u32::try_from) {
                jumps.push((
                    block.len() + entry.target_at + EXTENSION_HEADER,
                    destination,
                ));
            }
            block.extend(entry.bytes);
            origins.push(Some(index));
        }
        let renumber =
            |map: &HashMap<u32, u32>, offset| map.get(&offset).copied().unwrap_or(offset);
        for (at, destination) in jumps {
            block[at..][..4].copy_from_slice(&renumber(&successors, destination).to_ne_bytes());
        }

        let old_count = self.entries().count();
        let mut old_counters = vec![0_u8; old_count * COUNTERS];
        let mut words = vec![self.valid_hooks, origins.len() as u32, block.len() as u32];
        words.extend(self.starts.map(|start| renumber(&successors, start)));
        words.extend(self.policies.map(|policy| renumber(&moved, policy)));
        words.push(old_count as u32);
        let mut replacement = request(&self.name, &words);
        replacement.extend(old_counters.as_mut_ptr().expose_provenance().to_ne_bytes());
        // SAFETY: the request points to room for as many counters as it declares.
        unsafe { self.set(SET_REPLACE, replacement, &block) }?;

        // A new table counts from zero, and the kernel has handed back what the old one counted.
        let kept = |origin: &Option<usize>| match origin {
            Some(index) => &old_counters[index * COUNTERS..][..COUNTERS],
            None => &[0; COUNTERS],
        };
        let counters: Vec<u8> = origins.iter().flat_map(kept).copied().collect();
        let addition = request(&self.name, &[origins.len() as u32]);
        // SAFETY: this request holds no pointer.
        unsafe { self.set(SET_ADD_COUNTERS, addition, &counters) }
    }

    /// # Safety
    ///
    /// The kernel writes through any pointer that `option` defines in `request`.
    unsafe fn set(&self, option: i32, mut request: Vec<u8>, tail: &[u8]) -> io::Result<()> {
        request.resize(request.len().next_multiple_of(ALIGNMENT), 0);
        request.extend(tail);
        let value = request.as_ptr().cast();
        let length = request.len() as libc::socklen_t;
        let descriptor = self.socket.as_raw_fd();
        let level = Layout::of(self.family).level;
        // SAFETY: `value` points to `length` bytes, and the caller answers for what they hold.
        let code = unsafe { libc::setsockopt(descriptor, level, option, value, length) };
        Ok(nix::Error::result(code).map(drop)?)
    }

    /// Those of the unwanted chains that are not built in, and that no remaining rule is in or
    /// jumps to.
    fn removable_chains<'a>(&self, edit: &'a Edit) -> Vec<&'a String> {
        let mut remaining = self.rules();
        remaining.retain(|rule| !edit.deletions.contains(rule));
        let is_used = |chain: &String| {
            let jump = Action::Jump(chain.clone());
            remaining
                .iter()
                .any(|it| it.chain == *chain || it.action == jump)
        };
        let unwanted = edit.unwanted_chains.iter();
        unwanted
            .filter(|it| !HOOKS.contains(&it.as_str()) && !is_used(it))
            .collect()
    }

    fn new_entries_before(&self, next: &Placed, edit: &Edit) -> Vec<Vec<u8>> {
        let rule = |rule: &NewRule| {
            let target = rule
                .target
                .clone()
                .unwrap_or_else(|| standard_target(ACCEPT));
            self.new_entry(&rule.matches, &target)
        };
        if next.role == Role::Marker && next.chain == MARKER {
            let mut entries = Vec::new();
            for &chain in &edit.new_chains {
                let marker = Extension {
                    name: MARKER.into(),
                    revision: 0,
                    data: request(chain, &[]),
                };
                entries.push(self.new_entry(&[], &marker));
                entries.extend(
                    edit.additions
                        .iter()
                        .filter(|it| it.place.chain == chain)
                        .map(rule),
                );
                entries.push(self.new_entry(&[], &standard_target(RETURN)));
            }
            return entries;
        }
        let goes_here = |new: &&NewRule| match new.place.before {
            Some(id) => id == u64::from(next.entry.offset),
            None => next.role == Role::End && next.chain == new.place.chain,
        };
        edit.additions.iter().filter(goes_here).map(rule).collect()
    }

    fn new_entry(&self, matches: &[Extension], target: &Extension) -> Vec<u8> {
        let layout = Layout::of(self.family);
        let mut entry = vec![0; layout.matches_at];
        for extension in matches {
            write_extension(&mut entry, extension);
        }
        let target_at = entry.len() as u16;
        write_extension(&mut entry, target);
        let offsets = [target_at, entry.len() as u16].map(u16::to_ne_bytes);
        entry[layout.target_offset_at..][..4].copy_from_slice(offsets.as_flattened());
        entry
    }
}

fn standard_target(verdict: i32) -> Extension {
    let mut data = verdict.to_ne_bytes().to_vec();
    data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
    Extension {
        name: String::new(),
        revision: 0,
        data,
    }
}

fn write_extension(entry: &mut Vec<u8>, extension: &Extension) {
    let start = entry.len();
    entry.extend(((EXTENSION_HEADER + extension.data.len()) as u16).to_ne_bytes());
    entry.extend(extension.name.as_bytes());
    entry.resize(start + EXTENSION_HEADER - 1, 0);
    entry.push(extension.revision);
    entry.extend(&extension.data);
}
