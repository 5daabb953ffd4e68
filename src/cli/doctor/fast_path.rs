//! Whether this node's CNI and firewall allow `--fast-path`.

use super::Finding;
use crate::cli::output::abridged;
use crate::dataplane::fast_path::{Forecast, forecast};
use crate::host::Host;

/// Without the flag, what would be a warning is only told.
pub fn examine(host: &Host, is_on: bool) -> Finding {
    match (describe(host), is_on) {
        ((message, _), false) => Finding::skipped(format!("off; with --fast-path, {message}")),
        ((message, None), true) => Finding::ok(message),
        ((message, Some(remedy)), true) => Finding::warning(message, remedy),
    }
}

/// What would happen, and the remedy if one may be needed.
fn describe(host: &Host) -> (String, Option<&'static str>) {
    let unused = |reason: String| {
        let remedy = "nothing is lost but speed; remove the cause, or leave out --fast-path";
        (format!("no packet takes it: {reason}"), Some(remedy))
    };
    let Forecast {
        survey,
        skipped_chains,
    } = match forecast(host) {
        Ok(forecast) => forecast,
        Err(error) => return unused(format!("{error:#}")),
    };
    if let Some(obstacle) = survey.obstacle {
        return unused(obstacle.to_string());
    }
    let slow = Vec::from_iter(survey.links.iter().filter_map(|it| {
        let name = it.link.name.escape_debug();
        Some(format!("{name} ({})", it.obstacle.as_ref()?))
    }));
    let (fit, all) = (survey.links.len() - slow.len(), survey.links.len());
    let mut message = format!("open connections take it between {fit} of {all} interfaces");
    if !slow.is_empty() {
        message += &format!(", but not by {}", abridged(&slow, slow.len()));
    }
    if skipped_chains.is_empty() {
        return (message, None);
    }
    message += &format!(
        "; they skip {}",
        abridged(&skipped_chains, skipped_chains.len())
    );
    let remedy = "make sure that those chains only accept an established connection's packets, \
                  and need not count, change or stop them";
    (message, Some(remedy))
}
