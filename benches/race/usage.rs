//! The CPU and memory of a process, with those of its children.

use std::fs::{read_dir, read_to_string};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// The unit of times in `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);
const SAMPLE_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Tree(pub u32);

impl Tree {
    fn pid(self) -> Pid {
        Pid::from_raw(self.0.cast_signed())
    }

    /// Empty once the process is gone.
    fn file(self, name: &str) -> String {
        read_to_string(format!("/proc/{}/{name}", self.0)).unwrap_or_default()
    }

    fn children(self) -> Vec<Self> {
        let tasks = read_dir(format!("/proc/{}/task", self.0))
            .into_iter()
            .flatten();
        let lists =
            tasks.filter_map(|task| read_to_string(task.ok()?.path().join("children")).ok());
        let pids: String = lists.collect();
        pids.split_whitespace()
            .map(|pid| Self(pid.parse().unwrap()))
            .collect()
    }

    /// Its own to the nanosecond, and that of children that have ended to the tick.
    pub fn cpu(self) -> Duration {
        let own = clock_getcpuclockid(self.pid()).and_then(|clock| clock.now());
        let stat = self.file("stat");
        let fields = stat.rsplit(')').next().unwrap().split_whitespace();
        let ticks = fields.skip(13).take(2).map(|n| n.parse::<u32>().unwrap());
        Duration::from(own.expect("the proxy has exited")) + TICK * ticks.sum()
    }

    fn bytes(self, field: &str) -> u64 {
        let status = self.file("status");
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        line.map_or(0, |line| {
            1024 * line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
        })
    }

    pub fn resident(self) -> u64 {
        // Until a child has executed its program it shares its parent's memory, and name.
        let name = self.file("comm");
        let children = self
            .children()
            .into_iter()
            .filter(|child| child.file("comm") != name);
        self.bytes("VmRSS:") + children.map(|child| child.bytes("VmRSS:")).sum::<u64>()
    }

    /// The rest is mostly its program, of which a kernel with large pages maps more than is run.
    pub fn anonymous(self) -> u64 {
        self.bytes("RssAnon:")
    }

    /// Waits, for at most `limit`, until it has no children and is all but idle.
    pub fn wait_until_calm(self, limit: Duration) {
        let began = Instant::now();
        while began.elapsed() < limit {
            let before = self.cpu();
            sleep(SAMPLE_EVERY);
            if self.children().is_empty() && self.cpu().saturating_sub(before) < SAMPLE_EVERY / 10 {
                break;
            }
        }
    }

    /// Stops it and ends its children, which would otherwise go on writing rules after it.
    pub fn end_children(self) {
        let _ = kill(self.pid(), Signal::SIGSTOP);
        let began = Instant::now();
        for child in self.children() {
            let _ = kill(child.pid(), Signal::SIGKILL);
            // A commit that the kernel has begun runs to its end.
            let ended = || {
                child
                    .file("stat")
                    .split(") ")
                    .nth(1)
                    .is_none_or(|s| s.starts_with('Z'))
            };
            while !ended() && began.elapsed() < Duration::from_secs(120) {
                sleep(SAMPLE_EVERY);
            }
        }
    }
}

/// Samples a tree's memory in the background.
pub struct PeakMeter {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<u64>,
}

impl PeakMeter {
    pub fn start(tree: Tree) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let mut peak = 0;
            while stopped.recv_timeout(SAMPLE_EVERY) == Err(RecvTimeoutError::Timeout) {
                peak = tree.resident().max(peak);
            }
            tree.bytes("VmHWM:").max(peak)
        });
        Self { stop, thread }
    }

    pub fn finish(self) -> u64 {
        drop(self.stop);
        self.thread.join().unwrap()
    }
}
