//! The daemon's flags, as the commands that judge a connection take them.

use std::path::PathBuf;

use clap::{Arg, Args};

use super::fields;
use super::flags::{FieldFlag, Flags};
use super::load::Invocation;
use super::validated::{Config, Input};

/// For commands that judge as the daemon would. They accept its whole command line, and their
/// help shows the part that bears on a packet's fate.
#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None, args_override_self = true, mut_args = for_command)]
pub struct PolicyFlags {
    #[command(flatten)]
    flags: Flags,
}

fn for_command(argument: Arg) -> Arg {
    const DAEMON_ONLY: &[&str] = &[
        "table-",
        "state-dir",
        "status-",
        "early-drop",
        "fast-path",
        "service-metrics",
        "conntrack-",
        "healthz-",
        "metrics-",
        "iptables-",
        "logging-",
        "oom-",
        "denial-",
        "bind-address-hard-fail",
    ];
    match argument.get_long() {
        Some("hostname-override") => argument.visible_alias("node"),
        Some("v") => argument.hide(true),
        Some(name) if DAEMON_ONLY.iter().any(|start| name.starts_with(start)) => {
            argument.hide(true)
        }
        _ => argument,
    }
}

impl PolicyFlags {
    /// Logs the warnings that the daemon would.
    pub fn load(&self) -> anyhow::Result<Config> {
        // A file's kubeconfig is a path inside the daemon's pod, so here the flag wins.
        let mut flags = self.flags.clone();
        let kubeconfig = flags.fields.get(fields::KUBECONFIG).map(PathBuf::from);
        let others = |flag: &FieldFlag| flag.field.path != fields::KUBECONFIG.path;
        flags.fields.0.retain(others);

        let mut loaded = flags.load(Invocation::Sluice)?;
        loaded.log_warnings();
        if let (Input::Api(api), Some(path)) = (&mut loaded.config.input, kubeconfig) {
            api.kubeconfig = Some(path);
        }
        Ok(loaded.config)
    }
}
