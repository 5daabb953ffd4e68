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

impl SourceRangeMode {
    /// As the flag spells it.
    pub fn name(self) -> String {
        let value = clap::ValueEnum::to_possible_value(&self);
        value.map(|it| it.get_name().into()).unwrap_or_default()
    }
}
