//! A Bloom filter over hashes, which answers from one word of memory.
//!
//! Invariant: it never denies a hash that was added. Segments store it, so its layout is a file format.

use serde::{Deserialize, Serialize};

/// With four bits set for each, this lets about 2% of other hashes through.
const HASHES_PER_WORD: usize = 6;

/// The default one lets everything through.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Filter(Vec<u64>);

impl Filter {
    pub fn with_room_for(hashes: usize) -> Self {
        Self(vec![0; hashes.div_ceil(HASHES_PER_WORD)])
    }

    pub fn of(hashes: &[u64]) -> Self {
        let mut filter = Self::with_room_for(hashes.len());
        hashes.iter().for_each(|&hash| filter.add(hash));
        filter
    }

    pub fn add(&mut self, hash: u64) {
        if let Some((word, bits)) = place(hash, self.0.len()) {
            self.0[word] |= bits;
        }
    }

    pub fn into_words(self) -> Vec<u64> {
        self.0
    }

    pub fn may_hold(&self, hash: u64) -> bool {
        place(hash, self.0.len()).is_none_or(|(word, bits)| self.0[word] & bits == bits)
    }
}

/// Which of a filter's words stands for the hash, and which of its bits.
#[inline]
pub fn place(hash: u64, words: usize) -> Option<(usize, u64)> {
    let bits = [0, 6, 12, 18].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
    Some((((hash >> 32) as usize).checked_rem(words)?, bits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_every_member_and_few_others() {
        let mut rng = fastrand::Rng::with_seed(1);
        let hashes: Vec<u64> = (0..100_000).map(|_| rng.u64(..)).collect();
        let (members, others) = hashes.split_at(10_000);
        let filter = Filter::of(members);
        assert!(members.iter().all(|&hash| filter.may_hold(hash)));
        assert!(others.iter().filter(|&&hash| filter.may_hold(hash)).count() < others.len() / 40);
        assert!(Filter::default().may_hold(1));
    }
}
