//! Who gets the ports that the ranges of several Services ask for. Declared ports need no part in
//! this, since the rules look those up first.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::claims::addresses;
use super::limits::{MOST_FRONTENDS, frontend_count};
use crate::model::{Family, FrontendKey, FrontendKind, ObjectId, ServedRange, Service};

#[derive(Debug)]
struct Claim {
    /// The least wins, as among declared ports.
    rank: (FrontendKind, Timestamp, Arc<ObjectId>),
    ranges: Arc<[ServedRange]>,
}

impl Claim {
    fn overlaps(&self, ranges: &[ServedRange]) -> bool {
        (self.ranges.iter()).any(|ours| ranges.iter().any(|it| it.overlaps(ours)))
    }
}

#[derive(Debug, Default)]
pub struct RangeClaims {
    /// Sorted by rank, and never empty.
    by_address: HashMap<IpAddr, Vec<Claim>>,
    services: HashSet<Arc<ObjectId>>,
}

impl RangeClaims {
    pub fn services(&self) -> &HashSet<Arc<ObjectId>> {
        &self.services
    }

    /// The Service that gets all ports of a block, if one does.
    pub fn winner(&self, block: &FrontendKey) -> Option<&ObjectId> {
        let ports = block.range();
        let mut queue = self.by_address.get(&block.address)?.iter();
        let first = queue.find(|claim| claim.overlaps(&[ports]))?;
        (first.ranges.iter().any(|it| it.contains(&ports))).then_some(&first.rank.2)
    }

    /// The ranges at an address whose claims come before this Service's, each with its Service.
    pub fn ahead_of<'a>(
        &'a self,
        id: &'a ObjectId,
        address: IpAddr,
    ) -> impl Iterator<Item = (&'a ObjectId, ServedRange)> {
        let queue = self.by_address.get(&address).into_iter().flatten();
        let ahead = queue.take_while(move |claim| *claim.rank.2 != *id);
        ahead.flat_map(|claim| claim.ranges.iter().map(|&range| (&*claim.rank.2, range)))
    }

    /// Replaces a Service's claims, and adds to `rivals` those whose standing may change.
    pub fn replace(
        &mut self,
        id: &Arc<ObjectId>,
        old: Option<&Service>,
        new: Option<&Service>,
        rivals: &mut HashSet<Arc<ObjectId>>,
    ) {
        for (service, enters) in [(old, false), (new, true)] {
            let claims =
                |it: &&Service| !it.port_ranges.is_empty() && frontend_count(it) <= MOST_FRONTENDS;
            let Some(service) = service.filter(claims) else {
                continue;
            };
            match enters {
                true => self.services.insert(id.clone()),
                false => self.services.remove(id),
            };
            let ranges: Arc<[ServedRange]> = service.port_ranges.clone().into();
            let mut seen = HashSet::default();
            for (address, kind) in Family::ALL
                .into_iter()
                .flat_map(|it| addresses(service, it))
            {
                let queue = self.by_address.entry(address).or_default();
                queue.retain(|claim| claim.rank.2 != *id);
                let rank = (kind, service.seniority(), id.clone());
                let place = queue.partition_point(|claim| claim.rank < rank);
                for behind in &queue[place..] {
                    if seen.insert(behind.ranges.as_ptr()) && behind.overlaps(&ranges) {
                        rivals.insert(behind.rank.2.clone());
                    }
                }
                if enters {
                    let ranges = ranges.clone();
                    queue.insert(place, Claim { rank, ranges });
                } else if queue.is_empty() {
                    self.by_address.remove(&address);
                }
            }
        }
    }
}
