//! What enforces source ranges on the nodes, for a report that is made away from them.

mod census;
mod conclusion;

use std::sync::Arc;

use kube::Client;
use serde::Serialize;

use super::daemons::Search;
use crate::config::STATUS_PORT;
use crate::firewall::SourceRangeMode;
use crate::model::{Object, Parsed, Restriction};

/// A report can do without a node's answer, so it does not wait long for one.
const TIMEOUT_SECONDS: u64 = 5;

/// What serves a node's Services.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Proxy {
    Daemon(SourceRangeMode),
    /// It knows none of our lists, policies and annotations.
    KubeProxy,
}

impl Proxy {
    pub fn mode(self) -> SourceRangeMode {
        match self {
            Self::Daemon(mode) => mode,
            Self::KubeProxy => SourceRangeMode::KubeProxy,
        }
    }

    /// The object as this proxy understands it, if it reads its kind at all.
    pub fn reading_of(self, mut parsed: Parsed) -> Option<Parsed> {
        if self != Self::KubeProxy {
            return Some(parsed);
        }
        if let Some(Object::Service(service)) = &mut parsed.object {
            service.restriction = service.restriction.as_deref().map(as_kube_proxy_reads);
        }
        (!parsed.kind.is_custom()).then_some(parsed)
    }

    /// Completes a phrase such as "open to everyone".
    pub fn whereabouts(self) -> String {
        match self {
            Self::Daemon(mode) => format!("in the mode {}", mode.name()),
            Self::KubeProxy => "on a node without the daemon".into(),
        }
    }
}

/// kube-proxy reads the field, as an allow list of any length, and no annotation.
pub fn as_kube_proxy_reads(restriction: &Restriction) -> Box<Restriction> {
    let mut field = restriction.field.clone();
    if let Some(list) = field.as_mut().filter(|list| list.oversized) {
        Arc::make_mut(list).oversized = false;
    }
    Box::new(Restriction {
        field,
        ..Restriction::default()
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    /// By `--source-range-mode`.
    Given,
    /// For files, which say nothing of the mode.
    Assumed,
    Learnt,
    /// Some node's mode could not be learnt.
    Unknown,
}

#[derive(Debug)]
pub struct Enforcement {
    /// Each that serves some node, or may. There is at least one.
    pub proxies: Vec<Proxy>,
    pub basis: Basis,
    /// A sentence that says which they are, and how that is known.
    pub note: String,
}

/// Where the daemons are, for a command whose own flags are about Services.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct DaemonSearch {
    /// The labels of the daemon's pods, which are asked for their mode [default: as for `fleet`]
    #[arg(long, visible_alias = "selector", value_name = "LABELS")]
    daemon_selector: Option<String>,
    /// The port of their --status-bind-address
    #[arg(long, value_name = "PORT", default_value_t = STATUS_PORT)]
    daemon_port: u16,
}

impl Enforcement {
    pub fn given(mode: SourceRangeMode) -> Self {
        Self {
            proxies: vec![Proxy::Daemon(mode)],
            basis: Basis::Given,
            note: format!(
                "the source-range mode is {}, as given; no daemon was asked",
                mode.name()
            ),
        }
    }

    pub fn for_files() -> Self {
        Self {
            proxies: vec![Proxy::Daemon(SourceRangeMode::Strict)],
            basis: Basis::Assumed,
            note: "files do not tell the source-range mode, so it is taken to be strict; give \
                   another with --source-range-mode"
                .into(),
        }
    }

    /// Asks the daemons. If `node` is one of the cluster's, only what serves that node counts.
    pub async fn learn(client: &Client, flags: &DaemonSearch, node: Option<&str>) -> Self {
        let search = Search {
            selector: flags.daemon_selector.clone(),
            port: flags.daemon_port,
            timeout: TIMEOUT_SECONDS,
        };
        conclusion::of(&census::take(client, &search, node).await)
    }
}

impl Serialize for Enforcement {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let name = |proxy: &Proxy| match proxy {
            Proxy::Daemon(mode) => mode.name(),
            Proxy::KubeProxy => "no-daemon".into(),
        };
        let modes = Vec::from_iter(self.proxies.iter().map(name));
        let json = serde_json::json!({"modes": modes, "basis": self.basis, "note": self.note});
        json.serialize(serializer)
    }
}
