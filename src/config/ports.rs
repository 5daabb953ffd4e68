//! The ports that the daemon listens on unless it is told otherwise.

pub const HEALTHZ_PORT: u16 = 10256;
pub const METRICS_PORT: u16 = 10249;
pub const STATUS_PORT: u16 = 10266;
