//! The series that each Service has.
//!
//! There can be a hundred thousand of them, so they are written straight from what the daemon
//! holds. A registry would copy, hash and sort them all for each scrape.

use std::io::{self, Write};

use super::registry::IP_FAMILY;
use crate::model::{Family, ObjectId};
use crate::observe::readings::Snapshot;
use crate::observe::{Denials, FloodCounts, Observer, Traffic};
use crate::plan::{Ailment, Shedding};

pub fn write(observer: &Observer, out: &mut dyn Write) -> io::Result<()> {
    let readings = observer.readings.snapshot();
    traffic(out, &readings, "denied", |all| Some(all.denied))?;
    traffic(out, &readings, "audited", |all| all.audited)?;
    restrictions(out, observer)?;
    connections(out, observer, &readings)?;
    steering(out, observer)?;
    floods(out, observer)?;
    flood_counts(out, &readings)
}

fn traffic(
    out: &mut dyn Write,
    readings: &Snapshot,
    fate: &str,
    pick: fn(Denials) -> Option<Traffic>,
) -> io::Result<()> {
    for (unit, in_bytes) in [("packets", false), ("bytes", true)] {
        let name = format!("sluice_source_range_{fate}_{unit}_total");
        let help = format!("Traffic from outside a Service's ranges that was {fate}, in {unit}.");
        let mut metric = Metric::new(out, &name, "counter", &help);
        for (service, denials) in readings.denials() {
            if let Some(traffic) = pick(denials) {
                let amount = if in_bytes {
                    traffic.bytes
                } else {
                    traffic.packets
                };
                metric.sample(service, None, amount)?;
            }
        }
    }
    Ok(())
}

fn restrictions(out: &mut dyn Write, observer: &Observer) -> io::Result<()> {
    let ranges = || {
        observer
            .services()
            .filter_map(|(id, state)| Some((id, state.ranges?)))
    };

    let help = "Entries of a Service's range lists that are invalid, and left out.";
    let mut metric = Metric::new(out, "sluice_source_range_invalid_entries", "gauge", help);
    for (service, ranges) in ranges() {
        metric.sample(&service, None, ranges.invalid_entries as u64)?;
    }

    let help = "1 while a Service admits nobody in a family, for lack of a valid range.";
    let mut metric = Metric::new(out, "sluice_source_range_closed", "gauge", help);
    for (service, ranges) in ranges() {
        for family in Family::ALL {
            let label = Some((IP_FAMILY, family.name()));
            metric.sample(&service, label, ranges.closed[family].into())?;
        }
    }

    let help = "1 while a Service's restriction does not hold as written.";
    let mut metric = Metric::new(out, "sluice_source_range_not_enforced", "gauge", help);
    for (service, state) in observer.services() {
        for lapse in state.not_enforced {
            metric.sample(&service, Some(("reason", lapse.name())), 1)?;
        }
    }
    Ok(())
}

fn connections(out: &mut dyn Write, observer: &Observer, readings: &Snapshot) -> io::Result<()> {
    // Zeros from before the first reading would make a restart look like an increase.
    let Some(all_counts) = &*readings.service_counts else {
        return Ok(());
    };
    let help = "New connections to a Service, by what became of them.";
    let mut metric = Metric::new(out, "sluice_service_connections_total", "counter", help);
    for (service, counts) in all_counts {
        for (outcome, count) in [
            ("forwarded", counts.forwarded),
            ("no_backend", counts.no_backend),
        ] {
            if let Some(count) = count {
                metric.sample(service, Some(("outcome", outcome)), count)?;
            }
        }
    }

    let help =
        "New clients of a Service that got no affinity, because there was no room for a pin.";
    let mut metric = Metric::new(out, "sluice_affinity_pins_refused_total", "counter", help);
    for (service, _) in observer.services().filter(|(_, state)| state.has_affinity) {
        let refused = all_counts.get(&service).map_or(0, |it| it.pins_refused);
        metric.sample(&service, None, refused)?;
    }
    Ok(())
}

fn steering(out: &mut dyn Write, observer: &Observer) -> io::Result<()> {
    let steered = observer
        .services()
        .filter_map(|(id, it)| Some((id, it.steering?)));
    let steered = Vec::from_iter(steered);

    let help = "A Service's backends that are ejected, warming up or draining on this node.";
    let mut metric = Metric::new(out, "sluice_service_backends", "gauge", help);
    for (service, it) in &steered {
        for (state, count) in [
            ("ejected", it.ejected),
            ("warming", it.warming),
            ("draining", it.draining),
        ] {
            metric.sample(service, Some(("state", state)), count)?;
        }
    }

    let help = "Times that a backend of a Service was ejected.";
    let mut metric = Metric::new(out, "sluice_service_ejections_total", "counter", help);
    for (service, it) in &steered {
        for cause in Ailment::ALL {
            metric.sample(
                service,
                Some(("cause", cause.name())),
                it.ejections[cause as usize],
            )?;
        }
    }

    let help = "Connections that were ended when their endpoint's drain timeout ran out.";
    let mut metric = Metric::new(
        out,
        "sluice_service_drained_connections_total",
        "counter",
        help,
    );
    for (service, it) in &steered {
        metric.sample(service, None, it.drained_connections)?;
    }
    Ok(())
}

