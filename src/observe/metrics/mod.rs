//! Prometheus metrics: kube-proxy's, and our own.

mod kube_proxy;
mod per_service;
mod registry;
mod slis;
mod sluice;

use std::io::{self, Write};

use prometheus::process_collector::ProcessCollector;
use prometheus::{Result, TextEncoder};

use super::Observer;
use crate::firewall::SourceRangeMode;
use registry::Registry;

pub struct Metrics {
    registry: Registry,
    pub kube_proxy: kube_proxy::KubeProxyMetrics,
    pub sluice: sluice::SluiceMetrics,
    pub slis: slis::Slis,
}

impl Metrics {
    pub fn new(mode: SourceRangeMode) -> Result<Self> {
        let registry = Registry::default();
        registry.collect(ProcessCollector::for_self())?;
        Ok(Self {
            kube_proxy: kube_proxy::KubeProxyMetrics::new(&registry)?,
            sluice: sluice::SluiceMetrics::new(&registry, mode)?,
            slis: slis::Slis::new()?,
            registry,
        })
    }
}

/// Writes the body of `/metrics`.
pub fn write(observer: &Observer, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(of_the_node(observer).map_err(io::Error::other)?.as_bytes())?;
    per_service::write(observer, out)
}

fn of_the_node(observer: &Observer) -> Result<String> {
    let mut families = observer.metrics.registry.gather();
    families.extend(sluice::of_this_moment(observer)?.gather());
    TextEncoder.encode_to_string(&families)
}
