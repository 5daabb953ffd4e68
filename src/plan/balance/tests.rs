use std::net::Ipv4Addr;

use super::*;
use crate::model::Span;

fn backends(count: u32) -> Vec<Backend> {
    let backend = |number| Backend {
        address: Ipv4Addr::from(0x0af4_0001 + number).into(),
        port: 8080,
    };
    (0..count).map(backend).collect()
}

fn table(pick: Pick, resolution: Resolution, backends: &[Backend], weights: &[u64]) -> SlotTable {
    let indexes = fill(pick, resolution, backends, weights).unwrap();
    let backend = |index: Option<u32>| Some(backends[index? as usize]);
    let slots = indexes.into_iter().map(backend).collect();
    SlotTable {
        turns: Box::default(),
        pick,
        slots,
    }
}

fn hashed(backends: &[Backend]) -> SlotTable {
    let weights = vec![100; backends.len()];
    table(Pick::SourceHash, Resolution::Fine, backends, &weights)
}

#[test]
fn a_backend_that_leaves_moves_under_one_percent_of_the_others_clients() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut present = backends(100);
    let mut before = hashed(&present);
    while present.len() > 2 {
        let gone = Some(present.remove(random.usize(..present.len())));
        let after = hashed(&present);
        let others = || (before.slots.iter().zip(&after.slots)).filter(|(old, _)| **old != gone);
        let moved = others().filter(|(old, new)| old != new).count();
        assert!(
            moved * 100 < others().count(),
            "{moved} slots at {}",
            present.len()
        );
        before = after;
    }
}

#[test]
fn hashed_load_is_within_a_tenth_of_even() {
    for count in [2, 3, 5, 17, 33, 99, 100, 512, 513, 4095] {
        let backends = backends(count);
        for resolution in [Resolution::Fine, Resolution::Coarse] {
            let table = table(
                Pick::FlowHash,
                resolution,
                &backends,
                &vec![1; backends.len()],
            );
            assert!(table.slots.iter().all(Option::is_some));
            for share in table.shares(&backends) {
                assert!(
                    (share * f64::from(count) - 1.0).abs() < 0.1,
                    "{share} of {count}"
                );
            }
        }
    }
}

#[test]
fn weighted_shares_are_right_to_a_point_and_none_is_zero() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..60 {
        let kinds = [1, 65_535, 5, 95, 100, random.u64(1..=65_535)];
        let kinds = [(); 3].map(|()| random.choice(kinds).unwrap());
        let backends = backends(random.u32(2..60));
        let mut weights = Vec::from_iter(backends.iter().map(|_| random.choice(kinds).unwrap()));
        weights[0] = weights[1] + 1;
        let total = weights.iter().sum::<u64>() as f64;
        for (pick, resolution) in [
            (Pick::Random, Resolution::Coarse),
            (Pick::SourceHash, Resolution::Fine),
        ] {
            let shares = table(pick, resolution, &backends, &weights).shares(&backends);
            let mut errors = HashMap::<u64, f64>::default();
            for (&weight, share) in weights.iter().zip(shares) {
                let error = share - weight as f64 / total;
                assert!(share > 0.0 && error.abs() < 0.01, "{pick:?} {weights:?}");
                *errors.entry(weight).or_default() += error;
            }
            assert!(
                errors.values().all(|sum| sum.abs() < 0.01),
                "{pick:?} {weights:?}: {errors:?}"
            );
        }
    }
}

#[test]
fn the_longest_table_has_a_slot_for_each_of_the_most_backends() {
    let backends = backends(LONGEST_TABLE as u32);
    let mut weights = vec![1; backends.len()];
    weights[7] = 65_535;
    let table = table(Pick::SourceHash, Resolution::Fine, &backends, &weights);
    assert!(table.shares(&backends).iter().all(|&share| share > 0.0));
}

#[test]
fn a_client_hashes_to_the_same_backend_in_every_release() {
    let to = FrontendKey {
        address: [10, 96, 0, 1].into(),
        protocol: crate::model::Protocol::Tcp,
        port: 80,
        span: Span::Declared,
    };
    let backends = backends(10);
    let mut weights = vec![100; 10];
    let fingerprint = |table: SlotTable| {
        let chosen = (0..5000).map(|number| {
            let client = SocketAddr::new(Ipv4Addr::from(0xc612_0000 + number).into(), 40_000);
            let backend = table.backend_for(client, to).unwrap();
            backends.binary_search(&backend).unwrap() as u64
        });
        chosen.fold(0, |hash, index| scramble(hash ^ index)) as u32
    };
    let even = fingerprint(hashed(&backends));
    let coarse = fingerprint(table(
        Pick::SourceHash,
        Resolution::Coarse,
        &backends,
        &weights,
    ));
    weights[3] = 7;
    let weighted = fingerprint(table(Pick::FlowHash, Resolution::Fine, &backends, &weights));
    assert_eq!(
        [even, coarse, weighted],
        [1_987_399_456, 2_206_574_338, 3_328_719_341]
    );
}
