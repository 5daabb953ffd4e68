//! The flags: our own, and kube-proxy's as Go reads them.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::fields::{self, Field};
use super::ports::STATUS_PORT;
use super::shape::{Shape, switch};
use crate::dataplane::early::{EarlyKind, HardwareOffload};
use crate::firewall::SourceRangeMode;
use crate::model::Selector;
use crate::source::api::EndpointsApi;

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None)]
pub struct Flags {
    // This comes first, because each later field takes its value out of the matches.
    #[command(flatten)]
    pub(super) values: FlagValues,
    /// Serve the Services in this file or folder, with no API server
    #[arg(long, value_name = "PATH")]
    pub(super) manifests: Option<PathBuf>,
    /// With --manifests, where each file's last good version is kept across restarts [default:
    /// $STATE_DIRECTORY]
    #[arg(long, value_name = "FOLDER")]
    pub(super) state_dir: Option<PathBuf>,
    /// Which objects give the endpoints
    #[arg(long, value_name = "API", value_enum, default_value_t)]
    pub(super) endpoints_api: EndpointsApi,
    /// How source ranges are read [default: strict, or audit when started as `kube-proxy`]
    #[arg(long, value_name = "MODE")]
    pub(super) source_range_mode: Option<SourceRangeMode>,
    /// The ranges that the cluster's nodes are in, which policies never refuse [default: the
    /// address of every Node, which takes a watch on all of them]
    #[arg(long, value_name = "LIST")]
    pub(super) node_cidrs: Vec<String>,
    /// Count the new connections of each Service
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse_switch)]
    pub(super) service_metrics: Option<bool>,
    /// Count them only for the Services with these labels, such as `tier=edge,!internal`
    #[arg(long, value_name = "SELECTOR")]
    pub(super) service_metrics_selector: Option<Selector>,
    /// Whether other programs are kept from changing or flushing kube-sluice's table
    #[arg(long, value_name = "MODE", value_enum, default_value_t)]
    pub(super) table_ownership: TableOwnership,
    /// Where denied packets are dropped on arrival: auto, none, or names that may hold * and ?
    #[arg(long, value_name = "NAMES", default_value = "auto")]
    pub(super) ingress_interfaces: String,
    /// How they are dropped there. A kind that cannot be had gives way to nftables
    #[arg(long, value_name = "KIND", value_enum, default_value_t)]
    pub(super) early_drop: EarlyKind,
    /// Drop all of a denied source's packets on arrival, and not only those that open a connection
    #[arg(long, action = ArgAction::Set, default_value_t = false, hide_default_value = true)]
    #[arg(value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse_switch)]
    pub(super) early_drop_stateless: bool,
    /// Whether the network card drops denied packets itself
    #[arg(long, value_name = "MODE", value_enum, default_value_t)]
    pub(super) hardware_offload: HardwareOffload,
    /// The most rules that one card is asked to hold
    #[arg(long, value_name = "RULES", default_value_t = 1024)]
    pub(super) hardware_offload_budget: usize,
    /// Forward the packets of open connections in BPF, past conntrack and the forward chain
    #[arg(long, action = ArgAction::Set, default_value_t = false, hide_default_value = true)]
    #[arg(value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = parse_switch)]
    pub(super) fast_path: bool,
    /// Denied packets to log per second and Service; 0 logs none
    #[arg(long, value_name = "RATE", default_value_t = 0)]
    pub(super) denial_log_rate: u32,
    /// Where `status`, `explain` and the pod's probes reach the daemon; empty for nowhere
    #[arg(long, value_name = "ADDRESS", default_value = format!("127.0.0.1:{STATUS_PORT}"))]
    pub(super) status_bind_address: String,

    /// A KubeProxyConfiguration. It overrides the flags that have a field in it, except
    /// --hostname-override and those for logging
    #[arg(long, value_name = "FILE", help_heading = KUBE_PROXY)]
    pub(super) config: Option<PathBuf>,
    /// The API server's address, overriding the kubeconfig's
    #[arg(long, value_name = "URL", help_heading = KUBE_PROXY)]
    pub(super) master: Option<String>,
    #[command(flatten)]
    pub(super) fields: FieldFlags,
    #[arg(long, alias = "healthz_port", hide = true)]
    pub(super) healthz_port: Option<u16>,
    #[arg(long, alias = "metrics_port", hide = true)]
    pub(super) metrics_port: Option<u16>,
    #[arg(long = "boot-id-file", alias = "boot_id_file", hide = true)]
    _boot_id_file: Option<String>,
    #[arg(long = "machine-id-file", alias = "machine_id_file", hide = true)]
    _machine_id_file: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, clap::ValueEnum)]
