//! Which objects hold each Service's endpoints.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::model::{DEFAULT_WEIGHT, EndpointSlice, Family, Kind, ObjectId, PerFamily, Service};

/// Sums over a Service's slices, kept up to date so that its cost is known without a look at them.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub endpoints: PerFamily<usize>,
    pub ports: usize,
    /// Endpoints times ports, slice by slice.
    pub pairs: usize,
    pub weighted_slices: usize,
}

impl Totals {
    fn of(slice: &EndpointSlice) -> Self {
        Self {
            endpoints: PerFamily::from_fn(|family| slice.endpoints_of(family).len()),
            ports: slice.ports.len(),
            pairs: slice.ports.len() * slice.endpoints.len(),
            weighted_slices: usize::from(slice.weight != DEFAULT_WEIGHT),
        }
    }

    pub fn endpoint_count(&self) -> usize {
        self.endpoints[Family::V4] + self.endpoints[Family::V6]
    }

    fn combine(self, other: Self, with: fn(usize, usize) -> usize) -> Self {
        Self {
            endpoints: PerFamily::from_fn(|it| with(self.endpoints[it], other.endpoints[it])),
            ports: with(self.ports, other.ports),
            pairs: with(self.pairs, other.pairs),
            weighted_slices: with(self.weighted_slices, other.weighted_slices),
        }
    }

    fn plus(self, other: Self) -> Self {
        self.combine(other, usize::saturating_add)
    }

    fn minus(self, other: Self) -> Self {
        self.combine(other, usize::saturating_sub)
    }
}

#[derive(Debug, Default)]
struct Holders {
    objects: SmallVec<[(Kind, Arc<ObjectId>); 1]>,
    totals: Totals,
}

#[derive(Debug, Default)]
pub struct SliceIndex {
    by_service: HashMap<ObjectId, Holders>,
    /// The Services whose `kube-sluice/split` names each Service.
    borrowers: HashMap<ObjectId, Vec<Arc<ObjectId>>>,
}

impl SliceIndex {
    pub fn objects(&self, service: &ObjectId) -> &[(Kind, Arc<ObjectId>)] {
        self.by_service.get(service).map_or(&[], |it| &it.objects)
    }

    pub fn borrowers(&self, service: &ObjectId) -> &[Arc<ObjectId>] {
        self.borrowers.get(service).map_or(&[], Vec::as_slice)
    }

    /// The Services whose endpoints this one uses, each with its weight in a split.
    ///
    /// A split that names a Service with no slices is set aside if there are other endpoints to
    /// use, as a misspelt name could otherwise send all traffic to a canary.
    pub fn lenders(
        &self,
        id: &ObjectId,
        service: &Service,
    ) -> SmallVec<[(ObjectId, Option<u16>); 1]> {
        let has_own = || (self.by_service.get(id)).is_some_and(|it| it.totals.endpoint_count() > 0);
        if service.split.is_empty()
            || (self.missing_lenders(id, service).next().is_some() && has_own())
        {
            return [(id.clone(), None)].into();
        }
        let shares = service.split.iter();
        shares
            .map(|it| (id.sibling(&it.service), Some(it.weight)))
            .collect()
    }

    pub fn missing_lenders(
        &self,
        id: &ObjectId,
        service: &Service,
    ) -> impl Iterator<Item = ObjectId> {
        let named = service.split.iter().map(|share| id.sibling(&share.service));
        named.filter(|lender| !self.by_service.contains_key(lender))
    }

    /// Of the slices that the Service uses.
    pub fn totals(&self, id: &ObjectId, service: &Service) -> Totals {
        let lenders = self.lenders(id, service).into_iter();
        let holders = lenders.filter_map(|(lender, _)| self.by_service.get(&lender));
        holders.fold(Totals::default(), |sum, it| sum.plus(it.totals))
    }

    /// Returns the Services that the object belonged to or belongs to.
    pub fn replace_object(
        &mut self,
        (kind, id): (Kind, &Arc<ObjectId>),
        old: &[EndpointSlice],
        new: &[EndpointSlice],
    ) -> impl Iterator<Item = ObjectId> + use<> {
        let [before, after] = [old, new].map(|it| Some(id.sibling(&it.first()?.service)));
        let moved = before != after;
        if let Some(service) = &before {
            let holders = self.by_service.entry(service.clone()).or_default();
            holders.totals = old
                .iter()
                .map(Totals::of)
                .fold(holders.totals, Totals::minus);
            if moved {
                holders.objects.retain(|it| (it.0, &it.1) != (kind, id));
            }
            if holders.objects.is_empty() {
                self.by_service.remove(service);
            }
        }
        if let Some(service) = &after {
            let holders = self.by_service.entry(service.clone()).or_default();
            holders.totals = new
                .iter()
                .map(Totals::of)
                .fold(holders.totals, Totals::plus);
            if moved {
                holders.objects.push((kind, id.clone()));
            }
        }
        before.filter(|_| moved).into_iter().chain(after)
    }

    pub fn replace_split(
        &mut self,
        id: &Arc<ObjectId>,
        old: Option<&Service>,
        new: Option<&Service>,
    ) {
        for share in old.into_iter().flat_map(|it| &it.split) {
            let lender = id.sibling(&share.service);
            let borrowers = self.borrowers.entry(lender.clone()).or_default();
            borrowers.retain(|borrower| borrower != id);
            if borrowers.is_empty() {
                self.borrowers.remove(&lender);
            }
        }
        for share in new.into_iter().flat_map(|it| &it.split) {
            let lender = id.sibling(&share.service);
            self.borrowers.entry(lender).or_default().push(id.clone());
        }
    }
}
