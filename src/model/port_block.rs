//! Port ranges, cut into the aligned blocks that a hash map can look up.

use std::fmt;

use super::{PortRange, Protocol};

/// How many ports a frontend or a Service port stands for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Span {
    /// An entry of `spec.ports`. The others are blocks of a range.
    #[default]
    Declared,
    Of1,
    Of16,
    Of256,
    Of4096,
}

impl Span {
    /// The smallest first, which is the order of lookups.
    pub const BLOCKS: [Self; 4] = [Self::Of1, Self::Of16, Self::Of256, Self::Of4096];

    pub const fn ports(self) -> u16 {
        match self {
            Self::Declared | Self::Of1 => 1,
            Self::Of16 => 16,
            Self::Of256 => 256,
            Self::Of4096 => 4096,
        }
    }

    /// The bits that the ports of one block have in common.
    pub const fn mask(self) -> u16 {
        !(self.ports() - 1)
    }

    pub fn is_block(self) -> bool {
        self != Self::Declared
    }
}

/// Ports of one protocol, each of which goes to the same port of a backend. It is never empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServedRange {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

impl ServedRange {
    pub fn of_block(protocol: Protocol, first: u16, span: Span) -> Self {
        Self {
            protocol,
            first,
            last: first | !span.mask(),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.protocol == other.protocol && self.first <= other.last && other.first <= self.last
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.protocol == other.protocol && self.first <= other.first && other.last <= self.last
    }

    /// What is left of it below `other`, and above.
    pub fn without(self, other: &Self) -> impl Iterator<Item = Self> + use<> {
        if !self.overlaps(other) {
            return [Some(self), None].into_iter().flatten();
        }
        let below = (self.first < other.first).then(|| Self {
            last: other.first - 1,
            ..self
        });
        let above = (other.last < self.last).then(|| Self {
            first: other.last + 1,
            ..self
        });
        [below, above].into_iter().flatten()
    }

    /// The fewest blocks that make it up, in order, each by its first port. There are at most 104.
    pub fn blocks(self) -> impl Iterator<Item = (u16, Span)> {
        let mut next = Some(self.first);
        std::iter::from_fn(move || {
            let port = next?;
            let fits = |span: &Span| port & span.mask() == port && port | !span.mask() <= self.last;
            let span = Span::BLOCKS.into_iter().rfind(fits)?;
            next = port.checked_add(span.ports());
            Some((port, span))
        })
    }

    /// Joins those that touch or overlap, and sorts them.
    pub fn merge(ranges: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let joins = next.protocol == kept.protocol && next.first <= kept.last.saturating_add(1);
            if joins {
                kept.last = kept.last.max(next.last);
            }
            joins
        });
        ranges
    }
}

impl From<ServedRange> for PortRange {
    fn from(range: ServedRange) -> Self {
        Self {
            first: range.first,
            last: range.last,
            protocol: Some(range.protocol),
        }
    }
}

impl fmt::Display for ServedRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.first == self.last {
            true => write!(f, "{}/{}", self.first, self.protocol),
            false => write!(f, "{}-{}/{}", self.first, self.last, self.protocol),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_blocks_of_a_range_hold_each_of_its_ports_once_and_no_other() {
        let mut rng = fastrand::Rng::with_seed(1);
        let drawn = (0..2000).map(|_| (rng.u16(1..), rng.u16(1..)));
        for (a, b) in drawn.chain([(1, 65535), (1, 65534), (65535, 65535), (4096, 8191)]) {
            let range = ServedRange {
                protocol: Protocol::Udp,
                first: a.min(b),
                last: a.max(b),
            };
            let blocks = Vec::from_iter(range.blocks());
            let ports: u32 = blocks.iter().map(|it| u32::from(it.1.ports())).sum();
            assert_eq!(ports, u32::from(range.last - range.first) + 1);
            assert_eq!(
                ServedRange::merge(blocks.iter().map(|it| ServedRange::of_block(
                    range.protocol,
                    it.0,
                    it.1
                ))),
                [range]
            );
            assert!(blocks.len() <= 104, "{range}");
        }
    }
}
