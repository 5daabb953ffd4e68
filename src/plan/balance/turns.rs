//! The order in which the backends of a round-robin Service take their turns.

/// A round is exact if no backend's turns are off its weight by more than this part.
const TOLERANCE: f64 = 1e-5;

/// Gives each turn the index of its backend. Each has at least one, and a heavy one's turns are
/// spread over the round. Weights that have no exact round of `longest` turns are rounded.
pub fn fill(weights: &[u64], longest: usize) -> Vec<u32> {
    let lightest = weights.iter().copied().min().unwrap_or(1) as f64;
    let ratios = Vec::from_iter(weights.iter().map(|&it| it as f64 / lightest));
    let total: f64 = ratios.iter().sum();
    let is_exact = |&scale: &f64| {
        let mut turns = ratios.iter().map(|ratio| ratio * scale);
        turns.all(|turns| (turns - turns.round()).abs() <= turns * TOLERANCE)
    };
    let mut scales = (1_u32..)
        .map(f64::from)
        .take_while(|it| it * total <= longest as f64);
    let scale = scales.find(is_exact).unwrap_or(longest as f64 / total);

    // Rounding the running sum keeps every group of equal weights within one turn of its share.
    let mut by_weight = Vec::from_iter((0_u32..).zip(ratios));
    by_weight.sort_by(|a, b| a.1.total_cmp(&b.1));
    let (mut round, mut so_far) = (Vec::new(), 0.0);
    for (index, ratio) in by_weight {
        so_far += ratio * scale;
        let turns = (so_far.round() as usize).saturating_sub(round.len()).max(1);
        round.extend((0..turns).map(|turn| ((turn as f64 + 0.5) / turns as f64, index)));
    }
    round.sort_by(|a, b| a.0.total_cmp(&b.0));
    round.into_iter().map(|(_, index)| index).collect()
}
