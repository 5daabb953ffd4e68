//! The race as an SVG chart: a column for each size, and a group of bars for each measure.

use crate::contestant::Contestant;
use crate::figures::{Heat, Measure, Results};
use crate::scenarios::Scenario;

/// Each with the value at which its bars begin.
const ROWS: [(Measure, f64); 5] = [
    (Measure::Start, 1e-2),
    (Measure::Update, 1e-3),
    (Measure::UpdateCpu, 1e-5),
    (Measure::SteadyMemory, 1e6),
    (Measure::PeakMemory, 1e6),
];
const COLOURS: [&str; 4] = ["#0072b2", "#e69f00", "#d55e00", "#999999"];
const MARGIN: usize = 16;
const TOP: usize = 84;
const COLUMN: usize = 400;
const BAR: usize = 16;
const GROUP: usize = 6 * BAR;
/// The length that stands for a factor of ten.
const DECADE: usize = 44;
const DECADES: usize = 7;

pub fn svg(results: &Results) -> String {
    let mut heats = results.heats();
    heats.retain(|heat| heat.scenario == Scenario::Race);
    let width = 2 * MARGIN + COLUMN * heats.len().max(2);
    let height = TOP + GROUP * ROWS.len();
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="12">"#
        ),
        "<title>kube-sluice against kube-proxy</title>".into(),
        rectangle(0, 0, width, height, "#ffffff"),
        text(
            MARGIN,
            44,
            "Shorter is better. The scale is logarithmic: each line is a factor of ten.",
        ),
    ];
    for (index, contestant) in Contestant::ALL.into_iter().enumerate() {
        let x = MARGIN + 170 * index;
        parts.push(rectangle(x, 13, 12, 12, COLOURS[index]));
        parts.push(text(x + 18, 24, contestant.name()));
    }
    for (index, heat) in heats.iter().enumerate() {
        column(&mut parts, MARGIN + COLUMN * index, heat);
    }
    parts.join("\n") + "\n</svg>\n"
}

fn column(parts: &mut Vec<String>, x: usize, heat: &Heat) {
    let title = format!(
        r#"<tspan font-weight="bold">{} (Services × endpoints)</tspan>"#,
        heat.workload
    );
    parts.push(text(x, TOP - 12, &title));
    for (row, (measure, origin)) in ROWS.into_iter().enumerate() {
        let top = TOP + GROUP * row;
        parts.push(text(x, top + 11, measure.label()));
        for decade in 0..=DECADES {
            parts.push(rectangle(
                x + DECADE * decade,
                top + BAR,
                1,
                4 * BAR,
                "#e4e4e4",
            ));
        }
        for (index, contestant) in Contestant::ALL.into_iter().enumerate() {
            let y = top + BAR * (1 + index);
            let Some(figure) = heat.get(contestant, measure) else {
                parts.push(text(x + 4, y + 12, "not measured"));
                continue;
            };
            let decades = (figure.value / origin).log10().clamp(0.05, DECADES as f64);
            let length = (decades * DECADE as f64) as usize;
            parts.push(rectangle(x, y + 1, length, BAR - 2, COLOURS[index]));
            parts.push(text(x + length + 4, y + 12, &figure.text()));
        }
    }
}

fn rectangle(x: usize, y: usize, width: usize, height: usize, fill: &str) -> String {
    format!(r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}"/>"#)
}

fn text(x: usize, y: usize, words: &str) -> String {
    format!(r#"<text x="{x}" y="{y}">{words}</text>"#)
}
