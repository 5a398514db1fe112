//! Which keys the latest commits touched, for a session that begins to watch keys as of an earlier view.
//!
//! Invariant: a key that has been touched since a generation is never denied.

use std::collections::VecDeque;

use foldhash::HashSet;

const MAX_KEYS: usize = 16_384;

#[derive(Default)]
pub struct RecentTouches {
    /// Counts the views that touched anything.
    generation: u64,
    /// Each key with its generation, oldest first.
    keys: VecDeque<(u64, u64)>,
    /// Keys of this generation, or earlier ones, may be missing.
    forgotten: u64,
}

impl RecentTouches {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn add(&mut self, touched: &[u64]) {
        self.generation += 1;
        for &key in touched {
            if self.keys.len() == MAX_KEYS {
                self.forgotten = self.keys.pop_front().map_or(0, |(_, generation)| generation);
            }
            self.keys.push_back((key, self.generation));
        }
    }

    /// Gives a test of whether a key may have been touched after `generation`.
    pub fn since(&self, generation: u64) -> impl Fn(u64) -> bool + use<> {
        let later = self.keys.iter().rev().take_while(|(_, at)| *at > generation).map(|(key, _)| *key);
        let known = (generation >= self.forgotten).then(|| HashSet::from_iter(later));
        move |key| known.as_ref().is_none_or(|known| known.contains(&key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_names_the_keys_of_later_commits_or_all_once_it_has_forgotten_some() {
        let mut recent = RecentTouches::default();
        let since = |recent: &RecentTouches, generation| [1, 2, 3].map(recent.since(generation));
        recent.add(&[1]);
        recent.add(&[2, 2]);
        assert_eq!([0, 1, 2].map(|at| since(&recent, at)), [[true, true, false], [false, true, false], [false; 3]]);
        recent.add(&[9; MAX_KEYS - 1]);
        assert_eq!([1, 2].map(|at| since(&recent, at)), [[true; 3], [false; 3]]);
    }
}
