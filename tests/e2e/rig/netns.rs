//! Anonymous network namespaces, and running code and programs in them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::{prctl, signal::Signal, socket::LinkAddr};
use tokio::runtime::{Builder, Runtime};

/// A network namespace. It ends with its last clone, socket and process.
#[derive(Clone)]
pub struct Netns {
    file: Arc<File>,
    ports_used: Arc<AtomicU32>,
}

impl Netns {
    /// An empty namespace with loopback up, which neither delays addresses nor limits ICMP.
    pub fn new() -> Self {
        let _back = Return::here();
        unshare(CloneFlags::CLONE_NEWNET)
            .expect("these tests make network namespaces: run them through scripts/test");
        Self::adopt(current())
    }

    /// As [`Netns::new`], for an empty namespace that another process made.
    pub fn adopt(file: File) -> Self {
        let netns = Self {
            file: Arc::new(file),
            ports_used: Arc::default(),
        };
        for scope in ["all", "default"] {
            netns.sysctl(&format!("ipv6/conf/{scope}/accept_dad"), "0");
            netns.sysctl(&format!("ipv4/conf/{scope}/send_redirects"), "0");
            netns.sysctl(&format!("ipv4/conf/{scope}/rp_filter"), "0");
        }
        netns.sysctl("ipv4/icmp_ratemask", "0");
        netns.sysctl("ipv6/icmp/ratemask", "\n");
        netns.ip("link set lo up");
        netns
    }

    /// Moves the calling thread in for good.
    pub fn enter(&self) {
        setns(&self.file, CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Its tasks run inside.
    pub fn runtime(&self) -> Runtime {
        let inside = self.clone();
        Builder::new_multi_thread()
            .worker_threads(1)
            .on_thread_start(move || inside.enter())
            .enable_all()
            .build()
            .unwrap()
    }

    /// Runs a closure inside. Sockets that it opens stay inside, wherever they are used.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let _back = Return::here();
        self.enter();
        work()
    }

    /// What to write after `netns` in an `ip link` command.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    /// A command that runs inside, and is killed when the thread that spawns it ends.
    ///
    /// Its `/sys` is this namespace's, and read-only: module parameters are machine-wide.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let file = self.file.clone();
        let mut command = Command::new(program);
        let enter = move || {
            let none = None::<&str>;
            setns(&file, CloneFlags::CLONE_NEWNET)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
            let sysfs = Some("sysfs");
            mount(sysfs, "/sys", sysfs, MsFlags::MS_RDONLY, none)?;
            Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
        };
        // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(enter) };
        command
    }

    /// Runs a program that must succeed, with `input` on its standard input, for its output.
    #[track_caller]
    pub fn exec(&self, program: &str, args: &[&str], input: &str) -> String {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input.as_bytes()).unwrap();
        stdin.rewind().unwrap();
        let output = match self.command(program).args(args).stdin(stdin).output() {
            Ok(output) => output,
            Err(error) => panic!("cannot run {program} (scripts/test installs it): {error}"),
        };
        assert!(
            output.status.success(),
            "{program} {args:?}: {}\n{}\ninput: {input:.2000}",
            output.status,
            String::from_utf8_lossy(&output.stderr),
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Runs `ip` commands, one to a line and without the leading `ip`.
    #[track_caller]
    pub fn ip(&self, commands: &str) -> String {
        self.exec("ip", &["-batch", "-"], commands)
    }

    /// The same for `tc`.
    #[track_caller]
    pub fn tc(&self, commands: &str) -> String {
        self.exec("tc", &["-batch", "-"], commands)
    }

    /// Runs an `nft` command, for the packets of the first counter that it prints.
    #[track_caller]
    pub fn nft_packets(&self, command: &str) -> u64 {
        let listing = self.nft(command);
        let mut words = listing.split_whitespace().skip_while(|it| *it != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }

    /// Runs an `nft` script as one transaction, such as `list ruleset` or `flush ruleset`.
    #[track_caller]
    pub fn nft(&self, script: &str) -> String {
        self.exec("nft", &["-f", "-"], &format!("{script}\n"))
    }

    /// Lists all `sets` or all `chains`, without their contents.
    pub fn nft_names(&self, what: &str) -> String {
        self.exec("nft", &["--terse", "list", what], "")
    }

    /// How many there are of a `set` or a `chain`.
    pub fn nft_count(&self, what: &str) -> usize {
        let listing = self.nft_names(&format!("{what}s"));
        listing.matches(&format!("\t{what} ")).count()
    }

    /// Writes a file below `/proc/sys/net`, such as `ipv4/ip_forward`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.run(|| std::fs::write(format!("/proc/sys/net/{name}"), value))
            .unwrap_or_else(|error| panic!("cannot set {name}: {error}"));
    }

    /// Reads such a file that holds one number.
    pub fn read_sysctl(&self, name: &str) -> u32 {
        let text = self.run(|| std::fs::read_to_string(format!("/proc/sys/net/{name}")));
        let text = text.unwrap_or_else(|error| panic!("cannot read {name}: {error}"));
        text.trim().parse().unwrap()
    }

    pub fn conntrack_entries(&self) -> u32 {
        self.read_sysctl("netfilter/nf_conntrack_count")
    }

    /// A link's hardware address and index.
    pub fn link_address(&self, name: &str) -> LinkAddr {
        let addresses = self.run(nix::ifaddrs::getifaddrs).unwrap();
        let mut named = addresses.filter(|it| it.interface_name == name);
        let found = named.find_map(|it| it.address?.as_link_addr().copied());
        found.unwrap_or_else(|| panic!("no interface {name}"))
    }

    /// Joins two namespaces by a veth pair, with both ends up.
    pub fn link(&self, name: &str, peer: &Netns, peer_name: &str) {
        // The kernel reports the carrier up to a second late when both ends have one index.
        static INDEX: AtomicU32 = AtomicU32::new(1000);
        let index = INDEX.fetch_add(100, Ordering::Relaxed);
        self.ip(&format!(
            "link add name {name} index {index} up type veth \
             peer name {peer_name} index {} netns {}",
            index + 50,
            peer.path()
        ));
        peer.ip(&format!("link set dev {peer_name} up"));
    }

    /// A source port, taken in turn so that no probe meets a recent one's conntrack entry.
    pub(super) fn next_port(&self) -> u16 {
        33_000 + (self.ports_used.fetch_add(1, Ordering::Relaxed) % 32_000) as u16
    }
}

fn current() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

/// When dropped, moves the thread back to the namespace that it was in.
struct Return(File);

impl Return {
    fn here() -> Self {
        Self(current())
    }
}

impl Drop for Return {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
    }
}
