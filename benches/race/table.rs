//! The results as Markdown.

use crate::contestant::Contestant::{self, Iptables, NewNft, Nftables, Sluice};
use crate::figures::{Figure, Heat, Measure, Results, rounded};
use crate::scenarios::Scenario;

/// The rows on which the proxies are compared. Less is better on each.
const COMPARED: [Measure; 12] = [
    Measure::FirstPacket,
    Measure::Start,
    Measure::Update,
    Measure::UpdateCpu,
    Measure::SteadyMemory,
    Measure::PeakMemory,
    Measure::PodConnection,
    Measure::GuardedConnection,
    Measure::OpenFlows,
    Measure::DeniedSyn,
    Measure::ScatteredSyn,
    Measure::DeniedUdp,
];

pub fn markdown(results: &Results) -> String {
    let mut lines = header(&["Setting", "Version"]);
    lines.extend(
        results
            .setting
            .iter()
            .map(|(name, value)| row(&[name, value])),
    );
    let heats = results.heats();
    let first_race = heats.iter().find(|heat| heat.scenario == Scenario::Race);
    for heat in &heats {
        let scenario = serde_json::to_value(heat.scenario).unwrap();
        let scenario = scenario.as_str().unwrap();
        lines.push(format!("\n### `{scenario}`: {}\n", heat.workload));
        lines.extend(figures(heat));
        let floors = floors(heat, first_race);
        if !floors.is_empty() {
            lines.push(format!("\n{}", floors.join(" ")));
        }
    }
    lines.join("\n") + "\n"
}

fn figures(heat: &Heat) -> Vec<String> {
    let contested = heat
        .figures
        .iter()
        .any(|figure| figure.contestant != Sluice);
    let contestants: &[Contestant] = if contested {
        &Contestant::ALL
    } else {
        &[Sluice]
    };
    let mut titles = vec!["Measure"];
    titles.extend(contestants.iter().map(|contestant| contestant.name()));
    if contested {
        titles.extend(["nftables ÷ ours", "the best of them ÷ ours"]);
    }
    let mut measures = Vec::new();
    for figure in &heat.figures {
        if !measures.contains(&figure.measure) {
            measures.push(figure.measure);
        }
    }
    measures.sort_by_key(|measure| !COMPARED.contains(measure));
    let line = |measure: Measure| {
        let of = |contestant| heat.get(contestant, measure);
        let mut cells = vec![measure.label().to_owned()];
        cells.extend(
            contestants
                .iter()
                .map(|&c| of(c).map(Figure::text).unwrap_or_default()),
        );
        if contested {
            // A run that was cut short says only that its figure is larger still.
            let modes = [Nftables, NewNft, Iptables].into_iter().filter_map(of);
            let better = modes.min_by(|a, b| a.value.total_cmp(&b.value));
            let ours = of(Sluice).filter(|_| COMPARED.contains(&measure));
            cells.extend([of(Nftables), better].map(|peer| ratio(peer, ours).unwrap_or_default()));
        }
        row(&cells)
    };
    let mut lines = header(&titles);
    lines.extend(measures.into_iter().map(line));
    lines
}

/// kube-sluice against what no proxy could beat, and against itself in the first race.
fn floors(heat: &Heat, first_race: Option<&Heat>) -> Vec<String> {
    let ours = |measure| heat.get(Sluice, measure);
    let mut sentences = Vec::new();
    if let [Some(first), Some(all)] = [Measure::FirstPacket, Measure::Start]
        .map(|start| ratio(ours(start), ours(Measure::Download)))
    {
        sentences.push(format!(
            "kube-sluice serves a packet in {first} the time of the download, and all in {all}."
        ));
    }
    if heat.scenario == Scenario::Race
        && let Some(times) = ratio(ours(Measure::Update), ours(Measure::Write))
    {
        sentences.push(format!("An update shows in {times} the time of the write."));
    }
    if let Some(first) = first_race.filter(|first| first.workload != heat.workload)
        && let Some(times) = ratio(
            ours(Measure::UpdateCpu),
            first.get(Sluice, Measure::UpdateCpu),
        )
    {
        sentences.push(format!(
            "An update takes {times} the CPU that it does at {}.",
            first.workload
        ));
    }
    sentences
}

fn ratio(above: Option<&Figure>, below: Option<&Figure>) -> Option<String> {
    let (above, below) = (above?, below.filter(|f| f.value > 0.0 && !f.cut_short)?);
    let over = if above.cut_short { "over " } else { "" };
    Some(format!("{over}{}×", rounded(above.value / below.value)))
}

fn header(titles: &[&str]) -> Vec<String> {
    vec![row(titles), "|---".repeat(titles.len()) + "|"]
}

fn row(cells: &[impl AsRef<str>]) -> String {
    let cells: Vec<_> = cells.iter().map(AsRef::as_ref).collect();
    format!("| {} |", cells.join(" | "))
}
