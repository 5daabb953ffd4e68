//! The settings that the daemon runs with, once they are known to be valid.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::file::ConfigFile;
use crate::dataplane::early::EarlySettings;
use crate::host::ConntrackSysctls;
use crate::model::PerFamily;
use crate::plan::Settings;
use crate::source::api::ApiSettings;

#[derive(Debug, Clone)]
pub struct Config {
    pub node_name: String,
    pub input: Input,
    /// Where the last good version of each manifest file is kept.
    pub state_dir: Option<PathBuf>,
    pub policy: Settings,
    /// The pod ranges, whether or not the detector uses them.
    pub cluster_cidrs: PerFamily<Option<IpNet>>,
    /// The bit of the packet mark that asks for masquerading, from 0 to 31.
    pub masquerade_bit: u8,
    /// Whether the kernel is asked to keep every other process from changing our table.
    pub own_tables: bool,
    pub early: EarlySettings,
    pub fast_path: bool,
    /// Denied packets logged per second and Service; zero logs none.
    pub denial_log_rate: u32,
    pub conntrack: ConntrackSysctls,
    /// A change that is pending for twice this long fails `/livez`.
    pub sync_period: Duration,
    pub healthz_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    /// Where the daemon answers its own commands and probes, even while kube-proxy holds the two
    /// addresses above.
    pub status_address: Option<SocketAddr>,
    pub bind_address_hard_fail: bool,
    pub oom_score_adj: Option<i32>,
    /// The same settings as a `KubeProxyConfiguration`, for `--write-config-to` and `/configz`.
    pub document: serde_json::Value,
    /// Every flag with its value or default, sorted by name, for `/flagz`.
    pub flags: Vec<(String, String)>,
    pub(super) file: Option<ConfigFile>,
}

impl Config {
    /// Resolves to the path behind `--config` once that file is edited, which ends the process
    /// as it does kube-proxy's. Without a file it never resolves.
    pub fn file_edited(&self) -> impl Future<Output = PathBuf> + use<> {
        let file = self.file.clone();
        async move {
            match file {
                Some(file) => file.edited().await,
                None => std::future::pending().await,
            }
        }
    }
}

#[derive(Debug, Clone)]
pub enum Input {
    Api(ApiSettings),
    Manifests(PathBuf),
}
