//! A fault in one object, in words that are safe to print.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Lapse;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Problem {
    pub reason: Reason,
    /// Such as `spec.loadBalancerSourceRanges[2]`; empty for the object as a whole.
    pub field: String,
    /// The offending text, already passed through [`quote`].
    pub value: Option<String>,
    /// What is wrong, and what follows from it.
    pub message: String,
    pub fix: Option<String>,
    /// Set if the fault lifts a restriction, in a way that the object itself does not show.
    #[serde(skip)]
    pub lapse: Option<Lapse>,
}

/// The variant's name is the reason of an Event, and a field of JSON output.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[value(rename_all = "verbatim")]
pub enum Reason {
    Undecodable,
    InvalidField,
    NoClusterIp,
    InvalidSourceRange,
    TooManySourceRanges,
    InvalidAnnotation,
    NonCanonicalSpelling,
    /// A family, or the whole Service, admits nobody.
    SourceRangesClosed,
    /// A restriction lets through more than its author would think.
    SourceRangesNotEnforced,
    DuplicateObject,
    FrontendConflict,
    FamilyNotServed,
    ExternalIpsNotServed,
    TooManyEndpoints,
    RefusedByKernel,
    UnknownName,
    /// A short prefix length makes a range far wider than its address suggests.
    SourceRangeTooWide,
    /// A SourceRangeList, or a part of one, is named but does not exist.
    MissingList,
    /// A Service is not balanced as it asks to be.
    BalancingDegraded,
    /// NodePorts answer nowhere, because this host's Node is missing.
    NodePortsClosed,
    /// A policy refuses the neighbours of the nodes, among them a cloud's load balancers.
    RefusesNodeNetwork,
    /// The node has no room for the chain or sets that a Service needs.
    OverNodeBudget,
    /// This node's kernel cannot give the limit or the cookies that are asked for.
    FloodDefenceMissing,
    SynFlood,
    /// A Service holds so much of conntrack that its new clients are turned away.
    ConntrackCrowded,
    /// A port range is left out at some address.
    PortRangeNotServed,
    // Only `check` looks for the rest.
    OverriddenByPolicy,
    /// All clients of a load balancer that proxies share the limits of its own addresses.
    LimitBehindProxy,
    RedundantSourceRange,
    SourceRangesBypassed,
    AddressInClusterNetwork,
    DiffersFromKubeProxy,
    SelectsNothing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Warning,
    Error,
}

impl Reason {
    pub fn severity(self) -> Severity {
        match self {
            Self::NoClusterIp
            | Self::NonCanonicalSpelling
            | Self::SourceRangesClosed
            | Self::SourceRangesNotEnforced
            | Self::FamilyNotServed
            | Self::ExternalIpsNotServed
            | Self::UnknownName
            | Self::SourceRangeTooWide
            | Self::MissingList
            | Self::BalancingDegraded
            | Self::NodePortsClosed
            | Self::RefusesNodeNetwork
            | Self::OverNodeBudget
            | Self::FloodDefenceMissing
            | Self::SynFlood
            | Self::ConntrackCrowded
            | Self::PortRangeNotServed
            | Self::OverriddenByPolicy
            | Self::LimitBehindProxy
            | Self::RedundantSourceRange
            | Self::SourceRangesBypassed
            | Self::AddressInClusterNetwork
            | Self::DiffersFromKubeProxy
            | Self::SelectsNothing
            | Self::TooManyEndpoints => Severity::Warning,
            _ => Severity::Error,
        }
    }
}

impl Problem {
    pub fn new(reason: Reason, field: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            reason,
            field: field.into(),
            value: None,
            message: message.into(),
            fix: None,
            lapse: None,
        }
    }

    pub fn with_value(self, text: &str) -> Self {
        Self {
            value: Some(quote(text)),
            ..self
        }
    }

    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field)?;
        }
        if let Some(value) = &self.value {
            write!(f, "{value}: ")?;
        }
        f.write_str(&self.message)?;
        match &self.fix {
            Some(fix) => write!(f, "; {fix}"),
            None => Ok(()),
        }
    }
}

/// A user's text in double quotes, escaped and shortened.
pub fn quote(text: &str) -> String {
    const LONGEST: usize = 80;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
