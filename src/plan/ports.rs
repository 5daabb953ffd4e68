//! Groups a Service's ports by their endpoints, so that ports which are alike share their work.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::selection::Supply;
use crate::model::{Backend, Family, Protocol, ServicePort};

/// For each slice that has a port: its index, and a number that says where the port leads.
type Leads = SmallVec<[(u32, u16); 4]>;

/// Ports that the same slices serve. They get the same pods, though on different target ports.
pub struct PortGroup {
    /// The number is an index into `Target::numbers`.
    pub leads: Leads,
    pub targets: Vec<Target>,
}

/// The ports of a group that have the very same backends.
pub struct Target {
    /// The distinct target ports, sorted. Slices differ in them only while pods do.
    pub numbers: SmallVec<[u16; 4]>,
    /// Indexes into the Service's ports.
    pub ports: SmallVec<[usize; 1]>,
}

/// Costs as much as the Service and its slices have ports. It looks at no endpoint.
pub fn group(ports: &[ServicePort], supplies: &[Supply], family: Family) -> Vec<PortGroup> {
    let mut by_name = HashMap::<(&str, Protocol), (Leads, SmallVec<[usize; 1]>)>::default();
    for (index, port) in ports.iter().enumerate() {
        by_name
            .entry((&port.name, port.protocol))
            .or_default()
            .1
            .push(index);
    }
    for (index, Supply { slice, .. }) in (0..).zip(supplies) {
        if slice.endpoints_of(family).is_empty() {
            continue;
        }
        for port in &slice.ports {
            if let Some((leads, _)) = by_name.get_mut(&(&port.name, port.protocol)) {
                leads.push((index, port.port));
            }
        }
    }

    let mut by_leads = HashMap::<Leads, SmallVec<[usize; 1]>>::default();
    for (leads, ports) in by_name.into_values() {
        by_leads.entry(leads).or_default().extend(ports);
    }
    let mut groups = HashMap::<Leads, Vec<Target>>::default();
    for (mut leads, ports) in by_leads {
        let mut numbers = SmallVec::from_iter(leads.iter().map(|&(_, number)| number));
        numbers.sort_unstable();
        numbers.dedup();
        for (_, number) in &mut leads {
            *number = numbers.partition_point(|&other| other < *number) as u16;
        }
        groups
            .entry(leads)
            .or_default()
            .push(Target { numbers, ports });
    }
    let group = |(leads, targets)| PortGroup { leads, targets };
    let mut groups = Vec::from_iter(groups.into_iter().map(group));
    // Equal objects must give equal plans, down to the order of their problems.
    groups.sort_by_cached_key(|group| group.targets.iter().flat_map(|it| &it.ports).min().copied());
    groups
}

/// The group of a Service's port ranges, which every endpoint serves, whatever ports its slice names.
pub fn of_ranges(ports: impl Iterator<Item = usize>, supplies: &[Supply]) -> PortGroup {
    PortGroup {
        leads: (0..supplies.len() as u32).map(|index| (index, 0)).collect(),
        targets: vec![Target {
            numbers: [Backend::SAME_PORT].into_iter().collect(),
            ports: ports.collect(),
        }],
    }
}
