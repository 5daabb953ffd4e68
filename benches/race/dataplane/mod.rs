//! What a proxy's rules add to each packet and to each new connection.
//!
//! These costs are far smaller than the machine's drift from one second to the next. So every
//! contestant has a node of its own, beside a floor with no proxy, and they take short turns.

pub mod connections;
pub mod floor;
pub mod frames;
pub mod lane;
mod transfer;

use crate::figures::median;

/// Runs `measure` on each of `count` lanes in turn, again and again. Gives each lane's samples.
pub fn take_turns(
    count: usize,
    rounds: usize,
    mut measure: impl FnMut(usize) -> f64,
) -> Vec<Vec<f64>> {
    let mut samples = vec![Vec::new(); count];
    let mut order = Vec::from_iter(0..count);
    for _ in 0..rounds {
        // No lane always finds the caches as one particular other left them.
        fastrand::shuffle(&mut order);
        for &lane in &order {
            samples[lane].push(measure(lane));
        }
    }
    samples
}

/// The median of what `combine` makes of two lanes' samples from the same round.
pub fn paired(ours: &[f64], floor: &[f64], combine: fn(f64, f64) -> f64) -> f64 {
    let pairs = ours.iter().zip(floor);
    median(pairs.map(|(&ours, &floor)| combine(ours, floor)).collect())
}

/// How many times as long as the first lane each of the others takes.
pub fn over_first(samples: &[Vec<f64>]) -> Vec<f64> {
    let ratio = |ours: &Vec<f64>| paired(ours, &samples[0], |ours, first| ours / first);
    samples[1..].iter().map(ratio).collect()
}
