//! The Bloom filters in memory of the row index's unmerged tables.
//!
//! Invariant: a table is denied only by a filter that holds all of its keys.
//!
//! A lookup asks them all, and each answer would be a cache miss. So filters of one length are stacked,
//! with the words that a key needs of each side by side.

use lsm_tree::TableId;

use crate::bloom::{self, Filter};

/// Its words fill a cache line.
const MAX_DEPTH: usize = 8;
/// Tables in later stacks are probed.
const MAX_STACKS: usize = 256;

#[derive(Default)]
pub struct Filters {
    stacks: Vec<Stack>,
    /// Each table with its stack and its place there, the highest id first.
    places: Vec<(TableId, usize, usize)>,
}

struct Stack {
    tables: Vec<TableId>,
    words: Vec<u64>,
    /// Of one filter.
    length: usize,
}

impl Filters {
    /// An empty filter, with up to an eighth more room so that tables of like size get the same length.
    pub fn blank(keys: usize) -> Filter {
        Filter::with_room_for(keys.next_multiple_of((keys.next_power_of_two() / 16).max(1)))
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn has(&self, table: TableId) -> bool {
        self.places.binary_search_by(|(id, ..)| table.cmp(id)).is_ok()
    }

    pub fn insert(&mut self, table: TableId, filter: Filter) {
        if self.has(table) {
            return;
        }
        let words = filter.into_words();
        match self.stacks.iter_mut().find(|stack| stack.length == words.len() && stack.tables.len() < MAX_DEPTH) {
            Some(stack) => {
                let mut deeper = Vec::with_capacity(stack.words.len() + words.len());
                for (others, word) in stack.words.chunks(stack.tables.len()).zip(words) {
                    deeper.extend(others.iter().copied().chain([word]));
                }
                stack.words = deeper;
                stack.tables.push(table);
            }
            None => self.stacks.push(Stack { tables: vec![table], length: words.len(), words }),
        }
        self.list_places();
    }

    /// A table that stays may lose its filter with the others of its stack. A merge takes them all.
    pub fn retain(&mut self, exists: impl Fn(TableId) -> bool) {
        self.stacks.retain(|stack| stack.tables.iter().copied().all(&exists));
        self.list_places();
    }

    fn list_places(&mut self) {
        self.places.clear();
        for (number, stack) in self.stacks.iter().enumerate() {
            self.places.extend(stack.tables.iter().enumerate().map(|(place, table)| (*table, number, place)));
        }
        self.places.sort_unstable_by(|a, b| b.cmp(a));
    }

    /// Gives a test of whether a table surely lacks the hash. It knows of tables only in descending order of id.
    pub fn deny(&self, hash: u64) -> impl FnMut(TableId) -> bool {
        // Asked in a loop of their own, the misses overlap.
        let mut denials = [0u8; MAX_STACKS];
        for (denials, stack) in denials.iter_mut().zip(&self.stacks) {
            let Some((word, bits)) = bloom::place(hash, stack.length) else { continue };
            let words = &stack.words[word * stack.tables.len()..][..stack.tables.len()];
            *denials = words.iter().rfold(0, |denials, word| denials << 1 | u8::from(word & bits != bits));
        }
        let mut places = &self.places[..];
        move |table| {
            while let [(id, stack, place), rest @ ..] = places
                && *id >= table
            {
                places = rest;
                if *id == table {
                    return denials.get(*stack).is_some_and(|denials| denials >> place & 1 == 1);
                }
            }
            false
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacked_filters_answer_as_each_would_alone() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut filters, mut alone) = (Filters::default(), Vec::new());
        for table in (0..40).map(|number| number * 7 % 40) {
            let hashes = Vec::from_iter((0..[100, 101, 30][table as usize % 3]).map(|_| random.u64(..)));
            let [filter, copy] = [(); 2].map(|()| {
                let mut filter = Filters::blank(hashes.len());
                hashes.iter().for_each(|hash| filter.add(*hash));
                filter
            });
            filters.insert(table, filter);
            alone.push((table, copy, hashes));
        }
        assert_eq!(filters.stacks.len(), 6);
        filters.retain(|table| table != 0);
        assert_eq!(filters.len(), 40 - MAX_DEPTH);

        alone.sort_by_key(|(table, ..)| std::cmp::Reverse(*table));
        for hash in alone.iter().flat_map(|(.., hashes)| hashes) {
            let mut denies = filters.deny(*hash);
            for (table, filter, _) in &alone {
                assert_eq!(denies(*table), filters.has(*table) && !filter.may_hold(*hash));
            }
            assert!(!denies(39), "it is out of order");
        }
    }
}
