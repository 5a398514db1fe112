//! Spares a second copy of a table its lookups, for the rows that turn out as they were.
//!
//! A copy meets rows in no order of the index's, so each costs a random read. A pass over the index in
//! its own order keeps a hash of each entry in memory instead. It runs ahead only as fast as unchanged
//! rows turn up, so a copy that changes them all pays nothing for it.
//!
//! Invariant: a digest is of a plain entry of an earlier epoch. Only the stream can change that entry's
//! outputs, and the copy then leaves the row alone.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::entry::{Entry, KeyKind, Output, Target};
use super::store::{Halt, Store};
use super::table::Table;
use crate::codec::Reader;
use crate::ids::RowKey;

/// Their digests take 70 MiB. The rest of a larger table is looked up.
const MAX_ENTRIES: usize = if cfg!(test) { 16 } else { 12_000_000 };
const ENTRIES_PER_UNCHANGED_ROW: usize = 32;
/// Enough to tell how dense the keys are.
const FEWEST_AT_ONCE: usize = if cfg!(test) { 2 } else { 1000 };
/// The stream waits meanwhile. That matters less if checkpoints are held anyway.
const MOST_AT_ONCE: usize = if cfg!(test) { 3 } else { 60_000 };
const MOST_AT_ONCE_IF_HELD: usize = 5 * MOST_AT_ONCE;
/// A row is compared with one range, so it passes for unchanged by chance once in 2^43 times.
const ENTRIES_PER_RANGE: u64 = 32;

type Digest = [u8; 6];

#[derive(Default)]
pub struct Digests {
    /// In the order of their keys.
    digests: Vec<Digest>,
    /// Where those of each range of keys start.
    starts: Vec<u32>,
    /// How many [`place`]s a range spans.
    width: u64,
    entries_read: usize,
    /// Where the pass goes on.
    next: Option<RowKey>,
}

impl Digests {
    /// Goes on with the pass, after a chunk with this many unchanged rows.
    pub fn read_more(&mut self, unchanged: usize, table: &Table, store: &impl Store) -> Result<(), Halt> {
        let all = KeyKind::Row.range(table.state.number);
        let most = if table.is_true() { MOST_AT_ONCE } else { MOST_AT_ONCE_IF_HELD };
        let wanted = (unchanged * ENTRIES_PER_UNCHANGED_ROW).clamp(FEWEST_AT_ONCE, most);
        let wanted = wanted.min(MAX_ENTRIES - self.entries_read);
        if unchanged == 0 || wanted == 0 || self.next == Some(all.end) {
            return Ok(());
        }
        let mut scan = store.scan(self.next.unwrap_or(all.start)..all.end);
        let (mut stored, mut found) = (Vec::new(), Vec::new());
        for _ in 0..wanted {
            let Some(key) = store.next(&mut scan, &mut stored)? else {
                self.next = Some(all.end);
                break;
            };
            (self.next, self.entries_read) = (Some(RowKey(key.0 + 1)), self.entries_read + 1);
            let entry = Entry::read(&stored)?;
            if entry.epoch != table.state.epoch && entry.is_plain() {
                let (mut reader, mut digest) = (Reader(entry.outputs), RowDigest::new(key));
                while let Some(output) = Output::read_next(&mut reader)? {
                    digest.add(output.target, output.content_hash);
                }
                found.push((place(key), digest.finish()));
            }
        }
        if self.width == 0 {
            let passed = self.next.filter(|next| *next != all.end).map_or(1 << 32, place);
            self.width = passed * ENTRIES_PER_RANGE / (self.entries_read as u64).max(1) + 1;
            // Pages that are never written take no memory.
            self.digests.reserve_exact(MAX_ENTRIES);
        }
        for (place, digest) in found {
            self.starts.resize((place / self.width) as usize + 1, self.digests.len() as u32);
            self.digests.push(digest);
        }
        Ok(())
    }

    pub fn covers(&self, key: RowKey) -> bool {
        Some(key) < self.next
    }

    /// Whether the row's entry is plain, and has just these outputs. It must be [covered](Self::covers).
    pub fn holds<'a>(&self, key: RowKey, outputs: impl Iterator<Item = (Target<'a>, u64)>) -> bool {
        let start_of = |range: usize| self.starts.get(range).map_or(self.digests.len(), |start| *start as usize);
        let range = (place(key) / self.width) as usize;
        let near = &self.digests[start_of(range)..start_of(range + 1)];
        let mut digest = RowDigest::new(key);
        outputs.for_each(|(target, content_hash)| digest.add(target, content_hash));
        near.contains(&digest.finish())
    }
}

/// The first 32 bits of the row's hash.
fn place(key: RowKey) -> u64 {
    u64::from((key.0 >> 64) as u32)
}

/// The key and the content's hash are keyed already.
struct RowDigest(u64);

impl RowDigest {
    fn new(key: RowKey) -> Self {
        Self(key.0 as u64)
    }

    fn add(&mut self, target: Target, content_hash: u64) {
        let content = [content_hash, target.lookup.into()].map(u64::to_le_bytes);
        let parts = [content.as_flattened(), target.bucket.as_bytes(), target.table.as_bytes(), target.id.as_bytes()];
        self.0 = parts.iter().fold(self.0, |seed, part| xxh3_64_with_seed(part, seed));
    }

    fn finish(self) -> Digest {
        let [digest @ .., _, _] = self.0.to_le_bytes();
        digest
    }
}
