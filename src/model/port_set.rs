//! The ports of a Service that a restriction is limited to.

use std::fmt;
use std::sync::Arc;

use super::Protocol;

/// What tells a port from its Service's others.
pub type PortKey = (Protocol, u16);

/// They stand for a Service's `port`, and so for its NodePort too. The default is every port.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PortSet(Arc<[PortRange]>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
    /// `None` is every protocol.
    pub protocol: Option<Protocol>,
}

impl PortSet {
    /// No range at all means every port.
    pub fn new(mut ranges: Vec<PortRange>) -> Self {
        ranges.sort_unstable();
        ranges.dedup();
        Self(ranges.into())
    }

    pub fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, (protocol, port): PortKey) -> bool {
        self.is_all()
            || self.0.iter().any(|range| {
                (range.first..=range.last).contains(&port)
                    && range.protocol.is_none_or(|it| it == protocol)
            })
    }

    pub fn ranges(&self) -> &[PortRange] {
        &self.0
    }

    /// Such as `22/TCP` or `8000-9000`. There are none for every port.
    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(ToString::to_string).collect()
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.last != self.first {
            write!(f, "-{}", self.last)?;
        }
        match self.protocol {
            Some(protocol) => write!(f, "/{protocol}"),
            None => Ok(()),
        }
    }
}