pub(super) enum TableOwnership {
    /// Where the kernel can keep the table after the daemon exits
    #[default]
    Auto,
    /// Never; a change by another program is repaired instead
    Off,
}

impl Flags {
    pub(super) fn parse(
        args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    ) -> Result<Self, clap::Error> {
        let command = Self::augment_args(Command::default()).no_binary_name(true);
        Self::from_arg_matches(&command.try_get_matches_from(args)?)
    }
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    switch(text).ok_or("must be true or false")
}

const KUBE_PROXY: &str = "kube-proxy's options";

/// The text given for each of kube-proxy's fields. It is read later, so that every fault can be
/// reported at once.
#[derive(Debug, Clone)]
pub(super) struct FieldFlags(pub Vec<FieldFlag>);

#[derive(Debug, Clone)]
pub(super) struct FieldFlag {
    pub field: &'static Field,
    pub name: &'static str,
    pub text: String,
}

impl FieldFlags {
    pub fn get(&self, field: &Field) -> Option<&str> {
        let flag = self.0.iter().find(|flag| flag.field.path == field.path)?;
        Some(&flag.text)
    }
}

impl Args for FieldFlags {
    fn augment_args(command: Command) -> Command {
        command.args(fields::ALL.iter().filter_map(|field| argument(field)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for FieldFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = fields::ALL.iter().filter_map(|&field| {
            let name = field.flag?;
            let mut values = matches.get_many::<String>(name)?.map(String::as_str);
            let text = match field.shape {
                Shape::List | Shape::Gates => values.collect::<Vec<_>>().join(","),
                _ => values.next_back()?.to_owned(),
            };
            Some(FieldFlag { field, name, text })
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// The name of every flag in [`Flags`], with the text that it was given or its default. As in
/// kube-proxy's `/flagz`, the configuration file has no part in it.
#[derive(Debug, Clone)]
pub(super) struct FlagValues(pub Vec<(String, String)>);

impl Args for FlagValues {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl FromArgMatches for FlagValues {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = FieldFlags::from_arg_matches(matches)?;
        let command = Flags::augment_args(Command::default());
        let values = command.get_arguments().filter_map(|argument| {
            let name = argument.get_long()?;
            let value = match fields::ALL.iter().find(|field| field.flag == Some(name)) {
                Some(field) => given.get(field).unwrap_or(field.default).to_owned(),
                None => {
                    let given = matches.get_raw(argument.get_id().as_str());
                    let texts = given.into_iter().flatten().map(OsStr::to_string_lossy);
                    texts.collect::<Vec<_>>().join(",")
                }
            };
            Some((name.to_owned(), value))
        });
        let mut values: Vec<_> = values.collect();
        values.sort();
        Ok(Self(values))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|values| *self = values)
    }
}

fn argument(field: &Field) -> Option<Arg> {
    let name = field.flag?;
    let mut argument = Arg::new(name)
        .long(name)
        .action(ArgAction::Append)
        .help_heading(KUBE_PROXY);
    if name.contains('-') {
        argument = argument.alias(name.replace('-', "_"));
    }
    if field.path == fields::VERBOSITY.path {
        argument = argument.short('v');
    }
    argument = match (field.help, field.default) {
        (None, _) => argument.hide(true),
        (Some(help), "" | "false") => argument.help(help),
        (Some(help), default) => argument.help(format!("{help} [default: {default}]")),
    };
    Some(match field.shape {
        Shape::Switch => go_switch(argument),
        Shape::Integer(..) | Shape::Rate => argument.value_name("N").allow_hyphen_values(true),
        Shape::Period | Shape::Timeout => argument.value_name("TIME").allow_hyphen_values(true),
        Shape::List | Shape::Gates => argument.value_name("LIST"),
        Shape::Text | Shape::Opaque => argument.value_name("VALUE"),
    })
}

/// Go's switches are `--flag` or `--flag=false`, and never take the next word.
pub fn go_switch(argument: Arg) -> Arg {
    argument
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
}
