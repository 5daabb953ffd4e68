//! The part of the daemon's configuration that bears on what it reports, and where.

use std::net::SocketAddr;
use std::time::Duration;

use crate::firewall::SourceRangeMode;

#[derive(Debug, Clone)]
pub struct Settings {
    pub node_name: String,
    /// False when Services come from manifest files.
    pub has_api_server: bool,
    pub source_range_mode: SourceRangeMode,
    /// A change that is pending for twice this long fails `/livez`.
    pub sync_period: Duration,
    /// How many packets of known sources are logged per second and Service. Zero turns the
    /// denial log off.
    pub denial_log_rate: u32,
    pub healthz_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub status_address: Option<SocketAddr>,
    /// Whether an address that cannot be bound ends the daemon, or is tried again.
    pub bind_address_hard_fail: bool,
    /// The body of `/configz`, as a `KubeProxyConfiguration`.
    pub document: serde_json::Value,
    /// Every flag's name and value, for `/flagz`.
    pub flags: Vec<(String, String)>,
}

#[cfg(test)]
impl Default for Settings {
    fn default() -> Self {
        Self {
            node_name: "node".into(),
            has_api_server: true,
            source_range_mode: SourceRangeMode::Strict,
            sync_period: Duration::from_secs(30),
            denial_log_rate: 1,
            healthz_address: None,
            metrics_address: None,
            status_address: None,
            bind_address_hard_fail: false,
            document: serde_json::Value::Null,
            flags: Vec::new(),
        }
    }
}
