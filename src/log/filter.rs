//! A Bloom filter over a segment's buckets, which spares most directory reads for a bucket that it lacks.
//!
//! Invariant: it never denies a bucket that is there. Only segments with few buckets have one, so
//! memory stays bounded. Those with more come from merges, and there are never many of them.

use serde::{Deserialize, Serialize};

pub(super) const MAX_BUCKETS: usize = 100_000;
/// With four bits set for each, this lets about 2% of other buckets through.
const BUCKETS_PER_WORD: usize = 6;

/// An empty filter lets everything through.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Filter(Vec<u64>);

impl Filter {
    pub fn of(hashes: &[u64]) -> Self {
        let mut words = vec![0; if hashes.len() > MAX_BUCKETS { 0 } else { hashes.len().div_ceil(BUCKETS_PER_WORD) }];
        for &hash in hashes {
            if let Some((word, bits)) = place(hash, words.len()) {
                words[word] |= bits;
            }
        }
        Self(words)
    }

    pub fn may_hold(&self, hash: u64) -> bool {
        place(hash, self.0.len()).is_none_or(|(word, bits)| self.0[word] & bits == bits)
    }
}

fn place(hash: u64, words: usize) -> Option<(usize, u64)> {
    let bits = [0, 6, 12, 18].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
    Some((((hash >> 32) as usize).checked_rem(words)?, bits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_every_member_and_few_others() {
        let mut rng = fastrand::Rng::with_seed(1);
        let hashes: Vec<u64> = (0..=MAX_BUCKETS).map(|_| rng.u64(..)).collect();
        let (members, others) = hashes.split_at(10_000);
        let filter = Filter::of(members);
        assert!(members.iter().all(|&hash| filter.may_hold(hash)));
        assert!(others.iter().filter(|&&hash| filter.may_hold(hash)).count() < others.len() / 40);
        assert!(Filter::of(&hashes).0.is_empty() && Filter::default().may_hold(1));
    }
}
