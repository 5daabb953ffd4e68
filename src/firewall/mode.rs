//! What a Service's own ranges mean where they do not say.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum SourceRangeMode {
    /// Closed when in doubt
    #[default]
    Strict,
    /// kube-proxy's verdicts
    KubeProxy,
    /// kube-proxy's verdicts, counting what `strict` would also drop
    Audit,
}
