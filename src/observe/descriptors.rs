//! Shares out the limit on open files among the sockets whose number outsiders decide.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// What is left to the rest of the daemon.
const RESERVED: usize = 128;

pub struct Budget {
    pub health_connections: usize,
    /// For the metrics port, and as many for the status port. Each may take a thread.
    pub report_connections: usize,
    pub health_check_connections: usize,
    pub health_check_listeners: usize,
    /// Connections to backends that may be dead.
    pub probes: usize,
}

impl Budget {
    /// Raises the soft limit to the hard one first.
    pub fn claim() -> nix::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let limit = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
        Ok(Self::new(limit.try_into().unwrap_or(usize::MAX)))
    }

    fn new(limit: usize) -> Self {
        let unit = (limit / 64).clamp(2, 32);
        let (health, report, health_check) = (4 * unit, unit, 8 * unit);
        let probes = 32 + limit.saturating_sub(1024).min(1024) * 7 / 32;
        let others = RESERVED + health + 2 * report + health_check + probes;
        Self {
            health_connections: health,
            report_connections: report,
            health_check_connections: health_check,
            health_check_listeners: limit.saturating_sub(others).max(unit),
            probes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_sockets_together_leave_the_reserve_free() {
        for limit in 256..5000 {
            let it = Budget::new(limit);
            let servers = it.health_connections + 2 * it.report_connections;
            let health_checks = it.health_check_connections + it.health_check_listeners;
            assert!(servers + health_checks + it.probes + RESERVED <= limit);
        }
        let [low, ample] = [1024, 2048].map(Budget::new);
        assert_eq!((low.health_check_listeners, low.probes), (640, 32));
        assert_eq!(ample.probes, 256);
    }
}
