//! `kube-sluice --preflight`: whether the strict mode would change a verdict. The Helm chart runs
//! it before it installs that mode.

use std::io::{self, Write};

use anyhow::{Context, bail};

use super::check::migration::{ModeDifference, mode_differences};
use super::output::{self, counted};
use super::runtime::block_on;
use crate::config::{Config, Input};
use crate::model::Change;
use crate::source::{api, files};

const WAYS_ON: &str = "\
To go on, do one of these. With Helm, repeat your command as `helm upgrade --install`.
  - Mend these Services. `kube-sluice check --cluster` says how.
  - Keep their verdicts: --set sourceRangeMode=audit (without Helm, --source-range-mode=audit).
  - Accept the change: --set acceptVerdictChanges=true.";

pub fn run(config: &Config) -> anyhow::Result<()> {
    let objects = read(config).context("cannot tell whether a verdict would change")?;
    let differences = mode_differences(&objects, &config.policy);
    if differences.is_empty() {
        let written = writeln!(
            output::stdout(),
            "The source-range mode strict changes no verdict."
        );
        return Ok(output::unless_closed(written)?);
    }
    // The error follows on the same stream, since a pod's log would shuffle the lines of two.
    output::unless_closed(write(&differences, &mut io::stderr()))?;
    let mut services = Vec::from_iter(differences.iter().map(|it| &it.service));
    services.dedup();
    let services = counted(services.len(), "Service");
    bail!("the strict mode would change verdicts for {services}")
}

fn read(config: &Config) -> anyhow::Result<Vec<Change>> {
    let settings = match &config.input {
        Input::Manifests(path) => return files::snapshot(path, &config.node_name),
        Input::Api(settings) => settings,
    };
    block_on(async {
        let client = api::connect(settings).await?;
        api::snapshot(&client, settings.endpoints_api, &config.node_name).await
    })
}

fn write(differences: &[ModeDifference], out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        "The source-range mode strict would change who reaches these Services:"
    )?;
    for difference in differences {
        writeln!(
            out,
            "  {}: its {} {} admits {}, and would admit {}",
            difference.service,
            difference.family,
            difference.kind.in_words(),
            difference.audit,
            difference.strict
        )?;
    }
    writeln!(out, "{WAYS_ON}")
}
