//! A pool's backends, in numbered slots.

use crate::model::Backend;

pub type Slots = Vec<Option<Backend>>;

pub fn changes<'a>(
    old: &'a Slots,
    new: &'a Slots,
) -> impl Iterator<Item = (usize, Option<Backend>, Option<Backend>)> + 'a {
    let at = |slots: &Slots, slot: usize| slots.get(slot).copied().flatten();
    let all = (0..old.len().max(new.len())).map(move |slot| (slot, at(old, slot), at(new, slot)));
    all.filter(|(_, old, new)| old != new)
}

/// Puts the backends in slots 0 to N-1. One that stays keeps its slot, unless that slot is past
/// the new end. `wanted` is sorted.
pub fn rearrange(slots: &[Option<Backend>], wanted: &[Backend]) -> Slots {
    let mut placed = vec![false; wanted.len()];
    let kept = Vec::from_iter((0..wanted.len()).map(|slot| {
        let index = wanted.binary_search(slots.get(slot)?.as_ref()?).ok()?;
        (!std::mem::replace(&mut placed[index], true)).then_some(wanted[index])
    }));
    let mut homeless = wanted
        .iter()
        .zip(placed)
        .filter(|(_, placed)| !placed)
        .map(|it| *it.0);
    kept.into_iter()
        .map(|kept| kept.or_else(|| homeless.next()))
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn backends() -> impl Strategy<Value = Vec<Backend>> {
        let backend = |port| Backend {
            address: [10, 0, 0, 1].into(),
            port,
        };
        prop::collection::btree_set((1..20_u16).prop_map(backend), 0..15).prop_map(Vec::from_iter)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_more_slots_are_written_than_backends_came_or_went(
            old in backends().prop_shuffle(),
            wanted in backends(),
        ) {
            let slots: Slots = old.iter().copied().map(Some).collect();
            let new = rearrange(&slots, &wanted);
            let mut sorted: Vec<Backend> = new.iter().flatten().copied().collect();
            sorted.sort();
            prop_assert_eq!(&sorted, &wanted);

            let came = wanted.iter().filter(|backend| !old.contains(backend)).count();
            let went = old.iter().filter(|backend| !wanted.contains(backend)).count();
            let written = changes(&slots, &new).filter(|(_, _, new)| new.is_some()).count();
            prop_assert!(written <= came.max(went));
        }
    }
}
