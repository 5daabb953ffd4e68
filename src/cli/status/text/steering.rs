//! The table of backends that are ejected, warming or draining.

use std::io::{self, Write};

use jiff::{SignedDuration, Timestamp};

use super::{ago, name, section};
use crate::observe::report::ServiceReport;
use crate::plan::{Ailment, Ejection};

pub fn backends(out: &mut dyn Write, services: &[ServiceReport]) -> io::Result<()> {
    let rows = services.iter().flat_map(|service| {
        let steering = &service.status.steering;
        let ejected = steering
            .ejected
            .iter()
            .map(|it| (it.backend.to_string(), ejection(it)));
        let warming = steering.warming.iter().map(|it| {
            (
                it.address.to_string(),
                format!("warming up, at {}% of its share", it.percent),
            )
        });
        let draining = steering.draining.iter().map(|it| {
            let left = it.until.duration_since(Timestamp::now()).as_secs().max(0);
            let left = SignedDuration::from_secs(left);
            (
                it.address.to_string(),
                format!("draining; its connections are reset in {left:#}"),
            )
        });
        let all = ejected.chain(warming).chain(draining);
        all.map(move |(backend, state)| [name(service), backend, state])
    });
    section(out, &["SERVICE", "BACKEND", "ON THIS NODE"], rows)
}

fn ejection(ejection: &Ejection) -> String {
    let trial = if ejection.on_trial {
        "; on trial now"
    } else {
        ""
    };
    format!(
        "ejected {}, as it {}{trial}",
        ago(ejection.since),
        symptom(ejection.cause)
    )
}

pub fn symptom(ailment: Ailment) -> &'static str {
    match ailment {
        Ailment::Silent => "does not answer",
        Ailment::Refusing => "refuses connections",
    }
}
