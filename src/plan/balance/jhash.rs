//! The hash with which the kernel picks a slot: Bob Jenkins's lookup3.

/// All nodes must agree on where a client goes, so no release may change this.
pub const HASH_SEED: u32 = 0x736c_7569;

/// Equals the kernel's `jhash()` on a little-endian machine.
pub fn jhash(bytes: &[u8], seed: u32) -> u32 {
    let start = 0xdead_beef_u32
        .wrapping_add(bytes.len() as u32)
        .wrapping_add(seed);
    let mut state = [start; 3];
    let mut blocks = bytes.chunks(12).peekable();
    while let Some(block) = blocks.next() {
        for (word, bytes) in state.iter_mut().zip(block.chunks(4)) {
            let mut padded = [0; 4];
            padded[..bytes.len()].copy_from_slice(bytes);
            *word = word.wrapping_add(u32::from_le_bytes(padded));
        }
        if blocks.peek().is_some() {
            mix(&mut state);
        } else {
            finish(&mut state);
        }
    }
    state[2]
}

fn mix(state: &mut [u32; 3]) {
    for (step, rotation) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
        let (this, next, previous) = (step % 3, (step + 1) % 3, (step + 2) % 3);
        state[this] =
            state[this].wrapping_sub(state[previous]) ^ state[previous].rotate_left(rotation);
        state[previous] = state[previous].wrapping_add(state[next]);
    }
}

fn finish(state: &mut [u32; 3]) {
    for (step, rotation) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let (this, previous) = ((step + 2) % 3, state[(step + 1) % 3]);
        state[this] = (state[this] ^ previous).wrapping_sub(previous.rotate_left(rotation));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_the_values_that_lookup3_publishes() {
        assert_eq!(jhash(b"", 0), 0xdead_beef);
        assert_eq!(jhash(b"Four score and seven years ago", 0), 0x1777_0551);
        assert_eq!(jhash(b"Four score and seven years ago", 1), 0xcd62_8161);
    }
}
