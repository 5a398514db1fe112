//! Finds bytes that need escaping, 32 at a time.
//!
//! Rows have one every few dozen bytes, too dense for a call of `memchr` each to pay, and JSON has more
//! kinds of them than that can look for.

use wide::u8x16;

pub const BLOCK: usize = 32;

/// A bit for each byte of the block that `test` picks.
#[inline(always)]
pub fn mask(block: &[u8; BLOCK], test: impl Fn(u8x16) -> u8x16) -> u32 {
    let halves = block.as_chunks::<16>().0;
    test(u8x16::from_array(halves[0])).to_bitmask() | test(u8x16::from_array(halves[1])).to_bitmask() << 16
}

#[inline(always)]
pub fn is(bytes: u8x16, byte: u8) -> u8x16 {
    bytes.simd_eq(u8x16::splat(byte))
}

#[inline(always)]
pub fn is_control(bytes: u8x16) -> u8x16 {
    bytes.min(u8x16::splat(0x1f)).simd_eq(bytes)
}

/// What a JSON string may not hold as it is.
#[inline(always)]
pub fn is_json_special(bytes: u8x16) -> u8x16 {
    is(bytes, b'"') | is(bytes, b'\\') | is_control(bytes)
}

/// Where the bytes are that `test` picks, in order. It must not pick a space.
#[inline(always)]
pub fn positions(bytes: &[u8], test: impl Fn(u8x16) -> u8x16 + Copy) -> impl Iterator<Item = usize> {
    let (mut found, mut next) = (0u32, 0);
    std::iter::from_fn(move || {
        while found == 0 {
            let rest = bytes.get(next..).filter(|rest| !rest.is_empty())?;
            found = rest.first_chunk().map_or_else(|| last_mask(bytes, rest.len(), test), |block| mask(block, test));
            next += BLOCK;
        }
        let at = next - BLOCK + found.trailing_zeros() as usize;
        found &= found - 1;
        Some(at)
    })
}

/// The mask of the last `count` bytes, which are less than a block. It reads some twice rather than copy them.
#[inline(always)]
fn last_mask(bytes: &[u8], count: usize, test: impl Fn(u8x16) -> u8x16) -> u32 {
    let half = |bytes: [u8; 16]| test(u8x16::from_array(bytes)).to_bitmask();
    if let Some(block) = bytes.last_chunk() {
        mask(block, &test) >> (BLOCK - count)
    } else if let Some((first, last)) = bytes.first_chunk().zip(bytes.last_chunk()) {
        half(*first) | half(*last) << (count - 16)
    } else if let Some((first, last)) = bytes.first_chunk().zip(bytes.last_chunk()) {
        let both =
            half((u128::from(u64::from_le_bytes(*first)) | u128::from(u64::from_le_bytes(*last)) << 64).to_le_bytes());
        both & 0xff | both >> 8 << (count - 8)
    } else {
        let spaces = u64::from_le_bytes([b' '; 8]);
        let word = bytes.iter().rfold(spaces, |word, &byte| word << 8 | u64::from(byte));
        half(u128::from(word).to_le_bytes()) & 0xff
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_a_plain_loop_does_at_every_length() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in (0..100).flat_map(|length| [length; 30]) {
            let bytes = Vec::from_iter((0..length).map(|_| b"\"\\\0\x1f \x7f\xffaaaa"[random.usize(..11)]));
            let expected = (0..length).filter(|&at| matches!(bytes[at], b'"' | b'\\' | ..b' '));
            assert!(positions(&bytes, is_json_special).eq(expected), "{bytes:?}");
        }
    }
}