fn floods(out: &mut dyn Write, observer: &Observer) -> io::Result<()> {
    let help = "1 for each defence that a flood has set off for a Service.";
    let mut metric = Metric::new(out, "sluice_service_flooded", "gauge", help);
    for (service, flood) in (observer.services()).filter_map(|(id, it)| Some((id, it.flood?))) {
        for (defence, is_on) in [
            ("syn_cookies", flood.syn_cookies),
            (
                "heavy_sources",
                flood.shedding == Some(Shedding::HeavySources),
            ),
            ("new_clients", flood.shedding == Some(Shedding::NewClients)),
        ] {
            metric.sample(&service, Some(("defence", defence)), is_on.into())?;
        }
    }
    Ok(())
}

fn flood_counts(out: &mut dyn Write, readings: &Snapshot) -> io::Result<()> {
    type Series = (
        Option<(&'static str, &'static str)>,
        fn(FloodCounts) -> Option<u64>,
    );
    let mut counter = |name, help, series: &[Series]| {
        let mut metric = Metric::new(out, name, "counter", help);
        for (service, counts) in readings.flood_counts() {
            for &(label, pick) in series {
                if let Some(count) = pick(counts) {
                    metric.sample(service, label, count)?;
                }
            }
        }
        io::Result::Ok(())
    };
    counter(
        "sluice_source_limited_packets_total",
        "First packets that were dropped, because their source was over a limit.",
        &[
            (Some(("limit", "rate")), |it| Some(it.limited?.rate)),
            (Some(("limit", "connections")), |it| {
                Some(it.limited?.connections)
            }),
        ],
    )?;
    counter(
        "sluice_source_limit_audited_packets_total",
        "First packets that were over an audited limit, and were let through.",
        &[(None, |it| Some(it.limited?.audited))],
    )?;
    counter(
        "sluice_flood_turned_away_packets_total",
        "First packets that were dropped, because their Service crowds conntrack.",
        &[(None, |it| it.turned_away)],
    )?;
    counter(
        "sluice_syn_cookies_sent_total",
        "SYNs that were answered with a cookie.",
        &[
            (Some(("by", "nftables")), |it| it.cookies_sent),
            (Some(("by", "bpf")), |it| it.cookies_sent_by_bpf),
        ],
    )?;
    counter(
        "sluice_syn_cookies_accepted_total",
        "Connections whose client returned a cookie.",
        &[(None, |it| it.cookies_accepted)],
    )
}

/// One metric in Prometheus' text format. It is left out if it gets no sample.
struct Metric<'a> {
    out: &'a mut dyn Write,
    name: &'a str,
    heading: Option<String>,
}

impl<'a> Metric<'a> {
    fn new(out: &'a mut dyn Write, name: &'a str, kind: &str, help: &str) -> Self {
        let heading = Some(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"));
        Self { out, name, heading }
    }

    fn sample(
        &mut self,
        service: &ObjectId,
        label: Option<(&str, &'static str)>,
        value: u64,
    ) -> io::Result<()> {
        if let Some(heading) = self.heading.take() {
            self.out.write_all(heading.as_bytes())?;
        }
        let [namespace, name] = [&service.namespace, &service.name].map(|text| LabelValue(text));
        write!(
            self.out,
            "{}{{namespace=\"{namespace}\",service=\"{name}\"",
            self.name
        )?;
        match label {
            Some((label, text)) => writeln!(self.out, ",{label}=\"{text}\"}} {value}"),
            None => writeln!(self.out, "}} {value}"),
        }
    }
}

/// The text format has these three escapes, and no others.
struct LabelValue<'a>(&'a str);

impl std::fmt::Display for LabelValue<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if !self.0.contains(['\\', '"', '\n']) {
            return f.write_str(self.0);
        }
        f.write_str(
            &self
                .0
                .replace('\\', r"\\")
                .replace('"', r#"\""#)
                .replace('\n', r"\n"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::ServiceCounts;

    #[test]
    fn a_name_cannot_break_out_of_its_label() {
        let observer = Observer::default();
        let counts = ServiceCounts {
            forwarded: Some(3),
            ..ServiceCounts::default()
        };
        observer.set_service_counts(vec![(ObjectId::new("a\\", "b\"} 1\nc"), counts)]);
        let mut text = Vec::new();
        write(&observer, &mut text).unwrap();
        let text = String::from_utf8(text).unwrap();
        assert_eq!(
            Vec::from_iter(text.lines().filter(|line| !line.starts_with('#'))),
            [
                r#"sluice_service_connections_total{namespace="a\\",service="b\"} 1\nc",outcome="forwarded"} 3"#
            ]
        );
    }
}
