//! Starting kube-sluice or kube-proxy on a node, and talking to it.

use std::ops::{Deref, DerefMut};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use super::api_server::asset;
use super::http::Response;
use super::lab::CLUSTER_CIDR;
use super::process::Process;
use super::wait::{deadline, retry, setting};
use super::{ApiServer, Cluster, Netns, Node};

pub const KUBE_SLUICE: &str = env!("CARGO_BIN_EXE_kube-sluice");
pub const METRICS_PORT: u16 = 10249;
pub const HEALTH_PORT: u16 = 10256;

impl Node {
    /// kube-sluice, with this node's name and the lab's pod network.
    pub fn sluice(&self, cluster: &impl Cluster) -> Launch {
        let launch = self.with_defaults(Launch::bare(&self.netns), cluster);
        launch.args(setting("SLUICE_TEST_FAST_PATH", false).then_some("--fast-path=true"))
    }

    /// The real kube-proxy, in mode `nftables` or `iptables`. It has no sign of readiness in
    /// both families, so follow `start` with [`Lab::settle`](super::Lab::settle).
    pub fn kube_proxy(&self, api: &ApiServer, mode: &str) -> Launch {
        let launch = Launch {
            program: asset("kube-proxy"),
            ready_path: "/livez",
            ..Launch::bare(&self.netns).as_root()
        };
        self.with_defaults(launch, api)
            .arg(format!("--proxy-mode={mode}"))
            .arg("--iptables-min-sync-period=0s")
    }

    fn with_defaults(&self, launch: Launch, cluster: &impl Cluster) -> Launch {
        launch
            .arg(cluster.flag())
            .arg(format!("--hostname-override={}", self.name))
            .arg(format!("--cluster-cidr={CLUSTER_CIDR}"))
            .args(["--conntrack-max-per-core=0", "--oom-score-adj=0"])
    }
}

/// How to start a proxy.
#[derive(Clone)]
pub struct Launch {
    netns: Netns,
    program: PathBuf,
    ready_path: &'static str,
    /// All that the program has, each with its name for `setpriv`. `None` is all of root's.
    capabilities: Option<Vec<(CapabilitySet, &'static str)>>,
    argv0: Option<String>,
    wrapper: Vec<String>,
    args: Vec<String>,
    env: Vec<(String, String)>,
}

impl Launch {
    /// kube-sluice with no arguments, and the capabilities that the manifests grant.
    pub fn bare(netns: &Netns) -> Self {
        Self {
            netns: netns.clone(),
            program: KUBE_SLUICE.into(),
            ready_path: "/readyz",
            capabilities: Some(vec![
                (CapabilitySet::NET_ADMIN, "net_admin"),
                (CapabilitySet::BPF, "bpf"),
            ]),
            argv0: None,
            wrapper: Vec::new(),
            args: Vec::new(),
            env: Vec::new(),
        }
    }

    /// Adds an argument. `--flag=value` replaces an earlier `--flag=…`.
    pub fn arg(mut self, arg: impl Into<String>) -> Self {
        let arg = arg.into();
        if let Some((flag, _)) = arg.split_once('=') {
            self = self.without(flag);
        }
        self.args.push(arg);
        self
    }

