//! Fills the table of a Service whose backends are drawn at random, with unequal weights.

/// Gives each slot the index of its backend. The empty slots are shared evenly by all backends, and
/// there are as many as give the lightest its share. There is always one, so none goes without.
pub fn fill(weights: &[u64], length: usize) -> Vec<Option<u32>> {
    let weight = |index: u32| u128::from(weights[index as usize]);
    let mut order = Vec::from_iter(0..weights.len() as u32);
    order.sort_by_key(|&index| weight(index));
    let lightest = order.first().map_or(0, |&index| weight(index));
    let total: u128 = order.iter().map(|&index| weight(index)).sum();
    let surplus = total - lightest * order.len() as u128;
    let filled = (length as u128 * surplus / total).min(length as u128 - 1);

    // Rounding the running sum keeps every group of equal weights within one slot of its share.
    let (mut slots, mut so_far) = (Vec::with_capacity(length), 0);
    for index in order {
        so_far += weight(index) - lightest;
        let end = (filled * so_far).checked_div(surplus).unwrap_or(0);
        slots.resize(end as usize, Some(index));
    }
    slots.resize(length, None);
    slots
}
