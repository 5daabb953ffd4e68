//! Conntrack's sysctls and the process's OOM score.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use nix::unistd::{SysconfVar, sysconf};

use crate::netlink::conntrack::Conntrack;

const SYSCTLS: &str = "/proc/sys";
/// kube-proxy's cap on the size that it derives from the number of CPUs.
const MOST_SCALED_ENTRIES: i64 = 1 << 20;

/// Zero and false leave a sysctl alone.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ConntrackSysctls {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established_timeout: Duration,
    pub tcp_close_wait_timeout: Duration,
    pub tcp_be_liberal: bool,
    pub udp_timeout: Duration,
    pub udp_stream_timeout: Duration,
}

/// Sets the sysctls and the OOM score. What cannot be set is a warning.
pub fn tune(sysctls: &ConntrackSysctls, oom_score_adj: Option<i32>) {
    // After a boot, the sysctls do not exist until something asks for conntrack.
    _ = Conntrack::open();
    // The table serves the whole machine, so a container's CPU quota has no bearing on its size.
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
    let failures = sysctls.apply(Path::new(SYSCTLS), cpus.unwrap_or(1));
    if !failures.is_empty() {
        tracing::warn!(
            "cannot set {}; set these on the host, or run `kube-sluice --init-only` in a \
             privileged init container",
            failures.join(", ")
        );
    }
    if let Some(score) = oom_score_adj
        && let Err(error) = set(Path::new("/proc/self/oom_score_adj"), score.into(), i64::eq)
    {
        tracing::warn!(
            "cannot set the OOM score to {score} (lowering it takes CAP_SYS_RESOURCE): {error}"
        );
    }
}

/// Reads a numeric sysctl, named as in `net.ipv4.ip_forward`.
pub fn sysctl(name: &str) -> io::Result<i64> {
    read(&Path::new(SYSCTLS).join(name.replace('.', "/")))
}

/// The TCP window scale of a server that leaves its buffers to the kernel, by the sums in
/// `tcp_select_initial_window`. A pod begins with the host's values.
pub fn default_window_scale() -> u8 {
    let tcp = fs::read_to_string(Path::new(SYSCTLS).join("net/ipv4/tcp_rmem"));
    let tcp = tcp
        .ok()
        .and_then(|it| it.split_whitespace().last()?.parse().ok());
    let space = [tcp, sysctl("net.core.rmem_max").ok()].into_iter().max();
    let exponent = space.flatten().and_then(i64::checked_ilog2).unwrap_or(0);
    exponent.saturating_sub(15).min(14) as u8
}

impl ConntrackSysctls {
    fn table_size(&self, cpus: i64) -> i64 {
        match self.max_per_core {
            0 => 0,
            per_core => (i64::from(per_core) * cpus)
                .min(MOST_SCALED_ENTRIES)
                .max(self.min.into()),
        }
    }

    /// Describes each sysctl that it could not set.
    ///
    /// The two sizes are machine-wide, and the kernel lets only the first network namespace
    /// write them. They are never lowered: a larger value is someone's choice.
    fn apply(&self, root: &Path, cpus: i64) -> Vec<String> {
        let seconds = |timeout: Duration| i64::try_from(timeout.as_secs()).unwrap_or(i64::MAX);
        let size = self.table_size(cpus);
        let wanted: [(&str, i64, Suffices); 7] = [
            ("max", size, |now, size| *now == 0 || now >= size),
            ("buckets", size / 4, i64::ge),
            (
                "tcp_timeout_established",
                seconds(self.tcp_established_timeout),
                i64::eq,
            ),
            (
                "tcp_timeout_close_wait",
                seconds(self.tcp_close_wait_timeout),
                i64::eq,
            ),
            ("tcp_be_liberal", self.tcp_be_liberal.into(), i64::eq),
            ("udp_timeout", seconds(self.udp_timeout), i64::eq),
            (
                "udp_timeout_stream",
                seconds(self.udp_stream_timeout),
                i64::eq,
            ),
        ];
        wanted
            .into_iter()
            .filter(|(_, value, _)| *value != 0)
            .filter_map(|(name, value, suffices)| {
                let path = root.join(format!("net/netfilter/nf_conntrack_{name}"));
                let error = set(&path, value, suffices).err()?;
                Some(format!(
                    "net.netfilter.nf_conntrack_{name}={value} ({})",
                    error.kind()
                ))
            })
            .collect()
    }
}

/// Whether the present value will do in place of the wanted one.
type Suffices = fn(&i64, &i64) -> bool;

/// Reads first, so that a read-only file with the right value is no fault.
fn set(path: &Path, value: i64, suffices: Suffices) -> io::Result<()> {
    let present = read(path)?;
    if !suffices(&present, &value) {
        fs::write(path, value.to_string())?;
        tracing::info!("changed {} from {present} to {value}", path.display());
    }
    Ok(())
}

fn read(path: &Path) -> io::Result<i64> {
    let text = fs::read_to_string(path)?;
    text.trim().parse().map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Applies `sysctls` to a folder that stands in for `/proc/sys`.
    fn tuned(sysctls: &ConntrackSysctls, present: &[(&str, i64)]) -> (Vec<i64>, Vec<String>) {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("net/netfilter");
        fs::create_dir_all(&folder).unwrap();
        let path = |name: &str| folder.join(format!("nf_conntrack_{name}"));
        for (name, value) in present {
            fs::write(path(name), format!("{value}\n")).unwrap();
        }
        let failures = sysctls.apply(root.path(), 8);
        let values = present.iter().map(|(name, _)| read(&path(name)).unwrap());
        (values.collect(), failures)
    }

    fn sized(max_per_core: u32, min: u32) -> ConntrackSysctls {
        ConntrackSysctls {
            max_per_core,
            min,
            ..Default::default()
        }
    }

    #[test]
    fn the_table_is_raised_and_never_lowered() {
        let sysctls = sized(32_768, 131_072);
        let sizes = |max, buckets| tuned(&sysctls, &[("max", max), ("buckets", buckets)]).0;
        assert_eq!(sizes(65_536, 16_384), [262_144, 65_536]);
        assert_eq!(sizes(900_000, 100_000), [900_000, 100_000]);
        assert_eq!(sizes(0, 100_000), [0, 100_000], "zero is no limit");
    }

    #[test]
    fn the_scaled_size_is_capped_and_the_minimum_is_not() {
        assert_eq!(sized(32_768, 131_072).table_size(2), 131_072);
        assert_eq!(sized(32_768, 131_072).table_size(256), 1 << 20);
        assert_eq!(sized(32_768, 4_000_000).table_size(256), 4_000_000);
    }

    #[test]
    fn zero_leaves_a_sysctl_alone() {
        let present = [("max", 7), ("udp_timeout", 30), ("tcp_be_liberal", 1)];
        assert_eq!(
            tuned(&sized(0, 131_072), &present),
            (vec![7, 30, 1], vec![])
        );
    }

    #[test]
    fn an_absent_sysctl_is_named_and_the_others_are_set() {
        let sysctls = ConntrackSysctls {
            tcp_established_timeout: Duration::from_secs(86_400),
            ..sized(1, 1024)
        };
        let present = [("buckets", 4096), ("tcp_timeout_established", 432_000)];
        let (values, failures) = tuned(&sysctls, &present);
        assert_eq!(values, [4096, 86_400]);
        assert_eq!(failures.len(), 1);
        assert!(failures[0].starts_with("net.netfilter.nf_conntrack_max=1024"));
    }
}