    pub fn args(self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    /// Removes `--flag=…`.
    pub fn without(mut self, flag: &str) -> Self {
        let prefix = format!("{flag}=");
        self.args.retain(|arg| !arg.starts_with(&prefix));
        self
    }

    /// Runs another build of kube-sluice, such as an earlier release.
    pub fn program(mut self, path: impl Into<PathBuf>) -> Self {
        self.program = path.into();
        self.without("--fast-path")
    }

    /// As `sudo` runs a command.
    #[expect(clippy::wrong_self_convention, reason = "it is no conversion")]
    pub fn as_root(mut self) -> Self {
        self.capabilities = None;
        self
    }

    /// As the chart's `bpfConntrack` starts it.
    pub fn with_sys_admin(mut self) -> Self {
        let capabilities = self.capabilities.get_or_insert_default();
        capabilities.push((CapabilitySet::SYS_ADMIN, "sys_admin"));
        self
    }

    pub fn unprivileged(mut self) -> Self {
        self.capabilities = Some(Vec::new());
        self
    }

    /// Takes a capability away, by its name for `setpriv`.
    pub fn lacking(mut self, name: &str) -> Self {
        self.capabilities
            .get_or_insert_default()
            .retain(|it| it.1 != name);
        self
    }

    /// The name that it is started by.
    pub fn argv0(mut self, name: &str) -> Self {
        self.argv0 = Some(name.to_owned());
        self
    }

    /// Runs it through a program that executes its arguments, such as `unshare`. That one is root.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.wrapper = wrapper.iter().map(|&word| word.to_owned()).collect();
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// For a run that ends by itself: call `output` on this.
    pub fn command(&self) -> Command {
        let mut wrapper = self.wrapper.clone();
        if let (Some(capabilities), false) = (&self.capabilities, wrapper.is_empty()) {
            let kept = String::from_iter(capabilities.iter().map(|it| format!(",+{}", it.1)));
            wrapper.extend(["setpriv".into(), format!("--bounding-set=-all{kept}")]);
        }
        let mut words = wrapper
            .iter()
            .map(PathBuf::from)
            .chain([self.program.clone()]);
        let mut command = self.netns.command(words.next().unwrap());
        command.args(words).args(&self.args).envs(self.env.clone());
        // `setpriv` could not give the program another name.
        if let (Some(capabilities), true) = (&self.capabilities, wrapper.is_empty()) {
            let kept = CapabilitySet::from_iter(capabilities.iter().map(|it| it.0));
            let unwanted = CapabilitySet::all()
                .iter_names()
                .filter(move |it| !kept.contains(it.1));
            let unwanted = Vec::from_iter(unwanted.map(|it| it.1));
            let limit = move || {
                Ok(unwanted
                    .iter()
                    .try_for_each(|it| remove_capability_from_bounding_set(*it))?)
            };
            // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
            unsafe { command.pre_exec(limit) };
        }
        if let Some(name) = &self.argv0 {
            command.arg0(name);
        }
        command
    }

    pub fn arguments(&self) -> &[String] {
        &self.args
    }

    /// Starts it, and waits for nothing.
    pub fn spawn(&self) -> Daemon {
        Daemon {
            process: Process::spawn(self.command()),
            launch: self.clone(),
        }
    }

    /// Starts it, and waits until `/readyz` passes.
    #[track_caller]
    pub fn start(&self) -> Daemon {
        let mut daemon = self.spawn();
        daemon.wait_until_ready();
        daemon
    }
}

/// A running proxy. Its [`Process`] has the log, signals and exit status.
pub struct Daemon {
    process: Process,
    launch: Launch,
}

impl Daemon {
    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        self.wait_until_ready_within(deadline());
    }

    #[track_caller]
    pub fn wait_until_ready_within(&mut self, limit: std::time::Duration) {
        retry(limit, "the proxy to be ready", || {
            assert_eq!(self.exit_status(), None, "the proxy exited");
            match self.try_get(HEALTH_PORT, self.launch.ready_path) {
                Ok(response) if response.status == 200 => Ok(()),
                other => Err(other),
            }
        });
    }

    /// SIGKILLs it if it still runs, and starts it again with a new log.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        *self = self.launch.start();
    }

    /// A GET from the node's loopback address.
    pub fn try_get(&self, port: u16, path: &str) -> std::io::Result<Response> {
        let address = ([127, 0, 0, 1], port).into();
        self.launch.netns.http_get(address, path)
    }

    /// As [`Daemon::try_get`], waiting for the port to open.
    #[track_caller]
    pub fn get(&self, port: u16, path: &str) -> Response {
        retry(deadline(), path, || self.try_get(port, path))
    }

    /// Scrapes the metrics for [`Response::metric`].
    #[track_caller]
    pub fn metric(&self, selector: &str) -> Option<f64> {
        self.get(METRICS_PORT, "/metrics").metric(selector)
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
